use std::ops::{AddAssign, SubAssign};
use std::time::Duration;

use ferrybus_core::adapter::Demand;
use tokio::time::Instant;

use super::message::InFlight;
use crate::consumer::settings::Settings;

/// The consumer fetches about as much as its handlers finish in this time.
const HORIZON: Duration = Duration::from_millis(250);

/// An amount of messages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Load {
    pub messages: usize,
    pub bytes: usize,
}

impl Load {
    pub fn of(message: &InFlight) -> Self {
        Self { messages: 1, bytes: message.size() }
    }

    pub fn is_below(self, limit: Self) -> bool {
        self.messages < limit.messages && self.bytes < limit.bytes
    }
}

impl AddAssign for Load {
    fn add_assign(&mut self, more: Self) {
        self.messages += more.messages;
        self.bytes += more.bytes;
    }
}

impl SubAssign for Load {
    fn sub_assign(&mut self, less: Self) {
        self.messages -= less.messages;
        self.bytes -= less.bytes;
    }
}

/// Decides how much to fetch. Slow handlers fetch little, and leave the rest to other instances.
pub(super) struct Window {
    pub limit: Load,
    /// What is in the in-flight table.
    pub held: Load,
    /// Enough runnable messages for every worker and every batch.
    pub floor: usize,
    period_end: Instant,
    finished_before: usize,
    finished_now: usize,
}

impl Window {
    pub fn new(settings: &Settings, batch_sizes: usize, now: Instant) -> Self {
        Self {
            limit: Load { messages: settings.prefetch(), bytes: settings.prefetch_bytes },
            held: Load::default(),
            floor: settings.concurrency.max(2 * batch_sizes),
            period_end: now + HORIZON,
            finished_before: 0,
            finished_now: 0,
        }
    }

    pub fn finished(&mut self, count: usize, now: Instant) {
        if now >= self.period_end {
            (self.period_end, self.finished_before, self.finished_now) =
                (now + HORIZON, self.finished_now, 0);
        }
        self.finished_now += count;
    }

    /// `elsewhere` is in memory too, outside the table.
    pub fn is_half_full(&self, mut elsewhere: Load) -> bool {
        elsewhere += self.held;
        !Load { messages: 2 * elsewhere.messages, bytes: 2 * elsewhere.bytes }.is_below(self.limit)
    }

    /// What to ask for. It waits for room for a good-sized fetch, unless workers would stand idle.
    #[inline]
    pub fn demand(&self, runnable: usize, mut elsewhere: Load, doublings: u32) -> Option<Demand> {
        elsewhere += self.held;
        let least = self.floor << doublings.min(10);
        let target =
            least.max(self.finished_before).max(self.finished_now).min(self.limit.messages);
        let free = self.limit.messages.saturating_sub(elsewhere.messages);
        let room = free.min(target.saturating_sub(runnable));
        let demand = Demand::new(room, self.limit.bytes.saturating_sub(elsewhere.bytes));
        (demand.is_open() && (2 * room >= target || 2 * runnable < least)).then_some(demand)
    }
}
