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
mod copies;
mod counts;
mod dead_letters;
mod group;
mod hurry;
mod native;
mod native_headers;
mod partition;
mod producer;
mod producer_client;
mod reader;
mod records;
mod security;
mod sender;
mod start;
mod subscription;
mod topology;
mod waiting;
mod wire;

use std::collections::HashSet;
use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

pub use config::KafkaBuilder;
use ferrybus_core::adapter::{
    Acknowledgement, Adapter, Capabilities, Counts, DeadLetterStore, Delays, GroupRecords,
    Provision, Resource, Sender, Subscribe, Subscription, async_trait, ladder,
};
use ferrybus_core::{Error, ErrorKind, Result, Topic};

use crate::admin::Admin;
use crate::config::{BATCH_BYTES, Config};
use crate::producer::Producer;
use crate::records::{Readers, Records};
use crate::sender::TopicSender;

/// For the fuzzer. It is no part of the API.
#[doc(hidden)]
pub mod internal {
    pub use crate::dead_letters::restore_foreign;
}

/// The Kafka adapter. Clones share its connections.
#[derive(Clone)]
pub struct Kafka {
    config: Arc<Config>,
    admin: Admin,
    producer: Arc<Producer>,
    /// For large copies. It is made when the first one comes.
    compressing: Arc<Mutex<Option<Arc<Producer>>>>,
    readers: Arc<Readers>,
    /// The aliased topics that this client has found. If one is deleted, its owner makes it again.
    theirs: Arc<Mutex<HashSet<String>>>,
}

impl Kafka {
    /// Starts to describe a connection, for settings that a URL cannot hold.
    pub fn builder(url: &str) -> KafkaBuilder {
        KafkaBuilder::new(url)
    }

    /// Connects, and fails within a few seconds if no broker answers.
    pub async fn connect(url: &str) -> Result<Self> {
        Self::builder(url).connect().await
    }

    async fn open(config: Config) -> Result<Self> {
        // As librdkafka starts it, OpenSSL frees itself at exit, under threads that still use it.
        openssl_sys::init();
        let producer = Arc::new(Producer::new(config.producer(BATCH_BYTES), &config.certificates)?);
        let (admin, compressing, readers, theirs) = (
            Admin::new(config.common(), &config.certificates)?,
            Arc::default(),
            Arc::default(),
            Arc::default(),
        );
        let kafka =
            Self { admin, producer, compressing, readers, theirs, config: Arc::new(config) };
        tokio::select! {
            answer = kafka.ping() => answer?,
            refusal = kafka.refusal() => return Err(refusal),
        }
        Ok(kafka)
    }

    /// librdkafka would try a wrong password or certificate again and again.
    async fn refusal(&self) -> Error {
        loop {
            let is_final = |error: &Error| {
                error.kind() == ErrorKind::Denied || error.to_string().contains("certificate")
            };
            if let Some(error) = self.producer.last_error().filter(is_final) {
                return error.context("cannot connect to Kafka").with_kind(ErrorKind::Denied);
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }
}

impl fmt::Debug for Kafka {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Kafka").field("servers", &self.config.servers).finish_non_exhaustive()
    }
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
        Ok(Box::new(subscription::Instance::join(self.clone(), request).await?))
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
        self.admin.broker_count().await.map(drop).map_err(|error| {
            // The producer hears why a connection failed; a metadata request only times out.
            let error = self.producer.last_error().unwrap_or(error);
            error.context(format_args!("cannot reach Kafka at {}", self.config.servers))
        })
    }
}
