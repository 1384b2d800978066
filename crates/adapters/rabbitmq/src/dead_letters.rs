//! Reading a group's dead letters, and taking them out.
//!
//! A queue cannot be browsed, and messages that go back to it may change places. So a scan takes
//! them all without acknowledging any, which is also its claim, and sorts them by their ids, which
//! rise with time. One scan runs at a time. What is left goes back when it ends.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use ferrybus_core::adapter::{DeadLetterScan, Resolution, async_trait, errors, fingerprint};
use ferrybus_core::{DeadLetter, Error, ErrorKind, FailureRecord, Order, Result, Topic};
use futures_util::StreamExt;
use futures_util::future::try_join_all;
use futures_util::stream::SelectAll;
use lapin::options::{BasicAckOptions, BasicNackOptions};
use lapin::{Channel, Consumer};
use tokio::time::{Instant, sleep, timeout};

use crate::RabbitMq;
use crate::link::{Link, Publication, failed};
use crate::topology::{self, GroupQueues};
use crate::wire::{self, DEAD_LETTER, FAILURE};
use ferrybus_support::Spool;

/// How long to wait for another scan to end.
const TURN_WAIT: Duration = Duration::from_secs(15);
const SILENCE: Duration = Duration::from_secs(10);

pub(crate) struct Scan {
    link: Arc<Link>,
    topic: String,
    group: String,
    queues: GroupQueues,
    channel: Channel,
    consumers: SelectAll<Consumer>,
    spool: Spool,
    /// By id: the place in the spool, and the delivery tags. A write that was repeated leaves two.
    unread: BTreeMap<String, (Range<u64>, Vec<u64>)>,
    page: HashMap<String, Vec<u64>>,
    /// How many have been taken and not removed.
    held: u32,
}

impl Scan {
    pub async fn begin(rabbit: &RabbitMq, topic: &str, group: &str) -> Result<Self> {
        let missing = || errors::missing_group(topic, group);
        let layout = topology::find_layout(rabbit, &Topic::new(topic, Order::PerKey))
            .await?
            .ok_or_else(missing)?;
        let deadline = Instant::now() + TURN_WAIT;
        while Instant::now() < deadline {
            let mut scan = Self {
                link: rabbit.link.clone(),
                topic: topic.to_owned(),
                group: group.to_owned(),
                queues: GroupQueues::new(&rabbit.names, topic, group, layout),
                channel: rabbit.link.channel().await?,
                consumers: SelectAll::new(),
                spool: Spool::new()?,
                unread: BTreeMap::new(),
                page: HashMap::new(),
                held: 0,
            };
            if scan.take_all().await? {
                return Ok(scan);
            }
            // Two that began together both give way, and must not come back together.
            let _ = scan.channel.close(200, "gave way".into()).await;
            sleep(Duration::from_millis(fastrand::u64(20..300))).await;
        }
        Err(Error::new(
            ErrorKind::Conflict,
            "someone else is reading these dead letters; try again when they are done",
        ))
    }

    async fn look(&self) -> Result<lapin::Queue> {
        topology::look(&self.channel, &self.queues.dead)
            .await?
            .ok_or_else(|| errors::missing_group(&self.topic, &self.group))
    }

    /// Gives `false` if another scan is in the way.
    async fn take_all(&mut self) -> Result<bool> {
        let before = self.look().await?;
        if before.consumer_count() > 0 {
            return Ok(false);
        }
        self.channel.basic_qos(u16::MAX, Default::default()).await.map_err(failed)?;
        while self.held < before.message_count() {
            if self.held.is_multiple_of(u16::MAX.into()) {
                let queue = self.queues.dead.as_str().into();
                let consumer = self.channel.basic_consume(
                    queue,
                    "".into(),
                    Default::default(),
                    Default::default(),
                );
                self.consumers.push(consumer.await.map_err(failed)?);
                if self.held == 0 && self.look().await?.consumer_count() > 1 {
                    return Ok(false);
                }
            }
            let Ok(Some(delivery)) = timeout(SILENCE, self.consumers.next()).await else {
                return Ok(false);
            };
            let lapin::message::Delivery { delivery_tag, properties, data, .. } =
                delivery.map_err(failed)?;
            let message = wire::read(&properties, data);
            let id = wire::own_text(&properties, DEAD_LETTER)
                .map_or_else(|| format!("{:016x}", fingerprint(&message)), str::to_owned);
            let place = self
                .spool
                .push(&message, wire::own(&properties, FAILURE).unwrap_or_default())
                .await?;
            self.unread.entry(id).or_insert((place, Vec::new())).1.push(delivery_tag);
            self.held += 1;
        }
        Ok(true)
    }

    async fn give_back(&self) -> Result<()> {
        // The broker answers a cancellation only after the acknowledgements before it have taken effect.
        for consumer in self.consumers.iter() {
            self.channel.basic_cancel(consumer.tag(), Default::default()).await.map_err(failed)?;
        }
        self.channel
            .basic_nack(0, BasicNackOptions { multiple: true, requeue: true })
            .await
            .map_err(failed)?;
        // Nothing confirms that, but the next scan must not count the queue before they are back.
        for _ in 0..250 {
            let now = self.look().await?;
            if now.message_count() >= self.held || now.consumer_count() > 0 {
                break;
            }
            sleep(Duration::from_millis(20)).await;
        }
        self.channel.close(200, "scanned".into()).await.map_err(failed)
    }
}

#[async_trait]
impl DeadLetterScan for Scan {
    async fn next_page(&mut self, max: usize) -> Result<Vec<DeadLetter>> {
        let page: Vec<_> = std::iter::from_fn(|| self.unread.pop_first()).take(max).collect();
        let stored =
            self.spool.read(page.iter().map(|(_, (place, _))| place.clone()).collect()).await?;
        self.page.clear();
        let restore = |((id, (_, tags)), (message, failure)): ((String, _), (_, Vec<u8>))| {
            self.page.insert(id.clone(), tags);
            DeadLetter::restore(
                id,
                message,
                FailureRecord::decode(&failure),
                &self.topic,
                &self.group,
            )
        };
        Ok(page.into_iter().zip(stored).map(restore).collect())
    }

    async fn resolve(&mut self, batch: &[Resolution]) -> Vec<Result<()>> {
        let claim = |entry: &Resolution| {
            self.page.remove(&entry.id).ok_or_else(|| errors::taken(&entry.id))
        };
        let mut claims: Vec<Result<Vec<u64>>> = batch.iter().map(claim).collect();
        let replays = batch
            .iter()
            .enumerate()
            .filter(|(index, _)| claims[*index].is_ok())
            .filter_map(|(index, entry)| {
                let message = entry.replay.as_ref()?;
                let queue = &self.queues.shards[self.queues.layout.shard(message)];
                Some((
                    index,
                    Publication::to_queue(queue, message.body(), wire::write(message, Vec::new())),
                ))
            });
        let (places, publications): (Vec<usize>, Vec<_>) = replays.unzip();
        for (index, result) in places.into_iter().zip(self.link.enqueue(publications).await) {
            if let Err(error) = result {
                claims[index] = Err(error);
            }
        }
        let removals = claims
            .iter()
            .flatten()
            .flatten()
            .map(|tag| self.channel.basic_ack(*tag, BasicAckOptions::default()));
        let removed = try_join_all(removals).await.map_err(failed);
        self.held -= removed.as_ref().map_or(0, Vec::len) as u32;
        claims
            .into_iter()
            .map(|claim| claim.and(removed.as_ref().map(drop).map_err(Clone::clone)))
            .collect()
    }

    async fn close(&mut self) {
        if let Err(error) = self.give_back().await {
            tracing::debug!(%error, "the dead letters go back with the channel");
        }
    }
}
