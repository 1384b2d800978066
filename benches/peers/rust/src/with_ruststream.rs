//! ruststream, with its opt-in confirms, idempotence and tracked commits.

use std::num::{NonZeroU16, NonZeroUsize};
use std::sync::Arc;

use anyhow::{Context as _, Result};

use ferrybus::adapter::async_trait;
use futures_util::{StreamExt, TryStreamExt};
use ruststream::prelude::*;
use ruststream::{Broker, HeaderMap, OutgoingMessage};
use ruststream_lapin::{AMQPValue, Delay, LapinBroker, LapinPublish, RabbitQuorumQueue};
use ruststream_rdkafka::{Commit, KafkaBroker, KafkaPublish, KafkaTopic, LaneKey, StartOffset};

use crate::job::{
    BATCH, BATCH_WAIT, Client, GROUP, KEYS, Reading, SLOW_CONCURRENCY, Scenario, TOPIC,
};
use crate::pace::Numbers;
use crate::tally::Tally;
use crate::work::{RETRY_DELAY, Work};
use crate::{JOB, TYPE, address, headers, is_kafka};

struct Each(Arc<Work>);
struct Many(Arc<Work>);

impl Handle<Reading> for Each {
    async fn handle(
        &self,
        reading: &Reading,
        _: &(),
        cx: &mut Context<'_>,
    ) -> Result<(), HandlerOutcome> {
        match self.0.route(cx.headers().get_str(TYPE), reading.number).await {
            true => Ok(()),
            false => Err(HandlerOutcome::retry_after(RETRY_DELAY)),
        }
    }
}

/// A batch handler is given no message's headers, so it cannot route.
impl Handle<[Reading]> for Many {
    async fn handle(
        &self,
        all: &[Reading],
        _: &(),
        _: &mut Context<'_>,
    ) -> Result<(), Vec<HandlerOutcome>> {
        for reading in all {
            self.0.handle(reading.number).await;
        }
        Ok(())
    }
}

/// Runs a service until the work is complete. Each broker's types differ, down to the subscriber.
macro_rules! serve {
    ($broker:expr, $source:expr, $workers:expr, $work:expr) => {{
        let [batch, lanes, workers] = [BATCH, SLOW_CONCURRENCY, $workers]
            .map(|count| NonZeroUsize::new(count).unwrap_or(NonZeroUsize::MIN));
        let (each, many) = (Each($work.clone()), Many($work.clone()));
        let app =
            RustStream::new(AppInfo::new("bench", "1")).with_broker($broker, |scope| {
                match JOB.scenario {
                    Scenario::ConsumeBatch => {
                        scope.include(
                            subscriber($source, many).batch(batch).workers(workers).build(),
                        );
                    }
                    Scenario::SlowOrdered => {
                        scope.include(subscriber($source, each).workers_by_key(lanes).build());
                    }
                    _ => {
                        scope.include(subscriber($source, each).workers(workers).build());
                    }
                }
            });
        let work = $work.clone();
        app.run_until(async move { work.tally.complete().await }).await?
    }};
}

struct Stream<P> {
    publisher: P,
    destination: String,
    key_header: &'static str,
    in_flight: usize,
    _connection: Box<dyn std::any::Any>,
}

fn kafka() -> Result<KafkaBroker> {
    Ok(KafkaBroker::new([address()?])
        .config("socket.nagle.disable", "true")
        .producer_config("enable.idempotence", "true")
        .producer_config("acks", "all")
        .producer_config("linger.ms", if JOB.scenario == Scenario::Latency { "0" } else { "5" }))
}

pub async fn connect() -> Result<Box<dyn Client>> {
    if is_kafka() {
        let connection = kafka()?.connect().await?;
        return Ok(Box::new(Stream {
            publisher: connection.publisher(KafkaPublish::default()),
            destination: JOB.name(TOPIC.name()),
            key_header: ruststream_rdkafka::PARTITION_KEY_HEADER,
            in_flight: 16_384,
            _connection: Box::new(connection),
        }));
    }
    let connection = LapinBroker::new(address()?).connect().await?;
    Ok(Box::new(Stream {
        publisher: connection.publisher(LapinPublish::default().confirms()),
        destination: JOB.queue(),
        key_header: ruststream_lapin::PARTITION_KEY_HEADER,
        in_flight: 1024,
        _connection: Box::new(connection),
    }))
}

#[async_trait(?Send)]
impl<P: ruststream::Publisher> Client for Stream<P> {
    async fn publish(&self, numbers: Numbers) -> Result<()> {
        let (is_ordered, mut reading) = (JOB.scenario == Scenario::SlowOrdered, JOB.reading());
        let publishes = numbers.each().map(|number| {
            reading.number = number;
            let (payload, mut all) = (serde_json::to_vec(&reading), HeaderMap::new());
            for (name, value) in headers() {
                all.insert(name, value);
            }
            if is_ordered {
                all.insert(self.key_header, (number % KEYS).to_string());
            }
            async move {
                let payload = payload?;
                let message = OutgoingMessage::new(&self.destination, &payload[..]);
                Ok(self.publisher.publish(message.with_headers(all), None).await?)
            }
        });
        match is_ordered {
            // A key's next message waits for the confirm of the one before.
            true => publishes.buffered(KEYS as usize).try_collect().await,
            false => publishes.buffer_unordered(self.in_flight).try_collect().await,
        }
    }

    async fn consume(&self, tally: Arc<Tally>) -> Result<()> {
        let work = Work::new(tally);
        if is_kafka() {
            let topic = KafkaTopic::new(&self.destination)
                .group(JOB.name(GROUP))
                .start(StartOffset::Earliest)
                .commit(Commit::Tracked)
                .lane_key(LaneKey::RecordKey)
                .config("fetch.queue.backoff.ms", "5")
                .config("fetch.wait.max.ms", "100")
                .config("queued.max.messages.kbytes", "16384");
            serve!(kafka()?, topic, 1, work);
        } else {
            // These are the arguments of the queue, which exists already.
            let queue = RabbitQuorumQueue::new(&self.destination)
                .delivery_limit(i32::MAX as u32)
                .argument("x-overflow", AMQPValue::LongString("reject-publish".into()))
                .prefetch(NonZeroU16::new(2000).context("no prefetch")?)
                .batch_wait(BATCH_WAIT)
                .delay(Delay::dlx_ttl());
            serve!(
                LapinBroker::new(address()?).declare_topology(true),
                queue,
                if JOB.scenario == Scenario::ConsumeBatch { 4 } else { 64 },
                work
            );
        }
        work.check_order()
    }
}
