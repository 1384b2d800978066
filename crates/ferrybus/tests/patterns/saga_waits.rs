//! Sagas that wait, branch, are answered later, and are cancelled.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, SystemTime};

use ferrybus::adapter::Adapter;
use ferrybus::format::TypeFrom;
use ferrybus::saga::{
    Orchestrator, Participant, Reply, Resume, Saga, SagaBuilder, Status, Step, Wait,
};
use ferrybus::schedule::{ScheduleExt, Schedules};
use ferrybus::sqlx::{self, Any, AnyPool};
use ferrybus::{Context, ErrorKind, HandlerError, IntegrationEvent, Memory, Message, Topic};
use futures_util::future::join_all;

use crate::agency::{Agency, serve};
use crate::common::eventually;
use crate::trip::*;
use crate::{Tx, count, effect, effects, load_version_1, on_each, run};

const EVENTS: &str = "saga.trip.events";
const PLAIN: Topic = Topic::unordered("plain").with_format(&TypeFrom::Always("plain"));

#[derive(serde::Serialize, serde::Deserialize, IntegrationEvent)]
#[event(name = "plain", topic = PLAIN)]
struct Plain(String);

async fn open(pool: &AnyPool, saga: Saga<Trip>) -> Agency {
    let mut agency = Agency::open(pool, &[]).await.expect("an agency");
    agency.bus.provision(&NEWS, EVENTS).await.expect("a group");
    agency.trips = Orchestrator::open(pool.clone(), saga).await.expect("an orchestrator");
    agency
}

fn only(steps: impl FnOnce(SagaBuilder<Trip>) -> SagaBuilder<Trip>) -> Saga<Trip> {
    steps(Saga::builder("trip", 2)).build().expect("a saga")
}

impl Agency {
    async fn grant(&self, trip: &str, seat: Option<&str>) {
        let visa = Visa { trip: trip.into(), seat: seat.map(str::to_owned) };
        self.bus.publish(&visa).await.expect("an event");
    }

    async fn keeps(&self, events: i64) {
        let is_so = async || count(&self.pool, "ferrybus_saga_events").await == events;
        eventually("the stored events", is_so).await;
    }

    async fn data(&self, id: &str) -> String {
        let instance = self.sagas.get("trip", id).await.expect("a trip");
        self.sagas.data(&instance).await.expect("its data")
    }

    async fn resume(&self, id: &str, how: Resume) {
        let instance = self.sagas.get("trip", id).await.expect("a trip");
        self.sagas.resume(&instance, how, "ada").await.expect("a resume");
    }

    async fn cancel(&self, id: &str) -> bool {
        self.sagas.cancel("trip", id, "ada").await.expect("a cancel")
    }
}

#[tokio::test]
async fn an_event_ends_its_wait_whether_it_comes_early_or_in_time_and_a_late_one_is_noted() {
    on_each(async |pool| {
        let agency = open(&pool, trip_with_visa()).await;
        let _running = (agency.orchestrate(&agency.trips), agency.services().await);
        agency.grant("early", Some("1A")).await;
        agency.keeps(1).await;
        for id in ["early", "long", "long denied", "late"] {
            agency.start(&agency.trips, id).await;
        }
        agency.notes("waiting", 4).await;
        agency.grant("long", Some("2B")).await;
        agency.grant("long denied", None).await;
        assert_eq!(agency.reaches("early", Status::Completed).await, "fly pay");
        assert_eq!(agency.reaches("long", Status::Completed).await, "fly stay pay");
        assert_eq!(agency.reaches("long denied", Status::Aborted).await, "fly stay unstay unfly");
        assert_eq!(agency.data("long").await, r#"{"id":"long","seat":"2B"}"#);
        agency.pass_three_days().await;
        assert_eq!(agency.reaches("late", Status::Aborted).await, "fly unfly");
        agency.grant("late", Some("3C")).await;
        agency.notes("late", 1).await;
        assert_eq!(count(&pool, "ferrybus_saga_waits").await, 1);
    })
    .await;
}

#[tokio::test]
async fn each_event_ends_one_wait_however_it_races_with_it_and_however_often_it_comes() {
    on_each(async |pool| {
        let wait = |name| visa(name).timeout(THREE_DAYS);
        let agency = open(&pool, only(|it| it.wait(wait("first")).wait(wait("second")))).await;
        let _running = [(); 3].map(|()| agency.orchestrate(&agency.trips));
        let ids = Vec::from_iter((0..40).map(|number| number.to_string()));
        for id in &ids {
            let visa = Message::from_event(&Visa { trip: id.clone(), seat: None }).unwrap();
            let twice =
                [(); 2].map(|()| agency.bus.publish_message(&NEWS, visa.clone().with_id(id)));
            assert!(tokio::join!(join_all(twice), agency.start(&agency.trips, id)).1);
        }
        agency.notes("waiting", 80).await;
        eventually("the repeats", async || {
            agency.bus.counts(NEWS.name(), EVENTS).await.unwrap().backlog == Some(0)
        })
        .await;
        agency.keeps(0).await;
        assert_eq!(count(&pool, "ferrybus_sagas WHERE step = 'second'").await, 40);
        join_all(ids.iter().map(|id| agency.grant(id, None))).await;
        agency.notes("completed", 40).await;
        assert_eq!(count(&pool, "ferrybus_saga_waits").await, 0);
    })
    .await;
}

#[tokio::test]
#[ignore = "needs postgres"]
async fn an_event_that_is_stored_while_its_wait_is_uncommitted_is_not_missed() {
    for url in crate::postgres_urls().await {
        let pool = crate::connect(&url).await;
        let agency = open(&pool, only(|it| it.wait(visa("visa").timeout(THREE_DAYS)))).await;
        let (_running, mut tx) = (agency.orchestrate(&agency.trips), pool.begin().await.unwrap());
        agency.trips.start(&mut tx, "a", &Trip { id: "a".into(), seat: None }).await.unwrap();
        agency.grant("a", None).await;
        let seen = async || count(&pool, "ferrybus_saga_events WHERE is_new = 0").await == 1;
        eventually("a look that finds no wait", seen).await;
        tx.commit().await.unwrap();
        agency.reaches("a", Status::Completed).await;
    }
}

#[tokio::test]
async fn a_deadline_does_not_overtake_an_event_that_waits_at_the_broker() {
    on_each(async |pool| {
        let pause = Wait::for_duration("pause", |_: &Trip| THREE_DAYS);
        let saga = only(|it| {
            let is_pause = |trip: &Trip| trip.id == "pause";
            it.branch(
                "which",
                is_pause,
                |it| it.wait(pause),
                |it| it.wait(visa("visa").timeout(THREE_DAYS)),
            )
        });
        let agency = open(&pool, saga).await;
        // Another instance of the group holds the event, and is slow to store it.
        let (is_held, release) =
            (Arc::new(AtomicBool::new(false)), tokio::sync::watch::Sender::new(()));
        let (holding, released) = (is_held.clone(), release.subscribe());
        let hold = async move |_: Visa, _: Context| {
            holding.store(true, SeqCst);
            drop(released.clone().changed().await);
            Err(HandlerError::retry_after(Duration::from_secs(1), "as planned"))
        };
        let slow = agency.bus.consumer(EVENTS).on(hold).start().await.unwrap();
        agency.start(&agency.trips, "paid").await;
        agency.start(&agency.trips, "pause").await;
        agency.grant("paid", None).await;
        eventually("the event", async || is_held.load(SeqCst)).await;
        run(&pool, "UPDATE ferrybus_sagas SET due_at = due_at - 3 * 86400000 + 500").await;
        let _running = agency.orchestrate(&agency.trips);
        // This one was due later, so the other has been passed over.
        agency.reaches("pause", Status::Completed).await;
        agency.reaches("paid", Status::Running).await;
        drop(release);
        slow.stop().await.unwrap();
        agency.reaches("paid", Status::Completed).await;
    })
    .await;
}

#[tokio::test]
async fn an_event_with_no_id_counts_once_by_the_id_that_the_orchestrator_finds() {
    on_each(async |pool| {
        let wait = Wait::for_event("visa", |it: &Trip| it.id.clone(), |it: &Plain| it.0.clone());
        let broker = format!("memory://b{}", fastrand::u64(..));
        let agency = Agency::on(&pool, &broker, &[]).await.unwrap();
        let trips = Orchestrator::open(pool.clone(), only(|it| it.wait(wait.timeout(THREE_DAYS))));
        let by_body = |event: &Message| String::from_utf8(event.body().to_vec()).ok();
        agency.bus.provision(&PLAIN, EVENTS).await.unwrap();
        let _running = agency.orchestrate(&trips.await.unwrap().identify_by(by_body));
        let sender = Memory::open(&broker).unwrap().sender(&PLAIN).await.unwrap();
        sender.send(&[r#""a""#, r#""a""#, r#""b""#].map(Message::new)).await;
        let is_drained =
            async || agency.bus.counts("plain", EVENTS).await.unwrap().backlog == Some(0);
        eventually("the events", is_drained).await;
        assert_eq!(count(&pool, "ferrybus_saga_events").await, 2);
    })
    .await;
}

#[tokio::test]
async fn each_instance_computes_its_own_time() {
    on_each(async |pool| {
        let soon = SystemTime::now() + Duration::from_secs(2);
        let time = move |trip: &Trip| if trip.id == "soon" { soon } else { soon + THREE_DAYS };
        let agency = open(&pool, only(|it| it.wait(Wait::until("departure", time)))).await;
        let _running = agency.orchestrate(&agency.trips);
        agency.start(&agency.trips, "later").await;
        agency.start(&agency.trips, "soon").await;
        agency.reaches("soon", Status::Completed).await;
        assert!(agency.sagas.get("trip", "soon").await.unwrap().updated_at >= soon);
        let later = agency.sagas.get("trip", "later").await.unwrap();
        let margin = later.due_at.unwrap().duration_since(soon + THREE_DAYS).unwrap();
        assert!(later.status == Status::Running && margin <= Duration::from_millis(1));
    })
    .await;
}

#[tokio::test]
async fn a_parked_wait_takes_a_late_event_and_keeps_one_that_its_definition_failed_on() {
    on_each(async |pool| {
        let is_broken = Arc::new(AtomicBool::new(false));
        let flag = is_broken.clone();
        let wait = visa("visa").on_event(move |_, _| assert!(!flag.load(SeqCst), "as planned"));
        let agency = open(&pool, only(|it| it.wait(wait.timeout(THREE_DAYS).or_park()))).await;
        let _running = agency.orchestrate(&agency.trips);
        for id in ["late", "broken", "excused", "refused", "overruled"] {
            agency.start(&agency.trips, id).await;
        }
        agency.pass_three_days().await;
        agency.notes("parked", 5).await;
        agency.grant("late", None).await;
        agency.reaches("late", Status::Completed).await;
        is_broken.store(true, SeqCst);
        agency.grant("broken", None).await;
        agency.grant("overruled", None).await;
        agency.notes("parked", 7).await;
        is_broken.store(false, SeqCst);
        for (id, how, status) in [
            ("broken", Resume::Retry, Status::Completed),
            ("excused", Resume::AsDone, Status::Completed),
            ("overruled", Resume::AsDone, Status::Completed),
            ("refused", Resume::AsRefused, Status::Aborted),
        ] {
            agency.resume(id, how).await;
            agency.reaches(id, status).await;
        }
        agency.keeps(0).await;
    })
    .await;
}

#[tokio::test]
async fn an_old_event_is_deleted_only_once_no_running_instance_could_take_it() {
    on_each(async |pool| {
        let pause = Wait::for_duration("pause", |_: &Trip| THREE_DAYS);
        let agency = open(&pool, only(|it| it.wait(pause).wait(visa("visa").timeout(THREE_DAYS)))).await;
        let running = agency.orchestrate(&agency.trips);
        agency.start(&agency.trips, "a").await;
        agency.grant("a", None).await;
        agency.grant("stale", None).await;
        agency.keeps(2).await;
        drop(running);
        let age = "UPDATE ferrybus_sagas SET started_at = started_at - 5000000000;
            UPDATE ferrybus_saga_events SET arrived_at = arrived_at - CASE key WHEN 'a' THEN 5000000000 ELSE 9000000000 END";
        run(&pool, age).await;
        let _running = agency.orchestrate(&agency.trips);
        agency.keeps(1).await;
        agency.pass_three_days().await;
        agency.reaches("a", Status::Completed).await;
    })
    .await;
}

#[tokio::test]
async fn a_cancel_undoes_what_was_done_until_the_pivot_and_rolls_back_with_its_transaction() {
    on_each(async |pool| {
        let agency = open(&pool, trip_with_visa()).await;
        let (_running, flights) =
            (agency.orchestrate(&agency.trips), agency.service("flights").await);
        for id in ["waiting", "paying", "long"] {
            agency.start(&agency.trips, id).await;
        }
        agency.notes("waiting", 2).await;
        let mut tx = pool.begin().await.unwrap();
        assert!(agency.trips.cancel(&mut tx, "paying").await.unwrap());
        assert_eq!(
            agency.trips.cancel(&mut tx, "none").await.unwrap_err().kind(),
            ErrorKind::NotFound
        );
        tx.rollback().await.unwrap();
        agency.grant("paying", Some("1A")).await;
        agency.notes("sent", 5).await;
        // One waits for its event, one for its room, and one is at its pivot.
        assert!(agency.cancel("waiting").await && agency.cancel("long").await);
        assert!(!agency.cancel("paying").await);
        assert_eq!(agency.reaches("waiting", Status::Aborted).await, "fly unfly");
        assert_eq!(agency.data("waiting").await, r#"{"id":"waiting","seat":"cancelled"}"#);
        let _others = agency.service("others").await;
        assert!(agency.reaches("long", Status::Aborted).await.ends_with("unstay unfly"));
        assert_eq!(agency.reaches("paying", Status::Completed).await, "fly pay");
        assert!(agency.cancel("waiting").await && !agency.cancel("paying").await);
        flights.stop().await.unwrap();
    })
    .await;
}

#[tokio::test]
async fn a_step_whose_amends_are_elsewhere_is_answered_before_a_cancel_undoes_it() {
    on_each(async |pool| {
        let saga = only(|it| it.step(flight().correct(Phone::of)).pivot(Step::new("pay", Pay::of)));
        let agency = open(&pool, saga).await;
        let (_running, _others) =
            (agency.orchestrate(&agency.trips), agency.service("others").await);
        agency.start(&agency.trips, "a").await;
        assert!(agency.cancel("a").await);
        agency.notes("sent again", 1).await;
        let _flights = agency.service("flights").await;
        assert_eq!(agency.reaches("a", Status::Aborted).await, "fly phone");
    })
    .await;
}

#[tokio::test]
async fn an_instance_of_schema_1_can_be_cancelled() {
    on_each(async |pool| {
        load_version_1(&pool, "saga").await;
        let back = r#"UPDATE ferrybus_sagas SET due_at = 9000000000000, progress = replace(progress, '"place":2', '"place":1')"#;
        run(&pool, back).await;
        let agency = Agency::open(&pool, &[]).await.unwrap();
        let _running = (agency.orchestrate(&agency.trips), agency.services().await);
        assert!(agency.cancel("a").await);
        assert_eq!(agency.reaches("a", Status::Aborted).await, "unstay unfly");
    })
    .await;
}

#[tokio::test]
async fn an_instance_and_an_event_of_schema_2_still_meet() {
    on_each(async |pool| {
        ferrybus::saga::SCHEMA.migrate(&pool).await.unwrap();
        let bytes = if crate::is_sqlite(&pool).await { "x'" } else { r"'\x" };
        run(&pool, &include_str!("../fixtures/saga-2.sql").replace(r"'\x", bytes)).await;
        let agency = open(&pool, trip_with_visa()).await;
        let _running = (agency.orchestrate(&agency.trips), agency.services().await);
        assert_eq!(agency.reaches("a", Status::Aborted).await, "unfly");
        let (side, mut tx) =
            (Participant::open(pool.clone()).await.unwrap(), pool.begin().await.unwrap());
        assert!(side.answer::<Fly>(&mut tx, "u9.1", Reply::Refused(())).await.unwrap());
    })
    .await;
}

async fn promise(fly: Fly, tx: &mut Tx, cx: Context) -> Result<Reply<Fly>, HandlerError> {
    effect(tx, &format!("{} {}", fly.trip, cx.message().id().unwrap_or_default())).await?;
    Ok(Reply::Later)
}

#[tokio::test]
async fn a_participant_answers_later_once_unless_it_has_been_compensated() {
    on_each(async |pool| {
        let agency =
            open(&pool, only(|it| it.timeout(THREE_DAYS).step(flight().compensate(Unfly::of))))
                .await;
        let side = Participant::open(pool.clone()).await.unwrap().database_only();
        let flights = agency.bus.consumer("flights").on(side.handler(promise));
        let flights = flights.state(agency.refusals.clone()).on(side.handler(serve::<Unfly>));
        for id in ["a", "b", "c"] {
            agency.start(&agency.trips, id).await;
        }
        for command in agency.intercept(&FLIGHTS).await.iter().cycle().take(2) {
            agency.bus.publish_message(&FLIGHTS, command.clone()).await.unwrap();
        }
        let (_running, flights) =
            (agency.orchestrate(&agency.trips), flights.start().await.unwrap());
        eventually("the promises", async || effects(&pool).await.len() >= 3).await;
        flights.idle_for(Duration::from_millis(200)).await;
        let ids = Vec::from_iter(effects(&pool).await.iter().map(|it| it[2..].to_owned()));
        assert_eq!(ids.len(), 3);
        let answer = async |id: &str, reply: Reply<Fly>| {
            let mut tx: sqlx::Transaction<'_, Any> = pool.begin().await.unwrap();
            let counts = side.answer(&mut tx, id, reply).await.map_err(|error| error.kind());
            tx.commit().await.map(|()| counts).unwrap()
        };
        assert_eq!(answer(&ids[0], Reply::Later).await, Err(ErrorKind::Config));
        assert_eq!(answer("none.1", Reply::Refused(())).await, Err(ErrorKind::NotFound));
        let mut tx = pool.begin().await.unwrap();
        let mistake = side.answer::<Pay>(&mut tx, &ids[0], Reply::Done(None)).await.unwrap_err();
        assert!(mistake.to_string().contains("it is a `fly`, and not a `pay`"), "{mistake}");
        tx.rollback().await.unwrap();

        assert_eq!(answer(&ids[0], Reply::Done(Some("7F".into()))).await, Ok(true));
        assert_eq!(answer(&ids[0], Reply::Refused(())).await, Ok(false));
        assert_eq!(answer(&ids[1], Reply::Refused(())).await, Ok(true));
        agency.reaches("a", Status::Completed).await;
        assert_eq!(agency.data("a").await, r#"{"id":"a","seat":"7F"}"#);
        assert_eq!(agency.reaches("b", Status::Aborted).await, "");
        agency.pass_three_days().await;
        assert_eq!(agency.reaches("c", Status::Aborted).await, "unfly");
        assert_eq!(answer(&ids[2], Reply::Done(None)).await, Ok(false));
    })
    .await;
}

#[tokio::test]
async fn an_event_that_a_cancel_passes_over_is_noted_and_the_first_release_cannot_drop_the_cancel()
{
    on_each(async |pool| {
        let agency = open(&pool, only(|it| it.wait(visa("visa").timeout(THREE_DAYS)))).await;
        agency.start(&agency.trips, "a").await;
        run(
            &pool,
            "INSERT INTO ferrybus_saga_events SELECT 'e', name, event, key, not_before, 1, origin
            FROM ferrybus_saga_waits JOIN (SELECT origin FROM ferrybus_sagas) AS any_bytes ON true",
        )
        .await;
        assert!(agency.cancel("a").await);
        assert_eq!(count(&pool, "ferrybus_sagas WHERE progress LIKE '[2,{%'").await, 1);
        let _running = agency.orchestrate(&agency.trips);
        agency.reaches("a", Status::Aborted).await;
        agency.notes("late", 1).await;
    })
    .await;
}

#[tokio::test]
async fn a_cancel_and_a_schedule_wait_for_another_writer_in_a_plain_transaction() {
    on_each(async |pool| {
        let agency = open(&pool, only(|it| it.wait(visa("visa").timeout(THREE_DAYS)))).await;
        Schedules::open(pool.clone()).await.unwrap();
        agency.start(&agency.trips, "a").await;
        let pool = crate::widened(&pool, 2).await;
        for cancels in [true, false] {
            let (mut other, mut tx) = (pool.begin().await.unwrap(), pool.begin().await.unwrap());
            effect(&mut other, "first").await.unwrap();
            let writing = async {
                match cancels {
                    true => agency.trips.cancel(&mut tx, "a").await.map(drop),
                    false => {
                        tx.schedule_message("k", SystemTime::now(), &NEWS, Message::default()).await
                    }
                }
            };
            let committing = async {
                tokio::time::sleep(Duration::from_millis(200)).await;
                other.commit().await.unwrap();
            };
            tokio::join!(writing, committing).0.unwrap();
            tx.commit().await.unwrap();
        }
    })
    .await;
}
