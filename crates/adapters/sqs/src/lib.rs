//! Amazon SQS and SNS: `sqs://REGION`.
//!
//! An SNS topic fans out to a queue for each group, and both are FIFO when the topic is ordered.
//! With `fanout=false` the topic is one queue, and there is no SNS. Credentials come from the
//! standard AWS chain. `docs/brokers.md` lists the options and the resources.

mod client;
mod dead_letters;
mod fanout;
mod names;
mod policy;
mod records;
mod sender;
mod subscription;
mod topology;

use std::sync::Arc;
use std::time::Duration;

use ferrybus_adapter_kit::{GroupQueues, QueueDeadLetters, QueueSubscription, permitted};
use ferrybus_aws::{BATCH_ENTRIES, Form, or_denied};
use ferrybus_core::adapter::{
    Adapter, Capabilities, Counts, DeadLetterStore, GroupRecords, Provision, Resource, Sender,
    Subscribe, Subscription, async_trait, errors,
};
use ferrybus_core::{Result, Topic};

pub use crate::client::Sqs;
use crate::names::GroupPlaces;
use crate::sender::{Direct, Fanout};

#[async_trait]
impl Adapter for Sqs {
    fn capabilities(&self) -> Capabilities {
        let mut capabilities = self.settings.capabilities("aws_sqs");
        capabilities.max_message_bytes = self.max_message_bytes;
        capabilities.max_batch_messages = BATCH_ENTRIES;
        capabilities.max_batch_bytes = self.max_message_bytes;
        capabilities.sends_in_flight = 32;
        // One entry of a batch can fail while a later one is stored.
        capabilities.keeps_batch_order = false;
        capabilities.counts_deliveries = true;
        capabilities.max_hold = Some(Duration::from_secs(12 * 3600));
        capabilities.provisioning_time = self.policy_delay;
        capabilities.no_listeners =
            Some("an SQS queue never expires, so each crash would leave one");
        capabilities
    }

    fn provision(&self) -> Provision {
        self.provision
    }

    async fn broker_detail(&self) -> Result<Option<String>> {
        self.clients.caller.as_broker_detail().await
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
        topology::delete_group(self, topic, group).await
    }

    async fn delete_topic(&self, topic: &Topic) -> Result<()> {
        topology::delete_topic(self, topic).await
    }

    async fn sender(&self, topic: &Topic) -> Result<Box<dyn Sender>> {
        if self.fanout {
            return Ok(Box::new(Fanout::new(self, topic)));
        }
        let url = self.find(&self.topic_place(topic)).await?;
        let url = url.ok_or_else(|| or_denied(errors::missing_topic(topic.name())))?;
        Ok(Box::new(Direct(self.queue(url, true))))
    }

    async fn subscribe(&self, request: Subscribe) -> Result<Box<dyn Subscription>> {
        let mut topics = Vec::new();
        for topic in &request.topics {
            topics.push(self.group_queues(topic, &request.group).await?);
        }
        Ok(Box::new(QueueSubscription::join(request, self.settings, topics)))
    }

    fn records(&self, topic: &str, group: &str) -> Option<Box<dyn GroupRecords>> {
        let (queues, place) = (self.clients.queues.clone(), self.records_place(topic, group));
        Some(Box::new(records::Records { queues, place }))
    }

    async fn groups(&self) -> Result<Vec<(String, String)>> {
        self.clients.queues.groups("dead").await
    }

    async fn counts(&self, topic: &str, group: &str) -> Result<Counts> {
        let GroupPlaces { main, dead, .. } =
            self.group_places(&topology::as_created(self, topic, group).await?, group);
        let count = async |place| {
            let url = self.find(place).await?.ok_or_else(|| errors::missing_group(topic, group))?;
            self.clients.queues.open(url, Form::Ours).count().await
        };
        Ok(Counts::new(count(&main).await?, count(&dead).await?))
    }

    async fn dead_letters(&self, topic: &str, group: &str) -> Result<Arc<dyn DeadLetterStore>> {
        let declared = topology::as_created(self, topic, group).await?;
        let GroupQueues { retries, dead, .. } = self.group_queues(&declared, group).await?;
        Ok(Arc::new(QueueDeadLetters {
            topic: topic.to_owned(),
            group: group.to_owned(),
            records: self.records(topic, group).map(Arc::from),
            retention: permitted(dead.retention().await)?.flatten(),
            dead,
            replays: Ok(retries),
            is_ordered: declared.is_ordered(),
            settings: self.settings,
        }))
    }

    async fn foreign_dead_letters(
        &self,
        name: &str,
        replay_to: Option<&str>,
    ) -> Result<Arc<dyn DeadLetterStore>> {
        Ok(Arc::new(dead_letters::Redriven::open(self, name, replay_to).await?))
    }

    async fn ping(&self) -> Result<()> {
        self.clients.ping().await
    }
}
