//! A temporary subscription: a reader of every open shard from its tip, with no lease.

use std::time::Duration;

use ferrybus_core::adapter::{Listener, async_trait};
use ferrybus_core::{Error, ErrorKind, Message, Result, Topic};
use futures_util::future::{join_all, try_join_all};
use tokio::time::{Instant, sleep_until};

use crate::client::Kinesis;
use crate::stream::Stream;
use crate::wire::{self, Decoded};

/// Each read is one of the five a second that a shard allows all of its readers together.
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(8);
/// Twice what a shard takes in a second.
const PAGE_RECORDS: usize = 2000;

pub(crate) struct KinesisListener {
    stream: Stream,
    /// One for each shard. It is `None` once the shard has closed.
    iterators: Vec<Option<String>>,
    usual_pause: Duration,
    pause: Duration,
    next_read: Instant,
}

impl KinesisListener {
    pub async fn open(kinesis: &Kinesis, topic: &Topic) -> Result<Self> {
        let (stream, pause) = (kinesis.stream(topic.name()), kinesis.poll.max(SHORTEST_PAUSE));
        let shards = stream.shards().await?;
        let tips = shards.iter().filter(|it| it.is_open).map(|it| stream.iterator_at_tip(&it.id));
        let iterators = try_join_all(Vec::from_iter(tips)).await?;
        Ok(Self { stream, iterators, usual_pause: pause, pause, next_read: Instant::now() })
    }
}

async fn read(stream: &Stream, iterator: &mut Option<String>) -> Result<Option<Vec<Message>>> {
    let ended = |why| Error::new(ErrorKind::Unavailable, why);
    let current = iterator.as_ref().ok_or_else(|| ended("the stream was resharded"))?;
    let page = match stream.read(current, PAGE_RECORDS).await {
        // The iterator keeps its place for five minutes.
        Err(error) if error.is_temporary() => return Ok(None),
        page => page?.ok_or_else(|| ended("a shard iterator expired"))?,
    };
    *iterator = page.next_shard_iterator;
    let records = page.records.into_iter();
    let decoded =
        records.map(|it| wire::decode(it.partition_key.as_deref(), it.data.into_inner().into()));
    // A replay is for its group alone.
    let published = |Decoded { message, target }| target.is_none().then_some(message);
    Ok(Some(decoded.filter_map(published).collect()))
}

#[async_trait]
impl Listener for KinesisListener {
    async fn receive(&mut self) -> Result<Vec<Message>> {
        sleep_until(self.next_read).await;
        let reads = self.iterators.iter_mut().map(|iterator| read(&self.stream, iterator));
        let pages =
            join_all(Vec::from_iter(reads)).await.into_iter().collect::<Result<Vec<_>>>()?;
        self.pause = match pages.contains(&None) {
            true => (2 * self.pause).min(LONGEST_PAUSE).max(self.usual_pause),
            false => self.usual_pause,
        };
        // Listeners that began together must not read in step.
        self.next_read = Instant::now() + self.pause.mul_f64(0.75 + fastrand::f64() / 2.0);
        Ok(pages.into_iter().flatten().flatten().collect())
    }
}
