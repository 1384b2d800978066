//! Reads one queue of an ordered topic.
//!
//! Its consumer is never cancelled: that would activate the next instance while this one still holds
//! earlier messages. The channel is closed instead.
//!
//! Two things send its messages through the queue of [held](super::held) ones. A message that nears a
//! delivery limit needs a fresh copy, which cannot go to the end of this queue, behind later ones of
//! its key. And a blocked key can fill the prefetch, which cannot grow: an instance with a smaller one
//! would later take only a part of what comes back, and reorder it.

use std::collections::{BTreeSet, VecDeque};
use std::sync::atomic::Ordering;
use std::time::Duration;

use bytes::Bytes;
use ferrybus_core::Result;
use ferrybus_core::adapter::BlockedKey;
use tokio::time::{Instant, MissedTickBehavior, interval_at, sleep};

use super::held::{HeldQueue, MARGIN, is_token};
use super::receiver::{Ending, QueueReceiver};
use super::renewal::delivery_count;
use super::source::Entry;
use crate::errors::lost;
use crate::topology::{has_queue, shard_of};
use crate::wire;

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
/// A look at every so many held messages finds the keys that have a long backlog.
const SAMPLE_EVERY: usize = 128;

struct Shard<'a> {
    number: usize,
    receiver: &'a mut QueueReceiver,
    held: &'a mut HeldQueue,
    /// Deliveries that have not been passed on or moved yet.
    backlog: VecDeque<Entry>,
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
    /// The keys whose deliveries go through the held queue. A key can join them only at a takeover,
    /// while none of its messages is unfinished here.
    relayed: BTreeSet<Bytes>,
    /// Until when they do so, even if they are not blocked.
    relay_until: Instant,
    no_relay_before: Instant,
}

fn key_of(entry: &Entry) -> Option<Bytes> {
    wire::key(&entry.kept.load().ok()?.properties().ok()?)
}

pub(super) async fn read(
    receiver: &mut QueueReceiver,
    held: &mut HeldQueue,
    number: usize,
) -> Result<Ending> {
    let (shared, source) = (receiver.shared.clone(), receiver.source.clone());
    let mut shard = Shard {
        number,
        receiver,
        held,
        backlog: VecDeque::new(),
        can_hold: false,
        is_moving: false,
        has_held: false,
        untested_count: None,
        is_near_limit: false,
        relayed: BTreeSet::new(),
        relay_until: Instant::now(),
        no_relay_before: Instant::now(),
    };
    let mut looks = interval_at(Instant::now() + LOOK_EVERY, LOOK_EVERY);
    looks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let (mut is_quiet, mut was_starved) = (false, false);
    loop {
        shard.work_off_backlog().await?;
        let is_waiting = !shard.backlog.is_empty();
        tokio::select! {
            biased;
            () = shared.closing.cancelled() => break,
            () = source.changed.notified() => source.check_readable()?,
            _ = looks.tick() => {
                shard.tidy_up().await?;
                let was_quiet = std::mem::replace(&mut is_quiet, true) && shard.receiver.arrivals.is_empty();
                let is_starved = was_quiet && shard.is_starved().await?;
                if is_starved && was_starved {
                    return Ok(Ending::StepDown);
                } else if was_quiet && shard.is_clogged().await? {
                    // What the runtime has must go through the held queue first, so it all goes back.
                    shard.receiver.overflowing = shard.blocked_keys();
                    return Ok(Ending::StepDown);
                }
                was_starved = is_starved;
            }
            entry = shard.receiver.next() => {
                shard.backlog.push_back(entry?);
                shard.gather()?;
                is_quiet = false;
            }
            () = sleep(RELAY_POLL), if is_waiting => {}
        }
    }
    // What is near a limit must not go back to be counted again.
    shard.receiver.catch_up().await?;
    shard.gather()?;
    shard.work_off_backlog().await?;
    Ok(Ending::Closing)
}

impl Shard<'_> {
    fn gather(&mut self) -> Result<()> {
        while let Ok(entry) = self.receiver.arrivals.try_recv() {
            self.backlog.push_back(entry?);
        }
        Ok(())
    }

    async fn tidy_up(&mut self) -> Result<()> {
        if !self.relayed.is_empty() && self.relay_until <= Instant::now() {
            self.relayed = &self.relayed & &self.blocked_keys();
        }
        self.held.let_go().await
    }

    async fn has_waiting_messages(&self) -> Result<bool> {
        let QueueReceiver { channel, source, .. } = &*self.receiver;
        Ok(channel.look(&source.spec.queue).await?.ok_or_else(lost)?.message_count() > 0)
    }

    /// Once an instance with a higher priority waits, the broker sends nothing more until all that
    /// this one holds has finished. One waiting retry would then stall every key of the queue.
    async fn is_starved(&self) -> Result<bool> {
        let source = &self.receiver.source;
        let unfinished = source.acks.lock().unfinished();
        Ok((1..source.spec.prefetch).contains(&unfinished) && self.has_waiting_messages().await?)
    }

    /// Whether the prefetch is full of messages that wait behind a blocked key.
    async fn is_clogged(&self) -> Result<bool> {
        let source = &self.receiver.source;
        let is_full = source.acks.lock().unfinished() >= source.spec.prefetch;
        Ok(is_full
            && self.can_hold
            && Instant::now() >= self.no_relay_before
            && self.backlog.is_empty()
            && source.untaken.load(Ordering::Relaxed) + self.held.untaken() == 0
            && !self.blocked_keys().is_subset(&self.relayed)
            && self.has_waiting_messages().await?)
    }

    fn blocked_keys(&self) -> BTreeSet<Bytes> {
        let QueueReceiver { shared, source, .. } = &*self.receiver;
        let shards = shared.queues[source.spec.topic].shards.len();
        let is_ours = |BlockedKey { topic, key }: &&BlockedKey| {
            *topic == source.spec.topic && shard_of(key, shards) == self.number
        };
        shared.blocked.lock().iter().filter(is_ours).map(|it| it.key.clone()).collect()
    }

    async fn work_off_backlog(&mut self) -> Result<()> {
        while let Some(mut entry) = self.backlog.pop_front() {
            if std::mem::take(&mut entry.idle_for) >= SHORTEST_TENURE {
                self.take_over(&entry).await?;
            }
            if self.is_moving && delivery_count(&entry) > 0 {
                self.move_counted(entry).await;
                continue;
            }
            self.is_moving = false;
            let is_closing = self.receiver.shared.closing.is_cancelled();
            if std::mem::take(&mut self.has_held) {
                if is_closing {
                    // The held ones would only be counted again, and nothing may pass them.
                    self.backlog.clear();
                    return Ok(());
                }
                self.read_held(entry.envelope.tag).await?;
            }
            if self.must_relay(&entry) {
                self.backlog.push_front(entry);
                if is_closing || !self.relay().await? {
                    return Ok(());
                }
            } else {
                self.pass_on(entry);
            }
        }
        Ok(())
    }

    fn pass_on(&self, entry: Entry) {
        if is_token(&entry) {
            entry.source.acks.lock().finish_token(entry.envelope.tag);
            entry.source.finished.notify_one();
        } else {
            self.receiver.pass_on(entry);
        }
    }

    /// Called for the first delivery after a time in which another instance may have been active.
    async fn take_over(&mut self, first: &Entry) -> Result<()> {
        self.held.let_go().await?;
        let QueueReceiver { shared, source, .. } = &*self.receiver;
        self.can_hold =
            self.can_hold || has_queue(&shared.link, &self.held.name).await? == Some(true);
        if !self.can_hold {
            return Ok(());
        }
        // An instance that leaves held messages also gives back a delivery that waited for them.
        let held = match first.envelope.is_redelivered || is_token(first) {
            true => self.held.confirmed_count().await?,
            false => self.held.count().await?,
        };
        let (count, prefetch) = (delivery_count(first), source.spec.prefetch);
        let is_full = held > 0 && held + prefetch > MOST_HELD;
        self.untested_count = Some(count).filter(|count| *count > 0 && is_full);
        (self.has_held, self.is_near_limit) = (held > 0, false);
        self.is_moving =
            count > 0 && !is_full && (self.has_held || !self.held.survives(count + MARGIN).await?);
        self.held.close().await?;
        self.relayed = std::mem::take(&mut self.receiver.overflowing);
        if self.is_moving || self.has_held || !self.relayed.is_empty() {
            sleep(2 * SHORTEST_TENURE).await;
        }
        self.is_moving = self.is_moving && self.held.send_wakeup().await;
        self.relay_until = Instant::now() + RELAY_AT_LEAST;
        Ok(())
    }

    async fn read_held(&mut self, anchor: u64) -> Result<()> {
        let entries = self.held.read(anchor).await?;
        if entries.len() > self.receiver.source.spec.prefetch {
            self.relayed.extend(entries.iter().step_by(SAMPLE_EVERY).filter_map(key_of));
            self.relay_until = Instant::now() + RELAY_AT_LEAST;
        }
        entries.into_iter().for_each(|entry| self.receiver.pass_on(entry));
        if let Some(count) = self.untested_count.take() {
            self.is_near_limit = !self.held.survives(count + MARGIN).await?;
        }
        Ok(())
    }

    /// Moves this delivery to the held ones, with the counted ones that follow it.
    async fn move_counted(&mut self, first: Entry) {
        let backlog = &mut self.backlog;
        let more = std::iter::from_fn(|| backlog.pop_front_if(|next| delivery_count(next) > 0));
        let mut counted = Vec::from_iter([first].into_iter().chain(more));
        let tokens = Vec::from_iter(counted.extract_if(.., |entry| is_token(entry)));
        let stored = self.held.store(&counted).await;
        tokens.into_iter().chain(counted.drain(..stored)).for_each(|entry| entry.finish());
        // Any that could not be moved are handled where they are, after the held ones.
        (self.is_moving, self.has_held) = (counted.is_empty(), true);
        for entry in counted.into_iter().rev() {
            self.backlog.push_front(Entry { idle_for: Duration::ZERO, ..entry });
        }
    }

    fn is_urgent(&self, entry: &Entry) -> bool {
        self.is_near_limit && delivery_count(entry) > 0 && !is_token(entry)
    }

    fn must_relay(&self, entry: &Entry) -> bool {
        let is_relayed = || key_of(entry).is_some_and(|key| self.relayed.contains(&key));
        self.is_urgent(entry) || (!self.relayed.is_empty() && is_relayed())
    }

    /// Relays what it can of the backlog, and passes other keys on. Returns `false` if the rest must
    /// wait, for the runtime or for room.
    async fn relay(&mut self) -> Result<bool> {
        if self.held.untaken() > 0 {
            return Ok(false);
        }
        let size = self.held.measure(|source| source.average_bytes.load(Ordering::Relaxed));
        let held = self.held.measure(|source| source.acks.lock().unfinished());
        let room = MOST_HELD.min(MOST_HELD_BYTES / (size + 1)).saturating_sub(held);
        let mut entries = Vec::new();
        while let Some(entry) = self.backlog.pop_front() {
            if !self.must_relay(&entry) {
                self.pass_on(entry);
            } else if entries.len() < room || self.is_urgent(&entry) {
                entries.push(entry);
            } else {
                self.backlog.push_front(entry);
                break;
            }
        }
        let copies = self.held.relay(&mut entries).await?;
        if !entries.is_empty() {
            tracing::warn!(
                queue = self.held.name,
                "it refuses messages, so a blocked key holds up others"
            );
            (self.relayed, self.is_near_limit) = (BTreeSet::new(), false);
            self.no_relay_before = Instant::now() + AFTER_A_FAILED_RELAY;
        }
        copies.into_iter().chain(entries).for_each(|entry| self.receiver.pass_on(entry));
        Ok(self.backlog.is_empty())
    }
}
