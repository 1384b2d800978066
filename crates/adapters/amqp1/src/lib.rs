//! AMQP 1.0: `amqp1://` for Apache Artemis, and `servicebus://` for Azure Service Bus.
//!
//! The protocol moves messages, and leaves the rest to each broker: making queues, keeping a key
//! with one consumer, and delaying a message. `docs/brokers.md` lists the options and the resources.

mod admin;
mod artemis;
mod connection;
mod dead_letters;
mod errors;
mod feed;
mod inlet;
mod outlet;
mod records;
mod rpc;
mod servicebus;
mod topology;
mod wire;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use ferrybus_adapter_kit::{
    Envelope, GroupQueues, Queue, QueueSender, QueueSettings, QueueSubscription, SubscriberCheck,
};
use ferrybus_core::adapter::{
    Adapter, BrokerUrl, Capabilities, Counts, DeadLetterStore, GroupRecords, Names, Provision,
    Resource, Sender, Subscribe, Subscription, async_trait,
};
use ferrybus_core::{Message, Result, Topic};

use crate::admin::{Admin, Entity};
use crate::artemis::lanes::Lanes;
use crate::connection::Peer;
use crate::feed::Feed;
use crate::outlet::Out;

const LONGEST_DELAY: Duration = Duration::from_secs(7 * 24 * 3600);

/// The AMQP 1.0 adapter. Clones share its connection.
#[derive(Clone)]
pub struct Amqp1 {
    peer: Arc<Peer>,
    admin: Arc<dyn Admin>,
    broker_name: Arc<str>,
    names: Names,
    provision: Provision,
    settings: QueueSettings,
}

impl Amqp1 {
    /// Connects, and fails within a few seconds if the broker refuses or does not answer.
    pub async fn connect(url: &str) -> Result<Self> {
        let mut url = BrokerUrl::parse_for(&["amqp1", "amqp1s", "servicebus"], url)?;
        let settings = QueueSettings::take(&mut url, LONGEST_DELAY)?;
        let (peer, admin) = match url.scheme() {
            "servicebus" => servicebus::open(&mut url, settings)?,
            _ => artemis::open(&mut url, settings)?,
        };
        url.finish()?;
        peer.connection().await?;
        Ok(Self {
            peer,
            admin,
            broker_name: url.broker_name().into(),
            names: url.names(),
            provision: url.provision(),
            settings,
        })
    }

    fn outlet(&self, entity: &Entity, is_ordered: bool) -> Out {
        Out::new(self.peer.clone(), self.admin.address(entity), is_ordered)
    }

    /// Sends to one group, on a broker that allows it.
    fn subscription_outlet(&self, main: &Entity, is_ordered: bool) -> Arc<dyn QueueSender> {
        let lane = |address| Out::new(self.peer.clone(), address, true);
        match is_ordered {
            true => Arc::new(Lanes(self.admin.lanes(main).into_iter().map(lane).collect())),
            false => Arc::new(self.outlet(main, false)),
        }
    }

    /// It has no link yet.
    fn feed(&self, entity: &Entity, is_ordered: bool) -> Feed {
        let outlet = self.outlet(entity, is_ordered);
        Feed::new(outlet, self.admin.clone(), entity.clone(), self.settings)
    }

    async fn group_queues(&self, topic: &Topic, group: &str) -> Result<GroupQueues> {
        let entities = self.entities(topic, group);
        let main = Arc::new(self.feed(&entities.main, topic.is_ordered()));
        if topic.is_ordered() {
            self.admin.keep_keys_together(&main).await?;
        } else {
            main.attach().await?;
        }
        let mut feeds: Vec<Arc<dyn Queue>> = vec![main];
        let retries = match &entities.retries {
            Some(entity) => {
                let retries = Arc::new(self.feed(entity, false));
                retries.attach().await?;
                feeds.push(retries.clone());
                retries
            }
            None => self.subscription_outlet(&entities.main, topic.is_ordered()),
        };
        Ok(GroupQueues { retries, dead: Arc::new(self.feed(&entities.dead, false)), feeds })
    }
}

impl fmt::Debug for Amqp1 {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Amqp1").field("host", &self.peer.host).finish_non_exhaustive()
    }
}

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
        Ok(Box::new(Publisher {
            outlet: self.outlet(&Entity::Topic(topic.name().to_owned()), topic.is_ordered()),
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

    fn records(&self, topic: &str, group: &str) -> Option<Box<dyn GroupRecords>> {
        let queue = self.records_queue(topic, group);
        Some(Box::new(records::Records { amqp: self.clone(), queue }))
    }

    async fn groups(&self) -> Result<Vec<(String, String)>> {
        let queues = self.admin.queues().await?;
        Ok(queues.iter().filter_map(|name| self.names.group_of(name, topology::DEAD)).collect())
    }

    async fn counts(&self, topic: &str, group: &str) -> Result<Counts> {
        topology::counts(self, topic, group).await
    }

    async fn dead_letters(&self, topic: &str, group: &str) -> Result<Arc<dyn DeadLetterStore>> {
        Ok(Arc::new(dead_letters::Letters::open(self, topic, group).await?))
    }

    async fn ping(&self) -> Result<()> {
        self.peer.ping().await
    }

    async fn close(&self) {
        self.peer.close().await;
    }
}

struct Publisher {
    outlet: Out,
    admin: Arc<dyn Admin>,
    topic: Topic,
    subscriber_check: SubscriberCheck,
}

#[async_trait]
impl Sender for Publisher {
    async fn send(&self, batch: &[Message]) -> Vec<Result<()>> {
        let has_group = async {
            let facts = self.admin.describe(&Entity::Topic(self.topic.name().to_owned())).await?;
            Ok(facts.is_some_and(|facts| facts.takers > 0))
        };
        match self.subscriber_check.check(&self.topic, has_group).await {
            Ok(()) => {
                self.outlet.put(&Vec::from_iter(batch.iter().cloned().map(Envelope::from))).await
            }
            Err(error) => vec![Err(error); batch.len()],
        }
    }
}
