//! Outages, pauses, rate limits and blocked keys, on a paused clock.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ferrybus::{
    Bus, Consumer, Context, ErrorKind, HandlerError, HandlerResult, Message, RetryPolicy, Topic,
};
use metrics_exporter_prometheus::PrometheusBuilder;
use tokio::time::{Instant, sleep};

const ORDERS: Topic = Topic::ordered("orders");
const SECOND: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Shop {
    is_down: AtomicBool,
    done: Mutex<Vec<(u32, u32, Instant)>>,
}

impl Shop {
    /// The number and the attempt of each message that has succeeded.
    fn done(&self) -> Vec<(u32, u32)> {
        self.done
            .lock()
            .expect("a lock")
            .iter()
            .map(|(number, attempt, _)| (*number, *attempt))
            .collect()
    }
}

async fn sell(message: Message, cx: Context<Arc<Shop>>) -> HandlerResult {
    sleep(Duration::from_millis(20)).await;
    if cx.state().is_down.load(Ordering::SeqCst) {
        return Err("connection refused".into());
    }
    let number = str::from_utf8(message.body())?.parse()?;
    cx.state().done.lock().map_err(|_| "poisoned")?.push((number, cx.attempt(), Instant::now()));
    Ok(())
}

/// A consumer with a backlog of so many messages over 50 keys.
async fn shop(messages: u32) -> ferrybus::Result<(Bus, Arc<Shop>, Consumer<Arc<Shop>>)> {
    let (bus, shop) = (ferrybus::connect("memory://").await?, Arc::<Shop>::default());
    bus.provision(&ORDERS, "shop").await?;
    for number in 0..messages {
        let message = Message::new(number.to_string()).with_key((number % 50).to_string());
        bus.publish_message(&ORDERS, message).await?;
    }
    let consumer = bus.consumer("shop").state(shop.clone()).on_raw(&ORDERS, sell);
    Ok((bus, shop, consumer))
}

async fn dead_letters(bus: &Bus) -> ferrybus::Result<usize> {
    Ok(bus.dead_letters("orders", "shop").list().await?.len())
}

#[tokio::test(start_paused = true)]
async fn an_outage_of_ten_minutes_dead_letters_nothing_and_shows_in_health_and_a_metric() {
    let gauges = PrometheusBuilder::new().build_recorder();
    let _recording = metrics::set_default_local_recorder(&gauges);
    let paused = || {
        let page = gauges.handle().render();
        let line =
            page.lines().find(|it| it.starts_with("ferrybus_paused") && it.contains("outage"));
        line.and_then(|line| line.rsplit(' ').next()).map(str::to_owned)
    };
    let (bus, shop, consumer) = shop(200).await.unwrap();
    shop.is_down.store(true, Ordering::SeqCst);
    let _running = consumer.start().await.unwrap();
    sleep(600 * SECOND).await;
    let expected = "group `shop` is paused, since every message fails: connection refused";
    assert_eq!((bus.health().await.to_string(), paused()), (expected.into(), Some("1".into())));

    shop.is_down.store(false, Ordering::SeqCst);
    sleep(30 * SECOND).await;
    let mut done = shop.done();
    done.sort_by_key(|(number, _)| number % 50);
    assert_eq!(done, Vec::from_iter((0..200).map(|n| (n / 4 + n % 4 * 50, 1))));
    assert_eq!((dead_letters(&bus).await.unwrap(), paused()), (0, Some("0".into())));
    assert!(bus.health().await.is_healthy());
}

#[tokio::test(start_paused = true)]
async fn without_the_breaker_an_outage_follows_the_retry_policy() {
    let (bus, shop, consumer) = shop(200).await.unwrap();
    shop.is_down.store(true, Ordering::SeqCst);
    let _running = consumer.circuit_breaker(false).start().await.unwrap();
    sleep(60 * SECOND).await;
    assert_eq!(dead_letters(&bus).await.unwrap(), 200);
}

#[tokio::test(start_paused = true)]
async fn waiting_for_a_pause_the_rate_limit_or_a_layer_is_no_part_of_the_timeout() {
    let (bus, shop, consumer) = shop(200).await.unwrap();
    let consumer = consumer.handler_timeout(SECOND / 20).retry(RetryPolicy::new().attempts(1));
    let running =
        consumer.layer(tower::limit::ConcurrencyLimitLayer::new(1)).start().await.unwrap();
    sleep(SECOND).await;
    running.pause();
    let before = shop.done().len();
    sleep(600 * SECOND).await;
    assert!(shop.done().len() <= before + 1, "only the handler that was running may finish");
    let health = bus.health().await;
    assert!(health.to_string().contains("is paused") && health.is_ready() && !health.is_healthy());
    running.resume();
    running.idle_for(SECOND).await;
    assert_eq!((shop.done().len(), dead_letters(&bus).await.unwrap()), (200, 0));
    assert!(bus.health().await.is_healthy());

    let (_, shop, consumer) = self::shop(31).await.unwrap();
    let running =
        consumer.handler_timeout(SECOND / 20).rate_limit(3, SECOND).start().await.unwrap();
    running.idle_for(SECOND).await;
    let done = shop.done.lock().unwrap();
    assert_eq!((done.len(), (done[30].2 - done[0].2).as_secs()), (31, 10));
}

#[tokio::test(start_paused = true)]
async fn a_stop_does_not_wait_for_a_layer_that_is_never_ready() {
    let (bus, _, consumer) = shop(1).await.unwrap();
    let running =
        consumer.layer(tower::limit::ConcurrencyLimitLayer::new(0)).start().await.unwrap();
    sleep(3600 * SECOND).await;
    let asked = Instant::now();
    running.stop().await.unwrap();
    assert_eq!(
        (asked.elapsed().as_secs(), bus.counts("orders", "shop").await.unwrap().backlog),
        (0, Some(1))
    );
}

#[tokio::test(start_paused = true)]
async fn a_rate_limit_of_nothing_is_refused() {
    for (messages, per) in [(0, SECOND), (1, Duration::ZERO), (1, Duration::MAX)] {
        let (.., consumer) = shop(0).await.unwrap();
        let error = consumer.rate_limit(messages, per).start().await.unwrap_err();
        assert!(error.kind() == ErrorKind::Config && error.to_string().contains("rate limit"));
    }
}

#[tokio::test(start_paused = true)]
async fn health_names_a_key_that_is_blocked_for_long_as_text() {
    let bus = ferrybus::connect("memory://").await.unwrap();
    let later = async |_, cx: Context| match cx.attempt() {
        1 => Err(HandlerError::retry_after(100 * SECOND, "later")),
        _ => Ok(()),
    };
    let _running = bus.consumer("shop").on_raw(&ORDERS, later).start().await.unwrap();
    for _ in 0..2 {
        bus.publish_message(&ORDERS, Message::new("x").with_key("a\x1b[2J\n")).await.unwrap();
    }
    sleep(61 * SECOND).await;
    let health = bus.health().await.to_string();
    assert!(health.contains(r#"key "a\u{1b}[2J\n" of topic `orders` blocked"#), "{health}");
    sleep(41 * SECOND).await;
    assert!(bus.health().await.is_healthy());
}
