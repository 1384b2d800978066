//! CloudEvents 1.0 attributes, as the headers of a [`Message`].
//!
//! The names are those of the Kafka binding. An adapter whose broker uses another prefix
//! translates it both ways.

use std::cell::Cell;
use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use serde_json::value::RawValue;

pub use crate::attributes::{
    CONTENT_TYPE, DEADLINE, ID, PREFIX, TYPE, VERSION, set_trace, trace_field,
};
use crate::attributes::{SOURCE, SPEC_VERSION, TIME, UNTYPED};
use crate::{BoxError, Error, ErrorKind, Headers, Message, Result};

/// The prefixes of the other bindings, which clients use on any broker.
const OTHER_PREFIXES: [&str; 3] = ["ce-", "cloudEvents_", "cloudEvents:"];

/// Adds the required attributes that are missing. Attributes come first, sorted by name.
#[doc(hidden)]
pub fn stamp(message: &mut Message, source: &str) {
    let mut id = uuid::Uuid::encode_buffer();
    let uuid = uuid::Uuid::now_v7();
    let id = uuid.hyphenated().encode_lower(&mut id);
    // The id starts with the time.
    let time = rfc3339((uuid.as_u128() >> 80) as i64);
    let mut defaults = [
        (ID, id.as_bytes()),
        (SOURCE, source.as_bytes()),
        (SPEC_VERSION, b"1.0"),
        (TIME, &time),
        (TYPE, UNTYPED.as_bytes()),
    ]
    .map(|(name, value)| (name.as_bytes(), value))
    .into_iter()
    .peekable();
    let rank = |header: &(&'_ [u8], Option<&[u8]>)| !header.0.starts_with(PREFIX.as_bytes());
    let is_before = |a: &(&[u8], _), b: &(&[u8], _)| rank(b) || (!rank(a) && a.0 <= b.0);
    if !message.headers().entries().is_sorted_by(is_before) {
        let mut headers = Vec::from_iter(message.headers().iter());
        headers.sort_by_key(|(name, _)| name.strip_prefix(PREFIX).ok_or(()));
        *message.headers_mut() = headers.into_iter().collect();
    }
    let room = message.headers().as_packed().len() + source.len() + 170;
    let mut stamped = Headers::with_capacity(room);
    for header in message.headers().entries() {
        while let Some((name, value)) = defaults.next_if(|next| rank(&header) || next.0 <= header.0)
        {
            if name != header.0 {
                stamped.append_entry(name, Some(value));
            }
        }
        stamped.append_entry(header.0, header.1);
    }
    defaults.for_each(|(name, value)| stamped.append_entry(name, Some(value)));
    *message.headers_mut() = stamped;
}

/// The order in which headers are read from a broker that keeps none: attributes first, and by name.
#[doc(hidden)]
#[inline]
pub fn rank(name: &str) -> (bool, &str) {
    (!name.starts_with(PREFIX), name)
}

/// Sets a header in its sorted place. Several brokers store any other order in a packed copy.
#[doc(hidden)]
pub fn set_in_order(headers: &mut Headers, name: &str, value: &[u8]) {
    let mut all = Vec::from_iter(headers.iter().filter(|header| header.0 != name));
    let place = all.iter().position(|other| rank(other.0) > rank(name));
    all.insert(place.unwrap_or(all.len()), (name, Some(value)));
    *headers = all.into_iter().collect();
}

/// Many messages share a millisecond.
fn rfc3339(millis: i64) -> [u8; 24] {
    thread_local!(static LATEST: Cell<(i64, [u8; 24])> = const { Cell::new((-1, [0; 24])) });
    if LATEST.get().0 != millis {
        let text = format!("{:.3}", jiff::Timestamp::from_millisecond(millis).unwrap_or_default());
        LATEST.set((millis, text.as_bytes().try_into().unwrap_or([b'0'; 24])));
    }
    LATEST.get().1
}

/// Whether it has been published before, or stored to be.
#[doc(hidden)]
pub fn is_stamped(message: &Message) -> bool {
    message.headers().get(SPEC_VERSION).is_some()
}

/// Returns a CloudEvent with its attributes under the `ce_` names, or `None` if that changes nothing.
#[doc(hidden)]
pub fn to_binary_mode(message: &Message) -> Result<Option<Message>> {
    Ok(unwrap_structured(message)?.or_else(|| rename_attributes(message)))
}

/// HTTP's prefix may come in any case.
fn attribute_of(header: &str) -> Option<&str> {
    let strip = |prefix: &&str| {
        let (start, attribute) = header.split_at_checked(prefix.len())?;
        start.eq_ignore_ascii_case(prefix).then_some(attribute)
    };
    OTHER_PREFIXES.iter().find_map(strip)
}

fn rename_attributes(message: &Message) -> Option<Message> {
    let headers = message.headers();
    if headers.get(TYPE).is_some() {
        return None;
    }
    let attributes = headers.iter().filter_map(|(name, value)| {
        Some((format!("{PREFIX}{}", attribute_of(name)?.to_ascii_lowercase()), value))
    });
    let attributes = BTreeMap::from_iter(attributes);
    attributes.contains_key(TYPE).then(|| {
        let is_other = |name| attribute_of(name).is_none() && !attributes.contains_key(name);
        let renamed = attributes.iter().map(|(name, value)| (name.as_str(), *value));
        let all = renamed.chain(headers.iter().filter(|header| is_other(header.0)));
        Message::from_parts(message.key().cloned(), all.collect(), message.payload().cloned())
    })
}

/// Whether its content type says that the body is a whole CloudEvent.
#[doc(hidden)]
pub fn is_structured(message: &Message) -> bool {
    const MARK: &[u8] = b"application/cloudevents";
    let start = message.headers().get(CONTENT_TYPE).and_then(|value| value.get(..MARK.len()));
    start.is_some_and(|start| start.eq_ignore_ascii_case(MARK))
}

/// Returns the binary-mode form of a structured-mode message, or `None` for any other message.
#[doc(hidden)]
pub fn unwrap_structured(message: &Message) -> Result<Option<Message>> {
    if !is_structured(message) {
        return Ok(None);
    }
    read_structured(message).map(Some).map_err(|cause| {
        Error::new(
            ErrorKind::InvalidMessage,
            format!("not a structured CloudEvent in JSON: {cause}"),
        )
    })
}

fn read_structured(message: &Message) -> Result<Message, BoxError> {
    if message.body().trim_ascii_start().starts_with(b"[") {
        return Err("it is an array, and batches of CloudEvents are not supported".into());
    }
    let text = |value: &RawValue| serde_json::from_str::<String>(value.get());
    let mut fields: BTreeMap<String, &RawValue> = serde_json::from_slice(message.body())?;
    let content_type = match fields.remove("datacontenttype").filter(|value| value.get() != "null")
    {
        Some(value) => Some(text(value)?),
        None => fields.contains_key("data").then(|| "application/json".to_owned()),
    };
    let payload = match (fields.remove("data_base64"), fields.remove("data")) {
        (Some(encoded), _) => Some(Bytes::from(BASE64_STANDARD.decode(text(encoded)?)?)),
        (None, Some(data)) if content_type.as_ref().is_some_and(|kind| kind.contains("json")) => {
            Some(Bytes::from(data.get().to_owned()))
        }
        (None, Some(data)) => Some(Bytes::from(text(data)?)),
        (None, None) => None,
    };
    let mut headers = Headers::new();
    for (name, value) in fields.into_iter().filter(|(_, value)| value.get() != "null") {
        let value = text(value).unwrap_or_else(|_| value.get().to_owned());
        headers.append(&format!("{PREFIX}{name}"), Some(value.as_bytes()));
    }
    content_type.iter().for_each(|kind| headers.append(CONTENT_TYPE, Some(kind.as_bytes())));
    for (name, value) in message.headers().iter() {
        if name != CONTENT_TYPE && !name.starts_with(PREFIX) {
            headers.append(name, value);
        }
    }
    Ok(Message::from_parts(message.key().cloned(), headers, payload))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn structured(json: &'static str) -> Result<Option<Message>> {
        unwrap_structured(
            &Message::new(json)
                .with_header(CONTENT_TYPE, "application/cloudevents+json; charset=utf-8"),
        )
    }

    #[test]
    fn stamping_keeps_a_given_id_and_the_order_of_other_headers() {
        let mut message =
            Message::new("x").with_header("z", "1").with_id("mine").with_header("a", "2");
        stamp(&mut message, "/test");
        let names: Vec<_> = message.headers().iter().map(|header| header.0).collect();
        assert_eq!(names, [ID, SOURCE, SPEC_VERSION, TIME, TYPE, "z", "a"]);
        assert_eq!((message.id(), message.event_type()), (Some("mine"), None));
        assert!(message.time().is_some());
    }

    #[test]
    fn structured_data_is_read_in_each_of_its_forms() {
        let json = structured(r#"{"id":"1","type":"t","dataversion":2,"data":{"n": 1.10}}"#)
            .unwrap()
            .unwrap();
        assert_eq!((json.id(), json.event_type()), (Some("1"), Some("t")));
        assert_eq!(
            (json.headers().get_str(VERSION), json.body()),
            (Some("2"), &br#"{"n": 1.10}"#[..])
        );
        let binary = structured(r#"{"data_base64":"AP8="}"#).unwrap().unwrap();
        assert_eq!(binary.body(), [0, 255]);
        let text =
            structured(r#"{"datacontenttype":"text/plain","data":"a\nb"}"#).unwrap().unwrap();
        assert_eq!(text.body(), b"a\nb");
    }

    #[test]
    fn structured_mode_is_flagged_and_never_guessed() {
        assert_eq!(
            unwrap_structured(&Message::new(r#"{"specversion":"1.0","data":1}"#)).unwrap(),
            None
        );
        assert_eq!(structured("[").unwrap_err().kind(), ErrorKind::InvalidMessage);
    }
}
