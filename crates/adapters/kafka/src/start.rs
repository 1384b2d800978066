//! Where a group starts to read a topic: at its commits, at its marks, or where the URL says.

use std::collections::HashMap;

use ferrybus_adapter_kit::{found, permitted};
use ferrybus_core::adapter::OffsetTracker;
use ferrybus_core::{Error, ErrorKind, Result};
use futures_util::future::BoxFuture;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer, ConsumerContext};
use rdkafka::error::{KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::{Offset, TopicPartitionList};

use crate::checkpoint::{self, Place, TopicId};
use crate::config::Start;
use crate::connection::{FAILOVER, REQUEST_TIMEOUT, retrying};
use crate::errors::failed;
use crate::records::{self, Records};
use crate::records_cache::Values;

/// The group's place in each of these partitions. `describe` returns whether a topic is a source, its
/// id and its records. It blocks.
pub(crate) fn places<'a, C: ConsumerContext>(
    consumer: &BaseConsumer<C>,
    partitions: &TopicPartitionList,
    describe: impl Fn(&str) -> Option<(bool, TopicId, Option<&'a Records>)>,
) -> Result<Vec<Place>> {
    if partitions.count() == 0 {
        return Ok(Vec::new());
    }
    let commits = retrying(FAILOVER, || {
        let commits = consumer.committed_offsets(partitions.clone(), REQUEST_TIMEOUT)?;
        commits.elements().iter().try_for_each(|commit| commit.error()).map(|()| commits)
    });
    let (commits, mut marks, mut places) =
        (commits.map_err(failed)?, HashMap::<String, Values>::new(), Vec::new());
    for entry in partitions.elements() {
        let (name, number) = (entry.topic(), entry.partition());
        let (is_source, id, records) = describe(name).unwrap_or_default();
        if let Some(commit) = commits.find_partition(name, number)
            && let Offset::Offset(offset) = commit.offset()
        {
            places.push(checkpoint::of_commit(offset as u64, commit.metadata(), id));
            continue;
        } else if let Some(records) = records.filter(|_| !marks.contains_key(name)) {
            marks.insert(
                name.to_owned(),
                permitted(found(records.read_blocking()))?.flatten().unwrap_or_default(),
            );
        }
        let mark = marks.get(name).and_then(|all| all.get(&records::mark(is_source, number)));
        places.push(checkpoint::of_mark(mark.map(String::as_str), id));
    }
    Ok(places)
}

/// The offset of the first record from this time on, or of the `Beginning` or the `End`. It blocks.
pub(crate) fn offsets_at<C: ConsumerContext>(
    consumer: &BaseConsumer<C>,
    partitions: &TopicPartitionList,
    time: Offset,
) -> Result<TopicPartitionList> {
    let ask = || -> KafkaResult<_> {
        let mut wanted = partitions.clone();
        wanted.set_all_offsets(time)?;
        let found = consumer.offsets_for_times(wanted, REQUEST_TIMEOUT)?;
        found.elements().iter().try_for_each(|entry| entry.error()).map(|()| found)
    };
    retrying(FAILOVER, ask).map_err(failed)
}

impl Start {
    /// Commits and marks the start in every partition, unless the group has a place in any. So a
    /// restart does not skip ahead again, and a partition that is added later is read from its
    /// beginning. It blocks, and returns the write of the marks.
    pub fn pin<C: ConsumerContext>(
        self,
        consumer: &BaseConsumer<C>,
        topic: &str,
        id: TopicId,
        records: Option<&Records>,
    ) -> Result<Option<BoxFuture<'static, Vec<Result<()>>>>> {
        let wanted = match self {
            Self::Beginning => return Ok(None),
            Self::End => Offset::End,
            Self::At(time) => Offset::Offset(time.as_millisecond()),
        };
        let metadata = retrying(FAILOVER, || consumer.fetch_metadata(Some(topic), REQUEST_TIMEOUT));
        let mut partitions = TopicPartitionList::new();
        for partition in
            metadata.map_err(failed)?.topics().iter().flat_map(|topic| topic.partitions())
        {
            partitions.add_partition(topic, partition.id());
        }
        let places = places(consumer, &partitions, |_| Some((true, id, records)))?;
        if !places.iter().all(|place| matches!(place, Place::Unknown)) {
            return Ok(None);
        }
        // The ends come first, so that nothing published between the two questions is skipped.
        let ends = offsets_at(consumer, &partitions, Offset::End)?;
        let starts = offsets_at(consumer, &partitions, wanted)?;
        let places = starts.elements().into_iter().zip(ends.elements()).map(|(start, end)| {
            let at = if start.offset() == Offset::End { end.offset() } else { start.offset() };
            let offsets = OffsetTracker::resume(at.to_raw().unwrap_or(0) as u64, "");
            (start.topic().to_owned(), start.partition(), offsets)
        });
        commit_from_outside(consumer, places.collect(), id, records)
    }
}

/// Commits and marks these places in a source topic's partitions. It blocks, and returns the write
/// of the marks.
pub(crate) fn commit_from_outside<C: ConsumerContext>(
    consumer: &BaseConsumer<C>,
    places: Vec<(String, i32, OffsetTracker)>,
    id: TopicId,
    records: Option<&Records>,
) -> Result<Option<BoxFuture<'static, Vec<Result<()>>>>> {
    let (mut starts, mut marks) = (TopicPartitionList::new(), Vec::new());
    for (topic, partition, offsets) in places {
        let Some((offset, text)) = checkpoint::write(&offsets, id) else { continue };
        let mut start = starts.add_partition(&topic, partition);
        start.set_offset(Offset::Offset(offset as i64)).map_err(failed)?;
        start.set_metadata(&text);
        marks.push((records::mark(true, partition), Some(text)));
    }
    match retrying(FAILOVER, || consumer.commit(&starts, CommitMode::Sync)) {
        Ok(()) => Ok(records.map(|records| records.send(marks))),
        // A running group takes commits from its members alone.
        Err(cause)
            if matches!(
                cause.rdkafka_error_code(),
                Some(Code::UnknownMemberId | Code::RebalanceInProgress)
            ) =>
        {
            Err(Error::new(ErrorKind::Conflict, "the group is running").with_source(cause))
        }
        Err(cause) => Err(failed(cause)),
    }
}
