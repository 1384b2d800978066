//! Dead letters that RabbitMQ made, and described in `x-death`.
//!
//! Their properties and typed headers are kept as AMQP encodes them, so that a replay is faithful.

use std::collections::BTreeMap;
use std::io::Cursor;
use std::time::{Duration, UNIX_EPOCH};

use base64::prelude::{BASE64_STANDARD, Engine};
use ferrybus_core::adapter::errors;
use ferrybus_core::{
    DeadLetter, Error, ErrorKind, FailureKind, FailureRecord, Message, Result, envelope,
};
use lapin::BasicProperties;
use lapin::protocol::basic::{gen_properties, parse_properties};
use lapin::types::{AMQPValue, ShortString};

use crate::link::Publication;
use crate::wire::{self, DELIVERY_HEADERS, render};

const SYSTEM: &str = "rabbitmq";
const DEATH_HEADERS: [&str; 3] = ["x-death", "x-first-death-", "x-last-death-"];
/// These would send a copy to further queues.
const ROUTING_HEADERS: [&str; 2] = ["CC", "BCC"];
/// Keeps a time within what the clock can hold.
const LATEST_SECOND: u64 = 1 << 40;

type Table = BTreeMap<ShortString, AMQPValue>;

fn with_table(properties: BasicProperties, change: impl FnOnce(&mut Table)) -> BasicProperties {
    let mut table = wire::table(&properties).clone();
    change(&mut table);
    properties.with_headers(table.into())
}

fn failure(properties: &BasicProperties) -> Option<FailureRecord> {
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

pub(super) fn restore(
    id: String,
    message: Message,
    properties: &BasicProperties,
) -> Result<DeadLetter> {
    let failure = failure(properties).unwrap_or_else(|| {
        let sent = Duration::from_secs(properties.timestamp().unwrap_or(0).min(LATEST_SECOND));
        FailureRecord::new("", "").reported(
            FailureKind::Unknown,
            "no reason was recorded",
            1,
            UNIX_EPOCH + sent,
        )
    });
    let stored = with_table(properties.clone(), |table| {
        table.retain(|name, _| !DELIVERY_HEADERS.contains(&name.as_str()))
    });
    // The encoder needs a buffer of a fixed size, and most properties are small.
    let encoded = [4 << 10, 1 << 20].into_iter().find_map(|room| {
        let mut buffer = vec![0; room];
        let length = gen_properties(&stored)(Cursor::new(&mut buffer[..]).into()).ok()?.position;
        Some(BASE64_STANDARD.encode(&buffer[..length as usize]))
    });
    let native = encoded.ok_or_else(|| {
        Error::new(ErrorKind::Format, format!("cannot encode the properties of {id}"))
    })?;
    Ok(DeadLetter::from_parts(id, message, failure).with_native(SYSTEM, &native))
}

fn properties(letter: &DeadLetter) -> Result<BasicProperties> {
    let Some(native) = letter.native(SYSTEM) else {
        return wire::write(letter.message(), Vec::new());
    };
    let parsed = BASE64_STANDARD
        .decode(native)
        .ok()
        .and_then(|bytes| Some(parse_properties(&bytes[..]).ok()?.1));
    let damaged = || {
        Error::new(ErrorKind::Format, format!("the AMQP properties of {} are damaged", letter.id()))
    };
    let without_routing =
        |table: &mut Table| table.retain(|name, _| !ROUTING_HEADERS.contains(&name.as_str()));
    Ok(with_table(parsed.ok_or_else(damaged)?, without_routing))
}

pub(super) fn copy<'a>(queue: &str, letter: &'a DeadLetter) -> Publication<'a> {
    Publication::to_queue(queue, letter.message().body(), properties(letter))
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
        properties(letter).and_then(|properties| with_edits(properties, letter.message()));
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
