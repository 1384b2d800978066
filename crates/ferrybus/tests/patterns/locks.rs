//! Locks that someone holds for long.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use ferrybus::inbox::Inbox;
use ferrybus::outbox::Outbox;
use ferrybus::sqlx::{self, Connection};
use ferrybus::{Context, HandlerResult, Message, Topic};
use tokio::time::{Instant, sleep, timeout};

use crate::common::{self, eventually};
use crate::{Tx, connect, count, effect, effects, run};

const JOBS: Topic = Topic::unordered("jobs");

/// Callers give up sooner than by default, so a few seconds stand for minutes.
async fn backends_stay_within_the_pool(url: String) {
    let (watcher, name) = (connect(&url).await, format!("n{:08x}", fastrand::u32(..)));
    let small = |user| format!("{url}&max_connections=2&application_name={name}{user}");
    let bus = ferrybus::connect(&small("bus")).await.expect("a bus");
    let outbox = Outbox::open(connect(&small("app")).await).await.expect("an outbox");
    let mut lock = watcher.begin().await.expect("a transaction");
    sqlx::raw_sql("LOCK ferrybus_queues, ferrybus_outbox")
        .execute(&mut *lock)
        .await
        .expect("a lock");
    let (began, mut most) = (Instant::now(), [0, 0]);
    while began.elapsed() < Duration::from_secs(9) || most.contains(&0) {
        let asking = async { tokio::join!(bus.groups(), outbox.status()) };
        timeout(Duration::from_millis(200), asking).await.expect_err("no answer");
        for (most, user) in most.iter_mut().zip(["bus", "app"]) {
            let waiting = format!(
                "pg_stat_activity WHERE wait_event_type = 'Lock' AND application_name = '{name}{user}'"
            );
            *most = count(&watcher, &waiting).await.max(*most);
        }
    }
    assert_eq!(most, [2, 2]);
    lock.commit().await.expect("a commit");
    tokio::try_join!(bus.groups(), outbox.status()).expect("answers");
}

#[tokio::test]
#[ignore = "needs postgres, pgbouncer"]
async fn backends_that_wait_for_a_table_stay_within_max_connections() {
    tokio::join!(
        backends_stay_within_the_pool(common::postgres().await),
        backends_stay_within_the_pool(common::pgbouncer().await)
    );
}

/// Only the first message has to wait for the lock, so the second could easily pass it.
#[tokio::test]
#[ignore = "needs postgres, pgbouncer"]
async fn a_publish_does_not_overtake_one_that_timed_out() {
    const ORDERS: Topic = Topic::ordered("orders");
    for url in crate::postgres_urls().await {
        let (bus, pool) = (ferrybus::connect(&url).await.unwrap(), connect(&url).await);
        bus.provision(&ORDERS, "g").await.unwrap();
        let publish = |bus: &ferrybus::Bus, text| {
            bus.publish_message(&ORDERS, Message::new(text).with_key("a"))
        };
        publish(&bus, "first").await.unwrap();
        let trap = "CREATE TABLE gate (); CREATE FUNCTION wait() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN LOCK gate; RETURN NEW; END';
            CREATE TRIGGER wait BEFORE INSERT ON ferrybus_log
            FOR EACH ROW WHEN (NEW.data LIKE '%slow') EXECUTE FUNCTION wait()";
        run(&pool, trap).await;
        let mut lock = pool.begin().await.unwrap();
        sqlx::raw_sql("LOCK gate").execute(&mut *lock).await.unwrap();
        publish(&bus.clone().with_timeout(Duration::from_secs(2)), "slow").await.unwrap_err();
        let mut later = publish(&bus, "later");
        timeout(Duration::from_secs(1), &mut later).await.expect_err("it waits for the other");
        lock.commit().await.unwrap();
        later.await.unwrap();
        let last = "ferrybus_log WHERE data LIKE '%later' AND number = (SELECT max(number) FROM ferrybus_log)";
        assert_eq!(count(&pool, last).await, 1);
    }
}

#[tokio::test]
#[ignore = "needs postgres"]
async fn a_deadlock_is_temporary_and_keeps_its_sqlstate() {
    let url = common::postgres().await;
    let pool = connect(&url).await;
    let outbox = Outbox::open(pool.clone()).await.unwrap();
    let deadlock = "CREATE FUNCTION deadlock() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE deadlock_detected; END';
        CREATE TRIGGER deadlock BEFORE UPDATE ON ferrybus_outbox EXECUTE FUNCTION deadlock()";
    run(&pool, deadlock).await;
    let error = outbox.retry(1).await.unwrap_err();
    let source =
        std::error::Error::source(&error).and_then(|source| source.downcast_ref::<sqlx::Error>());
    let code = source.and_then(|source| source.as_database_error()?.code());
    assert!(error.is_temporary() && code.as_deref() == Some("40P01"), "{error:?}");
}

/// The handler holds the lock for three leases, while a second instance looks for dead ones.
#[tokio::test(flavor = "multi_thread")]
async fn a_handler_that_holds_the_write_lock_of_its_brokers_file_finishes() {
    async fn slow(_: Message, tx: &mut Tx, cx: Context<Arc<AtomicU32>>) -> HandlerResult {
        cx.state().fetch_add(1, Ordering::SeqCst);
        effect(tx, "done").await?;
        sleep(Duration::from_secs(12)).await;
        Ok(())
    }
    let folder = tempfile::tempdir().unwrap();
    let url = format!("sqlite://{}/app.db", folder.path().display());
    let (pool, calls, mut instances) =
        (connect(&url).await, Arc::<AtomicU32>::default(), Vec::new());
    run(&pool, "CREATE TABLE effects (what text)").await;
    let inbox = Inbox::open(connect(&url).await).await.unwrap();
    for _ in 0..2 {
        let bus = ferrybus::connect(&format!("{url}?lease=4s")).await.unwrap();
        let consumer = bus.consumer("g").state(calls.clone()).on_raw(&JOBS, inbox.handler(slow));
        instances.push((consumer.start().await.unwrap(), bus));
    }
    instances[0].1.publish_message(&JOBS, Message::new("job")).await.unwrap();
    let backlog = async || instances[0].1.counts("jobs", "g").await.unwrap().backlog;
    eventually("the acknowledgement", async || backlog().await == Some(0)).await;
    assert_eq!((effects(&pool).await, calls.load(Ordering::SeqCst)), (vec!["done".to_owned()], 1));
    // Neither instance has lost its lease and joined again.
    assert_eq!(count(&pool, "ferrybus_instances WHERE id <= 2").await, 2);
    let has_heartbeat = || {
        folder
            .path()
            .read_dir()
            .unwrap()
            .any(|file| file.unwrap().file_name().to_string_lossy().contains("lease"))
    };
    eventually("the heartbeats to go", async || !has_heartbeat()).await;
}

#[tokio::test]
async fn a_sqlite_file_that_stays_locked_shows_in_health() {
    let folder = tempfile::tempdir().unwrap();
    let url = format!("sqlite://{}/app.db", folder.path().display());
    let bus = ferrybus::connect(&format!("{url}?lease=2s")).await.unwrap();
    let _consumer = bus
        .consumer("g")
        .on_raw(&JOBS, async |_: Message, _: Context| Ok(()))
        .start()
        .await
        .unwrap();
    let mut frozen = connect(&url).await.acquire().await.unwrap();
    let fullfsync = sqlx::query_scalar::<_, i64>("PRAGMA fullfsync").fetch_one(&mut *frozen);
    assert_eq!(fullfsync.await.unwrap(), 1);
    let lock = frozen.begin_with("BEGIN IMMEDIATE").await.unwrap();
    eventually("a problem", async || bus.health().await.to_string().contains("write lock")).await;
    lock.rollback().await.unwrap();
    eventually("health", async || bus.health().await.is_healthy()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_consumer_whose_claim_waits_for_the_write_lock_is_not_idle() {
    let folder = tempfile::tempdir().unwrap();
    let url = format!("sqlite://{}/bus.db", folder.path().display());
    let (bus, pool) = (ferrybus::connect(&url).await.unwrap(), connect(&url).await);
    let consumer = bus.consumer("g").on_raw(&JOBS, async |_: Message, _: Context| Ok(()));
    let running = consumer.start().await.unwrap();
    let mut other = pool.acquire().await.unwrap();
    let publish_and_lock = "INSERT INTO ferrybus_log VALUES (1, 'jobs', NULL, '[0, 12]', '[]', x'ffffffff00000000ffffffff'); BEGIN IMMEDIATE";
    sqlx::raw_sql(publish_and_lock).execute(&mut *other).await.unwrap();
    let unlocking = async {
        sleep(Duration::from_secs(4)).await;
        sqlx::raw_sql("COMMIT").execute(&mut *other).await.unwrap();
    };
    let backlog_when_idle = async {
        running.idle_for(Duration::from_secs(2)).await;
        bus.counts("jobs", "g").await.unwrap().backlog
    };
    assert_eq!(tokio::join!(backlog_when_idle, unlocking).0, Some(0));
}
