//! What an adapter implements, and the helpers that adapters share. Applications need none of it.
//!
//! An adapter moves batches of messages to and from one broker. Retries, key order, batching,
//! shutdown and telemetry belong to the runtime. The runtime also repeats a call that failed with
//! a [temporary](crate::Error::is_temporary) error, and puts a deadline on it. So any future here
//! may be dropped: that must leave the adapter usable, and lose no message. No method needs to be
//! cancel-safe beyond that, so a dropped call may or may not have taken effect.
//!
//! Six methods have no default: [`Adapter::capabilities`], [`Adapter::sender`],
//! [`Adapter::subscribe`], [`Sender::send`], [`Subscription::receive`] and
//! [`Subscription::acknowledge`]. The contract suite says which others an adapter still lacks.

mod broker_name;
mod capabilities;
mod dead_letters;
pub mod errors;
pub mod field;
pub mod ladder;
mod lease;
mod listener;
mod names;
mod offsets;
mod peeked;
mod records;
mod resource;
mod subscription;
mod url;

use std::sync::Arc;
use std::time::SystemTime;

pub use async_trait::async_trait;
pub use capabilities::{Acknowledgement, Capabilities, Delays};
pub use dead_letters::{
    Archive, ArchivedQueue, CONTENT_ID, DeadLetterScan, DeadLetterStore, Narrowing, Resolution,
};
pub use lease::{Lease, LeaseState, Monitor, Signal};
pub use listener::{DirectReplies, Listener, ReplyHeaders};
pub use names::Names;
pub use offsets::OffsetTracker;
pub use peeked::Peeked;
pub use records::{CRASH_RECORD_LIFE, CRASH_RECORD_PREFIX, GroupRecords};
pub use resource::Resource;
pub use subscription::{
    BlockedKey, Burial, Delivery, Demand, Receipt, Retry, Subscribe, Subscription,
};

pub use self::url::BrokerUrl;
#[doc(inline)]
pub use crate::envelope;
pub use crate::hash::{fingerprint, stable_hash};
pub use crate::name::check_name;
pub use crate::time::unix_millis;
use crate::{Error, ErrorKind, Message, Result, Topic};

/// What to do about a resource that is missing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Provision {
    /// Create it.
    Create,
    /// Fail with [`errors::missing_topic`] or [`errors::missing_group`].
    Verify,
    /// As `Verify`, but a [`Listener`] may create what it needs, since that ends with its process.
    Temporary,
}

impl Provision {
    /// Fails unless a [`Listener`] may create its resource. `what` is such as `a queue`.
    pub fn check_temporary(self, what: &str) -> Result<()> {
        if self != Self::Verify {
            return Ok(());
        }
        let text = format!(
            "it needs {what} of its own while it runs, and the URL says `provision=false`; \
             `provision=temporary` allows that, and nothing else"
        );
        Err(Error::new(ErrorKind::Config, text))
    }
}

/// What a group has waiting. A number is `None` if the broker does not tell.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counts {
    /// Its unfinished messages, retries included. RabbitMQ leaves out those that consumers hold.
    pub backlog: Option<u64>,
    /// Its dead letters.
    pub dead_letters: Option<u64>,
    /// The messages that the broker deleted before the group had read them, as retention does.
    /// Zero where the broker does not tell.
    pub lost: u64,
}

impl Counts {
    /// The two numbers that most brokers know.
    pub fn new(backlog: u64, dead_letters: u64) -> Self {
        Self { backlog: Some(backlog), dead_letters: Some(dead_letters), lost: 0 }
    }
}

/// A connection to one broker. Calls may overlap. Names have been checked before any call.
#[async_trait]
pub trait Adapter: Send + Sync + 'static {
    /// What the broker can do. The answer never changes.
    fn capabilities(&self) -> Capabilities;

    /// Whether publishers and consumers create what is missing: [`BrokerUrl::provision`].
    fn provision(&self) -> Provision {
        Provision::Create
    }

    /// The time that the runtime writes into retries and group records, for other instances to
    /// read. Only a simulated broker needs another than the system's.
    fn now(&self) -> SystemTime {
        SystemTime::now()
    }

    /// What tells this broker from others: [`BrokerUrl::broker_name`]. An archive stores it with
    /// each dead letter, and replays that to no other broker. With `None`, it cannot check.
    fn broker_name(&self) -> Option<&str> {
        None
    }

    /// The name that a topic's other clients know it by, which names its subject in a schema registry.
    fn native_name(&self, topic: &str) -> String {
        topic.to_owned()
    }

    /// What else tells the broker from others, where the credentials choose it and the URL does not:
    /// `account=ID` or `schema=NAME`. An archive adds it to the broker's name.
    async fn broker_detail(&self) -> Result<Option<String>> {
        Ok(None)
    }

    /// Makes sure that the topic exists with this ordering. Idempotent, also between processes.
    /// The default assumes that it does.
    async fn provision_topic(&self, _topic: &Topic, _mode: Provision) -> Result<()> {
        Ok(())
    }

    /// Makes sure that the group gets what is published to a provisioned topic from now on, and
    /// has somewhere to keep retries and dead letters. Idempotent, also between processes.
    /// The default assumes that it does.
    async fn provision_group(&self, _topic: &Topic, _group: &str, _mode: Provision) -> Result<()> {
        Ok(())
    }

    /// What provisioning this topic and group would create. It changes nothing. The default knows
    /// only whether each of the two exists.
    async fn missing(&self, topic: &Topic, group: &str) -> Result<Vec<Resource>> {
        let is_missing = |found: Result<()>| match found {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(true),
            found => found.map(|()| false),
        };
        let both = [Resource::new("topic", topic.name()), Resource::new("group", group)];
        if is_missing(self.provision_topic(topic, Provision::Verify).await)? {
            Ok(both.into())
        } else if is_missing(self.provision_group(topic, group, Provision::Verify).await)? {
            Ok(both[1..].into())
        } else {
            Ok(Vec::new())
        }
    }

    /// Deletes the group's messages, retries, dead letters and records. A missing group is no error.
    /// A resource with an [alias](Names::is_alias) is someone else's, and stays.
    async fn delete_group(&self, _topic: &Topic, _group: &str) -> Result<()> {
        Err(errors::unimplemented("Adapter::delete_group"))
    }

    /// Deletes a topic whose groups have been deleted. A missing topic is no error. One with an
    /// [alias](Names::is_alias) stays.
    async fn delete_topic(&self, _topic: &Topic) -> Result<()> {
        Err(errors::unimplemented("Adapter::delete_topic"))
    }

    /// Opens the way to a provisioned topic. It is used across outages, and dropped once the topic
    /// has been idle for 10 minutes.
    async fn sender(&self, topic: &Topic) -> Result<Box<dyn Sender>>;

    /// Joins a provisioned group as one instance.
    async fn subscribe(&self, request: Subscribe) -> Result<Box<dyn Subscription>>;

    /// Starts a temporary subscription to a provisioned topic. Once this returns, it gets whatever
    /// is published, but for replays, and takes nothing from a group. A send counts it as a group.
    async fn listen(&self, _topic: &Topic) -> Result<Box<dyn Listener>> {
        Err(errors::unimplemented("Adapter::listen"))
    }

    /// With `None`, replies go through a topic that each requester [listens](Self::listen) to.
    fn direct_replies(&self) -> Option<&dyn DirectReplies> {
        None
    }

    /// The group's records for this topic. It does no I/O. With `None`, a consumer cannot know which
    /// event types other instances handle, so it dead-letters those that it does not handle itself.
    fn records(&self, _topic: &str, _group: &str) -> Option<Box<dyn GroupRecords>> {
        None
    }

    /// Every provisioned group in the namespace, as a topic and a group, in any order.
    async fn groups(&self) -> Result<Vec<(String, String)>> {
        Err(errors::unimplemented("Adapter::groups"))
    }

    /// Counts a group's messages, and hides none to do so. The default knows neither number.
    async fn counts(&self, topic: &str, group: &str) -> Result<Counts> {
        self.dead_letters(topic, group).await.map(|_| Counts::default())
    }

    /// Up to `max` of the group's unfinished messages, oldest first, where the broker can show them
    /// without a delivery. It takes, hides and changes none.
    async fn peek(&self, _topic: &str, _group: &str, _max: usize) -> Result<Vec<Peeked>> {
        Err(errors::unimplemented("Adapter::peek"))
    }

    /// How many instances of the group are running, if the broker tells.
    async fn instances(&self, _topic: &str, _group: &str) -> Result<Option<u64>> {
        Ok(None)
    }

    /// For a [log](Capabilities::retains_history): moves the group back, in each partition, to the
    /// first message that was stored at or after `time`. It never moves the group forward, and
    /// fails with [`errors::group_running`] while the group has an instance.
    async fn rewind(&self, _topic: &str, _group: &str, _time: SystemTime) -> Result<()> {
        Err(errors::unimplemented("Adapter::rewind"))
    }

    /// Finds a group's dead letters. The topic's ordering is whatever it was created with.
    async fn dead_letters(&self, _topic: &str, _group: &str) -> Result<Arc<dyn DeadLetterStore>> {
        Err(errors::unimplemented("Adapter::dead_letters"))
    }

    /// Finds dead letters that the broker itself or other software wrote, by the broker's own name
    /// for their place. Replays go to `replay_to`, or else to where each one says that it failed.
    async fn foreign_dead_letters(
        &self,
        name: &str,
        replay_to: Option<&str>,
    ) -> Result<Arc<dyn DeadLetterStore>> {
        let (system, _) = (self.capabilities().system, replay_to);
        let text =
            format!("cannot read {name:?}: {system} has no dead letters but those of ferrybus");
        Err(Error::new(ErrorKind::Config, text))
    }

    /// Where it keeps the dead letters of other brokers, if it can.
    fn archive(&self) -> Option<&dyn Archive> {
        None
    }

    /// Makes one round trip to the broker, reconnecting first if need be. The default makes none,
    /// so health hears of an outage only from publishers and consumers.
    async fn ping(&self) -> Result<()> {
        Ok(())
    }

    /// Closes the connections. Dropping the adapter does that too, and never blocks.
    async fn close(&self) {}
}

/// Publishes to one topic.
#[async_trait]
pub trait Sender: Send + Sync {
    /// The topic's own limit on [`Message::size`], if it is below the broker's.
    fn max_message_bytes(&self) -> Option<usize> {
        None
    }

    /// Sends a batch, with one result for each message. `Ok` means durably stored.
    ///
    /// Up to [`Capabilities::sends_in_flight`] calls overlap. On an ordered topic they never share
    /// a key. Within a batch a key's messages must be stored in order, and none after one that
    /// failed; see [`Capabilities::keeps_batch_order`]. `Overloaded` says that a full queue refused
    /// the message. That is not repeated, since other groups may have their copies already.
    async fn send(&self, batch: &[Message]) -> Vec<Result<()>>;
}
