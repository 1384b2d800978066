//! A fetched record's headers. `rdkafka`'s own accessor panics on a name that is not UTF-8, which
//! any producer can send.
#![allow(unsafe_code)]

use std::ffi::CStr;

use ferrybus_core::Headers;
use rdkafka::bindings::rd_kafka_resp_err_t::RD_KAFKA_RESP_ERR_NO_ERROR as OK;
use rdkafka::bindings::{rd_kafka_header_get_all, rd_kafka_message_headers};
use rdkafka::message::BorrowedMessage;

fn append(headers: &mut Headers, name: &[u8], value: Option<&[u8]>) {
    if name.is_ascii() {
        // SAFETY: ASCII is UTF-8.
        headers.append(unsafe { str::from_utf8_unchecked(name) }, value);
    } else {
        headers.append(&String::from_utf8_lossy(name), value);
    }
}

pub(crate) fn read(record: &BorrowedMessage<'_>) -> Headers {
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
    fn absent_empty_and_repeated_headers_are_read_as_they_were_sent() {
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
            assert!(read(&record) == expected);
        }
    }
}
