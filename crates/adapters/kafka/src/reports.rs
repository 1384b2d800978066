//! Delivery reports, which librdkafka's thread writes and a sender waits for.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use bytes::Bytes;
use ferrybus_core::Error;
use parking_lot::Mutex;
use tokio::sync::Notify;

/// The delivery reports of one batch.
pub(crate) struct Reports {
    pub missing: AtomicUsize,
    pub has_come: Vec<AtomicBool>,
    pub failures: Mutex<HashMap<usize, Error>>,
    pub complete: Notify,
}

impl Reports {
    pub fn new(count: usize) -> Arc<Self> {
        Arc::new(Self {
            missing: count.into(),
            has_come: (0..count).map(|_| AtomicBool::new(false)).collect(),
            failures: Mutex::default(),
            complete: Notify::new(),
        })
    }

    /// Returns whether that was the last.
    pub fn add(&self, index: usize, failure: Option<Error>) -> bool {
        if let Some(error) = failure {
            self.failures.lock().insert(index, error);
        }
        self.has_come[index].store(true, Ordering::Release);
        let is_last = self.missing.fetch_sub(1, Ordering::AcqRel) == 1;
        if is_last {
            self.complete.notify_one();
        }
        is_last
    }
}

/// The batches that still lack a report. Records are numbered in the order in which they were
/// queued, and a report carries only that number, so it needs no allocation.
#[derive(Default)]
pub(crate) struct Unreported(Mutex<Batches>);

#[derive(Default)]
struct Batches {
    next_number: u64,
    /// By the number of the first record.
    open: BTreeMap<u64, Batch>,
}

struct Batch {
    topic: String,
    reports: Arc<Reports>,
    /// librdkafka reads these in place until their reports have come.
    _payloads: Vec<Bytes>,
}

impl Unreported {
    /// Returns the number of the batch's first record. Each record must then be reported once.
    pub fn open(&self, topic: &str, reports: &Arc<Reports>, payloads: Vec<Bytes>) -> u64 {
        let mut batches = self.0.lock();
        let (first, count) = (batches.next_number, reports.has_come.len() as u64);
        batches.next_number += count;
        if count > 0 {
            batches.open.insert(
                first,
                Batch { topic: topic.to_owned(), reports: reports.clone(), _payloads: payloads },
            );
        }
        first
    }

    /// How many records lack a report, in the batches that begin with this topic.
    pub fn count(&self, topic: &str) -> usize {
        let batches = self.0.lock();
        let of_topic = batches.open.values().filter(|batch| batch.topic == topic);
        of_topic.map(|batch| batch.reports.missing.load(Ordering::Relaxed)).sum()
    }

    /// A pointer carries the number, and may have only its lower half.
    pub fn widen(&self, number: usize) -> u64 {
        self.0.lock().widen(number)
    }

    pub fn report(&self, number: usize, failure: Option<Error>) {
        let mut batches = self.0.lock();
        let number = batches.widen(number);
        let Some((&first, batch)) = batches.open.range(..=number).next_back() else { return };
        if batch.reports.add((number - first) as usize, failure) {
            let finished = batches.open.remove(&first);
            drop(batches);
            drop(finished);
        }
    }
}

impl Batches {
    fn widen(&self, number: usize) -> u64 {
        self.next_number - (self.next_number as usize).wrapping_sub(number) as u64
    }
}
