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

const TOPIC: &str = "ferrybus.replies.";
const LONGEST_NAME: usize = 32;
const RETENTION: Duration = Duration::from_secs(3600);

fn topic_named(name: String) -> Topic {
    Topic::new(name, Order::None).with_partitions(1).with_retention(RETENTION).allow_no_group()
}

pub(crate) fn reply_topic(name: &str) -> Topic {
    topic_named(format!("{TOPIC}{name}"))
}

/// Each program has its own by default, so that none reads another's replies.
pub(crate) fn reply_topic_of(program: &str) -> Topic {
    let words = program.split(|c: char| !c.is_ascii_alphanumeric()).filter(|it| !it.is_empty());
    let mut name = Vec::from_iter(words).join("-");
    name.truncate(LONGEST_NAME);
    reply_topic(if name.is_empty() { "program" } else { name.trim_end_matches('-') })
}

/// Any other topic would let a requester publish with the responder's rights.
pub(super) fn topic_at(address: &str) -> Result<Topic> {
    let topic = topic_named(address.to_owned());
    match address.starts_with(TOPIC) && topic.validate().is_ok() {
        true => Ok(topic),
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_program_has_a_topic_that_a_responder_accepts() {
        let long = format!("/{}-b", "a".repeat(31));
        for (program, name) in
            [("/my_shop--2-", "my-shop-2"), ("/", "program"), (&long, &long[1..32])]
        {
            let topic = topic_at(reply_topic_of(program).name()).unwrap();
            assert_eq!(topic.name(), format!("ferrybus.replies.{name}"));
        }
    }
}
