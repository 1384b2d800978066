//! What the adapter needs from a database. Each method is one transaction.

use std::ops::RangeInclusive;
use std::time::Duration;

use ferrybus_core::adapter::{Burial, Demand, Receipt, Retry, async_trait};
use ferrybus_core::{DeadLetter, Error, ErrorKind, Message, Result};
use ferrybus_database::{Dialect, Row, Statement};

/// One group's place in one topic.
#[derive(Clone, Copy)]
pub(crate) struct Queue {
    pub id: i64,
    pub ordered: bool,
}

/// Messages that an instance has taken. A receipt is a claim's id and a place in its list.
#[derive(Default)]
pub(crate) struct Claim {
    pub id: i64,
    pub positions: Vec<i64>,
    /// It is empty until they have been read. A message that is gone is `None`.
    pub messages: Vec<Option<Message>>,
    pub history: Vec<History>,
    /// Whether the search stopped before the end of the log, after passing many messages.
    pub has_more: bool,
}

/// What is known of a message that has been delivered before.
pub(crate) struct History {
    pub place: usize,
    pub redeliveries: u32,
    pub failure: Option<String>,
}

pub(crate) struct Buried {
    pub number: i64,
    pub id: String,
    pub message: Message,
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

    /// How many publishes are worth overlapping.
    fn writers(&self) -> usize;

    /// `None` if there is no such topic.
    async fn is_ordered(&self, topic: &str) -> Result<Option<bool>>;
    async fn create_topic(&self, topic: &str, ordered: bool) -> Result<()>;
    async fn delete_topic(&self, topic: &str) -> Result<()>;
    async fn find_queue(&self, topic: &str, group: &str) -> Result<Option<Queue>>;
    async fn create_queue(&self, topic: &str, group: &str) -> Result<()>;
    async fn delete_queue(&self, topic: &str, group: &str) -> Result<()>;

    /// Adds to the topic's log, for all its queues or `only` one. Returns whether it has any.
    async fn append(&self, topic: &str, only: Option<Queue>, batch: &[&Message]) -> Result<bool>;
    /// Returns the message at each position, or `None` if it is gone.
    async fn messages(&self, queue: Queue, positions: &[i64]) -> Result<Vec<Option<Message>>>;
    async fn count_unfinished(&self, queue: Queue) -> Result<i64>;
    /// Returns the lowest positions that the queue has not finished.
    async fn first_unfinished(&self, queue: Queue, max: usize) -> Result<Vec<i64>>;
    /// Frees some of the space of finished messages. Returns whether there is more to do at once.
    async fn free_space(&self) -> Result<bool>;

    async fn join(&self, group: &str, lease: Duration) -> Result<Member>;
    /// It also releases the messages of any instance whose lease has expired.
    async fn renew(&self, owner: i64, lease: Duration) -> Result<Renewal>;
    /// Whether messages are held by an instance of the group that has been silent since `owner` joined.
    async fn has_silent_peer(&self, owner: i64) -> Result<bool>;
    async fn leave(&self, owner: i64) -> Result<()>;

    /// Takes the oldest due messages. On an ordered queue, it skips the keys that another instance
    /// has, and those with the `blocked` hashes.
    async fn claim(
        &self,
        member: Member,
        queue: Queue,
        demand: Demand,
        blocked: &[i64],
    ) -> Result<Claim>;
    /// Returns whether the instance still had its lease.
    async fn acknowledge(&self, owner: i64, batch: &[Receipt]) -> Result<bool>;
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
