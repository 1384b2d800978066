//! How far a group is behind, how many dead letters it has, and what it has lost.

use std::collections::{HashMap, HashSet};

use ferrybus_adapter_kit::{found, permitted};
use ferrybus_core::Result;
use ferrybus_core::adapter::{Counts, DeadLetterStore, Narrowing};
use rdkafka::{Offset, TopicPartitionList};

use crate::checkpoint::{Place, TopicId};
use crate::client::Kafka;
use crate::dead_letters::Store;
use crate::reader::StandaloneConsumer;
use crate::records::{self, LOST, Records};
use crate::start::{offsets_at, places};
use crate::threads::blocking;
use crate::topology::GroupTopics;

/// Returns the offsets after the group's places, and how many records were deleted unread.
fn backlog_and_losses(
    standalone: &StandaloneConsumer,
    partitions: &TopicPartitionList,
    topics: &HashMap<String, (bool, TopicId)>,
    records: Option<&Records>,
) -> Result<(u64, u64)> {
    let consumer = standalone.consumer();
    let places =
        places(consumer, partitions, |name| topics.get(name).map(|it| (it.0, it.1, records)))?;
    let (starts, ends) = (
        offsets_at(consumer, partitions, Offset::Beginning)?,
        offsets_at(consumer, partitions, Offset::End)?,
    );
    let recorded = permitted(records.map(Records::read_blocking).transpose())?.flatten();
    let (mut backlog, mut losses) = (0, recorded.unwrap_or_default());
    for ((place, start), end) in places.into_iter().zip(starts.elements()).zip(ends.elements()) {
        let (name, number) = (start.topic(), start.partition());
        let [start, end] = [&start, &end].map(|entry| entry.offset().to_raw().unwrap_or(0));
        let mut unread = start..end;
        if let Place::At(mut offsets) = place
            && let Some(from) = offsets.watermark()
        {
            // No consumer may have found this loss yet.
            let lost = offsets.skip_to(start as u64).to_string();
            losses.entry(records::loss(topics[name].0, number, from)).or_insert(lost);
            unread.start = start.max(from as i64);
        }
        if unread.is_empty() {
            continue;
        }
        // What is left may be only markers and aborted records. A user who may not read gets the offsets.
        let count = (unread.end - unread.start) as u64;
        standalone.turn_to(name, number, Offset::Offset(unread.start))?;
        if permitted(standalone.read(&mut unread, 1, |_| ()))?.is_none_or(|first| !first.is_empty())
        {
            backlog += count;
        }
    }
    let losses = losses.iter().filter(|(name, _)| name.starts_with(LOST));
    Ok((backlog, losses.filter_map(|(_, count)| count.parse::<u64>().ok()).sum()))
}

pub(crate) async fn of(kafka: &Kafka, topic: &str, group: &str) -> Result<Counts> {
    // Only a scan knows which of them were replayed or discarded.
    let store = Store::of_group(kafka.clone(), topic, group).await?;
    let (mut scan, mut dead) = (store.scan(&Narrowing::default()).await?, HashSet::new());
    while let page = scan.next_page(100).await?
        && !page.is_empty()
    {
        dead.extend(page.iter().map(|letter| letter.id().to_owned()));
    }
    scan.close().await;
    let GroupTopics { source, retry, replay, .. } =
        GroupTopics::new(&kafka.config.names, topic, group);
    let mut topics = HashMap::new();
    for name in [&source, &retry, &replay] {
        let id = found(kafka.admin.topic_id(name).await)?;
        topics.extend(id.map(|id| (name.clone(), (*name == source, id))));
    }
    let partitions = kafka.admin.partition_list(&Vec::from_iter(topics.keys())).await?;
    let (standalone, records) = (
        StandaloneConsumer::new(&kafka.config, group)?,
        Records::new(kafka, topic, group).if_present().await?,
    );
    let counting =
        blocking(move || backlog_and_losses(&standalone, &partitions, &topics, records.as_ref()));
    let (backlog, lost) = counting.await?;
    let mut counts = Counts::new(backlog, dead.len() as u64);
    counts.lost = lost;
    Ok(counts)
}
