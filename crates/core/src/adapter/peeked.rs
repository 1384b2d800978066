use std::time::SystemTime;

use crate::Message;

/// A message that waits for a group, and has only been looked at.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Peeked {
    message: Message,
    published_at: Option<SystemTime>,
}

impl Peeked {
    /// `stored_at` is when the broker stored the message, where the broker tells.
    pub fn new(message: Message, stored_at: Option<SystemTime>) -> Self {
        Self { published_at: stored_at.or_else(|| message.time()), message }
    }

    /// The first `max` by time, for a broker that finds them in several partitions.
    pub fn oldest(mut all: Vec<Self>, max: usize) -> Vec<Self> {
        all.sort_by_key(Self::published_at);
        all.truncate(max);
        all
    }

    /// The message.
    pub fn message(&self) -> &Message {
        &self.message
    }

    /// When the broker stored the message, or else the [time](Message::time) that its publisher gave it.
    pub fn published_at(&self) -> Option<SystemTime> {
        self.published_at
    }
}
