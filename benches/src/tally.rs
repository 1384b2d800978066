//! Counts handled messages, and times those after the warm-up.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::job::Job;
use crate::pace::Pace;

/// The result of one run.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Measured {
    pub msgs_per_sec: f64,
    /// Of the client's process, and not of the broker.
    pub cpu_us_per_msg: f64,
    /// Known on Linux alone.
    pub peak_memory_bytes: Option<f64>,
    /// p50, p99 and p99.9.
    pub latency_ms: Option<[f64; 3]>,
}

impl Measured {
    pub fn with_latencies(self, latencies: &mut [Duration]) -> Self {
        latencies.sort();
        let at =
            |share: f64| latencies[(latencies.len() as f64 * share) as usize].as_secs_f64() * 1e3;
        Self { latency_ms: (!latencies.is_empty()).then(|| [0.5, 0.99, 0.999].map(at)), ..self }
    }
}

/// The time, and the CPU time used so far.
pub struct Mark(Instant, Duration);

impl Mark {
    pub fn now() -> Self {
        Self(Instant::now(), clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap_or_default())
    }

    pub fn until(&self, end: &Self, messages: u64) -> Measured {
        Measured {
            msgs_per_sec: messages as f64 / (end.0 - self.0).as_secs_f64(),
            cpu_us_per_msg: (end.1 - self.1).as_secs_f64() * 1e6 / messages as f64,
            peak_memory_bytes: peak_memory(),
            latency_ms: None,
        }
    }
}

fn peak_memory() -> Option<f64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    Some(status.split_once("VmHWM:")?.1.split_whitespace().next()?.parse::<f64>().ok()? * 1024.0)
}

pub struct Tally {
    warm_up: u64,
    total: u64,
    count: AtomicU64,
    sum: AtomicU64,
    marks: [OnceLock<Mark>; 2],
    passed: watch::Sender<u64>,
    pub pace: OnceLock<Pace>,
    latencies: Mutex<Vec<Duration>>,
}

impl Tally {
    pub fn new(job: &Job) -> Self {
        let (count, sum, marks, passed, pace, latencies) = Default::default();
        Self {
            warm_up: job.warm_up(),
            total: job.total(),
            count,
            sum,
            marks,
            passed,
            pace,
            latencies,
        }
    }

    /// Returns whether that was the last.
    pub fn add(&self, number: u64) -> bool {
        if let Some(pace) = self.pace.get() {
            let mut latencies = self.latencies.lock().unwrap_or_else(PoisonError::into_inner);
            latencies.push(pace.due(number.max(pace.first)).elapsed());
        }
        self.sum.fetch_add(number, Ordering::Relaxed);
        let count = self.count.fetch_add(1, Ordering::AcqRel) + 1;
        if count == self.warm_up || count == self.total {
            self.marks[usize::from(count == self.total)].get_or_init(Mark::now);
            self.passed.send_modify(|passed| *passed = count.max(*passed));
        }
        count >= self.total
    }

    pub fn count(&self) -> u64 {
        self.count.load(Ordering::Acquire)
    }

    pub fn is_complete(&self) -> bool {
        self.count() >= self.total
    }

    pub async fn warmed_up(&self) {
        drop(self.passed.subscribe().wait_for(|passed| *passed >= self.warm_up).await);
    }

    pub async fn complete(&self) {
        drop(self.passed.subscribe().wait_for(|passed| *passed >= self.total).await);
    }

    /// Fails unless the count and the sum of the numbers are exact.
    pub fn measured(&self) -> Result<Measured> {
        let (total, count) = (self.total, self.count.load(Ordering::SeqCst));
        let is_exact = count == total && self.sum.load(Ordering::SeqCst) == total * (total - 1) / 2;
        ensure!(is_exact, "{count} of {total} messages, or the wrong ones");
        let (start, end) =
            self.marks[0].get().zip(self.marks[1].get()).context("it was not timed")?;
        let mut latencies = self.latencies.lock().unwrap_or_else(PoisonError::into_inner);
        Ok(start.until(end, total - self.warm_up).with_latencies(&mut latencies))
    }
}
