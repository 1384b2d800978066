//! What requests and replies carry. `docs/formats.md` describes it for other languages.

use std::time::Duration;

use ferrybus_core::adapter::{Adapter, DirectReplies, ReplyHeaders};
use ferrybus_core::envelope::CONTENT_TYPE;
use ferrybus_core::{Error, ErrorKind, Message, Order, Result, Topic};
use serde::Serialize;

pub(super) const REPLY: &str = "ferrybus.reply";
pub(super) const REFUSAL: &str = "ferrybus.reply.error";
/// Its payload is the kind of the failure. The reason stays in the dead letter, since it may hold secrets.
pub(super) const FAILURE: &str = "ferrybus.reply.failure";

const TOPIC: &str = "ferrybus.replies";
const RETENTION: Duration = Duration::from_secs(3600);

fn topic_named(name: String) -> Topic {
    Topic::new(name, Order::None).with_partitions(1).with_retention(RETENTION).allow_no_group()
}

pub(crate) fn reply_topic(suffix: Option<&str>) -> Topic {
    topic_named(suffix.map_or(TOPIC.to_owned(), |suffix| format!("{TOPIC}.{suffix}")))
}

/// Any other topic would let a requester publish with the responder's rights.
pub(super) fn topic_at(address: &str) -> Result<Topic> {
    match address.strip_prefix(TOPIC).is_some_and(|rest| rest.is_empty() || rest.starts_with('.')) {
        true => Ok(topic_named(address.to_owned())),
        false => {
            Err(Error::new(ErrorKind::InvalidMessage, "the reply address is no topic of replies"))
        }
    }
}

pub(super) fn headers(adapter: &dyn Adapter) -> ReplyHeaders {
    adapter.direct_replies().map(DirectReplies::headers).unwrap_or_default()
}

pub(super) fn reply(kind: &str, value: &impl Serialize) -> Result<Message> {
    let json = serde_json::to_vec(value).map_err(|cause| {
        Error::new(ErrorKind::InvalidMessage, format!("it cannot be written as JSON: {cause}"))
    })?;
    Ok(Message::new(json).with_type(kind).with_header(CONTENT_TYPE, "application/json"))
}
