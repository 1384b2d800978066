//! A group's place in each partition, as someone outside the group sees it.

use std::collections::HashMap;
use std::ops::Range;

use ferrybus_adapter_kit::found;
use ferrybus_core::Result;
use ferrybus_core::adapter::errors;
use rdkafka::{Offset, TopicPartitionList};

use crate::checkpoint::{Place, TopicId};
use crate::client::Kafka;
use crate::reader::StandaloneConsumer;
use crate::records::Records;
use crate::start::{offsets_at, places};
use crate::topology::GroupTopics;

pub(crate) struct GroupView {
    pub standalone: StandaloneConsumer,
    pub records: Option<Records>,
    /// Those of the topic, and of the group's own topic for retries or replays.
    pub partitions: TopicPartitionList,
    /// Whether each topic is the source, and its id.
    topics: HashMap<String, (bool, TopicId)>,
}

pub(crate) struct PartitionView {
    pub topic: String,
    pub number: i32,
    pub is_source: bool,
    pub id: TopicId,
    pub place: Place,
    /// What the partition holds.
    pub offsets: Range<i64>,
}

impl GroupView {
    pub async fn open(kafka: &Kafka, topic: &str, group: &str) -> Result<Self> {
        let GroupTopics { source, retry, replay, dead, .. } =
            GroupTopics::new(&kafka.config.names, topic, group);
        kafka.admin.partitions(&dead).await?.ok_or_else(|| errors::missing_group(topic, group))?;
        let mut topics = HashMap::new();
        for name in [&source, &retry, &replay] {
            let id = found(kafka.admin.topic_id(name).await)?;
            topics.extend(id.map(|id| (name.clone(), (*name == source, id))));
        }
        let standalone = StandaloneConsumer::new(&kafka.config, group)?;
        Ok(Self {
            partitions: kafka.admin.partition_list(&Vec::from_iter(topics.keys())).await?,
            records: Records::new(kafka, topic, group).read_by(&standalone).if_present().await?,
            standalone,
            topics,
        })
    }

    /// In the order of `partitions`. It blocks.
    pub fn read(&self) -> Result<Vec<PartitionView>> {
        let Self { records, partitions, topics, .. } = self;
        let consumer = self.standalone.consumer();
        let describe = |name: &str| topics.get(name).map(|it| (it.0, it.1, records.as_ref()));
        let places = places(consumer, partitions, describe)?;
        let starts = offsets_at(consumer, partitions, Offset::Beginning)?;
        let ends = offsets_at(consumer, partitions, Offset::End)?;
        let all = places.into_iter().zip(starts.elements()).zip(ends.elements());
        let views = all.map(|((place, start), end)| {
            let ((is_source, id), number) = (topics[start.topic()], start.partition());
            let [first, next] = [&start, &end].map(|entry| entry.offset().to_raw().unwrap_or(0));
            let topic = start.topic().to_owned();
            PartitionView { topic, number, is_source, id, place, offsets: first..next }
        });
        Ok(views.collect())
    }
}
