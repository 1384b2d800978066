use std::time::Duration;

use tokio::time::Instant;

use crate::consumer::settings::Rate;

/// Timers are no finer than a millisecond, so a limiter that is this late may catch up.
const SLACK: Duration = Duration::from_millis(5);

/// Spaces the starts of handlers evenly. Idle time earns no burst.
pub(super) struct RateLimiter {
    rate: Option<Rate>,
    free_at: Instant,
}

impl RateLimiter {
    pub fn new(rate: Option<Rate>, now: Instant) -> Self {
        Self { rate, free_at: now }
    }

    /// When the next call may start, if that is not now.
    #[inline]
    pub fn wait_until(&self, now: Instant) -> Option<Instant> {
        self.rate.map(|_| self.free_at).filter(|free_at| *free_at > now)
    }

    pub fn largest_batch(&self) -> usize {
        self.rate.map_or(usize::MAX, |rate| rate.messages as usize)
    }

    /// The time between two messages.
    pub fn interval(&self) -> Duration {
        self.rate.map_or(Duration::ZERO, |rate| rate.per / rate.messages)
    }

    #[inline]
    pub fn take(&mut self, messages: usize, now: Instant) {
        if let Some(rate) = self.rate {
            let from = if now - self.free_at > SLACK { now } else { self.free_at };
            self.free_at = from + rate.per * messages as u32 / rate.messages;
        }
    }
}
