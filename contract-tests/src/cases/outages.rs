//! An outage of a dependency is no message's failure.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use ferrybus::ResultExt;

use super::prelude::*;

cases!("outages":
    an_outage_of_a_minute_uses_no_attempt_and_keeps_each_keys_order => Patient,
    a_few_failures_among_successes_follow_the_retry_policy,
    a_run_of_poison_messages_holds_healthy_ones_back_no_longer_than_the_pause,
    an_unavailable_dependency_uses_no_attempt,
    a_paused_consumer_keeps_its_messages_beyond_the_lease => Patient,
);

/// What the handlers call.
#[derive(Default)]
struct Dependency {
    is_up: AtomicBool,
    failed_calls: AtomicUsize,
}

impl Dependency {
    fn call(&self) -> HandlerResult {
        let is_down = !self.is_up.load(Ordering::SeqCst);
        self.failed_calls.fetch_add(is_down.into(), Ordering::SeqCst);
        if is_down { Err("connection refused".into()) } else { Ok(()) }
    }
}

async fn an_outage_of_a_minute_uses_no_attempt_and_keeps_each_keys_order(t: Fixture) -> Result<()> {
    let ride_out = async |topic: Topic, group: &str| {
        let topic = &topic;
        let (probe, messages, dependency) =
            (t.probe(), numbered(25, 8), Arc::<Dependency>::default());
        drop(t.group(topic, group).await?);
        t.publish(topic, &messages).await?;
        let (bus, called) = (t.connect("").await?, dependency.clone());
        let handler = probe.completing(move |_| std::future::ready(called.call()));
        let running = bus.consumer(group).on_raw(topic, handler).start().await?;
        let complaint = t.complaint(&bus, "is paused").await?;
        ensure!(complaint.contains("connection refused"), "{complaint}");
        let at_the_start = dependency.failed_calls.load(Ordering::SeqCst);
        sleep(Duration::from_secs(60)).await;
        let probes = dependency.failed_calls.load(Ordering::SeqCst) - at_the_start;
        ensure!((3..40).contains(&probes), "it made {probes} calls while it was paused");

        dependency.is_up.store(true, Ordering::SeqCst);
        let recovered = Instant::now();
        let seen = probe.distinct(messages.len()).await?;
        ensure!(seen[0].at - recovered < Duration::from_secs(30), "it resumed late");
        ensure!(seen.iter().all(|call| call.attempt == 1), "the outage used an attempt");
        t.eventually("health", async || Ok(bus.health().await.is_healthy().then_some(()))).await?;
        t.finish(running).await?;
        ensure_eq!(t.dead_letters(topic, group, 0).await?.len(), 0);
        // A lease or a membership that had not lasted would show as a duplicate.
        probe.check_once_each(&messages)?;
        if topic.is_ordered() { probe.check_key_order() } else { Ok(()) }
    };
    tokio::try_join!(ride_out(ORDERS, "ordered"), ride_out(JOBS, "unordered")).map(drop)
}

/// Once the others have finished, the retries of these twelve are all that fails.
async fn a_few_failures_among_successes_follow_the_retry_policy(t: Fixture) -> Result<()> {
    let (consumer, probe) = (t.group(&JOBS, GROUP).await?, t.probe());
    let retry = QUICK.backoff(millis(1500));
    let handler = probe.deciding(|call| fail_if(call.text.starts_with("k0:")));
    let running = consumer.retry(retry).on_raw(&JOBS, handler).start().await?;
    for (round, messages) in (1..).zip(numbered(4, 12).chunks(8)) {
        t.publish(&JOBS, messages).await?;
        probe.distinct(8 * round).await?;
    }
    let letters = t.dead_letters(&JOBS, GROUP, 12).await?;
    t.finish(running).await?;
    ensure!(letters.iter().all(|letter| letter.failure().attempts() == 3));
    ensure_eq!(probe.seen().len(), 12 * 3 + 36);
    Ok(())
}

/// The run is longer than the prefetch, so no probe can reach past it.
async fn a_run_of_poison_messages_holds_healthy_ones_back_no_longer_than_the_pause(
    t: Fixture,
) -> Result<()> {
    let (topic, probe) = (ORDERS.with_partitions(1), t.probe());
    let consumer = t.group(&topic, GROUP).await?.prefetch(12).max_pause(millis(2000));
    t.publish(&topic, &numbered(30, 1)).await?;
    t.publish(&topic, &[keyed("last", "healthy")]).await?;
    let handler = probe.completing(async |call| fail_if(call.text != "healthy"));
    let _running = consumer.on_raw(&topic, handler).start().await?;
    probe.text("healthy").await?;
    ensure_eq!(t.dead_letters(&topic, GROUP, 30).await?.len(), 30);
    Ok(())
}

async fn an_unavailable_dependency_uses_no_attempt(t: Fixture) -> Result<()> {
    for topic in [JOBS, ORDERS] {
        let (probe, dependency) = (t.probe(), Arc::<Dependency>::default());
        let (consumer, called) = (t.group(&topic, GROUP).await?, dependency.clone());
        let handler = probe.completing(move |_| std::future::ready(called.call().unavailable()));
        let running = consumer.retry(QUICK.attempts(1)).on_raw(&topic, handler).start().await?;
        t.publish(&topic, &[keyed("a", "lone")]).await?;
        t.complaint(&t.bus, "is paused").await?;
        dependency.is_up.store(true, Ordering::SeqCst);
        ensure_eq!(probe.text("lone").await?.attempt, 1);
        t.finish(running).await?;
    }
    Ok(())
}

async fn a_paused_consumer_keeps_its_messages_beyond_the_lease(t: Fixture) -> Result<()> {
    let (probe, messages, bus) = (t.probe(), numbered(1, 5), t.connect_hasty().await?);
    drop(t.group(&ORDERS, GROUP).await?);
    t.publish(&ORDERS, &messages).await?;
    let (started, go_on) = (t.probe(), Arc::new(tokio::sync::Semaphore::new(0)));
    let (starting, waiting) = (started.clone(), go_on.clone());
    let handler = probe.completing(move |call| {
        starting.push(call);
        let waiting = waiting.clone();
        async move { Ok(waiting.acquire().await.map(drop)?) }
    });
    let consumer = bus.consumer(GROUP).handler_timeout(millis(2500));
    let running = consumer.on_raw(&ORDERS, handler).start().await?;
    started.count(1).await?;
    running.pause();
    go_on.add_permits(1);
    t.complaint(&bus, "is paused").await?;
    // This is longer than any lease under a target's hasty options, and than the handler's timeout.
    sleep(Duration::from_secs(9)).await;
    ensure_eq!(started.texts(), ["k0:0"]);
    running.resume();
    ensure!(probe.distinct(5).await?.iter().all(|call| call.attempt == 1));
    t.finish(running).await?;
    probe.check_key_order()?;
    started.check_once_each(&messages)
}
