//! One process's way to the broker.

use std::future::pending;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use ferrybus::{Error, ErrorKind, Result};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, sleep_until};

use crate::lock;
use crate::trace::ProcessId;

/// A dead process's tasks go on running, but nothing that they do is seen or has any effect.
pub struct Process {
    pub id: ProcessId,
    /// How far its wall clock is ahead.
    pub skew: Duration,
    is_dead: AtomicBool,
    died: Notify,
    cut_until: Mutex<Instant>,
}

/// How a call to the broker may go.
#[derive(Clone, Copy)]
pub struct Weather {
    pub longest_latency: Duration,
    pub failing_calls: u32,
}

impl Process {
    pub fn new(id: ProcessId, skew: Duration) -> Self {
        Self {
            id,
            skew,
            is_dead: false.into(),
            died: Notify::new(),
            cut_until: Instant::now().into(),
        }
    }

    pub fn is_dead(&self) -> bool {
        self.is_dead.load(Ordering::Relaxed)
    }

    pub fn die(&self) {
        self.is_dead.store(true, Ordering::Relaxed);
        self.died.notify_waiters();
    }

    pub async fn death(&self) {
        if !self.is_dead() {
            self.died.notified().await;
        }
    }

    /// Never returns in a dead process.
    pub async fn alive(&self) {
        if self.is_dead() {
            pending().await
        }
    }

    pub fn cut_off_until(&self, end: Instant) {
        *lock(&self.cut_until) = end;
    }

    pub fn is_connected(&self) -> bool {
        !self.is_dead() && *lock(&self.cut_until) <= Instant::now()
    }

    /// One way of a round trip.
    pub async fn travel(&self, weather: Weather) {
        let latency = fastrand::u64(..=weather.longest_latency.as_millis() as u64 / 2);
        if latency > 0 {
            sleep(Duration::from_millis(latency)).await;
        }
        while !self.is_connected() {
            self.alive().await;
            let end = *lock(&self.cut_until);
            sleep_until(end).await;
        }
    }

    /// Has the broker do something, unless the request is lost. The answer may be lost too.
    pub async fn call<T>(&self, weather: Weather, effect: impl FnOnce() -> Result<T>) -> Result<T> {
        let failure = (fastrand::u32(..1000) < weather.failing_calls).then(fastrand::bool);
        self.travel(weather).await;
        if failure == Some(false) {
            return Err(Error::new(ErrorKind::Unavailable, "the request was lost"));
        }
        let result = effect();
        self.travel(weather).await;
        match failure {
            Some(_) => Err(Error::new(ErrorKind::Timeout, "the answer was lost")),
            None => result,
        }
    }
}
