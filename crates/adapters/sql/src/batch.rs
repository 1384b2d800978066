//! Messages as the log stores them: many in one row.

use bytes::Bytes;
use ferrybus_core::adapter::{field, stable_hash};
use ferrybus_core::{Headers, Message};

/// A message's index in its batch has nine bits of its position.
pub(crate) const MAX_MESSAGES: usize = 512;
/// The bits of a position from this one up are its batch's number.
pub(crate) const NUMBER_SHIFT: u32 = 15;

/// A row of the log.
pub(crate) struct Batch {
    /// Where each message starts in `data`, and where the last one ends.
    pub bounds: Vec<i32>,
    /// The database drops them unless the topic is ordered. Only it knows that for sure, since a
    /// topic may be created again under a sender.
    pub hashes: Vec<i64>,
    pub data: Vec<u8>,
}

impl Batch {
    /// Each batch has at most `max_bytes`, unless it is a single message.
    pub fn pack(mut messages: &[&Message], max_bytes: usize) -> Vec<Self> {
        let mut batches = Vec::new();
        while !messages.is_empty() {
            let (mut count, mut bytes) = (0, 0);
            for message in messages.iter().take(MAX_MESSAGES) {
                if count > 0 && bytes + packed_size(message) > max_bytes {
                    break;
                }
                (count, bytes) = (count + 1, bytes + packed_size(message));
            }
            let (mut bounds, mut data) = (vec![0], Vec::with_capacity(bytes));
            for message in &messages[..count] {
                pack_into(&mut data, message);
                bounds.push(data.len() as i32);
            }
            let hashes = messages[..count].iter().map(|message| key_hash(message)).collect();
            batches.push(Self { bounds, hashes, data });
            messages = &messages[count..];
        }
        batches
    }
}

pub(crate) fn key_hash(message: &Message) -> i64 {
    stable_hash(message.key().map_or(&[][..], |key| key)) as i64
}

fn fields(message: &Message) -> [Option<&[u8]>; 3] {
    let (key, payload) = (message.key().map(|key| &key[..]), message.payload().map(|it| &it[..]));
    [key, Some(message.headers().as_packed()), payload]
}

fn packed_size(message: &Message) -> usize {
    fields(message).iter().map(|field| 4 + field.map_or(0, <[u8]>::len)).sum()
}

pub(crate) fn pack_into(data: &mut Vec<u8>, message: &Message) {
    fields(message).into_iter().for_each(|bytes| field::put(data, bytes));
}

/// Damaged headers must not block the queue, or be lost, so they arrive as one opaque header.
pub(crate) fn restore(key: Option<&[u8]>, headers: &[u8], payload: Option<&[u8]>) -> Message {
    let headers = Headers::from_packed(headers.to_vec())
        .unwrap_or_else(|_| Headers::from_iter([("damaged-headers", Some(headers))]));
    // These are copies, since a message that waits must not keep its whole batch in memory.
    let [key, payload] = [key, payload].map(|field| field.map(Bytes::copy_from_slice));
    Message::from_parts(key, headers, payload)
}

fn unpack(packed: &[u8]) -> Message {
    let mut rest = packed;
    match (field::take(&mut rest), field::take(&mut rest), field::take(&mut rest)) {
        (Some(key), Some(Some(headers)), Some(payload)) if rest.is_empty() => {
            restore(key, headers, payload)
        }
        _ => Message::new(packed.to_vec()).with_header("damaged-message", ""),
    }
}

/// Reads the messages between `bounds`. `data` starts at the first of them. A message that was
/// cleared from its batch is `None`.
pub(crate) fn unpack_run(bounds: &[i32], data: &[u8]) -> impl Iterator<Item = Option<Message>> {
    bounds.windows(2).map(move |pair| {
        let range = (pair[0] - bounds[0]) as usize..(pair[1] - bounds[0]) as usize;
        data.get(range).filter(|packed| !packed.is_empty()).map(unpack)
    })
}

/// Splits a list of positions into runs of neighbours in one batch.
#[cfg(any(feature = "postgres", test))]
pub(crate) fn runs(positions: &[i64]) -> impl Iterator<Item = std::ops::Range<i64>> {
    let are_neighbours = |a: &i64, b: &i64| *b == a + 1 && b % MAX_MESSAGES as i64 != 0;
    positions.chunk_by(are_neighbours).map(|run| run[0]..run[0] + run.len() as i64)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(batch: &Batch) -> Vec<Message> {
        unpack_run(&batch.bounds, &batch.data).flatten().collect()
    }

    #[test]
    fn an_absent_field_stays_apart_from_an_empty_one() {
        let messages = [Message::default(), Message::new("").with_key("").with_header("a", "b")];
        let batch = Batch::pack(&Vec::from_iter(&messages), 100).remove(0);
        let stored = b"\xff\xff\xff\xff\0\0\0\0\xff\xff\xff\xff\0\0\0\0\0\0\0\x0a\0\0\0\x01a\0\0\0\x01b\0\0\0\0";
        assert_eq!((&batch.data[..], &batch.bounds[..]), (&stored[..], &[0, 12, 34][..]));
        assert_eq!(read(&batch), messages);
    }

    #[test]
    fn a_batch_ends_at_its_count_or_its_size_and_takes_one_message_of_any_size() {
        let (small, large) = (Message::new("a"), Message::new(vec![0; 10_000]));
        let messages = [vec![&small; 513], vec![&large, &small]].concat();
        let batches = Batch::pack(&messages, 8000);
        assert_eq!(Vec::from_iter(batches.iter().map(|it| it.hashes.len())), [512, 1, 1, 1]);
        assert!(batches.iter().flat_map(read).eq(messages.into_iter().cloned()));
    }

    #[test]
    fn a_damaged_message_arrives_whole_as_a_payload() {
        let message = unpack(b"\0\0\0\x09short");
        assert_eq!(message.body(), b"\0\0\0\x09short");
        assert!(message.headers().get("damaged-message").is_some());
    }

    #[test]
    fn a_run_does_not_cross_into_the_next_stripe() {
        assert_eq!(Vec::from_iter(runs(&[510, 511, 512, 7, 9])), [510..512, 512..513, 7..8, 9..10]);
    }
}
