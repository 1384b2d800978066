//! Messages as AMQP properties.
//!
//! Headers go in the header table, where other clients expect them, with `ce-` for `ce_`. A table
//! has no order and no repeated names. So if it cannot give the list back exactly, the packed list
//! goes along too.

use std::collections::BTreeMap;

use bytes::Bytes;
use ferrybus_core::envelope::{CONTENT_TYPE, ID, PREFIX};
use ferrybus_core::{Error, ErrorKind, FailureRecord, Headers, Message, Result};
use lapin::BasicProperties;
use lapin::types::{AMQPValue, FieldTable, ShortString};

const WIRE_PREFIX: &str = "ce-";
const KEY: &str = "ferrybus-key";
const NO_PAYLOAD: &str = "ferrybus-no-payload";
const PACKED_HEADERS: &str = "ferrybus-headers";
pub(crate) const FAILURE: &str = "ferrybus-failure";
pub(crate) const WAIT_UNTIL: &str = "ferrybus-wait-until";
pub(crate) const DEAD_LETTER: &str = "ferrybus-dead-letter";
const DELIVERY_COUNT: &str = "x-delivery-count";
/// What the broker adds to a delivery.
pub(crate) const DELIVERY_HEADERS: [&str; 2] = [DELIVERY_COUNT, "x-acquired-count"];

/// All properties must fit in one frame of 128 KiB, or the broker closes the connection.
const TABLE_BYTES: usize = 127 << 10;
const PERSISTENT: u8 = 2;

/// Whether a header can stand in the table without being mistaken for something else.
fn suits_table(name: &str) -> bool {
    let means_something = [
        "ferrybus-",
        WIRE_PREFIX,
        "x-death",
        "x-first-death",
        "x-last-death",
        "x-delivery-",
        "x-acquired-",
    ];
    !name.is_empty()
        && !matches!(name, "CC" | "BCC")
        && !means_something.iter().any(|start| name.starts_with(start))
}

/// The order in which `read` lists a table's headers.
fn rank(name: &str) -> (bool, &str) {
    (!name.starts_with(PREFIX), name)
}

fn short(text: &str) -> Option<ShortString> {
    ShortString::try_new(text).ok().filter(|_| !text.contains('\0'))
}

fn bytes(value: impl Into<Vec<u8>>) -> AMQPValue {
    AMQPValue::LongString(value.into().into())
}

/// `extra` are headers of our own.
pub(crate) fn write(message: &Message, extra: Vec<(&str, Vec<u8>)>) -> Result<BasicProperties> {
    let mut properties = BasicProperties::default().with_delivery_mode(PERSISTENT);
    let mut table = BTreeMap::new();
    let (mut is_exact, mut previous) = (true, None);
    for (name, value) in message.headers().iter() {
        is_exact &= previous.replace(rank(name)) < Some(rank(name));
        let as_property = || short(str::from_utf8(value?).ok()?);
        if name == CONTENT_TYPE
            && let Some(content_type) = as_property()
        {
            properties = properties.with_content_type(content_type);
            continue;
        } else if name == ID
            && let Some(id) = as_property()
        {
            properties = properties.with_message_id(id);
        }
        let wire_name = match name.strip_prefix(PREFIX) {
            Some(attribute) => short(&[WIRE_PREFIX, attribute].concat()),
            None => short(name).filter(|_| suits_table(name)),
        };
        match wire_name {
            Some(name) => {
                _ = table.entry(name).or_insert_with(|| value.map_or(AMQPValue::Void, bytes))
            }
            None => is_exact = false,
        }
    }
    table.extend(message.key().map(|key| (KEY.into(), bytes(&key[..]))));
    table
        .extend(message.payload().is_none().then(|| (NO_PAYLOAD.into(), AMQPValue::Boolean(true))));
    table
        .extend((!is_exact).then(|| (PACKED_HEADERS.into(), bytes(message.headers().as_packed()))));
    table.extend(extra.into_iter().map(|(name, value)| (name.into(), bytes(value))));
    if !is_exact && size(&table) > TABLE_BYTES {
        // The packed list has everything, and the rest is only for other clients.
        table.retain(|name, _| name.as_str().starts_with("ferrybus-"));
    }
    if size(&table) > TABLE_BYTES {
        let text = format!(
            "the headers take {} bytes, and RabbitMQ's limit is {TABLE_BYTES}",
            size(&table)
        );
        return Err(Error::new(ErrorKind::TooLarge, text));
    }
    Ok(properties.with_headers(table.into()))
}

fn size(table: &BTreeMap<ShortString, AMQPValue>) -> usize {
    let value_size =
        |value: &AMQPValue| value.as_long_string().map_or(0, |text| text.as_bytes().len());
    table.iter().map(|(name, value)| name.as_str().len() + 6 + value_size(value)).sum()
}

/// A retry or a dead letter: the message, as much of its failure record as fits, and one more header.
pub(crate) fn write_copy(
    message: &Message,
    failure: &FailureRecord,
    name: &str,
    value: String,
) -> Result<BasicProperties> {
    let room = TABLE_BYTES.saturating_sub(message.size() - message.body().len() + 256);
    write(message, vec![(FAILURE, failure.encode(room)), (name, value.into_bytes())])
}

pub(crate) fn table(properties: &BasicProperties) -> &BTreeMap<ShortString, AMQPValue> {
    static EMPTY: BTreeMap<ShortString, AMQPValue> = BTreeMap::new();
    properties.headers().as_ref().map_or(&EMPTY, FieldTable::inner)
}

/// One of our own headers.
pub(crate) fn own<'a>(properties: &'a BasicProperties, name: &str) -> Option<&'a [u8]> {
    Some(table(properties).get(name)?.as_long_string()?.as_bytes())
}

pub(crate) fn own_text<'a>(properties: &'a BasicProperties, name: &str) -> Option<&'a str> {
    str::from_utf8(own(properties, name)?).ok()
}

pub(crate) fn redeliveries(properties: &BasicProperties) -> u32 {
    table(properties).get(DELIVERY_COUNT).and_then(|count| render(count).parse().ok()).unwrap_or(0)
}

pub(crate) fn read(properties: &BasicProperties, body: Vec<u8>) -> Message {
    let packed = own(properties, PACKED_HEADERS)
        .and_then(|packed| Headers::from_packed(packed.to_vec()).ok());
    let is_absent = body.is_empty() && table(properties).contains_key(NO_PAYLOAD);
    Message::from_parts(
        own(properties, KEY).map(Bytes::copy_from_slice),
        packed.unwrap_or_else(|| read_table(properties)),
        (!is_absent).then(|| body.into()),
    )
}

fn read_table(properties: &BasicProperties) -> Headers {
    let mut headers = Headers::with_capacity(320);
    let append = |headers: &mut Headers, name: &str, value: &AMQPValue| match value {
        AMQPValue::Void => headers.append(name, None),
        AMQPValue::LongString(text) => headers.append(name, Some(text.as_bytes())),
        AMQPValue::ByteArray(bytes) => headers.append(name, Some(bytes.as_slice())),
        typed => headers.append(name, Some(render(typed).as_bytes())),
    };
    let entries = || table(properties).iter().map(|(name, value)| (name.as_str(), value));
    let mut renamed = PREFIX.to_owned();
    for (attribute, value) in
        entries().filter_map(|(name, value)| Some((name.strip_prefix(WIRE_PREFIX)?, value)))
    {
        renamed.replace_range(PREFIX.len().., attribute);
        append(&mut headers, &renamed, value);
    }
    if let Some(id) = properties.message_id().as_ref().filter(|_| headers.get(ID).is_none()) {
        headers.append(ID, Some(id.as_str().as_bytes()));
    }
    let mut content_type = properties.content_type().as_ref().map(|text| text.as_str().as_bytes());
    for (name, value) in entries() {
        if let Some(content_type) = content_type.take_if(|_| name > CONTENT_TYPE) {
            headers.append(CONTENT_TYPE, Some(content_type));
        }
        if !name.starts_with(WIRE_PREFIX)
            && !name.starts_with("ferrybus-")
            && !DELIVERY_HEADERS.contains(&name)
        {
            append(&mut headers, name, value);
        }
    }
    if content_type.is_some() {
        headers.append(CONTENT_TYPE, content_type);
    }
    headers
}

/// Other clients send typed values. They become text.
pub(crate) fn render(value: &AMQPValue) -> String {
    let list = |items: Vec<String>| items.join(", ");
    match value {
        AMQPValue::Boolean(value) => value.to_string(),
        AMQPValue::ShortShortInt(value) => value.to_string(),
        AMQPValue::ShortShortUInt(value) => value.to_string(),
        AMQPValue::ShortInt(value) => value.to_string(),
        AMQPValue::ShortUInt(value) => value.to_string(),
        AMQPValue::LongInt(value) => value.to_string(),
        AMQPValue::LongUInt(value) => value.to_string(),
        AMQPValue::LongLongInt(value) => value.to_string(),
        AMQPValue::Timestamp(value) => value.to_string(),
        AMQPValue::Float(value) => value.to_string(),
        AMQPValue::Double(value) => value.to_string(),
        AMQPValue::DecimalValue(decimal) => format!("{}e-{}", decimal.value, decimal.scale),
        AMQPValue::ShortString(text) => text.to_string(),
        AMQPValue::LongString(text) => String::from_utf8_lossy(text.as_bytes()).into_owned(),
        AMQPValue::ByteArray(bytes) => String::from_utf8_lossy(bytes.as_slice()).into_owned(),
        AMQPValue::FieldArray(items) => {
            format!("[{}]", list(items.as_slice().iter().map(render).collect()))
        }
        AMQPValue::FieldTable(table) => {
            format!(
                "{{{}}}",
                list(
                    table
                        .inner()
                        .iter()
                        .map(|(name, value)| format!("{name}: {}", render(value)))
                        .collect()
                )
            )
        }
        AMQPValue::Void => String::new(),
    }
}

#[cfg(test)]
mod tests {
    use ferrybus_core::envelope;
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn an_ordinary_event_needs_no_packed_copy() {
        let mut message = Message::new("{}")
            .with_type("t")
            .with_header(CONTENT_TYPE, "application/json")
            .with_key("k");
        envelope::stamp(&mut message, "/test");
        let properties = write(&message, Vec::new()).unwrap();
        let names: Vec<_> = table(&properties).keys().map(ShortString::as_str).collect();
        assert_eq!(
            names,
            ["ce-id", "ce-source", "ce-specversion", "ce-time", "ce-type", "ferrybus-key"]
        );
        assert_eq!(read(&properties, b"{}".to_vec()), message);
    }

    proptest! {
        #[test]
        fn any_list_of_headers_comes_back_exactly(
            list in prop::collection::vec(
                ("ce_id|ce_a|ce-a|ce_|content-type|CC|x-death|x-delivery-count|ferrybus-key|a|z|.{0,3}", any::<Option<Vec<u8>>>()),
                0..4,
            ),
            key: Option<Vec<u8>>,
            payload: Option<Vec<u8>>,
        ) {
            let headers = list.iter().map(|(name, value)| (name.as_str(), value.as_deref())).collect();
            let message = Message::from_parts(key.map(Bytes::from), headers, payload.map(Bytes::from));
            prop_assert_eq!(read(&write(&message, Vec::new()).unwrap(), message.body().to_vec()), message);
        }
    }
}
