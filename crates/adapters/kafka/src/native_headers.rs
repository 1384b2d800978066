//! A fetched record's headers. `rdkafka`'s own accessor panics on a name that is not UTF-8, which
//! any producer can send.
//!
//! librdkafka's parser makes ten allocations for an ordinary event, which is a fifth of all that
//! consuming it costs. So with the one release whose layout is mirrored here, the encoded headers
//! are read in place. Any other release goes through its public calls.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_int, c_void};
use std::sync::LazyLock;

use ferrybus_core::Headers;
use rdkafka::bindings::rd_kafka_resp_err_t::RD_KAFKA_RESP_ERR_NO_ERROR as OK;
use rdkafka::bindings::{rd_kafka_header_get_all, rd_kafka_message_headers, rd_kafka_message_t};
use rdkafka::message::BorrowedMessage;

const MIRRORED_RELEASE: &str = "2.16.0";

static IS_MIRRORED: LazyLock<bool> = LazyLock::new(|| {
    cfg!(target_pointer_width = "64") && rdkafka::util::get_rdkafka_version().1 == MIRRORED_RELEASE
});

/// The start of `rd_kafka_msg_t` in `rdkafka_msg.h`, up to `rkm_u.consumer.binhdrs`.
#[repr(C)]
struct Fetched {
    public: rd_kafka_message_t,
    link: [*const c_void; 2],
    flags: c_int,
    timestamp_type: c_int,
    timestamp: i64,
    parsed_headers: *const c_void,
    status: c_int,
    broker: i32,
    encoded_length: i32,
    encoded: *const u8,
}

pub(crate) fn read(record: &BorrowedMessage<'_>) -> Headers {
    if *IS_MIRRORED { decode(in_place(record)).unwrap_or_default() } else { through_calls(record) }
}

fn in_place<'a>(record: &'a BorrowedMessage<'_>) -> &'a [u8] {
    let fetched = record.ptr().cast::<Fetched>();
    // SAFETY: in this release a consumer's message is the first field of that struct. The two fields
    // never change, and name bytes of the fetch buffer, which `record` keeps alive.
    unsafe {
        match usize::try_from((*fetched).encoded_length) {
            Ok(length @ 1..) => std::slice::from_raw_parts((*fetched).encoded, length),
            _ => &[],
        }
    }
}

fn append(headers: &mut Headers, name: &[u8], value: Option<&[u8]>) {
    if name.is_ascii() {
        // SAFETY: ASCII is UTF-8.
        headers.append(unsafe { str::from_utf8_unchecked(name) }, value);
    } else {
        headers.append(&String::from_utf8_lossy(name), value);
    }
}

/// Kafka's format: a count, then each name and value behind its length. `None` if it is damaged.
fn decode(mut rest: &[u8]) -> Option<Headers> {
    let mut headers = Headers::with_capacity(rest.len() + 64);
    for _ in 0..take_varint(&mut rest)? {
        append(&mut headers, take_bytes(&mut rest)??, take_bytes(&mut rest)?);
    }
    Some(headers)
}

fn take_bytes<'a>(rest: &mut &'a [u8]) -> Option<Option<&'a [u8]>> {
    match take_varint(rest)? {
        -1 => Some(None),
        length => rest.split_off(..usize::try_from(length).ok()?).map(Some),
    }
}

fn take_varint(rest: &mut &[u8]) -> Option<i64> {
    let mut zigzag = 0;
    for shift in (0..64).step_by(7) {
        let byte = rest.split_off_first()?;
        zigzag |= u64::from(byte & 0x7f) << shift;
        if *byte < 0x80 {
            return Some((zigzag >> 1) as i64 ^ -((zigzag & 1) as i64));
        }
    }
    None
}

fn through_calls(record: &BorrowedMessage<'_>) -> Headers {
    let (mut headers, mut list) = (Headers::with_capacity(320), std::ptr::null_mut());
    let (mut name, mut value, mut size) = (std::ptr::null(), std::ptr::null(), 0);
    // SAFETY: `record` keeps the native message alive, and that owns the list. After `OK`, `name`
    // ends in a NUL, and `value` is null or has `size` bytes. Both live as long as the list.
    unsafe {
        let (has_list, mut index) = (rd_kafka_message_headers(record.ptr(), &mut list) == OK, 0);
        while has_list
            && rd_kafka_header_get_all(list, index, &mut name, &mut value, &mut size) == OK
        {
            let value = (!value.is_null()).then(|| std::slice::from_raw_parts(value.cast(), size));
            append(&mut headers, CStr::from_ptr(name).to_bytes(), value);
            index += 1;
        }
    }
    headers
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use rdkafka::consumer::{BaseConsumer, Consumer};
    use rdkafka::message::{Header, OwnedHeaders};
    use rdkafka::mocking::MockCluster;
    use rdkafka::producer::{BaseRecord, DefaultProducerContext, ThreadedProducer};
    use rdkafka::{ClientConfig, Offset, TopicPartitionList};

    use super::*;

    #[test]
    fn both_ways_read_the_same() {
        assert!(*IS_MIRRORED, "compare `Fetched` with this librdkafka, and update the release");
        let cluster = MockCluster::new(1).unwrap();
        cluster.create_topic("t", 1, 1).unwrap();
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", cluster.bootstrap_servers()).set("group.id", "g");
        let producer: ThreadedProducer<DefaultProducerContext> = config.create().unwrap();
        let odd = [("a", None), ("é", Some(&[][..])), ("a", Some(&[0xff; 20_000][..]))];
        for list in [&odd[..], &[]] {
            let add = |all: OwnedHeaders, &(key, value)| all.insert(Header { key, value });
            let headers = list.iter().fold(OwnedHeaders::new(), add);
            producer.send(BaseRecord::<(), ()>::to("t").headers(headers)).unwrap();
        }
        let (consumer, mut start) =
            (config.create::<BaseConsumer>().unwrap(), TopicPartitionList::new());
        start.add_partition_offset("t", 0, Offset::Beginning).unwrap();
        consumer.assign(&start).unwrap();
        for expected in [Headers::from_iter(odd), Headers::new()] {
            let mut polls = (0..60).filter_map(|_| consumer.poll(Duration::from_secs(1)));
            let record = polls.next().unwrap().unwrap();
            assert!(read(&record) == expected && through_calls(&record) == expected);
        }
    }

    #[test]
    fn damaged_headers_are_not_read_past_their_end() {
        let whole = [2, 2, b'a', 4, b'b', b'c'];
        assert_eq!(decode(&whole).unwrap().get("a"), Some(&b"bc"[..]));
        assert!((0..whole.len()).all(|length| decode(&whole[..length]).is_none()));
        assert!(decode(&[0xfe; 20]).is_none() && decode(&[2, 1, 0]).is_none());
    }
}
