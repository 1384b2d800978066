use std::time::Duration;

use ferrybus_core::adapter::Demand;
use tokio::time::Instant;

use crate::consumer::settings::Settings;

/// The consumer fetches about as much as its handlers finish in this time.
const HORIZON: Duration = Duration::from_millis(250);

/// Decides how much to fetch. Slow handlers fetch little, and leave the rest to other instances.
pub(super) struct Window {
    max_messages: usize,
    max_bytes: usize,
    bytes: usize,
    /// Enough runnable messages for every worker and every batch.
    pub floor: usize,
    period_end: Instant,
    finished_before: usize,
    finished_now: usize,
}

impl Window {
    pub fn new(settings: &Settings, batch_sizes: usize, now: Instant) -> Self {
        Self {
            max_messages: settings.prefetch(),
            max_bytes: settings.prefetch_bytes,
            bytes: 0,
            floor: settings.concurrency.max(2 * batch_sizes),
            period_end: now + HORIZON,
            finished_before: 0,
            finished_now: 0,
        }
    }

    pub fn add(&mut self, bytes: usize) {
        self.bytes += bytes;
    }

    pub fn remove(&mut self, bytes: usize) {
        self.bytes -= bytes;
    }

    pub fn finished(&mut self, count: usize, now: Instant) {
        if now >= self.period_end {
            (self.period_end, self.finished_before, self.finished_now) =
                (now + HORIZON, self.finished_now, 0);
        }
        self.finished_now += count;
    }

    /// What to ask for. It waits for room for a good-sized fetch, unless workers would stand idle.
    pub fn demand(&self, held: usize, runnable: usize) -> Option<Demand> {
        let target =
            self.floor.max(self.finished_before).max(self.finished_now).min(self.max_messages);
        let room = self.max_messages.saturating_sub(held).min(target.saturating_sub(runnable));
        let demand = Demand::new(room, self.max_bytes.saturating_sub(self.bytes));
        (demand.is_open() && (2 * room >= target || 2 * runnable < self.floor)).then_some(demand)
    }
}
