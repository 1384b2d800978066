//! A group's records, in a stream, which every instance can read without taking from the others.
//! Each message has a line `NAME=VALUE` for each change, or `NAME=` to remove a record.
//!
//! So that a read does not grow with the stream, a reader adds a snapshot now and then. That is a
//! line `snapshot OFFSET`, and then every record as it was after the message at that offset.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use ferrybus_core::Result;
use ferrybus_core::adapter::{GroupRecords, Resource, async_trait, errors};
use lapin::options::BasicAckOptions;
use lapin::types::{AMQPValue, FieldTable};
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio::time::timeout;

use crate::errors::{failed, lost};
use crate::link::{Link, Publication};
use crate::properties::Properties;

const PREFETCH: u16 = 4096;
/// A stream that sends nothing for this long may be empty.
const SILENCE: Duration = Duration::from_secs(1);

const SNAPSHOT: &str = "snapshot ";
/// A reader that applies more changes than this writes a snapshot.
const SNAPSHOT_AFTER: usize = 256;
const OFFSET: &str = "x-stream-offset";

type Values = BTreeMap<String, String>;

pub(crate) struct Records {
    link: Arc<Link>,
    stream: String,
    /// Where the latest read could have begun.
    start: Mutex<Start>,
}

#[derive(Clone, Copy)]
enum Start {
    /// At the latest few messages.
    Last,
    At(u64),
    First,
}

struct Entry {
    offset: u64,
    text: String,
}

impl Entry {
    /// The last offset that it covers, if it is a snapshot.
    fn snapshot_of(&self) -> Option<u64> {
        self.text.lines().next()?.strip_prefix(SNAPSHOT)?.parse().ok()
    }
}

/// Returns the records, the last offset that a snapshot covers, and how many changes follow that.
fn fold(entries: &[Entry]) -> (Values, Option<u64>, usize) {
    let snapshot =
        entries.iter().filter_map(|it| Some((it.snapshot_of()?, it))).max_by_key(|it| it.0);
    let covered = snapshot.map(|(offset, _)| offset);
    let is_news = |entry: &&Entry| Some(entry.offset) > covered && entry.snapshot_of().is_none();
    let changes = Vec::from_iter(entries.iter().filter(is_news));
    let lines = snapshot
        .map(|it| it.1)
        .into_iter()
        .chain(changes.iter().copied())
        .flat_map(|it| it.text.lines());
    let mut values = Values::new();
    for (name, value) in lines.filter_map(|line| line.split_once('=')) {
        match value {
            "" => values.remove(name),
            _ => values.insert(name.to_owned(), value.to_owned()),
        };
    }
    (values, covered, changes.len())
}

impl Records {
    pub fn new(link: Arc<Link>, stream: String) -> Self {
        Self { link, stream, start: Start::Last.into() }
    }

    /// Nothing marks the end of a stream. But the broker sends all that it has in one go, so once a
    /// message has come, an answer on the same channel comes after the last.
    async fn read_from(&self, start: Start) -> Result<Vec<Entry>> {
        let channel = self.link.channel().await?;
        let missing = || errors::missing_records(&Resource::new("stream", &self.stream));
        channel.look(&self.stream).await?.ok_or_else(missing)?;
        let (sink, mut deliveries) = mpsc::unbounded_channel();
        channel.deliver_to(move |delivery| drop(sink.send(delivery)));
        let mut arguments = FieldTable::default();
        let start = match start {
            Start::Last => AMQPValue::LongString("last".into()),
            Start::At(offset) => AMQPValue::LongLongInt(offset as i64),
            Start::First => AMQPValue::LongString("first".into()),
        };
        arguments.insert(OFFSET.into(), start);
        let consumer = channel.consume(&self.stream, "records", PREFETCH, arguments).await?;
        let mut batch = Vec::new();
        if timeout(SILENCE, deliveries.recv_many(&mut batch, usize::MAX)).await.is_err() {
            self.append("").await?;
            batch.push(deliveries.recv().await.ok_or_else(lost)?);
        }
        let mut entries = Vec::new();
        while !batch.is_empty() {
            let mut last = 0;
            for delivery in batch.drain(..) {
                let (envelope, content) = delivery?;
                let text = String::from_utf8_lossy(&content.body()).into_owned();
                entries.push(Entry {
                    offset: content.properties()?.number(OFFSET).unwrap_or(0),
                    text,
                });
                last = envelope.tag;
            }
            channel.basic_ack(last, BasicAckOptions { multiple: true }).await.map_err(failed)?;
            channel.basic_qos(PREFETCH, Default::default()).await.map_err(failed)?;
            batch.extend(std::iter::from_fn(|| deliveries.try_recv().ok()));
        }
        channel.cancel(consumer).await?;
        Ok(entries)
    }

    async fn append(&self, text: &str) -> Result<()> {
        let properties = Properties::persistent().encode();
        let publication = Publication::to_queue(&self.stream, text.as_bytes(), Ok(properties));
        self.link.enqueue_promptly(vec![publication]).await.into_iter().collect()
    }
}

#[async_trait]
impl GroupRecords for Records {
    async fn read(&self) -> Result<Values> {
        let mut start = *self.start.lock();
        loop {
            let entries = self.read_from(start).await?;
            let [first, last] =
                [entries.first(), entries.last()].map(|it| it.map_or(0, |it| it.offset));
            let (values, covered, changes) = fold(&entries);
            let needed_from = covered.map_or(0, |offset| offset + 1);
            start = match start {
                // A stream that an operator has cut has nothing earlier.
                Start::At(asked) if first > needed_from && first > asked => Start::First,
                Start::Last | Start::At(_) if first > needed_from => {
                    Start::At(first.saturating_sub((last - first).max(2 * SNAPSHOT_AFTER as u64)))
                }
                _ => {
                    *self.start.lock() = covered.map_or(Start::First, |_| Start::At(needed_from));
                    if changes > SNAPSHOT_AFTER {
                        let lines = values.iter().map(|(name, value)| format!("{name}={value}\n"));
                        // If this fails, the next read is only longer.
                        let _ = self
                            .append(&format!("{SNAPSHOT}{last}\n{}", String::from_iter(lines)))
                            .await;
                    }
                    return Ok(values);
                }
            };
        }
    }

    async fn write(&self, changes: &BTreeMap<String, Option<String>>) -> Result<()> {
        let line = |(name, value): (&String, &Option<String>)| {
            format!("{name}={}\n", value.as_deref().unwrap_or_default())
        };
        self.append(&String::from_iter(changes.iter().map(line))).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_snapshot_does_not_undo_a_write_that_overlapped_it() {
        let texts = ["a=1\nb=1\n", "a=2\nb=\n", "snapshot 7\na=1\nb=1\nc=1\n", "d=1\n"];
        let entries =
            Vec::from_iter((7..).zip(texts).map(|(offset, it)| Entry { offset, text: it.into() }));
        let expected = [("a", "2"), ("c", "1"), ("d", "1")].map(|it| (it.0.into(), it.1.into()));
        assert_eq!(fold(&entries), (expected.into(), Some(7), 2));
    }
}
