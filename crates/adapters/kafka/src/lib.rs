//! Apache Kafka, through `rdkafka`: `kafka://HOST:PORT[,HOST:PORT...]`, or `kafkas://` for TLS.
//!
//! The producer is idempotent, and places keys as the Java client does. A consumer commits only
//! the finished prefix of each partition. `docs/brokers.md` lists the options and the topics.

mod admin;
mod admin_client;
mod certificates;
mod checkpoint;
mod client;
mod config;
mod connection;
mod copies;
mod counts;
mod credentials;
mod dead_letters;
mod eager_flush;
mod errors;
mod fetched;
mod group;
mod group_view;
mod listener;
mod native;
mod native_headers;
mod native_produce;
mod oauth;
mod partitioner;
mod peek;
mod producer;
mod producer_client;
mod progress;
mod reader;
mod records;
mod records_cache;
mod reports;
mod rewind;
mod security;
mod sender;
mod start;
mod subscription;
mod threads;
mod topology;
mod waiting;
mod wire;

use std::sync::Arc;
use std::time::SystemTime;

use ferrybus_core::adapter::{
    Acknowledgement, Adapter, Capabilities, Counts, DeadLetterStore, Delays, GroupRecords,
    Listener, Peeked, Provision, Resource, Sender, Subscribe, Subscription, async_trait, ladder,
};
use ferrybus_core::{ErrorKind, Result, Topic};

pub use crate::client::{Kafka, KafkaBuilder};
#[cfg(feature = "google")]
pub use crate::oauth::Google;
#[cfg(feature = "msk")]
pub use crate::oauth::MskIam;
#[cfg(feature = "oidc")]
pub use crate::oauth::Oidc;
pub use crate::oauth::{Token, TokenProvider};
use crate::records::Records;
use crate::sender::TopicSender;

/// For the fuzzer. It is no part of the API.
#[doc(hidden)]
pub mod internal {
    pub use crate::dead_letters::restore_foreign;
}

#[async_trait]
impl Adapter for Kafka {
    fn capabilities(&self) -> Capabilities {
        let mut capabilities = Capabilities::new("kafka");
        capabilities.max_message_bytes = self.config.max_message_bytes;
        capabilities.max_batch_messages = 4096;
        capabilities.max_batch_bytes = 4 << 20;
        capabilities.sends_in_flight = 16;
        capabilities.resumes_sends = true;
        capabilities.delays = Delays::UpTo(ladder::TOP);
        capabilities.acknowledgement = Acknowledgement::Cumulative;
        capabilities.retains_history = true;
        capabilities
    }

    fn provision(&self) -> Provision {
        self.config.provision
    }

    fn broker_name(&self) -> Option<&str> {
        Some(&self.config.broker_name)
    }

    fn native_name(&self, topic: &str) -> String {
        self.config.names.plain(topic)
    }

    async fn provision_topic(&self, topic: &Topic, mode: Provision) -> Result<()> {
        topology::provision_topic(self, topic, mode).await.map_err(|error| {
            // A request that gets no connection does not say that the login was refused.
            match self.producer.last_error().filter(|cause| cause.kind() == ErrorKind::Denied) {
                Some(cause) if error.is_temporary() => cause
                    .context(format_args!("{error}; the latest refusal was"))
                    .with_kind(error.kind()),
                _ => error,
            }
        })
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
        Ok(Box::new(TopicSender::open(self, self.config.names.plain(topic.name())).await?))
    }

    async fn subscribe(&self, request: Subscribe) -> Result<Box<dyn Subscription>> {
        Ok(Box::new(subscription::KafkaSubscription::join(self.clone(), request).await?))
    }

    async fn listen(&self, topic: &Topic) -> Result<Box<dyn Listener>> {
        Ok(Box::new(listener::KafkaListener::open(self, topic).await?))
    }

    fn records(&self, topic: &str, group: &str) -> Option<Box<dyn GroupRecords>> {
        Some(Box::new(Records::new(self, topic, group)))
    }

    async fn groups(&self) -> Result<Vec<(String, String)>> {
        let topics = self.admin.all_topics().await?;
        Ok(topics.iter().filter_map(|name| self.config.names.group_of(name, "dead")).collect())
    }

    async fn counts(&self, topic: &str, group: &str) -> Result<Counts> {
        counts::of(self, topic, group).await
    }

    async fn peek(&self, topic: &str, group: &str, max: usize) -> Result<Vec<Peeked>> {
        peek::oldest(self, topic, group, max).await
    }

    async fn instances(&self, _: &str, group: &str) -> Result<Option<u64>> {
        self.admin.members(self.config.names.plain(group)).await.map(Some)
    }

    async fn rewind(&self, topic: &str, group: &str, time: SystemTime) -> Result<()> {
        rewind::to(self, topic, group, time).await
    }

    async fn dead_letters(&self, topic: &str, group: &str) -> Result<Arc<dyn DeadLetterStore>> {
        Ok(Arc::new(dead_letters::Store::of_group(self.clone(), topic, group).await?))
    }

    async fn foreign_dead_letters(
        &self,
        name: &str,
        replay_to: Option<&str>,
    ) -> Result<Arc<dyn DeadLetterStore>> {
        Ok(Arc::new(dead_letters::Store::foreign(self.clone(), name, replay_to).await?))
    }

    async fn ping(&self) -> Result<()> {
        self.check_connection().await
    }
}
