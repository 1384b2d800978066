use std::time::Duration;

use ferrybus::outbox::Outbox;
use ferrybus::saga::{Orchestrator, Query, Resume, Status};
use ferrybus::{ErrorKind, sqlx};

use crate::agency::*;
use crate::common::{self, eventually};
use crate::proxy::Proxy;
use crate::trip::*;
use crate::{Background, connect, count, load_version_1, on_each, run};

#[tokio::test]
async fn each_ending_has_its_commands_once_and_in_order_with_three_orchestrators() {
    on_each(async |pool| {
        let agency = Agency::open(&pool, &["b fly", "c pay", "d mail"]).await.unwrap();
        let _running =
            ([(); 3].map(|()| agency.orchestrate(&agency.trips)), agency.services().await);
        for id in ["a", "b", "c", "d"] {
            assert!(
                agency.start(&agency.trips, id).await && !agency.start(&agency.trips, id).await
            );
        }
        assert_eq!(agency.reaches("a", Status::Completed).await, "fly stay pay mail");
        assert_eq!(agency.reaches("b", Status::Aborted).await, "");
        assert_eq!(agency.reaches("c", Status::Aborted).await, "fly stay unstay unfly");
        assert_eq!(agency.reaches("d", Status::Completed).await, "fly stay pay phone");
        let first = agency.sagas.get("trip", "a").await.unwrap();
        assert_eq!(agency.sagas.data(&first).await.unwrap(), r#"{"id":"a","seat":"12A"}"#);
        let aborted = agency.sagas.list(&Query::default().status(Status::Aborted)).await.unwrap();
        assert_eq!(Vec::from_iter(aborted.iter().map(|trip| &trip.id)), ["b", "c"]);
    })
    .await;
}

#[tokio::test]
async fn a_start_that_is_rolled_back_sends_nothing() {
    on_each(async |pool| {
        let trips = Orchestrator::open(pool.clone(), trip()).await.unwrap();
        let mut tx = pool.begin().await.unwrap();
        trips.start(&mut tx, "a", &Trip::default()).await.unwrap();
        tx.rollback().await.unwrap();
        assert_eq!(count(&pool, "ferrybus_outbox").await + count(&pool, "ferrybus_sagas").await, 0);
    })
    .await;
}

#[tokio::test]
async fn a_step_that_times_out_is_undone_whichever_command_arrives_first() {
    for (order, is_database_only, expected, ignored) in [
        ([0, 1, 0], true, "fly unfly", 2),
        ([1, 0, 1], true, "", 1),
        ([1, 0, 1], false, "unfly", 1),
    ] {
        on_each(async |pool| {
            let agency = Agency { is_database_only, ..Agency::open(&pool, &[]).await.unwrap() };
            agency.start(&agency.trips, "a").await;
            let mut commands = agency.intercept(&FLIGHTS).await;
            // No orchestrator was running when it was due.
            agency.pass_three_days().await;
            let _orchestrators = [(); 3].map(|()| agency.orchestrate(&agency.trips));
            commands.extend(agency.intercept(&FLIGHTS).await);
            let flights = agency.service("flights").await;
            for place in order {
                agency.bus.publish_message(&FLIGHTS, commands[place].clone()).await.unwrap();
                flights.idle_for(Duration::from_millis(100)).await;
            }
            agency.notes("ignored", ignored).await;
            agency.notes("timed out", 1).await;
            assert_eq!(agency.reaches("a", Status::Aborted).await, expected);
        })
        .await;
    }
}

#[tokio::test]
async fn a_compensation_that_keeps_failing_parks_until_an_operator_resumes_it() {
    on_each(async |pool| {
        let agency =
            Agency::open(&pool, &["a pay", "a unstay", "b pay", "b unstay"]).await.unwrap();
        let _running = (agency.orchestrate(&agency.trips), agency.services().await);
        for id in ["a", "b"] {
            agency.start(&agency.trips, id).await;
            assert_eq!(agency.reaches(id, Status::Parked).await, "fly stay");
        }
        let [a, b] = &agency.sagas.list(&Query::default().stuck()).await.unwrap()[..] else {
            panic!()
        };
        assert_eq!((&*a.step, a.failures, a.due_at), ("room", 2, None));
        agency.refusals.lock().unwrap().remove("a unstay");
        agency.sagas.resume(a, Resume::Retry, "ada").await.unwrap();
        agency.sagas.resume(b, Resume::AsDone, "ada").await.unwrap();
        let again = agency.sagas.resume(b, Resume::AsDone, "bo").await.unwrap_err();
        assert_eq!(again.kind(), ErrorKind::Conflict);
        assert_eq!(agency.reaches("a", Status::Aborted).await, "fly stay unstay unfly");
        assert_eq!(agency.reaches("b", Status::Aborted).await, "fly stay unfly");
        let history = agency.sagas.history(b).await.unwrap();
        assert!(history.iter().any(|entry| entry.detail == "as done, by ada"), "{history:?}");
        assert!(agency.sagas.list(&Query::default().stuck()).await.unwrap().is_empty());
    })
    .await;
}

#[tokio::test]
async fn an_instance_finishes_in_the_version_that_it_began_in() {
    on_each(async |pool| {
        let agency = Agency::open(&pool, &[]).await.unwrap();
        agency.start(&agency.trips, "old").await;
        let changed = Orchestrator::open(pool.clone(), up_to_payment(1).build().unwrap()).await;
        assert!(changed.unwrap_err().to_string().contains("raise its version"));
        let second =
            Orchestrator::open(pool.clone(), up_to_payment(2).build().unwrap()).await.unwrap();
        let _running = (agency.orchestrate(&second), agency.services().await);
        agency.start(&second, "new").await;
        assert_eq!(agency.reaches("new", Status::Completed).await, "fly stay pay");
        agency.notes("received", 1).await;
        let _both = agency.orchestrate(&second.also(trip()).await.unwrap());
        assert_eq!(agency.reaches("old", Status::Completed).await, "fly stay pay mail");
    })
    .await;
}

#[tokio::test]
async fn a_pivot_of_schema_1_that_timed_out_is_asked_again_and_not_done_twice() {
    on_each(async |pool| {
        load_version_1(&pool, "saga").await;
        let agency = Agency::open(&pool, &[]).await.unwrap();
        assert!(agency.sagas.list(&Query::default().stuck()).await.unwrap()[0].is_overdue);
        let _running = (agency.orchestrate(&agency.trips), agency.services().await);
        assert_eq!(agency.reaches("a", Status::Completed).await, "mail");
    })
    .await;
}

#[tokio::test]
async fn a_reply_that_waited_goes_before_its_timeout_and_a_damaged_instance_holds_up_no_other() {
    on_each(async |pool| {
        let agency = Agency::open(&pool, &[]).await.unwrap();
        agency.start(&agency.trips, "answered").await;
        let flights = agency.service("flights").await;
        let answers = async || {
            count(&pool, "ferrybus_saga_answers").await - count(&pool, "ferrybus_outbox").await
        };
        eventually("the reply", async || answers().await == 1).await;
        flights.stop().await.unwrap();
        for id in ["damaged", "silent"] {
            agency.start(&agency.trips, id).await;
        }
        run(&pool, "UPDATE ferrybus_sagas SET progress = '?', due_at = 0 WHERE id = 'damaged'")
            .await;
        agency.pass_three_days().await;
        let _running = agency.orchestrate(&agency.trips);
        agency.reaches("silent", Status::Compensating).await;
        assert_eq!(agency.sagas.get("trip", "answered").await.unwrap().step, "room");
    })
    .await;
}

#[tokio::test]
async fn a_payment_that_is_taken_after_an_operator_called_it_refused_is_not_passed_over() {
    on_each(async |pool| {
        load_version_1(&pool, "saga").await;
        let agency = Agency::open(&pool, &[]).await.unwrap();
        let _running = agency.orchestrate(&agency.trips);
        agency.notes("sent again", 1).await;
        agency.pass_three_days().await;
        let resume = async |how| {
            agency.reaches("a", Status::Parked).await;
            let trip = agency.sagas.get("trip", "a").await.unwrap();
            agency.sagas.resume(&trip, how, "ada").await.unwrap();
        };
        resume(Resume::AsRefused).await;
        agency.reaches("a", Status::Compensating).await;
        let _services = agency.services().await;
        agency.notes("contradicted", 1).await;
        resume(Resume::Retry).await;
        assert_eq!(agency.reaches("a", Status::Aborted).await, "unstay unfly");
    })
    .await;
}

impl Agency {
    /// Leaves an orchestrator running that has finished catching up, as one that fires a timeout has.
    async fn warmed_up(&self) -> Background {
        self.start(&self.trips, "first").await;
        self.pass_three_days().await;
        let running = self.orchestrate(&self.trips);
        self.notes("timed out", 1).await;
        run(&self.pool, "UPDATE ferrybus_sagas SET due_at = NULL").await;
        running
    }
}

/// The reply is at the broker when the time runs out, and is held up by a lock on the inbox.
#[tokio::test]
#[ignore = "needs postgres"]
async fn a_timeout_does_not_overtake_a_reply_that_waits_at_the_broker() {
    let url = common::postgres().await;
    let agency = Agency::open(&connect(&url).await, &[]).await.unwrap();
    let _running = agency.warmed_up().await;
    let mut lock = agency.pool.begin().await.unwrap();
    sqlx::raw_sql("LOCK ferrybus_inbox").execute(&mut *lock).await.unwrap();
    let _flights = agency.service("flights").await;
    agency.start(&agency.trips, "a").await;
    let has_reached_broker =
        "ferrybus_saga_answers JOIN ferrybus_sagas ON command_id LIKE uid || '%'
        WHERE id = 'a' AND NOT EXISTS (SELECT FROM ferrybus_outbox)";
    eventually("the reply", async || count(&agency.pool, has_reached_broker).await == 1).await;
    agency.pass_three_days().await;
    let is_put_off = "ferrybus_sagas WHERE id = 'a' AND due_at > updated_at + 60000";
    eventually("the timer", async || count(&agency.pool, is_put_off).await == 1).await;
    lock.commit().await.unwrap();
    let _others = agency.service("others").await;
    assert_eq!(agency.reaches("a", Status::Completed).await, "fly stay pay mail");
}

#[tokio::test]
#[ignore = "needs postgres"]
async fn no_timeout_fires_while_the_broker_is_down() {
    let (database, broker) = (common::postgres().await, common::postgres().await);
    let proxy = Proxy::new(&broker).await;
    let agency = Agency::on(&connect(&database).await, &proxy.url, &[]).await.unwrap();
    let _running = agency.warmed_up().await;
    eventually("an empty outbox", async || count(&agency.pool, "ferrybus_outbox").await == 0).await;
    proxy.lead_to(None);
    proxy.cut().await;
    agency.start(&agency.trips, "a").await;
    // The three days pass at once, but the orchestrator trusts its last ping for 500 ms of real time.
    tokio::time::sleep(Duration::from_millis(600)).await;
    agency.pass_three_days().await;
    let outbox = Outbox::open(agency.pool.clone()).await.unwrap();
    eventually("the relay to give up", async || !outbox.status().await.unwrap().has_relay).await;
    assert_eq!(count(&agency.pool, "ferrybus_outbox WHERE topic <> 'flights'").await, 0);
    proxy.lead_to(Some(&broker));
    let _services = agency.services().await;
    assert_eq!(agency.reaches("a", Status::Completed).await, "fly stay pay mail");
}

#[tokio::test]
async fn a_command_that_is_too_large_for_the_broker_parks_its_saga() {
    on_each(async |pool| {
        let agency = Agency::open(&pool, &[]).await.unwrap();
        Outbox::open(pool).await.unwrap().set_max_message_bytes(10).await.unwrap();
        agency.start(&agency.trips, "a").await;
        assert_eq!(agency.reaches("a", Status::Parked).await, "");
    })
    .await;
}

#[tokio::test]
async fn a_command_that_is_older_than_the_participants_memory_is_dead_lettered() {
    on_each(async |pool| {
        let agency = Agency::open(&pool, &[]).await.unwrap();
        agency.start(&agency.trips, "a").await;
        let mut command = agency.intercept(&FLIGHTS).await.remove(0);
        command.headers_mut().set("ce_time", Some(b"2001-01-01T00:00:00Z"));
        let _flights = agency.service("flights").await;
        agency.bus.publish_message(&FLIGHTS, command).await.unwrap();
        let dead =
            async || agency.bus.dead_letters("flights", "flights").list().await.unwrap().len();
        eventually("a dead letter", async || dead().await == 1).await;
        assert_eq!(count(&pool, "done").await, 0);
    })
    .await;
}
