//! The example of `docs/adapters.md`. Its broker is a list in the process, which it polls.

mod dead_letters;
mod instance;
mod records;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use ferrybus::adapter::{
    Adapter, BrokerUrl, Capabilities, DeadLetterStore, GroupRecords, Provision, Sender, Subscribe,
    Subscription, async_trait, errors,
};
use ferrybus::{DeadLetter, Message, Result, Topic};

use crate::dead_letters::Store;
use crate::instance::{Entry, Instance};

#[derive(Default)]
struct Queue {
    entries: Vec<Entry>,
    dead: Vec<DeadLetter>,
    records: BTreeMap<String, Option<String>>,
}

/// Whether each topic is ordered, and its groups.
type Topics = BTreeMap<String, (bool, BTreeMap<String, Queue>)>;

fn broker<T>(change: impl FnOnce(&mut Topics) -> T) -> T {
    static TOPICS: Mutex<Topics> = Mutex::new(BTreeMap::new());
    change(&mut TOPICS.lock().unwrap_or_else(PoisonError::into_inner))
}

/// The adapter.
#[derive(Clone, Debug)]
pub struct Toy(BrokerUrl);

impl Toy {
    /// Reads a `toy://` URL.
    pub fn open(url: &str) -> Result<Self> {
        let url = BrokerUrl::parse_for(&["toy"], url)?;
        url.finish()?;
        Ok(Self(url))
    }

    fn name(&self, topic: &str) -> String {
        self.0.names().plain(topic)
    }

    fn queue<T>(
        &self,
        topic: &str,
        group: &str,
        change: impl FnOnce(&mut Queue) -> T,
    ) -> Result<T> {
        broker(|topics| topics.get_mut(&self.name(topic))?.1.get_mut(group).map(change))
            .ok_or_else(|| errors::missing_group(topic, group))
    }
}

#[async_trait]
impl Adapter for Toy {
    fn capabilities(&self) -> Capabilities {
        let mut capabilities = Capabilities::new("toy");
        capabilities.durable = false;
        capabilities
    }

    fn provision(&self) -> Provision {
        self.0.provision()
    }

    async fn provision_topic(&self, topic: &Topic, mode: Provision) -> Result<()> {
        let (name, wanted) = (self.name(topic.name()), topic.is_ordered());
        let ordered = broker(|topics| match mode {
            Provision::Create => Some(topics.entry(name).or_insert((wanted, BTreeMap::new())).0),
            _ => topics.get(&name).map(|found| found.0),
        });
        let ordered = ordered.ok_or_else(|| errors::missing_topic(topic.name()))?;
        (ordered == wanted).then_some(()).ok_or_else(|| errors::order_mismatch(topic))
    }

    async fn provision_group(&self, topic: &Topic, group: &str, mode: Provision) -> Result<()> {
        broker(|topics| {
            let found =
                topics.get_mut(&self.name(topic.name())).filter(|_| mode == Provision::Create);
            found.map(|(_, groups)| _ = groups.entry(group.to_owned()).or_default())
        });
        self.queue(topic.name(), group, |_| ())
    }

    async fn delete_group(&self, topic: &Topic, group: &str) -> Result<()> {
        broker(|topics| topics.get_mut(&self.name(topic.name()))?.1.remove(group));
        Ok(())
    }

    async fn delete_topic(&self, topic: &Topic) -> Result<()> {
        let name = self.name(topic.name());
        if !self.0.names().is_alias(&name) {
            broker(|topics| topics.remove(&name));
        }
        Ok(())
    }

    async fn sender(&self, topic: &Topic) -> Result<Box<dyn Sender>> {
        Ok(Box::new(ToySender(self.name(topic.name()), topic.clone())))
    }

    async fn subscribe(&self, request: Subscribe) -> Result<Box<dyn Subscription>> {
        Ok(Box::new(Instance::join(self.clone(), request)))
    }

    fn records(&self, topic: &str, group: &str) -> Option<Box<dyn GroupRecords>> {
        let store = Store { toy: self.clone(), topic: topic.into(), group: group.into() };
        Some(Box::new(records::Records(store)))
    }

    async fn groups(&self) -> Result<Vec<(String, String)>> {
        let names = self.0.names();
        Ok(broker(|topics| {
            let all = topics
                .iter()
                .flat_map(|(topic, (_, groups))| groups.keys().map(move |group| (topic, group)));
            all.filter_map(|(topic, group)| names.group_on(topic, group)).collect()
        }))
    }

    async fn dead_letters(&self, topic: &str, group: &str) -> Result<Arc<dyn DeadLetterStore>> {
        self.queue(topic, group, |_| ())?;
        Ok(Arc::new(Store { toy: self.clone(), topic: topic.into(), group: group.into() }))
    }

    async fn ping(&self) -> Result<()> {
        Ok(())
    }
}

struct ToySender(String, Topic);

#[async_trait]
impl Sender for ToySender {
    async fn send(&self, batch: &[Message]) -> Vec<Result<()>> {
        let Self(name, topic) = self;
        let result = broker(|topics| {
            let (_, groups) =
                topics.get_mut(name).ok_or_else(|| errors::missing_topic(topic.name()))?;
            groups
                .values_mut()
                .for_each(|queue| queue.entries.extend(batch.iter().map(Entry::new)));
            let is_kept = !groups.is_empty() || topic.allows_no_group();
            is_kept.then_some(()).ok_or_else(|| errors::no_group(topic.name()))
        });
        vec![result; batch.len()]
    }
}
