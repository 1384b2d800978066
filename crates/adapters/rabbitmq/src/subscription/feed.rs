//! One queue that is being consumed, on a channel of its own.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use bytes::Bytes;
use ferrybus_core::adapter::Lease;
use ferrybus_core::{Error, ErrorKind, Result};
use futures_util::future::try_join_all;
use lapin::Consumer;
use lapin::options::BasicAckOptions;
use lapin::types::{AMQPValue, FieldTable};
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc};
use tokio_util::sync::CancellationToken;

use super::acks::Acks;
use super::held::HeldQueue;
use super::{Shared, ordered, unordered};
use crate::connection::{Channel, Envelope, failed, lost};
use crate::spill::Kept;

/// How long a finished delivery waits for those before it, before it is acknowledged alone.
const STRAGGLER_WAIT: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Main,
    Rung(usize),
    Shard { number: usize, priority: i32 },
    Held,
}

#[derive(Clone)]
pub(super) struct Spec {
    pub queue: String,
    /// Its place in the subscription.
    pub topic: usize,
    pub role: Role,
    pub prefetch: usize,
}

/// The deliveries of one channel. Its number is the source in their receipts.
pub(super) struct Source {
    pub number: u64,
    pub spec: Spec,
    pub lease: Lease,
    pub acks: Mutex<Acks>,
    pub finished: Notify,
    pub prefetch: AtomicUsize,
    /// How many the runtime holds, and the most that it has lately wanted to.
    pub lent: AtomicUsize,
    pub wanted: AtomicUsize,
    pub average_bytes: AtomicUsize,
    /// How many were passed on, and the runtime has not taken yet. Only an ordered queue counts them.
    pub untaken: AtomicUsize,
    /// Why a delivery cannot be read. None after it is passed on.
    pub unreadable: OnceLock<Error>,
    /// Wakes the feed, when the runtime wants more or a delivery cannot be read.
    pub changed: Notify,
}

impl Source {
    pub fn has_retries(&self) -> bool {
        matches!(self.spec.role, Role::Rung(_))
    }

    pub fn is_ordered(&self) -> bool {
        matches!(self.spec.role, Role::Shard { .. } | Role::Held)
    }

    pub fn check_readable(&self) -> Result<()> {
        self.unreadable.get().cloned().map_or(Ok(()), Err)
    }
}

pub(super) struct Entry {
    pub source: Arc<Source>,
    pub envelope: Envelope,
    pub kept: Kept,
    pub received_at: Instant,
    /// For how long the channel had held nothing when it came.
    pub idle_for: Duration,
}

impl Entry {
    pub fn finish(&self) {
        self.source.acks.lock().finish(self.envelope.tag);
        self.source.finished.notify_one();
    }
}

pub(super) enum Ending {
    Closing,
    /// This ordered queue must go back to the broker, for another instance or to be read anew.
    StepDown,
}

pub(super) struct Feed {
    pub shared: Arc<Shared>,
    pub source: Arc<Source>,
    pub channel: Arc<Channel>,
    pub arrivals: mpsc::UnboundedReceiver<Result<Entry>>,
    /// The first is the queue's own. Dropping one cancels it, which must not come before the channel closes.
    pub consumers: Vec<Consumer>,
    /// The blocked keys that had filled the prefetch of the channel before this one.
    pub overflowing: BTreeSet<Bytes>,
    consumers_made: u64,
}

impl Feed {
    pub async fn open(shared: Arc<Shared>, spec: Spec) -> Result<Self> {
        let lease = shared.request.monitor.lease();
        Self::open_with(shared, spec, lease).await
    }

    pub async fn open_with(shared: Arc<Shared>, spec: Spec, lease: Lease) -> Result<Self> {
        let channel = Arc::new(shared.connection.channel().await?);
        let source = Arc::new(Source {
            number: shared.sources_made.fetch_add(1, Ordering::Relaxed),
            lease,
            prefetch: spec.prefetch.into(),
            spec,
            acks: Mutex::default(),
            finished: Notify::new(),
            lent: AtomicUsize::new(0),
            wanted: AtomicUsize::new(0),
            average_bytes: AtomicUsize::new(0),
            untaken: AtomicUsize::new(0),
            unreadable: OnceLock::new(),
            changed: Notify::new(),
        });
        shared.sources.lock().insert(source.number, source.clone());
        // The broker's prefetch bounds both queues.
        let (to_feed, arrivals) = mpsc::unbounded_channel();
        let (ours, spill, inbox) = (source.clone(), shared.spill.clone(), shared.inbox.clone());
        channel.deliver_to(move |delivery| {
            let entry = delivery.map(|(envelope, content)| {
                let idle_for = ours.acks.lock().deliver(envelope.tag);
                let (source, kept) = (ours.clone(), spill.keep(content));
                Entry { source, envelope, kept, received_at: Instant::now(), idle_for }
            });
            // The receivers are gone only while the connection is closing.
            match entry {
                Ok(entry) if ours.spec.role == Role::Main && !entry.envelope.is_redelivered => {
                    drop(inbox.send(entry))
                }
                entry => drop(to_feed.send(entry)),
            }
        });
        let Spec { queue, prefetch, role, .. } = source.spec.clone();
        let mut feed = Self {
            shared,
            source,
            channel,
            arrivals,
            consumers: Vec::new(),
            overflowing: BTreeSet::new(),
            consumers_made: 0,
        };
        let mut arguments = FieldTable::default();
        if let Role::Shard { priority, .. } = role {
            arguments.insert("x-priority".into(), AMQPValue::LongInt(priority));
        }
        feed.consume(&queue, prefetch, arguments).await?;
        Ok(feed)
    }

    pub async fn consume(
        &mut self,
        queue: &str,
        prefetch: usize,
        arguments: FieldTable,
    ) -> Result<()> {
        self.consumers_made += 1;
        let tag = format!("ferrybus-{}", self.consumers_made);
        let prefetch = prefetch.try_into().unwrap_or(u16::MAX);
        self.consumers.push(self.channel.consume(queue, &tag, prefetch, arguments).await?);
        Ok(())
    }

    pub async fn next(&mut self) -> Result<Entry> {
        self.arrivals.recv().await.ok_or_else(lost)?
    }

    /// Hands a delivery to the runtime.
    pub fn pass_on(&self, entry: Entry) {
        if entry.source.is_ordered() {
            entry.source.untaken.fetch_add(1, Ordering::Relaxed);
        }
        // The receiver is gone only while the connection is closing.
        let _ = self.shared.inbox.send(entry);
    }

    /// Waits for whatever the queue had sent before now. The channel answers the first question
    /// before it passes those deliveries on, and the second after.
    pub async fn catch_up(&self) -> Result<()> {
        for _ in 0..2 {
            self.channel.look(&self.source.spec.queue).await?.ok_or_else(lost)?;
        }
        Ok(())
    }

    /// Runs until the subscription closes, or a message cannot be read. Any other error ends the subscription.
    pub async fn run(mut self) -> Result<()> {
        loop {
            let (source, channel, done) =
                (self.source.clone(), self.channel.clone(), CancellationToken::new());
            let working = async {
                let _on_exit = done.drop_guard_ref();
                self.work().await
            };
            let (ending, _) = tokio::join!(working, acknowledge(&channel, &source, &done));
            self.shared.sources.lock().remove(&source.number);
            if ending.as_ref().is_err_and(|error| error.kind() != ErrorKind::Format) {
                // The connection is about to close, and a silent one would never answer.
                return ending.map(drop);
            }
            // The broker takes back what is unacknowledged, whether or not it hears this.
            let _ = channel.close(200, "stopped".into()).await;
            match ending {
                Ok(Ending::StepDown) if !self.shared.closing.is_cancelled() => {
                    let overflowing = std::mem::take(&mut self.overflowing);
                    self = Self::open(self.shared.clone(), source.spec.clone()).await?;
                    self.overflowing = overflowing;
                }
                Ok(_) => return Ok(()),
                Err(error) => {
                    self.shared.halt(&format!("queue `{}`", source.spec.queue), &error);
                    return Ok(());
                }
            }
        }
    }

    async fn work(&mut self) -> Result<Ending> {
        let mut held = None;
        let ending = match self.source.spec.role {
            Role::Shard { number, .. } => {
                let held = held.insert(HeldQueue::new(self, number));
                ordered::read(self, held, number).await
            }
            _ => unordered::read(self).await,
        };
        let source = &self.source;
        let waits_for_handlers = match &ending {
            Ok(Ending::StepDown) => {
                source.lease.revoke();
                true
            }
            Ok(Ending::Closing) => false,
            Err(error) => error.kind() == ErrorKind::Format,
        };
        let lent = |source: &Source| source.lent.load(Ordering::SeqCst);
        while waits_for_handlers
            && lent(source) + held.as_ref().map_or(0, |held| held.measure(lent)) > 0
            && !self.shared.closing.is_cancelled()
        {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        source.lease.lose();
        if let Some(held) = held.as_mut().filter(|_| ending.is_ok() || waits_for_handlers) {
            held.let_go().await?;
            held.close().await?;
        }
        source.acks.lock().unpin();
        ending
    }
}

/// The one place that acknowledges on a channel, so that no tag is told twice.
pub(super) async fn acknowledge(
    channel: &Channel,
    source: &Source,
    ending: &CancellationToken,
) -> Result<()> {
    // When to give up on the stragglers, and the newest of them.
    let mut patience: Option<(tokio::time::Instant, u64)> = None;
    loop {
        let out_of_patience = async {
            tokio::time::sleep_until(patience?.0).await;
            patience
        };
        let mut give_up_to = tokio::select! {
            biased;
            () = ending.cancelled() => u64::MAX,
            Some((_, newest)) = out_of_patience => newest,
            () = source.finished.notified() => 0,
        };
        let is_last = give_up_to == u64::MAX;
        let (prefix, stragglers) = {
            let mut acks = source.acks.lock();
            let prefix = acks.take_prefix();
            // Stragglers must not use up the broker's window.
            if acks.untold() * 2 >= source.prefetch.load(Ordering::Relaxed) {
                give_up_to = u64::MAX;
            }
            let stragglers = acks.take_stragglers(give_up_to);
            let fresh = acks
                .newest_untold()
                .map(|newest| (tokio::time::Instant::now() + STRAGGLER_WAIT, newest));
            patience = patience.filter(|_| give_up_to == 0).or(fresh);
            (prefix, stragglers)
        };
        let tags = prefix
            .map(|tag| (tag, true))
            .into_iter()
            .chain(stragglers.into_iter().map(|tag| (tag, false)));
        let acks = tags.map(|(tag, multiple)| channel.basic_ack(tag, BasicAckOptions { multiple }));
        try_join_all(acks).await.map_err(failed)?;
        if is_last {
            return Ok(());
        }
    }
}
