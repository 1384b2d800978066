use std::time::Duration;

use crate::{FailureKind, FailureRecord, Message, Result};

/// The untouched message that a group gave up on, and the record of why.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeadLetter {
    id: String,
    message: Message,
    failure: FailureRecord,
}

impl DeadLetter {
    /// A new dead letter, with an id of its own.
    pub fn new(message: Message, failure: FailureRecord) -> Self {
        Self { id: uuid::Uuid::now_v7().to_string(), message, failure }
    }

    /// A dead letter as an adapter read it. If its record is unreadable, the reason says so, and
    /// the message can still be seen and replayed.
    pub fn restore(
        id: String,
        message: Message,
        failure: Result<FailureRecord>,
        topic: &str,
        group: &str,
    ) -> Self {
        let failure = failure.unwrap_or_else(|error| {
            let mut record = FailureRecord::new(topic, group);
            record.push(FailureKind::Unknown, &error.to_string(), Duration::ZERO);
            record
        });
        Self { id, message, failure }
    }

    /// The dead letter's own id. The message's id is [`Message::id`].
    pub fn id(&self) -> &str {
        &self.id
    }

    /// The message as it was published.
    pub fn message(&self) -> &Message {
        &self.message
    }

    /// Why it failed.
    pub fn failure(&self) -> &FailureRecord {
        &self.failure
    }
}
