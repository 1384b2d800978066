//! When an instance leaves its group, so that others get the messages that it cannot handle.
//!
//! At first it leaves soon and briefly. If such messages keep coming, they may be passing from one old
//! instance to the next, or a rollback may have left nobody to take them. So from then on all old
//! instances leave together, once a minute by the wall clock, and work for the rest of it.

use std::time::Duration;

use tokio::time::Instant;

pub(super) const SHORTEST_STAY: Duration = Duration::from_secs(1);
/// It outlasts a rebalance.
const SHORTEST_ABSENCE: Duration = Duration::from_secs(4);
/// For how long an instance goes by itself.
const ALONE_FOR: Duration = Duration::from_secs(30);
const PERIOD: Duration = Duration::from_secs(60);
/// The part of each period in which an instance leaves as soon as it gets such a message.
const WINDOW: Duration = Duration::from_secs(12);
/// After this long with no such message, the next one starts afresh.
pub(super) const STREAK_GAP: Duration = Duration::from_secs(120);

pub(super) struct HandOver {
    /// One moment, and the wall clock's time at it.
    clock: (Instant, Duration),
    /// When the present run of such messages began, and when the latest was.
    streak: Option<(Instant, Instant)>,
    leave_at: Option<Instant>,
    /// Once it should leave, the earliest time to return.
    pub until: Option<Instant>,
}

impl HandOver {
    pub fn new(now: Instant, since_epoch: Duration) -> Self {
        Self { clock: (now, since_epoch), streak: None, leave_at: None, until: None }
    }

    /// Notes a message that no other instance can get while this one is subscribed.
    pub fn holding_up(&mut self, now: Instant) {
        let streak = self.streak.filter(|(_, latest)| now - *latest < STREAK_GAP);
        let began = streak.map_or(now, |(began, _)| began);
        self.streak = Some((began, now));
        let absence = if now - began < ALONE_FOR {
            let stay = ((now - began) / 2).max(SHORTEST_STAY);
            (now >= *self.leave_at.get_or_insert(now + stay)).then_some(Duration::ZERO)
        } else {
            let wall_clock = self.clock.1 + (now - self.clock.0);
            let phase = Duration::from_millis((wall_clock.as_millis() % PERIOD.as_millis()) as u64);
            WINDOW.checked_sub(phase)
        };
        self.until = self.until.or(absence.map(|rest| now + rest + SHORTEST_ABSENCE));
    }

    /// Forgets the subscription that has ended.
    pub fn reset(&mut self) {
        (self.leave_at, self.until) = (None, None);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The seconds in which an instance is away, if it always has such a message from `first` on.
    fn absences(first: u64) -> Vec<u64> {
        let start = Instant::now();
        let mut hand_over = HandOver::new(start, 1000 * PERIOD);
        let is_away = |second: &u64| {
            let now = start + Duration::from_secs(*second);
            if hand_over.until.is_some_and(|until| now >= until) {
                hand_over.reset();
            }
            hand_over.holding_up(now);
            hand_over.until.is_some()
        };
        (first..180).filter(is_away).collect()
    }

    #[test]
    fn old_instances_leave_soon_at_first_and_later_all_together() {
        for first in [0, 7, 23, 50] {
            let away = absences(first);
            assert_eq!(away[0], first + 1);
            assert_eq!(away[away.partition_point(|it| *it < 100)..], Vec::from_iter(120..136));
        }
    }
}
