use std::time::{Duration, Instant};

use async_trait::async_trait;
use bytes::Bytes;

use super::{Lease, Monitor, errors};
use crate::{DeadLetter, FailureRecord, Message, Result, Topic};

/// A request to join a group.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Subscribe {
    /// The group's name.
    pub group: String,
    /// Its topics. Deliveries name them by their place in this list.
    pub topics: Vec<Topic>,
    /// The most unfinished messages that the runtime will hold in memory.
    pub prefetch: usize,
    /// The same in bytes. An adapter that fetches ahead keeps no more than this in memory.
    pub prefetch_bytes: usize,
    /// How many messages keep every handler busy.
    pub concurrency: usize,
    /// How long running handlers may take to finish once their lease is revoked.
    pub shutdown_timeout: Duration,
    /// Where the subscription reports. It must signal `Ready` once it is.
    pub monitor: Monitor,
}

impl Subscribe {
    /// Makes a request, with a consumer's default settings for the rest.
    pub fn new(group: String, topics: Vec<Topic>, prefetch: usize, monitor: Monitor) -> Self {
        Self {
            group,
            topics,
            prefetch,
            prefetch_bytes: 32 << 20,
            concurrency: 16,
            shutdown_timeout: Duration::from_secs(20),
            monitor,
        }
    }
}

/// How much the runtime can take. The first message may be over `bytes`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Demand {
    /// The most messages; at least 1.
    pub messages: usize,
    /// Stop after this many bytes.
    pub bytes: usize,
}

impl Demand {
    /// Makes a demand.
    pub fn new(messages: usize, bytes: usize) -> Self {
        Self { messages, bytes }
    }

    /// Counts a message against the demand.
    pub fn take(&mut self, message: &Message) {
        self.messages = self.messages.saturating_sub(1);
        self.bytes = self.bytes.saturating_sub(message.size());
    }

    /// Whether there is room for another message.
    pub fn is_open(&self) -> bool {
        self.messages > 0 && self.bytes > 0
    }
}

/// Names a delivery to the adapter that made it. The runtime only ever compares the numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Receipt {
    source: u64,
    position: u64,
}

impl Receipt {
    /// Makes a receipt.
    pub fn new(source: u64, position: u64) -> Self {
        Self { source, position }
    }

    /// Where the delivery came from, such as a partition or a channel.
    pub fn source(self) -> u64 {
        self.source
    }

    /// Its place there, such as an offset or a delivery tag.
    pub fn position(self) -> u64 {
        self.position
    }
}

/// A message that this instance now owns.
#[derive(Debug)]
#[non_exhaustive]
pub struct Delivery {
    /// How to settle it.
    pub receipt: Receipt,
    /// The ownership that it falls under.
    pub lease: Lease,
    /// Its topic's place in [`Subscribe::topics`].
    pub topic: usize,
    /// The message, exactly as it was sent.
    pub message: Message,
    /// The record that was stored with a [`Retry`].
    pub failure: Option<Box<FailureRecord>>,
    /// How often it was delivered before and never settled, where the broker counts that.
    pub redeliveries: u32,
    /// When the broker handed it over, if it then waited in the adapter.
    pub received_at: Option<Instant>,
    /// The broker's own number for the stored message, or a hash of its id, if each delivery has
    /// the same. With it, a message that is buried again after a crash is still one dead letter.
    pub position: Option<u64>,
}

impl Delivery {
    /// A first delivery.
    pub fn new(receipt: Receipt, lease: Lease, topic: usize, message: Message) -> Self {
        Self {
            receipt,
            lease,
            topic,
            message,
            failure: None,
            redeliveries: 0,
            received_at: None,
            position: None,
        }
    }
}

/// A delivery from an unordered topic that must come to the same group again, later.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Retry {
    /// The delivery.
    pub receipt: Receipt,
    /// Its topic's place in [`Subscribe::topics`].
    pub topic: usize,
    /// Its message.
    pub message: Message,
    /// The record to deliver with it.
    pub failure: FailureRecord,
    /// How long from now.
    pub delay: Duration,
}

impl Retry {
    /// Makes a retry.
    pub fn new(
        receipt: Receipt,
        topic: usize,
        message: Message,
        failure: FailureRecord,
        delay: Duration,
    ) -> Self {
        Self { receipt, topic, message, failure, delay }
    }
}

/// A delivery that becomes a dead letter.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Burial {
    /// The delivery.
    pub receipt: Receipt,
    /// Its topic's place in [`Subscribe::topics`].
    pub topic: usize,
    /// What to store.
    pub letter: DeadLetter,
}

impl Burial {
    /// Makes a burial.
    pub fn new(receipt: Receipt, topic: usize, letter: DeadLetter) -> Self {
        Self { receipt, topic, letter }
    }
}

/// A key of an ordered topic, whose oldest unfinished message is stuck in this instance.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct BlockedKey {
    /// Its topic's place in [`Subscribe::topics`].
    pub topic: usize,
    /// The key.
    pub key: Bytes,
}

/// One instance of a group.
///
/// Different methods overlap, but no method overlaps itself. A method that takes a batch gives one
/// result for each entry, and the runtime repeats the entries that failed. Acknowledging or
/// releasing under a lost lease does nothing. A retry or dead letter that was not stored is an error.
#[async_trait]
pub trait Subscription: Send + Sync {
    /// Waits for messages. On an ordered topic, a key's messages come in order, and to one instance
    /// at a time. An error counts as [`Signal::Failed`](super::Signal::Failed).
    ///
    /// The future is dropped only before `close`, which must release whatever it had fetched.
    async fn receive(&self, demand: Demand) -> Result<Vec<Delivery>>;

    /// Finishes deliveries, in any order. The adapter may tell the broker a little later, and at
    /// the latest in `close`.
    async fn acknowledge(&self, batch: &[Receipt]) -> Vec<Result<()>>;

    /// Stores each retry durably, and only then finishes its delivery. The default fails, so
    /// the delivery stays unfinished.
    async fn retry(&self, batch: &[Retry]) -> Vec<Result<()>> {
        vec![Err(errors::unimplemented("Subscription::retry")); batch.len()]
    }

    /// Stores each dead letter durably, and only then finishes its delivery. A dead letter
    /// whose id is stored already is no error, and a scan shows it once. The default fails, so the
    /// delivery stays unfinished.
    async fn bury(&self, batch: &[Burial]) -> Vec<Result<()>> {
        vec![Err(errors::unimplemented("Subscription::bury")); batch.len()]
    }

    /// Gives deliveries back unhandled. It is called only for a revoked lease, and before `close`.
    async fn release(&self, _batch: &[Receipt]) {}

    /// Renews the lease on every unfinished delivery. It is called four times in each
    /// [`lease`](super::Capabilities::lease), even when there are none.
    async fn extend(&self, _unfinished: &[Receipt]) -> Result<()> {
        Ok(())
    }

    /// Names the keys whose messages would only wait, because an earlier one is stuck. Each call
    /// replaces the last. An adapter that can leave their further messages in the broker should,
    /// also in a `receive` that is already waiting. The runtime moves any that still come to a
    /// temporary file. It must not block.
    fn set_blocked_keys(&self, _keys: &[BlockedKey]) {}

    /// Leaves the group, and gives every unfinished delivery back. Dropping the subscription must
    /// lead to the same, and never blocks. The default leaves it all to the drop.
    async fn close(&self) {}
}
