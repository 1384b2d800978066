//! A group's records, in a stream, which every instance can read without taking from the others.
//! Each message has a line `NAME=VALUE` for each change, or `NAME=` to remove a record.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use ferrybus_core::Result;
use ferrybus_core::adapter::{GroupRecords, Resource, async_trait, errors};
use lapin::options::BasicAckOptions;
use lapin::types::{AMQPValue, FieldTable};
use tokio::sync::mpsc;
use tokio::time::timeout;

use crate::connection::{failed, lost};
use crate::link::{Link, Publication};
use crate::properties::Properties;

const PREFETCH: u16 = 4096;
/// A stream that sends nothing for this long may be empty.
const SILENCE: Duration = Duration::from_secs(1);

pub(crate) struct Records {
    pub link: Arc<Link>,
    pub stream: String,
}

#[async_trait]
impl GroupRecords for Records {
    /// Nothing marks the end of a stream. But the broker sends all that it has in one go, so once a
    /// message has come, an answer on the same channel comes after the last.
    async fn read(&self) -> Result<BTreeMap<String, String>> {
        let channel = self.link.channel().await?;
        let missing = || errors::missing_records(&Resource::new("stream", &self.stream));
        channel.look(&self.stream).await?.ok_or_else(missing)?;
        let (sink, mut deliveries) = mpsc::unbounded_channel();
        channel.deliver_to(move |delivery| drop(sink.send(delivery)));
        let mut arguments = FieldTable::default();
        arguments.insert("x-stream-offset".into(), AMQPValue::LongString("first".into()));
        let consumer = channel.consume(&self.stream, "records", PREFETCH, arguments).await?;
        let mut batch = Vec::new();
        if timeout(SILENCE, deliveries.recv_many(&mut batch, usize::MAX)).await.is_err() {
            self.write(&BTreeMap::new()).await?;
            batch.push(deliveries.recv().await.ok_or_else(lost)?);
        }
        let mut records = BTreeMap::new();
        while !batch.is_empty() {
            let mut last = 0;
            for delivery in batch.drain(..) {
                let (envelope, content) = delivery?;
                let text = String::from_utf8_lossy(&content.body()).into_owned();
                let pairs = text.lines().filter_map(|line| line.split_once('='));
                records.extend(pairs.map(|(name, value)| (name.to_owned(), value.to_owned())));
                last = envelope.tag;
            }
            channel.basic_ack(last, BasicAckOptions { multiple: true }).await.map_err(failed)?;
            channel.basic_qos(PREFETCH, Default::default()).await.map_err(failed)?;
            batch.extend(std::iter::from_fn(|| deliveries.try_recv().ok()));
        }
        channel.cancel(consumer).await?;
        records.retain(|_, value| !value.is_empty());
        Ok(records)
    }

    async fn write(&self, changes: &BTreeMap<String, Option<String>>) -> Result<()> {
        let line = |(name, value): (&String, &Option<String>)| {
            format!("{name}={}\n", value.as_deref().unwrap_or_default())
        };
        let (text, properties) =
            (String::from_iter(changes.iter().map(line)), Properties::persistent());
        let publication =
            Publication::to_queue(&self.stream, text.as_bytes(), Ok(properties.encode()));
        self.link.enqueue_promptly(vec![publication]).await.into_iter().collect()
    }
}
