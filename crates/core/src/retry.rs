use std::time::Duration;

use crate::{Error, ErrorKind, Result};

/// How often a failing message is tried, and how long it waits in between.
///
/// The default is 4 attempts in all. Waits start at 1 s and double up to 5 min, each ±25 %.
#[derive(Clone, Debug, PartialEq)]
pub struct RetryPolicy {
    attempts: u32,
    backoff: Duration,
    max_backoff: Option<Duration>,
    multiplier: f64,
    jitter: f64,
}

impl Default for RetryPolicy {
    fn default() -> Self {
        Self::new()
    }
}

impl RetryPolicy {
    /// The longest wait before a retry. A longer one that a handler asks for is cut to this.
    pub const LONGEST_DELAY: Duration = Duration::from_secs(365 * 24 * 3600);

    /// The default policy.
    pub const fn new() -> Self {
        Self {
            attempts: 4,
            backoff: Duration::from_secs(1),
            max_backoff: None,
            multiplier: 2.0,
            jitter: 0.25,
        }
    }

    /// Sets the number of attempts, the first included. With 1 there are no retries.
    #[must_use]
    pub const fn attempts(mut self, attempts: u32) -> Self {
        self.attempts = attempts;
        self
    }

    /// Sets the wait after the first failure.
    #[must_use]
    pub const fn backoff(mut self, backoff: Duration) -> Self {
        self.backoff = backoff;
        self
    }

    /// Sets where the wait stops growing: by default 5 min, or the first wait if that is longer.
    #[must_use]
    pub const fn max_backoff(mut self, max_backoff: Duration) -> Self {
        self.max_backoff = Some(max_backoff);
        self
    }

    /// Sets how much longer each wait is than the one before. With 1.0 they are all the same.
    #[must_use]
    pub const fn multiplier(mut self, multiplier: f64) -> Self {
        self.multiplier = multiplier;
        self
    }

    /// Sets the fraction, from 0.0 to 1.0, by which a wait is randomly shorter or longer.
    #[must_use]
    pub const fn jitter(mut self, jitter: f64) -> Self {
        self.jitter = jitter;
        self
    }

    /// The wait after this many failed attempts, or `None` if they were the last.
    pub fn delay_after(&self, failures: u32) -> Option<Duration> {
        if failures >= self.attempts {
            return None;
        }
        let cap = self.max_backoff.unwrap_or(self.backoff.max(Duration::from_secs(300)));
        let growth = self.multiplier.powf(f64::from(failures.saturating_sub(1))).min(f64::MAX);
        let nominal = (self.backoff.as_secs_f64() * growth).min(cap.as_secs_f64());
        let seconds = nominal * (1.0 + self.jitter * (2.0 * fastrand::f64() - 1.0));
        Some(Duration::try_from_secs_f64(seconds).unwrap_or(cap).min(Self::LONGEST_DELAY))
    }

    /// Checks the settings.
    pub fn validate(&self) -> Result<()> {
        let problem = if self.attempts == 0 {
            "attempts must be 1 or more"
        } else if !(1.0..f64::INFINITY).contains(&self.multiplier) {
            "the multiplier must be 1.0 or more"
        } else if !(0.0..=1.0).contains(&self.jitter) {
            "jitter must be from 0.0 to 1.0"
        } else if self.backoff > Self::LONGEST_DELAY {
            "the backoff must be 365 days or less"
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorKind::Config, format!("bad retry policy: {problem}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_doubles_from_one_second_for_four_attempts() {
        let policy = RetryPolicy::new().jitter(0.0);
        let delays: Vec<_> =
            (1..=4).map(|n| policy.delay_after(n).map(|delay| delay.as_secs())).collect();
        assert_eq!(delays, [Some(1), Some(2), Some(4), None]);
    }

    #[test]
    fn the_wait_is_capped_however_many_attempts_failed() {
        let policy = RetryPolicy::new().attempts(u32::MAX).jitter(0.0);
        assert_eq!(policy.delay_after(1_000_000), Some(Duration::from_secs(300)));
        assert_eq!(policy.backoff(Duration::ZERO).delay_after(1_000_000), Some(Duration::ZERO));
    }

    #[test]
    fn jitter_spreads_a_quarter_each_way() {
        fastrand::seed(7);
        let delays: Vec<_> = (0..2000).filter_map(|_| RetryPolicy::new().delay_after(1)).collect();
        assert!((750..760).contains(&delays.iter().min().unwrap().as_millis()));
        assert!((1240..=1250).contains(&delays.iter().max().unwrap().as_millis()));
    }
}
