//! What each broker does in its own way.

use std::sync::Arc;
use std::time::Duration;

use ferrybus_adapter_kit::QueueSettings;
use ferrybus_core::Result;
use ferrybus_core::adapter::{Capabilities, Resource, async_trait};

use crate::connection::Peer;

/// The role in the name of a group's queue of dead letters.
pub(crate) const DEAD: &str = "dead";

/// What the name of a temporary subscription starts with. No group's name holds `--`.
pub(crate) const TEMPORARY: &str = "temporary--";

/// The property with a record's name, by which Artemis drops the record's earlier messages.
pub(crate) const RECORD_NAME: &str = "record_name";

#[derive(Clone, Debug)]
pub(crate) enum Entity {
    /// By the topic's own name.
    Topic(String),
    /// A group's copy of a topic.
    Subscription { topic: String, group: String },
    /// By a name from `Names`.
    Queue(String),
}

#[derive(Debug, Default)]
pub(crate) struct Facts {
    /// `None` if it does not say.
    pub is_ordered: Option<bool>,
    pub messages: u64,
    /// A topic's subscriptions, or another entity's consumers.
    pub subscribers: u64,
    /// How long it locks a message, if not for the life of the link.
    pub lock: Option<Duration>,
}

/// How a broker keeps each key of an ordered topic with one instance at a time.
pub(crate) enum KeyAffinity {
    /// Keys are spread over several exclusive queues.
    Shards,
    /// Each key is a session, which one link locks.
    Sessions,
}

#[async_trait]
pub(crate) trait Admin: Send + Sync {
    fn capabilities(&self, settings: QueueSettings) -> Capabilities;

    /// What a link attaches to.
    fn address(&self, entity: &Entity) -> String;

    /// The addresses over which an ordered subscription spreads its keys.
    fn shards(&self, entity: &Entity) -> Vec<String> {
        vec![self.address(entity)]
    }

    fn resource(&self, entity: &Entity) -> Resource;

    /// Whether a message can be sent to one subscription.
    fn reaches_subscriptions(&self) -> bool;

    /// `None` if it does not exist.
    async fn describe(&self, entity: &Entity) -> Result<Option<Facts>>;

    /// One that exists is no error.
    async fn create(&self, entity: &Entity, is_ordered: bool) -> Result<()>;

    /// One that is missing is no error, and someone else's stays.
    async fn delete(&self, entity: &Entity) -> Result<()>;

    /// One text property of each message in a queue, oldest first. It takes and locks none.
    async fn browse(&self, peer: &Arc<Peer>, queue: &Entity, property: &str)
    -> Result<Vec<String>>;

    /// The names of all queues, as `Names` gave them.
    async fn queues(&self) -> Result<Vec<String>>;

    fn key_affinity(&self) -> KeyAffinity;
}
