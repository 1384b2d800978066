//! How far the group that stores a saga's events is behind. A wait's deadline is held back by as
//! much, so that it overtakes no event that reached the broker in time.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use ferrybus_runtime::{Bus, GroupStatus};
use tokio::time::{Instant, timeout};

use crate::saga::plan::Plan;
use crate::saga::wire;

const CHECK_PERIOD: Duration = Duration::from_millis(500);
const IDLE_CHECK: Duration = Duration::from_millis(100);
/// A busy queue may never be seen empty. Where its age is unknown, deadlines wait at most so long.
const LONGEST_GUESS: Duration = Duration::from_secs(600);

pub(super) struct Lag<'a> {
    bus: &'a Bus,
    group: String,
    topics: Vec<Progress>,
    checked_at: Option<Instant>,
}

#[derive(Default)]
struct Progress {
    topic: &'static str,
    /// When it was last looked at, and how far it was behind then.
    known: Option<(Instant, Duration)>,
    /// Since when each look has left that unknown.
    unknown_since: Option<Instant>,
}

impl Progress {
    fn note(&mut self, lag: Option<Duration>, now: Instant) {
        let since = *self.unknown_since.get_or_insert(now);
        if let Some(lag) = lag {
            (self.known, self.unknown_since) = (Some((now, lag)), None);
        } else if now - since > LONGEST_GUESS {
            self.known = Some((now, LONGEST_GUESS));
        }
    }

    fn lag(&self, now: Instant) -> Duration {
        self.known.map_or(Duration::MAX, |(at, lag)| lag.saturating_add(now - at))
    }
}

impl<'a> Lag<'a> {
    pub fn new(bus: &'a Bus, plans: &[Arc<Plan>]) -> Self {
        let topics =
            BTreeSet::from_iter(plans.iter().flat_map(|it| it.awaited()).map(|it| it.topic.name()));
        let topics = topics.into_iter().map(|topic| Progress { topic, ..Progress::default() });
        Self {
            bus,
            group: wire::event_group_of(plans[0].name),
            topics: topics.collect(),
            checked_at: None,
        }
    }

    /// Every event that reached the broker more than this long ago has been stored.
    pub fn known(&self) -> Duration {
        let now = Instant::now();
        self.topics.iter().map(|topic| topic.lag(now)).max().unwrap_or_default()
    }

    /// A count may cost money, so this is only for when a deadline is held back.
    /// `idle` ends once this process holds no event, which a backlog may leave out.
    pub async fn check(&mut self, idle: impl Future) {
        if self.checked_at.is_some_and(|at| at.elapsed() < CHECK_PERIOD) {
            return;
        }
        let (asked_at, mut lags) = (Instant::now(), Vec::new());
        // RabbitMQ's backlog leaves out what consumers hold.
        let mut counts_held = self.bus.capabilities().system != "rabbitmq";
        for progress in &self.topics {
            let status = self.bus.group_status(progress.topic, &self.group).await;
            counts_held &= status.as_ref().is_ok_and(|it| it.counts.backlog.is_some());
            let lag = match status {
                Ok(GroupStatus { oldest: Some(time), .. }) => {
                    Some(time.elapsed().unwrap_or_default())
                }
                Ok(status) if status.counts.backlog > Some(0) => None,
                Err(error) if error.is_temporary() => None,
                // Nothing waits, or this broker or this login will never tell.
                _ => Some(Duration::ZERO),
            };
            lags.push(lag);
        }
        let trusts_zero = counts_held || timeout(IDLE_CHECK, idle).await.is_ok();
        for (progress, lag) in self.topics.iter_mut().zip(lags) {
            progress.note(lag.filter(|lag| trusts_zero || !lag.is_zero()), asked_at);
        }
        self.checked_at = Some(Instant::now());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_backlog_of_unknown_age_holds_deadlines_back_up_to_a_bound() {
        let (mut progress, start, seconds) =
            (Progress::default(), Instant::now(), Duration::from_secs);
        progress.note(None, start);
        assert_eq!(progress.lag(start), Duration::MAX);
        progress.note(Some(seconds(5)), start + seconds(1));
        progress.note(None, start + seconds(9000));
        assert_eq!(progress.lag(start + seconds(9001)), seconds(9005));
        progress.note(None, start + seconds(9601));
        assert_eq!(progress.lag(start + seconds(9601)), LONGEST_GUESS);
    }
}
