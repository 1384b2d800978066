//! A temporary subscription: a reader of every partition from its end, in no group.

use std::time::{Duration, Instant};

use bytes::Bytes;
use ferrybus_core::adapter::{Listener, async_trait, errors};
use ferrybus_core::{Error, ErrorKind, Message, Result, Topic};
use rdkafka::consumer::Consumer;
use rdkafka::error::RDKafkaErrorCode as Code;
use rdkafka::{Offset, TopicPartitionList};

use crate::client::Kafka;
use crate::errors::{code_of, failed, is_refused_login, is_unreadable};
use crate::reader::StandaloneConsumer;
use crate::threads::blocking;
use crate::wire;

/// A runtime that shuts down waits this long for the last poll.
const POLL: Duration = Duration::from_millis(200);
const BATCH_MESSAGES: usize = 1024;
const BATCH_BYTES: usize = 4 << 20;
/// How often it looks for new partitions, which also shows whether the cluster answers.
const CHECK_PERIOD: Duration = Duration::from_secs(5);

pub(crate) struct KafkaListener {
    kafka: Kafka,
    name: String,
    partitions: usize,
    standalone: StandaloneConsumer,
    checked_at: Instant,
}

impl KafkaListener {
    pub async fn open(kafka: &Kafka, topic: &Topic) -> Result<Self> {
        let name = kafka.config.names.plain(topic.name());
        let partitions = kafka.admin.partitions(&name).await?;
        let partitions = partitions.ok_or_else(|| errors::missing_topic(topic.name()))?;
        let standalone = StandaloneConsumer::following(&kafka.config)?;
        let (reader, source) = (standalone.clone(), name.clone());
        // `Offset::End` would be looked up later, after messages that the caller must get.
        let start = move || {
            let mut ends = TopicPartitionList::new();
            for partition in 0..partitions as i32 {
                let end = Offset::Offset(reader.offsets(&source, partition)?.end);
                ends.add_partition_offset(&source, partition, end).map_err(failed)?;
            }
            reader.consumer().assign(&ends).map_err(failed)
        };
        blocking(start).await?;
        Ok(Self { kafka: kafka.clone(), name, partitions, standalone, checked_at: Instant::now() })
    }

    async fn check(&self) -> Result<()> {
        let problem = if self.standalone.is_outdated() {
            "its certificates have been replaced"
        } else if self.kafka.admin.partitions(&self.name).await? != Some(self.partitions) {
            "the topic's partitions have changed"
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorKind::Unavailable, problem))
    }
}

fn poll(standalone: &StandaloneConsumer) -> Result<Vec<Message>> {
    let (mut messages, mut bytes) = (Vec::new(), 0);
    while messages.len() < BATCH_MESSAGES && bytes < BATCH_BYTES {
        let wait = if messages.is_empty() { POLL } else { Duration::ZERO };
        match standalone.consumer().poll(wait) {
            None => break,
            Some(Ok(record)) => {
                let message = wire::read(&record, Bytes::copy_from_slice);
                bytes += message.size();
                messages.push(message);
            }
            Some(Err(cause)) => {
                let code = code_of(&cause);
                let has_lost_place = code == Some(Code::AutoOffsetReset) || is_unreadable(&cause);
                // It needs no right to its group, and librdkafka gets over a broker that is down.
                let is_harmless =
                    code == Some(Code::GroupAuthorizationFailed) || is_refused_login(&cause);
                let error = failed(cause);
                if has_lost_place || !(is_harmless || error.is_temporary()) {
                    return Err(error);
                }
                break;
            }
        }
    }
    Ok(messages)
}

#[async_trait]
impl Listener for KafkaListener {
    async fn receive(&mut self) -> Result<Vec<Message>> {
        if self.checked_at.elapsed() >= CHECK_PERIOD {
            self.check().await?;
            self.checked_at = Instant::now();
        }
        let standalone = self.standalone.clone();
        blocking(move || poll(&standalone)).await
    }
}
