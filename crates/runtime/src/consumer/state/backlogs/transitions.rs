//! How messages move between the in-flight table and the backlogs.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use ferrybus_core::adapter::{BlockedKey, LeaseState};
use tokio::time::Instant;

use super::{Backlog, BacklogStep, Chunk, ChunkId, Content, LONG_BLOCKED};
use crate::consumer::spill::{Extent, Spilled};
use crate::consumer::state::breaker::MANY;
use crate::consumer::state::events::{Arrival, LongBlocked, Notice};
use crate::consumer::state::message::{InFlight, Key, Phase};
use crate::consumer::state::window::Load;
use crate::consumer::state::{ConsumerState, Slot};

/// A key is blocked once its oldest message has failed, or has run for this long.
const STUCK_AFTER: Duration = Duration::from_secs(5);
const REVIEW_AGAIN: Duration = Duration::from_secs(1);
const AFTER_A_FAILED_WRITE: Duration = Duration::from_secs(10);
const LARGEST_CHUNK: usize = 256;
/// Each spilled message still takes some memory, here and in the adapter.
const MOST_SPILLED: Load = Load { messages: 250_000, bytes: 1 << 30 };

impl ConsumerState {
    fn largest_chunk(&self) -> Load {
        let Load { messages, bytes } = self.window.limit;
        Load { messages: (messages / 4).min(LARGEST_CHUNK), bytes: bytes / 4 }
    }

    /// During a pause every key is stuck, and the rest of the topic is better off in the broker. But
    /// if only a few keys have failed, their backlogs may be all that keeps healthy ones out of reach.
    fn is_every_key_stuck(&self) -> bool {
        let possible_probes = self.ready.len() + self.paused.len() + self.running;
        self.is_paused_on_request || (self.breaker.is_open() && possible_probes >= MANY)
    }

    fn needs_memory(&self) -> bool {
        self.window.is_half_full(self.backlogs.in_memory) && !self.is_every_key_stuck()
    }

    pub(in crate::consumer::state) fn add_to_backlog(&mut self, key: &Key, message: InFlight) {
        let largest = self.largest_chunk();
        if let Some(backlog) = self.backlogs.by_key.get_mut(key) {
            let mut chunks = std::mem::take(&mut backlog.chunks);
            self.backlogs.append(&mut chunks, message, largest);
            self.backlogs.by_key.entry(key.clone()).and_modify(|backlog| backlog.chunks = chunks);
        }
    }

    /// Moves the messages that are queued behind a stuck one to the front of their key's backlog.
    fn block(&mut self, key: Key, since: Instant) {
        let (mut chunks, largest) = (VecDeque::new(), self.largest_chunk());
        for slot in self.keys.take_waiting(&key) {
            let message = self.messages.remove(slot);
            self.window.held -= Load::of(&message);
            self.backlogs.append(&mut chunks, message, largest);
        }
        self.backlogs.have_keys_changed |= !self.backlogs.has(&key);
        let empty = Backlog { chunks: VecDeque::new(), last_progress: since };
        let backlog = self.backlogs.by_key.entry(key).or_insert(empty);
        chunks.into_iter().rev().for_each(|chunk| backlog.chunks.push_front(chunk));
    }

    /// Called when a key has no message left but those of its backlog.
    pub(in crate::consumer::state) fn advance_backlog(&mut self, key: Key) {
        while let Some(backlog) = self.backlogs.by_key.get_mut(&key)
            && !self.keys.has(&key)
        {
            let is_in_memory = |chunk: &mut Chunk| !matches!(chunk.content, Content::File(_));
            match backlog.chunks.pop_front_if(is_in_memory) {
                Some(chunk) => {
                    self.backlogs.subtract(&chunk);
                    if let Content::Memory(messages) | Content::Writing(messages) = chunk.content {
                        messages.into_iter().for_each(|message| self.enter(message));
                    }
                }
                None if backlog.chunks.is_empty() => {
                    self.backlogs.by_key.remove(&key);
                    self.backlogs.have_keys_changed = true;
                }
                None => return self.backlogs.to_read.push_back(key),
            }
        }
    }

    fn wants_read(&self) -> bool {
        !self.backlogs.to_read.is_empty() && self.window.held.is_below(self.window.limit)
    }

    fn wants_write(&self) -> bool {
        let backlogs = &self.backlogs;
        backlogs.in_memory.messages > 0
            && backlogs.write_again_at.is_none()
            && backlogs.spilled.is_below(MOST_SPILLED)
            && self.needs_memory()
    }

    #[inline]
    pub(in crate::consumer::state) fn has_backlog_step(&self) -> bool {
        self.backlogs.have_keys_changed || self.wants_read() || self.wants_write()
    }

    /// Its result must be reported before the next call.
    pub fn next_backlog_step(&mut self) -> Option<BacklogStep> {
        if std::mem::take(&mut self.backlogs.have_keys_changed) {
            let blocked = |(topic, key): &Key| BlockedKey { topic: *topic, key: key.clone() };
            return Some(BacklogStep::Tell(self.backlogs.by_key.keys().map(blocked).collect()));
        }
        while self.wants_read()
            && let Some(key) = self.backlogs.to_read.pop_front()
        {
            let first = self.backlogs.by_key.get(&key).and_then(|backlog| backlog.chunks.front());
            if let Some(Chunk { id, lease, receipts, content: Content::File(extent), .. }) = first
                && !self.keys.has(&key)
            {
                let (extent, lease, receipts) = (extent.clone(), lease.clone(), receipts.clone());
                let (topic, chunk) = (key.0, ChunkId { key, id: *id });
                return Some(BacklogStep::Read { chunk, extent, topic, lease, receipts });
            }
        }
        self.wants_write().then(|| {
            let mut writes = Vec::new();
            for (key, backlog) in &mut self.backlogs.by_key {
                for chunk in &mut backlog.chunks {
                    let Content::Memory(messages) = &mut chunk.content else { continue };
                    let spilled = messages.iter().map(|message| Spilled {
                        received: Arc::clone(&message.received),
                        is_redelivered: message.is_redelivered,
                    });
                    writes.push((ChunkId { key: key.clone(), id: chunk.id }, spilled.collect()));
                    chunk.content = Content::Writing(std::mem::take(messages));
                }
            }
            BacklogStep::Write(writes)
        })
    }

    /// With no extent, the write has failed. The chunk may have left meanwhile.
    pub fn chunk_written(&mut self, id: &ChunkId, extent: Option<Extent>) {
        let Some(chunk) = self.backlogs.find(id) else { return };
        let (load, Content::Writing(messages)) = (chunk.load, &mut chunk.content) else { return };
        let Some(extent) = extent else {
            chunk.content = Content::Memory(std::mem::take(messages));
            return self.backlogs.write_again_at = Some(self.now + AFTER_A_FAILED_WRITE);
        };
        chunk.content = Content::File(extent);
        self.backlogs.in_memory -= load;
        self.backlogs.spilled += load;
    }

    pub fn chunk_read(&mut self, ChunkId { key, id }: ChunkId, arrivals: Vec<Arrival>) {
        let backlog = self.backlogs.by_key.get_mut(&key);
        if let Some(chunk) = backlog.and_then(|it| it.chunks.pop_front_if(|first| first.id == id)) {
            self.backlogs.subtract(&chunk);
            for arrival in arrivals {
                self.enter(InFlight::from(Arrival { since: chunk.since, ..arrival }));
            }
            self.advance_backlog(key);
        }
    }

    pub fn spilled_messages(&self) -> usize {
        self.backlogs.spilled.messages
    }

    /// Drops the chunks whose leases are no longer held. Returns the keys that had any.
    pub(in crate::consumer::state) fn sweep_backlogs(&mut self) -> Vec<Key> {
        let (mut keys, mut leaving) = (Vec::new(), Vec::new());
        for (key, backlog) in &mut self.backlogs.by_key {
            let is_held = |chunk: &Chunk| chunk.lease.state() == LeaseState::Held;
            if !backlog.chunks.iter().all(is_held) {
                let (kept, gone): (_, VecDeque<_>) = backlog.chunks.drain(..).partition(is_held);
                backlog.chunks = kept;
                keys.push(key.clone());
                leaving.extend(gone);
            }
        }
        for chunk in leaving {
            self.backlogs.subtract(&chunk);
            chunk.receipts.iter().for_each(|it| self.settlements.give_back(*it, &chunk.lease));
        }
        keys
    }

    /// Blocks the keys that are stuck, at once if the window needs their room, and reports those that stay so.
    pub(in crate::consumer::state) fn review_keys(&mut self) {
        let (now, needs_memory) = (self.now, self.needs_memory());
        self.backlogs.write_again_at.take_if(|again| *again <= now);
        if self.backlogs.review_at.take_if(|review| *review <= now).is_none() {
            return;
        }
        let has_turn = |(slot, message): (Slot, &InFlight)| {
            let key = message.key().filter(|_| message.phase != Phase::Queued)?;
            (self.keys.has_waiting(&key) || self.backlogs.has(&key)).then_some((slot, key))
        };
        let heads =
            self.messages.iter().filter(|_| !self.is_every_key_stuck()).filter_map(has_turn);
        let (mut long_blocked, mut reviews) = (Vec::new(), Vec::new());
        for (slot, key) in Vec::from_iter(heads) {
            let head = &self.messages[slot];
            let is_waiting = match head.phase {
                Phase::Ready | Phase::Running { .. } => head.failure.is_some(),
                _ => true,
            };
            let is_slow =
                matches!(head.phase, Phase::Running { since } if now - since >= STUCK_AFTER);
            let has_waited = head.failure.is_some() || now - head.turn_since >= REVIEW_AGAIN;
            let is_stuck = is_slow || (is_waiting && has_waited);
            let (turn_since, due) =
                (head.turn_since, head.due.filter(|_| head.phase == Phase::Delayed));
            // An adapter may have a smaller window of its own, which the key has filled already.
            let block_at = turn_since + STUCK_AFTER;
            if is_stuck && (needs_memory || block_at <= now) {
                self.block(key.clone(), turn_since);
            }
            // A slow handler with a message or two behind it is no trouble.
            let since = match self.backlogs.by_key.get(&key) {
                Some(backlog) if is_waiting || backlog.chunks.len() > 1 => {
                    Some(backlog.last_progress)
                }
                _ => is_waiting.then_some(turn_since),
            };
            let report_at = since.map(|since| since + LONG_BLOCKED);
            if report_at.is_some_and(|at| at <= now) {
                long_blocked.push(LongBlocked { topic: key.0, key: key.1 });
            }
            reviews.extend(report_at.into_iter().chain([block_at]).filter(|at| *at > now));
            reviews.push(due.unwrap_or(now) + REVIEW_AGAIN);
        }
        self.backlogs.review_at = reviews.into_iter().min();
        long_blocked.sort();
        if long_blocked != self.backlogs.long_blocked {
            self.notices.push(Notice::LongBlocked(long_blocked.clone()));
            self.backlogs.long_blocked = long_blocked;
        }
    }
}
