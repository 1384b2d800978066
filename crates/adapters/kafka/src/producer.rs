use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use ferrybus_core::{Error, ErrorKind, Message, Result};
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use rdkafka::ClientConfig;
use rdkafka::producer::{BaseRecord, Producer as _};
use tokio::sync::Notify;

use crate::certificates::Certificates;
use crate::eager_flush::EagerFlush;
use crate::producer_client::ReplaceableProducer;
use crate::reports::{Report, Reports};
use crate::wire::{self, Trailer};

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
}

/// A batch that the producer has queued, and will never give up.
#[derive(Clone)]
pub(crate) struct Sending {
    reports: Arc<Reports>,
    /// The producer may have been replaced meanwhile.
    _client: Option<Arc<ReplaceableProducer>>,
}

impl Sending {
    pub fn missing(&self) -> usize {
        self.reports.missing.load(Ordering::Acquire)
    }

    /// `None` while the record is on its way.
    pub fn result(&self, index: usize) -> Option<Result<()>> {
        let has_come = self.reports.has_come[index].load(Ordering::Acquire);
        has_come.then(|| self.reports.failures.lock().get(&index).cloned().map_or(Ok(()), Err))
    }

    /// Waits for every result. It is cancel-safe, and only one task may wait.
    pub async fn results(&self) -> Vec<Result<()>> {
        while self.missing() > 0 {
            self.reports.complete.notified().await;
        }
        let mut results = vec![Ok(()); self.reports.has_come.len()];
        for (index, error) in self.reports.failures.lock().iter() {
            results[*index] = Err(error.clone());
        }
        results
    }
}

pub(crate) struct Producer {
    client: Mutex<Arc<ReplaceableProducer>>,
    batches: AtomicU64,
    eager_flush: EagerFlush,
}

impl Producer {
    pub fn new(config: ClientConfig, certificates: &Arc<Certificates>) -> Result<Self> {
        let client = Mutex::new(ReplaceableProducer::new(config, certificates)?);
        Ok(Self { client, batches: AtomicU64::new(0), eager_flush: EagerFlush::new()? })
    }

    pub fn last_error(&self) -> Option<Error> {
        let client = self.client.lock().current();
        client.context().logging.last_error.lock().clone()
    }

    /// An idempotent producer that has lost track of its sequence refuses all further work.
    fn working_client(&self) -> Result<Arc<ReplaceableProducer>> {
        let mut client = self.client.lock();
        if let Some((_, reason)) = client.current().client().fatal_error() {
            tracing::warn!(reason, "replacing the Kafka producer");
            *client = client.successor()?;
        }
        Ok(client.clone())
    }

    /// Queues the records at once and in order. The future returns their results.
    pub fn send<'a>(
        &self,
        records: impl ExactSizeIterator<Item = Record<'a>>,
    ) -> BoxFuture<'static, Vec<Result<()>>> {
        let sending = self.queue(records);
        Box::pin(async move { sending.results().await })
    }

    pub fn queue<'a>(&self, records: impl ExactSizeIterator<Item = Record<'a>>) -> Sending {
        let count = records.len();
        let reports = Arc::new(Reports {
            batch: self.batches.fetch_add(1, Ordering::Relaxed),
            missing: count.into(),
            has_come: (0..count).map(|_| AtomicBool::new(false)).collect(),
            failures: Mutex::default(),
            complete: Notify::new(),
        });
        let client = self.working_client();
        let batch = client.as_ref().map(|client| client.begin_batch());
        let mut failed_keys = HashSet::new();
        for (index, Record { topic, partition, message, trailer }) in records.enumerate() {
            let queued = match &batch {
                Err(error) => Err(Error::clone(error)),
                Ok(_)
                    if !failed_keys.is_empty()
                        && message.key().is_some_and(|key| failed_keys.contains(key)) =>
                {
                    Err(Error::new(
                        ErrorKind::EarlierSendFailed,
                        "an earlier message with this key was not sent",
                    ))
                }
                Ok(batch) => {
                    let record = BaseRecord {
                        topic,
                        partition,
                        key: message.key().map(|key| &key[..]),
                        payload: message.payload().map(|payload| &payload[..]),
                        timestamp: None,
                        headers: Some(wire::write_headers(message, &trailer)),
                        delivery_opaque: Box::new(Report { reports: reports.clone(), index }),
                    };
                    batch.send(record)
                }
            };
            if let Err(error) = queued {
                failed_keys.extend(message.key());
                reports.add(index, Some(error));
            }
        }
        drop(batch);
        if let Ok(client) = &client {
            self.eager_flush.if_quiet(&client.current());
        }
        Sending { reports, _client: client.ok() }
    }
}
