//! PgBouncer in transaction mode, shared with other clients.

use std::future::pending;
use std::sync::atomic::{AtomicBool, Ordering};

use ferrybus::outbox::{Outbox, OutboxExt};
use ferrybus::sqlx::{self, AssertSqlSafe};
use ferrybus::{Context, ErrorKind, Filter, HandlerError, Message, Topic};
use tokio_postgres::NoTls;

use crate::account::{balances, open};
use crate::common::{self, eventually};
use crate::{Background, account, connect, count, run};

const JOBS: Topic = Topic::unordered("jobs");

/// The same database, but with one server connection for all its clients.
fn shared(url: &str) -> String {
    url.replacen("/postgres?", "/shared?", 1)
}

/// Uses the outbox, the event store, the broker and its archive.
async fn work(url: &str) {
    let (pool, bus) = (connect(url).await, ferrybus::connect(url).await.expect("a bus"));
    let (outbox, (store, accounts)) =
        (Outbox::open(pool.clone()).await.expect("an outbox"), open(&pool).await);
    let model = store.project(account::Balances::<1>::default()).await.expect("a projection");
    let refuse = async |_: Message, _: Context| Err(HandlerError::permanent("as planned"));
    let consumer = bus.consumer("g").on_raw(&JOBS, refuse).start().await.expect("a consumer");
    let running = [
        Background::new(outbox.relay(&bus).run_until(pending::<()>())),
        Background::new(model.run_until(pending::<()>())),
    ];
    for _ in 0..30 {
        accounts.stream("a").execute(&1).await.expect("an event");
        let mut tx = pool.begin().await.expect("a transaction");
        tx.publish_message(&JOBS, Message::new("job")).await.expect("a row");
        tx.commit().await.expect("a commit");
    }
    let counts = async || bus.counts("jobs", "g").await.expect("counts").dead_letters;
    eventually("the dead letters", async || counts().await == Some(30)).await;
    let queue = bus.dead_letters("jobs", "g");
    assert_eq!(queue.archive(&Filter::all(), &bus).await.expect("an archive"), 30);
    assert_eq!(queue.in_archive(&bus).discard(&Filter::all()).await.expect("a discard"), 30);
    let checked = connect(&url.replace("&statement-cache-capacity=0", "")).await;
    eventually("the projection", async || balances(&checked).await == [30]).await;
    drop(running);
    consumer.stop().await.expect("a stop");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs pgbouncer"]
async fn no_statement_of_another_client_is_ever_run() {
    for options in ["", "&statement-cache-capacity=0"] {
        let url = common::pgbouncer().await;
        let (pool, is_done) = (connect(&url).await, AtomicBool::new(false));
        run(&pool, "CREATE TABLE tally AS SELECT 0 AS n").await;
        let (client, connection) = tokio_postgres::connect(&shared(&url), NoTls).await.unwrap();
        tokio::spawn(connection);
        let counting = async {
            let mut runs = 0;
            while !is_done.load(Ordering::Relaxed) {
                // It is parsed, bound and run in one round trip, and stays as the unnamed statement.
                client.query_typed("UPDATE tally SET n = n + 1", &[]).await.unwrap();
                runs += 1;
            }
            runs
        };
        let working = async {
            work(&(shared(&url) + options)).await;
            is_done.store(true, Ordering::Relaxed);
        };
        let (runs, ()) = tokio::join!(counting, working);
        assert_eq!(count(&pool, &format!("tally WHERE n = {runs} AND n > 30")).await, 1);
    }
}

#[tokio::test]
#[ignore = "needs pgbouncer"]
async fn no_setting_is_left_on_a_shared_connection() {
    let url = common::pgbouncer().await;
    let (pool, role) = (connect(&url).await, format!("r{:08x}", fastrand::u32(..)));
    let isolation = "default_transaction_isolation = 'repeatable read'";
    run(
        &pool,
        &format!(
            "CREATE ROLE {role} SUPERUSER LOGIN PASSWORD 'x'; ALTER ROLE {role} SET {isolation}"
        ),
    )
    .await;
    let url = shared(&url).replace("postgres:postgres@", &format!("{role}:x@"));
    work(&url).await;
    // PgBouncer itself sets these for each client.
    let changed = "SELECT CAST(name AS text) FROM pg_settings WHERE source = 'session'
        AND name NOT IN ('application_name', 'client_encoding', 'DateStyle', 'TimeZone', 'search_path')";
    let changed = sqlx::query_scalar::<_, String>(AssertSqlSafe(changed));
    assert_eq!(changed.fetch_all(&connect(&url).await).await.unwrap(), [""; 0]);
}

#[tokio::test]
#[ignore = "needs pgbouncer-old"]
async fn an_older_pgbouncer_is_refused_with_advice() {
    let url = common::brokers::url_of("pgbouncer-old");
    for url in [url.clone(), url.replace(":16434/postgres", ":16434/shared"), url] {
        let own = sqlx::PgPool::connect_lazy(&url).unwrap();
        for error in [
            ferrybus::connect(&url).await.unwrap_err(),
            ferrybus::database::connect(&url).await.unwrap_err(),
            Outbox::open(own).await.unwrap_err(),
        ] {
            assert!(
                error.kind() == ErrorKind::Config && error.to_string().contains("PgBouncer 1.21"),
                "{error}"
            );
        }
    }
}
