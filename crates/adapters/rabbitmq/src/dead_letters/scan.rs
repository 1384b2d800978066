//! Reading a queue of dead letters, and taking some out.
//!
//! A queue cannot be browsed. So a scan takes them all without acknowledging any, which is also its
//! claim. One scan runs at a time. What is left goes back when it ends.

use std::collections::HashMap;
use std::time::Duration;

use ferrybus_core::adapter::{DeadLetterScan, DeadLetterStore, Resolution, async_trait};
use ferrybus_core::{DeadLetter, Error, ErrorKind, Result};
use ferrybus_support::{Spool, replay_claimed};
use futures_util::StreamExt;
use futures_util::future::try_join_all;
use futures_util::stream::SelectAll;
use lapin::options::{BasicAckOptions, BasicNackOptions};
use lapin::{Channel, Consumer};
use tokio::time::{Instant, sleep, timeout};

use super::{Store, no_queue};
use crate::link::failed;
use crate::{topology, wire};

/// How long to wait for another scan to end.
const TURN_WAIT: Duration = Duration::from_secs(15);
const SILENCE: Duration = Duration::from_secs(10);
/// How many a killed renewal can leave twice.
const RENEWED_AT_ONCE: usize = 64;

pub(super) struct Scan {
    store: Store,
    channel: Channel,
    consumers: SelectAll<Consumer>,
    /// With their delivery tags.
    spool: Spool<u64>,
    /// How many have been taken and not removed.
    held: u32,
    /// The queue counts deliveries, and some have had one before.
    is_counted: bool,
}

impl Scan {
    pub async fn begin(store: &Store) -> Result<Self> {
        let deadline = Instant::now() + TURN_WAIT;
        while Instant::now() < deadline {
            let mut scan = Self {
                store: store.clone(),
                channel: store.link.channel().await?,
                consumers: SelectAll::new(),
                spool: Spool::new()?,
                held: 0,
                is_counted: false,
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
        topology::look(&self.channel, &self.store.queue)
            .await?
            .ok_or_else(|| no_queue(&self.store.queue))
    }

    /// Gives `false` if another scan is in the way.
    async fn take_all(&mut self) -> Result<bool> {
        let (before, mut occurrences) = (self.look().await?, HashMap::<u64, u32>::new());
        if before.consumer_count() > 0 {
            return Ok(false);
        }
        self.channel.basic_qos(u16::MAX, Default::default()).await.map_err(failed)?;
        while self.held < before.message_count() {
            if self.held.is_multiple_of(u16::MAX.into()) {
                let queue = self.store.queue.as_str().into();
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
                // The rest have expired, unless another scan has them.
                return Ok(self.look().await?.consumer_count() as usize == self.consumers.len());
            };
            let lapin::message::Delivery { delivery_tag, properties, data, .. } =
                delivery.map_err(failed)?;
            let occurrence =
                |print| *occurrences.entry(print).and_modify(|count| *count += 1).or_insert(1);
            self.spool
                .push(&self.store.restore(&properties, data, occurrence)?, delivery_tag)
                .await?;
            self.is_counted |= wire::redeliveries(&properties) > 0;
            self.held += 1;
        }
        Ok(true)
    }

    async fn remove(
        &mut self,
        batch: &[DeadLetter],
        mut results: Vec<Result<()>>,
    ) -> Vec<Result<()>> {
        let done = batch.iter().zip(&results).filter(|(_, result)| result.is_ok());
        let tags = Vec::from_iter(done.flat_map(|(letter, _)| self.spool.remove(letter.id())));
        let removals =
            tags.iter().map(|tag| self.channel.basic_ack(*tag, BasicAckOptions::default()));
        match try_join_all(removals).await {
            Ok(_) => self.held -= tags.len() as u32,
            Err(cause) => results.fill(Err(failed(cause))),
        }
        results
    }

    /// Swaps each for a copy that has had no delivery, so that looking never reaches a delivery limit.
    async fn renew_all(&mut self) -> Result<()> {
        self.spool.rewind();
        loop {
            let page = self.spool.next_page(RENEWED_AT_ONCE).await?;
            if page.is_empty() {
                return Ok(());
            }
            let copied = self.store.put(&page).await;
            self.remove(&page, copied).await.into_iter().collect::<Result<()>>()?;
        }
    }

    async fn give_back(&mut self) -> Result<()> {
        // The broker answers a cancellation only after the acknowledgements before it have taken effect.
        for consumer in self.consumers.iter() {
            self.channel.basic_cancel(consumer.tag(), Default::default()).await.map_err(failed)?;
        }
        let expected = self.held;
        if self.store.may_limit_deliveries && self.is_counted {
            let danger =
                "each listing brings these dead letters nearer to the queue's delivery limit";
            self.renew_all().await.inspect_err(|error| tracing::warn!(%error, "{danger}"))?;
        }
        self.channel
            .basic_nack(0, BasicNackOptions { multiple: true, requeue: true })
            .await
            .map_err(failed)?;
        // Nothing confirms that, but the next scan must not count the queue before they are back.
        for _ in 0..250 {
            let now = self.look().await?;
            if now.message_count() >= expected || now.consumer_count() > 0 {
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
        self.spool.next_page(max).await
    }

    async fn resolve(&mut self, batch: &[DeadLetter], resolution: Resolution) -> Vec<Result<()>> {
        // They went back with the channel, and may be someone else's by now.
        if !self.channel.status().connected() {
            let text = "the connection to RabbitMQ was lost";
            return vec![Err(Error::new(ErrorKind::Unavailable, text)); batch.len()];
        }
        let claims = batch.iter().map(|letter| self.spool.loans(letter.id()).map(drop)).collect();
        let results = replay_claimed(&self.store, batch, claims, resolution).await;
        self.remove(batch, results).await
    }

    async fn close(&mut self) {
        if let Err(error) = self.give_back().await {
            tracing::debug!(%error, "the dead letters go back with the channel");
        }
    }
}
