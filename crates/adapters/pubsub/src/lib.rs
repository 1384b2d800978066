//! Google Cloud Pub/Sub: `pubsub://PROJECT`.
//!
//! It uses application default credentials, or none with `PUBSUB_EMULATOR_HOST` or a plain-text
//! `endpoint`. `docs/brokers.md` lists the options and the resources.
//!
//! Publishing and administration go through Google's `google-cloud-pubsub`. Receiving uses the gRPC
//! API directly, because that crate's subscriber cannot meet three guarantees: it cannot hide a
//! retry until a given time, it discards the errors of acknowledgements and lease renewals, and it
//! fetches ahead of demand.

mod ack_results;
mod channels;
mod client;
mod dead_letters;
mod errors;
mod listener;
mod publisher;
mod puller;
mod queue;
mod records;
mod sender;
mod topology;

use std::sync::Arc;

use ferrybus_adapter_kit::{
    GroupQueues, Queue, QueueDeadLetters, QueueSubscription, SubscriberCheck, found, permitted,
};
use ferrybus_core::adapter::errors::missing_group;
use ferrybus_core::adapter::{
    Adapter, Capabilities, DeadLetterStore, GroupRecords, Listener, Provision, Resource, Sender,
    Subscribe, Subscription, async_trait,
};
use ferrybus_core::{Result, Topic};

pub use crate::client::PubSub;
use crate::queue::PubSubQueue;
use crate::sender::TopicSender;
use crate::topology::GroupPaths;

/// In base64 and with a failure record, this fits the limit of 10 MB.
const MAX_MESSAGE_BYTES: usize = 7_000_000;

impl PubSub {
    /// Where replays go. An ordered one must share its key's subscription, and so the topic.
    async fn replays(&self, paths: GroupPaths, group: &str) -> Result<PubSubQueue> {
        if found(permitted(self.subscription(&paths.retry.subscription).await))?.flatten().is_some()
        {
            return self.queue(paths.retry.topic, paths.retry.subscription).await;
        }
        self.subscription(&paths.main.subscription).await?;
        if self.declared_order(&paths.main.topic).await?.is_none() {
            return Err(ferrybus_adapter_kit::TargetedSender::refusal());
        }
        let queue = self.queue(paths.main.topic, paths.main.subscription).await?;
        Ok(PubSubQueue { target: Some(group.to_owned()), ..queue })
    }
}

#[async_trait]
impl Adapter for PubSub {
    fn capabilities(&self) -> Capabilities {
        let mut capabilities = self.settings.capabilities("gcp_pubsub");
        capabilities.max_message_bytes = MAX_MESSAGE_BYTES;
        // Each key of a batch is a request of its own.
        capabilities.max_batch_messages = 256;
        capabilities.sends_in_flight = 4;
        capabilities.provisioning_time = std::time::Duration::from_secs(90);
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
        topology::delete_group(self, topic, group).await
    }

    async fn delete_topic(&self, topic: &Topic) -> Result<()> {
        self.remove_topic(self.names.plain(topic.name())).await
    }

    async fn sender(&self, topic: &Topic) -> Result<Box<dyn Sender>> {
        let (clients, path) = (self.clients.clone(), self.topic_path(topic.name()));
        Ok(Box::new(TopicSender {
            clients,
            topic: topic.clone(),
            path,
            subscriber_check: SubscriberCheck::default(),
        }))
    }

    async fn subscribe(&self, request: Subscribe) -> Result<Box<dyn Subscription>> {
        let mut topics = Vec::new();
        for topic in &request.topics {
            let GroupPaths { main, retry, dead } = self.group_paths(topic.name(), &request.group);
            let mut feeds = Vec::<Arc<dyn Queue>>::new();
            for pair in [main].into_iter().chain((!topic.is_ordered()).then_some(retry)) {
                feeds.push(Arc::new(self.queue(pair.topic, pair.subscription).await?));
            }
            let dead = self.queue(dead.topic, dead.subscription).await?;
            // Nothing else would notice that someone has deleted the subscription.
            let dead =
                Arc::new(PubSubQueue { subscriber_check: SubscriberCheck::frequent(), ..dead });
            // An ordered retry waits in the consumer, so there it is never used.
            let retries = feeds[feeds.len() - 1].clone();
            topics.push(GroupQueues { feeds, retries, dead });
        }
        Ok(Box::new(QueueSubscription::join(request, self.settings, topics)))
    }

    async fn listen(&self, topic: &Topic) -> Result<Box<dyn Listener>> {
        Ok(Box::new(listener::PubSubListener::open(self, topic).await?))
    }

    fn records(&self, topic: &str, group: &str) -> Option<Box<dyn GroupRecords>> {
        let path = self.records_path(topic, group);
        Some(Box::new(records::Records { pubsub: self.clone(), path }))
    }

    async fn groups(&self) -> Result<Vec<(String, String)>> {
        self.discover().await
    }

    async fn dead_letters(&self, topic: &str, group: &str) -> Result<Arc<dyn DeadLetterStore>> {
        let paths = self.group_paths(topic, group);
        let dead =
            found(self.queue(paths.dead.topic.clone(), paths.dead.subscription.clone()).await)?;
        let dead = Arc::new(dead.ok_or_else(|| missing_group(topic, group))?);
        let replays = self.replays(paths, group).await;
        let is_ordered = replays.as_ref().is_ok_and(|queue| queue.is_ordered);
        let replays = replays.map(|queue| Arc::new(queue) as _);
        let records = self.records(topic, group).map(Arc::from);
        let (topic, group, retention) = (topic.to_owned(), group.to_owned(), dead.retention);
        Ok(Arc::new(QueueDeadLetters {
            topic,
            group,
            records,
            dead,
            replays,
            is_ordered,
            retention,
            settings: self.settings,
        }))
    }

    async fn foreign_dead_letters(
        &self,
        name: &str,
        replay_to: Option<&str>,
    ) -> Result<Arc<dyn DeadLetterStore>> {
        Ok(Arc::new(dead_letters::Forwarded::open(self, name, replay_to).await?))
    }

    async fn ping(&self) -> Result<()> {
        self.clients.ping().await
    }
}
