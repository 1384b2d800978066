//! The retries of one rung that have been fetched and are not yet due.
//!
//! A record in librdkafka's queue keeps its whole fetch response alive, which may be megabytes of
//! other partitions. So waiting retries are copied out, and their partition pauses at a bound.

use std::collections::VecDeque;
use std::time::Instant;

use ferrybus_core::adapter::Delivery;

const MOST_BYTES: usize = 1 << 20;
/// Roughly what a delivery and its failure record take beside the message.
const OVERHEAD_BYTES: usize = 512;

#[derive(Default)]
pub(crate) struct Waiting {
    retries: VecDeque<(Delivery, Instant)>,
    bytes: usize,
}

impl Waiting {
    pub fn push(&mut self, delivery: Delivery, due: Instant) {
        self.bytes += delivery.message.size() + OVERHEAD_BYTES;
        self.retries.push_back((delivery, due));
    }

    pub fn take_due(&mut self, now: Instant) -> Option<Delivery> {
        let (delivery, _) = self.retries.pop_front_if(|(_, due)| *due <= now)?;
        self.bytes -= delivery.message.size() + OVERHEAD_BYTES;
        Some(delivery)
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.retries.front().map(|(_, due)| *due)
    }

    pub fn is_full(&self) -> bool {
        self.bytes >= MOST_BYTES
    }

    /// A pause discards what was prefetched, so fetching resumes only when it is worth that.
    pub fn is_low(&self) -> bool {
        self.bytes < MOST_BYTES / 2
    }
}
