//! lapin's errors and the broker's refusals as ferrybus errors.

use ferrybus_adapter_kit::is_certificate_error;
use ferrybus_core::{Error, ErrorKind};

pub(crate) fn failed(cause: lapin::Error) -> Error {
    let kind = match cause.kind() {
        lapin::ErrorKind::ProtocolError(refusal) => {
            return refused(refusal.get_id(), refusal.get_message().as_str()).with_source(cause);
        }
        _ if is_certificate_error(&cause) => ErrorKind::Denied,
        _ => ErrorKind::Unavailable,
    };
    Error::new(kind, format!("RabbitMQ: {cause}")).with_source(cause)
}

pub(crate) fn refused(code: u16, text: &str) -> Error {
    Error::new(kind_of_refusal(code, text), format!("RabbitMQ: {text}"))
}

/// AMQP 0-9-1 has one reply code for several causes, and RabbitMQ tells them apart only in the text.
fn kind_of_refusal(code: u16, text: &str) -> ErrorKind {
    match code {
        530 if text.contains("limit") && text.contains("reached") => ErrorKind::Unavailable,
        403 | 530 => ErrorKind::Denied,
        // A queue whose node is down gives this code too.
        404 if text.contains("no queue") || text.contains("no exchange") => ErrorKind::NotFound,
        406 if text.contains("message size") => ErrorKind::TooLarge,
        406 if text.contains("inequivalent") => ErrorKind::Config,
        _ => ErrorKind::Unavailable,
    }
}

pub(crate) fn lost() -> Error {
    Error::new(ErrorKind::Unavailable, "the connection to RabbitMQ was lost")
}
