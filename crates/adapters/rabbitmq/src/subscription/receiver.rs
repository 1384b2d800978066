//! One queue that is being consumed, on a channel of its own.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use bytes::Bytes;
use ferrybus_core::Result;
use ferrybus_core::adapter::Lease;
use futures_util::future::try_join_all;
use lapin::Consumer;
use lapin::options::BasicAckOptions;
use lapin::types::{AMQPValue, FieldTable};
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc};
use tokio_util::sync::CancellationToken;

use super::shared::Shared;
use super::source::{Entry, Role, Source, Spec};
use crate::connection::Channel;
use crate::errors::{failed, lost};

/// How long a finished delivery waits for those before it, before it is acknowledged alone.
const STRAGGLER_WAIT: Duration = Duration::from_millis(50);

pub(super) enum Ending {
    Closing,
    /// This ordered queue must go back to the broker, for another instance or to be read anew.
    StepDown,
}

pub(super) struct QueueReceiver {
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

impl QueueReceiver {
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
            in_flight: AtomicUsize::new(0),
            wanted: AtomicUsize::new(0),
            average_bytes: AtomicUsize::new(0),
            untaken: AtomicUsize::new(0),
            unreadable: OnceLock::new(),
            changed: Notify::new(),
        });
        shared.sources.lock().insert(source.number, source.clone());
        // The broker's prefetch bounds both queues.
        let (to_receiver, arrivals) = mpsc::unbounded_channel();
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
                entry => drop(to_receiver.send(entry)),
            }
        });
        let Spec { queue, prefetch, role, .. } = source.spec.clone();
        let mut receiver = Self {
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
        receiver.consume(&queue, prefetch, arguments).await?;
        Ok(receiver)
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
