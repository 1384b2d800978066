//! Messages as Kafka records.
//!
//! A record is its message, unchanged. In a group's own topics a fixed list of headers follows the
//! message's, and is taken off again by position, so no content can be mistaken for it.

use std::ffi::CStr;
use std::str::FromStr;

use bytes::Bytes;
use ferrybus_core::{Headers, Message};
use rdkafka::message::{BorrowedMessage, Header, OwnedHeaders};
use rdkafka::{Message as _, bindings};

const FAILURE: &str = "ferrybus-failure";
/// After a retry: its failure record, and when it may leave its rung. A replay has neither value.
pub(crate) const RETRY_TRAILER: [&str; 2] = [FAILURE, "ferrybus-wait-until"];
/// After a dead letter: its failure record, its id, and the partition that it came from.
pub(crate) const DEAD_TRAILER: [&str; 3] = [FAILURE, "ferrybus-dead-letter", "ferrybus-partition"];

pub(crate) type Trailer = Vec<(&'static str, Option<Vec<u8>>)>;

pub(crate) fn trailer<const N: usize>(
    names: [&'static str; N],
    values: [Option<Vec<u8>>; N],
) -> Trailer {
    names.into_iter().zip(values).collect()
}

pub(crate) fn text(value: impl ToString) -> Option<Vec<u8>> {
    Some(value.to_string().into_bytes())
}

pub(crate) fn parse<T: FromStr>(value: Option<Vec<u8>>) -> Option<T> {
    str::from_utf8(&value?).ok()?.parse().ok()
}

pub(crate) fn write_headers(message: &Message, trailer: &Trailer) -> OwnedHeaders {
    let trailer = trailer.iter().map(|(name, value)| (*name, value.as_deref()));
    let all = message.headers().iter().chain(trailer);
    all.fold(OwnedHeaders::new_with_capacity(10), |headers, (key, value)| {
        headers.insert(Header { key, value })
    })
}

pub(crate) fn read(record: &BorrowedMessage<'_>) -> Message {
    let mut headers = Headers::with_capacity(320);
    for_each_header(record, |name, value| headers.append(&name.to_string_lossy(), value));
    Message::from_parts(
        record.key().map(Bytes::copy_from_slice),
        headers,
        record.payload().map(Bytes::copy_from_slice),
    )
}

/// Reads a record of a group's own topic. One that someone else wrote there has no trailer.
pub(crate) fn read_with_trailer<const N: usize>(
    record: &BorrowedMessage<'_>,
    names: [&str; N],
) -> (Message, [Option<Vec<u8>>; N]) {
    let mut message = read(record);
    let all: Vec<_> = message.headers().iter().collect();
    let Some((own, trailer)) =
        all.split_last_chunk::<N>().filter(|(_, last)| last.map(|header| header.0) == names)
    else {
        return (message, [const { None }; N]);
    };
    let values = trailer.map(|header| header.1.map(Vec::from));
    *message.headers_mut() = own.iter().copied().collect();
    (message, values)
}

/// `rdkafka`'s own accessor panics on a name that is not UTF-8, which any producer can send.
#[allow(unsafe_code)]
fn for_each_header(record: &BorrowedMessage<'_>, mut visit: impl FnMut(&CStr, Option<&[u8]>)) {
    const OK: bindings::rd_kafka_resp_err_t =
        bindings::rd_kafka_resp_err_t::RD_KAFKA_RESP_ERR_NO_ERROR;
    let mut list = std::ptr::null_mut();
    // SAFETY: `record` keeps the native message alive, and that owns the list.
    if unsafe { bindings::rd_kafka_message_headers(record.ptr(), &mut list) } != OK {
        return;
    }
    for index in 0.. {
        let (mut name, mut value, mut size) = (std::ptr::null(), std::ptr::null(), 0);
        // SAFETY: after `OK`, `name` ends in a NUL, and `value` is null or has `size` bytes. Both live
        // as long as the list.
        unsafe {
            if bindings::rd_kafka_header_get_all(list, index, &mut name, &mut value, &mut size)
                != OK
            {
                return;
            }
            visit(
                CStr::from_ptr(name),
                (!value.is_null()).then(|| std::slice::from_raw_parts(value.cast(), size)),
            );
        }
    }
}
