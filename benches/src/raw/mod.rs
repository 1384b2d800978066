//! Each broker's own client: `raw` is tuned by hand, and `naive` waits for each message in turn. Both
//! send the same headers, check the type, and decode the same JSON. They have no retries, dead
//! letters, timeouts or parallel handlers.

pub mod amqp1;
pub mod kafka;
pub mod kinesis;
pub mod nats;
pub mod postgres;
pub mod pubsub;
pub mod rabbitmq;
pub mod sqlite;
pub mod sqs;

use std::ops::Range;

use anyhow::{Result, ensure};
use ferrybus::IntegrationEvent;

use crate::job::{Job, Reading};
use crate::tally::Tally;

const NAMES: [&str; 7] = [
    "ce-dataversion",
    "ce-id",
    "ce-source",
    "ce-specversion",
    "ce-time",
    "ce-type",
    "content-type",
];

/// The id and time of a new message.
struct Stamp(String, String);

impl Stamp {
    fn new() -> Self {
        Self(uuid::Uuid::now_v7().to_string(), format!("{:.3}", jiff::Timestamp::now()))
    }

    /// In the order of `NAMES`.
    fn values(&self) -> [&str; 7] {
        ["1", &self.0, "/bench", "1.0", &self.1, Reading::NAME, "application/json"]
    }

    fn headers(&self) -> impl Iterator<Item = (&'static str, &str)> {
        NAMES.into_iter().zip(self.values())
    }

    /// For a table, one header on each line.
    fn lines(&self) -> String {
        self.headers().flat_map(|(name, value)| [name, "=", value, "\n"]).collect()
    }
}

fn payloads(job: &Job, numbers: Range<u64>) -> Result<Vec<String>> {
    let mut reading = job.reading();
    let encode = |number| {
        reading.number = number;
        Ok(serde_json::to_string(&reading)?)
    };
    numbers.map(encode).collect()
}

/// Returns whether that was the last.
fn handle(tally: &Tally, event_type: Option<&[u8]>, payload: &[u8]) -> Result<bool> {
    ensure!(event_type == Some(Reading::NAME.as_bytes()), "another type");
    Ok(tally.add(serde_json::from_slice::<Reading>(payload)?.number))
}

/// The reply to a request, which is the same reading.
fn echo(event_type: Option<&[u8]>, payload: &[u8]) -> Result<Vec<u8>> {
    ensure!(event_type == Some(Reading::NAME.as_bytes()), "another type");
    Ok(serde_json::to_vec(&serde_json::from_slice::<Reading>(payload)?)?)
}

fn handle_row(tally: &Tally, (headers, payload): &(String, Vec<u8>)) -> Result<()> {
    let event_type = headers.lines().find_map(|line| line.strip_prefix("ce-type="));
    handle(tally, event_type.map(str::as_bytes), payload).map(drop)
}

/// How many messages go together: one for `naive`, and else up to `most` within `bytes`.
fn batch_size(job: &Job, most: u64, bytes: usize) -> u64 {
    if job.is_naive() { 1 } else { most.min((bytes / (job.payload_bytes + 300)) as u64) }
}
