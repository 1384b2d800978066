use std::fmt;
use std::sync::{Arc, LazyLock, Mutex, Weak};
use std::time::Duration;

use ferrybus_core::adapter::{Adapter, Capabilities, Provision, Resource, check_name};
use ferrybus_core::{Error, ErrorKind, IntegrationEvent, Message, Result, Topic};

use crate::handled_types::{HandledTypes, TypeKey, changes};
use crate::health::ConsumerStatus;
use crate::publish::{Publisher, check_key, check_message, publishing_to};
use crate::support::{lock, within};
use crate::telemetry::stamp;
use crate::{Consumer, Health, Publish, handler};

const PING_TIMEOUT: Duration = Duration::from_secs(3);

/// The default source.
static PROGRAM: LazyLock<Arc<str>> = LazyLock::new(|| {
    let program = std::env::current_exe().unwrap_or_default();
    let program = program.file_stem().unwrap_or_default().to_string_lossy();
    format!("/{}", program.replace(|c: char| !c.is_ascii_alphanumeric() && c != '_', "-")).into()
});

/// Checks and stamps a message as publishing would, for one that is stored first. No broker is
/// known yet, so the limit on its size is the highest of any default.
pub fn prepare(topic: &Topic, message: Message) -> Result<Message> {
    let (mut message, mut limits) = (handler::caused_by_current(message), Capabilities::new(""));
    limits.max_message_bytes = 16 << 20;
    stamp(None, topic, &mut message, &PROGRAM);
    let checked =
        topic.validate().and(check_key(topic, &message)).and(check_message(&message, &limits));
    checked.map(|()| message).map_err(|error| publishing_to(topic, error))
}

pub(crate) fn no_records() -> Error {
    Error::new(ErrorKind::Config, "this adapter keeps no group records")
}

/// A connection to a broker. Clones are cheap, and share it.
#[derive(Clone)]
pub struct Bus {
    pub(crate) shared: Arc<Shared>,
    pub(crate) source: Arc<str>,
    pub(crate) timeout: Duration,
}

pub(crate) struct Shared {
    pub adapter: Arc<dyn Adapter>,
    pub capabilities: Capabilities,
    pub publisher: Publisher,
    pub consumers: Mutex<Vec<Weak<ConsumerStatus>>>,
    pub reporters: Mutex<Vec<Weak<Mutex<Option<String>>>>>,
    /// Held while a consumer runs a message alone, so that it is not blamed for another's crash.
    pub isolation: Arc<tokio::sync::Mutex<()>>,
}

impl Bus {
    /// A bus on an adapter that you built yourself. `ferrybus::connect` does this from a URL.
    ///
    /// # Panics
    /// Outside a tokio runtime.
    pub fn new(adapter: impl Adapter) -> Self {
        let adapter: Arc<dyn Adapter> = Arc::new(adapter);
        let shared = Shared {
            capabilities: adapter.capabilities(),
            publisher: Publisher::new(adapter.clone()),
            adapter,
            consumers: Mutex::default(),
            reporters: Mutex::default(),
            isolation: Arc::default(),
        };
        Self { shared: Arc::new(shared), source: PROGRAM.clone(), timeout: Duration::from_secs(30) }
    }

    /// Sets the CloudEvents `source` of what this handle publishes. The default is `/` and the
    /// program's name.
    #[must_use]
    pub fn with_source(mut self, source: &str) -> Self {
        self.source = source.into();
        self
    }

    /// Sets how long this handle waits for a broker that makes no progress, up to a day. The
    /// default is 30 s.
    #[must_use]
    pub fn with_timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout.min(Duration::from_secs(24 * 3600));
        self
    }

    /// Publishes an event. The future gives `Ok` once the broker has stored it.
    ///
    /// The call itself queues the event, so the order of calls is the order of publishing, and
    /// dropping the future takes nothing back. Events that are queued together are sent together.
    pub fn publish<E: IntegrationEvent>(&self, event: &E) -> Publish {
        self.encode(event, |message| self.publish_message(E::TOPIC, message))
    }

    /// As [`publish`](Self::publish), but it first waits while 32 MiB are queued for the topic. So a
    /// caller that is faster than the broker slows down, and never gets `Overloaded` from its own queue.
    ///
    /// It returns once the event is queued. The [`Publish`] then says whether it was stored. Callers
    /// take turns in the order in which they began to wait. Cancel-safe: nothing is queued before it returns.
    pub async fn publish_when_ready<E: IntegrationEvent>(&self, event: &E) -> Result<Publish> {
        self.publish_message_when_ready(E::TOPIC, Message::from_event(event)?).await
    }

    /// Publishes a message of your own making, in the same way as
    /// [`publish_when_ready`](Self::publish_when_ready).
    pub fn publish_message_when_ready<'a>(
        &'a self,
        topic: &Topic,
        message: Message,
    ) -> impl Future<Output = Result<Publish>> + use<'a> {
        // A reference to a constant topic would not outlive the caller's statement.
        let topic = topic.clone();
        async move {
            let key = message.key().cloned();
            self.shared
                .publisher
                .when_ready(&topic, key, || self.publish_message(&topic, message))
                .await
        }
    }

    /// An event that cannot be encoded fails as any other publish of its key does.
    pub(crate) fn encode<E: IntegrationEvent>(
        &self,
        event: &E,
        publish: impl FnOnce(Message) -> Publish,
    ) -> Publish {
        let key = || event.key().map(Into::into);
        let refuse = |error| self.shared.publisher.refuse(E::TOPIC, key(), error, self.timeout);
        Message::from_event(event).map_or_else(refuse, publish)
    }

    /// Publishes a message of your own making, in the same way as [`publish`](Self::publish).
    pub fn publish_message(&self, topic: &Topic, message: Message) -> Publish {
        self.enqueue(topic, handler::caused_by_current(message))
    }

    pub(crate) fn enqueue(&self, topic: &Topic, mut message: Message) -> Publish {
        stamp(Some(self.shared.capabilities.system), topic, &mut message, &self.source);
        self.shared.publisher.enqueue(topic, message, self.timeout)
    }

    /// Starts to describe one instance of a group.
    pub fn consumer(&self, group: &str) -> Consumer {
        Consumer::new(self.clone(), group)
    }

    /// Creates the topic and the group if they are missing, even with `provision=false`. The group
    /// gets everything that is published from then on.
    pub async fn provision(&self, topic: &Topic, group: &str) -> Result<()> {
        self.prepare(topic, group, Provision::Create).await
    }

    /// What [`provision`](Self::provision) would create. It changes nothing.
    pub async fn provision_plan(&self, topic: &Topic, group: &str) -> Result<Vec<Resource>> {
        topic.validate()?;
        check_name("group", group)?;
        within(self.timeout, self.shared.adapter.missing(topic, group)).await
    }

    pub(crate) async fn prepare(&self, topic: &Topic, group: &str, mode: Provision) -> Result<()> {
        topic.validate()?;
        check_name("group", group)?;
        within(self.timeout, self.shared.adapter.provision_topic(topic, mode)).await?;
        within(self.timeout, self.shared.adapter.provision_group(topic, group, mode)).await
    }

    /// Makes a group forget that it handled an event type, in any version. Its instances then skip
    /// that type, and no longer leave it for each other. `"*"` retires a raw handler.
    ///
    /// Call it once no instance has the handler, since those record it again when they reconnect.
    /// Gives whether the type was recorded.
    pub async fn retire_type(&self, topic: &Topic, group: &str, event_type: &str) -> Result<bool> {
        topic.validate()?;
        check_name("group", group)?;
        let records = self.shared.adapter.records(topic.name(), group).ok_or_else(no_records)?;
        let types = HandledTypes::from_records(&within(self.timeout, records.read()).await?);
        let versions = types.versions(TypeKey::new(event_type, 0).name);
        let removals = changes(versions.map(|(key, _)| key), None);
        if !removals.is_empty() {
            within(self.timeout, records.write(&removals)).await?;
        }
        Ok(!removals.is_empty())
    }

    /// Deletes a group from a topic, with its backlog, retries and dead letters. A resource with an
    /// `alias` is someone else's, and stays.
    pub async fn delete_group(&self, topic: &Topic, group: &str) -> Result<()> {
        topic.validate()?;
        check_name("group", group)?;
        within(self.timeout, self.shared.adapter.delete_group(topic, group)).await
    }

    /// Deletes a topic, with its messages. Delete its groups first. A topic with an `alias` stays.
    pub async fn delete_topic(&self, topic: &Topic) -> Result<()> {
        topic.validate()?;
        within(self.timeout, self.shared.adapter.delete_topic(topic)).await
    }

    /// Asks the broker for a sign of life, for up to 3 s.
    pub async fn ping(&self) -> Result<()> {
        if self.shared.publisher.is_closed() {
            return Err(Error::new(ErrorKind::Closed, "the bus is closed"));
        }
        within(PING_TIMEOUT, self.shared.adapter.ping()).await
    }

    /// [Pings](Self::ping) the broker, and looks at this bus's publishers, consumers and relays.
    pub async fn health(&self) -> Health {
        let unreachable = self.ping().await.err();
        let mut problems = Vec::from_iter(unreachable.map(|error| error.to_string()));
        problems.extend(self.shared.publisher.problems());
        let consumers =
            Vec::from_iter(lock(&self.shared.consumers).iter().filter_map(Weak::upgrade));
        problems.extend(consumers.iter().flat_map(|status| status.problems()));
        let reporters = lock(&self.shared.reporters);
        problems.extend(reporters.iter().filter_map(|problem| lock(&*problem.upgrade()?).clone()));
        let is_ready = problems.is_empty();
        problems.extend(consumers.iter().flat_map(|status| status.conditions()));
        Health { problems, is_ready }
    }

    /// What the broker can do, and its limits.
    pub fn capabilities(&self) -> &Capabilities {
        &self.shared.capabilities
    }

    /// Sends what is queued, and disconnects. This closes every clone, so stop consumers first.
    pub async fn close(&self) {
        self.shared.publisher.close().await;
        if tokio::time::timeout(PING_TIMEOUT, self.shared.adapter.close()).await.is_err() {
            tracing::warn!("the broker did not confirm the disconnection");
        }
    }
}

impl fmt::Debug for Bus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let system = self.shared.capabilities.system;
        f.debug_struct("Bus")
            .field("system", &system)
            .field("source", &self.source)
            .finish_non_exhaustive()
    }
}
