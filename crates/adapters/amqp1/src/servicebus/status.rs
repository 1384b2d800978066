//! Service Bus's status codes as ferrybus errors.

use fe2o3_amqp::types::primitives::SimpleValue;
use ferrybus_core::{Error, ErrorKind, Result};

use crate::rpc::Reply;

/// Both its management API and its AMQP nodes answer with HTTP's codes.
pub(super) fn status(code: u16, text: &str) -> Result<()> {
    let kind = match code {
        200..300 => return Ok(()),
        401 => ErrorKind::Denied,
        404 => ErrorKind::NotFound,
        409 | 410 => ErrorKind::Conflict,
        408 | 429 | 500.. => ErrorKind::Unavailable,
        _ => ErrorKind::Other,
    };
    Err(Error::new(kind, format!("Service Bus says {code}: {text}")))
}

/// The node for tokens and those of entities spell these differently.
pub(super) fn check(reply: &Reply) -> Result<()> {
    let code = match reply.property("status-code").or(reply.property("statusCode")) {
        Some(SimpleValue::Int(code)) => u16::try_from(*code).unwrap_or(0),
        _ => 0,
    };
    match reply.property("status-description").or(reply.property("statusDescription")) {
        Some(SimpleValue::String(text)) => status(code, text),
        _ => status(code, ""),
    }
}
