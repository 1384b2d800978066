use std::future::pending;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ferrybus::{Context, FailureKind, Filter, HandlerResult, IntegrationEvent, Message, Topic};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::{Cancelled, JOBS, Queued, roll_back};

#[tokio::test(start_paused = true)]
async fn the_default_policy_makes_four_attempts_a_doubling_second_apart() {
    async fn fail(_: Message, cx: Context<Arc<Mutex<Vec<Instant>>>>) -> HandlerResult {
        cx.state().lock().map_err(|_| "poisoned")?.push(Instant::now());
        Err("down".into())
    }
    for topic in [JOBS, Topic::ordered("orders")] {
        let (bus, calls) = (ferrybus::connect("memory://").await.unwrap(), Arc::default());
        let running = bus
            .consumer("g")
            .state(Arc::clone(&calls))
            .on_raw(&topic, fail)
            .max_messages(1)
            .start()
            .await
            .unwrap();
        bus.publish_message(&topic, Message::new("x").with_key("k")).await.unwrap();
        running.stopped().await;
        let waits: Vec<f64> = calls
            .lock()
            .unwrap()
            .windows(2)
            .map(|pair| (pair[1] - pair[0]).as_secs_f64())
            .collect();
        assert_eq!(waits.len(), 3);
        assert!(
            waits
                .iter()
                .zip([1.0, 2.0, 4.0])
                .all(|(wait, nominal)| (0.75..1.26).contains(&(wait / nominal))),
            "{waits:?}"
        );
        assert_eq!(bus.dead_letters(topic.name(), "g").list().await.unwrap().len(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_handler_that_hangs_times_out_after_five_minutes() {
    let bus = ferrybus::connect("memory://").await.unwrap();
    let running =
        bus.consumer("g").on(|_: Queued, _| pending()).max_messages(1).start().await.unwrap();
    bus.publish(&Queued(1)).await.unwrap();
    running.stopped().await;
    let letters = bus.dead_letters("jobs", "g").list().await.unwrap();
    let attempt = &letters[0].failure().history()[0];
    assert_eq!((attempt.kind(), attempt.duration().as_secs()), (FailureKind::Timeout, 300));
}

#[tokio::test(start_paused = true)]
async fn the_longest_settings_do_not_overflow() {
    let bus = ferrybus::connect("memory://").await.unwrap().with_timeout(Duration::MAX);
    let later = async |_: Queued, _| {
        tokio::task::yield_now().await;
        Err(ferrybus::HandlerError::retry_after(Duration::MAX, "later"))
    };
    let consumer =
        bus.consumer("g").on(later).handler_timeout(Duration::MAX).shutdown_timeout(Duration::MAX);
    let running = consumer.max_messages(1).start().await.unwrap();
    bus.publish(&Queued(1)).await.unwrap();
    running.stopped().await;
    running.stop().await.unwrap();
    assert_eq!(bus.dead_letters("jobs", "g").list().await.unwrap()[0].failure().attempts(), 4);
}

#[tokio::test(start_paused = true)]
async fn a_type_waits_fifteen_minutes_for_an_instance_that_handles_it() {
    let bus = ferrybus::connect("memory://").await.unwrap();
    roll_back(&bus, "g").await.unwrap();
    let _running = bus.consumer("g").on(async |_: Queued, _| Ok(())).start().await.unwrap();
    bus.publish(&Cancelled(1)).await.unwrap();
    let dead = bus.dead_letters("jobs", "g");
    tokio::time::sleep(Duration::from_secs(14 * 60)).await;
    assert_eq!(dead.list().await.unwrap().len(), 0);
    tokio::time::sleep(Duration::from_secs(2 * 60)).await;
    let letters = dead.list().await.unwrap();
    let failure = letters[0].failure();
    assert_eq!(failure.kind(), FailureKind::Unhandled);
    assert!(failure.reason().contains("within 15m"), "{failure:?}");
}

#[tokio::test(start_paused = true)]
async fn a_replay_after_the_next_deploy_waits_afresh() {
    const ORDERS: Topic = Topic::ordered("orders");
    #[derive(Serialize, Deserialize, IntegrationEvent)]
    #[event(name = "charged", topic = ORDERS, key = order)]
    struct Charged {
        order: u32,
    }
    #[derive(Serialize, Deserialize, IntegrationEvent)]
    #[event(name = "refunded", topic = ORDERS, key = order)]
    struct Refunded {
        order: u32,
    }

    let bus = ferrybus::connect("memory://").await.unwrap();
    let old = || bus.consumer("g").on(async |_: Charged, _| Ok(()));
    let new = || old().on(async |_: Refunded, _| Ok(()));
    new().start().await.unwrap().stop().await.unwrap();
    // Each of them sees refunds that the other then dead-letters.
    let _old = (old().start().await.unwrap(), old().start().await.unwrap());
    for order in 0..32 {
        bus.publish(&Refunded { order }).await.unwrap();
    }
    tokio::time::sleep(Duration::from_secs(17 * 60)).await;

    let (dead, _new) = (bus.dead_letters("orders", "g"), new().start().await.unwrap());
    assert_eq!(dead.replay(&Filter::all()).await.unwrap(), 32);
    tokio::time::sleep(Duration::from_secs(3 * 60)).await;
    let counts = bus.counts("orders", "g").await.unwrap();
    assert_eq!((counts.backlog, counts.dead_letters), (Some(0), Some(0)));
}

#[tokio::test(start_paused = true)]
async fn a_running_instance_restores_its_records() {
    let bus = ferrybus::connect("memory://").await.unwrap();
    let _running = bus.consumer("g").on(async |_: Cancelled, _| Ok(())).start().await.unwrap();
    for _ in 0..2 {
        assert!(bus.retire_type(&JOBS, "g", "job.cancelled").await.unwrap());
        tokio::time::sleep(Duration::from_secs(31)).await;
    }
}
