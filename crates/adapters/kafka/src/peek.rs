//! Reads a group's unfinished records from outside the group.

use std::time::{Duration, UNIX_EPOCH};

use bytes::Bytes;
use ferrybus_core::Result;
use ferrybus_core::adapter::{OffsetTracker, Peeked};
use rdkafka::message::BorrowedMessage;
use rdkafka::{Message as _, Offset};

use crate::checkpoint::Place;
use crate::client::Kafka;
use crate::group_view::{GroupView, PartitionView};
use crate::threads::blocking;
use crate::wire;

fn in_partition(view: &GroupView, partition: PartitionView, max: usize) -> Result<Vec<Peeked>> {
    let PartitionView { topic, number, is_source, place, offsets: mut unread, .. } = partition;
    let mut tracker = match place {
        Place::At(tracker) => tracker,
        Place::Unknown | Place::Replaced => OffsetTracker::default(),
    };
    unread.start = unread.start.max(tracker.watermark().unwrap_or(0) as i64);
    let convert = |record: &BorrowedMessage<'_>| {
        let (message, millis) = (wire::read(record, Bytes::copy_from_slice), record.timestamp());
        let stored_at = millis.to_millis().and_then(|millis| u64::try_from(millis).ok());
        let peeked = match is_source {
            true => {
                Peeked::new(message, stored_at.map(|it| UNIX_EPOCH + Duration::from_millis(it)))
            }
            // A retry is as old as its message, and not as its copy.
            false => Peeked::new(wire::without_trailer(message), None),
        };
        (record.offset() as u64, peeked)
    };
    let mut found = Vec::new();
    if !unread.is_empty() {
        view.standalone.turn_to(&topic, number, Offset::Offset(unread.start))?;
    }
    while !unread.is_empty() && found.len() < max {
        let records = view.standalone.read(&mut unread, max - found.len(), convert)?;
        found.extend(records.into_iter().filter(|it| tracker.deliver(it.0)).map(|it| it.1));
    }
    Ok(found)
}

pub(crate) async fn oldest(
    kafka: &Kafka,
    topic: &str,
    group: &str,
    max: usize,
) -> Result<Vec<Peeked>> {
    let view = GroupView::open(kafka, topic, group).await?;
    blocking(move || {
        let mut oldest = Vec::new();
        for partition in view.read()? {
            oldest.extend(in_partition(&view, partition, max)?);
            oldest = Peeked::oldest(oldest, max);
        }
        Ok(oldest)
    })
    .await
}
