//! A broker inside the process, for tests. It works under tokio's paused clock, and keeps nothing
//! once its last bus is dropped.
//!
//! `memory://` is a broker of its own. Every `memory://NAME` with the same name is the same one.

mod dead_letters;
mod queue;
mod records;
mod subscription;

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use ferrybus_core::adapter::{
    Adapter, BrokerUrl, Capabilities, Counts, DeadLetterStore, GroupRecords, Names, Provision,
    Sender, Subscribe, Subscription, async_trait, errors,
};
use ferrybus_core::{Message, Result, Topic};
use tokio::sync::Notify;

use crate::queue::Queue;

static NAMED: Mutex<BTreeMap<String, Weak<Broker>>> = Mutex::new(BTreeMap::new());

struct Stored {
    ordered: bool,
    groups: HashMap<String, Queue>,
}

#[derive(Default)]
struct Broker {
    topics: Mutex<HashMap<String, Stored>>,
    changed: Notify,
    numbers: AtomicU64,
}

impl Broker {
    fn topics(&self) -> MutexGuard<'_, HashMap<String, Stored>> {
        self.topics.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn next_number(&self) -> u64 {
        self.numbers.fetch_add(1, Ordering::Relaxed)
    }
}

/// The in-memory adapter. Clones share one broker.
#[derive(Clone)]
pub struct Memory {
    broker: Arc<Broker>,
    /// An anonymous broker has none.
    broker_name: Option<String>,
    names: Names,
    provision: Provision,
}

impl Memory {
    /// Opens the broker that a `memory://` URL names.
    pub fn open(url: &str) -> Result<Self> {
        let url = BrokerUrl::parse_for(&["memory"], url)?;
        url.finish()?;
        let mut named = NAMED.lock().unwrap_or_else(PoisonError::into_inner);
        named.retain(|_, broker| broker.strong_count() > 0);
        let broker = named.get(url.address()).and_then(Weak::upgrade).unwrap_or_default();
        if !url.address().is_empty() {
            named.insert(url.address().to_owned(), Arc::downgrade(&broker));
        }
        let broker_name = Some(url.broker_name().to_owned()).filter(|name| name != "memory://");
        Ok(Self { broker, broker_name, names: url.names(), provision: url.provision() })
    }

    fn with_queue<T>(
        &self,
        topic: &str,
        group: &str,
        change: impl FnOnce(&mut Queue) -> T,
    ) -> Result<T> {
        let mut topics = self.broker.topics();
        let queue = topics
            .get_mut(&self.names.plain(topic))
            .and_then(|stored| stored.groups.get_mut(group));
        queue.map(change).ok_or_else(|| errors::missing_group(topic, group))
    }
}

impl fmt::Debug for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Memory").finish_non_exhaustive()
    }
}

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
            None => drop(
                topics.insert(name, Stored { ordered: topic.is_ordered(), groups: HashMap::new() }),
            ),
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
        Ok(Box::new(subscription::Instance::new(self.clone(), request)))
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

    async fn dead_letters(&self, topic: &str, group: &str) -> Result<Arc<dyn DeadLetterStore>> {
        self.with_queue(topic, group, |_| ())?;
        let (topic, group) = (topic.to_owned(), group.to_owned());
        Ok(Arc::new(dead_letters::Store { memory: self.clone(), topic, group }))
    }

    async fn ping(&self) -> Result<()> {
        Ok(())
    }
}

struct TopicSender {
    memory: Memory,
    topic: Topic,
}

#[async_trait]
impl Sender for TopicSender {
    async fn send(&self, batch: &[Message]) -> Vec<Result<()>> {
        let Self { memory: Memory { broker, names, .. }, topic } = self;
        let result = match broker.topics().get_mut(&names.plain(topic.name())) {
            None => Err(errors::missing_topic(topic.name())),
            Some(stored) if stored.groups.is_empty() && !topic.allows_no_group() => {
                Err(errors::no_group(topic.name()))
            }
            Some(stored) => {
                for queue in stored.groups.values_mut() {
                    batch
                        .iter()
                        .for_each(|message| queue.push(broker.next_number(), message.clone()));
                }
                Ok(())
            }
        };
        broker.changed.notify_waiters();
        vec![result; batch.len()]
    }
}
