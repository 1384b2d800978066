//! What one instance has borrowed, and how much more it is asking for. It does no I/O.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::{Duration, Instant};

use ferrybus_core::Error;
use ferrybus_core::adapter::{Delivery, Demand};

/// A poll beside others is not worth a request for fewer messages.
const SMALLEST_POLL: usize = 10;
/// How many retries may wait here for their last moments.
const MOST_WAITING: usize = 4096;
const ERROR_PAUSE: Duration = Duration::from_millis(500);

pub(crate) struct Loan {
    pub feed: usize,
    pub handle: String,
    pub renewed: Instant,
    /// It may be gone already, so a renewal that fails means nothing.
    pub deleting: bool,
}

/// The polls of one queue.
struct Polls {
    limit: usize,
    max_width: usize,
    running: usize,
    requested: usize,
    /// How many may run at once. It grows while they come back full, and is 1 on an idle queue.
    width: usize,
    failed_at: Option<Instant>,
}

pub(crate) struct InFlight {
    pub loans: HashMap<u64, Loan>,
    next_loan: u64,
    ready: VecDeque<Delivery>,
    waiting: BTreeMap<(Instant, u64), Delivery>,
    polls: Vec<Polls>,
    /// Why the subscription cannot go on.
    pub broken: Option<Error>,
}

impl InFlight {
    /// `limits` has the most that one poll of each feed can give, and the most polls at once.
    pub fn new(limits: impl Iterator<Item = (usize, usize)>) -> Self {
        let polls = |(limit, max_width)| Polls {
            limit,
            max_width,
            running: 0,
            requested: 0,
            width: 1,
            failed_at: None,
        };
        let (loans, ready, waiting) = Default::default();
        Self {
            loans,
            next_loan: 0,
            ready,
            waiting,
            polls: limits.map(polls).collect(),
            broken: None,
        }
    }

    pub fn borrow(&mut self, feed: usize, handle: String, now: Instant) -> u64 {
        self.next_loan += 1;
        self.loans.insert(self.next_loan, Loan { feed, handle, renewed: now, deleting: false });
        self.next_loan
    }

    pub fn offer(&mut self, delivery: Delivery, due: Option<Instant>) {
        match due {
            Some(due) => drop(self.waiting.insert((due, delivery.receipt.position()), delivery)),
            None => self.ready.push_back(delivery),
        }
    }

    pub fn take(&mut self, mut demand: Demand, now: Instant) -> Vec<Delivery> {
        while let Some(due) = self.waiting.first_entry().filter(|first| first.key().0 <= now) {
            self.ready.push_back(due.remove());
        }
        let mut deliveries = Vec::with_capacity(demand.messages.min(self.ready.len()));
        while demand.is_open()
            && let Some(delivery) = self.ready.pop_front()
        {
            demand.take(&delivery.message);
            deliveries.push(delivery);
        }
        deliveries
    }

    /// The polls to start now, as a feed and a count. No feed is asked for more than `wanted`.
    pub fn plan_polls(&mut self, wanted: usize, now: Instant) -> Vec<(usize, usize)> {
        let mut plan = Vec::new();
        for (feed, polls) in self.polls.iter_mut().enumerate() {
            let rests = polls.failed_at.is_some_and(|at| now < at + ERROR_PAUSE);
            while !rests && polls.running < polls.width && self.waiting.len() < MOST_WAITING {
                let share = wanted.div_ceil(polls.width).max(SMALLEST_POLL).min(polls.limit);
                let count = share.min(wanted.saturating_sub(polls.requested));
                if polls.running > 0 && count < SMALLEST_POLL {
                    break;
                }
                polls.running += 1;
                polls.requested += count;
                plan.push((feed, count));
            }
        }
        plan
    }

    /// `got` is `None` if the poll failed. Gives whether that ended an outage.
    pub fn polled(&mut self, feed: usize, asked: usize, got: Option<usize>, now: Instant) -> bool {
        let polls = &mut self.polls[feed];
        polls.running -= 1;
        polls.requested -= asked;
        polls.width = match got {
            Some(got) if 2 * got >= asked.min(2 * SMALLEST_POLL) => {
                polls.max_width.min(polls.width + 1)
            }
            Some(1..) => polls.width,
            _ => polls.width.div_ceil(2),
        };
        let had_failed = std::mem::replace(&mut polls.failed_at, got.is_none().then_some(now));
        had_failed.is_some() && self.polls.iter().all(|polls| polls.failed_at.is_none())
    }

    /// When to look again, if no poll ends before.
    pub fn alarm(&self, now: Instant) -> Instant {
        let due = self.waiting.keys().next().map(|(due, _)| *due);
        due.into_iter().fold(now + ERROR_PAUSE, Instant::min)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn polls_multiply_on_a_backlog_within_the_demand_and_fall_to_one_when_idle() {
        let (mut in_flight, now) = (InFlight::new([(10, 32)].into_iter()), Instant::now());
        let mut round = |full: bool| {
            let plan = in_flight.plan_polls(95, now);
            for (feed, count) in &plan {
                in_flight.polled(*feed, *count, Some(if full { *count } else { 0 }), now);
            }
            plan.iter().map(|(_, count)| count).sum::<usize>()
        };
        let asked = [true, true, true, true, true, false, false].map(&mut round);
        assert_eq!(asked, [10, 20, 40, 80, 90, 90, 10]);
    }

    #[test]
    fn a_feed_rests_after_an_error_and_its_next_answer_ends_the_outage() {
        let (mut in_flight, now) = (InFlight::new([(10, 32)].into_iter()), Instant::now());
        assert_eq!(in_flight.plan_polls(1, now), [(0, 1)]);
        assert!(!in_flight.polled(0, 1, None, now));
        assert_eq!(in_flight.plan_polls(1, now), []);
        assert_eq!(in_flight.plan_polls(1, in_flight.alarm(now)), [(0, 1)]);
        assert!(in_flight.polled(0, 1, Some(0), now));
    }
}
