//! Producing without a copy of the payload. `rdkafka` always copies, and looks up the topic each time.
#![allow(unsafe_code)]

use std::ffi::{CString, c_int, c_void};
use std::ptr::{null, null_mut};

use rdkafka::ClientContext;
use rdkafka::bindings as c;
use rdkafka::bindings::rd_kafka_vtype_t::*;
use rdkafka::client::Client;
use rdkafka::error::{KafkaError, KafkaResult};
use rdkafka::types::RDKafkaRespErr;

use crate::wire::Record;

pub(crate) struct TopicHandle<'a> {
    client: *mut c::rd_kafka_t,
    topic: *mut c::rd_kafka_topic_t,
    name: &'a str,
}

/// An absent value is a null pointer.
fn parts(bytes: Option<&[u8]>) -> (*const c_void, usize) {
    bytes.map_or((null(), 0), |bytes| (bytes.as_ptr().cast(), bytes.len()))
}

impl<'a> TopicHandle<'a> {
    pub fn open<C: ClientContext>(client: &'a Client<C>, name: &'a str) -> KafkaResult<Self> {
        let (client, text) = (client.native_ptr(), CString::new(name)?);
        // SAFETY: the client outlives this handle, and the name is copied.
        unsafe {
            let topic = c::rd_kafka_topic_new(client, text.as_ptr(), null_mut());
            if topic.is_null() {
                return Err(KafkaError::MessageProduction(c::rd_kafka_last_error().into()));
            }
            Ok(Self { client, topic, name })
        }
    }

    pub fn name(&self) -> &str {
        self.name
    }

    /// Queues a record, whose report will carry `number`.
    ///
    /// # Safety
    /// If it returns `Ok`, the payload must stay alive until that report, or the client's end.
    pub unsafe fn produce(&self, record: &Record<'_>, number: usize) -> KafkaResult<()> {
        let Record { partition, message, .. } = record;
        let key = parts(message.key().map(|key| &key[..]));
        let payload = parts(message.payload().map(|payload| &payload[..]));
        // SAFETY: each tag is followed by values of the types that `rdkafka.h` gives it. The headers
        // and the key are copied, and the list of headers is ours until the call succeeds.
        unsafe {
            let headers = c::rd_kafka_headers_new(10);
            for (name, value) in record.headers() {
                let (value, size) = parts(value);
                c::rd_kafka_header_add(
                    headers,
                    name.as_ptr().cast(),
                    name.len() as isize,
                    value,
                    size as isize,
                );
            }
            #[rustfmt::skip]
            let code = c::rd_kafka_producev(
                self.client,
                RD_KAFKA_VTYPE_RKT, self.topic,
                RD_KAFKA_VTYPE_PARTITION, partition.unwrap_or(-1),
                RD_KAFKA_VTYPE_MSGFLAGS, 0 as c_int,
                RD_KAFKA_VTYPE_KEY, key.0, key.1,
                RD_KAFKA_VTYPE_VALUE, payload.0, payload.1,
                RD_KAFKA_VTYPE_HEADERS, headers,
                RD_KAFKA_VTYPE_OPAQUE, number as *mut c_void,
                RD_KAFKA_VTYPE_END,
            );
            if code == RDKafkaRespErr::RD_KAFKA_RESP_ERR_NO_ERROR {
                return Ok(());
            }
            c::rd_kafka_headers_destroy(headers);
            Err(KafkaError::MessageProduction(code.into()))
        }
    }
}

impl Drop for TopicHandle<'_> {
    fn drop(&mut self) {
        // SAFETY: this is the one owner of the reference that `open` took. Queued records have their own.
        unsafe { c::rd_kafka_topic_destroy(self.topic) }
    }
}
