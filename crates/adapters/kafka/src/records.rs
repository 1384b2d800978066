//! A group's records, in a compacted topic. Beside the runtime's, they hold the group's marks, which
//! outlast its commits, and what retention has deleted unread.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ferrybus_adapter_kit::permitted;
use ferrybus_core::adapter::{GroupRecords, Resource, async_trait, errors};
use ferrybus_core::{Message, Result};
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use rdkafka::consumer::Consumer;
use rdkafka::message::BorrowedMessage;
use rdkafka::{Message as _, Offset};

use crate::client::Kafka;
use crate::errors::failed;
use crate::reader::StandaloneConsumer;
use crate::records_cache::{Reading, Values};
use crate::threads::blocking;
use crate::wire::Record;

/// A topic that is deleted and made again may reach the same offsets, so no read is reused for long.
const REUSED_FOR: Duration = Duration::from_secs(30);
pub(crate) const LOST: &str = "lost-";

fn role(is_source: bool) -> &'static str {
    if is_source { "source" } else { "returns" }
}

/// The name of the record that has a copy of a partition's checkpoint.
pub(crate) fn mark(is_source: bool, partition: i32) -> String {
    format!("mark-{}-{partition}", role(is_source))
}

/// The name of the record that says how many were lost from this offset on.
pub(crate) fn loss(is_source: bool, partition: i32, from: u64) -> String {
    format!("{LOST}{}-{partition}-{from}", role(is_source))
}

#[derive(Clone)]
pub(crate) struct Records {
    kafka: Kafka,
    group: String,
    name: String,
    reading: Arc<Mutex<Reading>>,
}

impl Records {
    pub fn new(kafka: &Kafka, topic: &str, group: &str) -> Self {
        let reading = kafka.readers.of_group(group);
        let name = kafka.config.names.of_group(topic, group, "records");
        Self { kafka: kafka.clone(), group: group.to_owned(), name, reading }
    }

    /// Reads with this client in place of the group's, which may have yet to connect. A read
    /// changes the client's assignment.
    pub fn read_by(self, standalone: &StandaloneConsumer) -> Self {
        let reading = Reading { standalone: Some(standalone.clone()), ..Reading::default() };
        Self { reading: Arc::new(reading.into()), ..self }
    }

    /// `None` if the group has none that this user can see. It works without them.
    pub async fn if_present(self) -> Result<Option<Self>> {
        Ok(permitted(self.kafka.admin.partitions(&self.name).await)?.flatten().map(|_| self))
    }

    async fn check_present(&self) -> Result<()> {
        let missing = || errors::missing_records(&Resource::new("topic", &self.name));
        self.kafka.admin.partitions(&self.name).await?.map(drop).ok_or_else(missing)
    }

    pub fn read_blocking(&self) -> Result<Values> {
        let mut reading = self.reading.lock();
        loop {
            // A client that fails is not kept.
            let kept = reading.standalone.take().filter(|standalone| !standalone.is_outdated());
            let standalone =
                kept.map_or_else(|| StandaloneConsumer::new(&self.kafka.config, &self.group), Ok)?;
            match self.read_with(&standalone, &mut reading) {
                Ok(values) => {
                    reading.standalone = Some(standalone);
                    return Ok(values);
                }
                Err(error) if error.is_temporary() && standalone.is_outdated() => {}
                Err(error) => return Err(error),
            }
        }
    }

    fn read_with(&self, standalone: &StandaloneConsumer, reading: &mut Reading) -> Result<Values> {
        let offsets = standalone.offsets(&self.name, 0)?;
        match reading.latest.get(&self.name) {
            Some((seen, at, values)) if *seen == offsets && at.elapsed() < REUSED_FOR => {
                Ok(values.clone())
            }
            _ => {
                let values = self.read_range(standalone, offsets.clone())?;
                reading.latest.insert(self.name.clone(), (offsets, Instant::now(), values.clone()));
                Ok(values)
            }
        }
    }

    fn read_range(
        &self,
        standalone: &StandaloneConsumer,
        mut unread: Range<i64>,
    ) -> Result<Values> {
        let mut values = Values::new();
        if unread.is_empty() {
            return Ok(values);
        }
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let convert = |record: &BorrowedMessage<'_>| {
            (text(record.key().unwrap_or_default()), record.payload().map(text))
        };
        standalone.turn_to(&self.name, 0, Offset::Offset(unread.start))?;
        for (name, value) in standalone.read(&mut unread, usize::MAX, convert)? {
            match value {
                Some(value) => values.insert(name, value),
                None => values.remove(&name),
            };
        }
        standalone.consumer().unassign().map_err(failed).map(|()| values)
    }

    /// Queues the changes at once.
    pub fn send(
        &self,
        changes: impl IntoIterator<Item = (String, Option<String>)>,
    ) -> BoxFuture<'static, Vec<Result<()>>> {
        let note = |(name, value): (String, Option<String>)| {
            value.map(Message::new).unwrap_or_default().with_key(name)
        };
        let notes = Vec::from_iter(changes.into_iter().map(note));
        self.kafka.producer.send(notes.iter().map(|note| Record::new(&self.name, Some(0), note)))
    }
}

#[async_trait]
impl GroupRecords for Records {
    async fn read(&self) -> Result<Values> {
        self.check_present().await?;
        let records = self.clone();
        blocking(move || records.read_blocking()).await
    }

    async fn write(&self, changes: &BTreeMap<String, Option<String>>) -> Result<()> {
        self.check_present().await?;
        self.send(changes.clone()).await.into_iter().collect()
    }
}
