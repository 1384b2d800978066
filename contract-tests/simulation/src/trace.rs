//! What happened in a run, as the publishers, the handlers and the broker saw it.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::lock;

/// Each start of a consumer or a publisher is a new process.
pub type ProcessId = u32;

/// What a handler does with a message while its dependency is up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Nature {
    Healthy,
    /// It fails the first time that any handler sees it.
    FailsOnce,
    /// The same, and it asks for a retry after this many seconds.
    Waits(u16),
    AlwaysFails,
    Panics,
    Hangs,
    Refused,
    KillsTheProcess,
    /// The bus refuses it at the call.
    TooLarge,
}

/// It is also the message's payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Name {
    /// `None` on the unordered topic.
    pub key: Option<u16>,
    /// It rises with each call to publish.
    pub number: u32,
    pub nature: Nature,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Succeeded,
    /// By its own nature.
    Failed,
    /// The dependency was down, and the handler returned an ordinary error.
    Outage,
    /// The dependency was down, and the handler said so.
    Unavailable,
    /// The runtime dropped the handler.
    Cancelled,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// `is_behind_refusal` says that its key has a refused publish whose result nobody has looked at.
    Offered {
        name: Name,
        is_behind_refusal: bool,
    },
    Confirmed(Name),
    /// `is_certain` says that the error promised that it was not stored.
    PublishFailed {
        name: Name,
        is_certain: bool,
    },
    Stored(Name),
    Began {
        process: ProcessId,
        name: Name,
        attempt: u32,
        call: u64,
    },
    Ended {
        process: ProcessId,
        name: Name,
        call: u64,
        ending: Ending,
    },
    DeadLettered {
        process: ProcessId,
        name: Name,
        kind: &'static str,
        attempts: u32,
    },
    /// A write to the group records.
    Recorded {
        process: ProcessId,
        changes: BTreeMap<String, Option<String>>,
    },
    Started(ProcessId),
    Stopped {
        process: ProcessId,
        took: Duration,
    },
    Died(ProcessId),
    Paused(ProcessId),
    Resumed(ProcessId),
    OutageBegan,
    OutageEnded,
    /// Any other fault, for the reader.
    Fault(String),
    FaultsEnded,
    /// What the broker still had at the end, and what any consumer's health still said.
    Finished {
        backlog: usize,
        problems: Vec<String>,
    },
    /// A consumer failed, or a task of the runtime panicked.
    Broke(String),
}

pub type Entry = (Duration, Event);

pub struct Trace {
    began: Instant,
    entries: Mutex<Vec<Entry>>,
}

impl Trace {
    pub fn new() -> Self {
        Self { began: Instant::now(), entries: Mutex::default() }
    }

    pub fn elapsed(&self) -> Duration {
        self.began.elapsed()
    }

    pub fn add(&self, event: Event) {
        lock(&self.entries).push((self.elapsed(), event));
    }

    pub fn take(&self) -> Vec<Entry> {
        std::mem::take(&mut lock(&self.entries))
    }
}
