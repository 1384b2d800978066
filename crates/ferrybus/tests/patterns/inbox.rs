use std::time::Duration;

use ferrybus::inbox::Inbox;
use ferrybus::outbox::{Outbox, OutboxExt};
use ferrybus::sqlx::{self, Any, AnyPool};
use ferrybus::{Bus, Context, HandlerResult, Message, RetryPolicy, RunningConsumer, Topic};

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

#[tokio::test]
async fn a_message_is_forgotten_after_the_retention() {
    on_each(async |pool| {
        let (bus, inbox) = open(&pool, "memory://").await;
        let consumers = [start(&bus, &inbox.retention(Duration::from_millis(1)), "a").await];
        for id in ["1", "1", "2"] {
            deliver(&bus, &consumers, &[Message::new("job").with_id(id)]).await;
        }
        assert_eq!(effects(&pool).await.len(), 3);
        let fresh = Inbox::open(pool.clone()).await.unwrap();
        deliver(&bus, &[start(&bus, &fresh, "b").await], &[Message::new("job").with_id("3")]).await;
        let old = "ferrybus_inbox WHERE group_name = 'a'";
        eventually("a sweep", async || count(&pool, old).await <= 1).await;
    })
    .await;
}

/// Rows are written to a SQLite broker as another client would, with no headers.
#[tokio::test]
async fn a_message_with_no_id_is_known_by_its_position_or_a_rule() {
    on_each(async |pool| {
        let folder = tempfile::tempdir().unwrap();
        let url = format!("sqlite://{}/bus.db", folder.path().display());
        let ((bus, inbox), broker) = (open(&pool, &url).await, ferrybus::database::connect(&url).await.unwrap());
        let by_key = |message: &Message| Some(format!("{:?}", message.key()?));
let consumer = start(&bus, &inbox.identify_by(by_key), "a").await; for (position, key) in [(7, None), (7, None), (8, None), (9, Some(&b"k"[..])), (10, Some(b"k"))] {
            let insert = "INSERT INTO ferrybus_messages (id, queue, due_at, key, headers, payload) VALUES ($1, 1, 0, $2, x'', x'6a')";
            sqlx::query(insert).bind(position).bind(key).execute(&broker).await.unwrap();
            eventually("an acknowledgement", async || count(&broker, "ferrybus_messages").await == 0).await;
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
        let _consumer = start(&bus, &inbox, "a").await;
        run(&pool, "ALTER TABLE ferrybus_inbox RENAME TO away").await;
        bus.publish_message(&JOBS, Message::new("job")).await.unwrap();
        // All four attempts would fit in this.
        tokio::time::sleep(Duration::from_millis(400)).await;
        run(&pool, "ALTER TABLE away RENAME TO ferrybus_inbox").await;
        eventually("the effect", async || effects(&pool).await == ["a job"]).await;
    })
    .await;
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
