use std::time::{Duration, SystemTime};

use ferrybus::adapter::Adapter;
use ferrybus::inbox::Inbox;
use ferrybus::outbox::{Outbox, OutboxExt};
use ferrybus::sqlx::{self, Any, AnyPool};
use ferrybus::{Bus, Context, HandlerResult, Memory, Message, RetryPolicy, RunningConsumer, Topic};

use crate::common::eventually;
use crate::{Tx, count, effect, effects, load_version_1, on_each, run};

const JOBS: Topic = Topic::unordered("jobs");

async fn work(message: Message, tx: &mut Tx, cx: Context) -> HandlerResult {
    let text = str::from_utf8(message.body())?;
    effect(tx, &format!("{} {text}", cx.group())).await?;
    tx.publish_message(&Topic::unordered("done"), Message::default()).await?;
    match (text, cx.attempt()) {
        ("fails once", 1) => return Err("as planned".into()),
        ("swallows an error", 1) => drop(sqlx::query("SELECT nonsense").execute(&mut **tx).await),
        _ => {}
    }
    Ok(())
}

async fn start(bus: &Bus, inbox: &Inbox<Any>, group: &str) -> RunningConsumer {
    let consumer = bus.consumer(group).retry(RetryPolicy::new().backoff(Duration::from_millis(10)));
    consumer.on_raw(&JOBS, inbox.handler(work)).start().await.expect("a consumer")
}

async fn open(pool: &AnyPool, broker: &str) -> (Bus, Inbox<Any>) {
    Outbox::open(pool.clone()).await.expect("an outbox");
    (
        ferrybus::connect(broker).await.expect("a bus"),
        Inbox::open(pool.clone()).await.expect("an inbox"),
    )
}

async fn deliver(bus: &Bus, consumers: &[RunningConsumer], messages: &[Message]) {
    let publishes = messages.iter().map(|message| bus.publish_message(&JOBS, message.clone()));
    futures_util::future::try_join_all(publishes).await.expect("a publish");
    futures_util::future::join_all(
        consumers.iter().map(|one| one.idle_for(Duration::from_millis(300))),
    )
    .await;
}

#[tokio::test]
async fn each_group_acts_once_however_many_get_a_message_at_once() {
    on_each(async |pool| {
        let (bus, inbox) = open(&pool, "memory://").await;
        let consumers = futures_util::future::join_all(
            ["a", "a", "b", "b"].map(|group| start(&bus, &inbox, group)),
        )
        .await;
        let mut messages = vec![Message::new("job").with_id("1"); 40];
        messages.push(Message::new("other").with_id("1").with_header("ce_source", "/other"));
        deliver(&bus, &consumers, &messages).await;
        assert_eq!(effects(&pool).await, ["a job", "a other", "b job", "b other"]);
        assert_eq!(count(&pool, "ferrybus_outbox").await, 4);
    })
    .await;
}

#[tokio::test]
async fn a_failed_attempt_leaves_nothing_behind() {
    on_each(async |pool| {
        let (bus, inbox) = open(&pool, "memory://").await;
        deliver(
            &bus,
            &[start(&bus, &inbox, "a").await],
            &["fails once", "swallows an error"].map(Message::new),
        )
        .await;
        assert_eq!(effects(&pool).await, ["a fails once", "a swallows an error"]);
        assert_eq!(count(&pool, "ferrybus_outbox").await, 2);
    })
    .await;
}

const DAY: Duration = Duration::from_secs(86_400);

fn sent_days_ago(days: u32, id: &str) -> Message {
    let time = humantime::format_rfc3339(SystemTime::now() - DAY * days).to_string();
    Message::new(id.to_owned()).with_id(id).with_header("ce_time", time)
}

async fn reasons(bus: &Bus) -> Vec<String> {
    let letters = bus.dead_letters("jobs", "a").list().await.expect("dead letters");
    letters.iter().map(|letter| letter.failure().reason().to_owned()).collect()
}

#[tokio::test]
async fn a_message_that_is_older_than_the_memory_is_dead_lettered_until_someone_decides() {
    on_each(async |pool| {
        let (bus, inbox) = open(&pool, "memory://").await;
        let consumers = [start(&bus, &inbox, "a").await];
        deliver(&bus, &consumers, &[sent_days_ago(30, "young"), sent_days_ago(32, "old")]).await;
        assert_eq!(effects(&pool).await, ["a young"]);
        assert!(matches!(&reasons(&bus).await[..], [reason] if reason.contains("older than the inbox's memory")));

        let queue = bus.dead_letters("jobs", "a");
        let letter = queue.list().await.unwrap().remove(0);
        queue.replay_edited(&letter, letter.message().clone().with_header("checked", "yes")).await.unwrap();
        eventually("the effect", async || effects(&pool).await == ["a old", "a young"]).await;

        let trusting = [start(&bus, &inbox.apply_old_messages(), "b").await];
        deliver(&bus, &trusting, &[sent_days_ago(99, "ancient")]).await;
        assert!(effects(&pool).await.contains(&"b ancient".to_owned()));
    })
    .await;
}

#[tokio::test]
async fn a_duplicate_of_a_forgotten_message_is_not_applied_after_the_retention_is_raised() {
    on_each(async |pool| {
        let ((bus, inbox), message) = (open(&pool, "memory://").await, sent_days_ago(20, "first"));
        let consumers = [start(&bus, &inbox, "a").await];
        deliver(&bus, &consumers, std::slice::from_ref(&message)).await;
        let [consumer] = consumers;
        consumer.stop().await.unwrap();
        run(&pool, "UPDATE ferrybus_inbox SET expires_at = sent_at + 1").await;

        let patient = Inbox::open(pool.clone()).await.unwrap().retention(Duration::MAX);
        let consumers = [start(&bus, &patient, "a").await];
        deliver(&bus, &consumers, &[sent_days_ago(19, "second")]).await;
        eventually("a sweep", async || count(&pool, "ferrybus_inbox").await == 1).await;
        deliver(&bus, &consumers, &[message]).await;
        assert_eq!(
            (effects(&pool).await.join(","), reasons(&bus).await.len()),
            ("a first,a second".into(), 1)
        );
    })
    .await;
}

#[tokio::test]
async fn the_age_of_a_scheduled_event_counts_from_when_it_is_due() {
    on_each(async |pool| {
        let (bus, inbox) = open(&pool, "memory://").await;
        let (_consumer, mut tx) = (start(&bus, &inbox, "a").await, pool.begin().await.unwrap());
        tx.publish_message_at(SystemTime::now(), &JOBS, sent_days_ago(60, "reminder"))
            .await
            .unwrap();
        tx.publish_message(&JOBS, sent_days_ago(60, "backfill")).await.unwrap();
        tx.commit().await.unwrap();
        let relay = Outbox::open(pool.clone()).await.unwrap().relay(&bus);
        relay
            .run_until(eventually("the effect", async || {
                effects(&pool).await == ["a reminder"] && reasons(&bus).await.len() == 1
            }))
            .await
            .unwrap();
    })
    .await;
}

/// RabbitMQ's adapter shows a foreign `message_id` as an id with no other attribute.
#[tokio::test]
async fn a_foreign_id_that_repeats_loses_no_message() {
    on_each(async |pool| {
        let memory = Memory::open("memory://").unwrap();
        let (bus, inbox) = (Bus::new(memory.clone()), open(&pool, "memory://").await.1);
        let by_payload = |message: &Message| String::from_utf8(message.body().into()).ok();
        let consumers = [
            start(&bus, &inbox, "a").await,
            start(&bus, &inbox.identify_by(by_payload), "b").await,
        ];
        let sender = memory.sender(&JOBS).await.unwrap();
        for text in ["x", "x", "y"] {
            sender.send(&[Message::new(text).with_id("order")]).await.remove(0).unwrap();
            deliver(&bus, &consumers, &[]).await;
        }
        // A CloudEvent's own id still comes first.
        deliver(&bus, &consumers, &[Message::new("y")]).await;
        assert_eq!(effects(&pool).await, ["a x", "a y", "b x", "b y", "b y"]);
        assert!(matches!(&reasons(&bus).await[..], [reason] if reason.contains("identify_by")));
        // With no time, they could never be found too old.
        assert_eq!(count(&pool, "ferrybus_inbox WHERE expires_at > 9000000000000").await, 3);
    })
    .await;
}

/// Rows are written to a SQLite broker as another client would, with no headers.
#[tokio::test]
async fn a_message_with_no_id_is_known_by_its_position_or_a_rule() {
    on_each(async |pool| {
        let folder = tempfile::tempdir().unwrap();
        let url = format!("sqlite://{}/bus.db", folder.path().display());
        let ((bus, inbox), broker) = (open(&pool, &url).await, crate::connect(&url).await);
        let by_key = |message: &Message| Some(format!("{:?}", message.key()?));
        let consumer = start(&bus, &inbox.identify_by(by_key), "a").await;
        // A group that reads nothing keeps the rows from being freed while they are written again.
        bus.provision(&JOBS, "stopped").await.unwrap();
        for (number, key) in [(7, "ffffffff"), (7, "ffffffff"), (8, "ffffffff"), (9, "000000016b"), (10, "000000016b")] {
            let rows = format!(
                "BEGIN IMMEDIATE; REPLACE INTO ferrybus_log VALUES ({number}, 'jobs', 0, '[0, {size}]', '[]', x'{key}00000000000000016a');
                INSERT INTO ferrybus_pending VALUES (NULL, 1, NULL, 0, NULL, json_array(json_array({number} << 15, {size}, NULL, 0, NULL))); COMMIT",
                size = key.len() / 2 + 9,
            );
            run(&broker, &rows).await;
            eventually("an acknowledgement", async || count(&broker, "ferrybus_pending").await == 0).await;
        }
        consumer.stop().await.unwrap();
        assert_eq!(effects(&pool).await, ["a j"; 3]);
    })
    .await;
}

#[tokio::test]
async fn trouble_with_the_database_uses_no_attempt() {
    on_each(async |pool| {
        let (bus, inbox) = open(&pool, "memory://").await;
        let timeout = Duration::from_secs(2);
        let consumer = bus.consumer("a").retry(RetryPolicy::new().attempts(1));
        let consumer = consumer.handler_timeout(timeout).on_raw(&JOBS, inbox.handler(work));
        let _consumer = consumer.start().await.unwrap();
        run(&pool, "ALTER TABLE ferrybus_inbox RENAME TO away").await;
        bus.publish_message(&JOBS, Message::new("job")).await.unwrap();
        eventually("a pause", async || bus.health().await.to_string().contains("is paused")).await;
        // The only attempt would have timed out by now.
        tokio::time::sleep(timeout).await;
        run(&pool, "ALTER TABLE away RENAME TO ferrybus_inbox").await;
        eventually("the effect", async || effects(&pool).await == ["a job"]).await;
    })
    .await;
}

#[tokio::test]
#[ignore = "needs postgres, pgbouncer"]
async fn a_message_that_always_costs_its_connection_is_dead_lettered() {
    async fn hang_up(_: Message, tx: &mut Tx, _: Context) -> HandlerResult {
        drop(sqlx::query("SELECT pg_terminate_backend(pg_backend_pid())").execute(&mut **tx).await);
        Ok(())
    }
    for url in crate::postgres_urls().await {
        let (bus, inbox) = open(&crate::connect(&url).await, "memory://").await;
        let consumer = bus.consumer("a").retry(RetryPolicy::new().attempts(1));
        let _consumer = consumer.on_raw(&JOBS, inbox.handler(hang_up)).start().await.unwrap();
        bus.publish_message(&JOBS, Message::new("job")).await.unwrap();
        eventually("a dead letter", async || reasons(&bus).await.len() == 1).await;
    }
}

#[tokio::test]
async fn a_record_of_schema_1_still_stops_a_duplicate() {
    on_each(async |pool| {
        load_version_1(&pool, "inbox").await;
        let (bus, inbox) = open(&pool, "memory://").await;
        let messages =
            ["1", "2"].map(|id| Message::new(id).with_id(id).with_header("ce_source", "/shop"));
        deliver(&bus, &[start(&bus, &inbox, "a").await], &messages).await;
        assert_eq!(effects(&pool).await, ["a 2"]);
    })
    .await;
}

#[tokio::test]
async fn a_record_of_schema_1_that_is_swept_lets_no_duplicate_through() {
    on_each(async |pool| {
        load_version_1(&pool, "inbox").await;
        let yesterday = (SystemTime::now() - DAY).duration_since(SystemTime::UNIX_EPOCH).unwrap();
        run(&pool, &format!("UPDATE ferrybus_inbox SET expires_at = {}", yesterday.as_millis()))
            .await;
        let (bus, inbox) = open(&pool, "memory://").await;
        let consumers = [start(&bus, &inbox.retention(Duration::MAX), "a").await];
        deliver(&bus, &consumers, &[sent_days_ago(31, "2")]).await;
        eventually("a sweep", async || count(&pool, "ferrybus_inbox").await == 1).await;
        deliver(&bus, &consumers, &[sent_days_ago(33, "1").with_header("ce_source", "/shop")])
            .await;
        assert_eq!((effects(&pool).await.join(","), reasons(&bus).await.len()), ("a 2".into(), 1));
    })
    .await;
}
