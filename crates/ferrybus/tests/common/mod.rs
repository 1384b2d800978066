//! Empty databases, and waiting for a condition.

pub mod brokers;

use std::sync::LazyLock;
use std::time::Duration;

use ferrybus::sqlx::{self, AssertSqlSafe, Connection, PgConnection};

/// The first of `FERRYBUS_TEST_URLS` with this scheme.
pub fn server(scheme: &str) -> Option<String> {
    let urls = std::env::var("FERRYBUS_TEST_URLS").ok()?;
    urls.split_whitespace().find(|url| url.starts_with(scheme)).map(str::to_owned)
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

/// The URL of a new schema, if PostgreSQL is there.
pub async fn postgres() -> Option<String> {
    Some(schema_on(&server("postgres")?).await)
}

/// The URL of a new schema behind PgBouncer in transaction mode, if that is there.
pub async fn pgbouncer() -> Option<String> {
    static URL: LazyLock<Option<String>> = LazyLock::new(|| brokers::url_of("pgbouncer"));
    Some(schema_on(URL.as_deref()?).await)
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
