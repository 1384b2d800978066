//! Delivery reports, which librdkafka's thread writes and a sender waits for.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use ferrybus_core::Error;
use parking_lot::Mutex;
use tokio::sync::Notify;

/// The delivery reports of one batch.
pub(crate) struct Reports {
    /// How many batches the producer was given before this one.
    pub batch: u64,
    pub missing: AtomicUsize,
    pub has_come: Vec<AtomicBool>,
    pub failures: Mutex<HashMap<usize, Error>>,
    pub complete: Notify,
}

impl Reports {
    pub fn add(&self, index: usize, failure: Option<Error>) {
        if let Some(error) = failure {
            self.failures.lock().insert(index, error);
        }
        self.has_come[index].store(true, Ordering::Release);
        if self.missing.fetch_sub(1, Ordering::AcqRel) == 1 {
            self.complete.notify_one();
        }
    }
}

/// Where one record's result goes.
pub(crate) struct Report {
    pub reports: Arc<Reports>,
    pub index: usize,
}

impl Report {
    /// It sorts records in the order in which they were queued.
    pub fn place(&self) -> (u64, usize) {
        (self.reports.batch, self.index)
    }

    pub fn finish(self, failure: Option<Error>) {
        self.reports.add(self.index, failure);
    }
}
