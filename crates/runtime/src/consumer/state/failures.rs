//! What becomes of a message whose attempt has failed: a retry, a dead letter, or a wait for the
//! end of an outage.

use std::time::Duration;

use ferrybus_core::FailureKind;
use ferrybus_core::adapter::{Delays, Retry};
use tokio::time::Instant;

use super::breaker::{Resumption, Ruling, Symptom, UNAVAILABLE_DELAYS};
use super::events::{Call, Cause, Failure};
use super::message::{Consequence, LastAttempt, Phase};
use super::settlements::Rejection;
use super::{ConsumerState, Slot};
use crate::handler::Received;

/// How long after a streak of failures last grew its dead letters wait for it to grow again.
const SHORTEST_OUTAGE_WAIT: Duration = Duration::from_millis(500);
/// The same, while more messages are about to be tried.
const BUSY_OUTAGE_WAIT: Duration = Duration::from_secs(30);
/// How long a pause lasts with no message to try.
const EMPTY_PAUSE: Duration = Duration::from_secs(20);

impl ConsumerState {
    /// `is_among_successes` says that other messages of the same call succeeded.
    pub(super) fn fail(
        &mut self,
        slot: Slot,
        failure: Failure,
        call: Call,
        is_among_successes: bool,
    ) {
        let Failure { kind, cause, reason, ran_for, at, retry_in } = failure;
        self.set_clock(self.now, at);
        let message = &mut self.messages[slot];
        let may_be_outage = cause != Cause::Message;
        let ruling = if may_be_outage {
            let symptom = Symptom {
                call,
                key: message.key(),
                is_first_attempt: message.attempts() == 0 && !is_among_successes,
                is_untried: message.is_untried() && !is_among_successes,
                is_unavailable: cause == Cause::Dependency,
                reason: &reason,
                at,
            };
            self.breaker.failed(symptom, self.now, &mut self.notices)
        } else {
            Ruling::Charge
        };
        message.has_failed = true;
        let is_unordered = !message.received.origin.topic.is_ordered();
        let is_charged =
            cause != Cause::Dependency && matches!(ruling, Ruling::Charge | Ruling::Pause);
        let consequence = is_charged.then(|| {
            message.record().push_at(at, kind, &reason, ran_for);
            let last = LastAttempt { calls_begun: self.breaker.calls_begun, ran_for };
            retry_in.map_or(Consequence::DeadLetter(last), |it| Consequence::RetryAt(self.now + it))
        });
        self.quota = self.quota.saturating_add(1);
        match (ruling, consequence) {
            // It makes room for an untried message, which may be past a run of poison.
            (Ruling::FailedProbe, _) if is_unordered && self.is_out_of_untried() => {
                self.messages[slot].record();
                self.retry_in(slot, UNAVAILABLE_DELAYS[1]);
            }
            (Ruling::Pause | Ruling::FailedProbe, _) => {
                self.pause_last_attempts();
                self.pause_message(slot, consequence);
            }
            (Ruling::Excuse, _) => self.requeue(slot),
            (Ruling::Charge, Some(consequence)) => self.charge(slot, consequence, may_be_outage),
            (Ruling::Charge, None) => {
                let delay = self.breaker.unavailable_delay(self.now, &mut self.notices);
                self.messages[slot].record();
                self.retry_in(slot, delay);
            }
        }
    }

    fn is_out_of_untried(&self) -> bool {
        self.ready.len() == 0 && !self.window.held.is_below(self.window.limit)
    }

    fn charge(&mut self, slot: Slot, consequence: Consequence, may_be_outage: bool) {
        let last = match consequence {
            Consequence::RetryAt(due) => return self.retry_in(slot, due - self.now),
            Consequence::DeadLetter(last) => last,
        };
        let (message, may_be_outage) =
            (&mut self.messages[slot], may_be_outage && self.breaker.is_armed());
        if may_be_outage && !message.is_leased() {
            return self.give_back(slot);
        }
        self.quota = self.quota.saturating_sub(1);
        if may_be_outage {
            message.phase = Phase::Failed(last);
            self.last_attempts.push_back(slot);
        } else {
            self.dead_letter(slot);
        }
    }

    /// Dead-letters a message that no handler has failed.
    pub(super) fn reject(&mut self, slot: Slot, kind: FailureKind, reason: &str) {
        self.quota = self.quota.saturating_sub(1);
        let at = self.wall();
        self.messages[slot].record().push_at(at, kind, reason, Duration::ZERO);
        self.dead_letter(slot);
    }

    pub(super) fn dead_letter(&mut self, slot: Slot) {
        let message = &mut self.messages[slot];
        let failure = message.record().clone().concluded();
        let read = message.received.unwrapped.as_deref();
        let rejection = Rejection {
            receipt: message.receipt,
            topic: message.received.origin.index,
            message: message.received.original.clone(),
            failure: failure.with_identity(&message.received.original, read),
            position: message.received.position,
        };
        message.phase = Phase::Settling;
        self.settlements.burials.push((slot, rejection));
    }

    /// Starts a delay. Where the broker's are not exact, the due time travels with the message.
    pub(super) fn retry_in(&mut self, slot: Slot, delay: Duration) {
        let due = self.wall() + delay;
        let message = &mut self.messages[slot];
        if self.delays != Delays::Exact && !message.received.origin.topic.is_ordered() {
            message.record().set_retry_at(due);
        }
        self.retry(slot, delay);
    }

    /// An ordered message waits here, and keeps its key's turn. Any other waits in the broker,
    /// unless it is a broadcast's.
    pub(super) fn retry(&mut self, slot: Slot, delay: Duration) {
        let message = &mut self.messages[slot];
        let Received { origin, original, .. } = &*message.received;
        let is_stored = self.has_stored_retries && !origin.topic.is_ordered();
        let Some(record) = message.failure.as_deref().filter(|_| is_stored) else {
            message.due = Some(self.now + delay);
            self.backlogs.review_soon(self.now);
            return self.requeue(slot);
        };
        let step = match self.delays {
            Delays::UpTo(longest) => delay.min(longest),
            _ => delay,
        };
        let retry =
            Retry::new(message.receipt, origin.index, original.clone(), record.clone(), step);
        self.settlements.retries.push((slot, retry));
        message.phase = Phase::Settling;
        let overdue = self.now + delay + (delay / 10).max(Duration::from_secs(1));
        self.retries_away = (self.retries_away.0 + 1, self.retries_away.1.max(overdue));
    }

    /// When the oldest failed last attempt has waited long enough for an outage to show.
    pub(super) fn last_attempts_deadline(&self) -> Option<Instant> {
        let Phase::Failed(last) = self.messages[*self.last_attempts.front()?].phase else {
            return None;
        };
        // In an outage, the next calls take about as long to fail as this one did.
        let next_result = 2 * (last.ran_for + self.rate.interval());
        let patience = match (self.ready.len(), self.running) {
            (0, 0) => SHORTEST_OUTAGE_WAIT,
            (0, _) => SHORTEST_OUTAGE_WAIT.max(next_result),
            _ => BUSY_OUTAGE_WAIT.max(next_result),
        };
        Some(self.breaker.last_growth + patience)
    }

    /// Dead-letters the failed last attempts that have waited long enough, unless they are an outage.
    pub(super) fn decide_last_attempts(&mut self) {
        let has_ended = |state: &Self| {
            state.last_attempts_deadline().is_some_and(|end| state.is_draining || end <= state.now)
        };
        if !has_ended(self) {
            return;
        }
        if self.breaker.open_before_dead_letter(self.now) {
            return self.pause_last_attempts();
        }
        while has_ended(self)
            && let Some(slot) = self.last_attempts.pop_front()
        {
            self.dead_letter(slot);
        }
    }

    fn pause_last_attempts(&mut self) {
        while let Some(slot) = self.last_attempts.pop_front() {
            if let Phase::Failed(last) = self.messages[slot].phase {
                self.quota = self.quota.saturating_add(1);
                self.pause_message(slot, Some(Consequence::DeadLetter(last)));
            }
        }
    }

    fn pause_message(&mut self, slot: Slot, consequence: Option<Consequence>) {
        let message = &mut self.messages[slot];
        if message.is_leased() {
            (message.phase, message.pending) = (Phase::Paused, consequence.or(message.pending));
            self.paused.push_back(slot);
            self.backlogs.review_soon(self.now);
        } else {
            self.give_back(slot);
        }
    }

    #[inline]
    pub(super) fn succeed(&mut self, call: Call) {
        let (now, clock) = (self.now, self.clock);
        let wall = || clock.wall_at(now);
        if let Some(resumption) = self.breaker.succeeded(call, now, wall, &mut self.notices) {
            self.resume(resumption);
        }
        while let Some(&slot) = self.last_attempts.front()
            && matches!(self.messages[slot].phase, Phase::Failed(it) if it.calls_begun < call.number)
        {
            self.last_attempts.pop_front();
            self.dead_letter(slot);
        }
    }

    /// When a pause that has nothing to probe with ends.
    pub(super) fn empty_pause_ends(&self) -> Option<Instant> {
        let is_empty = || self.paused.is_empty() && self.ready.len() == 0 && self.running == 0;
        (self.breaker.is_open() && is_empty()).then(|| self.last_active + EMPTY_PAUSE)
    }

    pub(super) fn limit_pause(&mut self) {
        let (now, wall) = (self.now, self.wall());
        let resumption = match self.empty_pause_ends() {
            Some(end) if end <= now => Some(self.breaker.give_up(now, wall, &mut self.notices)),
            _ => self.breaker.tick(now, wall, &mut self.notices),
        };
        resumption.into_iter().for_each(|resumption| self.resume(resumption));
    }

    /// The paused messages go first. If they are poison, the others then show that at once.
    fn resume(&mut self, resumption: Resumption) {
        let untried = self.ready.lengths();
        for slot in std::mem::take(&mut self.paused) {
            let message = &mut self.messages[slot];
            let is_last = matches!(message.pending, Some(Consequence::DeadLetter(_)));
            let is_refunded = match (&resumption, &mut message.failure) {
                (Resumption::After(outage), Some(record)) => outage.refund(record),
                (Resumption::FalseAlarm(outage), Some(record)) => is_last && outage.refund(record),
                _ => false,
            };
            match message.pending.take() {
                Some(consequence) if !is_refunded && self.quota > 0 => {
                    self.charge(slot, consequence, matches!(resumption, Resumption::FalseAlarm(_)));
                }
                _ => self.requeue(slot),
            }
        }
        self.ready.move_to_back(&untried);
        if let Resumption::After(outage) = resumption {
            let is_open = |phase| !matches!(phase, Phase::Failed(_) | Phase::Settling);
            let messages = self.messages.iter_mut().filter(|(_, message)| is_open(message.phase));
            for (_, message) in messages {
                message.pending = None;
                message.failure.iter_mut().for_each(|record| _ = outage.refund(record));
            }
        }
        self.backlogs.review_soon(self.now);
    }

    /// Takes a different message each time. The newest are the likeliest to be past a run of poison,
    /// and the paused ones to be healthy once an outage is over, so they take turns.
    pub(super) fn take_probe(&mut self) -> Option<Slot> {
        let prefers_untried = self.paused.is_empty()
            || self.breaker.failed_probes() % 3 != 2
            || !self.breaker.wants_probe(false, self.now);
        let untried = prefers_untried.then(|| self.ready.take_newest()).flatten();
        untried.or_else(|| self.paused.pop_front())
    }
}
