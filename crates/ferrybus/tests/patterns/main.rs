//! Every pattern, and the SQL broker: on SQLite, on the PostgreSQL in `FERRYBUS_TEST_URLS`, and through PgBouncer.

mod account;
mod agency;
#[path = "../common/mod.rs"]
mod common;
mod contracts;
mod failover;
mod frozen;
mod idempotency;
mod inbox;
mod locks;
mod other_clients;
mod outbox;
mod personal;
mod pooler;
mod projections;
mod proxy;
mod saga_waits;
mod sagas;
mod schedules;
mod schema;
mod service;
mod sql_broker;
mod streams;
mod testkit;
mod tls;
mod trip;

use ferrybus::sqlx::{self, Any, AnyPool, AssertSqlSafe, Transaction};

type Tx = Transaction<'static, Any>;

/// Runs a test on each database. Each has a table `effects`.
async fn on_each(test: impl AsyncFn(AnyPool)) {
    let folder = tempfile::tempdir().expect("a folder");
    let sqlite = format!("sqlite://{}/app.db", folder.path().display());
    let mut urls = vec![sqlite];
    if common::find_server("postgres").is_some() {
        urls.push(common::postgres().await);
    }
    if common::has_pgbouncer() {
        urls.push(common::pgbouncer().await);
    }
    for url in urls {
        let pool = ferrybus::database::connect(&url).await.expect("a database");
        run(&pool, "CREATE TABLE effects (what text)").await;
        test(pool).await;
    }
}

/// The URL of a new schema for each way to PostgreSQL.
async fn postgres_urls() -> Vec<String> {
    vec![common::postgres().await, common::pgbouncer().await]
}

async fn connect(url: &str) -> AnyPool {
    ferrybus::database::connect(url).await.expect("a database")
}

/// A pool on the same database, with this many connections open.
async fn widened(pool: &AnyPool, connections: u32) -> AnyPool {
    let options = pool.options().clone().max_connections(connections).min_connections(connections);
    options.connect_with((*pool.connect_options()).clone()).await.expect("a pool")
}

async fn is_sqlite(pool: &AnyPool) -> bool {
    pool.acquire().await.expect("a connection").backend_name() == "SQLite"
}

/// A task that ends when this is dropped.
struct Background(tokio::task::JoinHandle<()>);

impl Background {
    fn new(work: impl Future<Output = ferrybus::Result<()>> + Send + 'static) -> Self {
        Self(tokio::spawn(async { work.await.expect("it keeps running") }))
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        self.0.abort();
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
    let (dialect, bytes) =
        if is_sqlite(pool).await { ("sqlite", "x'") } else { ("postgres", r"'\x") };
    let start = if part == "keys" { "eventstore/keys-".into() } else { format!("{part}/") };
    for path in
        [format!("../patterns/src/{start}{dialect}-1.sql"), format!("tests/fixtures/{part}-1.sql")]
    {
        run(pool, &std::fs::read_to_string(path).expect("a file").replace(r"'\x", bytes)).await;
    }
}
