//! A message's properties and typed headers as AMQP encodes them, so that a copy is faithful.

use std::collections::BTreeMap;
use std::io::Cursor;

use base64::prelude::{BASE64_STANDARD, Engine};
use ferrybus_core::{DeadLetter, Error, ErrorKind, Result};
use lapin::BasicProperties;
use lapin::protocol::basic::{gen_properties, parse_properties};
use lapin::types::{AMQPValue, ShortString};

use crate::wire::{self, DELIVERY_HEADERS};

pub(super) const SYSTEM: &str = "rabbitmq";
/// These would send a copy to further queues.
const ROUTING_HEADERS: [&str; 2] = ["CC", "BCC"];
/// Takes the place of `user_id`, which the broker accepts from that user alone.
const USER_HEADER: &str = "x-original-user-id";

pub(super) type Table = BTreeMap<ShortString, AMQPValue>;

pub(super) fn with_table(
    properties: BasicProperties,
    change: impl FnOnce(&mut Table),
) -> BasicProperties {
    let mut table = wire::table(&properties).clone();
    change(&mut table);
    properties.with_headers(table.into())
}

fn without_user(old: &BasicProperties) -> BasicProperties {
    let mut new = BasicProperties::default();
    macro_rules! keep {
        ($($get:ident $set:ident,)+) => {
            $(if let Some(value) = old.$get().to_owned() { new = new.$set(value); })+
        };
    }
    keep!(
        content_type with_content_type, content_encoding with_content_encoding, headers with_headers,
        delivery_mode with_delivery_mode, priority with_priority, correlation_id with_correlation_id,
        reply_to with_reply_to, expiration with_expiration, message_id with_message_id,
        timestamp with_timestamp, kind with_type, app_id with_app_id, cluster_id with_cluster_id,
    );
    new
}

/// What any operator can publish again, and will then get back unchanged.
pub(super) fn publishable(properties: BasicProperties) -> BasicProperties {
    let user =
        properties.user_id().as_ref().map(|name| AMQPValue::LongString(name.as_str().into()));
    with_table(if user.is_some() { without_user(&properties) } else { properties }, |table| {
        table.retain(|name, _| {
            ![DELIVERY_HEADERS, ROUTING_HEADERS].as_flattened().contains(&name.as_str())
        });
        table.extend(user.map(|name| (USER_HEADER.into(), name)));
    })
}

pub(super) fn encode(properties: &BasicProperties) -> Result<String> {
    // The encoder needs a buffer of a fixed size, and most properties are small.
    let encoded = [4 << 10, 1 << 20].into_iter().find_map(|room| {
        let mut buffer = vec![0; room];
        let length = gen_properties(properties)(Cursor::new(&mut buffer[..]).into()).ok()?.position;
        Some(BASE64_STANDARD.encode(&buffer[..length as usize]))
    });
    encoded
        .ok_or_else(|| Error::new(ErrorKind::Format, "cannot encode a message's AMQP properties"))
}

/// One that came from another broker gets the properties that we would publish it with.
pub(super) fn decode(letter: &DeadLetter) -> Result<BasicProperties> {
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
    parsed.map(publishable).ok_or_else(damaged)
}
