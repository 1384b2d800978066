//! A dead letter as a Kafka record, and the partition that it came from.

use bytes::Bytes;
use ferrybus_core::{DeadLetter, Message};
use rdkafka::Message as _;
use rdkafka::message::BorrowedMessage;

use crate::wire::{self, DEAD_TRAILER, Record};

const SYSTEM: &str = "kafka";

pub(super) struct Stored {
    pub message: Message,
    pub partition: i32,
    pub offset: i64,
    pub millis: u64,
}

impl Stored {
    pub fn new(record: &BorrowedMessage<'_>) -> Self {
        Self {
            message: wire::read(record, Bytes::copy_from_slice),
            partition: record.partition(),
            offset: record.offset(),
            millis: record.timestamp().to_millis().unwrap_or(0).max(0) as u64,
        }
    }
}

pub(super) fn with_origin(letter: DeadLetter, partition: Option<u32>) -> DeadLetter {
    match partition {
        Some(partition) => letter.with_native(SYSTEM, &partition.to_string()),
        None => letter,
    }
}

pub(super) fn origin(letter: &DeadLetter) -> Option<u32> {
    letter.native(SYSTEM)?.parse().ok()
}

/// A replay joins its key in the partition that it came from. With no such one, its key places it.
pub(super) fn partition_for(letter: &DeadLetter, partitions: usize) -> Option<i32> {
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
