//! Looking at a queue's messages without locking them.

use std::sync::Arc;

use fe2o3_amqp::types::messaging::Body;
use fe2o3_amqp::types::messaging::message::DecodeIntoMessage;
use fe2o3_amqp::types::primitives::Value;
use ferrybus_adapter_kit::ReceivedMessage;
use ferrybus_core::Result;
use serde_amqp::read::SliceReader;

use super::status::check;
use crate::connection::Peer;
use crate::errors::{broken, unavailable};
use crate::rpc::Rpc;
use crate::wire;

const PAGE: i32 = 250;

fn entry<'a>(map: &'a Value, name: &str) -> Option<&'a Value> {
    if let Value::Map(pairs) = map { pairs.get(&Value::from(name)) } else { None }
}

/// Every message, oldest first.
pub(super) async fn all(peer: &Arc<Peer>, address: &str) -> Result<Vec<ReceivedMessage>> {
    let node = format!("{address}/$management");
    let (connection, rpc) = (peer.connection_to(&node).await?, Rpc::new(&node, 1));
    let (mut messages, mut next) = (Vec::new(), 0);
    loop {
        let fields = [("from-sequence-number", Value::Long(next)), ("message-count", PAGE.into())];
        let body =
            Value::Map(fields.map(|(name, value)| (name.into(), value)).into_iter().collect());
        let reply = rpc
            .call(&connection.transport, &[("operation", "com.microsoft:peek-message")], body)
            .await?;
        check(&reply)?;
        // Only an empty page is the end: one may be short for its size.
        let page = match entry(&reply.body, "messages") {
            Some(Value::List(page)) if !page.is_empty() => page,
            _ => return Ok(messages),
        };
        for one in page {
            let Some(Value::Binary(bytes)) = entry(one, "message") else {
                return Err(unavailable("a peeked message has no content"));
            };
            let reader = SliceReader::new(bytes);
            let message = Body::<Value>::decode_message_from_reader(reader).map_err(broken)?;
            let number = wire::sequence_number(&message).filter(|number| *number >= next);
            next = number.ok_or_else(|| unavailable("a peeked message is out of sequence"))? + 1;
            messages.push(wire::decode(message, String::new()));
        }
    }
}
