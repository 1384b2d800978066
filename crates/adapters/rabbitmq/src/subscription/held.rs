//! An ordered queue's queue of *held* messages, which only the active instance touches.
//!
//! Everything in it comes before whatever is left in the queue itself. One consumer takes it all at
//! once, since RabbitMQ keeps the order only of messages that come back together.

use std::collections::VecDeque;
use std::time::Duration;

use ferrybus_core::{Error, ErrorKind, Result};
use ferrybus_support::lock;
use futures_util::future::try_join_all;
use lapin::options::BasicRejectOptions;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::feed::{Entry, Feed};
use super::renewal::{self, delivery_count};
use crate::connection::{failed, lost};
use crate::link::Publication;
use crate::properties::{Field, Properties};

/// Marks a token, or a probe of the delivery limit. Neither is for a handler.
const TOKEN: &str = "ferrybus-token";
const HELD_MARK: char = 'h';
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

fn is_held(entry: &Entry) -> bool {
    entry.envelope.consumer == HELD_MARK as u8
}

fn is_probe(entry: &Entry) -> bool {
    is_held(entry) && is_token(entry)
}

pub(super) struct HeldQueue<'a> {
    pub feed: &'a mut Feed,
    pub name: String,
    /// Deliveries that came while this was busy.
    pub backlog: VecDeque<Entry>,
    pub last_wakeup: Instant,
}

impl HeldQueue<'_> {
    pub fn gather(&mut self) -> Result<()> {
        while let Ok(entry) = self.feed.arrivals.try_recv() {
            self.keep(entry?);
        }
        Ok(())
    }

    /// Adds a delivery to the backlog, unless it is a probe that has come too late.
    pub fn keep(&mut self, entry: Entry) {
        if is_probe(&entry) { self.feed.finish(&entry) } else { self.backlog.push_back(entry) }
    }

    /// How many messages it has, once the instance before this one has given them back.
    pub async fn count(&mut self) -> Result<usize> {
        loop {
            let queue = self.feed.channel.look(&self.name).await?.ok_or_else(lost)?;
            if queue.consumer_count() == 0 {
                return Ok(queue.message_count() as usize);
            }
            sleep(Duration::from_millis(20)).await;
            self.gather()?;
        }
    }

    /// As `count`, for when it may well have some. A quorum queue that is busy or has no leader
    /// says that it is empty, so that is believed only once a token has shown up in its count.
    pub async fn count_surely(&mut self) -> Result<usize> {
        let mut count = self.count().await?;
        if count > 0 || !self.send_token(&self.name).await {
            return Ok(count);
        }
        let deadline = Instant::now() + PATIENCE;
        while count == 0 {
            if Instant::now() > deadline {
                return Err(self.miscounted());
            }
            count = self.count().await?;
        }
        if count > 1 {
            return Ok(count);
        }
        self.receive(1, true).await?;
        self.let_go().await.map(|()| 0)
    }

    fn miscounted(&self) -> Error {
        let text = format!("`{}` does not have the messages that it counts", self.name);
        Error::new(ErrorKind::Unavailable, text)
    }

    async fn send_token(&self, queue: &str) -> bool {
        let mut properties = Properties::persistent();
        properties.insert(Field::text(TOKEN, &b""[..]));
        let token = Publication::to_queue(queue, b"", Ok(properties.encode()));
        let sent = timeout(PATIENCE, self.feed.shared.link.enqueue_promptly(vec![token])).await;
        sent.is_ok_and(|results| results[0].is_ok())
    }

    /// Puts a token in the ordered queue, which wakes the next instance if nothing else would.
    pub async fn send_wakeup(&mut self) -> bool {
        self.last_wakeup = Instant::now();
        self.send_token(&self.feed.source.spec.queue).await
    }

    /// Whether a message can be returned so often. It is tried here, where no message may be waiting,
    /// since a policy for the group covers this queue too. Without a limit, nothing is ever renewed.
    pub async fn survives(&mut self, returns: u32) -> Result<bool> {
        if !self.send_token(&self.name).await {
            return Ok(true);
        }
        self.listen().await?;
        for left in (0..=returns).rev() {
            let deadline = Instant::now() + PROBE_WAIT;
            let probe = loop {
                let Ok(entry) = timeout_at(deadline, self.feed.next()).await else {
                    return Ok(false);
                };
                match entry? {
                    entry if is_probe(&entry) => break entry,
                    entry => self.backlog.push_back(entry),
                }
            };
            let (channel, tag) = (&self.feed.channel, probe.envelope.tag);
            let settled = match left {
                0 => channel.basic_ack(tag, Default::default()).await,
                _ => channel.basic_reject(tag, BasicRejectOptions { requeue: true }).await,
            };
            settled.map_err(failed)?;
            lock(&self.feed.source.acks).forget(tag);
        }
        Ok(true)
    }

    /// Stores copies of these deliveries here, in order. Returns how many from the start are stored.
    pub async fn store(&self, entries: &[Entry]) -> usize {
        renewal::copy(self.feed, entries, |_| (&self.name, None)).await
    }

    /// Passes the held messages on. The ordered queue stays with this instance until they have
    /// finished, since its delivery `anchor` is not acknowledged before.
    pub async fn read(&mut self, anchor: u64) -> Result<()> {
        let count = self.count_surely().await?;
        let mut entries = self.receive(count, true).await?;
        if !entries.is_empty() {
            self.send_wakeup().await;
        }
        let returns = entries.iter().map(delivery_count).max().filter(|count| *count > 0);
        // Only this instance writes there, so the copies follow each other in order.
        if let Some(returns) = returns
            && count <= TAKEN_AT_ONCE
            && !self.survives(returns + MARGIN).await?
            && self.store(&entries).await == entries.len()
        {
            // If only some of these take effect, those that come back must be the earliest.
            let tags = entries.iter().rev().map(|entry| entry.envelope.tag);
            let acks = tags.clone().map(|tag| self.feed.channel.basic_ack(tag, Default::default()));
            try_join_all(acks).await.map_err(failed)?;
            tags.for_each(|tag| lock(&self.feed.source.acks).forget(tag));
            entries = self.receive(entries.len(), false).await?;
        }
        lock(&self.feed.source.acks).open_pin(anchor);
        self.pass_on(entries);
        Ok(())
    }

    /// Moves deliveries of the ordered queue here and passes their copies on, which frees their
    /// place in its prefetch. Returns those that could not be moved.
    pub async fn relay(&mut self, mut entries: Vec<Entry>) -> Result<Vec<Entry>> {
        let Some(last) = entries.last() else { return Ok(entries) };
        let was_pinned = lock(&self.feed.source.acks).open_pin(last.envelope.tag);
        let has_wakeup = was_pinned && self.last_wakeup.elapsed() < TOKEN_LIFE;
        let is_safe = self.feed.consumers.len() <= 2 && (has_wakeup || self.send_wakeup().await);
        let stored = if is_safe { self.store(&entries).await } else { 0 };
        entries.drain(..stored).for_each(|entry| self.feed.finish(&entry));
        let copies = self.receive(stored, false).await?;
        self.pass_on(copies);
        Ok(entries)
    }

    fn pass_on(&self, entries: Vec<Entry>) {
        lock(&self.feed.source.acks).close_pin(entries.iter().map(|entry| entry.envelope.tag));
        self.feed.source.finished.notify_one();
        entries.into_iter().for_each(|entry| self.feed.pass_on(entry));
    }

    async fn listen(&mut self) -> Result<()> {
        if self.feed.consumers.len() == 1 {
            self.feed.consume(&self.name, HELD_MARK, TAKEN_AT_ONCE, Default::default()).await?;
        }
        Ok(())
    }

    /// Takes the next so many. The broker's own count includes any probe that a dead instance has left.
    async fn receive(&mut self, count: usize, counts_probes: bool) -> Result<Vec<Entry>> {
        let mut entries = Vec::with_capacity(count);
        if count > 0 {
            self.listen().await?;
        }
        while entries.len() < count {
            // So many are left only by a renewal that was cut short.
            if !entries.is_empty() && entries.len() % TAKEN_AT_ONCE == 0 {
                self.feed.consume(&self.name, HELD_MARK, TAKEN_AT_ONCE, Default::default()).await?;
            }
            let entry = loop {
                let entry = timeout(PATIENCE, self.feed.next()).await;
                match entry.map_err(|_| self.miscounted())?? {
                    entry if is_held(&entry) && (counts_probes || !is_token(&entry)) => {
                        break entry;
                    }
                    entry => self.keep(entry),
                }
            };
            entries.push(entry);
        }
        entries.extract_if(.., |entry| is_token(entry)).for_each(|probe| self.feed.finish(&probe));
        Ok(entries)
    }

    /// Its consumer tells the next instance that some held messages are still here.
    pub async fn let_go(&mut self) -> Result<()> {
        if !lock(&self.feed.source.acks).is_pinned() {
            for consumer in self.feed.consumers.split_off(1) {
                self.feed.channel.cancel(consumer).await?;
            }
        }
        Ok(())
    }
}
