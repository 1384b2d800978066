//! Where a new group starts to read a topic.

use std::str::FromStr;

use jiff::Timestamp;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer, ConsumerContext};
use rdkafka::error::KafkaResult;
use rdkafka::{Offset, TopicPartitionList};

use crate::client::REQUEST_TIMEOUT;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Start {
    #[default]
    Beginning,
    End,
    At(Timestamp),
}

impl FromStr for Start {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        // A URL reads the `+` of an offset as a space.
        match (text, text.replace(' ', "+").parse::<Timestamp>()) {
            ("beginning", _) => Ok(Self::Beginning),
            ("end", _) => Ok(Self::End),
            (_, Ok(time)) if time > Timestamp::now() => Err("the time is in the future"),
            (_, Ok(time)) => Ok(Self::At(time.max(Timestamp::UNIX_EPOCH))),
            _ => Err("it must be `beginning`, `end`, or a time such as 2026-01-31T08:00:00Z"),
        }
    }
}

impl Start {
    /// Commits the start in every partition, unless the group has a commit in any. So a restart does
    /// not skip ahead again, and a partition that is added later is read from its beginning.
    pub fn pin<C: ConsumerContext>(
        self,
        consumer: &BaseConsumer<C>,
        topic: &str,
    ) -> KafkaResult<()> {
        let wanted = match self {
            Self::Beginning => return Ok(()),
            Self::End => Offset::End,
            Self::At(time) => Offset::Offset(time.as_millisecond()),
        };
        let metadata = consumer.fetch_metadata(Some(topic), REQUEST_TIMEOUT)?;
        let mut partitions = TopicPartitionList::new();
        for partition in metadata.topics().iter().flat_map(|topic| topic.partitions()) {
            partitions.add_partition(topic, partition.id());
        }
        let commits = consumer.committed_offsets(partitions.clone(), REQUEST_TIMEOUT)?;
        for commit in commits.elements() {
            commit.error()?;
            if matches!(commit.offset(), Offset::Offset(_)) {
                return Ok(());
            }
        }
        // The ends come first, so that nothing published between the two questions is skipped.
        let [ends, starts] = [Offset::End, wanted].map(|time| {
            partitions.set_all_offsets(time)?;
            consumer.offsets_for_times(partitions.clone(), REQUEST_TIMEOUT)
        });
        let (ends, starts) = (ends?, starts?);
        for (end, mut start) in ends.elements().into_iter().zip(starts.elements()) {
            end.error().and(start.error())?;
            if start.offset() == Offset::End {
                start.set_offset(end.offset())?;
            }
        }
        consumer.commit(&starts, CommitMode::Sync)
    }
}
