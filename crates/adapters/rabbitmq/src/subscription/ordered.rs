//! Reads one queue of an ordered topic.
//!
//! Its consumer is never cancelled: that would activate the next instance while this one still holds
//! earlier messages. The channel is closed instead.
//!
//! Two things send its messages through the queue of [held](super::held) ones. A message that nears a
//! delivery limit needs a fresh copy, which cannot go to the end of this queue, behind later ones of
//! its key. And a blocked key can fill the prefetch, which cannot grow: an instance with a smaller one
//! would later take only a part of what comes back, and reorder it.

use std::collections::VecDeque;
use std::sync::atomic::Ordering;
use std::time::Duration;

use ferrybus_core::Result;
use ferrybus_core::adapter::BlockedKey;
use ferrybus_support::lock;
use tokio::time::{Instant, MissedTickBehavior, interval_at, sleep};

use super::feed::{Ending, Entry, Feed};
use super::held::{HeldQueue, MARGIN, is_token};
use super::renewal::delivery_count;
use crate::connection::lost;
use crate::topology::{has_queue, shard_of};

/// Nobody adds to the held messages until it has been active for this long. So an instance that was
/// idle for less can take its next message without looking at them.
const SHORTEST_TENURE: Duration = Duration::from_millis(100);
const LOOK_EVERY: Duration = Duration::from_millis(500);
/// How long after a takeover the runtime may need to find that a key is blocked.
const RELAY_AT_LEAST: Duration = Duration::from_secs(10);
const RELAY_POLL: Duration = Duration::from_millis(10);
/// One consumer must be able to take all the held messages, and the broker to send them at once.
/// This leaves room for those that a delivery limit forces there later.
const MOST_HELD: usize = 56_000;
const MOST_HELD_BYTES: usize = 512 << 20;
const AFTER_A_FAILED_RELAY: Duration = Duration::from_secs(300);

struct Shard<'a> {
    number: usize,
    held: HeldQueue<'a>,
    /// The group may lack the queue of held messages, and get it while this instance runs.
    can_hold: bool,
    /// Whether counted deliveries are being moved to the held ones.
    is_moving: bool,
    has_held: bool,
    /// The count of deliveries that were not moved, for lack of room. It can be tested only once the
    /// held messages have been taken.
    untested_count: Option<u32>,
    /// Whether they must be moved all the same.
    is_near_limit: bool,
    /// While every delivery goes through the held queue, the time until which it does so at least.
    relay_until: Option<Instant>,
    no_relay_before: Instant,
}

pub(super) async fn read(feed: &mut Feed, number: usize) -> Result<Ending> {
    let (shared, source) = (feed.shared.clone(), feed.source.clone());
    let name = shared.queues[source.spec.topic].held[number].clone();
    let mut shard = Shard {
        number,
        held: HeldQueue { feed, name, backlog: VecDeque::new(), last_wakeup: Instant::now() },
        can_hold: false,
        is_moving: false,
        has_held: false,
        untested_count: None,
        is_near_limit: false,
        relay_until: None,
        no_relay_before: Instant::now(),
    };
    let mut looks = interval_at(Instant::now() + LOOK_EVERY, LOOK_EVERY);
    looks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let (mut is_quiet, mut was_starved) = (false, false);
    loop {
        shard.work_off_backlog().await?;
        let is_waiting = !shard.held.backlog.is_empty();
        tokio::select! {
            biased;
            () = shared.closing.cancelled() => break,
            () = source.changed.notified() => source.check_readable()?,
            entry = shard.held.feed.next() => {
                shard.held.keep(entry?);
                shard.held.gather()?;
                is_quiet = false;
            }
            _ = looks.tick() => {
                shard.held.let_go().await?;
                let was_quiet = std::mem::replace(&mut is_quiet, true);
                let is_starved = was_quiet && shard.is_starved().await?;
                if is_starved && was_starved {
                    return Ok(Ending::StepDown);
                } else if was_quiet && shard.is_clogged().await? {
                    // What the runtime has must go through the held queue first, so it all goes back.
                    source.is_overflowing.store(true, Ordering::Relaxed);
                    return Ok(Ending::StepDown);
                }
                was_starved = is_starved;
            }
            () = sleep(RELAY_POLL), if is_waiting => {}
        }
    }
    // What is near a limit must not go back to be counted again.
    shard.held.feed.catch_up().await?;
    shard.held.gather()?;
    shard.work_off_backlog().await?;
    Ok(Ending::Closing)
}

impl Shard<'_> {
    async fn has_waiting_messages(&self) -> Result<bool> {
        let feed = &self.held.feed;
        Ok(feed.channel.look(&feed.source.spec.queue).await?.ok_or_else(lost)?.message_count() > 0)
    }

    /// Once an instance with a higher priority waits, the broker sends nothing more until all that
    /// this one holds has finished. One waiting retry would then stall every key of the queue.
    async fn is_starved(&self) -> Result<bool> {
        let source = &self.held.feed.source;
        let unfinished = lock(&source.acks).unfinished_unless_held();
        Ok((1..source.spec.prefetch).contains(&unfinished) && self.has_waiting_messages().await?)
    }

    /// Whether the prefetch is full of messages that wait behind a blocked key.
    async fn is_clogged(&self) -> Result<bool> {
        let source = &self.held.feed.source;
        let is_full = lock(&source.acks).unfinished_unless_held() >= source.spec.prefetch;
        let may_relay =
            self.can_hold && self.relay_until.is_none() && Instant::now() >= self.no_relay_before;
        Ok(is_full
            && may_relay
            && source.untaken.load(Ordering::Relaxed) == 0
            && self.has_blocked_key()
            && self.has_waiting_messages().await?)
    }

    fn has_blocked_key(&self) -> bool {
        let Feed { shared, source, .. } = &*self.held.feed;
        let shards = shared.queues[source.spec.topic].shards.len();
        let is_ours = |BlockedKey { topic, key }: &BlockedKey| {
            *topic == source.spec.topic && shard_of(key, shards) == self.number
        };
        lock(&shared.blocked).iter().any(is_ours)
    }

    async fn work_off_backlog(&mut self) -> Result<()> {
        while let Some(mut entry) = self.held.backlog.pop_front() {
            if std::mem::take(&mut entry.idle_for) >= SHORTEST_TENURE {
                self.take_over(&entry).await?;
            }
            if self.is_moving && delivery_count(&entry) > 0 {
                self.move_counted(entry).await;
                continue;
            }
            self.is_moving = false;
            let is_closing = self.held.feed.shared.closing.is_cancelled();
            if std::mem::take(&mut self.has_held) {
                if is_closing {
                    // The held ones would only be counted again, and nothing may pass them.
                    self.held.backlog.clear();
                    return Ok(());
                }
                self.held.read(entry.envelope.tag).await?;
                if let Some(count) = self.untested_count.take() {
                    self.is_near_limit = !self.held.survives(count + MARGIN).await?;
                }
            }
            if is_token(&entry) {
                lock(&self.held.feed.source.acks).finish_token(entry.envelope.tag);
                self.held.feed.source.finished.notify_one();
            } else if self.is_relaying() {
                self.held.backlog.push_front(entry);
                if is_closing || !self.relay().await? {
                    return Ok(());
                }
            } else {
                self.held.feed.pass_on(entry);
            }
        }
        Ok(())
    }

    /// Called for the first delivery after a time in which another instance may have been active.
    async fn take_over(&mut self, first: &Entry) -> Result<()> {
        self.held.let_go().await?;
        let (shared, source) = (self.held.feed.shared.clone(), self.held.feed.source.clone());
        self.can_hold =
            self.can_hold || has_queue(&shared.link, &self.held.name).await? == Some(true);
        if !self.can_hold {
            return Ok(());
        }
        // An instance that leaves held messages also gives back the delivery that waited for them.
        let held = match first.envelope.is_redelivered || is_token(first) {
            true => self.held.count_surely().await?,
            false => self.held.count().await?,
        };
        let (count, is_full) = (delivery_count(first), held + source.spec.prefetch > MOST_HELD);
        self.untested_count = Some(count).filter(|count| *count > 0 && is_full);
        self.is_near_limit = false;
        let overflows =
            source.is_overflowing.swap(false, Ordering::Relaxed) || held > source.spec.prefetch;
        self.has_held = held > 0;
        self.is_moving =
            count > 0 && !is_full && (self.has_held || !self.held.survives(count + MARGIN).await?);
        self.held.let_go().await?;
        if self.is_moving || overflows {
            sleep(2 * SHORTEST_TENURE).await;
        }
        self.is_moving = self.is_moving && self.held.send_wakeup().await;
        self.relay_until = overflows.then(|| Instant::now() + RELAY_AT_LEAST);
        Ok(())
    }

    /// Moves this delivery to the held ones, with the counted ones that follow it.
    async fn move_counted(&mut self, first: Entry) {
        let backlog = &mut self.held.backlog;
        let more = std::iter::from_fn(|| backlog.pop_front_if(|next| delivery_count(next) > 0));
        let mut counted = Vec::from_iter([first].into_iter().chain(more));
        let tokens = Vec::from_iter(counted.extract_if(.., |entry| is_token(entry)));
        let stored = self.held.store(&counted).await;
        let moved = tokens.into_iter().chain(counted.drain(..stored));
        moved.for_each(|entry| self.held.feed.finish(&entry));
        // Any that could not be moved are handled where they are, after the held ones.
        (self.is_moving, self.has_held) = (counted.is_empty(), true);
        self.put_back(counted);
    }

    fn put_back(&mut self, entries: Vec<Entry>) {
        for entry in entries.into_iter().rev() {
            self.held.backlog.push_front(Entry { idle_for: Duration::ZERO, ..entry });
        }
    }

    fn is_relaying(&mut self) -> bool {
        if self.relay_until.is_some_and(|until| until <= Instant::now()) && !self.has_blocked_key()
        {
            self.relay_until = None;
        }
        self.relay_until.is_some()
    }

    /// Returns `false` if the backlog must wait, for the runtime or for room.
    async fn relay(&mut self) -> Result<bool> {
        let source = self.held.feed.source.clone();
        let most =
            MOST_HELD.min(MOST_HELD_BYTES / (source.average_bytes.load(Ordering::Relaxed) + 1));
        let is_urgent = |entry: &&Entry| self.is_near_limit && delivery_count(entry) > 0;
        let urgent = self.held.backlog.iter().take_while(is_urgent).count();
        let room = most.saturating_sub(lock(&source.acks).held()).max(urgent);
        if room == 0 || source.untaken.load(Ordering::Relaxed) > 0 {
            return Ok(false);
        }
        let next = std::iter::from_fn(|| self.held.backlog.pop_front_if(|next| !is_token(next)));
        let entries = Vec::from_iter(next.take(room));
        let unmoved = self.held.relay(entries).await?;
        if !unmoved.is_empty() {
            tracing::warn!(
                queue = self.held.name,
                "it refuses messages, so a blocked key holds up others"
            );
            (self.relay_until, self.no_relay_before) =
                (None, Instant::now() + AFTER_A_FAILED_RELAY);
            self.put_back(unmoved);
        }
        Ok(true)
    }
}
