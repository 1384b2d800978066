//! What becomes of a message that this instance has no handler for. Another instance may have one,
//! as during a rolling deploy, and the group's records say so.

use std::time::{Duration, UNIX_EPOCH};

use ferrybus_core::adapter::{Acknowledgement, fingerprint};
use ferrybus_core::{Error, FailureKind};
use foldhash::HashMap;
use tokio::time::Instant;

use super::hand_over::{HandOver, SHORTEST_STAY, STREAK_GAP};
use super::{Clock, ConsumerState, Exit, Slot};
use crate::Unhandled;
use crate::consumer::routes::{Destination, Unrouted};
use crate::consumer::settings::Settings;
use crate::handled_types::{ANY_TYPE, HandledTypes, Status, TRUSTED_FOR, TypeKey};

/// How often an ordered message that waits here is looked at again.
const RECHECK: Duration = Duration::from_secs(1);
/// The bounds of an unordered message's delay, which is half of what it has waited so far.
const DELAYS: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(30)];

/// What one read of a topic's records found.
pub(in crate::consumer) struct Snapshot {
    pub types: HandledTypes,
    /// Why a type that is not among them may still be handled.
    pub doubt: Option<Error>,
    pub asked_at: Instant,
}

enum Verdict {
    Skip,
    Reject(FailureKind, String),
    /// Leave it for an instance that wrote one of these records.
    Defer(Vec<TypeKey>),
}

#[derive(Default)]
struct TopicState {
    snapshot: Option<Snapshot>,
    read: Read,
    /// Since when a message has waited for the read.
    needed_since: Option<Instant>,
    /// Why messages no longer wait for it.
    outage: Option<Error>,
}

#[derive(Default, PartialEq)]
enum Read {
    #[default]
    Idle,
    Wanted,
    UnderWay,
}

/// When this instance first and last had a waiting ordered message.
struct Sightings {
    first: Instant,
    last: Instant,
}

pub(in crate::consumer) struct Deferrals {
    policy: Option<Unhandled>,
    timeout: Duration,
    /// Whether a retry comes back to whichever instance owns its partition.
    has_partitioned_retries: bool,
    any_type: u64,
    topics: Vec<TopicState>,
    /// Messages that have their key's turn, and no verdict.
    pub(super) undecided: Vec<Slot>,
    /// Those that need a read first.
    pub(super) awaiting_read: Vec<Slot>,
    /// By each message's fingerprint and its records' generation. It outlasts a subscription.
    sightings: HashMap<u64, Sightings>,
    /// Records to mark as abandoned, each with its topic's place.
    pub abandoned: Vec<(usize, TypeKey)>,
    hand_over: HandOver,
}

impl Deferrals {
    pub(super) fn new(
        settings: &Settings,
        acknowledgement: Acknowledgement,
        topics: usize,
        clock: Clock,
    ) -> Self {
        Self {
            policy: settings.unhandled,
            timeout: settings.unhandled_timeout,
            has_partitioned_retries: acknowledgement == Acknowledgement::Cumulative,
            any_type: TypeKey::new(ANY_TYPE, 0).name,
            topics: (0..topics).map(|_| TopicState::default()).collect(),
            undecided: Vec::new(),
            awaiting_read: Vec::new(),
            sightings: HashMap::default(),
            abandoned: Vec::new(),
            hand_over: HandOver::new(
                clock.instant,
                clock.wall.duration_since(UNIX_EPOCH).unwrap_or_default(),
            ),
        }
    }

    pub(super) fn has_work(&self) -> bool {
        !self.undecided.is_empty() || self.topics.iter().any(|topic| topic.read == Read::Wanted)
    }

    /// Once the instance should leave its group, the earliest time to return.
    pub fn away_until(&self) -> Option<Instant> {
        self.hand_over.until
    }

    /// Returns the topics whose records should be read now.
    pub fn begin_reads(&mut self) -> Vec<usize> {
        let wanted = self.topics.iter_mut().enumerate().filter(|(_, it)| it.read == Read::Wanted);
        let begin = |(place, topic): (_, &mut TopicState)| {
            topic.read = Read::UnderWay;
            place
        };
        wanted.map(begin).collect()
    }

    pub fn learn(&mut self, topic: usize, snapshot: Snapshot) {
        self.topics[topic] = TopicState { snapshot: Some(snapshot), ..TopicState::default() };
        self.undecided.append(&mut self.awaiting_read);
    }

    /// Notes a read that will be tried again. Messages wait for it no longer than `patience`.
    pub fn read_failed(&mut self, topic: usize, error: Error, patience: Duration, now: Instant) {
        let topic = &mut self.topics[topic];
        if topic.needed_since.is_some_and(|since| now - since >= patience) {
            topic.outage = Some(error);
            self.undecided.append(&mut self.awaiting_read);
        }
    }

    /// Forgets the subscription that has ended.
    pub(super) fn reset(&mut self, now: Instant) {
        self.undecided.clear();
        self.awaiting_read.clear();
        for topic in &mut self.topics {
            *topic = TopicState { snapshot: topic.snapshot.take(), ..TopicState::default() };
        }
        self.sightings.retain(|_, seen| now - seen.last < self.timeout.max(STREAK_GAP));
        self.hand_over.reset();
    }

    /// Whether a message that arrives now can be acknowledged unseen.
    pub(super) fn skips(&mut self, topic: usize, message: &Unrouted, now: Instant) -> bool {
        matches!(self.verdict(topic, message, now, now), Some(Verdict::Skip))
    }

    /// `None` if the records must be read first.
    fn verdict(
        &mut self,
        topic: usize,
        message: &Unrouted,
        arrived: Instant,
        now: Instant,
    ) -> Option<Verdict> {
        let TopicState { snapshot, read, needed_since, outage } = &mut self.topics[topic];
        // The next read starts early, so that a stream of skipped messages never waits for it.
        if *read == Read::Idle
            && snapshot.as_ref().is_none_or(|it| now >= it.asked_at + TRUSTED_FOR / 2)
        {
            *read = Read::Wanted;
        }
        let trusted = snapshot.as_ref().filter(|it| arrived < it.asked_at + TRUSTED_FOR);
        if trusted.is_none() && outage.is_none() {
            needed_since.get_or_insert(now);
            return None;
        }
        let doubt = trusted.map_or(&*outage, |it| &it.doubt);
        // Even an old read tells which types are worth waiting for.
        let versions = |name| snapshot.iter().flat_map(move |it| it.types.versions(name));
        let typed = message.name.into_iter().flat_map(versions);
        let typed = typed.filter(|(key, _)| message.could_go_to(key.version));
        let records = Vec::from_iter(typed.chain(versions(self.any_type)));
        let reject = |more: &str| Verdict::Reject(message.kind(), format!("{message}{more}"));
        Some(match (self.policy, doubt) {
            _ if records.iter().any(|(_, status)| *status != Status::Abandoned) => {
                Verdict::Defer(records.into_iter().map(|(key, _)| key).collect())
            }
            _ if !records.is_empty() => reject(", and the instances that handled it have gone"),
            _ if !message.may_be_skipped() => reject(""),
            (Some(Unhandled::DeadLetter), _) => reject(""),
            (None, Some(error)) => {
                reject(&format!(", and the group's records cannot be used: {error}"))
            }
            _ => Verdict::Skip,
        })
    }

    /// Notes a waiting ordered message, and returns how long it has waited.
    fn sight(&mut self, mark: u64, arrived: Instant, now: Instant) -> Duration {
        let seen = self.sightings.entry(mark).or_insert(Sightings { first: arrived, last: now });
        // One that was away for so long has been settled elsewhere, and this is its replay.
        if now - std::mem::replace(&mut seen.last, now) > self.timeout.max(STREAK_GAP) {
            seen.first = arrived;
        }
        now - seen.first
    }
}

impl ConsumerState {
    /// Acts on each message that has no handler, as far as the records that were read allow.
    pub fn decide_unhandled(&mut self, now: Instant) {
        self.advance(now);
        // Each verdict may give the turn to the next message of its key.
        while let Some(slot) = self.deferrals.undecided.pop() {
            let held = &self.messages[slot];
            let Destination::Unrouted(message) = &held.destination else { continue };
            let topic = held.received.origin.index;
            match self.deferrals.verdict(topic, message, held.since, self.now) {
                None => self.deferrals.awaiting_read.push(slot),
                Some(Verdict::Skip) => {
                    let held = self.remove(slot, Exit::Settled);
                    held.received.origin.metrics.skipped.increment(1);
                    self.settlements.acks.push(held.receipt);
                }
                Some(Verdict::Reject(kind, reason)) => self.reject(slot, kind, &reason),
                Some(Verdict::Defer(records)) => {
                    let reason = message.to_string();
                    self.defer(slot, &reason, records);
                }
            }
        }
    }

    fn defer(&mut self, slot: Slot, reason: &str, records: Vec<TypeKey>) {
        let (held, deferrals, now) = (&mut self.messages[slot], &mut self.deferrals, self.now);
        let origin = held.received.origin.clone();
        let snapshot = deferrals.topics[origin.index].snapshot.as_ref();
        let generation = snapshot.map_or(0, |it| it.types.generation(&records));
        let mark =
            origin.topic.is_ordered().then(|| fingerprint(&held.received.original) ^ generation);
        let waited = match mark {
            Some(mark) => deferrals.sight(mark, held.since, now),
            None => held.failure.as_ref().map_or(Duration::ZERO, |record| record.deferred_for()),
        };
        if waited >= deferrals.timeout {
            if let Some(mark) = mark {
                // If each later message waited as long, they would fill the window and stop every key.
                deferrals.abandoned.extend(records.into_iter().map(|key| (origin.index, key)));
                deferrals.sightings.remove(&mark);
            }
            let timeout = humantime::format_duration(deferrals.timeout);
            let reason = format!("{reason}, and no other instance took it within {timeout}");
            return self.reject(slot, FailureKind::Unhandled, &reason);
        }
        if held.due.is_none() {
            origin.metrics.deferred.increment(1);
        }
        if mark.is_some() {
            deferrals.hand_over.holding_up(now);
            return self.retry(slot, RECHECK);
        } else if deferrals.has_partitioned_retries && waited >= SHORTEST_STAY {
            deferrals.hand_over.holding_up(now);
        }
        let delay = (waited / 2).min(deferrals.timeout - waited).clamp(DELAYS[0], DELAYS[1]);
        held.record().defer(delay);
        self.retry_in(slot, delay);
    }
}
