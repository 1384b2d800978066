//! Dead letters that RabbitMQ made, and described in `x-death`.

use std::time::{Duration, UNIX_EPOCH};

use ferrybus_core::adapter::errors;
use ferrybus_core::{DeadLetter, FailureKind, FailureRecord, Message, Result, envelope};
use lapin::BasicProperties;
use lapin::types::{AMQPValue, ShortString};

use super::native::{self, Table, with_table};
use crate::link::Publication;
use crate::wire::{self, render};

const DEATH_HEADERS: [&str; 3] = ["x-death", "x-first-death-", "x-last-death-"];
/// Keeps a time within what the clock can hold.
const LATEST_SECOND: u64 = 1 << 40;

fn from_deaths(properties: &BasicProperties) -> Option<FailureRecord> {
    // The newest comes first.
    let deaths = wire::table(properties).get("x-death")?.as_array()?.as_slice();
    let field =
        |death: &AMQPValue, name: &str| death.as_field_table()?.inner().get(name).map(render);
    let (last, queue) = (deaths.first()?, field(deaths.first()?, "queue")?);
    let reason = match field(last, "reason")?.as_str() {
        "rejected" => "rejected by a consumer of",
        "expired" => "expired in",
        "maxlen" => "pushed out of the full",
        "delivery_limit" => "over the delivery limit of",
        _ => "dead-lettered from",
    };
    let at = UNIX_EPOCH
        + Duration::from_secs(field(last, "time")?.parse::<u64>().ok()?.min(LATEST_SECOND));
    let attempts = field(last, "count")?.parse().unwrap_or(1);
    let record = FailureRecord::new(&field(deaths.last()?, "exchange")?, &queue);
    Some(record.reported(FailureKind::Unknown, &format!("{reason} queue {queue}"), attempts, at))
}

pub(super) fn failure(properties: &BasicProperties) -> FailureRecord {
    from_deaths(properties).unwrap_or_else(|| {
        let sent = Duration::from_secs(properties.timestamp().unwrap_or(0).min(LATEST_SECOND));
        FailureRecord::new("", "").reported(
            FailureKind::Unknown,
            "no reason was recorded",
            1,
            UNIX_EPOCH + sent,
        )
    })
}

/// Goes straight to the queue that it died in, so no other subscriber gets it.
pub(super) fn replay<'a>(replay_to: Option<&str>, letter: &'a DeadLetter) -> Publication<'a> {
    let (queue, body) = (replay_to.unwrap_or(letter.failure().group()), letter.message().body());
    if queue.is_empty() || ShortString::try_new(queue).is_err() {
        return Publication::to_queue("", body, Err(errors::no_origin(letter.id())));
    }
    let fresh = |table: &mut Table| {
        table.retain(|name, _| !DEATH_HEADERS.iter().any(|start| name.as_str().starts_with(start)))
    };
    let properties =
        native::decode(letter).and_then(|properties| with_edits(properties, letter.message()));
    Publication::to_queue(queue, body, properties.map(|properties| with_table(properties, fresh)))
}

/// Adds the headers that `message` has and the properties lack.
fn with_edits(mut properties: BasicProperties, message: &Message) -> Result<BasicProperties> {
    let before = wire::read(&properties, Vec::new());
    let changed = message
        .headers()
        .iter()
        .filter(|header| !before.headers().iter().any(|old| old == *header));
    let edits =
        wire::write(&Message::from_parts(None, changed.collect(), Some("".into())), Vec::new())?;
    if let Some(id) = edits.message_id() {
        properties = properties.with_message_id(id.clone());
    }
    if let Some(content_type) = edits.content_type() {
        properties = properties.with_content_type(content_type.clone());
    }
    let mut headers = wire::table(&edits).clone();
    // The packed list would stand for all the headers, and an id that was a property stays one.
    let id = envelope::ID.replace('_', "-");
    headers.retain(|name, _| {
        !name.as_str().starts_with("ferrybus-")
            && (name.as_str() != id || wire::table(&properties).contains_key(name))
    });
    Ok(with_table(properties, |table| table.extend(headers)))
}
