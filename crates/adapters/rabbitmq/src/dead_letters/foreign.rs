//! Dead letters that RabbitMQ made, and described in `x-death`.

use std::time::{Duration, UNIX_EPOCH};

use bytes::Bytes;
use ferrybus_core::adapter::errors;
use ferrybus_core::{DeadLetter, FailureKind, FailureRecord, Message, Result, envelope};
use lapin::types::ShortString;

use super::native;
use crate::link::Publication;
use crate::properties::{Field, Properties, Property, find, unsigned};
use crate::wire::{self, Overtaking, Route};

const DEATH_HEADERS: [&str; 3] = ["x-death", "x-first-death-", "x-last-death-"];
/// Keeps a time within what the clock can hold.
const LATEST_SECOND: u64 = 1 << 40;

fn field(death: &Field, name: &str) -> Option<String> {
    find(&death.entries(), name).map(Field::render)
}

/// The newest comes first.
fn deaths<'a>(properties: &'a Properties) -> Vec<Field<'a>> {
    find(&properties.table, "x-death").map(Field::entries).unwrap_or_default()
}

/// The death in a consumer's queue. A message may since have been rejected in the queue of dead
/// letters itself, or have expired in one on its way there.
fn cause<'d, 'a>(deaths: &'d [Field<'a>], dead_queue: &str) -> Option<&'d Field<'a>> {
    let elsewhere = || {
        deaths.iter().filter(|death| field(death, "queue").is_some_and(|queue| queue != dead_queue))
    };
    let is_by_consumer = |death: &&Field| {
        matches!(field(death, "reason").as_deref(), Some("rejected" | "delivery_limit"))
    };
    elsewhere().find(is_by_consumer).or(elsewhere().next())
}

fn from_deaths(properties: &Properties, dead_queue: &str) -> Option<FailureRecord> {
    let deaths = deaths(properties);
    let death = cause(&deaths, dead_queue)?;
    let queue = field(death, "queue")?;
    let reason = match field(death, "reason")?.as_str() {
        "rejected" => "rejected by a consumer of",
        "expired" => "expired in",
        "maxlen" => "pushed out of the full",
        "delivery_limit" => "over the delivery limit of",
        _ => "dead-lettered from",
    };
    let at = UNIX_EPOCH
        + Duration::from_secs(field(death, "time")?.parse::<u64>().ok()?.min(LATEST_SECOND));
    let attempts = field(death, "count")?.parse().unwrap_or(1);
    let record = FailureRecord::new(&field(deaths.last()?, "exchange")?, &queue);
    Some(record.reported(FailureKind::Unknown, &format!("{reason} queue {queue}"), attempts, at))
}

pub(super) fn failure(properties: &Properties, dead_queue: &str) -> FailureRecord {
    from_deaths(properties, dead_queue).unwrap_or_else(|| {
        let sent = properties.get(Property::Timestamp).map_or(0, unsigned).min(LATEST_SECOND);
        FailureRecord::new("", "").reported(
            FailureKind::Unknown,
            "no reason was recorded",
            1,
            UNIX_EPOCH + Duration::from_secs(sent),
        )
    })
}

/// Goes straight to the queue that it died in, so no other subscriber gets it.
pub(super) fn replay<'a>(
    dead_queue: &str,
    replay_to: Option<&str>,
    letter: &'a DeadLetter,
) -> Publication<'a> {
    let (queue, body) = (replay_to.unwrap_or(letter.failure().group()), letter.message().body());
    if queue.is_empty() || ShortString::try_new(queue).is_err() {
        Publication::to_queue("", body, Err(errors::no_origin(letter.id())))
    } else if queue == dead_queue {
        Publication::to_queue("", body, Err(errors::replay_to_itself(queue)))
    } else {
        Publication::to_queue(queue, body, as_before_death(dead_queue, letter))
    }
}

fn as_before_death(dead_queue: &str, letter: &DeadLetter) -> Result<Vec<u8>> {
    let stored = native::encoded(letter)?;
    let stored = native::publishable(Properties::parse(&stored)?, None);
    let edits = edits(&stored, letter.message())?;
    let (mut properties, mut edits) = (stored.clone(), Properties::parse(&edits)?);
    // The packed list would stand for all the headers, and an id that was a property stays one.
    let id = envelope::ID.replace('_', "-");
    edits.table.retain(|it| {
        !it.name.starts_with(b"ferrybus-")
            && (*it.name != *id.as_bytes() || find(&stored.table, &id).is_some())
    });
    edits.take(Property::DeliveryMode);
    properties.merge(edits);
    let deaths = deaths(&stored);
    let death = cause(&deaths, dead_queue).map(Field::entries).unwrap_or_default();
    if let (Some(exchange), Some(keys)) = (find(&death, "exchange"), find(&death, "routing-keys"))
        && let Some(key) = keys.entries().first()
    {
        native::keep_route(&mut properties, Route { exchange: &exchange.value, key: &key.value });
    }
    properties
        .table
        .retain(|it| !DEATH_HEADERS.iter().any(|start| it.name.starts_with(start.as_bytes())));
    Ok(properties.encode())
}

/// The properties for the headers that `message` has and these lack.
fn edits(properties: &Properties, message: &Message) -> Result<Vec<u8>> {
    let before = wire::read(properties, None, Bytes::new());
    let changed = message
        .headers()
        .iter()
        .filter(|header| !before.headers().iter().any(|old| old == *header));
    let changes = Message::from_parts(None, changed.collect(), Some("".into()));
    wire::write(&changes, Vec::new(), Overtaking::Allowed)
}
