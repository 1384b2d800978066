//! Keeps the messages behind a blocked key from using up the window. They wait in chunks, which go
//! to a temporary file when memory is needed, and the adapter is asked to send no more of them.

mod transitions;

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use ferrybus_core::adapter::{BlockedKey, Lease, LeaseState, Receipt};
use tokio::time::Instant;

use super::events::LongBlocked;
use super::message::{InFlight, Key};
use super::window::Load;
use crate::consumer::spill::{Extent, Spilled};

/// Health names a key that has been blocked for this long.
pub(in crate::consumer) const LONG_BLOCKED: Duration = Duration::from_secs(60);
const REVIEW_SOON: Duration = Duration::from_millis(50);

/// Consecutive messages of one key.
struct Chunk {
    id: u64,
    lease: Lease,
    receipts: Vec<Receipt>,
    /// When the broker handed the first over.
    since: Instant,
    load: Load,
    content: Content,
}

enum Content {
    Memory(Vec<InFlight>),
    /// It is in memory until the write has ended, and takes no more messages.
    Writing(Vec<InFlight>),
    File(Extent),
}

struct Backlog {
    chunks: VecDeque<Chunk>,
    /// When a message of the key last succeeded, or else when the key was blocked.
    last_progress: Instant,
}

#[derive(Clone)]
pub(in crate::consumer) struct ChunkId {
    key: Key,
    id: u64,
}

/// Work for the loop that owns the temporary file.
pub(in crate::consumer) enum BacklogStep {
    Tell(Vec<BlockedKey>),
    Write(Vec<(ChunkId, Vec<Spilled>)>),
    Read { chunk: ChunkId, extent: Extent, topic: usize, lease: Lease, receipts: Vec<Receipt> },
}

#[derive(Default)]
pub(super) struct Backlogs {
    by_key: BTreeMap<Key, Backlog>,
    chunks_made: u64,
    pub in_memory: Load,
    pub spilled: Load,
    /// Keys whose turn it is, and whose next chunk is in the file.
    to_read: VecDeque<Key>,
    have_keys_changed: bool,
    review_at: Option<Instant>,
    write_again_at: Option<Instant>,
    long_blocked: Vec<LongBlocked>,
}

impl Backlogs {
    pub fn is_empty(&self) -> bool {
        self.by_key.is_empty()
    }

    pub fn has(&self, key: &Key) -> bool {
        self.by_key.contains_key(key)
    }

    pub fn review_soon(&mut self, now: Instant) {
        let soon = now + REVIEW_SOON;
        self.review_at = Some(self.review_at.map_or(soon, |review| review.min(soon)));
    }

    pub fn next_alarm(&self) -> Option<Instant> {
        self.review_at.into_iter().chain(self.write_again_at).min()
    }

    fn chunks(&self) -> impl Iterator<Item = &Chunk> {
        self.by_key.values().flat_map(|backlog| &backlog.chunks)
    }

    pub fn receipts(&self) -> impl Iterator<Item = Receipt> {
        self.chunks().flat_map(|chunk| chunk.receipts.iter().copied())
    }

    pub fn oldest(&self) -> Option<Instant> {
        self.chunks().map(|chunk| chunk.since).min()
    }

    /// Adds a message to the end of these chunks.
    fn append(&mut self, chunks: &mut VecDeque<Chunk>, message: InFlight, largest: Load) {
        let (size, receipt) = (Load::of(&message), message.receipt);
        self.in_memory += size;
        if let Some(last) = chunks.back_mut()
            && let Content::Memory(messages) = &mut last.content
            && last.load.is_below(largest)
            && last.lease.state() == LeaseState::Held
        {
            last.load += size;
            last.receipts.push(receipt);
            return messages.push(message);
        }
        self.chunks_made += 1;
        chunks.push_back(Chunk {
            id: self.chunks_made,
            lease: message.received.lease.clone(),
            receipts: vec![receipt],
            since: message.since,
            load: size,
            content: Content::Memory(vec![message]),
        });
    }

    /// Takes a chunk that has left its backlog out of the totals.
    fn subtract(&mut self, chunk: &Chunk) {
        match chunk.content {
            Content::File(_) => self.spilled -= chunk.load,
            _ => self.in_memory -= chunk.load,
        }
    }

    fn find(&mut self, ChunkId { key, id }: &ChunkId) -> Option<&mut Chunk> {
        self.by_key.get_mut(key)?.chunks.iter_mut().rev().find(|chunk| chunk.id == *id)
    }

    /// Forgets the subscription that has ended.
    pub fn reset(&mut self, now: Instant) {
        *self = Self { long_blocked: std::mem::take(&mut self.long_blocked), ..Self::default() };
        self.note_progress(None, now);
    }

    /// Called when a message has left, with its key if it succeeded.
    #[inline]
    pub fn note_progress(&mut self, key: Option<&Key>, now: Instant) {
        if let Some(backlog) = key.and_then(|key| self.by_key.get_mut(key)) {
            backlog.last_progress = now;
        }
        if !self.long_blocked.is_empty() {
            self.review_soon(now);
        }
    }
}
