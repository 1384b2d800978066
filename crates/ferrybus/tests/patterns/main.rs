//! The outbox, the inbox and idempotency keys: on SQLite, and on the PostgreSQL in `FERRYBUS_TEST_URLS`.

#[path = "../common/mod.rs"]
mod common;
mod idempotency;
mod inbox;
mod outbox;
mod schema;

use ferrybus::sqlx::{self, Any, AnyPool, AssertSqlSafe, Transaction};

type Tx = Transaction<'static, Any>;

/// Runs a test on each database. Each has a table `effects`.
async fn on_each(test: impl AsyncFn(AnyPool)) {
    let folder = tempfile::tempdir().expect("a folder");
    let sqlite = format!("sqlite://{}/app.db", folder.path().display());
    for url in [Some(sqlite), common::postgres().await].into_iter().flatten() {
        let pool = ferrybus::database::connect(&url).await.expect("a database");
        run(&pool, "CREATE TABLE effects (what text)").await;
        test(pool).await;
    }
}

async fn run(pool: &AnyPool, sql: &str) {
    sqlx::raw_sql(AssertSqlSafe(sql)).execute(pool).await.expect("valid SQL");
}

async fn count(pool: &AnyPool, table: &str) -> i64 {
    sqlx::query_scalar(AssertSqlSafe(format!("SELECT count(*) FROM {table}")))
        .fetch_one(pool)
        .await
        .expect("a count")
}

async fn effect(tx: &mut Tx, what: &str) -> sqlx::Result<()> {
    sqlx::query("INSERT INTO effects VALUES ($1)").bind(what).execute(&mut **tx).await.map(drop)
}

async fn effects(pool: &AnyPool) -> Vec<String> {
    sqlx::query_scalar("SELECT what FROM effects ORDER BY what")
        .fetch_all(pool)
        .await
        .expect("rows")
}

/// Makes a pattern's first tables, with the rows of its fixture.
async fn load_version_1(pool: &AnyPool, part: &str) {
    let is_sqlite = pool.acquire().await.expect("a connection").backend_name() == "SQLite";
    let (dialect, bytes) = if is_sqlite { ("sqlite", "x'") } else { ("postgres", r"'\x") };
    for path in
        [format!("../patterns/{part}/src/{dialect}-1.sql"), format!("tests/fixtures/{part}-1.sql")]
    {
        run(pool, &std::fs::read_to_string(path).expect("a file").replace(r"'\x", bytes)).await;
    }
}
