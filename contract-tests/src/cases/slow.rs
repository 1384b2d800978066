//! Slow is fine.

use std::sync::atomic::{AtomicUsize, Ordering};

use ferrybus::Consumer;
use ferrybus::adapter::{Delivery, Demand, Subscription, async_trait};

use super::prelude::*;
use crate::intercept::Interceptor;

cases!("slow":
    slow_work_outlasts_the_lease_with_no_duplicates,
    an_ordered_retry_outlasts_the_lease_and_the_ceiling,
    a_finished_message_stays_finished_after_the_lease => Patient,
    prefetch_is_capped_by_count,
    prefetch_is_capped_by_bytes,
);

/// Longer than any lease or ceiling under a target's hasty options.
const LONG: Duration = Duration::from_secs(9);

async fn slow_work_outlasts_the_lease_with_no_duplicates(t: Fixture) -> Result<()> {
    let (started, done, messages) = (t.probe(), t.probe(), numbered(6, 1));
    let bus = t.connect_with_short_lease().await?;
    // Under a ceiling no handler may take that long, but the messages behind it wait that long.
    let ceiling = bus.capabilities().max_hold.filter(|ceiling| *ceiling < 4 * LONG);
    let (concurrency, work) = ceiling.map_or((6, LONG), |ceiling| (1, ceiling / 4));
    drop(t.group(&JOBS, GROUP).await?);
    let mut instances = Vec::new();
    for _ in 0..2 {
        let started = started.clone();
        let slowly = move |call| {
            started.push(call);
            async move {
                sleep(work).await;
                Ok(())
            }
        };
        let consumer = bus.consumer(GROUP).concurrency(concurrency).handler_timeout(2 * work);
        let instance = consumer.on_raw(&JOBS, done.completing(slowly)).start().await?;
        t.within("the instance to join", instance.ready()).await?;
        instances.push(instance);
    }
    t.publish(&JOBS, &messages).await?;
    done.distinct(messages.len()).await?;
    for instance in instances {
        t.finish(instance).await?;
    }
    started.check_once_each(&messages)
}

async fn an_ordered_retry_outlasts_the_lease_and_the_ceiling(t: Fixture) -> Result<()> {
    let probe = t.probe();
    drop(t.group(&ORDERS, GROUP).await?);
    let handler = probe.deciding(|call| match (call.text.as_str(), call.attempt) {
        ("first", 1) => Err(HandlerError::retry_after(LONG, "later")),
        _ => Ok(()),
    });
    let consumer =
        t.connect_with_short_lease().await?.consumer(GROUP).handler_timeout(millis(1000));
    let _running = consumer.on_raw(&ORDERS, handler).start().await?;
    t.publish(&ORDERS, &[keyed("a", "first"), keyed("a", "second")]).await?;
    let seen = probe.count(3).await?;
    ensure_eq!(
        Vec::from_iter(seen.iter().map(|call| (call.text.as_str(), call.attempt))),
        [("first", 1), ("first", 2), ("second", 1)]
    );
    ensure!(seen[1].at - seen[0].at >= LONG, "the retry was early");
    Ok(())
}

/// An acknowledgement that never reached the broker shows only once the lease has ended.
async fn a_finished_message_stays_finished_after_the_lease(t: Fixture) -> Result<()> {
    let (bus, probe, messages) = (t.connect_with_short_lease().await?, t.probe(), numbered(5, 1));
    drop(t.group(&JOBS, GROUP).await?);
    t.publish(&JOBS, &messages).await?;
    let consumer =
        || bus.consumer(GROUP).handler_timeout(millis(1000)).on_raw(&JOBS, probe.accepting());
    consumer().run_until(probe.distinct(messages.len())).await?;
    consumer().run_until(sleep(LONG)).await?;
    probe.check_once_each(&messages)
}

/// Finds the most messages that were ever fetched and not yet handled.
struct Counting {
    done: Probe,
    fetched: AtomicUsize,
    most_held: AtomicUsize,
}

#[async_trait]
impl Interceptor for Counting {
    async fn receive(
        &self,
        inner: &dyn Subscription,
        demand: Demand,
    ) -> ferrybus::Result<Vec<Delivery>> {
        let deliveries = inner.receive(demand).await?;
        let fetched = self.fetched.fetch_add(deliveries.len(), Ordering::SeqCst) + deliveries.len();
        self.most_held.fetch_max(fetched - self.done.texts().len(), Ordering::SeqCst);
        Ok(deliveries)
    }
}

/// Drains a backlog of one key, which a consumer with no cap would fetch whole.
async fn most_held(t: &Fixture, cap: fn(Consumer) -> Consumer) -> Result<usize> {
    drop(t.group(&ORDERS, GROUP).await?);
    t.publish(&ORDERS, &vec![keyed("a", &"x".repeat(10_000)); 100]).await?;
    let counting = Arc::new(Counting { done: t.probe(), fetched: 0.into(), most_held: 0.into() });
    let slowly = counting.done.completing(async |_| {
        sleep(millis(5)).await;
        Ok(())
    });
    let _running = cap(t.intercepted(counting.clone()).await?.consumer(GROUP))
        .on_raw(&ORDERS, slowly)
        .start()
        .await?;
    counting.done.count(100).await?;
    Ok(counting.most_held.load(Ordering::SeqCst))
}

async fn prefetch_is_capped_by_count(t: Fixture) -> Result<()> {
    let held = most_held(&t, |consumer| consumer.prefetch(5)).await?;
    ensure!(held <= 5, "it held {held}");
    Ok(())
}

async fn prefetch_is_capped_by_bytes(t: Fixture) -> Result<()> {
    let held = most_held(&t, |consumer| consumer.prefetch_bytes(35_000)).await?;
    ensure!(held <= 4, "it held {held}");
    Ok(())
}
