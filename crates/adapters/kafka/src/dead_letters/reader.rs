//! Reads a partition outside any group, and commits nothing.

use std::ops::Range;
use std::sync::Arc;

use ferrybus_core::{Error, ErrorKind, Result};
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::KafkaError;
use rdkafka::message::BorrowedMessage;
use rdkafka::{Message as _, Offset, TopicPartitionList};

use crate::Kafka;
use crate::client::{Detached, Logging, REQUEST_TIMEOUT, blocking, failed, once_led};

pub(super) struct Reader {
    consumer: Arc<Detached<BaseConsumer<Logging>>>,
    topic: String,
    pub unread: Range<i64>,
}

impl Reader {
    /// `group` only names it to the broker's access control.
    pub fn new(kafka: &Kafka, group: &str, topic: &str) -> Result<Self> {
        let mut config = kafka.config.consumer(group);
        config.set("enable.partition.eof", "true").set("fetch.wait.max.ms", "10");
        let consumer: BaseConsumer<Logging> =
            config.create_with_context(Logging::default()).map_err(failed)?;
        Ok(Self { consumer: Detached::new(consumer), topic: topic.to_owned(), unread: 0..0 })
    }

    /// What the partition holds now.
    pub async fn offsets(&self, partition: i32) -> Result<Range<i64>> {
        let (consumer, topic) = (self.consumer.clone(), self.topic.clone());
        let ask = move || consumer.fetch_watermarks(&topic, partition, REQUEST_TIMEOUT);
        let (start, end) = blocking(|| once_led(ask).map_err(failed)).await?;
        Ok(start..end)
    }

    pub fn turn_to(&mut self, partition: i32, offsets: Range<i64>) -> Result<()> {
        let mut list = TopicPartitionList::new();
        list.add_partition_offset(&self.topic, partition, Offset::Beginning).map_err(failed)?;
        self.unread = offsets;
        self.consumer.assign(&list).map_err(failed)
    }

    /// Gives nothing only at the end.
    pub async fn read<T: Send + 'static>(
        &mut self,
        max: usize,
        convert: fn(&BorrowedMessage<'_>) -> T,
    ) -> Result<Vec<T>> {
        let (consumer, mut next, end) = (self.consumer.clone(), self.unread.start, self.unread.end);
        let read = move || {
            let (mut records, mut silences) = (Vec::new(), 0);
            while next < end && records.len() < max {
                match consumer.poll(REQUEST_TIMEOUT / 5) {
                    Some(Ok(record)) => {
                        (next, silences) = (record.offset() + 1, 0);
                        records.push((record.offset() < end).then(|| convert(&record)));
                    }
                    // It may mark an earlier end, and the position says nothing until a record is read.
                    Some(Err(KafkaError::PartitionEOF(_))) => {
                        let position = consumer
                            .position()
                            .map_err(failed)?
                            .elements()
                            .first()
                            .map(|entry| entry.offset());
                        next = next.max(position.and_then(Offset::to_raw).unwrap_or(0));
                    }
                    Some(Err(cause)) => return Err(failed(cause)),
                    None if silences < 10 => silences += 1,
                    None => {
                        return Err(Error::new(
                            ErrorKind::Timeout,
                            "Kafka stopped sending dead letters",
                        ));
                    }
                }
            }
            Ok((records, next))
        };
        let (records, next) = blocking(read).await?;
        self.unread.start = next;
        Ok(records.into_iter().flatten().collect())
    }
}
