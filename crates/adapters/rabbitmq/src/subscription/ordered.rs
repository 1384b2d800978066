//! Reads one queue of an ordered topic.
//!
//! Its consumer is never cancelled: that would activate the next instance while this one still holds
//! earlier messages. The channel is closed instead.
//!
//! A fresh copy of a message that nears a delivery limit cannot go to the end of its queue, behind
//! later messages of its key. It goes to the queue of *held* messages, which only the active instance
//! touches, and reads first. A *token* in the queue itself wakes that instance if nothing else would.

use std::collections::VecDeque;
use std::time::Duration;

use ferrybus_core::{Error, ErrorKind, Result};
use ferrybus_support::lock;
use futures_util::future::try_join_all;
use lapin::options::BasicRejectOptions;
use tokio::time::{Instant, MissedTickBehavior, interval_at, sleep, timeout};

use super::feed::{Ending, Entry, Feed};
use super::renewal::{self, delivery_count};
use crate::connection::{failed, lost};
use crate::link::Publication;
use crate::properties::{Field, Properties};
use crate::topology::has_queue;

/// Marks a token, or a probe of the delivery limit. Neither is for a handler.
const TOKEN: &str = "ferrybus-token";
const HELD_MARK: char = 'h';
/// Nobody adds to the held messages until it has been active for this long. So an instance that was
/// idle for less can take its next message without looking at them.
const SHORTEST_TENURE: Duration = Duration::from_millis(100);
/// The return at the end of this subscription counts, and so would a crash before the next look.
const MARGIN: u32 = 2;
const TAKEN_AT_ONCE: u32 = 1024;
const PATIENCE: Duration = Duration::from_secs(10);
const LOOK_EVERY: Duration = Duration::from_millis(500);

struct Shard<'a> {
    feed: &'a mut Feed,
    held: String,
    /// The group may lack the queue of held messages, and get it while this instance runs.
    can_hold: bool,
    /// Deliveries of the queue itself that came while this was busy.
    backlog: VecDeque<Entry>,
    /// Whether counted deliveries are being moved to the held ones.
    is_moving: bool,
    has_held: bool,
}

pub(super) async fn read(feed: &mut Feed, number: usize) -> Result<Ending> {
    let (shared, source) = (feed.shared.clone(), feed.source.clone());
    let held = shared.queues[source.spec.topic].held[number].clone();
    let mut shard = Shard {
        feed,
        held,
        can_hold: false,
        backlog: VecDeque::new(),
        is_moving: false,
        has_held: false,
    };
    let mut looks = interval_at(Instant::now() + LOOK_EVERY, LOOK_EVERY);
    looks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let (mut is_quiet, mut was_starved) = (false, false);
    loop {
        shard.work_off_backlog().await?;
        tokio::select! {
            biased;
            () = shared.closing.cancelled() => break,
            () = source.changed.notified() => source.check_readable()?,
            entry = shard.feed.next() => {
                shard.backlog.push_back(entry?);
                shard.gather()?;
                is_quiet = false;
            }
            _ = looks.tick() => {
                shard.let_go_of_held().await?;
                let is_starved = std::mem::replace(&mut is_quiet, true) && shard.is_starved().await?;
                if is_starved && was_starved {
                    return Ok(Ending::StepDown);
                }
                was_starved = is_starved;
            }
        }
    }
    // What is near a limit must not go back to be counted again.
    shard.feed.catch_up().await?;
    shard.gather()?;
    shard.work_off_backlog().await?;
    Ok(Ending::Closing)
}

fn is_token(entry: &Entry) -> bool {
    let has_mark = || Some(entry.kept.load().ok()?.properties().ok()?.header(TOKEN).is_some());
    !entry.kept.has_body() && has_mark() == Some(true)
}

impl Shard<'_> {
    fn gather(&mut self) -> Result<()> {
        while let Ok(entry) = self.feed.arrivals.try_recv() {
            self.backlog.push_back(entry?);
        }
        Ok(())
    }

    /// Once an instance with a higher priority waits, the broker sends nothing more until all that
    /// this one holds has finished. One waiting retry would then stall every key of the queue.
    async fn is_starved(&self) -> Result<bool> {
        let spec = &self.feed.source.spec;
        if !(1..spec.prefetch).contains(&lock(&self.feed.source.acks).unfinished()) {
            return Ok(false);
        }
        let queue = self.feed.channel.look(&spec.queue).await?.ok_or_else(lost)?;
        Ok(queue.message_count() > 0)
    }

    async fn work_off_backlog(&mut self) -> Result<()> {
        while let Some(entry) = self.backlog.pop_front() {
            if entry.idle_for >= SHORTEST_TENURE {
                self.take_over(&entry).await?;
            }
            if self.is_moving && delivery_count(&entry) > 0 {
                self.move_counted(entry).await;
                continue;
            }
            self.is_moving = false;
            if std::mem::take(&mut self.has_held) {
                if self.feed.shared.closing.is_cancelled() {
                    // The held ones would only be counted again, and nothing may pass them.
                    self.backlog.clear();
                    return Ok(());
                }
                self.read_held(entry.envelope.tag).await?;
            }
            if is_token(&entry) {
                lock(&self.feed.source.acks).finish_token(entry.envelope.tag);
                self.feed.source.finished.notify_one();
            } else {
                self.feed.pass_on(entry);
            }
        }
        Ok(())
    }

    /// Called for the first delivery after a time in which another instance may have been active.
    async fn take_over(&mut self, first: &Entry) -> Result<()> {
        self.let_go_of_held().await?;
        let (link, held) = (&self.feed.shared.link, &self.held);
        self.can_hold = self.can_hold || has_queue(link, held).await? == Some(true);
        if !self.can_hold {
            return Ok(());
        }
        self.has_held = loop {
            let queue = self.feed.channel.look(held).await?.ok_or_else(lost)?;
            // The instance before this one may be giving them back just now.
            if queue.consumer_count() == 0 {
                break queue.message_count() > 0;
            }
            sleep(Duration::from_millis(20)).await;
        };
        let count = delivery_count(first);
        self.is_moving =
            count > 0 && (self.has_held || !self.survives(held, count + MARGIN).await?);
        if self.is_moving {
            sleep(2 * SHORTEST_TENURE).await;
            self.is_moving = self.send_token(&self.feed.source.spec.queue).await;
        }
        Ok(())
    }

    async fn send_token(&self, queue: &str) -> bool {
        let mut properties = Properties::persistent();
        properties.insert(Field::text(TOKEN, &b""[..]));
        let token = Publication::to_queue(queue, b"", Ok(properties.encode()));
        let sent = timeout(PATIENCE, self.feed.shared.link.enqueue_promptly(vec![token])).await;
        sent.is_ok_and(|results| results[0].is_ok())
    }

    /// Whether a message can be returned so often. It is tried on the empty queue of held messages,
    /// which a policy for the group covers too. Without a limit, nothing is then ever moved.
    async fn survives(&self, held: &str, returns: u32) -> Result<bool> {
        if !self.send_token(held).await {
            return Ok(true);
        }
        let channel = self.feed.shared.connection.channel().await?;
        for left in (0..=returns).rev() {
            let probe = channel.basic_get(held.into(), Default::default()).await.map_err(failed)?;
            let Some(probe) = probe else { return Ok(false) };
            let settled = match left {
                0 => probe.ack(Default::default()).await,
                _ => probe.reject(BasicRejectOptions { requeue: true }).await,
            };
            settled.map_err(failed)?;
        }
        channel.close(200, "probed".into()).await.map_err(failed).map(|()| true)
    }

    /// Moves this delivery to the held ones, with the counted ones that follow it.
    async fn move_counted(&mut self, first: Entry) {
        let more =
            std::iter::from_fn(|| self.backlog.pop_front_if(|next| delivery_count(next) > 0));
        let mut counted = Vec::from_iter([first].into_iter().chain(more));
        let tokens = Vec::from_iter(counted.extract_if(.., |entry| is_token(entry)));
        let held = &*self.held;
        let stored = renewal::copy(self.feed, &counted, |_| (held, None)).await;
        tokens
            .into_iter()
            .chain(counted.drain(..stored))
            .for_each(|entry| self.feed.finish(&entry));
        // Any that could not be moved are handled where they are, after the held ones.
        (self.is_moving, self.has_held) = (counted.is_empty(), true);
        for entry in counted.into_iter().rev() {
            self.backlog.push_front(Entry { idle_for: Duration::ZERO, ..entry });
        }
    }

    /// Passes the held messages on, and keeps the queue until they have finished.
    async fn read_held(&mut self, anchor: u64) -> Result<()> {
        let held = self.held.clone();
        let mut entries = self.take_all(&held).await?;
        if !entries.is_empty() {
            self.send_token(&self.feed.source.spec.queue).await;
        }
        // Only this instance writes there, so the copies follow each other in order.
        if entries.iter().any(|entry| delivery_count(entry) > 0)
            && renewal::copy(self.feed, &entries, |_| (&held, None)).await == entries.len()
        {
            // Its consumers would otherwise get the copies too.
            self.let_go_of_held().await?;
            // If only some of these take effect, those that come back must be the earliest.
            let tags = entries.iter().rev().map(|entry| entry.envelope.tag);
            let acks = tags.clone().map(|tag| self.feed.channel.basic_ack(tag, Default::default()));
            try_join_all(acks).await.map_err(failed)?;
            tags.for_each(|tag| lock(&self.feed.source.acks).forget(tag));
            entries = self.take_all(&held).await?;
        }
        let tags = entries.iter().map(|entry| entry.envelope.tag).collect();
        lock(&self.feed.source.acks).pin(anchor, tags);
        entries.into_iter().for_each(|entry| self.feed.pass_on(entry));
        Ok(())
    }

    /// Each consumer gets exactly its prefetch, so the messages come in order.
    async fn take_all(&mut self, held: &str) -> Result<Vec<Entry>> {
        let mut left = self.feed.channel.look(held).await?.ok_or_else(lost)?.message_count();
        let (mut entries, silence) = (Vec::new(), |_| {
            Error::new(
                ErrorKind::Unavailable,
                format!("`{held}` has fewer messages than it counted"),
            )
        });
        while left > 0 {
            let count = left.min(TAKEN_AT_ONCE);
            left -= count;
            self.feed.consume(held, HELD_MARK, count as usize, Default::default()).await?;
            let all = entries.len() + count as usize;
            while entries.len() < all {
                match timeout(PATIENCE, self.feed.next()).await.map_err(silence)?? {
                    entry if entry.envelope.consumer == HELD_MARK as u8 => entries.push(entry),
                    entry => self.backlog.push_back(entry),
                }
            }
        }
        // A probe is left there if its instance dies.
        entries.extract_if(.., |entry| is_token(entry)).for_each(|probe| self.feed.finish(&probe));
        Ok(entries)
    }

    /// Its consumers tell the next instance that some held messages are still here.
    async fn let_go_of_held(&mut self) -> Result<()> {
        if !lock(&self.feed.source.acks).is_pinned() {
            for consumer in self.feed.consumers.split_off(1) {
                self.feed.channel.cancel(consumer).await?;
            }
        }
        Ok(())
    }
}
