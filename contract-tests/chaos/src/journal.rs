//! The one file that every process appends to. A line is one write, so it outlives a kill, and the
//! order of lines is the order of events.

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

/// A message: whether its topic is ordered, its key, and its place among that key's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Name(pub bool, pub u32, pub u32);

#[derive(Debug, Serialize, Deserialize)]
pub enum Entry {
    /// A publisher is about to send these for the first time.
    Offered(Vec<Name>),
    Confirmed(Vec<Name>),
    Handled(Name),
    /// A handler has failed it for good, so it must be among the dead letters.
    Condemned(Name),
    /// A consumer's health has reported this.
    Trouble(String),
    FaultEnded,
}

pub struct Journal(File);

impl Journal {
    pub fn open(path: &Path) -> Result<Self> {
        Ok(Self(File::options().append(true).create(true).open(path)?))
    }

    pub fn write(&self, entry: &Entry) {
        // This clock is the same in every process.
        let now = Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default();
        let line = serde_json::to_string(&(now.as_secs_f64(), entry)).expect("JSON") + "\n";
        (&self.0).write_all(line.as_bytes()).expect("room for the journal");
    }
}
