//! One instance of a group.

use std::collections::HashSet;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use ferrybus::adapter::{
    Burial, Delivery, Demand, Lease, Receipt, Retry, Signal, Subscribe, Subscription, async_trait,
    errors,
};
use ferrybus::{FailureRecord, Message, Result};

use crate::{Queue, Toy};

fn new_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

pub(crate) struct Entry {
    id: u64,
    message: Message,
    failure: Option<FailureRecord>,
    due: Instant,
    owner: Option<u64>,
}

impl Entry {
    pub fn new(message: &Message) -> Self {
        Self {
            id: new_id(),
            message: message.clone(),
            failure: None,
            due: Instant::now(),
            owner: None,
        }
    }
}

pub(crate) struct Instance {
    toy: Toy,
    request: Subscribe,
    id: u64,
    lease: Lease,
}

impl Instance {
    pub fn join(toy: Toy, request: Subscribe) -> Self {
        request.monitor.signal(Signal::Ready);
        Self { toy, id: new_id(), lease: request.monitor.lease(), request }
    }

    fn queue<T>(&self, topic: usize, change: impl FnOnce(&mut Queue) -> T) -> Result<T> {
        let name = self.request.topics[topic].name();
        self.toy.queue(name, &self.request.group, change).map_err(|_| errors::group_deleted(name))
    }

    /// On an ordered topic, it leaves alone the keys that another instance has.
    fn claim(&self, topic: usize, queue: &mut Queue, demand: &mut Demand) -> Vec<Delivery> {
        let is_ordered = self.request.topics[topic].is_ordered();
        let theirs = queue
            .entries
            .iter()
            .filter(|entry| is_ordered && entry.owner.is_some_and(|id| id != self.id));
        let taken: HashSet<_> = theirs.map(|entry| entry.message.key().cloned()).collect();
        let (now, mut deliveries) = (Instant::now(), Vec::new());
        for entry in
            queue.entries.iter_mut().filter(|entry| entry.owner.is_none() && entry.due <= now)
        {
            if demand.is_open() && !taken.contains(&entry.message.key().cloned()) {
                demand.take(&entry.message);
                entry.owner = Some(self.id);
                let receipt = Receipt::new(topic as u64, entry.id);
                let mut delivery =
                    Delivery::new(receipt, self.lease.clone(), topic, entry.message.clone());
                delivery.failure = entry.failure.clone().map(Box::new);
                deliveries.push(delivery);
            }
        }
        deliveries
    }

    /// Removes a delivery, and stores whatever takes its place in the same step.
    fn finish(&self, receipt: Receipt, store: impl FnOnce(&mut Queue)) -> Result<()> {
        self.queue(receipt.source() as usize, |queue| {
            store(queue);
            queue.entries.retain(|entry| entry.id != receipt.position());
        })
    }

    fn give_back(&self) {
        for topic in 0..self.request.topics.len() {
            // A group that was deleted has nothing to take back.
            let _ = self.queue(topic, |queue| {
                queue
                    .entries
                    .iter_mut()
                    .for_each(|entry| _ = entry.owner.take_if(|id| *id == self.id));
            });
        }
    }
}

#[async_trait]
impl Subscription for Instance {
    async fn receive(&self, mut demand: Demand) -> Result<Vec<Delivery>> {
        let mut deliveries = Vec::new();
        while deliveries.is_empty() {
            tokio::time::sleep(Duration::from_millis(2)).await;
            for topic in 0..self.request.topics.len() {
                deliveries
                    .extend(self.queue(topic, |queue| self.claim(topic, queue, &mut demand))?);
            }
        }
        Ok(deliveries)
    }

    async fn acknowledge(&self, batch: &[Receipt]) -> Vec<Result<()>> {
        batch.iter().map(|receipt| self.finish(*receipt, |_| ())).collect()
    }

    async fn retry(&self, batch: &[Retry]) -> Vec<Result<()>> {
        let copy = |retry: &Retry| Entry {
            failure: Some(retry.failure.clone()),
            due: Instant::now() + retry.delay,
            ..Entry::new(&retry.message)
        };
        batch
            .iter()
            .map(|retry| self.finish(retry.receipt, |queue| queue.entries.push(copy(retry))))
            .collect()
    }

    async fn bury(&self, batch: &[Burial]) -> Vec<Result<()>> {
        batch
            .iter()
            .map(|one| self.finish(one.receipt, |queue| queue.dead.push(one.letter.clone())))
            .collect()
    }

    async fn close(&self) {
        self.give_back();
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        self.give_back();
    }
}
