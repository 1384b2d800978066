//! The stored message of a schedule, and the message of each run.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use ferrybus_core::envelope::set_in_order;
use ferrybus_core::{Headers, Message, Result, Topic};
use ferrybus_runtime::internal::prepare;
use memchr::memmem;
use sha2::{Digest, Sha256};

use crate::PUBLISH_TIME;

/// The time for which a message was scheduled. For a recurring one, it says which run this is.
pub fn due_time(message: &Message) -> Option<SystemTime> {
    humantime::parse_rfc3339(message.headers().get_str(PUBLISH_TIME)?).ok()
}

pub(super) fn system_time(time: i64) -> SystemTime {
    UNIX_EPOCH + Duration::from_millis(time.max(0) as u64)
}

fn set_time(message: &mut Message, header: &str, time: i64) {
    let text = humantime::format_rfc3339_millis(system_time(time)).to_string();
    set_in_order(message.headers_mut(), header, text.as_bytes());
}

/// Stamps and checks a message. It has the size that it will be published with.
pub(super) fn template(topic: &Topic, mut message: Message, recurs: bool) -> Result<Message> {
    set_time(&mut message, PUBLISH_TIME, 0);
    if !recurs {
        return prepare(topic, message);
    }
    let mut message = prepare(topic, message.with_id(&uuid::Uuid::now_v7().to_string()))?;
    // Runs over years make no single trace.
    let is_trace =
        |name: &str| matches!(name.trim_start_matches("ce_"), "traceparent" | "tracestate");
    *message.headers_mut() = message.headers().iter().filter(|it| !is_trace(it.0)).collect();
    Ok(message)
}

/// The message is made now, as far as an inbox's window goes.
pub(super) fn dated(mut message: Message, due: i64, now: i64) -> Message {
    set_time(&mut message, PUBLISH_TIME, due);
    set_time(&mut message, "ce_time", now);
    message
}

/// Gives a run the id that its schedule and due time decide. So an inbox knows it again if a
/// restored database fires it a second time.
pub(super) fn identified(template: &Message, outbox: i64, key: &str, due: i64) -> Result<Message> {
    let hash = Sha256::digest(format!("{outbox} {due} {key}"));
    let id = uuid::Builder::from_custom_bytes(std::array::from_fn(|place| hash[place]));
    let (old, new) = (template.id().unwrap_or_default(), id.into_uuid().to_string());
    // A topic's format may have copied the id into an envelope, or into a header of its own.
    let renamed = |bytes: &[u8]| {
        let mut renamed = bytes.to_vec();
        for start in memmem::find_iter(bytes, old).filter(|_| old.len() == new.len()) {
            renamed[start..start + new.len()].copy_from_slice(new.as_bytes());
        }
        renamed
    };
    let headers = Headers::from_packed(renamed(template.headers().as_packed()))?;
    let payload = template.payload().map(|payload| renamed(payload).into());
    let mut message = Message::from_parts(template.key().cloned(), headers, payload);
    set_in_order(message.headers_mut(), "ce_id", new.as_bytes());
    Ok(message)
}
