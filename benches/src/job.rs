//! What one run does, and its messages.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use ferrybus::adapter::async_trait;
use ferrybus::{IntegrationEvent, Request, Topic};
use serde::{Deserialize, Serialize};

use crate::pace::Numbers;
use crate::tally::{Measured, Tally};

/// The variable that holds a process's job, as JSON.
pub const JOB: &str = "FERRYBUS_BENCH_JOB";
pub const TOPIC: Topic = Topic::unordered("readings");
pub const ORDERED: Topic = Topic::ordered("steps");
pub const GROUP: &str = "bench";
pub const KEYS: u64 = 1000;
pub const SLOW_HANDLER: Duration = Duration::from_millis(10);
pub const SLOW_CONCURRENCY: usize = 256;
pub const BATCH: usize = 256;
pub const BATCH_WAIT: Duration = Duration::from_millis(5);

/// What is timed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
#[value(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Scenario {
    /// Encoding and publishing, until the last confirmation
    Publish,
    /// Draining a backlog, and decoding each message
    Consume,
    /// The same with a batch handler
    ConsumeBatch,
    /// From the intended send time to the handler, at a tenth of the peak rate
    Latency,
    /// A 10 ms handler on 1,000 keys, 256 at a time
    SlowOrdered,
    /// Draining a backlog of which 1 % fail once
    RetryMix,
    /// Publishing to a topic with five groups
    Fanout,
    /// One request at a time, until its reply, on RabbitMQ and NATS
    RequestReply,
    /// Consuming a steady flow while a `REPEATABLE READ` transaction stays open, on PostgreSQL
    HeldSnapshot,
    /// Relaying a backlog from PostgreSQL to Kafka
    OutboxRelay,
    /// From a commit to its publish, at 50 a second
    OutboxLatency,
    /// 16 writers that each commit one event at a time, on PostgreSQL
    EventAppend,
    /// Loading a stream of 100,000 events from its snapshot, on PostgreSQL
    EventLoad,
}

impl Scenario {
    pub(crate) fn uses_event_store(self) -> bool {
        matches!(self, Self::EventAppend | Self::EventLoad)
    }

    /// Whether the run publishes its own messages, and so needs no backlog.
    pub(crate) fn publishes(self) -> bool {
        use Scenario::*;
        matches!(self, Publish | Fanout | Latency | RequestReply | HeldSnapshot)
    }

    pub(crate) fn uses_outbox(self) -> bool {
        matches!(self, Self::OutboxRelay | Self::OutboxLatency)
    }
}

/// Who does the work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Subject {
    /// ferrybus on its default settings, through its public API.
    Ferrybus,
    /// The broker's own client, tuned by hand.
    Raw,
    /// The loop that the client's tutorial shows.
    Naive,
    /// The handlers alone, with no broker.
    Ideal,
    /// ferrybus with no failures.
    NoFailures,
    /// ferrybus with one group.
    OneGroup,
    /// ferrybus with no transaction open.
    NoSnapshot,
    /// ferrybus with a backlog ten times larger.
    TenfoldBacklog,
    /// A relay that looks every 100 ms.
    Poller,
    /// ferrybus with a stream of 1,000 events.
    ShortStream,
    /// The `cqrs-es` crate.
    CqrsEs,
    /// The `pgmq` crate and its SQL.
    Pgmq,
    /// The `shove` crate.
    Shove,
    /// The `ruststream` crate.
    Ruststream,
    /// Watermill, in Go.
    Watermill,
    /// Spring for Apache Kafka, in Java.
    SpringKafka,
}

/// Almost all of it is one string, which is the cheapest JSON to decode and so hides the least overhead.
#[derive(Serialize, Deserialize, IntegrationEvent)]
#[event(name = "bench.reading", topic = TOPIC)]
pub struct Reading {
    pub number: u64,
    pub text: String,
}

impl Request for Reading {
    type Reply = Self;
    type Error = ();
}

#[derive(Serialize, Deserialize, IntegrationEvent)]
#[event(name = "bench.step", topic = ORDERED, key = key)]
pub struct Step {
    pub key: u64,
    pub reading: Reading,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Job {
    pub backend: String,
    /// With no namespace.
    pub url: String,
    pub namespace: String,
    pub scenario: Scenario,
    pub subject: Subject,
    /// How many are timed. A tenth as many go first, as a warm-up.
    pub messages: u64,
    pub payload_bytes: usize,
    /// The offered messages a second, for `latency`.
    pub rate: f64,
    /// Asks a peer only to publish the backlog that the scenario needs.
    pub fills: bool,
    /// PostgreSQL's URL, for the outbox.
    pub database: Option<String>,
}

impl Job {
    pub fn warm_up(&self) -> u64 {
        self.messages.div_ceil(10)
    }

    pub fn total(&self) -> u64 {
        self.warm_up() + self.messages
    }

    /// Each publisher encodes this again and again, with a new number.
    pub fn reading(&self) -> Reading {
        let text = "x".repeat(self.payload_bytes - r#"{"number":100000,"text":""}"#.len());
        Reading { number: 0, text }
    }

    pub fn topic(&self) -> &'static Topic {
        let is_ordered =
            (self.scenario, self.subject) == (Scenario::SlowOrdered, Subject::Ferrybus);
        if is_ordered || self.scenario.uses_outbox() { Step::TOPIC } else { Reading::TOPIC }
    }

    /// The first is the one that consumes.
    pub fn groups(&self) -> &'static [&'static str] {
        match (self.scenario, self.subject) {
            (Scenario::Fanout, Subject::Ferrybus) => &[GROUP, "second", "third", "fourth", "fifth"],
            _ => &[GROUP],
        }
    }

    pub fn bus_url(&self) -> String {
        format!(
            "{}{}namespace={}",
            self.url,
            if self.url.contains('?') { '&' } else { '?' },
            self.namespace
        )
    }

    /// A resource that ferrybus provisioned.
    pub fn name(&self, name: &str) -> String {
        format!("{}--{name}", self.namespace)
    }

    pub fn queue(&self) -> String {
        self.name(&format!("{TOPIC}--{GROUP}--main"))
    }

    pub fn is_naive(&self) -> bool {
        self.subject == Subject::Naive
    }
}

/// A subject, connected for one job.
#[async_trait(?Send)]
pub trait Client {
    /// Ends when the broker has confirmed them all.
    async fn publish(&self, numbers: Numbers) -> Result<()>;

    /// Ends when the tally is complete, and acknowledged.
    async fn consume(&self, tally: Arc<Tally>) -> Result<()>;

    /// Starts a responder, and times requests to it.
    async fn round_trips(&self) -> Result<Measured> {
        anyhow::bail!("this client has no requests")
    }
}
