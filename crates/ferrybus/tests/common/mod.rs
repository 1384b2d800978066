//! Empty databases, and waiting for a condition.

use std::time::Duration;

use ferrybus::sqlx::{self, AssertSqlSafe, Connection, PgConnection};

/// The first of `FERRYBUS_TEST_URLS` with this scheme.
pub fn server(scheme: &str) -> Option<String> {
    let urls = std::env::var("FERRYBUS_TEST_URLS").ok()?;
    urls.split_whitespace().find(|url| url.starts_with(scheme)).map(str::to_owned)
}

/// The URL of a new schema, if PostgreSQL is there.
pub async fn postgres() -> Option<String> {
    let (url, name) = (server("postgres")?, format!("s{:08x}", fastrand::u32(..)));
    let mut connection = PgConnection::connect(&url).await.expect("a connection");
    sqlx::raw_sql(AssertSqlSafe(format!("CREATE SCHEMA {name}")))
        .execute(&mut connection)
        .await
        .expect("a schema");
    Some(format!("{url}?options=-c%20search_path%3D{name}"))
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
