//! A message's properties and typed headers as AMQP encodes them, so that a copy is faithful.

use base64::prelude::{BASE64_STANDARD, Engine};
use ferrybus_core::{DeadLetter, Error, ErrorKind, Result};

use crate::properties::{Field, Properties, Property, find};
use crate::wire::{self, DELIVERY_HEADERS, EXCHANGE, Overtaking, ROUTING_KEY, Route};

const SYSTEM: &str = "rabbitmq";
/// These would send a copy to further queues.
const ROUTING_HEADERS: [&str; 2] = ["CC", "BCC"];
/// Takes the place of `user_id`, which the broker accepts from that user alone.
const USER_HEADER: &str = "x-original-user-id";

/// A copy goes straight to its queue, so headers keep where the message was published.
pub(super) fn keep_route(properties: &mut Properties, route: Route) {
    if route.says_something() {
        properties.insert(Field::text(EXCHANGE, route.exchange.to_vec()));
        properties.insert(Field::text(ROUTING_KEY, route.key.to_vec()));
    }
}

/// What any operator can publish again, and will then get back unchanged.
pub(super) fn publishable<'a>(
    mut properties: Properties<'a>,
    route: Option<Route>,
) -> Properties<'a> {
    let dropped = [DELIVERY_HEADERS, ROUTING_HEADERS];
    properties
        .table
        .retain(|field| !dropped.as_flattened().iter().any(|name| *field.name == *name.as_bytes()));
    if let Some(user) = properties.take(Property::UserId) {
        properties.insert(Field::text(USER_HEADER, user));
    }
    // The broker's own record of a death has the route from before it.
    if let Some(route) = route.filter(|_| find(&properties.table, "x-death").is_none()) {
        keep_route(&mut properties, route);
    }
    // The broker may give a table back in any order.
    properties.table.sort_by(|a, b| a.name.cmp(&b.name));
    properties
}

pub(super) fn attach(letter: DeadLetter, encoded: &[u8]) -> DeadLetter {
    letter.with_native(SYSTEM, &BASE64_STANDARD.encode(encoded))
}

/// One that came from another broker gets the properties that we would publish it with.
pub(super) fn encoded(letter: &DeadLetter) -> Result<Vec<u8>> {
    let Some(native) = letter.native(SYSTEM) else {
        return wire::write(letter.message(), Vec::new(), Overtaking::Allowed);
    };
    let bytes =
        BASE64_STANDARD.decode(native).ok().filter(|bytes| Properties::parse(bytes).is_ok());
    bytes.ok_or_else(|| {
        Error::new(ErrorKind::Format, format!("the AMQP properties of {} are damaged", letter.id()))
    })
}
