//! The shards that one instance holds, and the records that it has read from them. It does no I/O.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use ferrybus_core::Message;
use ferrybus_core::adapter::{Delivery, Demand, Lease, LeaseState, Receipt, stable_hash};
use tokio::sync::Notify;
use tokio_util::sync::DropGuard;

use crate::cursor::{Checkpoint, Cursor};
use crate::table::Change;

/// Receipts from shards start here. Those below come from retry queues.
pub(crate) const FIRST_SOURCE: u64 = ferrybus_adapter_kit::QueueSubscription::OUTER_SOURCES;

pub(crate) struct Waiting {
    pub offset: u64,
    pub sequence: String,
    pub message: Message,
    pub read_at: Instant,
}

pub(crate) struct Held {
    pub id: String,
    /// It is new for each claim, so a write that was delayed cannot touch a later one.
    pub token: String,
    pub topic: usize,
    pub lease: Lease,
    pub cursor: Cursor,
    pub saved: Option<Checkpoint>,
    pub waiting: VecDeque<Waiting>,
    /// The offsets that the runtime has.
    pub in_flight: HashSet<u64>,
    /// Its reader has found a record, or the newest position.
    pub is_flowing: bool,
    /// It is closed, and has been read to its end.
    pub is_read: bool,
    /// Tells its reader that `waiting` is empty.
    pub emptied: Arc<Notify>,
    pub _reader: DropGuard,
}

impl Held {
    pub fn is_revoked(&self) -> bool {
        self.lease.state() != LeaseState::Held
    }

    /// What to write now, if anything.
    pub fn change(&self) -> Option<Change> {
        let checkpoint = self.cursor.checkpoint().filter(|now| self.saved.as_ref() != Some(now));
        let ends = self.is_read && self.cursor.is_all_finished();
        let frees = ends || (self.is_revoked() && self.in_flight.is_empty());
        (frees || checkpoint.is_some()).then_some(Change { checkpoint, frees, ends })
    }
}

#[derive(Default)]
pub(crate) struct Shards {
    /// By the source in their receipts, which is new for each claim.
    pub held: BTreeMap<u64, Held>,
    claims: u64,
    /// The source that gave the last delivery.
    turn: u64,
}

impl Shards {
    pub fn add(&mut self, shard: Held) -> u64 {
        self.claims += 1;
        self.held.insert(FIRST_SOURCE + self.claims, shard);
        FIRST_SOURCE + self.claims
    }

    pub fn of_topic(&self, topic: usize) -> impl Iterator<Item = (u64, &Held)> {
        self.held
            .iter()
            .filter(move |shard| shard.1.topic == topic)
            .map(|shard| (*shard.0, shard.1))
    }

    /// Takes from each shard in turn, so that a backlog in one starves no other.
    pub fn take(&mut self, mut demand: Demand) -> Vec<Delivery> {
        let has_work =
            |shard: &(&u64, &mut Held)| !shard.1.waiting.is_empty() && !shard.1.is_revoked();
        let mut busy = VecDeque::from_iter(self.held.iter_mut().filter(has_work));
        busy.rotate_left(busy.partition_point(|shard| *shard.0 <= self.turn));
        let mut deliveries = Vec::new();
        while demand.is_open()
            && let Some((source, shard)) = busy.pop_front()
            && let Some(Waiting { offset, sequence, message, read_at }) = shard.waiting.pop_front()
        {
            demand.take(&message);
            let receipt = Receipt::new(*source, offset);
            let mut delivery = Delivery::new(receipt, shard.lease.clone(), shard.topic, message);
            delivery.position =
                Some(stable_hash(shard.id.as_bytes().iter().chain(sequence.as_bytes())));
            delivery.received_at = Some(read_at);
            deliveries.push(delivery);
            shard.in_flight.insert(offset);
            self.turn = *source;
            match shard.waiting.is_empty() {
                true => shard.emptied.notify_one(),
                false => busy.push_back((source, shard)),
            }
        }
        deliveries
    }

    /// Takes back a delivery, which `is_finished` or is left for the next holder. Returns whether that
    /// lets its shard go.
    pub fn settle(&mut self, receipt: Receipt, is_finished: bool) -> bool {
        let Some(shard) = self.held.get_mut(&receipt.source()) else { return false };
        if shard.in_flight.remove(&receipt.position()) && is_finished {
            shard.cursor.finish(receipt.position());
        }
        shard.in_flight.is_empty() && (shard.is_read || shard.is_revoked())
    }
}
