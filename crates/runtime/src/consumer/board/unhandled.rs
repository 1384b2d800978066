//! What becomes of a message that this instance has no handler for. Another instance may have one,
//! as during a rolling deploy, and the group's records say so.

use std::time::Duration;

use ferrybus_core::adapter::{Acknowledgement, fingerprint};
use ferrybus_core::{Error, FailureKind, FailureRecord};
use foldhash::HashMap;
use tokio::time::Instant;

use super::Board;
use crate::Unhandled;
use crate::consumer::Slot;
use crate::consumer::routes::{Destination, Unrouted};
use crate::consumer::settings::Settings;
use crate::handled_types::{ANY_TYPE, HandledTypes, Status, TRUSTED_FOR, TypeKey};

/// How often an ordered message that waits here is looked at again.
const RECHECK: Duration = Duration::from_secs(1);
/// The bounds of an unordered message's delay, which is half of what it has waited so far.
const DELAYS: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(30)];
/// The bounds of how long an instance keeps such messages from the others. It is half of the time
/// for which they have been coming, so that after a rollback the instance mostly works.
const STAYS: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(60)];
/// After this long with no such message, the next one starts afresh.
const STREAK_GAP: Duration = Duration::from_secs(120);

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
    wants_read: bool,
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
    /// When each waiting ordered message first came, by its fingerprint. It outlasts a subscription.
    first_seen: HashMap<u64, Instant>,
    /// Records to mark as abandoned, each with its topic's place.
    pub abandoned: Vec<(usize, TypeKey)>,
    /// When the present run of deferrals began, and when the latest was.
    streak: Option<(Instant, Instant)>,
    hand_over_at: Option<Instant>,
    pub(super) wants_hand_over: bool,
}

impl Deferrals {
    pub(super) fn new(
        settings: &Settings,
        acknowledgement: Acknowledgement,
        topics: usize,
    ) -> Self {
        Self {
            policy: settings.unhandled,
            timeout: settings.unhandled_timeout,
            has_partitioned_retries: acknowledgement == Acknowledgement::Cumulative,
            any_type: TypeKey::new(ANY_TYPE, 0).name,
            topics: (0..topics).map(|_| TopicState::default()).collect(),
            undecided: Vec::new(),
            first_seen: HashMap::default(),
            abandoned: Vec::new(),
            streak: None,
            hand_over_at: None,
            wants_hand_over: false,
        }
    }

    pub(super) fn has_work(&self) -> bool {
        !self.undecided.is_empty() || self.topics.iter().any(|topic| topic.wants_read)
    }

    /// The topics whose records should be read now.
    pub fn to_read(&self) -> Vec<usize> {
        (0..self.topics.len()).filter(|topic| self.topics[*topic].wants_read).collect()
    }

    pub fn learn(&mut self, topic: usize, snapshot: Snapshot) {
        self.topics[topic] = TopicState { snapshot: Some(snapshot), wants_read: false };
    }

    /// Forgets the subscription that has ended.
    pub(super) fn reset(&mut self, now: Instant) {
        self.undecided.clear();
        self.first_seen.retain(|_, since| now - *since < self.timeout * 2);
        (self.hand_over_at, self.wants_hand_over) = (None, false);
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
        let TopicState { snapshot, wants_read } = &mut self.topics[topic];
        // The next read starts early, so that a stream of skipped messages never waits for it.
        *wants_read |= snapshot.as_ref().is_none_or(|it| now >= it.asked_at + TRUSTED_FOR / 2);
        let Snapshot { types, doubt, .. } =
            snapshot.as_ref().filter(|it| arrived < it.asked_at + TRUSTED_FOR)?;
        let typed = message.name.into_iter().flat_map(|name| types.versions(name));
        let typed = typed.filter(|(key, _)| message.could_go_to(key.version));
        let records = Vec::from_iter(typed.chain(types.versions(self.any_type)));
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

    /// Notes a message that no other instance can get while this one is subscribed.
    fn holding_up(&mut self, now: Instant) {
        let streak = self.streak.filter(|(_, latest)| now - *latest < STREAK_GAP);
        let began = streak.map_or(now, |(began, _)| began);
        self.streak = Some((began, now));
        let stay = ((now - began) / 2).clamp(STAYS[0], STAYS[1]);
        self.wants_hand_over |= now >= *self.hand_over_at.get_or_insert(now + stay);
    }
}

impl Board {
    /// Acts on each message that has no handler, as far as the records that were read allow.
    pub fn decide_unhandled(&mut self, now: Instant) {
        self.now = self.now.max(now);
        let mut waiting = Vec::new();
        // Each verdict may give the turn to the next message of its key.
        while let Some(slot) = self.deferrals.undecided.pop() {
            let held = &self.held[slot];
            let Destination::Unrouted(message) = &held.destination else { continue };
            let topic = held.received.origin.index;
            match self.deferrals.verdict(topic, message, held.since, self.now) {
                None => waiting.push(slot),
                Some(Verdict::Skip) => {
                    let held = self.remove(slot);
                    held.received.origin.metrics.skipped.increment(1);
                    self.outgoing.acks.push(held.receipt);
                }
                Some(Verdict::Reject(kind, reason)) => self.reject(slot, kind, &reason),
                Some(Verdict::Defer(records)) => {
                    let reason = message.to_string();
                    self.defer(slot, &reason, records);
                }
            }
        }
        self.deferrals.undecided = waiting;
    }

    fn defer(&mut self, slot: Slot, reason: &str, records: Vec<TypeKey>) {
        let (held, deferrals, now) = (&mut self.held[slot], &mut self.deferrals, self.now);
        let origin = held.received.origin.clone();
        let mark = origin.topic.is_ordered().then(|| fingerprint(&held.received.original));
        let waited = match mark {
            Some(mark) => now - *deferrals.first_seen.entry(mark).or_insert(held.since),
            None => held.failure.as_ref().map_or(Duration::ZERO, |record| record.deferred_for()),
        };
        if waited >= deferrals.timeout {
            if let Some(mark) = mark {
                // If each later message waited as long, they would fill the window and stop every key.
                deferrals.abandoned.extend(records.into_iter().map(|key| (origin.index, key)));
                deferrals.first_seen.remove(&mark);
            }
            let timeout = humantime::format_duration(deferrals.timeout);
            let reason = format!("{reason}, and no other instance took it within {timeout}");
            return self.reject(slot, FailureKind::Unhandled, &reason);
        }
        if held.due.is_none() {
            origin.metrics.deferred.increment(1);
        }
        if mark.is_some() {
            deferrals.holding_up(now);
            held.due = Some(now + RECHECK);
            return self.requeue(slot);
        } else if deferrals.has_partitioned_retries && waited >= STAYS[0] {
            deferrals.holding_up(now);
        }
        let delay = (waited / 2).min(deferrals.timeout - waited).clamp(DELAYS[0], DELAYS[1]);
        held.failure
            .get_or_insert_with(|| FailureRecord::new(origin.topic.name(), &origin.group).into())
            .defer(delay);
        self.retry_in(slot, delay);
    }
}
