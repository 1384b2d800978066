//! Topics of dead letters: a group's own, or one that other software wrote.

mod claims;
mod scan;
mod spring;

use std::collections::HashMap;
use std::time::Duration;

use bytes::Bytes;
use ferrybus_core::adapter::{DeadLetterScan, DeadLetterStore, Narrowing, async_trait, errors};
use ferrybus_core::{DeadLetter, Error, ErrorKind, FailureRecord, Message, Result};
use rdkafka::Message as _;
use rdkafka::message::BorrowedMessage;

use crate::producer::Record;
use crate::topology::GroupTopics;
use crate::wire::{self, DEAD_TRAILER, RETRY_TRAILER};
use crate::{Kafka, copies};

const SYSTEM: &str = "kafka";
/// What a reader of a foreign topic calls itself.
const FOREIGN_GROUP: &str = "ferrybus";

struct Stored {
    message: Message,
    partition: i32,
    offset: i64,
    millis: u64,
}

impl Stored {
    fn new(record: &BorrowedMessage<'_>) -> Self {
        Self {
            message: wire::read(record, Bytes::copy_from_slice),
            partition: record.partition(),
            offset: record.offset(),
            millis: record.timestamp().to_millis().unwrap_or(0).max(0) as u64,
        }
    }
}

/// Reads a record as a dead letter of Spring's, and gives the message that a replay would send.
pub fn restore_foreign(message: Message, millis: u64) -> (DeadLetter, Message) {
    let original = spring::original(&message);
    (spring::restore(Stored { message, partition: 0, offset: 0, millis }), original)
}

fn with_origin(letter: DeadLetter, partition: Option<u32>) -> DeadLetter {
    match partition {
        Some(partition) => letter.with_native(SYSTEM, &partition.to_string()),
        None => letter,
    }
}

fn origin(letter: &DeadLetter) -> Option<u32> {
    letter.native(SYSTEM)?.parse().ok()
}

/// A replay joins its key in the partition that it came from. With no such one, its key places it.
fn partition_for(letter: &DeadLetter, partitions: usize) -> Option<i32> {
    origin(letter).filter(|origin| (*origin as usize) < partitions).map(|origin| origin as i32)
}

/// `origin` is the partition that it came from.
pub(crate) fn record<'a>(
    dead: &'a str,
    letter: &'a DeadLetter,
    origin: Option<impl ToString>,
) -> Record<'a> {
    let values = [
        Some(letter.failure().encode(usize::MAX)),
        wire::text(letter.id()),
        origin.and_then(wire::text),
    ];
    Record::new(dead, Some(0), letter.message()).with_trailer(wire::trailer(DEAD_TRAILER, values))
}

#[derive(Clone)]
enum Owner {
    Ordered { topic: String, replay: String, partitions: usize },
    Unordered { topic: String, retry: String },
    Foreign { replay_to: Option<String> },
}

#[derive(Clone)]
pub(crate) struct Store {
    kafka: Kafka,
    owner: Owner,
    group: String,
    dead: String,
    partitions: usize,
    claims: String,
    retention: Option<Duration>,
}

impl Store {
    pub async fn of_group(kafka: Kafka, topic: &str, group: &str) -> Result<Self> {
        let GroupTopics { retry, replay, dead, claims, .. } =
            GroupTopics::new(&kafka.config.names, topic, group);
        let partitions = kafka
            .admin
            .partitions(&dead)
            .await?
            .ok_or_else(|| errors::missing_group(topic, group))?;
        let topic = topic.to_owned();
        let owner = match kafka.admin.partitions(&replay).await? {
            Some(partitions) => Owner::Ordered { topic, replay, partitions },
            None => Owner::Unordered { topic, retry },
        };
        let retention = kafka.admin.retention(&dead).await?;
        Ok(Self { kafka, owner, group: group.to_owned(), dead, partitions, claims, retention })
    }

    pub async fn foreign(kafka: Kafka, name: &str, replay_to: Option<&str>) -> Result<Self> {
        Ok(Self {
            partitions: partitions(&kafka, name).await?,
            retention: kafka.admin.retention(name).await?,
            owner: Owner::Foreign { replay_to: replay_to.map(str::to_owned) },
            group: FOREIGN_GROUP.to_owned(),
            dead: name.to_owned(),
            // With no namespace, so that every operator uses the same one.
            claims: format!("{name}--_ferrybus--claims"),
            kafka,
        })
    }

    fn restore(&self, stored: Stored) -> DeadLetter {
        let (Owner::Ordered { topic, .. } | Owner::Unordered { topic, .. }) = &self.owner else {
            return spring::restore(stored);
        };
        let (message, [failure, id, origin]) = wire::take_trailer(stored.message, DEAD_TRAILER);
        let id =
            wire::parse(id).unwrap_or_else(|| format!("{}-{}", stored.partition, stored.offset));
        let failure = FailureRecord::decode(&failure.unwrap_or_default());
        with_origin(
            DeadLetter::restore(id, message, failure, topic, &self.group),
            wire::parse(origin),
        )
    }

    async fn deliver_foreign(
        &self,
        batch: &[DeadLetter],
        replay_to: Option<&str>,
    ) -> Result<Vec<Result<()>>> {
        let (mut known, mut replays) = (HashMap::new(), Vec::new());
        for letter in batch {
            let topic = replay_to.unwrap_or(letter.failure().topic());
            if topic.is_empty() {
                return Err(errors::no_origin(letter.id()));
            } else if topic == self.dead {
                return Err(errors::replay_to_itself(topic));
            } else if !known.contains_key(topic) {
                known.insert(topic, partitions(&self.kafka, topic).await?);
            }
            replays.push((
                topic,
                partition_for(letter, known[topic]),
                spring::original(letter.message()),
            ));
        }
        let records = replays
            .iter()
            .map(|(topic, partition, message)| Record::new(topic, *partition, message));
        Ok(copies::send(&self.kafka, records).await)
    }
}

async fn partitions(kafka: &Kafka, topic: &str) -> Result<usize> {
    // The client cannot take a NUL, and the broker refuses the rest.
    let is_legal =
        topic.len() < 250 && topic.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
    let found = if is_legal { kafka.admin.partitions(topic).await? } else { None };
    found.ok_or_else(|| Error::new(ErrorKind::NotFound, format!("Kafka has no topic {topic:?}")))
}

#[async_trait]
impl DeadLetterStore for Store {
    fn retention(&self) -> Option<Duration> {
        self.retention
    }

    fn replays_to_all(&self) -> bool {
        matches!(self.owner, Owner::Foreign { .. })
    }

    async fn scan(&self, _: &Narrowing) -> Result<Box<dyn DeadLetterScan>> {
        Ok(Box::new(scan::Scan::begin(self.clone()).await?))
    }

    async fn put(&self, batch: &[DeadLetter]) -> Vec<Result<()>> {
        let records = batch.iter().map(|letter| record(&self.dead, letter, origin(letter)));
        copies::send(&self.kafka, records).await
    }

    async fn deliver(&self, batch: &[DeadLetter]) -> Vec<Result<()>> {
        match &self.owner {
            Owner::Ordered { replay, partitions, .. } => {
                copies::send(
                    &self.kafka,
                    batch.iter().map(|letter| {
                        Record::new(replay, partition_for(letter, *partitions), letter.message())
                    }),
                )
                .await
            }
            Owner::Unordered { retry, .. } => {
                let trailer = || wire::trailer(RETRY_TRAILER, [None, None]);
                copies::send(
                    &self.kafka,
                    batch.iter().map(|letter| {
                        Record::new(retry, Some(0), letter.message()).with_trailer(trailer())
                    }),
                )
                .await
            }
            Owner::Foreign { replay_to } => {
                let delivered = self.deliver_foreign(batch, replay_to.as_deref()).await;
                delivered.unwrap_or_else(|error| vec![Err(error); batch.len()])
            }
        }
    }
}
