use std::sync::atomic::{AtomicUsize, Ordering};

use ferrybus_core::Result;
use ferrybus_core::adapter::{
    BlockedKey, Burial, Delivery, Demand, Lease, Receipt, Retry, Signal, Subscribe, Subscription,
    async_trait, errors,
};
use tokio::time::{Instant, timeout_at};

use crate::client::Memory;
use crate::queue::{Entry, Queue};

pub(crate) struct MemorySubscription {
    memory: Memory,
    request: Subscribe,
    number: u64,
    lease: Lease,
    /// Topics take turns at being first, so that a busy one starves no other.
    turn: AtomicUsize,
}

impl MemorySubscription {
    pub fn new(memory: Memory, request: Subscribe) -> Self {
        request.monitor.signal(Signal::Ready);
        let (number, lease) = (memory.broker.next_number(), request.monitor.lease());
        Self { memory, request, number, lease, turn: AtomicUsize::new(0) }
    }

    fn with_queue<T>(&self, topic: usize, change: impl FnOnce(&mut Queue) -> T) -> Option<T> {
        self.memory.with_queue(self.request.topics[topic].name(), &self.request.group, change).ok()
    }

    /// Finishes each entry's delivery, and lets `then` put something in its place.
    fn settle<T>(
        &self,
        batch: &[T],
        receipt: fn(&T) -> Receipt,
        then: impl Fn(&T, &mut Queue),
    ) -> Vec<Result<()>> {
        for item in batch {
            let receipt = receipt(item);
            self.with_queue(receipt.source() as usize, |queue| {
                queue.finish(receipt.position()).map(|_| then(item, queue))
            });
        }
        self.memory.broker.changed.notify_waiters();
        vec![Ok(()); batch.len()]
    }

    fn give_back(&self) {
        for topic in 0..self.request.topics.len() {
            self.with_queue(topic, |queue| queue.give_back(self.number));
        }
        self.memory.broker.changed.notify_waiters();
    }
}

#[async_trait]
impl Subscription for MemorySubscription {
    async fn receive(&self, mut demand: Demand) -> Result<Vec<Delivery>> {
        let count = self.request.topics.len();
        loop {
            let changed = self.memory.broker.changed.notified();
            let (mut deliveries, mut next_due) = (Vec::new(), None);
            let turn = self.turn.fetch_add(1, Ordering::Relaxed) % count;
            for topic in (turn..count).chain(0..turn) {
                let (found, due) = self
                    .with_queue(topic, |queue| {
                        (queue.take(self.number, &mut demand), queue.next_due())
                    })
                    .ok_or_else(|| errors::group_deleted(self.request.topics[topic].name()))?;
                next_due = next_due.into_iter().chain(due).min();
                for (number, Entry { message, failure }) in found {
                    let mut delivery = Delivery::new(
                        Receipt::new(topic as u64, number),
                        self.lease.clone(),
                        topic,
                        message,
                    );
                    (delivery.failure, delivery.position) = (failure, Some(number));
                    deliveries.push(delivery);
                }
            }
            match next_due {
                _ if !deliveries.is_empty() => return Ok(deliveries),
                Some(due) => drop(timeout_at(due, changed).await),
                None => changed.await,
            }
        }
    }

    async fn acknowledge(&self, batch: &[Receipt]) -> Vec<Result<()>> {
        self.settle(batch, |receipt| *receipt, |_, _| ())
    }

    async fn retry(&self, batch: &[Retry]) -> Vec<Result<()>> {
        let delay = |retry: &Retry, queue: &mut Queue| {
            let entry = Entry {
                message: retry.message.clone(),
                failure: Some(retry.failure.clone().into()),
            };
            queue.delay(retry.receipt.position(), entry, Instant::now() + retry.delay);
        };
        self.settle(batch, |retry| retry.receipt, delay)
    }

    async fn bury(&self, batch: &[Burial]) -> Vec<Result<()>> {
        let store = |burial: &Burial, queue: &mut Queue| {
            queue.add_dead_letter(self.memory.broker.next_number(), &burial.letter);
        };
        self.settle(batch, |burial| burial.receipt, store)
    }

    fn set_blocked_keys(&self, keys: &[BlockedKey]) {
        for topic in 0..self.request.topics.len() {
            let keys = keys.iter().filter(|it| it.topic == topic).map(|it| it.key.clone());
            self.with_queue(topic, |queue| queue.block(self.number, keys));
        }
        self.memory.broker.changed.notify_waiters();
    }

    async fn close(&self) {
        self.give_back();
    }
}

impl Drop for MemorySubscription {
    fn drop(&mut self) {
        self.give_back();
    }
}
