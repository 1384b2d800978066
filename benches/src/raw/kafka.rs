use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use ferrybus::IntegrationEvent;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::message::{Header, Headers, OwnedHeaders};
use rdkafka::producer::{BaseRecord, DeliveryResult, Producer, ProducerContext, ThreadedProducer};
use rdkafka::{ClientConfig, ClientContext, Message, Offset, TopicPartitionList};

use super::{attributes, id_and_time};
use crate::workload::{Arena, Finish, GROUP, Reading, TOPIC, Workload};

const NAMES: [&str; 6] =
    ["ce_dataversion", "ce_id", "ce_source", "ce_specversion", "ce_time", "ce_type"];
const STORE_EVERY: u64 = 1000;

#[derive(Default)]
struct Confirmed(AtomicU64);

impl ClientContext for Confirmed {}

impl ProducerContext for Confirmed {
    type DeliveryOpaque = ();

    fn delivery(&self, result: &DeliveryResult<'_>, (): ()) {
        self.0.fetch_add(result.is_ok().into(), Ordering::Relaxed);
    }
}

fn client(arena: &Arena) -> Result<ClientConfig> {
    let mut config = ClientConfig::new();
    config.set(
        "bootstrap.servers",
        ferrybus::adapter::BrokerUrl::parse(&arena.broker_url)?.address(),
    );
    config.set("socket.nagle.disable", "true");
    Ok(config)
}

pub fn publish(arena: &Arena, workload: Workload) -> Result<Duration> {
    let producer: ThreadedProducer<Confirmed> = client(arena)?
        .set("enable.idempotence", "true")
        .set("acks", "all")
        .set("linger.ms", "5")
        .set("queue.buffering.max.messages", "32768")
        .create_with_context(Confirmed::default())?;
    let (topic, mut reading, mut payload) =
        (arena.name(TOPIC.name()), workload.reading(), Vec::new());
    let mut send = |numbers: Range<u64>| {
        for number in numbers.clone() {
            reading.number = number;
            payload.clear();
            serde_json::to_writer(&mut payload, &reading)?;
            let (id, time) = id_and_time();
            let all = NAMES
                .into_iter()
                .zip(attributes(&id, &time).map(|attribute| attribute.1))
                .chain([("content-type", "application/json")]);
            let headers = all.fold(OwnedHeaders::new_with_capacity(7), |list, (key, value)| {
                list.insert(Header { key, value: Some(value) })
            });
            let mut record = BaseRecord::<(), _>::to(&topic).payload(&payload).headers(headers);
            while let Err((error, unsent)) = producer.send(record) {
                ensure!(error == KafkaError::MessageProduction(RDKafkaErrorCode::QueueFull), error);
                std::thread::sleep(Duration::from_millis(1));
                record = unsent;
            }
        }
        // `flush` polls in steps of 100 ms.
        while producer.in_flight_count() > 0 {
            std::thread::sleep(Duration::from_micros(200));
        }
        ensure!(
            producer.context().0.load(Ordering::SeqCst) == numbers.end,
            "some were not confirmed"
        );
        Ok(())
    };
    send(0..workload.warm_up())?;
    let start = Instant::now();
    send(workload.warm_up()..workload.total())?;
    Ok(start.elapsed())
}

pub fn consume(arena: &Arena, workload: Workload) -> Result<Duration> {
    let consumer: BaseConsumer = client(arena)?
        .set("group.id", arena.name(GROUP))
        .set("auto.offset.reset", "earliest")
        .set("enable.auto.offset.store", "false")
        .set("auto.commit.interval.ms", "250")
        .set("fetch.queue.backoff.ms", "5")
        .set("fetch.wait.max.ms", "100")
        .set("queued.max.messages.kbytes", "16384")
        .create()?;
    let (topic, finish) = (arena.name(TOPIC.name()), Finish::new(workload));
    consumer.subscribe(&[&topic])?;
    let mut handled = vec![0; TOPIC.partitions().into()];
    for count in 1.. {
        let record = std::iter::repeat_with(|| consumer.poll(Duration::from_secs(1)))
            .take(60)
            .flatten()
            .next()
            .context("no record")??;
        let event_type = record
            .headers()
            .and_then(|headers| headers.iter().find(|header| header.key == "ce_type")?.value);
        ensure!(event_type == Some(Reading::NAME.as_bytes()), "another type");
        let is_last = finish.add(&serde_json::from_slice(record.payload().unwrap_or_default())?);
        handled[record.partition() as usize] = record.offset() + 1;
        if is_last || count % STORE_EVERY == 0 {
            let mut offsets = TopicPartitionList::new();
            for (partition, offset) in (0..).zip(&handled).filter(|(_, offset)| **offset > 0) {
                offsets.add_partition_offset(&topic, partition, Offset::Offset(*offset))?;
            }
            consumer.store_offsets(&offsets)?;
        }
        if is_last {
            break;
        }
    }
    finish.elapsed()
}
