//! Messages as AMQP properties.
//!
//! Headers go in the header table, where other clients expect them, with `ce-` for `ce_`. What only
//! AMQP has, such as `reply_to` or a header's type, is in headers that start with `amqp_`. A table
//! has no order, so if it cannot give the list back exactly, the packed list goes along too.

use std::borrow::Cow;
use std::collections::HashMap;
use std::time::SystemTime;

use bytes::Bytes;
use ferrybus_core::envelope::{CONTENT_TYPE, ID, PREFIX, rank};
use ferrybus_core::forwarded::{changes, with_changes};
use ferrybus_core::{Error, ErrorKind, FailureRecord, Headers, Message, Result};

use crate::properties::{Field, Properties, Property, find, parse_table};

const WIRE_PREFIX: &str = "ce-";
const OWN_PREFIX: &str = "ferrybus-";
const KEY: &str = "ferrybus-key";
const NO_PAYLOAD: &str = "ferrybus-no-payload";
const PACKED_HEADERS: &str = "ferrybus-headers";
pub(crate) const FAILURE: &str = "ferrybus-failure";
pub(crate) const WAIT_UNTIL: &str = "ferrybus-wait-until";
pub(crate) const DEAD_LETTER: &str = "ferrybus-dead-letter";
/// How often the messages that a copy stands for were delivered and given back.
pub(crate) const DELIVERIES: &str = "ferrybus-deliveries";
const DELIVERY_COUNT: &str = "x-delivery-count";
/// What the broker adds to a delivery.
pub(crate) const DELIVERY_HEADERS: [&str; 2] = [DELIVERY_COUNT, "x-acquired-count"];

const AMQP_PREFIX: &str = "amqp_";
pub(crate) const EXCHANGE: &str = "amqp_exchange";
pub(crate) const ROUTING_KEY: &str = "amqp_routing_key";
pub(crate) const REPLY_TO: &str = "amqp_reply_to";
pub(crate) const CORRELATION_ID: &str = "amqp_correlation_id";
/// The table's entries that are not text under a UTF-8 name, as AMQP encodes them.
const TYPED_HEADERS: &str = "amqp_typed_headers";
const PROPERTY_HEADERS: [(Property, &str); 11] = [
    (Property::AppId, "amqp_app_id"),
    (Property::ClusterId, "amqp_cluster_id"),
    (Property::ContentEncoding, "amqp_content_encoding"),
    (Property::CorrelationId, CORRELATION_ID),
    (Property::Expiration, "amqp_expiration"),
    (Property::MessageId, "amqp_message_id"),
    (Property::Priority, "amqp_priority"),
    (Property::ReplyTo, REPLY_TO),
    (Property::Timestamp, "amqp_timestamp"),
    (Property::Type, "amqp_type"),
    (Property::UserId, "amqp_user_id"),
];

/// All properties must fit in one frame of 128 KiB, or the broker closes the connection.
const TABLE_BYTES: usize = 127 << 10;
const FRAME_BYTES: usize = (128 << 10) - 64;

/// Where a message was published.
#[derive(Clone, Copy)]
pub(crate) struct Route<'a> {
    pub exchange: &'a [u8],
    pub key: &'a [u8],
}

impl Route<'_> {
    /// In the default exchange, the key is only the queue's name.
    pub fn says_something(&self) -> bool {
        !self.exchange.is_empty() && !self.key.is_empty()
    }
}

/// Whether a message may pass others in its queue, by its priority.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Overtaking {
    Allowed,
    Never,
}

/// Whether a header can stand in the table without being mistaken for something else.
fn suits_table(name: &str) -> bool {
    let means_something = [OWN_PREFIX, WIRE_PREFIX, "x-delivery-", "x-acquired-"];
    !name.is_empty()
        && !matches!(name, "CC" | "BCC")
        && !means_something.iter().any(|start| name.starts_with(start))
}

/// Whether every client can read it as a short string.
fn is_short_text(bytes: &[u8]) -> bool {
    bytes.len() <= 255 && !bytes.contains(&0) && str::from_utf8(bytes).is_ok()
}

fn header_name(wire_name: &[u8]) -> Cow<'_, str> {
    let name = String::from_utf8_lossy(wire_name);
    name.strip_prefix(WIRE_PREFIX).map(|rest| [PREFIX, rest].concat().into()).unwrap_or(name)
}

/// The property that stands for this header, if a copy may have it.
fn property_for(name: &str, value: &[u8], overtaking: Overtaking) -> Option<Property> {
    let property = PROPERTY_HEADERS.iter().find(|known| known.1 == name)?.0;
    match property {
        // A copy must not expire, and the broker accepts a user's id from that user alone.
        Property::Expiration | Property::UserId => None,
        Property::Priority if overtaking == Overtaking::Never => None,
        Property::ReplyTo if value == b"amq.rabbitmq.reply-to" => None,
        property => Some(property),
    }
}

/// The entries of `amqp_typed_headers`, by the names of the headers that they were read as.
fn typed_fields(headers: &Headers) -> HashMap<String, Field<'_>> {
    let fields = headers.get(TYPED_HEADERS).and_then(parse_table).unwrap_or_default();
    fields.into_iter().map(|field| (header_name(&field.name).into_owned(), field)).collect()
}

/// The table's entry for a header, with the type and name that it came with unless it was edited.
fn field_for<'a>(
    name: &'a str,
    value: Option<&'a [u8]>,
    typed: Option<Field<'a>>,
) -> Option<Field<'a>> {
    if !suits_table(name) {
        return None;
    }
    match typed {
        Some(field) if matches!(field.kind, b'x' | b'S') => {
            Some(Field { value: value?.into(), ..field })
        }
        Some(field) if field.shown().as_deref() == value => Some(field),
        // The broker takes any header of this name for its own list of deaths.
        _ if name == "x-death" => None,
        _ => {
            let name: Cow<[u8]> = match name.strip_prefix(PREFIX) {
                Some(attribute) => [WIRE_PREFIX, attribute].concat().into_bytes().into(),
                None => name.as_bytes().into(),
            };
            let kind = if value.is_some() { b'S' } else { b'V' };
            is_short_text(&name).then(|| Field {
                name,
                kind,
                value: value.unwrap_or_default().into(),
            })
        }
    }
}

/// What other clients see of the headers, and whether it gives them back exactly.
fn as_properties(headers: &Headers, overtaking: Overtaking) -> (Properties<'_>, bool) {
    let (mut properties, mut typed) = (Properties::persistent(), typed_fields(headers));
    let (mut is_exact, mut is_foreign, mut previous) = (true, false, None);
    properties.table.reserve(12);
    for (name, value) in headers.iter() {
        let is_in_order = previous.replace(rank(name)) < Some(rank(name));
        is_exact &= is_in_order;
        is_foreign |= name.starts_with(AMQP_PREFIX);
        let as_text = || value.filter(|value| is_short_text(value));
        if name == CONTENT_TYPE
            && let Some(value) = as_text()
        {
            properties.set(Property::ContentType, value.into());
            continue;
        } else if name == ID
            && let Some(value) = as_text()
        {
            properties.set(Property::MessageId, value.into());
        } else if name.starts_with(AMQP_PREFIX)
            && let Some(value) = value
        {
            let property = property_for(name, value, overtaking);
            if name == TYPED_HEADERS || property.is_some_and(|it| properties.set(it, value.into()))
            {
                continue;
            }
        }
        match field_for(name, value, if typed.is_empty() { None } else { typed.remove(name) }) {
            Some(field) => properties.table.push(field),
            None => is_exact = false,
        }
    }
    if !is_exact {
        // Other clients expect each name once, and take the first value for the header's.
        properties.table.sort_by(|a, b| a.name.cmp(&b.name));
        properties.table.dedup_by(|a, b| a.name == b.name);
    }
    if is_foreign {
        is_exact = read_table(&properties) == *headers;
    }
    (properties, is_exact)
}

/// `extra` are headers of our own.
pub(crate) fn write<'a>(
    message: &'a Message,
    extra: Vec<Field<'a>>,
    overtaking: Overtaking,
) -> Result<Vec<u8>> {
    encode(message, as_properties(message.headers(), overtaking), extra)
}

/// As [`write`], but a request expires at its deadline, in every queue that it reaches.
pub(crate) fn write_expiring(message: &Message, overtaking: Overtaking) -> Result<Vec<u8>> {
    let (mut properties, is_exact) = as_properties(message.headers(), overtaking);
    if let Some(deadline) = properties.get(Property::ReplyTo).and_then(|_| message.deadline()) {
        let left = deadline.duration_since(SystemTime::now()).unwrap_or_default();
        let millis = left.as_millis().min(u32::MAX.into()).to_string();
        properties.set(Property::Expiration, millis.into_bytes().into());
    }
    encode(message, (properties, is_exact), Vec::new())
}

fn encode<'a>(
    message: &'a Message,
    (mut properties, is_exact): (Properties<'a>, bool),
    extra: Vec<Field<'a>>,
) -> Result<Vec<u8>> {
    let table = &mut properties.table;
    table.extend(message.key().map(|key| Field::text(KEY, &key[..])));
    let absent = || Field { kind: b't', ..Field::text(NO_PAYLOAD, &[1][..]) };
    table.extend(message.payload().is_none().then(absent));
    table.extend((!is_exact).then(|| Field::text(PACKED_HEADERS, message.headers().as_packed())));
    table.extend(extra);
    if !is_exact && properties.table_size() > TABLE_BYTES {
        // The packed list has everything, and the rest is only for other clients.
        properties.table.retain(|field| field.name.starts_with(OWN_PREFIX.as_bytes()));
    }
    let (size, encoded) = (properties.table_size(), properties.encode());
    if size > TABLE_BYTES || encoded.len() > FRAME_BYTES {
        let text = format!("the headers take {size} bytes, and RabbitMQ's limit is {TABLE_BYTES}");
        return Err(Error::new(ErrorKind::TooLarge, text));
    }
    Ok(encoded)
}

/// A retry or a dead letter: the message, as much of its failure record as fits, and one more header.
pub(crate) fn write_copy(
    message: &Message,
    failure: &FailureRecord,
    more: Field,
    overtaking: Overtaking,
) -> Result<Vec<u8>> {
    let room = TABLE_BYTES.saturating_sub(message.size() - message.body().len() + 256);
    write(message, vec![Field::text(FAILURE, failure.encode(room)), more], overtaking)
}

/// How often the queue has counted it as returned, which is what its delivery limit applies to.
pub(crate) fn delivery_count(properties: &Properties) -> u32 {
    properties.number(DELIVERY_COUNT).map_or(0, |count| count as u32)
}

pub(crate) fn redeliveries(properties: &Properties) -> u32 {
    let earlier = properties.number(DELIVERIES).map_or(0, |count| count as u32);
    earlier.saturating_add(delivery_count(properties))
}

pub(crate) fn key(properties: &Properties) -> Option<Bytes> {
    properties.header(KEY).map(Bytes::copy_from_slice)
}

pub(crate) fn read(properties: &Properties, route: Option<Route>, body: Bytes) -> Message {
    let packed = properties.header(PACKED_HEADERS);
    let packed = packed.and_then(|packed| Headers::from_packed(packed.to_vec()).ok());
    let mut headers = match (packed, read_table(properties)) {
        (Some(packed), visible) => unpack(packed, &visible),
        (None, visible) => visible,
    };
    if let Some(Route { exchange, key }) = route.filter(Route::says_something) {
        let mut all =
            Vec::from_iter(headers.iter().filter(|it| ![EXCHANGE, ROUTING_KEY].contains(&it.0)));
        for (name, value) in [(EXCHANGE, exchange), (ROUTING_KEY, key)] {
            let place = all.iter().position(|other| rank(other.0) > rank(name));
            all.insert(place.unwrap_or(all.len()), (name, Some(value)));
        }
        headers = all.into_iter().collect();
    }
    let is_absent = body.is_empty() && find(&properties.table, NO_PAYLOAD).is_some();
    Message::from_parts(key(properties), headers, (!is_absent).then_some(body))
}

/// Another client, or the broker, may have added to the table or changed it.
fn unpack(packed: Headers, visible: &Headers) -> Headers {
    let mut changed = changes(&packed, visible);
    if changed.iter().next().is_some() {
        // Some headers are read back from a table in another form than they were given in.
        let mut ours = as_properties(&packed, Overtaking::Allowed).0;
        changed = changes(&read_table(&ours), &changed);
        // Without the table, which is left out if it is large, `message_id` is read as the id.
        ours.table.clear();
        changed = changes(&read_table(&ours), &changed);
    }
    with_changes(packed, &changed)
}

fn read_table(properties: &Properties) -> Headers {
    let is_the_messages = |field: &&Field| {
        !field.name.starts_with(OWN_PREFIX.as_bytes())
            && !DELIVERY_HEADERS.iter().any(|name| *field.name == *name.as_bytes())
    };
    let (mut list, mut typed) = (Vec::with_capacity(properties.table.len() + 2), Vec::new());
    for field in properties.table.iter().filter(is_the_messages) {
        if !matches!(field.kind, b'S' | b'V') || !is_short_text(&field.name) {
            typed.push(field);
        }
        list.push((header_name(&field.name), field.shown()));
    }
    let id = list.iter().find(|header| header.0 == ID).map(|header| header.1.as_deref());
    let message_id = properties.get(Property::MessageId);
    // An ordinary message has its id in both places.
    let adds_nothing =
        id.is_none_or(|id| id == message_id) && message_id.is_some_and(is_short_text);
    if let (None, Some(message_id)) = (id, message_id) {
        list.push((ID.into(), Some(message_id.into())));
    }
    let named =
        PROPERTY_HEADERS.into_iter().filter(|it| it.0 != Property::MessageId || !adds_nothing);
    for (property, name) in named.chain([(Property::ContentType, CONTENT_TYPE)]) {
        list.extend(properties.shown(property).map(|value| (name.into(), Some(value))));
    }
    if !typed.is_empty() {
        let mut encoded = Vec::new();
        typed.sort_by_key(|field| &field.name);
        for field in typed {
            // The header itself has a value that is bytes.
            let value = if matches!(field.kind, b'x' | b'S') { &[] } else { &*field.value };
            Field { name: (*field.name).into(), kind: field.kind, value: value.into() }
                .encode(&mut encoded);
        }
        list.push((TYPED_HEADERS.into(), Some(encoded.into())));
    }
    list.sort_by(|a, b| rank(&a.0).cmp(&rank(&b.0)));
    let mut headers = Headers::with_capacity(320);
    list.iter().for_each(|(name, value)| headers.append(name, value.as_deref()));
    headers
}

#[cfg(test)]
mod tests {
    use ferrybus_core::envelope;
    use ferrybus_core::format::{Format, Spring, TypeFrom};
    use proptest::prelude::*;

    use super::*;

    fn written(message: &Message) -> Vec<u8> {
        write(message, Vec::new(), Overtaking::Allowed).unwrap()
    }

    fn read_back(bytes: &[u8], body: &[u8]) -> Message {
        read(&Properties::parse(bytes).unwrap(), None, body.to_vec().into())
    }

    #[test]
    fn an_ordinary_event_needs_no_packed_copy() {
        let mut message = Message::new("{}")
            .with_type("t")
            .with_header(CONTENT_TYPE, "application/json")
            .with_key("k");
        envelope::stamp(&mut message, "/test");
        let bytes = written(&message);
        let table = Properties::parse(&bytes).unwrap().table;
        let names = Vec::from_iter(table.iter().map(|field| str::from_utf8(&field.name).unwrap()));
        assert_eq!(
            names,
            ["ce-id", "ce-source", "ce-specversion", "ce-time", "ce-type", "ferrybus-key"]
        );
        assert_eq!(read_back(&bytes, b"{}"), message);
    }

    #[test]
    fn a_foreign_message_is_written_as_it_came() {
        let mut theirs = Properties::persistent();
        theirs.set(Property::CorrelationId, b"\0\xff".into());
        theirs.set(Property::Priority, b"7".into());
        theirs.table = vec![
            Field { kind: b'x', ..Field::text("bytes", &b"\xfe"[..]) },
            Field { kind: b'I', ..Field::text("count", &[255; 4][..]) },
            Field { name: b"n\xff".into(), ..Field::text("", &b"v"[..]) },
        ];
        let message = read_back(&theirs.encode(), b"");
        let header = |name| message.headers().get_str(name);
        assert_eq!([header("count"), header("amqp_priority")], [Some("-1"), Some("7")]);
        assert_eq!(written(&message), theirs.encode());
    }

    #[test]
    fn what_another_client_changes_beside_packed_headers_counts() {
        let bytes = written(&Message::new("").with_header("z", "1").with_header("kind", "old"));
        let mut theirs = Properties::parse(&bytes).unwrap();
        assert!(theirs.header(PACKED_HEADERS).is_some());
        theirs.insert(Field::text("kind", &b"new"[..]));
        theirs.insert(Field::text("x-exception-message", &b"added"[..]));
        let read = read_back(&theirs.encode(), b"");
        let values = ["z", "kind", "x-exception-message"].map(|name| read.headers().get_str(name));
        assert_eq!(values, ["1", "new", "added"].map(Some));
    }

    #[test]
    fn both_ids_are_kept_where_the_table_is_left_out() {
        let large = Message::new("").with_header("z", "x".repeat(70_000));
        let message = large.with_id("ours").with_header("amqp_message_id", "theirs");
        assert!(read_back(&written(&message), b"") == message);
    }

    #[test]
    fn a_format_needs_no_packed_copy() {
        for format in [&Spring as &dyn Format, &TypeFrom::AmqpType] {
            let mut message = Message::new("{}").with_type("t").with_header(CONTENT_TYPE, "a/b");
            envelope::stamp(&mut message, "/test");
            format.write(&mut message).unwrap();
            assert_eq!(Properties::parse(&written(&message)).unwrap().header(PACKED_HEADERS), None);
        }
    }

    proptest! {
        #[test]
        fn any_list_of_headers_comes_back_exactly(
            list in prop::collection::vec(
                ("ce_id|ce_a|ce-a|ce_|content-type|CC|x-death|x-delivery-count|ferrybus-key|amqp_(message_id|priority|type|typed_headers|user_id)|a|z|.{0,3}", any::<Option<Vec<u8>>>()),
                0..4,
            ),
            key: Option<Vec<u8>>,
            payload: Option<Vec<u8>>,
        ) {
            let headers = list.iter().map(|(name, value)| (name.as_str(), value.as_deref())).collect();
            let message = Message::from_parts(key.map(Bytes::from), headers, payload.map(Bytes::from));
            prop_assert_eq!(read_back(&written(&message), message.body()), message);
        }
    }
}
