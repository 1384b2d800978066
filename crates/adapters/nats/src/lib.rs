//! The NATS JetStream adapter of ferrybus, and the example of `docs/adapters.md`.
//!
//! It uses only public API. It implements the kit's `Queue`, `VersionedStore` and `Partitions`, and
//! gets its subscription, dead letters and records from there.

mod connection;
mod partitions;
mod queue;
mod records;
mod sender;
mod topology;
mod wire;

use std::sync::Arc;
use std::time::Duration;

use ferrybus_adapter_kit::{
    GroupQueues, PartitionedSubscription, Partitions, Queue, QueueDeadLetters, QueueSettings,
    StoredRecords, SubscriberCheck, TargetedSender, found,
};
use ferrybus_core::adapter::{
    Adapter, BrokerUrl, Capabilities, Counts, DeadLetterStore, GroupRecords, Provision, Resource,
    Sender, Signal, Subscribe, Subscription, async_trait,
};
use ferrybus_core::{ErrorKind, Result, Topic};
use serde_json::Value;

use crate::connection::{Connection, failed};
use crate::partitions::GroupPartitions;
use crate::records::State;
use crate::sender::TopicSender;
use crate::topology::{DEAD, RETRY, STATE, Topology};

/// NATS 2.11 or later, with JetStream.
pub struct Nats {
    url: BrokerUrl,
    topology: Topology,
    settings: QueueSettings,
    max_payload: usize,
}

impl Nats {
    /// Connects to `nats://USER:PASSWORD@HOST:PORT[,HOST:PORT]`, or to `natss://` with TLS.
    pub async fn connect(url: &str) -> Result<Self> {
        let mut url = BrokerUrl::parse_for(&["nats", "natss"], url)?;
        let connection = Arc::new(Connection::new(&mut url)?);
        let settings = QueueSettings::take(&mut url, Duration::from_secs(12 * 3600))?;
        let (replicas, subjects) = (url.take("replicas")?, url.take_pairs("subject")?);
        url.finish()?;
        let describe = async |client: async_nats::Client| {
            Ok((client.server_info(), client.is_server_compatible(2, 11, 0)))
        };
        let (server, is_recent) = connection.call(describe).await?;
        if !is_recent || !server.jetstream {
            let has =
                format!("this is {} with JetStream set to {}", server.version, server.jetstream);
            return Err(failed(
                ErrorKind::Config,
                format!("2.11 or later with JetStream is needed, and {has}"),
            ));
        }
        let replicas = replicas.unwrap_or(if server.cluster.is_some() { 3 } else { 1 });
        let topology = Topology {
            connection,
            names: url.names(),
            subjects,
            replicas,
            ack_wait: settings.visibility_timeout,
        };
        Ok(Self { url, topology, settings, max_payload: server.max_payload })
    }

    fn state(&self, topic: &str, group: &str) -> State {
        State(self.topology.connection.clone(), self.topology.name(topic, group, STATE))
    }
}

impl std::fmt::Debug for Nats {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Nats").finish_non_exhaustive()
    }
}

#[async_trait]
impl Adapter for Nats {
    fn capabilities(&self) -> Capabilities {
        let mut capabilities = self.settings.capabilities("nats");
        capabilities.max_message_bytes = self.max_payload.saturating_sub(wire::HEADER_ROOM);
        // Percent-encoding can triple them, and a failure record must still fit.
        capabilities.max_header_bytes = wire::HEADER_ROOM / 4;
        capabilities.sends_in_flight = 8;
        // A full stream can refuse one message, and have room for the next.
        capabilities.keeps_batch_order = false;
        capabilities.counts_deliveries = true;
        capabilities
    }

    fn provision(&self) -> Provision {
        self.url.provision()
    }

    fn broker_name(&self) -> Option<&str> {
        Some(self.url.broker_name())
    }

    async fn provision_topic(&self, topic: &Topic, mode: Provision) -> Result<()> {
        self.topology.provision(topic, None, mode).await
    }

    async fn provision_group(&self, topic: &Topic, group: &str, mode: Provision) -> Result<()> {
        self.topology.provision(topic, Some(group), mode).await
    }

    async fn missing(&self, topic: &Topic, group: &str) -> Result<Vec<Resource>> {
        Ok(self
            .topology
            .missing(topic, Some(group))
            .await?
            .iter()
            .map(|spec| spec.resource())
            .collect())
    }

    async fn delete_group(&self, topic: &Topic, group: &str) -> Result<()> {
        self.topology.delete_group(topic.name(), group).await
    }

    async fn delete_topic(&self, topic: &Topic) -> Result<()> {
        self.topology.delete_topic(topic.name()).await
    }

    async fn sender(&self, topic: &Topic) -> Result<Box<dyn Sender>> {
        let stream = self.topology.topic(topic.name()).await?;
        Ok(Box::new(TopicSender(stream, topic.clone(), SubscriberCheck::default())))
    }

    async fn subscribe(&self, request: Subscribe) -> Result<Box<dyn Subscription>> {
        let (mut topics, group) = (Vec::new(), &request.group);
        for (place, topic) in request.topics.iter().enumerate() {
            let consumers = self.topology.consumers(topic.name(), group).await?;
            if let missed @ 1.. = consumers[0].missed {
                let cause = "the stream dropped them unread; raise its limits".to_owned();
                request.monitor.signal(Signal::MessagesLost {
                    topic: place,
                    count: Some(missed),
                    cause,
                });
            }
            let dead = Arc::new(self.topology.own_queue(topic.name(), group, DEAD).await?);
            topics.push(if topic.is_ordered() {
                let partitions: Arc<dyn Partitions> =
                    Arc::new(GroupPartitions(consumers, self.state(topic.name(), group)));
                (GroupQueues { feeds: Vec::new(), retries: dead.clone(), dead }, Some(partitions))
            } else {
                let retries = Arc::new(self.topology.own_queue(topic.name(), group, RETRY).await?);
                (
                    GroupQueues {
                        feeds: vec![Arc::new(consumers[0].clone()), retries.clone()],
                        retries,
                        dead,
                    },
                    None,
                )
            });
        }
        Ok(Box::new(PartitionedSubscription::join(request, self.settings, topics).await?))
    }

    fn records(&self, topic: &str, group: &str) -> Option<Box<dyn GroupRecords>> {
        Some(Box::new(StoredRecords(self.state(topic, group))))
    }

    async fn groups(&self) -> Result<Vec<(String, String)>> {
        self.topology.groups().await
    }

    async fn counts(&self, topic: &str, group: &str) -> Result<Counts> {
        let (mut counts, mut queues) =
            (Counts::default(), self.topology.consumers(topic, group).await?);
        queues.extend(found(self.topology.own_queue(topic, group, RETRY).await)?);
        let waiting =
            futures_util::future::try_join_all(queues.iter().map(Queue::message_count)).await?;
        (counts.backlog, counts.lost) = (waiting.into_iter().sum(), queues[0].missed);
        counts.dead_letters =
            self.topology.own_queue(topic, group, DEAD).await?.message_count().await?;
        Ok(counts)
    }

    async fn dead_letters(&self, topic: &str, group: &str) -> Result<Arc<dyn DeadLetterStore>> {
        let mut dead = self.topology.own_queue(topic, group, DEAD).await?;
        dead.waits = false;
        // Only an unordered topic has retries. An ordered one's replays take their turn in the topic.
        let retries = found(self.topology.own_queue(topic, group, RETRY).await)?;
        Ok(Arc::new(QueueDeadLetters {
            is_ordered: retries.is_none(),
            replays: match retries {
                Some(queue) => Ok(Arc::new(queue)),
                None => TargetedSender::through(
                    &self.topology.names,
                    topic,
                    group,
                    self.topology.topic(topic).await?,
                ),
            },
            topic: topic.to_owned(),
            group: group.to_owned(),
            retention: dead.retention().await?,
            dead: Arc::new(dead),
            settings: self.settings,
        }))
    }

    async fn ping(&self) -> Result<()> {
        self.topology.connection.api("INFO".into(), Value::Null).await.map(drop)
    }

    async fn close(&self) {
        self.topology.connection.close().await;
    }
}
