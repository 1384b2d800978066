//! What the tasks of one subscription share, and what they tell the runtime together.

use std::collections::HashSet;
use std::time::Duration;

use ferrybus_core::adapter::{Signal, Subscribe};
use ferrybus_core::{Error, ErrorKind};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use crate::shards::Shards;
use crate::table::Leases;

#[derive(Default)]
struct Health {
    /// The topics of which this instance has had its share.
    settled: HashSet<usize>,
    /// The parts whose last request failed.
    ailing: HashSet<u64>,
    is_ready: bool,
}

pub(crate) struct Shared {
    pub request: Subscribe,
    /// It is never used again, so an instance that was expelled stays out.
    pub id: String,
    pub poll: Duration,
    /// For each topic.
    pub leases: Vec<Leases>,
    /// For each topic: starts its next round now.
    pub nudges: Vec<Notify>,
    pub shards: Mutex<Shards>,
    pub arrived: Notify,
    pub closing: CancellationToken,
    health: Mutex<Health>,
}

impl Shared {
    pub fn new(request: Subscribe, leases: Vec<Leases>, poll: Duration) -> Self {
        Self {
            id: uuid::Uuid::now_v7().to_string(),
            nudges: leases.iter().map(|_| Notify::new()).collect(),
            shards: Mutex::default(),
            arrived: Notify::new(),
            closing: CancellationToken::new(),
            health: Mutex::default(),
            request,
            poll,
            leases,
        }
    }

    pub fn nudge(&self) {
        self.nudges.iter().for_each(Notify::notify_one);
    }

    pub fn settle(&self, topic: usize) {
        self.health.lock().settled.insert(topic);
    }

    /// Notes how a part's last request went. A part is a topic's place, or a receipt's source.
    pub fn hear(&self, part: u64, trouble: Option<Error>) {
        let is_flowing = self.shards.lock().held.values().all(|shard| shard.is_flowing);
        let mut health = self.health.lock();
        if let Some(error) = trouble {
            health.ailing.insert(part);
            health.is_ready = false;
            return self.request.monitor.signal(Signal::Outage(error));
        }
        health.ailing.remove(&part);
        let is_whole = health.ailing.is_empty() && health.settled.len() == self.leases.len();
        if is_whole && is_flowing && !std::mem::replace(&mut health.is_ready, true) {
            self.request.monitor.signal(Signal::Ready);
        }
    }

    /// For a part that has ended.
    pub fn forget(&self, part: u64) {
        self.health.lock().ailing.remove(&part);
    }

    pub fn fail(&self, error: Error) {
        let error = match error.kind() {
            // Subscribing again creates it, or says that it is missing.
            ErrorKind::NotFound => error.with_kind(ErrorKind::Unavailable),
            _ => error,
        };
        self.request.monitor.signal(Signal::Failed(error));
    }

    /// The others have expelled this instance, or the group was deleted.
    pub fn lose(&self) -> Error {
        let lost = std::mem::take(&mut self.shards.lock().held);
        lost.values().for_each(|shard| shard.lease.lose());
        let error = Error::new(ErrorKind::Unavailable, "this instance has lost its shards");
        self.fail(error.clone());
        error
    }
}
