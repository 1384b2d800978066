//! A group's records, in a compacted topic. Beside the runtime's, they hold the group's marks, which
//! outlast its commits, and what retention has deleted unread.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use ferrybus_adapter_kit::permitted;
use ferrybus_core::adapter::{GroupRecords, Resource, async_trait, errors};
use ferrybus_core::{Message, Result};
use futures_util::future::BoxFuture;
use rdkafka::consumer::Consumer;
use rdkafka::message::BorrowedMessage;
use rdkafka::{Message as _, Offset};

use crate::Kafka;
use crate::client::{blocking, failed, lock};
use crate::producer::Record;
use crate::reader::Outsider;

/// A topic that is deleted and made again may reach the same offsets, so no read is reused for long.
const REUSED_FOR: Duration = Duration::from_secs(30);
pub(crate) const LOST: &str = "lost-";

pub(crate) type Values = BTreeMap<String, String>;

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

/// One client reads all the records of a group, for as long as anything uses them.
#[derive(Default)]
pub(crate) struct Readers(Mutex<HashMap<String, Weak<Mutex<Reading>>>>);

#[derive(Default)]
struct Reading {
    outsider: Option<Outsider>,
    latest: HashMap<String, (Range<i64>, Instant, Values)>,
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
        let mut readers = lock(&kafka.readers.0);
        readers.retain(|_, reading| reading.strong_count() > 0);
        let reading = readers.get(group).and_then(Weak::upgrade).unwrap_or_default();
        readers.insert(group.to_owned(), Arc::downgrade(&reading));
        let name = kafka.config.names.of_group(topic, group, "records");
        Self { kafka: kafka.clone(), group: group.to_owned(), name, reading }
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
        let mut reading = lock(&self.reading);
        loop {
            // A client that fails is not kept.
            let kept = reading.outsider.take().filter(|outsider| !outsider.is_outdated());
            let outsider = kept.map_or_else(|| Outsider::new(&self.kafka, &self.group), Ok)?;
            match self.read_with(&outsider, &mut reading) {
                Ok(values) => {
                    reading.outsider = Some(outsider);
                    return Ok(values);
                }
                Err(error) if error.is_temporary() && outsider.is_outdated() => {}
                Err(error) => return Err(error),
            }
        }
    }

    fn read_with(&self, outsider: &Outsider, reading: &mut Reading) -> Result<Values> {
        let offsets = outsider.offsets(&self.name, 0)?;
        match reading.latest.get(&self.name) {
            Some((seen, at, values)) if *seen == offsets && at.elapsed() < REUSED_FOR => {
                Ok(values.clone())
            }
            _ => {
                let values = self.read_range(outsider, offsets.clone())?;
                reading.latest.insert(self.name.clone(), (offsets, Instant::now(), values.clone()));
                Ok(values)
            }
        }
    }

    fn read_range(&self, outsider: &Outsider, mut unread: Range<i64>) -> Result<Values> {
        let mut values = Values::new();
        if unread.is_empty() {
            return Ok(values);
        }
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let convert = |record: &BorrowedMessage<'_>| {
            (text(record.key().unwrap_or_default()), record.payload().map(text))
        };
        outsider.turn_to(&self.name, 0, Offset::Offset(unread.start))?;
        for (name, value) in outsider.read(&mut unread, usize::MAX, convert)? {
            match value {
                Some(value) => values.insert(name, value),
                None => values.remove(&name),
            };
        }
        outsider.consumer().unassign().map_err(failed).map(|()| values)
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
