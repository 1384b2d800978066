//! What the adapter needs from a database. Each method is one transaction.

use std::ops::RangeInclusive;
use std::time::Duration;

use bytes::Bytes;
use ferrybus_core::adapter::{Burial, Demand, Retry, async_trait};
use ferrybus_core::{DeadLetter, Error, ErrorKind, Headers, Message, Result};
use ferrybus_database::{Dialect, Row, Statement};

/// One group's copy of one topic.
#[derive(Clone, Copy)]
pub(crate) struct Queue {
    pub id: i64,
    pub ordered: bool,
}

/// The columns that hold a message.
pub(crate) struct Columns {
    pub key: Option<Vec<u8>>,
    pub headers: Vec<u8>,
    pub payload: Option<Vec<u8>>,
}

impl Columns {
    pub fn into_message(self) -> Message {
        // Damaged headers must not block the queue, or be lost: they arrive as one opaque header.
        let headers = Headers::from_packed(self.headers.clone())
            .unwrap_or_else(|_| Headers::from_iter([("damaged-headers", Some(&self.headers[..]))]));
        Message::from_parts(self.key.map(Bytes::from), headers, self.payload.map(Bytes::from))
    }
}

pub(crate) struct Claimed {
    pub id: i64,
    pub columns: Columns,
    pub failure: Option<String>,
    pub redeliveries: u32,
}

pub(crate) struct Buried {
    pub number: i64,
    pub id: String,
    pub columns: Columns,
    pub failure: String,
}

pub(crate) fn lease_ran_out() -> Error {
    Error::new(ErrorKind::Unavailable, "the lease ran out")
}

/// A running consumer's row.
#[derive(Clone, Copy)]
pub(crate) struct Member {
    pub id: i64,
    /// Tells the server that it joined on from one that has taken over since.
    #[cfg_attr(not(feature = "postgres"), expect(dead_code))]
    pub server: i64,
}

pub(crate) enum Renewal {
    Renewed,
    /// SQLite's write lock is taken. The lease holds all the same.
    #[cfg_attr(not(feature = "sqlite"), expect(dead_code))]
    Locked,
    Expired,
}

/// A row of the archive.
pub(crate) struct Archived<'a> {
    pub id: &'a str,
    pub kind: &'a str,
    pub type_hash: i64,
    pub key_hash: i64,
    pub failed_at: i64,
    pub letter: String,
}

/// `owner` is an id that `join` gave. A message that it no longer owns is left alone.
#[async_trait]
pub(crate) trait Database: Send + Sync {
    fn dialect(&self) -> Dialect;
    /// Waits until no statement whose future was dropped can still take effect. SQLite's take turns anyway.
    async fn until_abandoned_work_ends(&self) {}

    /// How many publishes, or claims, are worth overlapping.
    fn writers(&self) -> usize;

    /// `None` if there is no such topic.
    async fn is_ordered(&self, topic: &str) -> Result<Option<bool>>;
    async fn create_topic(&self, topic: &str, ordered: bool) -> Result<()>;
    async fn delete_topic(&self, topic: &str) -> Result<()>;
    async fn find_queue(&self, topic: &str, group: &str) -> Result<Option<Queue>>;
    async fn create_queue(&self, topic: &str, group: &str) -> Result<()>;
    async fn delete_queue(&self, topic: &str, group: &str) -> Result<()>;

    /// Copies the batch into each of the topic's queues. Returns whether there was any.
    async fn publish(&self, topic: &str, batch: &[Message]) -> Result<bool>;

    async fn enqueue(&self, queue: Queue, batch: &[&Message]) -> Result<()>;

    async fn join(&self, group: &str, lease: Duration) -> Result<Member>;
    /// It also releases the messages of any instance whose lease has expired.
    async fn renew(&self, owner: i64, lease: Duration) -> Result<Renewal>;
    /// Whether messages are held by an instance of the group that has been silent since `owner` joined.
    async fn has_silent_peer(&self, owner: i64) -> Result<bool>;
    async fn leave(&self, owner: i64) -> Result<()>;

    /// Takes the oldest due messages. On an ordered queue, it skips keys that another instance has,
    /// and where it can, the blocked ones.
    async fn claim(
        &self,
        member: Member,
        queue: Queue,
        demand: Demand,
        blocked: &[Bytes],
    ) -> Result<Vec<Claimed>>;
    async fn acknowledge(&self, owner: i64, ids: &[i64]) -> Result<()>;
    async fn retry(&self, owner: i64, batch: &[Retry]) -> Result<()>;
    async fn bury(&self, owner: i64, batch: &[Burial]) -> Result<()>;

    async fn last_dead_letter(&self, queue: Queue) -> Result<i64>;
    async fn dead_letters(
        &self,
        queue: Queue,
        numbers: RangeInclusive<i64>,
        max: usize,
    ) -> Result<Vec<Buried>>;
    /// Removes dead letters by id, and queues the message beside each that was still there. Returns which were.
    async fn resolve(&self, queue: Queue, batch: &[(&str, Option<&Message>)]) -> Result<Vec<bool>>;

    /// Stores dead letters in their order, and skips those whose ids are there already.
    async fn import(&self, queue: Queue, batch: &[DeadLetter]) -> Result<()>;
    /// Does the same in the archive.
    async fn archive(&self, label: &str, batch: &[Archived]) -> Result<()>;

    /// Runs a statement that changes nothing.
    async fn read(&self, statement: Statement) -> Result<Vec<Row>>;
    async fn write(&self, statement: Statement) -> Result<Vec<Row>>;

    async fn close(&self);
}
