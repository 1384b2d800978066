use std::collections::HashSet;
use std::future::pending;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use ferrybus::format::MassTransit;
use ferrybus::outbox::Outbox;
use ferrybus::schedule::{Cron, Missed, ScheduleExt, Schedules, due_time};
use ferrybus::sqlx::{self, Any, AnyPool};
use ferrybus::{Bus, Context, ErrorKind, Message, RunningConsumer, Topic};
use parking_lot::Mutex;

use crate::common::eventually;
use crate::{Background, count, load_version_1, on_each, run};

const CHORES: Topic = Topic::ordered("chores");
const DAY: Duration = Duration::from_secs(86_400);

type Seen = Arc<Mutex<Vec<Message>>>;

struct Office {
    bus: Bus,
    outbox: Outbox<Any>,
    schedules: Schedules<Any>,
    seen: Seen,
    _consumer: RunningConsumer,
}

fn chore(text: &str) -> Message {
    Message::new(text.to_owned()).with_key("k")
}

fn new_year(year: u32) -> SystemTime {
    humantime::parse_rfc3339(&format!("{year}-01-01T00:00:00Z")).expect("a time")
}

impl Office {
    async fn open(pool: &AnyPool) -> Self {
        let (bus, seen) = (ferrybus::connect("memory://").await.expect("a bus"), Seen::default());
        let note = async |message: Message, cx: Context<Seen>| {
            cx.state().lock().push(message);
            Ok(())
        };
        let consumer = bus.consumer("g").state(seen.clone()).on_raw(&CHORES, note).start().await;
        Self {
            schedules: Schedules::open(pool.clone()).await.expect("schedules"),
            outbox: Outbox::open(pool.clone()).await.expect("an outbox"),
            _consumer: consumer.expect("a consumer"),
            bus,
            seen,
        }
    }

    fn scheduler(&self) -> Background {
        Background::new(self.schedules.scheduler(&self.bus).run_until(pending::<()>()))
    }

    fn start(&self) -> [Background; 2] {
        [self.scheduler(), Background::new(self.outbox.relay(&self.bus).run_until(pending::<()>()))]
    }

    async fn add(&self, key: &str, when: impl Into<ferrybus::schedule::When>) {
        self.schedules.schedule_message(key, when, &CHORES, chore(key)).await.expect("a schedule");
    }

    async fn keys(&self, prefix: &str) -> Vec<String> {
        let listed = self.schedules.list(prefix, "").await.expect("a list");
        listed.into_iter().map(|it| it.key).collect()
    }

    async fn sees(&self, count: usize) -> Vec<Message> {
        eventually("the messages", async || self.seen.lock().len() >= count).await;
        self.seen.lock().clone()
    }
}

/// As if nothing had run since then.
async fn fall_behind(pool: &AnyPool, since: SystemTime) {
    let since = since.duration_since(UNIX_EPOCH).expect("a time").as_millis();
    run(pool, &format!("UPDATE ferrybus_schedules SET due_at = {since}, check_at = {since}")).await;
}

#[tokio::test]
async fn a_schedule_is_listed_moved_and_cancelled_with_its_transaction() {
    on_each(async |pool| {
        let (office, later) = (Office::open(&pool).await, new_year(2100));
        let _running = office.start();
        for key in ["order/1", "order/2", "order/3", "Order", "other"] {
            office.add(key, later).await;
        }
        for commits in [false, true] {
            let mut tx = pool.begin().await.unwrap();
            tx.schedule_message("order/4", later, &CHORES, chore("new")).await.unwrap();
            assert!(tx.cancel_schedule("order/1").await.unwrap());
            assert!(tx.reschedule("order/2", later + DAY).await.unwrap());
            assert!(!tx.cancel_schedule("order/9").await.unwrap());
            let listed = tx.list_schedules("order/", "").await.unwrap();
            let listed = Vec::from_iter(listed.iter().map(|it| (&*it.key, it.due)));
            assert_eq!(listed, [("order/2", later + DAY), ("order/3", later), ("order/4", later)]);
            if commits { tx.commit().await } else { tx.rollback().await }.unwrap();
            assert_eq!(office.keys("order/").await[0], if commits { "order/2" } else { "order/1" });
        }
        assert_eq!(office.schedules.list("order/", "order/3").await.unwrap()[0].key, "order/4");

        let replacement = chore("replaced").with_id("mine");
        office.schedules.schedule_message("order/3", later, &CHORES, replacement).await.unwrap();
        let soon = SystemTime::now() + Duration::from_millis(300);
        assert!(office.schedules.reschedule("order/3", soon).await.unwrap());
        let [fired] = &office.sees(1).await[..] else { panic!("more than one has fired") };
        assert_eq!((fired.body(), fired.id()), (&b"replaced"[..], Some("mine")));
        assert!(due_time(fired) >= Some(soon) && fired.time() >= due_time(fired), "{fired:?}");
        assert!(!office.schedules.cancel("order/3").await.unwrap());
        assert!(!office.schedules.reschedule("order/3", later).await.unwrap());
    })
    .await;
}

#[tokio::test]
async fn a_cancel_wins_exactly_when_the_message_does_not_fire() {
    on_each(async |pool| {
        let office = Office::open(&pool).await;
        let keys = Vec::from_iter((0..300).map(|number| format!("{number:03}")));
        let mut tx = pool.begin().await.unwrap();
        for (key, place) in keys.iter().zip(0..) {
            let due = UNIX_EPOCH + Duration::from_secs(place);
            tx.schedule_message(key, due, &CHORES, chore(key)).await.unwrap();
        }
        tx.commit().await.unwrap();
        // The cancels start at the other end, so that they meet the schedulers.
        let (mut lost, mut schedulers) = (HashSet::new(), Vec::new());
        for key in keys.iter().rev() {
            if !office.schedules.cancel(key).await.unwrap() {
                lost.insert(key.clone().into_bytes());
            }
            if schedulers.is_empty() {
                schedulers.extend([office.scheduler(), office.scheduler()]);
                eventually("a firing", async || count(&pool, "ferrybus_outbox").await > 0).await;
            }
        }
        let fired = sqlx::query_scalar::<_, Vec<u8>>("SELECT payload FROM ferrybus_outbox");
        let fired = fired.fetch_all(&pool).await.unwrap();
        assert!((1..300).contains(&lost.len()) && fired.len() == lost.len());
        assert_eq!(HashSet::from_iter(fired), lost);
    })
    .await;
}

#[tokio::test]
async fn missed_runs_outlast_a_restart_and_follow_their_policy() {
    on_each(async |pool| {
        let office = Office::open(&pool).await;
        let declare = async || {
            for missed in [Missed::All, Missed::Latest, Missed::Skip] {
                let cron = Cron::new("0 0 0 1 1 * 2021-2023,2100", "UTC").unwrap();
                office.add(missed.as_str(), cron.missed(missed)).await;
            }
        };
        declare().await;
        fall_behind(&pool, new_year(2021)).await;
        declare().await;
        let _running = office.start();
        let is_ahead = |it: &ferrybus::schedule::Scheduled| it.due == new_year(2100);
        let listed = async || office.schedules.list("", "").await.unwrap();
        eventually("all to catch up", async || listed().await.iter().all(is_ahead)).await;
        eventually("the relay", async || count(&pool, "ferrybus_outbox").await == 0).await;
        let seen = office.sees(4).await;
        let runs = |key: &str| {
            Vec::from_iter(
                seen.iter().filter(|it| it.body() == key.as_bytes()).filter_map(due_time),
            )
        };
        assert_eq!(runs("all"), [2021, 2022, 2023].map(new_year));
        assert_eq!((runs("latest"), runs("skip")), (vec![new_year(2023)], vec![]));
        assert_eq!(HashSet::<_>::from_iter(seen.iter().map(Message::id)).len(), 4);

        // A restored database fires a run again, with the id that it had.
        assert!(office.schedules.cancel("all").await.unwrap());
        declare().await;
        fall_behind(&pool, new_year(2023)).await;
        let again = office.sees(6).await;
        assert_eq!(HashSet::<_>::from_iter(again.iter().map(Message::id)).len(), 4);
    })
    .await;
}

#[tokio::test]
async fn a_run_that_is_moved_into_the_past_fires_once_and_not_at_its_old_time() {
    on_each(async |pool| {
        let office = Office::open(&pool).await;
        office.add("yearly", Cron::new("0 0 0 1 1 * 2001-2020,2100,2101", "UTC").unwrap()).await;
        assert!(office.schedules.reschedule("yearly", new_year(2000)).await.unwrap());
        let _running = office.scheduler();
        let due = async || office.schedules.list("", "").await.unwrap()[0].due;
        eventually("the run", async || due().await == new_year(2101)).await;
        assert_eq!(count(&pool, "ferrybus_outbox").await, 1);
    })
    .await;
}

#[tokio::test]
async fn each_run_has_its_own_id_inside_an_envelope_too() {
    on_each(async |pool| {
        let (office, topic) = (Office::open(&pool).await, CHORES.with_format(&MassTransit));
        let (cron, event) = (Cron::new("0 0 0 1 1 * 2021,2022,2100", "UTC").unwrap(), chore("{}"));
        office.schedules.schedule_message("k", cron, &topic, event.with_type("A:B")).await.unwrap();
        fall_behind(&pool, new_year(2021)).await;
        let _running = office.start();
        let seen = office.sees(2).await;
        assert_ne!(seen[0].id(), seen[1].id());
        for message in seen {
            let envelope: serde_json::Value = serde_json::from_slice(message.body()).unwrap();
            assert_eq!(envelope["messageId"].as_str(), message.id());
        }
    })
    .await;
}

#[tokio::test]
async fn what_cannot_fire_is_refused_or_shown_and_holds_up_nothing() {
    on_each(async |pool| {
        let (office, now) = (Office::open(&pool).await, SystemTime::now());
        let large = chore(&"x".repeat(2000));
        office
            .schedules
            .schedule_message("large", UNIX_EPOCH, &CHORES, large.clone())
            .await
            .unwrap();
        office.outbox.set_max_message_bytes(1000).await.unwrap();
        let mut tx = pool.begin().await.unwrap();
        for (key, message, kind) in [
            ("other", large, ErrorKind::TooLarge),
            ("", chore("x"), ErrorKind::Config),
            ("keyless", Message::new("x"), ErrorKind::InvalidMessage),
        ] {
            let refusal = tx.schedule_message(key, now, &CHORES, message).await.unwrap_err();
            assert_eq!(refusal.kind(), kind, "{refusal}");
        }
        let past = Cron::new("0 0 0 1 1 * 2020", "UTC").unwrap();
        let refusal = tx.schedule_message("past", past, &CHORES, chore("x")).await.unwrap_err();
        assert!(refusal.to_string().contains("no time to come"), "{refusal}");
        tx.schedule_message("small", now, &CHORES, chore("small")).await.unwrap();
        tx.commit().await.unwrap();

        let _running = office.start();
        assert_eq!(office.sees(1).await[0].body(), b"small");
        let is_told =
            |text: &String| text.contains("\"large\" cannot fire: the message is too large");
        eventually("health", async || office.bus.health().await.problems().iter().any(is_told))
            .await;
        office.outbox.set_max_message_bytes(None).await.unwrap();
        assert!(office.schedules.reschedule("large", now).await.unwrap());
        assert_eq!(office.sees(2).await[1].body().len(), 2000);
        eventually("health", async || office.bus.health().await.problems().is_empty()).await;
    })
    .await;
}

#[tokio::test]
async fn schedules_of_schema_1_still_fire() {
    on_each(async |pool| {
        load_version_1(&pool, "schedule").await;
        let office = Office::open(&pool).await;
        let _running = office.start();
        let seen = office.sees(2).await;
        let runs = Vec::from_iter(seen.iter().map(|it| (it.body(), due_time(it).unwrap())));
        let in_berlin = new_year(2026) - Duration::from_secs(3600);
        assert_eq!(runs, [(&b"yearly"[..], in_berlin), (b"once", new_year(2026))]);
        assert_eq!(office.keys("").await, [""; 0]);
    })
    .await;
}
