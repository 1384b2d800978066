//! A broker inside the process, for tests. It works under tokio's paused clock, and keeps nothing
//! once its last bus is dropped.
//!
//! `memory://` is a broker of its own. Every `memory://NAME` with the same name is the same one.

mod client;
mod dead_letters;
mod listener;
mod queue;
mod records;
mod sender;
mod subscription;

use std::sync::Arc;
use std::time::{Instant, SystemTime};

use ferrybus_core::adapter::{
    Adapter, Capabilities, Counts, DeadLetterStore, GroupRecords, Listener, Peeked, Provision,
    Sender, Subscribe, Subscription, async_trait, errors,
};
use ferrybus_core::{Result, Topic};

pub use crate::client::Memory;
use crate::client::Stored;
use crate::queue::Queue;
use crate::sender::TopicSender;

#[async_trait]
impl Adapter for Memory {
    fn capabilities(&self) -> Capabilities {
        let mut capabilities = Capabilities::new("memory");
        capabilities.durable = false;
        capabilities.max_message_bytes = 16 << 20;
        capabilities
    }

    fn provision(&self) -> Provision {
        self.provision
    }

    /// It follows a paused clock too, so that a request's deadline passes with its timeout.
    fn now(&self) -> SystemTime {
        let skipped = tokio::time::Instant::now().into_std().duration_since(Instant::now());
        SystemTime::now() + skipped
    }

    fn broker_name(&self) -> Option<&str> {
        self.broker_name.as_deref()
    }

    async fn provision_topic(&self, topic: &Topic, mode: Provision) -> Result<()> {
        let (name, mut topics) = (self.names.plain(topic.name()), self.broker.topics());
        match topics.get(&name) {
            Some(stored) if stored.ordered != topic.is_ordered() => {
                return Err(errors::order_mismatch(topic));
            }
            Some(_) => {}
            None if mode != Provision::Create => return Err(errors::missing_topic(topic.name())),
            None => {
                topics.insert(name, Stored { ordered: topic.is_ordered(), ..Stored::default() });
            }
        }
        Ok(())
    }

    async fn provision_group(&self, topic: &Topic, group: &str, mode: Provision) -> Result<()> {
        if mode == Provision::Create
            && let Some(stored) = self.broker.topics().get_mut(&self.names.plain(topic.name()))
        {
            stored.groups.entry(group.to_owned()).or_insert_with(|| Queue::new(stored.ordered));
        }
        self.with_queue(topic.name(), group, |_| ())
    }

    async fn delete_group(&self, topic: &Topic, group: &str) -> Result<()> {
        if let Some(stored) = self.broker.topics().get_mut(&self.names.plain(topic.name())) {
            stored.groups.remove(group);
        }
        self.broker.changed.notify_waiters();
        Ok(())
    }

    async fn delete_topic(&self, topic: &Topic) -> Result<()> {
        let name = self.names.plain(topic.name());
        if !self.names.is_alias(&name) {
            self.broker.topics().remove(&name);
        }
        Ok(())
    }

    async fn sender(&self, topic: &Topic) -> Result<Box<dyn Sender>> {
        Ok(Box::new(TopicSender { memory: self.clone(), topic: topic.clone() }))
    }

    async fn subscribe(&self, request: Subscribe) -> Result<Box<dyn Subscription>> {
        Ok(Box::new(subscription::MemorySubscription::new(self.clone(), request)))
    }

    async fn listen(&self, topic: &Topic) -> Result<Box<dyn Listener>> {
        Ok(Box::new(listener::MemoryListener::open(self, topic)?))
    }

    fn records(&self, topic: &str, group: &str) -> Option<Box<dyn GroupRecords>> {
        let (topic, group) = (topic.to_owned(), group.to_owned());
        Some(Box::new(records::Records { memory: self.clone(), topic, group }))
    }

    async fn groups(&self) -> Result<Vec<(String, String)>> {
        let topics = self.broker.topics();
        let all = topics
            .iter()
            .flat_map(|(topic, stored)| stored.groups.keys().map(move |group| (topic, group)));
        Ok(all.filter_map(|(topic, group)| self.names.group_on(topic, group)).collect())
    }

    async fn counts(&self, topic: &str, group: &str) -> Result<Counts> {
        self.with_queue(topic, group, |queue| {
            Counts::new(queue.unfinished() as u64, queue.dead.len() as u64)
        })
    }

    async fn peek(&self, topic: &str, group: &str, max: usize) -> Result<Vec<Peeked>> {
        self.with_queue(topic, group, |queue| queue.peek(max))
    }

    async fn dead_letters(&self, topic: &str, group: &str) -> Result<Arc<dyn DeadLetterStore>> {
        self.with_queue(topic, group, |_| ())?;
        let (topic, group) = (topic.to_owned(), group.to_owned());
        Ok(Arc::new(dead_letters::Store { memory: self.clone(), topic, group }))
    }

    async fn ping(&self) -> Result<()> {
        Ok(())
    }
}
