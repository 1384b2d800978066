//! An ordered queue's queue of *held* messages, which only the active instance touches.
//!
//! A message in it comes before any of its key that is left in the queue itself. One consumer takes
//! them all at once, since RabbitMQ keeps the order only of messages that come back together. That
//! consumer has a channel of its own, since an acknowledgement costs the broker a walk past every
//! older delivery of its channel.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use ferrybus_core::{Error, ErrorKind, Result};
use futures_util::future::try_join_all;
use lapin::options::BasicRejectOptions;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::receiver::{QueueReceiver, acknowledge};
use super::renewal::{self, delivery_count};
use super::shared::Shared;
use super::source::{Entry, Role, Source, Spec};
use crate::connection::Channel;
use crate::errors::{failed, lost};
use crate::link::Publication;
use crate::properties::{Field, Properties};

/// Marks a token, or a probe of the delivery limit. Neither is for a handler.
const TOKEN: &str = "ferrybus-token";
/// The return at the end of this subscription counts, and so would a crash before the next look.
pub(super) const MARGIN: u32 = 2;
/// The largest prefetch that AMQP has.
const TAKEN_AT_ONCE: usize = u16::MAX as usize;
/// A probe that is not back after this time is taken to have met the limit.
const PROBE_WAIT: Duration = Duration::from_millis(500);
/// A token that stays unacknowledged would reach the broker's `consumer_timeout`, so a newer one replaces it.
const TOKEN_LIFE: Duration = Duration::from_secs(10);
const PATIENCE: Duration = Duration::from_secs(10);

pub(super) fn is_token(entry: &Entry) -> bool {
    let has_mark = || Some(entry.kept.load().ok()?.properties().ok()?.header(TOKEN).is_some());
    !entry.kept.has_body() && has_mark() == Some(true)
}

/// The consumer of the held messages. It tells the next instance that some are still here.
struct Reader {
    receiver: QueueReceiver,
    acknowledging: AbortOnDropHandle<Result<()>>,
    ending: CancellationToken,
}

pub(super) struct HeldQueue {
    pub name: String,
    shared: Arc<Shared>,
    /// The ordered queue's.
    source: Arc<Source>,
    channel: Arc<Channel>,
    reader: Option<Reader>,
    last_wakeup: Instant,
}

impl HeldQueue {
    pub fn new(
        QueueReceiver { shared, source, channel, .. }: &QueueReceiver,
        shard: usize,
    ) -> Self {
        Self {
            name: shared.queues[source.spec.topic].held[shard].clone(),
            shared: shared.clone(),
            source: source.clone(),
            channel: channel.clone(),
            reader: None,
            last_wakeup: Instant::now(),
        }
    }

    /// A figure of the messages that have been taken from it.
    pub fn measure(&self, figure: impl Fn(&Source) -> usize) -> usize {
        self.reader.as_ref().map_or(0, |reader| figure(&reader.receiver.source))
    }

    pub fn untaken(&self) -> usize {
        self.measure(|source| source.untaken.load(Ordering::Relaxed))
    }

    /// How many messages it has, once the instance before this one has given them back.
    pub async fn count(&self) -> Result<usize> {
        loop {
            let queue = self.channel.look(&self.name).await?.ok_or_else(lost)?;
            if queue.consumer_count() == 0 {
                return Ok(queue.message_count() as usize);
            }
            sleep(Duration::from_millis(20)).await;
        }
    }

    /// As `count`, for when it may well have some. A quorum queue that is busy or has no leader
    /// says that it is empty, so that is believed only once a token has shown up in its count.
    pub async fn confirmed_count(&mut self) -> Result<usize> {
        let mut count = self.count().await?;
        if count > 0 || !self.send_token(&self.name).await {
            return Ok(count);
        }
        let deadline = Instant::now() + PATIENCE;
        while count == 0 {
            if Instant::now() > deadline {
                return Err(miscounted(&self.name));
            }
            count = self.count().await?;
        }
        if count > 1 {
            return Ok(count);
        }
        self.receive(1, true).await?;
        self.close().await.map(|()| 0)
    }

    async fn send_token(&self, queue: &str) -> bool {
        let mut properties = Properties::persistent();
        properties.insert(Field::text(TOKEN, &b""[..]));
        let token = Publication::to_queue(queue, b"", Ok(properties.encode()));
        let sent = timeout(PATIENCE, self.shared.link.enqueue_promptly(vec![token])).await;
        sent.is_ok_and(|results| results[0].is_ok())
    }

    /// Puts a token in the ordered queue, which wakes the next instance if nothing else would.
    pub async fn send_wakeup(&mut self) -> bool {
        self.last_wakeup = Instant::now();
        self.send_token(&self.source.spec.queue).await
    }

    /// Whether a message can be returned so often. It is tried here, where no message may be waiting,
    /// since a policy for the group covers this queue too. Without a limit, nothing is ever renewed.
    pub async fn survives(&mut self, returns: u32) -> Result<bool> {
        if !self.send_token(&self.name).await {
            return Ok(true);
        }
        let receiver = self.listen().await?;
        for left in (0..=returns).rev() {
            let Ok(probe) = timeout(PROBE_WAIT, receiver.next()).await else { return Ok(false) };
            let tag = probe?.envelope.tag;
            let settled = match left {
                0 => receiver.channel.basic_ack(tag, Default::default()).await,
                _ => receiver.channel.basic_reject(tag, BasicRejectOptions { requeue: true }).await,
            };
            settled.map_err(failed)?;
            receiver.source.acks.lock().forget(tag);
        }
        Ok(true)
    }

    /// Stores copies of these deliveries here, in order. Returns how many from the start are stored.
    pub async fn store(&self, entries: &[Entry]) -> usize {
        renewal::copy(&self.shared, entries, |_| (&self.name, None)).await
    }

    /// Takes the held messages. The ordered queue stays with this instance until they have
    /// finished, since its delivery `anchor` is not acknowledged before.
    pub async fn read(&mut self, anchor: u64) -> Result<Vec<Entry>> {
        let count = self.confirmed_count().await?;
        let entries = self.receive(count, true).await?;
        let Some(returns) = entries.iter().map(delivery_count).max() else { return Ok(entries) };
        self.source.acks.lock().pin(anchor);
        self.send_wakeup().await;
        // Only this instance writes there, so the copies follow each other in order.
        if returns == 0
            || count > TAKEN_AT_ONCE
            || self.survives(returns + MARGIN).await?
            || self.store(&entries).await < entries.len()
        {
            return Ok(entries);
        }
        let receiver = self.listen().await?;
        // If only some of these take effect, those that come back must be the earliest.
        let tags = entries.iter().rev().map(|entry| entry.envelope.tag);
        let acks = tags.clone().map(|tag| receiver.channel.basic_ack(tag, Default::default()));
        try_join_all(acks).await.map_err(failed)?;
        tags.for_each(|tag| receiver.source.acks.lock().forget(tag));
        self.receive(entries.len(), false).await
    }

    /// Moves deliveries of the ordered queue here, which frees their place in its prefetch. Returns
    /// their copies, and leaves those that could not be moved.
    pub async fn relay(&mut self, entries: &mut Vec<Entry>) -> Result<Vec<Entry>> {
        let Some(last) = entries.last() else { return Ok(Vec::new()) };
        let was_pinned = self.source.acks.lock().pin(last.envelope.tag);
        let has_wakeup = was_pinned && self.last_wakeup.elapsed() < TOKEN_LIFE;
        let has_one_consumer =
            self.reader.as_ref().is_none_or(|it| it.receiver.consumers.len() == 1);
        let is_safe = has_one_consumer && (has_wakeup || self.send_wakeup().await);
        let stored = if is_safe { self.store(entries).await } else { 0 };
        entries.drain(..stored).for_each(|entry| entry.finish());
        self.receive(stored, false).await
    }

    async fn listen(&mut self) -> Result<&mut QueueReceiver> {
        let reader = match self.reader.take() {
            Some(reader) => reader,
            None => {
                let (queue, topic) = (self.name.clone(), self.source.spec.topic);
                let spec = Spec { queue, topic, role: Role::Held, prefetch: TAKEN_AT_ONCE };
                let lease = self.source.lease.clone();
                let receiver = QueueReceiver::open_with(self.shared.clone(), spec, lease).await?;
                let ending = CancellationToken::new();
                let (channel, source, ended) =
                    (receiver.channel.clone(), receiver.source.clone(), ending.clone());
                let task =
                    tokio::spawn(async move { acknowledge(&channel, &source, &ended).await });
                Reader { receiver, acknowledging: AbortOnDropHandle::new(task), ending }
            }
        };
        Ok(&mut self.reader.insert(reader).receiver)
    }

    /// Takes the next so many. The broker's own count includes any probe that a dead instance has left.
    async fn receive(&mut self, count: usize, counts_probes: bool) -> Result<Vec<Entry>> {
        let (mut entries, mut taken) = (Vec::with_capacity(count), 0);
        while taken < count {
            let receiver = self.listen().await?;
            let name = &receiver.source.clone().spec.queue;
            // So many are left only by a renewal that was cut short.
            if taken >= TAKEN_AT_ONCE * receiver.consumers.len() {
                receiver.consume(name, TAKEN_AT_ONCE, Default::default()).await?;
            }
            let entry =
                timeout(PATIENCE, receiver.next()).await.map_err(|_| miscounted(name))??;
            if is_token(&entry) {
                entry.finish();
                taken += usize::from(counts_probes);
            } else {
                entries.push(entry);
                taken += 1;
            }
        }
        Ok(entries)
    }

    /// Frees the ordered queue, if every held message has finished.
    pub async fn let_go(&mut self) -> Result<()> {
        if let Some(Reader { receiver, .. }) = &mut self.reader {
            while let Ok(entry) = receiver.arrivals.try_recv() {
                let entry = entry?;
                // Only a probe may come unasked, when it is late.
                is_token(&entry).then(|| entry.finish()).ok_or_else(|| miscounted(&self.name))?;
            }
        }
        if self.measure(|source| source.acks.lock().unfinished()) == 0 {
            self.close().await?;
            let mut acks = self.source.acks.lock();
            acks.unpin().into_iter().for_each(|token| acks.finish(token));
            self.source.finished.notify_one();
        }
        Ok(())
    }

    /// Acknowledges the held messages that have finished, and gives the others back.
    pub async fn close(&mut self) -> Result<()> {
        let Some(Reader { receiver, acknowledging, ending }) = self.reader.take() else {
            return Ok(());
        };
        ending.cancel();
        self.shared.sources.lock().remove(&receiver.source.number);
        acknowledging.await.map_err(|_| lost())??;
        receiver.channel.close(200, "stopped".into()).await.map_err(failed)
    }
}

fn miscounted(queue: &str) -> Error {
    Error::new(
        ErrorKind::Unavailable,
        format!("`{queue}` does not have the messages that it counts"),
    )
}
