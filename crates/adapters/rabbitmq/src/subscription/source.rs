//! A channel's deliveries, as its receiver and the subscription both see them.

use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use ferrybus_core::adapter::Lease;
use ferrybus_core::{Error, Message, Result};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::acks::Acks;
use crate::connection::{Content, Envelope};
use crate::properties::Properties;
use crate::spill::Kept;
use crate::wire;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Main,
    Rung(usize),
    Shard { number: usize, priority: i32 },
    Held,
}

#[derive(Clone)]
pub(super) struct Spec {
    pub queue: String,
    /// Its place in the subscription.
    pub topic: usize,
    pub role: Role,
    pub prefetch: usize,
}

/// The deliveries of one channel. Its number is the source in their receipts.
pub(super) struct Source {
    pub number: u64,
    pub spec: Spec,
    pub lease: Lease,
    pub acks: Mutex<Acks>,
    pub finished: Notify,
    pub prefetch: AtomicUsize,
    /// How many the runtime holds, and the most that it has lately wanted to.
    pub in_flight: AtomicUsize,
    pub wanted: AtomicUsize,
    pub average_bytes: AtomicUsize,
    /// How many were passed on, and the runtime has not taken yet. Only an ordered queue counts them.
    pub untaken: AtomicUsize,
    /// Why a delivery cannot be read. None after it is passed on.
    pub unreadable: OnceLock<Error>,
    /// Wakes the receiver, when the runtime wants more or a delivery cannot be read.
    pub changed: Notify,
}

impl Source {
    pub fn has_retries(&self) -> bool {
        matches!(self.spec.role, Role::Rung(_))
    }

    pub fn is_ordered(&self) -> bool {
        matches!(self.spec.role, Role::Shard { .. } | Role::Held)
    }

    pub fn check_readable(&self) -> Result<()> {
        self.unreadable.get().cloned().map_or(Ok(()), Err)
    }
}

pub(super) struct Entry {
    pub source: Arc<Source>,
    pub envelope: Envelope,
    pub kept: Kept,
    pub received_at: Instant,
    /// For how long the channel had held nothing when it came.
    pub idle_for: Duration,
}

impl Entry {
    pub fn finish(&self) {
        self.source.acks.lock().finish(self.envelope.tag);
        self.source.finished.notify_one();
    }
}

pub(super) fn read(source: &Source, content: &Content, properties: &Properties) -> Message {
    // An ordered topic's routing key is only the number of its queue.
    let route = content.route().filter(|_| !source.is_ordered());
    wire::read(properties, route, content.body())
}
