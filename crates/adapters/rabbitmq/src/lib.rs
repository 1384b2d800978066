//! RabbitMQ 4, through `lapin`: `amqp://USER:PASSWORD@HOST:PORT/VHOST`, or `amqps://`.
//!
//! It uses quorum queues and publisher confirms, and needs no plugin. `docs/brokers.md` lists the
//! options, and the exchanges and queues.

mod connection;
mod dead_letters;
mod link;
mod properties;
mod records;
mod routing;
mod spill;
mod subscription;
mod topology;
mod wire;

use std::fmt;
use std::num::NonZeroU16;
use std::sync::Arc;
use std::time::Duration;

use ferrybus_core::adapter::{
    Adapter, BrokerUrl, Capabilities, Counts, DeadLetterStore, Delays, GroupRecords, Names,
    Provision, Resource, Sender, Subscribe, Subscription, async_trait, errors, ladder,
};
use ferrybus_core::{Message, Result, Topic};
use lapin::types::ShortString;

use crate::link::{Link, Publication};
use crate::routing::Routing;
use crate::topology::Layout;

/// For the fuzzer. It is no part of the API.
#[doc(hidden)]
pub mod internal {
    pub use crate::dead_letters::restore_foreign;
}

const ORDERED_PREFETCH: NonZeroU16 = NonZeroU16::new(1024).unwrap();

/// The RabbitMQ adapter. Clones share its connections.
#[derive(Clone)]
pub struct RabbitMq {
    link: Arc<Link>,
    broker_name: Arc<str>,
    names: Names,
    routing: Arc<Routing>,
    provision: Provision,
    max_message_bytes: usize,
    consumer_timeout: Duration,
    /// The broker puts returned messages behind those returned before. An instance that took only some
    /// of them and then left would reorder a key. So every instance takes this many, whatever its prefetch.
    ordered_prefetch: NonZeroU16,
}

/// Describes a connection to RabbitMQ.
#[derive(Clone)]
#[must_use]
pub struct RabbitMqBuilder {
    url: String,
    client_properties: Vec<(String, String)>,
}

impl RabbitMq {
    /// Starts to describe a connection, for settings that a URL cannot hold.
    pub fn builder(url: &str) -> RabbitMqBuilder {
        RabbitMqBuilder { url: url.to_owned(), client_properties: Vec::new() }
    }

    /// Connects, and fails within a few seconds if the broker does not answer.
    pub async fn connect(url: &str) -> Result<Self> {
        Self::builder(url).connect().await
    }
}

impl RabbitMqBuilder {
    /// Sets a property that the broker shows with each connection, such as `connection_name`.
    pub fn client_property(mut self, name: &str, value: &str) -> Self {
        self.client_properties.push((name.to_owned(), value.to_owned()));
        self
    }

    /// Connects, and fails within a few seconds if the broker does not answer.
    pub async fn connect(self) -> Result<RabbitMq> {
        let mut url = BrokerUrl::parse_for(&["amqp", "amqps"], &self.url)?;
        let seconds = Duration::from_secs;
        let heartbeat =
            url.take_duration("heartbeat", seconds(1)..=seconds(3600))?.unwrap_or(seconds(5));
        let consumer_timeout =
            url.take_duration("consumer_timeout", seconds(2)..=seconds(365 * 24 * 3600))?;
        let max_message_bytes = url.take("max_message_bytes")?.unwrap_or(16 << 20);
        if !(1024..=512 << 20).contains(&max_message_bytes) {
            return Err(errors::bad_url(
                "option `max_message_bytes` must be from 1024 to 536870912",
            ));
        }
        let ordered_prefetch = url.take("ordered_prefetch")?.unwrap_or(ORDERED_PREFETCH);
        let routing = Routing::take(&mut url)?.into();
        let tls = ferrybus_adapter_kit::TlsFiles::take(&mut url, "amqps")?;
        url.finish()?;
        let rabbit = RabbitMq {
            link: Arc::new(Link::new(&url, heartbeat, tls, self.client_properties)?),
            broker_name: url.broker_name().into(),
            names: url.names(),
            routing,
            provision: url.provision(),
            max_message_bytes,
            ordered_prefetch,
            consumer_timeout: consumer_timeout.unwrap_or(seconds(30 * 60)),
        };
        rabbit.ping().await?;
        Ok(rabbit)
    }
}

impl fmt::Debug for RabbitMq {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RabbitMq").field("server", &self.link.server()).finish_non_exhaustive()
    }
}

impl fmt::Debug for RabbitMqBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RabbitMqBuilder").finish_non_exhaustive()
    }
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
            (topology::layout(self, topic, None).await?, self.names.plain(topic.name()).into());
        Ok(Box::new(TopicSender {
            link: self.link.clone(),
            topic: topic.clone(),
            pattern: self.routing.pattern(topic).map(str::to_owned),
            exchange,
            layout,
        }))
    }

    async fn subscribe(&self, request: Subscribe) -> Result<Box<dyn Subscription>> {
        Ok(Box::new(subscription::Instance::join(self, request).await?))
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

struct TopicSender {
    link: Arc<Link>,
    topic: Topic,
    exchange: ShortString,
    pattern: Option<String>,
    layout: Layout,
}

#[async_trait]
impl Sender for TopicSender {
    async fn send(&self, batch: &[Message]) -> Vec<Result<()>> {
        let publications = batch.iter().map(|message| {
            let routing_key = match &self.pattern {
                Some(pattern) => routing::fill(pattern, message),
                None => Ok(self.layout.routing_key(message).into()),
            };
            let (routing_key, properties) = match routing_key {
                Ok(key) => (key, wire::write(message, Vec::new(), self.layout.overtaking())),
                Err(error) => (ShortString::default(), Err(error)),
            };
            Publication {
                exchange: self.exchange.clone(),
                routing_key,
                body: message.body(),
                properties,
            }
        });
        let unroutable = |_: &str| {
            if self.topic.allows_no_group() {
                Ok(())
            } else {
                Err(errors::no_group(self.topic.name()))
            }
        };
        self.link.publish(publications.collect(), unroutable).await
    }
}
