//! Messages as Kafka records.
//!
//! A record is its message, unchanged. In a group's own topics a fixed list of headers follows the
//! message's, and is taken off again by position, so no content can be mistaken for it.

use std::str::FromStr;

use bytes::{Bytes, BytesMut};
use ferrybus_core::Message;
use rdkafka::Message as _;
use rdkafka::message::{BorrowedMessage, Header, OwnedHeaders};

use crate::native_headers;

const SHARED_BYTES: usize = 32 << 10;
const FAILURE: &str = "ferrybus-failure";
/// After a retry: its failure record, and when it may leave its rung. A replay has neither value.
pub(crate) const RETRY_TRAILER: [&str; 2] = [FAILURE, "ferrybus-wait-until"];
/// After a dead letter: its failure record, its id, and the partition that it came from.
pub(crate) const DEAD_TRAILER: [&str; 3] = [FAILURE, "ferrybus-dead-letter", "ferrybus-partition"];

pub(crate) type Trailer = Vec<(&'static str, Option<Vec<u8>>)>;

pub(crate) struct Record<'a> {
    pub topic: &'a str,
    pub partition: Option<i32>,
    pub message: &'a Message,
    pub trailer: Trailer,
}

impl<'a> Record<'a> {
    pub fn new(topic: &'a str, partition: Option<i32>, message: &'a Message) -> Self {
        Self { topic, partition, message, trailer: Vec::new() }
    }

    pub fn with_trailer(self, trailer: Trailer) -> Self {
        Self { trailer, ..self }
    }

    /// The message's headers, and then the trailer.
    pub fn headers(&self) -> impl Iterator<Item = (&str, Option<&[u8]>)> {
        let trailer = self.trailer.iter().map(|(name, value)| (*name, value.as_deref()));
        self.message.headers().iter().chain(trailer)
    }
}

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

pub(crate) fn write_headers(record: &Record<'_>) -> OwnedHeaders {
    record.headers().fold(OwnedHeaders::new_with_capacity(10), |headers, (key, value)| {
        headers.insert(Header { key, value })
    })
}

/// Copies small bytes to `spare`, so that many share one allocation.
pub(crate) fn share(spare: &mut BytesMut, bytes: &[u8]) -> Bytes {
    if bytes.len() > SHARED_BYTES / 8 {
        return Bytes::copy_from_slice(bytes);
    } else if bytes.len() > spare.capacity() && !spare.try_reclaim(SHARED_BYTES) {
        *spare = BytesMut::with_capacity(SHARED_BYTES);
    }
    spare.extend_from_slice(bytes);
    spare.split().freeze()
}

pub(crate) fn read(record: &BorrowedMessage<'_>, mut copy: impl FnMut(&[u8]) -> Bytes) -> Message {
    let (key, payload) = (record.key().map(&mut copy), record.payload().map(&mut copy));
    Message::from_parts(key, native_headers::read(record), payload)
}

/// For a record of a group's own topic. One that someone else wrote there has no trailer.
pub(crate) fn take_trailer<const N: usize>(
    mut message: Message,
    names: [&str; N],
) -> (Message, [Option<Vec<u8>>; N]) {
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

/// A retry or a replay as it was published. No published header has the trailer's prefix.
pub(crate) fn without_trailer(mut message: Message) -> Message {
    let own = message.headers().iter().filter(|(name, _)| !name.starts_with("ferrybus-")).collect();
    *message.headers_mut() = own;
    message
}
