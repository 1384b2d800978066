//! A producer's client, which is replaced when its certificates are outdated.
//!
//! The old client's unsent records move to the new one in their order, so no caller sees a failure.
//! Kafka takes the new client for another producer, so it cannot drop a repeat of a record whose
//! acknowledgement was lost with the connection.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Weak};
use std::time::Duration;

use ferrybus_core::{Error, ErrorKind, Result};
use parking_lot::{Mutex, RwLock, RwLockReadGuard, RwLockWriteGuard};
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::message::{BorrowedMessage, OwnedMessage};
use rdkafka::producer::{
    BaseRecord, DeliveryResult, Producer as _, ProducerContext, PurgeConfig, ThreadedProducer,
};
use rdkafka::{ClientConfig, ClientContext, Message as _, Offset, Timestamp};

use crate::certificates::Certificates;
use crate::connection::{Logging, create};
use crate::errors::{failed, refused};
use crate::reports::Report;
use crate::threads::Detached;

const WATCH_EVERY: Duration = Duration::from_millis(200);
const PURGE_EVERY: Duration = Duration::from_millis(10);

pub(crate) type Client = Arc<Detached<ThreadedProducer<Reporting>>>;
pub(crate) type Outgoing<'a> = BaseRecord<'a, [u8], [u8], Box<Report>>;
type Held = Vec<(OwnedMessage, Box<Report>)>;

pub(crate) struct Reporting {
    pub logging: Logging,
    /// While the client is being replaced, these are the records for the next one.
    held: Mutex<Option<Held>>,
}

impl ClientContext for Reporting {
    fn log(&self, level: RDKafkaLogLevel, facility: &str, text: &str) {
        self.logging.log(level, facility, text);
    }

    fn error(&self, error: KafkaError, reason: &str) {
        self.logging.error(error, reason);
    }
}

impl ProducerContext for Reporting {
    type DeliveryOpaque = Box<Report>;

    fn delivery(&self, result: &DeliveryResult<'_>, report: Box<Report>) {
        let (cause, record) = match result {
            Ok(record) => return report.finish(check_confirmed(record).err()),
            Err(failure) => failure,
        };
        match self.held.lock().as_mut() {
            Some(held) if cause.rdkafka_error_code() == Some(Code::PurgeQueue) => {
                held.push((record.detach(), report));
            }
            _ => report.finish(Some(failed(cause.clone()))),
        }
    }
}

/// librdkafka reports a record as stored, with no offset, once a later one of its partition is. That
/// proves nothing, since a partition accepts any sequence number from a producer that it does not know.
fn check_confirmed(record: &BorrowedMessage<'_>) -> Result<()> {
    if Offset::from_raw(record.offset()) == Offset::Invalid {
        let text = "Kafka stored a later message without confirming this one";
        return Err(Error::new(ErrorKind::Unavailable, text));
    }
    Ok(())
}

pub(crate) struct ReplaceableProducer {
    config: ClientConfig,
    certificates: Arc<Certificates>,
    client: RwLock<Client>,
    /// Dropping it ends the thread that watches the certificates.
    _watching: mpsc::Sender<()>,
}

fn new_client(config: &ClientConfig, certificates: &Arc<Certificates>) -> Result<Client> {
    let context = |logging| Reporting { logging, held: Mutex::default() };
    create(config, certificates, context).map(Detached::new)
}

impl ReplaceableProducer {
    pub fn new(config: ClientConfig, certificates: &Arc<Certificates>) -> Result<Arc<Self>> {
        let client = RwLock::new(new_client(&config, certificates)?);
        let (_watching, stop) = mpsc::channel();
        let producer =
            Arc::new(Self { config, certificates: certificates.clone(), client, _watching });
        if certificates.has_files() {
            let watched = Arc::downgrade(&producer);
            std::thread::Builder::new()
                .name("ferrybus-tls".into())
                .spawn(move || watch(&watched, &stop))
                .map_err(|cause| {
                    Error::new(ErrorKind::Other, format!("no thread: {cause}")).with_source(cause)
                })?;
        }
        Ok(producer)
    }

    /// Another with the same settings, and none of this one's records.
    pub fn successor(&self) -> Result<Arc<Self>> {
        Self::new(self.config.clone(), &self.certificates)
    }

    pub fn current(&self) -> Client {
        self.client.read().clone()
    }

    /// Keeps a replacement from beginning or ending while a batch is queued.
    pub fn begin_batch(&self) -> Batch<'_> {
        let client = self.client.read();
        let is_held = client.context().held.lock().is_some();
        Batch { client, is_held }
    }

    fn stop_sends(&self) -> RwLockWriteGuard<'_, Client> {
        self.client.write()
    }

    fn replace_if_outdated(&self) -> Result<()> {
        let old = self.current();
        if !old.context().logging.certificates.is_outdated() {
            return Ok(());
        }
        tracing::info!("replacing the Kafka producer, since the certificate files have changed");
        let new = new_client(&self.config, &self.certificates)?;
        {
            let _no_sends = self.stop_sends();
            *old.context().held.lock() = Some(Vec::new());
        }
        // A request in flight is left to end, since it could otherwise be stored after later records.
        // If it fails, its records return to the queue. They must be purged within their backoff, before
        // they can overtake those that are held, so the purge waits for no broker.
        while old.in_flight_count() > 0 {
            old.purge(PurgeConfig::default().queue().non_blocking());
            std::thread::sleep(PURGE_EVERY);
        }
        let mut client = self.stop_sends();
        let held = old.context().held.lock().take().unwrap_or_default();
        // A successor may already be sending later records of their keys.
        if let Some((code, _)) = old.client().fatal_error() {
            let error = refused(code).with_kind(ErrorKind::Unavailable);
            held.into_iter().for_each(|(_, report)| report.finish(Some(error.clone())));
            return Ok(());
        }
        resend(&new, held);
        *client = new;
        Ok(())
    }
}

pub(crate) struct Batch<'a> {
    client: RwLockReadGuard<'a, Client>,
    is_held: bool,
}

impl Batch<'_> {
    /// Queues a record. It gets no report if this fails.
    pub fn send(&self, record: Outgoing<'_>) -> Result<()> {
        if !self.is_held {
            return self.client.send(record).map_err(|(cause, _)| failed(cause));
        }
        let BaseRecord { topic, partition, key, payload, headers, delivery_opaque, .. } = record;
        let message = OwnedMessage::new(
            payload.map(Vec::from),
            key.map(Vec::from),
            topic.to_owned(),
            Timestamp::NotAvailable,
            partition.unwrap_or(-1),
            0,
            headers,
        );
        self.client.context().held.lock().get_or_insert_default().push((message, delivery_opaque));
        Ok(())
    }
}

fn watch(producer: &Weak<ReplaceableProducer>, stop: &mpsc::Receiver<()>) {
    while stop.recv_timeout(WATCH_EVERY) == Err(RecvTimeoutError::Timeout) {
        if let Some(Err(error)) = producer.upgrade().map(|it| it.replace_if_outdated()) {
            tracing::warn!(%error, "cannot replace the Kafka producer");
        }
    }
}

fn resend(client: &Client, mut held: Held) {
    held.sort_by_key(|(_, report)| report.place());
    let mut refusal = None;
    for (mut message, report) in held {
        // No record may overtake one that was refused.
        if refusal.is_some() {
            report.finish(refusal.clone());
            continue;
        }
        let record = Outgoing {
            headers: message.detach_headers(),
            topic: message.topic(),
            partition: Some(message.partition()).filter(|partition| *partition >= 0),
            key: message.key(),
            payload: message.payload(),
            timestamp: message.timestamp().to_millis(),
            delivery_opaque: report,
        };
        if let Err((cause, record)) = client.send(record) {
            refusal = Some(failed(cause).with_kind(ErrorKind::Unavailable));
            record.delivery_opaque.finish(refusal.clone());
        }
    }
}
