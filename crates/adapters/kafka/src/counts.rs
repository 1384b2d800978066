//! How far a group is behind, how many dead letters it has, and what it has lost.

use std::collections::HashSet;

use ferrybus_adapter_kit::permitted;
use ferrybus_core::Result;
use ferrybus_core::adapter::{Counts, DeadLetterStore, Narrowing};
use rdkafka::Offset;

use crate::checkpoint::Place;
use crate::client::Kafka;
use crate::dead_letters::Store;
use crate::group_view::{GroupView, PartitionView};
use crate::records::{self, LOST, Records};
use crate::threads::blocking;
use crate::topology::GroupTopics;

/// Returns the offsets after the group's places, and how many records were deleted unread.
fn backlog_and_losses(view: &GroupView) -> Result<(u64, u64)> {
    let (partitions, standalone) = (view.read()?, &view.standalone);
    let recorded = permitted(view.records.as_ref().map(Records::read_blocking).transpose())?;
    let (mut backlog, mut losses) = (0, recorded.flatten().unwrap_or_default());
    for PartitionView { topic, number, is_source, place, offsets: mut unread, .. } in partitions {
        let start = unread.start;
        if let Place::At(mut offsets) = place
            && let Some(from) = offsets.watermark()
        {
            // No consumer may have found this loss yet.
            let lost = offsets.skip_to(start as u64).to_string();
            losses.entry(records::loss(is_source, number, from)).or_insert(lost);
            unread.start = start.max(from as i64);
        }
        if unread.is_empty() {
            continue;
        }
        // What is left may be only markers and aborted records. A user who may not read gets the offsets.
        let count = (unread.end - unread.start) as u64;
        standalone.turn_to(&topic, number, Offset::Offset(unread.start))?;
        if permitted(standalone.read(&mut unread, 1, |_| ()))?.is_none_or(|first| !first.is_empty())
        {
            backlog += count;
        }
    }
    let losses = losses.iter().filter(|(name, _)| name.starts_with(LOST));
    Ok((backlog, losses.filter_map(|(_, count)| count.parse::<u64>().ok()).sum()))
}

async fn dead_letters(kafka: &Kafka, topic: &str, group: &str) -> Result<u64> {
    // A scan needs two clients of its own.
    if kafka.admin.is_empty(&GroupTopics::new(&kafka.config.names, topic, group).dead).await? {
        return Ok(0);
    }
    // Only a scan knows which of them were replayed or discarded.
    let store = Store::of_group(kafka.clone(), topic, group).await?;
    let (mut scan, mut dead) = (store.scan(&Narrowing::default()).await?, HashSet::new());
    while let page = scan.next_page(100).await?
        && !page.is_empty()
    {
        dead.extend(page.iter().map(|letter| letter.id().to_owned()));
    }
    scan.close().await;
    Ok(dead.len() as u64)
}

pub(crate) async fn of(kafka: &Kafka, topic: &str, group: &str) -> Result<Counts> {
    let dead = dead_letters(kafka, topic, group).await?;
    let view = GroupView::open(kafka, topic, group).await?;
    let (backlog, lost) = blocking(move || backlog_and_losses(&view)).await?;
    let mut counts = Counts::new(backlog, dead);
    counts.lost = lost;
    Ok(counts)
}
