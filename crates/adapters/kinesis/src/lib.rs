//! Amazon Kinesis: `kinesis://REGION`.
//!
//! A topic is a stream of structured CloudEvents. Instances share its shards through leases in a
//! DynamoDB table, which also has their checkpoints. Retries and dead letters are kept in SQS.
//! `docs/brokers.md` lists the options and the resources.

mod assignment;
mod client;
mod cursor;
mod listener;
mod member;
mod operator;
mod reader;
mod records;
mod shards;
mod shared;
mod stream;
mod subscription;
mod table;
mod topology;
mod wire;

use std::sync::Arc;
use std::time::SystemTime;

use ferrybus_adapter_kit::{Queue, QueueDeadLetters, TargetedSender, found, permitted};
use ferrybus_core::adapter::{
    Acknowledgement, Adapter, Capabilities, Counts, DeadLetterStore, GroupRecords, Listener,
    Peeked, Provision, Resource, Sender, Subscribe, Subscription, async_trait,
};
use ferrybus_core::{Result, Topic};

pub use crate::client::Kinesis;
use crate::subscription::KinesisSubscription;
use crate::topology::{DEAD, RETRY};

/// In base64, with its headers and a failure record, this fits 1 MiB.
const MESSAGE_BYTES: usize = 700 << 10;

#[async_trait]
impl Adapter for Kinesis {
    fn capabilities(&self) -> Capabilities {
        let mut capabilities = self.settings.capabilities("aws_kinesis");
        capabilities.max_message_bytes = MESSAGE_BYTES;
        capabilities.max_batch_messages = stream::BATCH_RECORDS;
        capabilities.sends_in_flight = 8;
        // `PutRecords` stores its records in any order, and may refuse any of them.
        capabilities.keeps_batch_order = false;
        capabilities.acknowledgement = Acknowledgement::Cumulative;
        capabilities.retains_history = true;
        capabilities.provisioning_time = std::time::Duration::from_secs(150);
        capabilities
    }

    fn provision(&self) -> Provision {
        self.provision
    }

    async fn broker_detail(&self) -> Result<Option<String>> {
        self.account.as_broker_detail().await
    }

    fn broker_name(&self) -> Option<&str> {
        Some(&self.broker_name)
    }

    async fn provision_topic(&self, topic: &Topic, mode: Provision) -> Result<()> {
        topology::provision_topic(self, topic, mode).await
    }

    async fn provision_group(&self, topic: &Topic, group: &str, mode: Provision) -> Result<()> {
        topology::provision_group(self, topic, group, mode).await
    }

    async fn missing(&self, topic: &Topic, group: &str) -> Result<Vec<Resource>> {
        topology::missing(self, topic, group).await
    }

    async fn delete_group(&self, topic: &Topic, group: &str) -> Result<()> {
        topology::delete_group(self, topic.name(), group).await
    }

    async fn delete_topic(&self, topic: &Topic) -> Result<()> {
        // Checkpoints must not outlive their stream.
        let (table, stream) = (self.table(topic.name()), self.stream(topic.name()));
        if !self.names.is_alias(&table.name) {
            table.delete().await?;
        }
        if self.names.is_alias(&stream.name) { Ok(()) } else { stream.delete().await }
    }

    async fn sender(&self, topic: &Topic) -> Result<Box<dyn Sender>> {
        Ok(Box::new(self.stream(topic.name())))
    }

    async fn subscribe(&self, request: Subscribe) -> Result<Box<dyn Subscription>> {
        Ok(Box::new(KinesisSubscription::join(self, request).await?))
    }

    async fn listen(&self, topic: &Topic) -> Result<Box<dyn Listener>> {
        Ok(Box::new(listener::KinesisListener::open(self, topic).await?))
    }

    fn records(&self, topic: &str, group: &str) -> Option<Box<dyn GroupRecords>> {
        Some(Box::new(records::Records::new(self.table(topic), group)))
    }

    async fn groups(&self) -> Result<Vec<(String, String)>> {
        self.queues.groups(DEAD).await
    }

    async fn counts(&self, topic: &str, group: &str) -> Result<Counts> {
        let mut counts = Counts::default();
        counts.dead_letters = Some(self.queue(topic, group, DEAD).await?.count().await?);
        Ok(counts)
    }

    async fn peek(&self, topic: &str, group: &str, max: usize) -> Result<Vec<Peeked>> {
        operator::peek(self, topic, group, max).await
    }

    async fn instances(&self, topic: &str, group: &str) -> Result<Option<u64>> {
        operator::live_instances(&self.leases(topic, group).await?).await.map(Some)
    }

    async fn rewind(&self, topic: &str, group: &str, time: SystemTime) -> Result<()> {
        operator::rewind(self, topic, group, time).await
    }

    async fn dead_letters(&self, topic: &str, group: &str) -> Result<Arc<dyn DeadLetterStore>> {
        let dead: Arc<dyn Queue> = self.queue(topic, group, DEAD).await?;
        // Only the groups of an unordered topic have one.
        let retries = found(self.queue(topic, group, RETRY).await)?;
        Ok(Arc::new(QueueDeadLetters {
            topic: topic.to_owned(),
            group: group.to_owned(),
            records: self.records(topic, group).map(Arc::from),
            retention: permitted(dead.retention().await)?.flatten(),
            dead,
            is_ordered: retries.is_none(),
            replays: match retries {
                Some(queue) => Ok(queue),
                None => {
                    TargetedSender::through(&self.names, topic, group, Arc::new(self.stream(topic)))
                }
            },
            settings: self.settings,
        }))
    }

    async fn ping(&self) -> Result<()> {
        self.check_connection().await
    }
}
