use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ferrybus::adapter::{BrokerUrl, async_trait};
use futures_util::StreamExt;
use rdkafka::consumer::{BaseConsumer, Consumer, StreamConsumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::message::{BorrowedMessage, Header, Headers, OwnedHeaders};
use rdkafka::producer::{
    BaseRecord, DeliveryResult, FutureProducer, FutureRecord, ProducerContext, ThreadedProducer,
};
use rdkafka::{ClientConfig, ClientContext, Message, Offset, TopicPartitionList};

use super::{Stamp, handle};
use crate::job::{Client, GROUP, Job, Scenario, TOPIC};
use crate::pace::Numbers;
use crate::tally::Tally;

const NAMES: [&str; 7] = [
    "ce_dataversion",
    "ce_id",
    "ce_source",
    "ce_specversion",
    "ce_time",
    "ce_type",
    "content-type",
];
const STORE_EVERY: u64 = 1000;
const PAUSE: Duration = Duration::from_micros(500);

#[derive(Default)]
struct Reports {
    stored: AtomicU64,
    failed: AtomicU64,
}

impl ClientContext for Reports {}

impl ProducerContext for Reports {
    type DeliveryOpaque = ();

    fn delivery(&self, result: &DeliveryResult<'_>, (): ()) {
        (if result.is_ok() { &self.stored } else { &self.failed }).fetch_add(1, Ordering::Relaxed);
    }
}

struct Tuned(Job, ClientConfig, ThreadedProducer<Reports>);
struct Naive(Job, ClientConfig, FutureProducer);

pub async fn connect(job: Job) -> Result<Box<dyn Client>> {
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", BrokerUrl::parse(&job.url)?.address());
    config.set("socket.nagle.disable", "true");
    let mut producer = config.clone();
    producer.set("enable.idempotence", "true").set("acks", "all");
    config.set("group.id", job.name(GROUP)).set("auto.offset.reset", "earliest");
    if job.is_naive() {
        return Ok(Box::new(Naive(job, config, producer.create()?)));
    }
    producer
        .set("linger.ms", if job.scenario == Scenario::Latency { "0" } else { "5" })
        .set("queue.buffering.max.messages", "32768")
        .set("queue.buffering.max.kbytes", "65536");
    config
        .set("enable.auto.offset.store", "false")
        .set("auto.commit.interval.ms", "250")
        .set("fetch.queue.backoff.ms", "5")
        .set("fetch.wait.max.ms", "100")
        .set("queued.max.messages.kbytes", "16384");
    Ok(Box::new(Tuned(job, config, producer.create_with_context(Reports::default())?)))
}

fn headers() -> OwnedHeaders {
    let stamp = Stamp::new();
    let add = |list: OwnedHeaders, (key, value)| list.insert(Header { key, value: Some(value) });
    NAMES.into_iter().zip(stamp.values()).fold(OwnedHeaders::new_with_capacity(7), add)
}

fn handle_record(tally: &Tally, record: &BorrowedMessage<'_>) -> Result<bool> {
    let event_type =
        record.headers().and_then(|all| all.iter().find(|it| it.key == "ce_type")?.value);
    handle(tally, event_type, record.payload().unwrap_or_default())
}

#[async_trait(?Send)]
impl Client for Tuned {
    async fn publish(&self, numbers: Numbers) -> Result<()> {
        let Self(job, _, producer) = self;
        let reports = rdkafka::producer::Producer::context(producer);
        let expected =
            reports.stored.load(Ordering::SeqCst) + numbers.range.end - numbers.range.start;
        let (topic, mut reading, mut payload) = (job.name(TOPIC.name()), job.reading(), Vec::new());
        let mut numbers = numbers.each();
        while let Some(number) = numbers.next().await {
            reading.number = number;
            payload.clear();
            serde_json::to_writer(&mut payload, &reading)?;
            let mut record = BaseRecord::<(), _>::to(&topic).payload(&payload).headers(headers());
            while let Err((error, unsent)) = producer.send(record) {
                ensure!(error == KafkaError::MessageProduction(RDKafkaErrorCode::QueueFull), error);
                std::thread::sleep(PAUSE);
                record = unsent;
            }
        }
        // `flush` polls in steps of 100 ms.
        while reports.stored.load(Ordering::SeqCst) < expected {
            ensure!(reports.failed.load(Ordering::SeqCst) == 0, "some were not stored");
            std::thread::sleep(PAUSE);
        }
        Ok(())
    }

    async fn consume(&self, tally: Arc<Tally>) -> Result<()> {
        let (consumer, topic) = (self.1.create::<BaseConsumer>()?, self.0.name(TOPIC.name()));
        consumer.subscribe(&[&topic])?;
        let drain = move || {
            let mut handled = vec![0; TOPIC.partitions().into()];
            for count in 1.. {
                let record = (0..60)
                    .find_map(|_| consumer.poll(Duration::from_secs(1)))
                    .context("no record")??;
                let is_last = handle_record(&tally, &record)?;
                handled[record.partition() as usize] = record.offset() + 1;
                if is_last || count % STORE_EVERY == 0 {
                    let mut offsets = TopicPartitionList::new();
                    for (partition, offset) in
                        (0..).zip(&handled).filter(|(_, offset)| **offset > 0)
                    {
                        offsets.add_partition_offset(&topic, partition, Offset::Offset(*offset))?;
                    }
                    consumer.store_offsets(&offsets)?;
                }
                if is_last {
                    break;
                }
            }
            Ok(())
        };
        tokio::task::spawn_blocking(drain).await?
    }
}

#[async_trait(?Send)]
impl Client for Naive {
    async fn publish(&self, numbers: Numbers) -> Result<()> {
        let topic = self.0.name(TOPIC.name());
        for payload in super::payloads(&self.0, numbers.range)? {
            let record = FutureRecord::<(), _>::to(&topic).payload(&payload).headers(headers());
            self.2.send(record, Duration::ZERO).await.map_err(|(error, _)| error)?;
        }
        Ok(())
    }

    async fn consume(&self, tally: Arc<Tally>) -> Result<()> {
        let consumer: StreamConsumer =
            self.1.clone().set("enable.auto.offset.store", "false").create()?;
        consumer.subscribe(&[&self.0.name(TOPIC.name())])?;
        while !tally.is_complete() {
            let record = consumer.recv().await?;
            handle_record(&tally, &record)?;
            consumer.store_offset_from_message(&record)?;
        }
        Ok(())
    }
}
