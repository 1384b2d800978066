//! Every unfinished message of one consumer, and what happens to it next. It does no I/O.

mod hand_over;
mod outgoing;
mod terms;
mod unhandled;
mod window;

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use ferrybus_core::adapter::{
    Burial, Capabilities, Delays, Demand, LeaseState, Receipt, Retry, fingerprint,
};
use ferrybus_core::{DeadLetter, FailureKind, FailureRecord};
use foldhash::HashMap;
use slab::Slab;
use tokio::time::Instant;

use self::outgoing::Outgoing;
pub(super) use self::terms::{Arrival, Job, Need, Outcome};
use self::unhandled::Deferrals;
pub(super) use self::unhandled::Snapshot;
use self::window::Window;
use super::Slot;
use super::keys::KeyScheduler;
use super::ready::ReadyLines;
use super::routes::{Destination, Routes};
use super::settings::Settings;
use crate::Incoming;
use crate::handler::Received;

/// A message that came back this often without a result runs alone.
const SUSPECT_REDELIVERIES: u32 = 3;
/// Clean stops raise some brokers' counts too. So once this many trials in a row have ended, over
/// at least this time, the other suspects run as usual. After each crash the line is that much shorter.
const AMNESTY: (usize, Duration) = (16, Duration::from_secs(10));
/// How long after its due time the history of a message that was given back is remembered.
const MEMORY: Duration = Duration::from_secs(600);

type Key = (usize, Bytes);

struct Held {
    receipt: Receipt,
    received: Arc<Received>,
    destination: Destination,
    failure: Option<Box<FailureRecord>>,
    since: Instant,
    /// When its next attempt may start.
    due: Option<Instant>,
    suspect: bool,
    /// A worker or a courier has it, and will report back.
    busy: bool,
}

impl Held {
    fn key(&self) -> Option<Key> {
        let Received { origin, original, .. } = &*self.received;
        original.key().filter(|_| origin.topic.is_ordered()).map(|key| (origin.index, key.clone()))
    }
}

/// The attempts of an ordered message that was given back, in case it returns to this instance.
struct Remembered {
    fingerprint: u64,
    failure: Box<FailureRecord>,
    due: Instant,
}

pub(super) struct Board {
    held: Slab<Held>,
    keys: KeyScheduler<Key>,
    ready: ReadyLines,
    suspects: VecDeque<Slot>,
    sleeping: BTreeSet<(Instant, Slot)>,
    remembered: HashMap<Key, Remembered>,
    window: Window,
    pub outgoing: Outgoing,
    pub deferrals: Deferrals,
    delays: Delays,
    running: usize,
    on_trial: bool,
    /// How many trials in a row have ended, and when the first did.
    trials_ended: Option<(usize, Instant)>,
    /// How many more messages may finish, less those that are running.
    quota: usize,
    draining: bool,
    now: Instant,
    /// When the clock task will next wake by itself.
    alarm: Option<Instant>,
    last_active: Instant,
    /// Retries that this instance stored in the broker and has not seen again, and when the last is overdue.
    retries_away: (usize, Instant),
}

impl Board {
    pub fn new(settings: &Settings, broker: &Capabilities, routes: &Routes) -> Self {
        let batchings = routes.routes.iter().map(|route| route.batching);
        let (now, ready) = (Instant::now(), ReadyLines::new(batchings));
        Self {
            held: Slab::new(),
            keys: KeyScheduler::new(),
            window: Window::new(settings, ready.batch_sizes(), now),
            ready,
            suspects: VecDeque::new(),
            sleeping: BTreeSet::new(),
            remembered: HashMap::default(),
            outgoing: Outgoing::new(settings.prefetch()),
            deferrals: Deferrals::new(settings, broker.acknowledgement, routes.topics.len(), now),
            delays: broker.delays,
            running: 0,
            on_trial: false,
            trials_ended: None,
            quota: settings.max_messages.unwrap_or(usize::MAX),
            draining: false,
            now,
            alarm: None,
            last_active: now,
            retries_away: (0, now),
        }
    }

    #[inline]
    pub fn meets(&self, need: Need) -> bool {
        match need {
            Need::Job if self.draining || self.on_trial || self.quota == 0 => false,
            Need::Job if self.suspects.is_empty() => self.ready.is_due(self.now),
            Need::Job | Need::NoneRunning => self.running == 0,
            Need::Room => self.demand().is_some(),
            Need::Acks => !self.outgoing.acks.is_empty(),
            Need::ManyAcks => self.outgoing.has_many_acks(),
            Need::Retries => !self.outgoing.retries.is_empty(),
            Need::Burials => !self.outgoing.burials.is_empty(),
            Need::Releases => !self.outgoing.releases.is_empty(),
            Need::EarlierAlarm => {
                self.next_alarm().is_some_and(|next| self.alarm.is_none_or(|alarm| next < alarm))
            }
            Need::AllReported => self.outgoing.is_empty(),
            Need::QuotaReached => self.quota == 0 && self.running == 0,
            Need::Verdicts => self.deferrals.has_work(),
            Need::HandOver => self.deferrals.away_until().is_some(),
        }
    }

    /// How many messages keep every worker and every batch supplied.
    pub fn appetite(&self) -> usize {
        self.window.floor
    }

    pub fn demand(&self) -> Option<Demand> {
        let runnable = self.ready.len() + self.suspects.len();
        self.window.demand(self.held.len(), runnable).filter(|_| !self.outgoing.is_clogged())
    }

    /// Notes that the consumer had something to do at this time.
    pub fn touch(&mut self, now: Instant) {
        self.now = self.now.max(now);
        self.last_active = self.now;
    }

    /// Keeps the consumer from counting as idle while it is away from its group.
    pub fn absent_until(&mut self, back: Instant) {
        self.last_active = back;
    }

    pub fn admit(&mut self, arrival: Arrival) {
        let Arrival { receipt, received, destination, failure, redeliveries, since } = arrival;
        if received.lease.state() != LeaseState::Held {
            return self.outgoing.give_back(receipt, &received.lease);
        }
        self.retries_away.0 = self.retries_away.0.saturating_sub(usize::from(failure.is_some()));
        if let Destination::Unrouted(message) = &destination
            && self.deferrals.skips(received.origin.index, message, self.now)
        {
            received.origin.metrics.skipped.increment(1);
            return self.outgoing.acks.push(receipt);
        }
        let early = failure
            .as_ref()
            .and_then(|record| record.retry_at()?.duration_since(SystemTime::now()).ok());
        let suspect = redeliveries >= SUSPECT_REDELIVERIES;
        let mut held = Held {
            receipt,
            received,
            destination,
            failure,
            since,
            due: None,
            suspect,
            busy: false,
        };
        let key = held.key();
        if let Some(earlier) = key
            .as_ref()
            .filter(|_| !self.remembered.is_empty())
            .and_then(|key| self.remembered.remove(key))
            && earlier.fingerprint == fingerprint(&held.received.original)
        {
            (held.failure, held.due) = (Some(earlier.failure), Some(earlier.due));
        }
        self.window.add(held.received.original.size());
        let slot = self.held.insert(held);
        let has_turn = key.is_none_or(|key| self.keys.admit(key, slot));
        match early {
            Some(rest) if has_turn => self.retry(slot, rest),
            _ if has_turn => self.make_ready(slot),
            _ => {}
        }
    }

    /// Called when a message has its key's turn.
    fn make_ready(&mut self, slot: Slot) {
        let held = &self.held[slot];
        match (&held.destination, held.due.filter(|due| *due > self.now)) {
            (_, Some(due)) => drop(self.sleeping.insert((due, slot))),
            (Destination::Route(_), _) if held.suspect => self.suspects.push_back(slot),
            (Destination::Route(route), _) => self.ready.push(*route, slot, self.now),
            (Destination::Unrouted(_), _) => self.deferrals.undecided.push(slot),
        }
    }

    /// Dead-letters a message that no handler has seen.
    fn reject(&mut self, slot: Slot, kind: FailureKind, reason: &str) {
        self.quota = self.quota.saturating_sub(1);
        self.fail(slot, kind, reason, Duration::ZERO, None);
    }

    /// Fills an empty job, if there is one to run.
    pub fn take(&mut self, job: &mut Job) -> bool {
        if !self.meets(Need::Job) {
            return false;
        }
        job.slots.extend(self.suspects.pop_front());
        job.trial = job.slots.first().map(|slot| self.held[*slot].receipt);
        self.on_trial = job.trial.is_some();
        if !self.on_trial {
            self.ready.take(self.now, self.quota, &mut job.slots);
        }
        for slot in &job.slots {
            let held = &mut self.held[*slot];
            held.busy = true;
            if let Destination::Route(route) = held.destination {
                job.route = route;
            }
            let attempt =
                held.failure.as_ref().map_or(0, |record| record.attempts()).saturating_add(1);
            job.messages.push(Incoming { received: held.received.clone(), attempt });
        }
        self.quota -= job.slots.len();
        self.running += 1;
        true
    }

    /// Takes one outcome for each of a job's messages.
    pub fn finish(&mut self, job: &mut Job, outcomes: impl Iterator<Item = Outcome>, now: Instant) {
        self.touch(now);
        self.running -= 1;
        if std::mem::take(&mut self.on_trial) {
            self.trial_ended(now);
        }
        self.window.finished(job.slots.len(), now);
        for (slot, outcome) in job.slots.drain(..).zip(outcomes) {
            self.held[slot].busy = false;
            match outcome {
                Outcome::Done => {
                    let receipt = self.remove(slot).receipt;
                    self.outgoing.acks.push(receipt);
                }
                Outcome::Failed { kind, reason, ran_for, retry_in } => {
                    self.quota = self.quota.saturating_add(usize::from(retry_in.is_some()));
                    self.fail(slot, kind, &reason, ran_for, retry_in);
                }
                Outcome::Interrupted => {
                    self.quota = self.quota.saturating_add(1);
                    self.requeue(slot);
                }
            }
        }
    }

    fn trial_ended(&mut self, now: Instant) {
        let (count, since) = self.trials_ended.take().unwrap_or((0, now));
        if count + 1 >= AMNESTY.0 && now >= since + AMNESTY.1 {
            self.held.iter_mut().for_each(|(_, held)| held.suspect = false);
            std::mem::take(&mut self.suspects).into_iter().for_each(|slot| self.make_ready(slot));
        } else if self.held.iter().filter(|(_, held)| held.suspect).nth(1).is_some() {
            self.trials_ended = Some((count + 1, since));
        }
    }

    fn fail(
        &mut self,
        slot: Slot,
        kind: FailureKind,
        reason: &str,
        ran_for: Duration,
        retry_in: Option<Duration>,
    ) {
        let held = &mut self.held[slot];
        let origin = &held.received.origin;
        let record = held
            .failure
            .get_or_insert_with(|| FailureRecord::new(origin.topic.name(), &origin.group).into());
        record.push(kind, reason, ran_for);
        // It came through an attempt alive.
        held.suspect = false;
        match retry_in {
            Some(delay) => self.retry_in(slot, delay),
            None => {
                let letter = DeadLetter::new(held.received.original.clone(), (**record).clone());
                self.outgoing.burials.push((slot, Burial::new(held.receipt, origin.index, letter)));
                held.busy = true;
            }
        }
    }

    /// Starts a delay. Where the broker's are not exact, the due time travels with the message.
    fn retry_in(&mut self, slot: Slot, delay: Duration) {
        let held = &mut self.held[slot];
        if self.delays != Delays::Exact
            && !held.received.origin.topic.is_ordered()
            && let Some(record) = &mut held.failure
        {
            record.set_retry_at(SystemTime::now() + delay);
        }
        self.retry(slot, delay);
    }

    /// An ordered message waits here, and keeps its key's turn. Any other waits in the broker.
    fn retry(&mut self, slot: Slot, delay: Duration) {
        let held = &mut self.held[slot];
        let Received { origin, original, .. } = &*held.received;
        match held.failure.as_deref().filter(|_| !origin.topic.is_ordered()) {
            Some(record) => {
                let step = match self.delays {
                    Delays::UpTo(longest) => delay.min(longest),
                    _ => delay,
                };
                let retry =
                    Retry::new(held.receipt, origin.index, original.clone(), record.clone(), step);
                self.outgoing.retries.push((slot, retry));
                held.busy = true;
                let overdue = self.now + delay + (delay / 10).max(Duration::from_secs(1));
                self.retries_away = (self.retries_away.0 + 1, self.retries_away.1.max(overdue));
            }
            None => {
                held.due = Some(self.now + delay);
                self.requeue(slot);
            }
        }
    }

    fn requeue(&mut self, slot: Slot) {
        if self.held[slot].received.lease.state() == LeaseState::Held {
            self.make_ready(slot);
        } else {
            self.give_back(slot);
        }
    }

    /// Takes a message off the board, and passes its key's turn on.
    fn remove(&mut self, slot: Slot) -> Held {
        let held = self.held.remove(slot);
        self.window.remove(held.received.original.size());
        // The next one may be under a lease that has just changed. Then the sweep that follows takes it.
        if let Some(next) = held.key().and_then(|key| self.keys.remove(key, slot))
            && self.held[next].received.lease.state() == LeaseState::Held
        {
            self.make_ready(next);
        }
        held
    }

    fn give_back(&mut self, slot: Slot) {
        let held = self.remove(slot);
        self.outgoing.give_back(held.receipt, &held.received.lease);
        self.remember(held);
    }

    fn remember(&mut self, held: Held) {
        if let (Some(key), Some(failure), Some(due)) = (held.key(), held.failure, held.due) {
            self.remembered.insert(
                key,
                Remembered { fingerprint: fingerprint(&held.received.original), failure, due },
            );
        }
    }

    /// Called when a retry or dead letter is stored, or when that no longer matters.
    pub fn copied(&mut self, slot: Slot) {
        self.touch(Instant::now());
        self.remove(slot);
    }

    pub fn is_lost(&self, slot: Slot) -> bool {
        self.held[slot].received.lease.state() == LeaseState::Lost
    }

    /// Drops the waiting messages whose leases are no longer held.
    pub fn sweep(&mut self) {
        let is_leaving =
            |held: &Held| !held.busy && held.received.lease.state() != LeaseState::Held;
        let leaving: BTreeSet<Slot> =
            self.held.iter().filter(|(_, held)| is_leaving(held)).map(|entry| entry.0).collect();
        self.ready.retain(|slot| !leaving.contains(&slot));
        self.suspects.retain(|slot| !leaving.contains(slot));
        self.deferrals.undecided.retain(|slot| !leaving.contains(slot));
        self.deferrals.awaiting_read.retain(|slot| !leaving.contains(slot));
        self.sleeping.retain(|(_, slot)| !leaving.contains(slot));
        self.remembered.retain(|_, earlier| earlier.due + MEMORY > self.now);
        for slot in leaving {
            self.give_back(slot);
        }
    }

    /// Wakes the retries that are due. Gives when to call again.
    pub fn tick(&mut self, now: Instant) -> Option<Instant> {
        self.now = self.now.max(now);
        while let Some((_, slot)) =
            self.sleeping.first().copied().filter(|(due, _)| *due <= self.now)
        {
            self.sleeping.pop_first();
            self.make_ready(slot);
        }
        self.alarm = self.next_alarm();
        self.alarm
    }

    fn next_alarm(&self) -> Option<Instant> {
        self.sleeping
            .first()
            .map(|(due, _)| *due)
            .into_iter()
            .chain(self.ready.next_deadline(self.now))
            .min()
    }

    /// Starts no more handlers.
    pub fn drain(&mut self) {
        self.draining = true;
    }

    /// Empties the board for the next subscription.
    pub fn reset(&mut self) {
        for (_, held) in std::mem::take(&mut self.held) {
            self.window.remove(held.received.original.size());
            self.remember(held);
        }
        self.keys = KeyScheduler::new();
        self.ready.retain(|_| false);
        self.suspects.clear();
        self.sleeping.clear();
        self.outgoing.clear();
        self.deferrals.reset(self.now);
        (self.running, self.on_trial, self.draining, self.alarm) = (0, false, false, None);
    }

    pub fn unfinished(&self) -> Vec<Receipt> {
        self.held
            .iter()
            .map(|(_, held)| held.receipt)
            .chain(self.outgoing.acks.iter().copied())
            .collect()
    }

    pub fn to_give_back(&self) -> Vec<Receipt> {
        self.held
            .iter()
            .map(|(_, held)| held.receipt)
            .chain(self.outgoing.releases.iter().copied())
            .collect()
    }

    pub fn oldest(&self) -> Option<Instant> {
        self.held.iter().map(|(_, held)| held.since).min()
    }

    /// Since when there has been nothing to do. A pending retry puts that time in the future.
    pub fn idle_since(&self) -> Option<Instant> {
        let since = match self.retries_away {
            (0, _) => self.last_active,
            (_, overdue) => self.last_active.max(overdue),
        };
        (self.held.is_empty() && self.outgoing.is_empty()).then_some(since)
    }
}
