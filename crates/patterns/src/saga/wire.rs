//! What commands and replies carry. `docs/formats.md` describes it for other languages.

use ferrybus_core::{Message, Order, Topic, envelope};
use serde::{Deserialize, Serialize};

/// On a command: the name of its saga.
pub(crate) const SAGA: &str = "ce_saga";
/// On a compensation: the id of a command whose outcome is unknown.
pub(crate) const UNDOES: &str = "ce_sagaundoes";
/// The type of the message by which an orchestrator puts a timeout in line behind waiting replies.
pub(crate) const TIMEOUT_TYPE: &str = "ferrybus.saga.timeout";
const REPLY_TYPE: &str = "ferrybus.saga.";

/// How a participant answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    /// The command took effect.
    Done,
    /// It did not.
    Refused,
    /// A compensation found nothing to undo.
    Skipped,
}

impl Outcome {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Done => "done",
            Self::Refused => "refused",
            Self::Skipped => "skipped",
        }
    }

    pub(crate) fn named(name: &str) -> Option<Self> {
        [Self::Done, Self::Refused, Self::Skipped].into_iter().find(|known| known.name() == name)
    }

    pub(crate) fn of(reply: &Message) -> Option<Self> {
        Self::named(reply.event_type()?.strip_prefix(REPLY_TYPE)?)
    }
}

pub(crate) fn group_of(saga: &str) -> String {
    format!("saga.{saga}")
}

pub(crate) fn event_group_of(saga: &str) -> String {
    format!("saga.{saga}.events")
}

pub(crate) fn replies_of(saga: &str) -> Topic {
    Topic::new(format!("saga.{saga}.replies"), Order::PerKey)
}

pub(crate) fn command_id(uid: &str, number: u32) -> String {
    format!("{uid}.{number}")
}

/// The instance and the number in a command's id.
pub(crate) fn split_id(id: &str) -> Option<(&str, u32)> {
    let (uid, number) = id.rsplit_once('.')?;
    Some((uid, number.parse().ok()?))
}

/// Publishing it from the command's handler gives it the causation id by which it is matched.
pub(crate) fn reply(uid: &str, outcome: Outcome, json: String) -> Message {
    Message::new(json)
        .with_key(uid.to_owned())
        .with_type(&format!("{REPLY_TYPE}{}", outcome.name()))
        .with_header(envelope::CONTENT_TYPE, "application/json")
}

/// `updated_at` names the state in which the instance timed out.
pub(crate) fn timeout(uid: &str, updated_at: i64) -> Message {
    Message::new(updated_at.to_string())
        .with_key(uid.to_owned())
        .with_type(TIMEOUT_TYPE)
        .with_header(envelope::CONTENT_TYPE, "application/json")
}
