//! The messages, and how a run is timed and counted.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use ferrybus::{IntegrationEvent, Topic};
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

pub const TOPIC: Topic = Topic::unordered("readings");
pub const GROUP: &str = "bench";

/// Almost all of it is one string, which is the cheapest JSON to decode and so hides the least overhead.
#[derive(Serialize, Deserialize, IntegrationEvent)]
#[event(name = "bench.reading", topic = TOPIC)]
pub struct Reading {
    pub number: u64,
    pub text: String,
}

/// How much work a run does.
#[derive(Clone, Copy, Debug)]
pub struct Workload {
    /// How many messages are timed. A tenth as many go first, as a warm-up.
    pub messages: u64,
    /// The size of each payload.
    pub payload_bytes: usize,
}

impl Workload {
    pub(crate) fn warm_up(self) -> u64 {
        self.messages.div_ceil(10)
    }

    pub(crate) fn total(self) -> u64 {
        self.warm_up() + self.messages
    }

    /// Each publisher encodes this again and again, with a new number.
    pub(crate) fn reading(self) -> Reading {
        Reading {
            number: 0,
            text: "x".repeat(self.payload_bytes - r#"{"number":100000,"text":""}"#.len()),
        }
    }
}

/// A namespace of its own for one run.
#[derive(Clone, Debug)]
pub struct Arena {
    pub(crate) broker_url: String,
    namespace: String,
}

impl Arena {
    pub(crate) fn new(broker_url: &str) -> Self {
        Self {
            broker_url: broker_url.to_owned(),
            namespace: format!("b{}", uuid::Uuid::now_v7().simple()),
        }
    }

    pub(crate) fn url(&self) -> String {
        format!(
            "{}{}namespace={}",
            self.broker_url,
            if self.broker_url.contains('?') { '&' } else { '?' },
            self.namespace
        )
    }

    pub(crate) fn name(&self, name: &str) -> String {
        format!("{}--{name}", self.namespace)
    }
}

/// Counts handled messages, and times those after the warm-up.
pub struct Finish {
    workload: Workload,
    count: AtomicU64,
    sum: AtomicU64,
    started: OnceLock<Instant>,
    ended: OnceLock<Instant>,
    done: Notify,
}

impl Finish {
    pub fn new(workload: Workload) -> Self {
        let (count, sum, started, ended, done) = Default::default();
        Self { workload, count, sum, started, ended, done }
    }

    /// Gives whether that was the last.
    pub fn add(&self, reading: &Reading) -> bool {
        self.sum.fetch_add(reading.number, Ordering::Relaxed);
        let count = self.count.fetch_add(1, Ordering::AcqRel) + 1;
        if count == self.workload.warm_up() {
            self.started.get_or_init(Instant::now);
        } else if count == self.workload.total() {
            self.ended.get_or_init(Instant::now);
            self.done.notify_one();
        }
        count >= self.workload.total()
    }

    pub async fn reached(&self) {
        self.done.notified().await;
    }

    /// Fails unless each number came exactly once.
    pub fn elapsed(&self) -> Result<Duration> {
        let (total, count) = (self.workload.total(), self.count.load(Ordering::SeqCst));
        ensure!(
            count == total && self.sum.load(Ordering::SeqCst) == total * (total - 1) / 2,
            "{count} of {total} messages, or the wrong ones"
        );
        Ok(*self.ended.get().context("no end")? - *self.started.get().context("no start")?)
    }
}
