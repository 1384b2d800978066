//! Reading a queue of dead letters, and taking some out.
//!
//! A queue cannot be browsed. So a scan takes them all without acknowledging any, which is also its
//! claim. One scan runs at a time. What is left goes back when it ends.

use std::collections::HashMap;
use std::time::Duration;

use ferrybus_core::adapter::{DeadLetterScan, Resolution, async_trait};
use ferrybus_core::{DeadLetter, Error, ErrorKind, Result};
use ferrybus_support::{Spool, replay_claimed};
use futures_util::future::try_join_all;

use futures_util::{FutureExt, StreamExt};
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

/// The broker searches a channel's deliveries for each acknowledgement, and the client buffers a
/// consumer's whole prefetch. So a long queue is taken in parts of this size.
const PART: u16 = 1024;

struct Part {
    channel: Channel,
    consumer: Consumer,
}

pub(super) struct Scan {
    store: Store,
    /// For counting the queue.
    channel: Channel,
    parts: Vec<Part>,
    /// Each with its part and its delivery tag.
    spool: Spool<(usize, u64)>,
    /// How many have been taken and not removed.
    held: u32,
    /// The queue counts deliveries, and some have had one before.
    is_counted: bool,
    /// Fewer came than the queue had counted.
    is_short: bool,
}

impl Part {
    async fn open(store: &Store) -> Result<Self> {
        let channel = store.link.channel().await?;
        channel.basic_qos(PART, Default::default()).await.map_err(failed)?;
        let (queue, (options, arguments)) = (store.queue.as_str().into(), Default::default());
        let consumer = channel.basic_consume(queue, "".into(), options, arguments).await;
        Ok(Self { channel, consumer: consumer.map_err(failed)? })
    }
}

impl Scan {
    pub async fn begin(store: &Store) -> Result<Self> {
        let deadline = Instant::now() + TURN_WAIT;
        while Instant::now() < deadline {
            let mut scan = Self {
                store: store.clone(),
                channel: store.link.channel().await?,
                parts: Vec::new(),
                spool: Spool::new()?,
                held: 0,
                is_counted: false,
                is_short: false,
            };
            if scan.take_all().await? {
                return Ok(scan);
            }
            // Two that began together both give way, and must not come back together.
            let _ = scan.close_parts().await;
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

    async fn is_alone(&self) -> Result<bool> {
        Ok(self.look().await?.consumer_count() as usize <= self.parts.len())
    }

    async fn close_parts(&self) -> Result<()> {
        let closings = self.parts.iter().map(|part| part.channel.close(200, "scanned".into()));
        try_join_all(closings).await.map(drop).map_err(failed)
    }

    /// Gives `false` if another scan is in the way.
    async fn take_all(&mut self) -> Result<bool> {
        let (before, mut occurrences) = (self.look().await?, HashMap::<u64, u32>::new());
        if before.consumer_count() > 0 {
            return Ok(false);
        }
        while self.held < before.message_count() {
            let part = (self.held / u32::from(PART)) as usize;
            if part == self.parts.len() {
                self.parts.push(Part::open(&self.store).await?);
                if part == 0 && !self.is_alone().await? {
                    return Ok(false);
                }
            }
            let Ok(Some(delivery)) = timeout(SILENCE, self.parts[part].consumer.next()).await
            else {
                // The rest have expired, unless another scan has them.
                self.is_short = true;
                return self.is_alone().await;
            };
            let lapin::message::Delivery { delivery_tag, properties, data, .. } =
                delivery.map_err(failed)?;
            let occurrence =
                |print| *occurrences.entry(print).and_modify(|count| *count += 1).or_insert(1);
            self.is_counted |= wire::redeliveries(&properties) > 0;
            self.spool
                .push(&self.store.restore(properties, data, occurrence)?, (part, delivery_tag))
                .await?;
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
        let removals = tags.iter().map(|(part, tag)| {
            self.parts[*part].channel.basic_ack(*tag, BasicAckOptions::default())
        });
        match try_join_all(removals).await {
            Ok(_) => self.held -= tags.len() as u32,
            Err(cause) => results.fill(Err(failed(cause))),
        }
        results
    }

    /// What arrives during a scan would pile up in memory. It goes back with the rest.
    fn drop_latecomers(&mut self) {
        for part in &mut self.parts {
            while let Some(Some(_)) = part.consumer.next().now_or_never() {}
        }
    }

    /// Swaps each for a fresh copy, so that looking never reaches a delivery limit.
    async fn renew_all(&mut self) -> Result<()> {
        let mut outcome = Ok(());
        self.spool.rewind();
        loop {
            let page = self.next_page(RENEWED_AT_ONCE).await?;
            if page.is_empty() {
                return outcome;
            }
            let copied = self.store.put_back(&page).await;
            outcome = outcome.and(self.remove(&page, copied).await.into_iter().collect());
        }
    }

    async fn give_back(&mut self) -> Result<()> {
        let expected = self.held;
        // Meanwhile the consumers keep other scans out.
        if self.store.may_limit_deliveries
            && self.is_counted
            && let Err(error) = self.renew_all().await
        {
            tracing::error!(%error, "each listing brings these dead letters nearer to the queue's delivery limit; archive them");
        }
        // The broker answers a cancellation only after the acknowledgements before it have taken effect.
        for Part { channel, consumer } in &self.parts {
            channel.basic_cancel(consumer.tag(), Default::default()).await.map_err(failed)?;
        }
        for Part { channel, .. } in &self.parts {
            channel
                .basic_nack(0, BasicNackOptions { multiple: true, requeue: true })
                .await
                .map_err(failed)?;
            // A round trip keeps the parts in order.
            topology::look(channel, &self.store.queue).await?;
        }
        // Nothing confirms that, but the next scan must not count the queue before they are back.
        for _ in 0..250 {
            let now = self.look().await?;
            if now.message_count() >= expected || now.consumer_count() > 0 {
                break;
            }
            sleep(Duration::from_millis(20)).await;
        }
        self.close_parts().await
    }
}

#[async_trait]
impl DeadLetterScan for Scan {
    fn partial(&self) -> Option<String> {
        self.is_short
            .then(|| "RabbitMQ showed fewer than it counted; the rest may have expired".to_owned())
    }

    async fn next_page(&mut self, max: usize) -> Result<Vec<DeadLetter>> {
        self.drop_latecomers();
        self.spool.next_page(max).await
    }

    async fn resolve(&mut self, batch: &[DeadLetter], resolution: Resolution) -> Vec<Result<()>> {
        // They went back with the channel, and may be someone else's by now.
        if !self.parts.iter().all(|part| part.channel.status().connected()) {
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
