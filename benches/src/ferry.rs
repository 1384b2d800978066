//! ferrybus, as its README shows it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Result, ensure};
use ferrybus::adapter::async_trait;
use ferrybus::{Answer, Batch, Bus, Context};
use futures_util::StreamExt;

use crate::job::{
    BATCH, BATCH_WAIT, Client, GROUP, Job, KEYS, Reading, SLOW_CONCURRENCY, SLOW_HANDLER, Scenario,
    Step, Subject,
};
use crate::pace::Numbers;
use crate::round_trips;
use crate::tally::{Measured, Tally};

/// How much the caller leaves unawaited.
const IN_FLIGHT: usize = 16_384;
const IN_FLIGHT_BYTES: usize = 32 << 20;

type Cx = Context<Arc<Tally>>;

pub struct Ferry(pub Bus, pub Job);

#[async_trait(?Send)]
impl Client for Ferry {
    async fn publish(&self, numbers: Numbers) -> Result<()> {
        let Self(bus, job) = self;
        let (mut step, mut numbers) = (Step { key: 0, reading: job.reading() }, numbers.each());
        let (most, is_ordered) =
            (IN_FLIGHT.min(IN_FLIGHT_BYTES / job.payload_bytes), job.topic().is_ordered());
        let mut window = VecDeque::new();
        while let Some(number) = numbers.next().await {
            (step.key, step.reading.number) = (number % KEYS, number);
            window.push_back(if is_ordered {
                bus.publish(&step)
            } else {
                bus.publish(&step.reading)
            });
            if window.len() == most
                && let Some(oldest) = window.pop_front()
            {
                oldest.await?;
            }
        }
        for publish in window {
            publish.await?;
        }
        Ok(())
    }

    async fn consume(&self, tally: Arc<Tally>) -> Result<()> {
        let Self(bus, job) = self;
        let consumer = bus.consumer(GROUP).state(tally.clone());
        let overtaken = Arc::new(AtomicU64::new(0));
        let consumer = match (job.scenario, job.subject) {
            (Scenario::ConsumeBatch, _) => {
                let count = async |batch: Batch<Reading, Arc<Tally>>| {
                    batch.events().for_each(|reading| _ = batch.state().add(reading.number));
                    batch.all_ok()
                };
                consumer.on_batch(BATCH, BATCH_WAIT, count)
            }
            (Scenario::RetryMix, Subject::Ferrybus) => {
                consumer.on(async |reading: Reading, cx: Cx| {
                    if cx.attempt() == 1 {
                        cx.state().add(reading.number);
                    }
                    let fails = cx.attempt() == 1 && reading.number.is_multiple_of(100);
                    if fails { Err("as planned".into()) } else { Ok(()) }
                })
            }
            (Scenario::SlowOrdered, _) => {
                let (next, overtaken) =
                    (Arc::<[_]>::from_iter((0..KEYS).map(AtomicU64::new)), overtaken.clone());
                consumer.concurrency(SLOW_CONCURRENCY).on(move |Step { key, reading }, cx: Cx| {
                    let (next, overtaken) = (next.clone(), overtaken.clone());
                    async move {
                        tokio::time::sleep(SLOW_HANDLER).await;
                        let expected = next[key as usize].fetch_add(KEYS, Ordering::Relaxed);
                        overtaken.fetch_add((expected != reading.number).into(), Ordering::Relaxed);
                        cx.state().add(reading.number);
                        Ok(())
                    }
                })
            }
            _ => consumer.on(async |reading: Reading, cx: Cx| {
                cx.state().add(reading.number);
                Ok(())
            }),
        };
        consumer.run_until(tally.complete()).await?;
        ensure!(overtaken.load(Ordering::SeqCst) == 0, "{overtaken:?} messages were out of order");
        Ok(())
    }

    async fn round_trips(&self) -> Result<Measured> {
        let Self(bus, job) = self;
        let echo = async |reading: Reading, _: Context| -> Answer<Reading> { Ok(Ok(reading)) };
        let responder = bus.consumer(GROUP).on_request(echo).start().await?;
        let measured = round_trips::time(job, async |it| Ok(bus.request(it).await?)).await;
        responder.stop().await?;
        measured
    }
}
