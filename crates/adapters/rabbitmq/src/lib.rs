//! RabbitMQ 4, through `lapin`: `amqp://USER:PASSWORD@HOST:PORT/VHOST`, or `amqps://`.
//!
//! It uses quorum queues and publisher confirms, and needs no plugin. `docs/brokers.md` lists the
//! options, and the exchanges and queues.

mod client;
mod connection;
mod dead_letters;
mod errors;
mod link;
mod listener;
mod properties;
mod records;
mod routing;
mod sender;
mod spill;
mod subscription;
mod topology;
mod uri_options;
mod wire;

use std::sync::Arc;

use ferrybus_core::adapter::{
    Adapter, Capabilities, Counts, DeadLetterStore, Delays, DirectReplies, GroupRecords, Listener,
    Provision, Resource, Sender, Subscribe, Subscription, async_trait, ladder,
};
use ferrybus_core::{Result, Topic};

pub use crate::client::{RabbitMq, RabbitMqBuilder};
use crate::sender::TopicSender;

/// For the fuzzer. It is no part of the API.
#[doc(hidden)]
pub mod internal {
    pub use crate::dead_letters::restore_foreign;
}

#[async_trait]
impl Adapter for RabbitMq {
    fn capabilities(&self) -> Capabilities {
        let mut capabilities = Capabilities::new("rabbitmq");
        capabilities.max_message_bytes = self.max_message_bytes;
        capabilities.sends_in_flight = 4;
        capabilities.delays = Delays::UpTo(ladder::TOP.min(self.consumer_timeout / 4));
        capabilities.counts_deliveries = true;
        capabilities.max_hold = Some(self.consumer_timeout);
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
        topology::provision_and_log(self, topic, group, mode).await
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
        let (layout, exchange) =
            (topology::layout(self, topic, None).await?, self.names.plain(topic.name()));
        Ok(Box::new(TopicSender {
            is_foreign: self.names.is_alias(&exchange),
            link: self.link.clone(),
            topic: topic.clone(),
            pattern: self.routing.pattern(topic).map(str::to_owned),
            exchange: if exchange == topology::DEFAULT_EXCHANGE {
                "".into()
            } else {
                exchange.into()
            },
            layout,
        }))
    }

    async fn subscribe(&self, request: Subscribe) -> Result<Box<dyn Subscription>> {
        Ok(Box::new(subscription::RabbitMqSubscription::join(self, request).await?))
    }

    async fn listen(&self, topic: &Topic) -> Result<Box<dyn Listener>> {
        Ok(Box::new(listener::ExclusiveQueue::on_topic(self, topic).await?))
    }

    fn direct_replies(&self) -> Option<&dyn DirectReplies> {
        Some(self)
    }

    fn records(&self, topic: &str, group: &str) -> Option<Box<dyn GroupRecords>> {
        let stream = self.names.of_group(topic, group, "records");
        Some(Box::new(records::Records::new(self.link.clone(), stream)))
    }

    async fn groups(&self) -> Result<Vec<(String, String)>> {
        dead_letters::catalogue::groups(self).await
    }

    async fn counts(&self, topic: &str, group: &str) -> Result<Counts> {
        topology::counts(self, topic, group).await
    }

    async fn instances(&self, topic: &str, group: &str) -> Result<Option<u64>> {
        topology::instances(self, topic, group).await
    }

    async fn dead_letters(&self, topic: &str, group: &str) -> Result<Arc<dyn DeadLetterStore>> {
        Ok(Arc::new(dead_letters::Store::of_group(self, topic, group).await?))
    }

    async fn foreign_dead_letters(
        &self,
        name: &str,
        replay_to: Option<&str>,
    ) -> Result<Arc<dyn DeadLetterStore>> {
        Ok(Arc::new(dead_letters::Store::foreign(self, name, replay_to)?))
    }

    async fn ping(&self) -> Result<()> {
        self.link.ping().await
    }

    async fn close(&self) {
        self.link.close().await;
    }
}
