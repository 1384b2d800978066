use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use bytes::Bytes;

use crate::{DeadLetter, FailureKind, Result};

/// Starts an id that a scan made from a message's content, for want of any other. An equal message
/// may get the same id later, so an archive gives each a new one.
pub const CONTENT_ID: &str = "content-";

/// Where one group's dead letters are kept, or those of a queue that ferrybus did not write.
///
/// A batch has 1 to 256 dead letters, and gets a result for each.
#[async_trait]
pub trait DeadLetterStore: Send + Sync {
    /// How long the broker keeps a dead letter, if it is known not to be for ever.
    fn retention(&self) -> Option<Duration> {
        None
    }

    /// Whether a replay reaches other subscribers too. That is allowed for a foreign queue alone.
    fn replays_to_all(&self) -> bool {
        false
    }

    /// Whether it stores a key and headers of any size that a message can have. If not, an import
    /// refuses those over [`max_header_bytes`](super::Capabilities::max_header_bytes) before it stores any.
    fn takes_any_headers(&self) -> bool {
        false
    }

    /// Starts a scan. It may leave out those that `wanted` rules out.
    async fn scan(&self, wanted: &Narrowing) -> Result<Box<dyn DeadLetterScan>>;

    /// Stores dead letters durably, with their ids. A scan shows an id once, however often it was put,
    /// and shows those of one key in the order of the batch.
    async fn put(&self, batch: &[DeadLetter]) -> Vec<Result<()>>;

    /// Replays dead letters that are kept elsewhere, in order within a key.
    async fn deliver(&self, batch: &[DeadLetter]) -> Vec<Result<()>>;
}

/// The conditions of a [`Filter`](crate::Filter) that an index can serve.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Narrowing {
    /// The dead letter has one of these ids.
    pub ids: Option<Arc<HashSet<String>>>,
    /// The last attempt failed in this way.
    pub kind: Option<FailureKind>,
    /// [`DeadLetter::event_type`].
    pub event_type: Option<String>,
    /// The message's key.
    pub key: Option<Bytes>,
    /// It last failed at or after this.
    pub since: Option<SystemTime>,
    /// It last failed before this.
    pub until: Option<SystemTime>,
}

/// What becomes of the dead letters that a scan resolves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Resolution {
    /// Their messages go to the failed group, with fresh attempts, and then they are removed.
    Replay,
    /// They are removed.
    Discard,
}

/// One pass over the dead letters that a store had when the scan began, oldest first.
///
/// Reading changes nothing. A scan whose future was dropped is not used again.
#[async_trait]
pub trait DeadLetterScan: Send {
    /// Why this scan may not show them all.
    fn partial(&self) -> Option<String> {
        None
    }

    /// Reads up to `max` more. An empty page is the end.
    async fn next_page(&mut self, max: usize) -> Result<Vec<DeadLetter>>;

    /// Claims dead letters from the latest page, replays them in order if it is asked to, and
    /// removes each once its replay is stored. Their messages may have been edited. One that someone
    /// else took fails with [`super::errors::taken`]. On an ordered topic, none is replayed while
    /// someone else holds an earlier one of its key.
    async fn resolve(&mut self, batch: &[DeadLetter], resolution: Resolution) -> Vec<Result<()>>;

    /// Ends the scan, so that the next one sees all that is left.
    async fn close(&mut self) {}
}

/// One broker's queue of dead letters, as an archive knows it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub struct ArchivedQueue {
    /// `TOPIC/GROUP`, or `foreign:NAME`.
    pub label: String,
    /// Its [broker's name](super::Adapter::broker_name), if that is known.
    pub broker: Option<String>,
}

impl ArchivedQueue {
    /// A queue with this label, on this broker.
    pub fn new(label: &str, broker: Option<&str>) -> Self {
        Self { label: label.to_owned(), broker: broker.map(str::to_owned) }
    }
}

/// A database that keeps the dead letters of other brokers.
#[async_trait]
pub trait Archive: Send + Sync {
    /// The queues that have dead letters.
    async fn queues(&self) -> Result<Vec<ArchivedQueue>>;

    /// Those of one queue, together with those of the same label whose broker is unknown. Replays
    /// are delivered through `origin`, and fail without it.
    fn store(
        &self,
        queue: &ArchivedQueue,
        origin: Option<Arc<dyn DeadLetterStore>>,
    ) -> Arc<dyn DeadLetterStore>;
}
