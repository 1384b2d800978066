//! How a topic spreads its messages.

use ferrybus_core::adapter::{Names, stable_hash};
use ferrybus_core::{Message, Topic};

use crate::wire::Overtaking;

pub(super) const MAX_SHARDS: u16 = 64;

/// How a topic's exchange spreads messages over a group's queues.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Layout {
    /// A fanout exchange, and one queue for each group.
    Unordered,
    /// A direct exchange, and this many queues for each group, each with one active consumer.
    Ordered(u16),
}

pub(crate) fn shard_of(key: &[u8], shards: usize) -> usize {
    (stable_hash(key) % shards as u64) as usize
}

impl Layout {
    pub fn of(topic: &Topic) -> Self {
        if topic.is_ordered() { Self::Ordered(topic.partitions()) } else { Self::Unordered }
    }

    /// AMQP cannot read an exchange's settings, but it can ask whether a name exists.
    pub fn marker(self, names: &Names, topic: &str) -> String {
        match self {
            Self::Unordered => names.marker(topic, "unordered"),
            Self::Ordered(shards) => names.marker(topic, &format!("ordered-{shards}")),
        }
    }

    pub fn shard(self, message: &Message) -> usize {
        match self {
            Self::Unordered => 0,
            Self::Ordered(shards) => shard_of(message.key().map_or(&[], |key| key), shards.into()),
        }
    }

    pub fn overtaking(self) -> Overtaking {
        if self == Self::Unordered { Overtaking::Allowed } else { Overtaking::Never }
    }

    pub fn routing_key(self, message: &Message) -> String {
        match self {
            Self::Unordered => String::new(),
            Self::Ordered(_) => self.shard(message).to_string(),
        }
    }
}
