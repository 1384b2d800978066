//! A subscription made of listeners, on which a broadcast consumer runs the usual engine.
//!
//! Each listener is read without pause, so a slow instance holds up neither the broker nor its publishers.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use ferrybus_core::adapter::{
    Burial, Delivery, Demand, Lease, Listener, Monitor, Receipt, Signal, Subscription, async_trait,
};
use ferrybus_core::{Error, ErrorKind, Message, Result};
use futures_util::future::try_join_all;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::TaskTracker;

use super::engine::Engine;
use super::gaps::Gap;
use crate::support::{Backoff, close_listener, receive_from, within};

/// What a message costs in memory beside its own bytes.
const OVERHEAD_BYTES: usize = 256;
const LONGEST_DRAIN: Duration = Duration::from_secs(15);

struct Received {
    /// The index of its topic among the consumer's.
    topic: usize,
    message: Message,
}

/// The messages that have been read and not yet given to the engine.
#[derive(Default)]
struct Backlog {
    messages: VecDeque<Received>,
    bytes: usize,
    /// How many the engine has been given, and how many of those it has finished.
    taken: u64,
    finished: u64,
    /// Since when a gap has been waiting for the rest.
    draining_since: Option<Instant>,
}

pub(super) struct Broadcast {
    engine: Arc<Engine>,
    backlog: Arc<Mutex<Backlog>>,
    lease: Lease,
    readers: TaskTracker,
    closing: CancellationToken,
    _close_on_drop: DropGuard,
}

fn report_gap(engine: &Engine, topic: usize, cause: String) {
    let origin = &engine.origins[topic];
    let gap = Gap { topic: origin.topic.clone(), cause };
    let text = gap.to_string();
    origin.metrics.lost(None);
    // With no hook, nothing need wait for it.
    if !engine.gaps.has_hooks() || engine.gaps.add(gap) {
        engine.status.report_gap(text);
    }
}

impl Broadcast {
    pub async fn open(engine: &Arc<Engine>, monitor: Monitor) -> Result<Self> {
        let closing = CancellationToken::new();
        let this = Self {
            engine: engine.clone(),
            backlog: Arc::default(),
            lease: monitor.lease(),
            readers: TaskTracker::new(),
            _close_on_drop: closing.clone().drop_guard(),
            closing,
        };
        let limit = engine.bus.timeout + engine.capabilities.provisioning_time;
        let start = async |(place, topic)| {
            let listener = within(limit, engine.bus.shared.adapter.listen(topic)).await?;
            let (engine, backlog) = (engine.clone(), this.backlog.clone());
            let reader = Reader { engine, backlog, place, monitor: monitor.clone() };
            this.readers.spawn(reader.run(listener, this.closing.clone()));
            Result::Ok(())
        };
        try_join_all(Vec::from_iter(engine.routes.topics.iter().enumerate().map(start))).await?;
        // The application hears of it only now, so that nothing is missed after it has caught up.
        if let Some(cause) = engine.gaps.interruption.lock().take() {
            (0..engine.origins.len()).for_each(|topic| report_gap(engine, topic, cause.clone()));
        }
        monitor.signal(Signal::Ready);
        Ok(this)
    }

    fn take(&self, mut demand: Demand) -> Vec<Delivery> {
        let (mut backlog, mut deliveries) = (self.backlog.lock(), Vec::new());
        if self.engine.gaps.has_untold() {
            return deliveries;
        }
        while demand.is_open()
            && let Some(Received { topic, message }) = backlog.messages.pop_front()
        {
            demand.take(&message);
            backlog.bytes -= message.size() + OVERHEAD_BYTES;
            backlog.taken += 1;
            let receipt = Receipt::new(0, backlog.taken);
            deliveries.push(Delivery::new(receipt, self.lease.clone(), topic, message));
        }
        deliveries
    }

    fn finish(&self, count: usize) -> Vec<Result<()>> {
        self.backlog.lock().finished += count as u64;
        if self.engine.gaps.has_untold() {
            self.engine.gaps.changed.notify_one();
        }
        vec![Ok(()); count]
    }

    /// Fails once a gap has waited too long for earlier messages. The next subscription has none of them.
    async fn until_changed(&self) -> Result<()> {
        let gaps = &self.engine.gaps;
        if !gaps.has_untold() {
            gaps.changed.notified().await;
            return Ok(());
        }
        let since = *self.backlog.lock().draining_since.get_or_insert_with(Instant::now);
        let text = "the messages from before a gap have not finished, and are dropped";
        let waiting = timeout_at(since + LONGEST_DRAIN, gaps.changed.notified());
        let is_in_time = since.elapsed() < LONGEST_DRAIN && waiting.await.is_ok();
        if is_in_time { Ok(()) } else { Err(Error::new(ErrorKind::Unavailable, text)) }
    }

    fn is_drained(&self) -> bool {
        let backlog = self.backlog.lock();
        backlog.finished >= backlog.taken
    }
}

#[async_trait]
impl Subscription for Broadcast {
    async fn receive(&self, demand: Demand) -> Result<Vec<Delivery>> {
        let (engine, mut backoff) = (&self.engine, Backoff::default());
        loop {
            // A message from before a gap must not be handled after the hook has reloaded.
            if engine.gaps.has_untold() && self.is_drained() {
                self.backlog.lock().draining_since = None;
                let failure = engine.gaps.tell(engine.settings.handler_timeout).await.err();
                engine.status.report("run its `on_gap` hook", failure.as_ref());
                if failure.is_some() {
                    backoff.wait().await;
                }
                continue;
            }
            match self.take(demand) {
                deliveries if deliveries.is_empty() => self.until_changed().await?,
                deliveries => return Ok(deliveries),
            }
        }
    }

    async fn acknowledge(&self, batch: &[Receipt]) -> Vec<Result<()>> {
        self.finish(batch.len())
    }

    async fn bury(&self, batch: &[Burial]) -> Vec<Result<()>> {
        for Burial { topic, .. } in batch {
            report_gap(&self.engine, *topic, "a message failed for good, and was dropped".into());
        }
        self.finish(batch.len())
    }

    async fn close(&self) {
        self.closing.cancel();
        self.readers.close();
        self.readers.wait().await;
    }
}

struct Reader {
    engine: Arc<Engine>,
    backlog: Arc<Mutex<Backlog>>,
    place: usize,
    monitor: Monitor,
}

impl Reader {
    async fn run(self, mut listener: Box<dyn Listener>, closing: CancellationToken) {
        while let Some(received) = closing.run_until_cancelled(receive_from(&mut *listener)).await {
            match received {
                Ok(messages) => self.keep(messages),
                Err(error) => {
                    // Whatever ended it, opening another tells whether the consumer can go on.
                    self.monitor.signal(Signal::Failed(error.with_kind(ErrorKind::Unavailable)));
                    break;
                }
            }
            tokio::task::coop::consume_budget().await;
        }
        close_listener(listener).await;
    }

    fn keep(&self, messages: Vec<Message>) {
        let (mut backlog, limit) = (self.backlog.lock(), self.engine.settings.prefetch_bytes);
        for message in messages {
            if backlog.bytes >= limit {
                let mut topics = Vec::from_iter(backlog.messages.drain(..).map(|it| it.topic));
                topics.sort_unstable();
                topics.dedup();
                backlog.bytes = 0;
                let cause = format!("it fell over {limit} bytes behind; see `prefetch_bytes`");
                topics.into_iter().for_each(|topic| report_gap(&self.engine, topic, cause.clone()));
            }
            backlog.bytes += message.size() + OVERHEAD_BYTES;
            backlog.messages.push_back(Received { topic: self.place, message });
        }
        self.engine.gaps.changed.notify_one();
    }
}
