//! Empty databases, and waiting for a condition.

pub mod brokers;

use std::sync::LazyLock;
use std::time::Duration;

use ferrybus::sqlx::{self, AssertSqlSafe, Connection, PgConnection};

/// The first of `FERRYBUS_TEST_URLS` with this scheme.
pub fn find_server(scheme: &str) -> Option<String> {
    let urls = std::env::var("FERRYBUS_TEST_URLS").ok()?;
    urls.split_whitespace().find(|url| url.starts_with(scheme)).map(str::to_owned)
}

/// A test that calls this is marked `#[ignore = "needs SERVER"]`, and `scripts/test` runs it.
pub fn server(scheme: &str) -> String {
    find_server(scheme).unwrap_or_else(|| panic!("FERRYBUS_TEST_URLS has no {scheme}:// URL"))
}

/// Whether the tests that run on any database are to run through PgBouncer too.
pub fn has_pgbouncer() -> bool {
    static IS_RUNNING: LazyLock<bool> = LazyLock::new(|| brokers::is_running("pgbouncer"));
    find_server("postgres").is_some() && *IS_RUNNING
}

/// The URL of a new schema on this server.
pub async fn schema_on(url: &str) -> String {
    let name = format!("s{:08x}", fastrand::u32(..));
    let mut connection = PgConnection::connect(url).await.expect("a connection");
    sqlx::raw_sql(AssertSqlSafe(format!("CREATE SCHEMA {name}")))
        .execute(&mut connection)
        .await
        .expect("a schema");
    format!("{url}?options=-c%20search_path%3D{name}")
}

/// The URL of a new schema.
pub async fn postgres() -> String {
    schema_on(&server("postgres")).await
}

/// The URL of a new schema behind PgBouncer in transaction mode.
pub async fn pgbouncer() -> String {
    static URL: LazyLock<String> = LazyLock::new(|| brokers::url_of("pgbouncer"));
    schema_on(&URL).await
}

pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let asking = async {
        while !holds().await {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    assert!(
        tokio::time::timeout(Duration::from_secs(90), asking).await.is_ok(),
        "gave up waiting for {what}"
    );
}
