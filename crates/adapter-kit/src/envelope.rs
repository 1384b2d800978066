//! The stored form of a message.

use std::borrow::Cow;
use std::time::Duration;

use ferrybus_core::adapter::stable_hash;
use ferrybus_core::{DeadLetter, Message};

/// A message, and what ferrybus stores beside it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Envelope {
    /// The message.
    pub message: Message,
    /// The failure record of a retry or a dead letter, in JSON.
    pub failure: Option<String>,
    /// When a retry may be delivered, in milliseconds since 1970.
    pub wait_until: Option<u64>,
    /// A dead letter's id.
    pub dead_letter: Option<String>,
    /// The one group that a replay is for.
    pub target: Option<String>,
    /// How long after it is stored the broker may drop it. It is not read back.
    pub life: Option<Duration>,
}

impl From<Message> for Envelope {
    fn from(message: Message) -> Self {
        Self { message, ..Self::default() }
    }
}

impl From<&DeadLetter> for Envelope {
    fn from(letter: &DeadLetter) -> Self {
        let (failure, dead_letter) =
            (Some(letter.failure().to_json()), Some(letter.id().to_owned()));
        Self { failure, dead_letter, ..letter.message().clone().into() }
    }
}

/// The broker's ordering key for a message: its own key if that is 1 to 128 visible ASCII
/// characters, and else a hash of it.
pub fn native_key(message: &Message) -> Cow<'_, str> {
    let key = message.key().map_or(&[][..], |key| key);
    if (1..=128).contains(&key.len()) && key.iter().all(u8::is_ascii_graphic) {
        String::from_utf8_lossy(key)
    } else {
        format!("{:016x}", stable_hash(key)).into()
    }
}
