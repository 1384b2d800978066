//! Lets a quiet producer skip its linger.
//!
//! A busy producer needs the linger to fill its requests. For a caller that awaits each publish, it
//! is only a delay.

use std::sync::mpsc::{SyncSender, sync_channel};

use ferrybus_core::{Error, ErrorKind, Result};
use rdkafka::producer::Producer as _;

use crate::producer_client::Client;

/// A producer with no more unconfirmed records than this is quiet.
const FEW: i32 = 256;
/// Long enough for librdkafka's own threads to wake and notice.
const FLUSH_MS: i32 = 2;

/// Its thread ends when it is dropped.
pub(crate) struct EagerFlush(SyncSender<Client>);

impl EagerFlush {
    pub fn new() -> Result<Self> {
        let (requests, clients) = sync_channel(1);
        std::thread::Builder::new()
            .name("ferrybus-flush".into())
            .spawn(move || clients.into_iter().for_each(flush))
            .map_err(|cause| {
                Error::new(ErrorKind::Other, format!("no thread: {cause}")).with_source(cause)
            })?;
        Ok(Self(requests))
    }

    pub fn if_quiet(&self, client: &Client) {
        if client.in_flight_count() <= FEW {
            // If the channel is full, a flush is coming already.
            let _ = self.0.try_send(client.clone());
        }
    }
}

/// Nothing lingers during a flush. rdkafka's own `flush` lasts no time, so it goes unnoticed.
#[allow(unsafe_code)]
fn flush(client: Client) {
    // SAFETY: `client` keeps the handle alive, and librdkafka allows this call from any thread.
    unsafe { rdkafka::bindings::rd_kafka_flush(client.client().native_ptr(), FLUSH_MS) };
}
