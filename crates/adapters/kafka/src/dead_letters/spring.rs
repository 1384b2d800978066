//! The headers that Spring for Apache Kafka puts on a dead letter.

use std::time::{Duration, UNIX_EPOCH};

use ferrybus_core::{DeadLetter, FailureKind, FailureRecord, Headers, Message};

use super::record::{Stored, with_origin};

/// `DeadLetterPublishingRecoverer` uses the first, and retry topics use the second.
const PREFIXES: [&str; 2] = ["kafka_dlt-", "kafka_"];
/// How the names of all that it adds begin.
const ADDED: [&str; 5] =
    ["kafka_dlt-", "kafka_original-", "kafka_exception-", "kafka_key-exception-", "retry_topic-"];

/// `original-` headers repeat with each failure, and the first is from where the record began.
fn header<'a>(headers: &'a Headers, name: &str) -> Option<&'a [u8]> {
    PREFIXES.iter().find_map(|prefix| headers.get(&format!("{prefix}{name}")))
}

fn number(bytes: &[u8]) -> Option<u32> {
    Some(u32::from_be_bytes(bytes.try_into().ok()?))
}

/// A record with none of these headers is a dead letter too, with no known origin.
pub(super) fn restore(Stored { message, partition, offset, millis }: Stored) -> DeadLetter {
    let headers = message.headers();
    let text = |name| header(headers, name).map(String::from_utf8_lossy);
    let outer = text("exception-fqcn");
    let reason = match text("exception-cause-fqcn").or(outer.clone()) {
        Some(class) => format!("{class}: {}", text("exception-message").unwrap_or_default()),
        None => "no reason was recorded".to_owned(),
    };
    let is_undecodable = [outer, text("key-exception-fqcn")]
        .iter()
        .flatten()
        .any(|class| class.ends_with("DeserializationException"));
    let kind = if is_undecodable { FailureKind::Undecodable } else { FailureKind::Unknown };
    // It holds the number of the attempt that would come next.
    let next_attempt = headers.iter().filter(|header| header.0 == "retry_topic-attempts").last();
    let attempts =
        next_attempt.and_then(|header| number(header.1?)).map_or(1, |next| next.max(2) - 1);
    let [topic, group] =
        ["original-topic", "original-consumer-group"].map(|name| text(name).unwrap_or_default());
    let at = UNIX_EPOCH + Duration::from_millis(millis);
    let failure = FailureRecord::new(&topic, &group).reported(kind, &reason, attempts, at);
    let origin = header(headers, "original-partition").and_then(number);
    // The time tells it from a record in the same place of an earlier topic with this name.
    with_origin(
        DeadLetter::from_parts(format!("{partition}-{offset}-{millis}"), message, failure),
        origin,
    )
}

/// The message as it was before it failed.
pub(super) fn original(message: &Message) -> Message {
    let own = message
        .headers()
        .iter()
        .filter(|(name, _)| !ADDED.iter().any(|start| name.starts_with(start)));
    Message::from_parts(message.key().cloned(), own.collect(), message.payload().cloned())
}
