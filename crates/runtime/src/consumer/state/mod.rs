//! Every unfinished message of one consumer, and what happens to it next.
//!
//! It takes events and the time as arguments, and says what to do. It reads no clock, draws no
//! random number and does no I/O.

mod acks;
mod backlogs;
mod breaker;
mod clock;
mod decoding;
mod events;
mod failures;
mod hand_over;
mod isolation;
mod keys;
mod message;
mod rate;
mod ready;
mod remembered;
mod settlements;
#[cfg(test)]
mod tests;
mod unhandled;
mod window;

use std::collections::{BTreeSet, VecDeque};
use std::time::{Duration, SystemTime};

use ferrybus_core::adapter::{Acknowledgement, Capabilities, Delays, Demand, LeaseState, Receipt};
use slab::Slab;
use tokio::time::Instant;

use self::backlogs::Backlogs;
pub(super) use self::backlogs::{BacklogStep, LONG_BLOCKED};
use self::breaker::Breaker;
pub(super) use self::clock::Clock;
pub(super) use self::events::{
    Arrival, Cause, Decoded, Failure, Job, LongBlocked, Need, Notice, Outcome, Suspected,
};
use self::isolation::Isolation;
pub(super) use self::isolation::{CrashStep, NoteChange};
use self::keys::KeyScheduler;
pub(super) use self::message::Slot;
use self::message::{Consequence, InFlight, Key, Phase};
use self::rate::RateLimiter;
use self::ready::ReadyLines;
use self::remembered::Remembered;
pub(super) use self::settlements::Rejection;
use self::settlements::Settlements;
use self::unhandled::Deferrals;
pub(super) use self::unhandled::Snapshot;
use self::window::{Load, Window};
use super::routes::{Destination, Routes};
use super::settings::Settings;
use crate::Incoming;

pub(super) struct ConsumerState {
    /// The in-flight table. Each message in it is also in the one list that its phase has.
    messages: Slab<InFlight>,
    keys: KeyScheduler<Key>,
    /// Messages that have their key's turn, and that no codec has taken yet.
    encoded: VecDeque<Slot>,
    ready: ReadyLines,
    delayed: BTreeSet<(Instant, Slot)>,
    last_attempts: VecDeque<Slot>,
    paused: VecDeque<Slot>,
    pub deferrals: Deferrals,
    pub settlements: Settlements,
    pub notices: Vec<Notice>,
    backlogs: Backlogs,
    isolation: Isolation,
    breaker: Breaker,
    rate: RateLimiter,
    remembered: Remembered,
    window: Window,
    delays: Delays,
    /// Whether the broker can store a retry for this consumer.
    has_stored_retries: bool,
    acknowledgement: Acknowledgement,
    /// How many calls are running.
    running: usize,
    /// How many more messages may finish, less those that are running.
    quota: usize,
    is_paused_on_request: bool,
    is_draining: bool,
    now: Instant,
    clock: Clock,
    /// When the clock task will next wake by itself.
    alarm: Option<Instant>,
    last_active: Instant,
    /// Retries that this instance stored in the broker and has not seen again, and when the last is overdue.
    retries_away: (usize, Instant),
}

impl ConsumerState {
    /// `jitter` is a random part of a second.
    pub fn new(
        settings: &Settings,
        broker: &Capabilities,
        routes: &Routes,
        clock: Clock,
        jitter: Duration,
    ) -> Self {
        let now = clock.instant;
        let ready = ReadyLines::new(routes.routes.iter().map(|route| route.batching));
        Self {
            messages: Slab::new(),
            keys: KeyScheduler::new(),
            window: Window::new(settings, ready.batch_sizes(), now),
            encoded: VecDeque::new(),
            ready,
            delayed: BTreeSet::new(),
            last_attempts: VecDeque::new(),
            paused: VecDeque::new(),
            deferrals: Deferrals::new(settings, broker.acknowledgement, routes.topics.len(), clock),
            settlements: Settlements::new(settings.prefetch()),
            notices: Vec::new(),
            backlogs: Backlogs::default(),
            isolation: Isolation::new(broker.counts_deliveries, jitter, now),
            breaker: Breaker::new(settings.max_pause(), now),
            rate: RateLimiter::new(settings.rate, now),
            remembered: Remembered::new(broker),
            delays: broker.delays,
            has_stored_retries: !settings.is_broadcast,
            acknowledgement: broker.acknowledgement,
            running: 0,
            quota: settings.max_messages.unwrap_or(usize::MAX),
            is_paused_on_request: false,
            is_draining: false,
            now,
            clock,
            alarm: None,
            last_active: now,
            retries_away: (0, now),
        }
    }

    #[inline]
    pub fn meets(&self, need: Need) -> bool {
        match need {
            Need::Job => self.has_job(),
            Need::NoneRunning => self.running == 0,
            Need::Room => self.demand().is_some(),
            Need::Acks => !self.settlements.acks.is_empty(),
            Need::ManyAcks => self.settlements.has_many_acks(),
            Need::Retries => !self.settlements.retries.is_empty(),
            Need::Burials => !self.settlements.burials.is_empty(),
            Need::Releases => !self.settlements.releases.is_empty(),
            Need::EarlierAlarm => {
                self.next_alarm().is_some_and(|next| self.alarm.is_none_or(|alarm| next < alarm))
            }
            Need::AllReported => self.settlements.is_empty(),
            Need::QuotaReached => {
                self.quota == 0 && self.running == 0 && self.last_attempts.is_empty()
            }
            Need::Verdicts => self.deferrals.has_work(),
            Need::HandOver => self.deferrals.away_until().is_some(),
            Need::CrashStep => self.has_crash_step(),
            Need::BacklogStep => self.has_backlog_step(),
            Need::Notices => !self.notices.is_empty(),
            Need::Decoding => !self.encoded.is_empty() && !self.is_draining,
        }
    }

    #[inline]
    fn may_start_any(&self) -> bool {
        !self.is_draining
            && !self.is_paused_on_request
            && self.quota > 0
            && self.rate.wait_until(self.now).is_none()
    }

    #[inline]
    fn has_job(&self) -> bool {
        if !self.may_start_any() {
            false
        } else if self.isolation.holds_others() {
            self.isolation.has_granted()
        } else if self.breaker.is_open() {
            let has_untried = self.ready.newest().is_some_and(|it| self.messages[it].is_untried());
            (self.ready.len() > 0 || !self.paused.is_empty())
                && self.breaker.wants_probe(has_untried, self.now)
        } else {
            self.ready.is_due(self.now)
        }
    }

    pub fn set_paused(&mut self, is_paused: bool, now: Instant) {
        self.touch(now);
        self.backlogs.review_soon(self.now);
        if is_paused {
            self.isolation.abandon_waiting_turn();
        }
        self.is_paused_on_request = is_paused;
    }

    /// How many messages keep every worker and every batch supplied.
    pub fn appetite(&self) -> usize {
        self.window.floor
    }

    #[inline]
    pub fn demand(&self) -> Option<Demand> {
        if self.is_paused_on_request || self.settlements.is_clogged() {
            return None;
        }
        let runnable = self.ready.len() + self.encoded.len() + self.isolation.unlisted();
        // Each failed probe looks twice as far ahead, for the end of a run of poison messages.
        self.window.demand(runnable, self.backlogs.in_memory, self.breaker.failed_probes())
    }

    /// The time may come from tasks that read it in another order than they report it.
    #[inline]
    fn advance(&mut self, now: Instant) {
        self.now = self.now.max(now);
    }

    /// Notes that the consumer had something to do at this time.
    #[inline]
    pub fn touch(&mut self, now: Instant) {
        self.advance(now);
        self.last_active = self.now;
    }

    /// Follows the wall clock, which may be set at any time.
    pub fn set_clock(&mut self, instant: Instant, wall: SystemTime) {
        self.advance(instant);
        self.clock = Clock { instant, wall };
    }

    fn wall(&self) -> SystemTime {
        self.clock.wall_at(self.now)
    }

    /// Keeps the consumer from counting as idle while it is away from its group.
    pub fn absent_until(&mut self, back: Instant) {
        self.last_active = back;
    }

    pub fn admit(&mut self, arrival: Arrival) {
        let mut message = InFlight::from(arrival);
        let has_history = message.failure.is_some();
        self.retries_away.0 = self.retries_away.0.saturating_sub(usize::from(has_history));
        if let Destination::Unrouted(unrouted) = &message.destination
            && message.is_leased()
            && self.deferrals.skips(message.received.origin.index, unrouted, self.now)
        {
            return self.skip(&message);
        }
        let key = message.key();
        if let Some(key) = &key {
            self.remembered.restore(key, &mut message, self.now);
        }
        if let Some(record) = &mut message.failure {
            self.breaker.outages.iter().for_each(|outage| _ = outage.refund(record));
        }
        match key {
            Some(key) if self.backlogs.has(&key) && message.is_leased() => {
                self.add_to_backlog(&key, message);
                self.advance_backlog(key);
            }
            key => self.enter_with_key(message, key),
        }
    }

    /// Puts a message in the in-flight table.
    fn enter(&mut self, message: InFlight) {
        let key = message.key();
        self.enter_with_key(message, key);
    }

    #[inline]
    fn enter_with_key(&mut self, message: InFlight, key: Option<Key>) {
        if !message.is_leased() {
            return self.settlements.give_back(message.receipt, &message.received.lease);
        }
        let due = message.failure.as_ref().and_then(|record| record.retry_at());
        let early = due.and_then(|due| due.duration_since(self.wall()).ok());
        self.window.held += Load::of(&message);
        let slot = self.messages.insert(message);
        match (key.is_none_or(|key| self.keys.admit(key, slot)), early) {
            (true, Some(rest)) if !rest.is_zero() => self.retry(slot, rest),
            (true, _) => self.give_turn(slot),
            (false, _) => self.backlogs.review_soon(self.now),
        }
    }

    #[inline]
    fn give_turn(&mut self, slot: Slot) {
        self.messages[slot].turn_since = self.now;
        self.make_ready(slot);
    }

    /// Called when a message has its key's turn, and nothing else has it in hand.
    #[inline]
    fn make_ready(&mut self, slot: Slot) {
        let message = &mut self.messages[slot];
        if let Some(due) = message.due.filter(|due| *due > self.now) {
            message.phase = Phase::Delayed;
            self.delayed.insert((due, slot));
        } else if let Destination::Encoded = message.destination {
            message.phase = Phase::Decoding;
            self.encoded.push_back(slot);
        } else if let Destination::Unrouted(_) = message.destination {
            message.phase = Phase::Unrouted;
            self.deferrals.undecided.push(slot);
        } else if !self.suspects(slot) {
            self.push_ready(slot, false);
        }
    }

    /// An urgent message does not wait for its batch to fill.
    #[inline]
    fn push_ready(&mut self, slot: Slot, is_urgent: bool) {
        let message = &mut self.messages[slot];
        if let Destination::Route(route) = message.destination {
            message.phase = Phase::Ready;
            self.ready.push(route, slot, self.now, is_urgent);
        }
    }

    fn requeue(&mut self, slot: Slot) {
        if self.messages[slot].is_leased() {
            self.make_ready(slot);
        } else {
            self.give_back(slot);
        }
    }

    /// Fills an empty job, if there is one to run.
    pub fn take(&mut self, job: &mut Job, now: Instant) -> bool {
        self.advance(now);
        if !self.has_job() {
            return false;
        }
        job.is_probe = self.breaker.is_open();
        if self.isolation.has_granted() {
            job.slots.extend(self.take_isolated());
        } else if job.is_probe {
            job.slots.extend(self.take_probe());
        } else {
            self.ready.take(self.now, self.quota.min(self.rate.largest_batch()), &mut job.slots);
        }
        job.call = Some(self.breaker.begin_call(self.now));
        for slot in &job.slots {
            let message = &mut self.messages[*slot];
            message.phase = Phase::Running { since: self.now };
            if let Destination::Route(route) = message.destination {
                job.route = route;
            }
            let attempts = match &message.failure {
                Some(record) => {
                    let has_attempts_left =
                        !matches!(message.pending, Some(Consequence::DeadLetter(_)));
                    let wall = self.clock.wall_at(self.now);
                    self.breaker.attempts_that_count(record, has_attempts_left, self.now, wall)
                }
                None => 0,
            };
            let attempt = attempts.saturating_add(1);
            job.messages.push(Incoming::new(message.received.clone(), attempt));
        }
        self.rate.take(job.slots.len(), self.now);
        self.quota -= job.slots.len();
        self.running += 1;
        true
    }

    /// Takes one outcome for each of a job's messages.
    pub fn finish(&mut self, job: &mut Job, outcomes: &mut Vec<Outcome>, now: Instant) {
        let Some(call) = job.call.take() else { return };
        self.touch(now);
        self.running -= 1;
        self.window.finished(job.slots.len(), self.now);
        let has_success = outcomes.iter().any(|outcome| matches!(outcome, Outcome::Done));
        for (slot, outcome) in job.slots.drain(..).zip(outcomes.drain(..)) {
            self.isolation.attempt_ended(slot, !matches!(outcome, Outcome::Interrupted));
            match outcome {
                Outcome::Done => {
                    let receipt = self.remove(slot, Exit::Succeeded).receipt;
                    self.settlements.acks.push(receipt);
                }
                Outcome::Failed(failure) => self.fail(slot, failure, call, has_success),
                Outcome::Interrupted => {
                    self.quota = self.quota.saturating_add(1);
                    self.requeue(slot);
                }
            }
        }
        if has_success {
            self.isolation.successes += 1;
            self.succeed(call);
        }
        self.breaker.end_call(call, self.now);
        self.decide_last_attempts();
    }

    /// Takes a message out of the table, and passes its key's turn on.
    #[inline]
    fn remove(&mut self, slot: Slot, exit: Exit) -> InFlight {
        let message = self.messages.remove(slot);
        self.window.held -= Load::of(&message);
        self.isolation.left(slot, exit != Exit::Unfinished);
        if let Some(key) = message.key() {
            self.backlogs.note_progress(Some(&key).filter(|_| exit == Exit::Succeeded), self.now);
            let backlog = self.backlogs.has(&key).then(|| key.clone());
            match (self.keys.remove(key, slot), backlog) {
                (Some(next), _) if self.messages[next].is_leased() => self.give_turn(next),
                (None, Some(key)) => self.advance_backlog(key),
                // If its lease has just changed, the sweep that follows takes it.
                _ => {}
            }
        }
        message
    }

    fn give_back(&mut self, slot: Slot) {
        let message = self.remove(slot, Exit::Unfinished);
        self.settlements.give_back(message.receipt, &message.received.lease);
        self.remembered.keep(message, self.now);
    }

    /// Called when a retry is stored, or when that no longer matters.
    pub fn retried(&mut self, slot: Slot, now: Instant) {
        self.touch(now);
        self.remove(slot, Exit::Unfinished);
    }

    /// Called when a dead letter is stored, or when that no longer matters.
    pub fn buried(&mut self, slot: Slot, is_stored: bool, now: Instant) {
        self.touch(now);
        self.remove(slot, if is_stored { Exit::Settled } else { Exit::Unfinished });
    }

    pub fn is_lost(&self, slot: Slot) -> bool {
        self.messages[slot].received.lease.state() == LeaseState::Lost
    }

    /// Drops the waiting messages whose leases are no longer held.
    pub fn sweep(&mut self, now: Instant) {
        self.advance(now);
        let shortened = self.sweep_backlogs();
        let is_leaving = |(_, message): &(Slot, &InFlight)| {
            !matches!(message.phase, Phase::Running { .. } | Phase::Settling)
                && !message.is_leased()
        };
        let leaving = BTreeSet::from_iter(self.messages.iter().filter(is_leaving).map(|it| it.0));
        let stays = |slot: Slot| !leaving.contains(&slot);
        self.encoded.retain(|slot| stays(*slot));
        self.ready.retain(stays);
        self.isolation.retain(stays);
        self.deferrals.undecided.retain(|slot| stays(*slot));
        self.deferrals.awaiting_read.retain(|slot| stays(*slot));
        self.delayed.retain(|(_, slot)| stays(*slot));
        self.paused.retain(|slot| stays(*slot));
        let undecided = self.last_attempts.len();
        self.last_attempts.retain(|slot| stays(*slot));
        self.quota = self.quota.saturating_add(undecided - self.last_attempts.len());
        self.remembered.forget_expired(self.now);
        leaving.iter().for_each(|slot| self.give_back(*slot));
        shortened.into_iter().for_each(|key| self.advance_backlog(key));
        self.review_suspects();
    }

    /// Does what has become due. Returns when to call again.
    pub fn tick(&mut self, now: Instant) -> Option<Instant> {
        self.advance(now);
        while let Some(&(due, slot)) = self.delayed.first()
            && due <= self.now
        {
            self.delayed.pop_first();
            self.make_ready(slot);
        }
        self.limit_pause();
        self.decide_last_attempts();
        self.limit_isolation();
        self.review_keys();
        self.alarm = self.next_alarm();
        self.alarm
    }

    #[inline]
    fn next_alarm(&self) -> Option<Instant> {
        let alarms = [
            self.delayed.first().map(|(due, _)| *due),
            self.ready.next_deadline(self.now),
            self.rate.wait_until(self.now),
            self.last_attempts_deadline(),
            self.empty_pause_ends(),
            self.breaker.next_alarm(self.now),
            self.breaker.unavailable_ends(),
            self.isolation.next_alarm(self.now),
            self.backlogs.next_alarm(),
        ];
        alarms.into_iter().flatten().min()
    }

    /// Starts no more handlers.
    pub fn drain(&mut self, now: Instant) {
        self.advance(now);
        self.is_draining = true;
        self.isolation.abandon_waiting_turn();
        self.decide_last_attempts();
    }

    /// Empties the table for the next subscription.
    pub fn reset(&mut self, now: Instant) {
        self.advance(now);
        self.remembered.forget_expired(self.now);
        for (_, message) in std::mem::take(&mut self.messages) {
            if matches!(message.phase, Phase::Running { .. } | Phase::Failed(_)) {
                self.quota = self.quota.saturating_add(1);
            }
            self.remembered.keep(message, self.now);
        }
        self.window.held = Load::default();
        self.keys = KeyScheduler::new();
        self.ready.retain(|_| false);
        self.encoded.clear();
        self.delayed.clear();
        self.last_attempts.clear();
        self.paused.clear();
        self.settlements.clear();
        self.deferrals.reset(self.now);
        self.backlogs.reset(self.now);
        self.isolation.reset();
        self.review_suspects();
        self.breaker.reset(self.now);
        (self.running, self.is_draining, self.alarm) = (0, false, None);
    }

    fn receipts(&self) -> impl Iterator<Item = Receipt> {
        self.messages.iter().map(|(_, message)| message.receipt).chain(self.backlogs.receipts())
    }

    pub fn unfinished(&self) -> Vec<Receipt> {
        self.receipts().chain(self.settlements.acks.iter().copied()).collect()
    }

    pub fn to_give_back(&self) -> Vec<Receipt> {
        self.receipts().chain(self.settlements.releases.iter().copied()).collect()
    }

    pub fn oldest(&self) -> Option<Instant> {
        self.messages.iter().map(|(_, message)| message.since).chain(self.backlogs.oldest()).min()
    }

    /// Since when there has been nothing to do. A pending retry puts that time in the future.
    pub fn idle_since(&self) -> Option<Instant> {
        let since = match self.retries_away {
            (0, _) => self.last_active,
            (_, overdue) => self.last_active.max(overdue),
        };
        let is_empty =
            self.messages.is_empty() && self.backlogs.is_empty() && self.settlements.is_empty();
        (is_empty && !self.is_paused_on_request).then_some(since)
    }
}

/// How a message leaves the table.
#[derive(Clone, Copy, PartialEq)]
enum Exit {
    Succeeded,
    /// It was dead-lettered or skipped.
    Settled,
    /// It will come again, here or in another instance.
    Unfinished,
}
