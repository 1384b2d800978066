use std::fmt;
use std::sync::{Arc, LazyLock, Weak};
use std::time::Duration;

use ferrybus_core::adapter::{Adapter, Capabilities, Provision, Resource, check_name};
use ferrybus_core::{Error, ErrorKind, IntegrationEvent, Message, PayloadCodec, Result, Topic};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::codecs::{Codecs, Encoding, content_type};
use crate::handled_types::{HandledTypes, TypeKey, changes};
use crate::health::ConsumerStatus;
use crate::outgoing::{Outgoing, PublishHook, write_format};
use crate::publish::Publisher;
use crate::request::{ReplyChannel, reply_topic, reply_topic_of};
use crate::support::within;
use crate::telemetry::stamp;
use crate::{Health, Publish};

const PING_TIMEOUT: Duration = Duration::from_secs(3);

/// The default source.
pub(crate) static PROGRAM: LazyLock<Arc<str>> = LazyLock::new(|| {
    let program = std::env::current_exe().unwrap_or_default();
    let program = program.file_stem().unwrap_or_default().to_string_lossy();
    format!("/{}", program.replace(|c: char| !c.is_ascii_alphanumeric() && c != '_', "-")).into()
});

pub(crate) fn no_records() -> Error {
    Error::new(ErrorKind::Config, "this adapter keeps no group records")
}

/// A connection to a broker. Clones are cheap, and share it.
///
/// ```
/// use ferrybus::{Message, Topic};
///
/// const MAIL: Topic = Topic::unordered("mail");
///
/// # #[tokio::main]
/// # async fn main() -> ferrybus::Result<()> {
/// let bus = ferrybus::connect("memory://").await?.with_source("/signup");
/// bus.provision(&MAIL, "mailer").await?;
/// bus.publish_message(&MAIL, Message::new("welcome")).await?;
/// assert_eq!(bus.counts("mail", "mailer").await?.backlog, Some(1));
/// bus.close().await;
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct Bus {
    pub(crate) shared: Arc<Shared>,
    pub(crate) source: Arc<str>,
    pub(crate) timeout: Duration,
    pub(crate) hooks: Arc<[PublishHook]>,
    pub(crate) codecs: Codecs,
    pub(crate) replies: Arc<ReplyChannel>,
    retries_encoding: bool,
}

pub(crate) struct Shared {
    pub adapter: Arc<dyn Adapter>,
    pub capabilities: Capabilities,
    pub publisher: Publisher,
    pub consumers: Mutex<Vec<Weak<ConsumerStatus>>>,
    pub reporters: Mutex<Vec<Weak<Mutex<Option<String>>>>>,
    /// Held while a consumer runs a message alone, so that it is not blamed for another's crash.
    pub isolation: Arc<tokio::sync::Mutex<()>>,
    closing: CancellationToken,
    /// The tasks of its channels for replies.
    reply_tasks: TaskTracker,
    runtime: Handle,
}

impl Shared {
    fn reply_channel(&self, topic: Topic) -> Arc<ReplyChannel> {
        let (adapter, tasks) = (self.adapter.clone(), self.reply_tasks.clone());
        Arc::new(ReplyChannel::new(adapter, topic, &self.closing, tasks, self.runtime.clone()))
    }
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
            closing: CancellationToken::new(),
            reply_tasks: TaskTracker::new(),
            runtime: Handle::current(),
        };
        let (timeout, hooks, codecs) = (Duration::from_secs(30), Arc::default(), Arc::default());
        Self {
            replies: shared.reply_channel(reply_topic_of(&PROGRAM)),
            shared: Arc::new(shared),
            source: PROGRAM.clone(),
            timeout,
            hooks,
            codecs,
            retries_encoding: true,
        }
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

    /// Calls `hook` on each message that this handle publishes, so that it can add headers. Hooks run
    /// in the publishing task, in the order in which they were added.
    ///
    /// Consumers and relays that are made from this handle have its hooks. A message that a handler
    /// adds to an outbox passes them at once, and every outbox message passes its relay's.
    ///
    /// ```
    /// # fn example(bus: ferrybus::Bus) -> ferrybus::Bus {
    /// bus.with_publish_hook(|outgoing| {
    ///     outgoing.add_header("region", "eu");
    ///     if let Some(tenant) = outgoing.cause().and_then(|cause| cause.headers().get("tenant")) {
    ///         outgoing.add_header("tenant", tenant);
    ///     }
    /// })
    /// # }
    /// ```
    #[must_use]
    pub fn with_publish_hook(
        mut self,
        hook: impl Fn(&mut Outgoing<'_>) + Send + Sync + 'static,
    ) -> Self {
        self.hooks = self.hooks.iter().cloned().chain([Arc::new(hook) as PublishHook]).collect();
        self
    }

    /// Passes what this handle publishes through `codec`, and what its consumers receive. Relays that
    /// are made from this handle have its codecs too. Codecs encode in the order in which they were
    /// added, and decode in the opposite order.
    #[must_use]
    pub fn with_codec(mut self, codec: impl PayloadCodec) -> Self {
        let codec: Arc<dyn PayloadCodec> = Arc::new(codec);
        self.codecs = self.codecs.iter().cloned().chain([codec]).collect();
        self
    }

    /// Has the replies to this handle's requests, and to its clones', go through the topic
    /// `ferrybus.replies.NAME`. Each bus with that name reads them all, and the default is the
    /// program's name. On RabbitMQ and NATS, a reply goes to its requester alone, and through no topic.
    #[must_use]
    pub fn with_reply_topic(mut self, name: &str) -> Self {
        self.replies = self.shared.reply_channel(reply_topic(name));
        self
    }

    /// Lets a codec's first failure fail a publish, for a caller that has other messages to get on with.
    #[doc(hidden)]
    #[must_use]
    pub fn encoding_once(self) -> Self {
        Self { retries_encoding: false, ..self }
    }

    /// An event that cannot be encoded fails as any other publish of its key does.
    pub(crate) fn encode<E: IntegrationEvent>(
        &self,
        topic: &Topic,
        event: &E,
        publish: impl FnOnce(Message) -> Publish,
    ) -> Publish {
        let key = || event.key().map(Into::into);
        let refuse = |error| self.shared.publisher.refuse(topic, key(), error, self.timeout);
        Message::from_event(event).map_or_else(refuse, publish)
    }

    pub(crate) fn enqueue(
        &self,
        topic: &Topic,
        mut message: Message,
        cause: Option<&Message>,
    ) -> Publish {
        Outgoing::pass_through(&self.hooks, topic, &mut message, cause);
        stamp(Some(self.shared.capabilities.system), topic, &mut message, &self.source);
        if let Err(error) = write_format(topic, &mut message) {
            return self.shared.publisher.refuse(
                topic,
                message.key().cloned(),
                error,
                self.timeout,
            );
        }
        let is_encoded = self.codecs.iter().any(|codec| codec.applies_to(content_type(&message)));
        let encoding = is_encoded
            .then(|| Encoding { codecs: self.codecs.clone(), retries: self.retries_encoding });
        self.shared.publisher.enqueue(topic, message, encoding, self.timeout)
    }

    /// Creates the topic and the group if they are missing, even with `provision=false`. The group
    /// gets everything that is published from then on.
    ///
    /// # Errors
    /// `Config` for a bad name, `OrderMismatch` if the topic exists with the other ordering, and
    /// `Denied` without the right to create what is missing.
    pub async fn provision(&self, topic: &Topic, group: &str) -> Result<()> {
        self.prepare(topic, group, Provision::Create).await
    }

    /// As [`provision`](Self::provision), for a topic that has no group: one of broadcasts or replies.
    pub async fn provision_topic(&self, topic: &Topic) -> Result<()> {
        self.prepare_topic(topic, Provision::Create).await
    }

    /// What [`provision`](Self::provision) would create. It changes nothing.
    pub async fn provision_plan(&self, topic: &Topic, group: &str) -> Result<Vec<Resource>> {
        topic.validate()?;
        check_name("group", group)?;
        within(self.timeout, self.shared.adapter.missing(topic, group)).await
    }

    pub(crate) async fn prepare_topic(&self, topic: &Topic, mode: Provision) -> Result<()> {
        topic.validate()?;
        let limit = self.timeout + self.shared.capabilities.provisioning_time;
        within(limit, self.shared.adapter.provision_topic(topic, mode)).await
    }

    pub(crate) async fn prepare(&self, topic: &Topic, group: &str, mode: Provision) -> Result<()> {
        topic.validate()?;
        check_name("group", group)?;
        self.prepare_topic(topic, mode).await?;
        let limit = self.timeout + self.shared.capabilities.provisioning_time;
        within(limit, self.shared.adapter.provision_group(topic, group, mode)).await
    }

    /// Makes a group forget that it handled an event type, in any version. Its instances then skip
    /// that type, and no longer leave it for each other. `"*"` retires a raw handler.
    ///
    /// Call it once no instance has the handler, since those record it again when they reconnect.
    /// Returns whether the type was recorded.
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
    /// `alias` is someone else's, and stays. A running instance creates the group again.
    ///
    /// # Errors
    /// `Denied` without the right to delete. A missing group is no error.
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
    ///
    /// # Errors
    /// `Unavailable` or `Timeout` if there is none, and `Closed` after [`close`](Self::close).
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
            Vec::from_iter(self.shared.consumers.lock().iter().filter_map(Weak::upgrade));
        problems.extend(consumers.iter().flat_map(|status| status.problems()));
        let reporters = self.shared.reporters.lock();
        problems.extend(reporters.iter().filter_map(|problem| problem.upgrade()?.lock().clone()));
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
        self.shared.closing.cancel();
        self.shared.reply_tasks.close();
        tokio::join!(self.shared.publisher.close(), self.shared.reply_tasks.wait());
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
