//! AMQP 1.0: `amqp1://` for Apache Artemis, and `servicebus://` for Azure Service Bus.
//!
//! The protocol moves messages, and leaves the rest to each broker: making queues, keeping a key
//! with one consumer, and delaying a message. `docs/brokers.md` lists the options and the resources.

mod admin;
mod artemis;
mod client;
mod connection;
mod dead_letters;
mod errors;
mod link_receiver;
mod link_sender;
mod listener;
mod queue;
mod records;
mod rpc;
mod sender;
mod servicebus;
mod subscription;
mod topology;
mod transport;
mod wire;

use std::sync::Arc;

use ferrybus_adapter_kit::{QueueSubscription, SubscriberCheck};
use ferrybus_core::adapter::{
    Adapter, Capabilities, Counts, DeadLetterStore, GroupRecords, Listener, Provision, Resource,
    Sender, Subscribe, Subscription, async_trait,
};
use ferrybus_core::{Result, Topic};

use crate::admin::{DEAD, Entity, KeyAffinity};
pub use crate::client::Amqp1;
use crate::sender::TopicSender;

#[async_trait]
impl Adapter for Amqp1 {
    fn capabilities(&self) -> Capabilities {
        let mut capabilities = self.admin.capabilities(self.settings);
        capabilities.sends_in_flight = 8;
        // A broker may reject one transfer, and accept the next.
        capabilities.keeps_batch_order = false;
        capabilities
    }

    fn provision(&self) -> Provision {
        self.provision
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
        // The main one goes last, so that a running instance subscribes again after all have gone.
        self.admin.delete(&self.records_queue(topic.name(), group)).await?;
        // The first release made this queue for each group on Service Bus.
        self.admin
            .delete(&Entity::Queue(self.names.of_group(topic.name(), group, "trials")))
            .await?;
        for entity in self.entities(topic, group).all() {
            self.admin.delete(&entity).await?;
        }
        Ok(())
    }

    async fn delete_topic(&self, topic: &Topic) -> Result<()> {
        self.admin.delete(&Entity::Topic(topic.name().to_owned())).await
    }

    async fn sender(&self, topic: &Topic) -> Result<Box<dyn Sender>> {
        Ok(Box::new(TopicSender {
            sender: self.link_sender(&Entity::Topic(topic.name().to_owned()), topic.is_ordered()),
            admin: self.admin.clone(),
            topic: topic.clone(),
            subscriber_check: SubscriberCheck::default(),
        }))
    }

    async fn subscribe(&self, request: Subscribe) -> Result<Box<dyn Subscription>> {
        let mut topics = Vec::new();
        for topic in &request.topics {
            topics.push(self.group_queues(topic, &request.group).await?);
        }
        Ok(Box::new(QueueSubscription::join(request, self.settings, topics)))
    }

    async fn listen(&self, topic: &Topic) -> Result<Box<dyn Listener>> {
        Ok(Box::new(listener::AmqpListener::open(self, topic).await?))
    }

    fn records(&self, topic: &str, group: &str) -> Option<Box<dyn GroupRecords>> {
        let queue = self.records_queue(topic, group);
        Some(Box::new(records::Records { amqp: self.clone(), queue }))
    }

    async fn groups(&self) -> Result<Vec<(String, String)>> {
        let queues = self.admin.queues().await?;
        Ok(queues.iter().filter_map(|name| self.names.group_of(name, DEAD)).collect())
    }

    async fn counts(&self, topic: &str, group: &str) -> Result<Counts> {
        topology::counts(self, topic, group).await
    }

    async fn instances(&self, topic: &str, group: &str) -> Result<Option<u64>> {
        // Service Bus does not say how many receivers a subscription has.
        let KeyAffinity::Shards = self.admin.key_affinity() else { return Ok(None) };
        let main = Entity::Subscription { topic: topic.to_owned(), group: group.to_owned() };
        Ok(self.admin.describe(&main).await?.map(|facts| facts.subscribers))
    }

    async fn dead_letters(&self, topic: &str, group: &str) -> Result<Arc<dyn DeadLetterStore>> {
        Ok(Arc::new(dead_letters::Store::open(self, topic, group).await?))
    }

    async fn ping(&self) -> Result<()> {
        self.peer.ping().await
    }

    async fn close(&self) {
        self.peer.close().await;
    }
}
