//! Reading a queue of dead letters, and taking some out.
//!
//! A queue cannot be browsed. So a scan takes them all without acknowledging any, which is also its
//! claim. One scan runs at a time. What is left goes back when it ends.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use ferrybus_adapter_kit::{Spool, replay_claimed};
use ferrybus_core::adapter::{DeadLetterScan, Resolution, async_trait};
use ferrybus_core::{DeadLetter, Error, ErrorKind, Result};
use futures_util::future::try_join_all;
use lapin::Consumer;
use lapin::options::{BasicAckOptions, BasicNackOptions};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, timeout};

use super::store::{Store, no_queue};
use crate::connection::Channel;
use crate::errors::failed;
use crate::spill::{Kept, Spill};
use crate::wire;

/// How long to wait for another scan to end.
const TURN_WAIT: Duration = Duration::from_secs(15);
const SILENCE: Duration = Duration::from_secs(10);
/// How many a killed renewal can leave twice.
const RENEWED_AT_ONCE: usize = 64;
const MEMORY_BYTES: usize = 8 << 20;

/// The broker searches a channel's deliveries for each acknowledgement. So a long queue is taken in parts of this size.
const PART: u16 = 1024;

struct Part {
    channel: Channel,
    consumer: Consumer,
    deliveries: mpsc::UnboundedReceiver<Result<(u64, Kept)>>,
}

struct Taken {
    part: usize,
    tag: u64,
    /// The message as it came, if it must be renewed.
    original: Option<Kept>,
}

pub(super) struct Scan {
    store: Store,
    /// For counting the queue.
    channel: Channel,
    parts: Vec<Part>,
    spool: Spool<Taken>,
    spill: Arc<Spill>,
    /// How many have been taken and not removed.
    held: u32,
    /// The most often that the queue has counted one of them as returned.
    highest_count: u32,
    /// Fewer came than the queue had counted.
    is_short: bool,
}

impl Part {
    async fn open(store: &Store, spill: Arc<Spill>) -> Result<Self> {
        let (channel, (sink, deliveries)) =
            (store.link.channel().await?, mpsc::unbounded_channel());
        channel.deliver_to(move |delivery| {
            if !sink.is_closed() {
                drop(
                    sink.send(
                        delivery.map(|(envelope, content)| (envelope.tag, spill.keep(content))),
                    ),
                );
            }
        });
        let consumer = channel.consume(&store.queue, "", PART, Default::default()).await?;
        Ok(Self { channel, consumer, deliveries })
    }
}

impl Scan {
    pub async fn begin(store: &Store) -> Result<Self> {
        let (mut deadline, mut has_renewed) = (Instant::now() + TURN_WAIT, false);
        while Instant::now() < deadline {
            let mut scan = Self {
                store: store.clone(),
                channel: store.link.channel().await?,
                parts: Vec::new(),
                spool: Spool::new()?,
                held: 0,
                spill: Spill::new(MEMORY_BYTES),
                highest_count: 0,
                is_short: false,
            };
            if scan.take_all().await? {
                // A count past 1 means that the last scan died before it could renew them. So might this one.
                if scan.highest_count <= 1 || std::mem::replace(&mut has_renewed, true) {
                    return Ok(scan);
                }
                let before = scan.held;
                if scan.renew_all().await.is_err() && scan.held == before {
                    // Taking them again would only count them once more.
                    scan.spool.rewind();
                    return Ok(scan);
                }
                scan.give_back().await?;
                deadline = Instant::now() + TURN_WAIT;
                continue;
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
        self.channel.look(&self.store.queue).await?.ok_or_else(|| no_queue(&self.store.queue))
    }

    async fn is_alone(&self) -> Result<bool> {
        Ok(self.look().await?.consumer_count() as usize <= self.parts.len())
    }

    async fn close_parts(&self) -> Result<()> {
        let closings = self.parts.iter().map(|part| part.channel.close(200, "scanned".into()));
        try_join_all(closings).await.map(drop).map_err(failed)
    }

    /// Returns `false` if another scan is in the way.
    async fn take_all(&mut self) -> Result<bool> {
        let (before, mut occurrences) = (self.look().await?, HashMap::<u64, u32>::new());
        if before.consumer_count() > 0 {
            return Ok(false);
        }
        while self.held < before.message_count() {
            let part = (self.held / u32::from(PART)) as usize;
            if part == self.parts.len() {
                self.parts.push(Part::open(&self.store, self.spill.clone()).await?);
                if part == 0 && !self.is_alone().await? {
                    return Ok(false);
                }
            }
            let Ok(Some(delivery)) = timeout(SILENCE, self.parts[part].deliveries.recv()).await
            else {
                // The rest have expired, unless another scan has them.
                self.is_short = true;
                return self.is_alone().await;
            };
            let (tag, kept) = delivery?;
            let content = kept.load()?;
            let occurrence =
                |print| *occurrences.entry(print).and_modify(|count| *count += 1).or_insert(1);
            self.highest_count =
                self.highest_count.max(wire::delivery_count(&content.properties()?));
            // Those behind a counted one are renewed too, so that they keep their order.
            let taken = Taken { part, tag, original: (self.highest_count > 0).then_some(kept) };
            self.spool.push(&self.store.restore(&content, occurrence)?, taken).await?;
            self.held += 1;
        }
        // What arrives during a scan is not kept, and goes back with the rest.
        self.parts.iter_mut().for_each(|part| part.deliveries.close());
        Ok(true)
    }

    async fn remove(
        &mut self,
        batch: &[DeadLetter],
        mut results: Vec<Result<()>>,
    ) -> Vec<Result<()>> {
        let done = batch.iter().zip(&results).filter(|(_, result)| result.is_ok());
        let tags = Vec::from_iter(done.flat_map(|(letter, _)| self.spool.remove(letter.id())));
        let removals = tags.iter().map(|Taken { part, tag, .. }| {
            self.parts[*part].channel.basic_ack(*tag, BasicAckOptions::default())
        });
        match try_join_all(removals).await {
            Ok(_) => self.held -= tags.len() as u32,
            Err(cause) => results.fill(Err(failed(cause))),
        }
        results
    }

    /// Swaps each for a fresh copy, so that looking never reaches a delivery limit, which a policy
    /// can put on any quorum queue.
    async fn renew_all(&mut self) -> Result<()> {
        let mut outcome = Ok(());
        self.spool.rewind();
        loop {
            let page = self.next_page(RENEWED_AT_ONCE).await?;
            if page.is_empty() {
                return outcome;
            }
            let (mut letters, mut originals) = (Vec::new(), Vec::new());
            for letter in page {
                if let Some(original) =
                    self.spool.handles(letter.id())?.iter().find_map(|it| it.original.as_ref())
                {
                    originals.push(original.load()?);
                    letters.push(letter);
                }
            }
            let copied = self.store.put_back(&originals).await;
            outcome = outcome.and(self.remove(&letters, copied).await.into_iter().collect());
        }
    }

    async fn give_back(&mut self) -> Result<()> {
        let expected = self.held;
        // Meanwhile the consumers keep other scans out.
        if self.highest_count > 0
            && let Err(error) = self.renew_all().await
        {
            tracing::error!(%error, "each listing brings these dead letters nearer to any delivery limit of their queue; archive them");
        }
        // The broker answers a cancellation only after the acknowledgements before it have taken effect.
        for Part { channel, consumer, .. } in &self.parts {
            channel.basic_cancel(consumer.tag(), Default::default()).await.map_err(failed)?;
        }
        for Part { channel, .. } in &self.parts {
            channel
                .basic_nack(0, BasicNackOptions { multiple: true, requeue: true })
                .await
                .map_err(failed)?;
            // A round trip keeps the parts in order.
            channel.look(&self.store.queue).await?;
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
        self.spool.next_page(max).await
    }

    async fn resolve(&mut self, batch: &[DeadLetter], resolution: Resolution) -> Vec<Result<()>> {
        // They went back with the channel, and may be someone else's by now.
        if !self.parts.iter().all(|part| part.channel.status().connected()) {
            let text = "the connection to RabbitMQ was lost";
            return vec![Err(Error::new(ErrorKind::Unavailable, text)); batch.len()];
        }
        let claims = batch.iter().map(|letter| self.spool.handles(letter.id()).map(drop)).collect();
        let results = replay_claimed(&self.store, batch, claims, resolution).await;
        self.remove(batch, results).await
    }

    async fn close(&mut self) {
        if let Err(error) = self.give_back().await {
            tracing::debug!(%error, "the dead letters go back with the channel");
        }
    }
}
