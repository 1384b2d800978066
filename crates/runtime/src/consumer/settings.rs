use std::time::Duration;

use ferrybus_core::adapter::Capabilities;
use ferrybus_core::{Error, ErrorKind, Result, RetryPolicy};

const MAX_WINDOW: usize = 65_535;
const A_DAY: Duration = Duration::from_secs(24 * 3600);

/// What a group does with an event whose type none of its instances has a handler for.
///
/// Under either policy, a message with no type, or an unknown version of a handled type, is
/// dead-lettered: it may well have been meant for this group. With no policy set, events are skipped,
/// but dead-lettered where the group's records cannot tell what other instances handle.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Unhandled {
    /// Acknowledge it, and count it in `ferrybus.skipped`. A topic can then gain new events freely.
    #[default]
    Skip,
    /// Dead-letter it.
    DeadLetter,
}

/// When a batch is handed over: at `size` messages, or once the first has waited for `wait`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Batching {
    pub size: usize,
    pub wait: Duration,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Rate {
    pub messages: u32,
    pub per: Duration,
}

#[derive(Clone, Debug)]
pub(super) struct Settings {
    pub concurrency: usize,
    pub prefetch: Option<usize>,
    pub prefetch_bytes: usize,
    pub largest_batch: usize,
    pub retry: RetryPolicy,
    pub handler_timeout: Duration,
    pub shutdown_timeout: Duration,
    pub max_messages: Option<usize>,
    /// `None` unless the program chose.
    pub unhandled: Option<Unhandled>,
    pub unhandled_timeout: Duration,
    pub has_breaker: bool,
    pub max_pause: Duration,
    pub rate: Option<Rate>,
    pub is_broadcast: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            concurrency: 16,
            prefetch: None,
            prefetch_bytes: 32 << 20,
            largest_batch: 1,
            retry: RetryPolicy::new(),
            handler_timeout: Duration::from_secs(300),
            shutdown_timeout: Duration::from_secs(20),
            max_messages: None,
            unhandled: None,
            unhandled_timeout: Duration::from_secs(15 * 60),
            has_breaker: true,
            max_pause: Duration::from_secs(3600),
            rate: None,
            is_broadcast: false,
        }
    }
}

impl Settings {
    pub fn prefetch(&self) -> usize {
        let ample = self.concurrency.max(self.largest_batch).saturating_mul(2);
        self.prefetch.unwrap_or(ample.clamp(1024, MAX_WINDOW))
    }

    /// `None` if the consumer never pauses by itself.
    pub fn max_pause(&self) -> Option<Duration> {
        Some(self.max_pause).filter(|longest| self.has_breaker && !longest.is_zero())
    }

    /// How long a message may be held before the consumer gives everything back. The handlers that
    /// are running then must still end before the broker's ceiling.
    pub fn longest_hold(&self, broker: &Capabilities) -> Option<Duration> {
        broker.max_hold.map(|ceiling| ceiling.mul_f64(0.9).saturating_sub(self.handler_timeout))
    }

    pub fn check(
        &self,
        broker: &Capabilities,
        batches: impl Iterator<Item = Batching>,
    ) -> Result<()> {
        let refuse = |problem: String| Err(Error::new(ErrorKind::Config, problem));
        self.retry.validate()?;
        for (name, value) in [("concurrency", self.concurrency), ("prefetch", self.prefetch())] {
            if !(1..=MAX_WINDOW).contains(&value) {
                return refuse(format!("{name} must be from 1 to {MAX_WINDOW}, not {value}"));
            }
        }
        if self.prefetch_bytes == 0 || self.handler_timeout.is_zero() {
            return refuse("prefetch_bytes and handler_timeout must be more than zero".to_owned());
        }
        if self.rate.is_some_and(|it| it.messages == 0 || it.per.is_zero() || it.per > A_DAY) {
            return refuse(
                "a rate limit needs 1 message or more, in a time from 1 ns to a day".to_owned(),
            );
        }
        if let Some(ceiling) = broker.max_hold.filter(|ceiling| self.handler_timeout > *ceiling / 2)
        {
            return refuse(format!(
                "handler_timeout must be at most {:?}: {} takes a message back after {ceiling:?}",
                ceiling / 2,
                broker.system,
            ));
        }
        let longest_wait =
            self.longest_hold(broker).unwrap_or(Duration::MAX).min(Duration::from_secs(3600)) / 2;
        for Batching { size, wait } in batches {
            if !(1..=self.prefetch()).contains(&size) {
                return refuse(format!(
                    "a batch's size must be from 1 to the prefetch of {}",
                    self.prefetch()
                ));
            } else if wait > longest_wait {
                return refuse(format!("a batch may wait for at most {longest_wait:?}"));
            }
        }
        Ok(())
    }
}
