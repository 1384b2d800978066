//! Stopping is clean.

use std::sync::atomic::{AtomicBool, Ordering};

use ferrybus::adapter::{Receipt, Retry, Subscription, async_trait};

use super::order::stall;
use super::prelude::*;
use crate::intercept::Interceptor;

cases!("stopping":
    a_stop_lets_a_handler_publish_and_finish,
    an_interrupted_handler_uses_no_attempt,
    a_stop_repeats_nothing_that_finished_behind_a_waiting_message,
    a_message_goes_back_only_once_no_call_still_has_it => Patient,
    a_stop_gives_messages_back_before_their_lease_ends,
    a_consumer_is_idle_only_once_it_has_had_its_backlog,
    dropping_a_consumer_stops_it,
    idleness_counts_from_the_call,
    stopping_at_any_moment_loses_and_hides_nothing,
);

async fn a_stop_lets_a_handler_publish_and_finish(t: Fixture) -> Result<()> {
    let (started, effects) = (t.probe(), t.probe());
    let handler = async |_, cx: Context<Probe>| {
        cx.state().note(&cx);
        sleep(millis(500)).await;
        Ok(cx.publish_message(&ORDERS, keyed("a", "effect")).await?)
    };
    let _sink =
        t.group(&ORDERS, "sink").await?.on_raw(&ORDERS, effects.accepting()).start().await?;
    let consumer = t.group(&JOBS, GROUP).await?.state(started.clone()).on_raw(&JOBS, handler);
    t.publish(&JOBS, &[Message::new("cause")]).await?;
    consumer.run_until(started.count(1)).await?;
    effects.text("effect").await?;
    t.finish(t.bus.consumer(GROUP).on_raw(&JOBS, started.accepting()).start().await?).await?;
    ensure_eq!(started.texts(), ["cause"]);
    Ok(())
}

async fn an_interrupted_handler_uses_no_attempt(t: Fixture) -> Result<()> {
    let (started, done, messages) = (t.probe(), t.probe(), numbered(20, 1));
    let hang = async |_, cx: Context<Probe>| {
        cx.state().note(&cx);
        std::future::pending().await
    };
    let consumer = t
        .group(&JOBS, GROUP)
        .await?
        .retry(QUICK.attempts(1))
        .concurrency(2)
        .shutdown_timeout(millis(100));
    t.publish(&JOBS, &messages).await?;
    t.within(
        "the stop",
        consumer.state(started.clone()).on_raw(&JOBS, hang).run_until(started.count(2)),
    )
    .await??;
    let _running = t.bus.consumer(GROUP).on_raw(&JOBS, done.accepting()).start().await?;
    ensure!(
        done.distinct(messages.len()).await?.iter().all(|call| call.attempt == 1),
        "an attempt was used"
    );
    ensure_eq!(t.dead_letters(&JOBS, GROUP, 0).await?.len(), 0);
    Ok(())
}

async fn a_stop_repeats_nothing_that_finished_behind_a_waiting_message(t: Fixture) -> Result<()> {
    let (topic, before, after) = (ORDERS.with_partitions(1), t.probe(), t.probe());
    let consumer = t.group(&topic, GROUP).await?.on_raw(&topic, before.deciding(stall));
    t.publish(
        &topic,
        &[vec![keyed("a", "stuck")], numbered(5, 4), vec![keyed("a", "behind")], numbered(1, 1)]
            .concat(),
    )
    .await?;
    consumer.run_until(before.count(22)).await?;
    let running = t.bus.consumer(GROUP).on_raw(&topic, after.accepting()).start().await?;
    after.text("behind").await?;
    t.finish(running).await?;
    ensure_eq!(after.texts(), ["stuck", "behind"]);
    Ok(())
}

/// Its retries never return, and take a moment to cancel.
#[derive(Default)]
struct StuckRetries {
    is_in_call: AtomicBool,
    has_overlapped: AtomicBool,
}

struct StuckCall<'a>(&'a AtomicBool);

impl Drop for StuckCall<'_> {
    fn drop(&mut self) {
        std::thread::sleep(millis(200));
        self.0.store(false, Ordering::SeqCst);
    }
}

#[async_trait]
impl Interceptor for StuckRetries {
    async fn retry(&self, _: &dyn Subscription, _: &[Retry]) -> Vec<ferrybus::Result<()>> {
        self.is_in_call.store(true, Ordering::SeqCst);
        let _call = StuckCall(&self.is_in_call);
        std::future::pending().await
    }

    async fn release(&self, inner: &dyn Subscription, batch: &[Receipt]) {
        self.has_overlapped.fetch_or(self.is_in_call.load(Ordering::SeqCst), Ordering::SeqCst);
        inner.release(batch).await;
    }
}

async fn a_message_goes_back_only_once_no_call_still_has_it(t: Fixture) -> Result<()> {
    let (healthy, probe, stuck) =
        (t.group(&JOBS, GROUP).await?, t.probe(), Arc::new(StuckRetries::default()));
    t.publish(&JOBS, &[Message::new("fails")]).await?;
    let consumer = t.intercepted(stuck.clone()).await?.consumer(GROUP);
    let running = consumer.on_raw(&JOBS, async |_, _: Context| fail_if(true)).start().await?;
    t.eventually("a retry", async || Ok(stuck.is_in_call.load(Ordering::SeqCst).then_some(())))
        .await?;
    running.stop().await?;
    ensure!(!stuck.has_overlapped.load(Ordering::SeqCst), "it was released during its retry");
    let _running = healthy.on_raw(&JOBS, probe.accepting()).start().await?;
    probe.text("fails").await.map(drop)
}

async fn a_stop_gives_messages_back_before_their_lease_ends(t: Fixture) -> Result<()> {
    let (before, after) = (t.probe(), t.probe());
    let consumer = t.group(&ORDERS, GROUP).await?.on_raw(&ORDERS, before.deciding(stall));
    t.publish(&ORDERS, &[keyed("a", "stuck")]).await?;
    consumer.run_until(before.count(1)).await?;
    let stopped = Instant::now();
    let _running = t.bus.consumer(GROUP).on_raw(&ORDERS, after.accepting()).start().await?;
    let waited = after.text("stuck").await?.at - stopped;
    ensure!(
        t.bus.capabilities().lease.is_none_or(|lease| waited < lease),
        "it came after {waited:?}"
    );
    Ok(())
}

/// Idleness counts from `Ready`, and a job that stops when idle must not leave its work behind.
async fn a_consumer_is_idle_only_once_it_has_had_its_backlog(t: Fixture) -> Result<()> {
    let (consumer, probe, messages) = (t.group(&ORDERS, GROUP).await?, t.probe(), numbered(8, 1));
    t.publish(&ORDERS, &messages).await?;
    let running = consumer.on_raw(&ORDERS, probe.accepting()).start().await?;
    t.within("the consumer to fall idle", running.idle_for(millis(3000))).await?;
    probe.check_once_each(&messages)
}

async fn dropping_a_consumer_stops_it(t: Fixture) -> Result<()> {
    let (state, probe) = (Arc::new(()), t.probe());
    let running = t
        .group(&JOBS, GROUP)
        .await?
        .state(state.clone())
        .on_raw(&JOBS, async |_, _| Ok(()))
        .start()
        .await?;
    t.within("the consumer to join", running.ready()).await?;
    drop(running);
    t.eventually("its state to be freed", async || {
        Ok((Arc::strong_count(&state) == 1).then_some(()))
    })
    .await?;
    t.publish(&JOBS, &numbered(10, 1)).await?;
    let _running = t.bus.consumer(GROUP).on_raw(&JOBS, probe.accepting()).start().await?;
    probe.distinct(10).await.map(drop)
}

async fn stopping_at_any_moment_loses_and_hides_nothing(t: Fixture) -> Result<()> {
    let (probe, messages) = (t.probe(), numbered(4, 16));
    drop(t.group(&ORDERS, GROUP).await?);
    for (round, part) in (0..).zip(messages.chunks(8)) {
        let running = t.bus.consumer(GROUP).on_raw(&ORDERS, probe.accepting()).start().await?;
        let stopping = async {
            sleep(millis(round * round * 4)).await;
            t.within("the stop", running.stop()).await?.map_err(Into::into)
        };
        tokio::try_join!(async { t.publish(&ORDERS, part).await }, stopping)?;
    }
    let running = t.bus.consumer(GROUP).on_raw(&ORDERS, probe.accepting()).start().await?;
    t.finish(running).await?;
    probe.check_key_order()?;
    probe.check_once_each(&messages)
}

async fn idleness_counts_from_the_call(t: Fixture) -> Result<()> {
    const QUIET: Duration = millis(1000);
    let probe = t.probe();
    let running = t.group(&JOBS, GROUP).await?.on_raw(&JOBS, probe.accepting()).start().await?;
    t.within("the consumer to fall idle", running.idle_for(QUIET)).await?;
    let called = Instant::now();
    t.within("the consumer to stay idle", running.idle_for(QUIET)).await?;
    ensure!(called.elapsed() >= QUIET, "it returned after {:?}", called.elapsed());
    Ok(running.stop().await?)
}
