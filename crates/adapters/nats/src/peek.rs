//! Reads a consumer's unfinished messages from its stream, which is no delivery.

use async_nats::{HeaderMap, HeaderName, HeaderValue};
use base64::prelude::{BASE64_STANDARD, Engine};
use ferrybus_adapter_kit::found;
use ferrybus_core::Result;
use ferrybus_core::adapter::{Peeked, errors};
use serde_json::{Value, json};

use crate::stream::{Stream, filters};
use crate::wire;

fn read(stored: &Value) -> Peeked {
    let bytes = |name| BASE64_STANDARD.decode(stored[name].as_str().unwrap_or_default());
    let (block, mut headers) = (bytes("hdrs").unwrap_or_default(), HeaderMap::new());
    let block = String::from_utf8_lossy(&block);
    for (name, value) in block.lines().filter_map(|line| line.split_once(':')) {
        if let (Ok(name), Ok(value)) =
            (name.parse::<HeaderName>(), value.trim().parse::<HeaderValue>())
        {
            headers.append(name, value);
        }
    }
    let message =
        wire::decode(Some(&headers), bytes("data").unwrap_or_default().into(), None).message;
    Peeked::new(message, stored["time"].as_str().and_then(|it| humantime::parse_rfc3339(it).ok()))
}

/// The server does not say which deliveries are acknowledged. So of those in flight, this has only the oldest.
pub(crate) async fn oldest(stream: &Stream, consumer: &Value, max: usize) -> Result<Vec<Peeked>> {
    let after = |name: &str| consumer[name]["stream_seq"].as_u64().unwrap_or(0) + 1;
    let mut next = after(if consumer["num_ack_pending"] == 0 { "delivered" } else { "ack_floor" });
    let (action, mut all) = (format!("STREAM.MSG.GET.{}", stream.name), Vec::new());
    let subject = match filters(consumer)[..] {
        [] => ">",
        [only] => only,
        _ => return Err(errors::unimplemented("Queue::peek")),
    };
    while all.len() < max {
        let asking = stream.connection.api(&action, json!({"seq": next, "next_by_subj": subject}));
        let Some(answer) = found(asking.await)? else { break };
        next = after("delivered").max(answer["message"]["seq"].as_u64().unwrap_or(next) + 1);
        all.push(read(&answer["message"]));
    }
    Ok(all)
}
