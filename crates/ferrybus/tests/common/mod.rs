//! Empty databases, and waiting for a condition.

use std::process::Command;
use std::sync::LazyLock;
use std::time::Duration;

use ferrybus::sqlx::{self, AssertSqlSafe, Connection, PgConnection};

/// The first of `FERRYBUS_TEST_URLS` with this scheme.
pub fn server(scheme: &str) -> Option<String> {
    let urls = std::env::var("FERRYBUS_TEST_URLS").ok()?;
    urls.split_whitespace().find(|url| url.starts_with(scheme)).map(str::to_owned)
}

/// Runs `scripts/brokers`, and returns what it printed if it succeeded.
pub fn brokers(arguments: &[&str]) -> Option<String> {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/brokers");
    let output = Command::new(script).args(arguments).output().expect("the script runs");
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

/// The URL of a server of `scripts/brokers`, if it is running.
pub fn running(name: &str) -> Option<String> {
    let url = brokers(&["status", name]).and_then(|_| brokers(&["url", name]));
    assert!(url.is_some() || std::env::var_os("CI").is_none(), "{name} is not running");
    url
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
    static URL: LazyLock<Option<String>> = LazyLock::new(|| running("pgbouncer"));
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
