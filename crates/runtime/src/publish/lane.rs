//! The task that sends one topic's messages.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use ferrybus_core::adapter::{Adapter, Capabilities, Sender};
use ferrybus_core::{Error, ErrorKind, Message, Result, Topic};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::Instant;
use tracing::Instrument;

use super::attempt::Attempt;
use super::queue::SendQueue;
use super::{Caller, publishing_to, too_large};
use crate::support::{Pause, within};
use crate::telemetry::{SendMetrics, send_span};

pub(super) struct Lane {
    adapter: Arc<dyn Adapter>,
    capabilities: Capabilities,
    topic: Topic,
    queued_bytes: Arc<AtomicUsize>,
    metrics: SendMetrics,
}

impl Caller {
    /// A long queue is no reason to time out, as long as it moves.
    fn deadline(&self, last_progress: Instant) -> Instant {
        self.since.max(last_progress) + self.timeout
    }
}

impl Lane {
    pub fn new(adapter: Arc<dyn Adapter>, topic: Topic, queued_bytes: Arc<AtomicUsize>) -> Self {
        let capabilities = adapter.capabilities();
        let metrics = SendMetrics::new(capabilities.system, topic.name());
        Self { adapter, capabilities, topic, queued_bytes, metrics }
    }

    /// Runs until the bus is closed or dropped, and every message has its result.
    pub async fn run(self, mut arrivals: UnboundedReceiver<(Message, Caller)>) {
        let mut queue = SendQueue::new(self.topic.is_ordered(), self.capabilities.clone());
        let mut sends = FuturesUnordered::new();
        let mut sender: Option<Arc<dyn Sender>> = None;
        let mut last_progress = Instant::now();
        let mut arrived = Vec::new();
        let (mut open, mut slots_taken) = (true, 0);
        while open || !sends.is_empty() {
            let finished: Option<(Attempt, Vec<Result<()>>)> = tokio::select! {
                Some(finished) = sends.next() => Some(finished),
                count = arrivals.recv_many(&mut arrived, usize::MAX), if open => {
                    open = count > 0;
                    None
                }
            };
            // Whatever was published before a failure is known must count as queued behind it.
            let mut catch_up = |queue: &mut SendQueue<Caller>| {
                let waiting = std::iter::from_fn(|| arrivals.try_recv().ok()).take(1 << 20);
                for (message, caller) in arrived.drain(..).chain(waiting) {
                    queue.push(message, caller);
                }
            };
            catch_up(&mut queue);
            if let Some((attempt, mut results)) = finished {
                slots_taken -= usize::from(attempt.takes_slot);
                if results.iter().any(Result::is_ok) {
                    last_progress = Instant::now();
                } else if matches!(&results[0], Err(error) if error.kind() == ErrorKind::NotFound) {
                    sender = None;
                }
                let (batch, again) = attempt.conclude(&mut queue, &mut results);
                if let Some(mut again) = again {
                    again.takes_slot = !self.capabilities.resumes_sends;
                    slots_taken += usize::from(again.takes_slot);
                    sends.push(self.send(again));
                }
                queue.finish(&batch, &results);
                for ((message, caller), result) in
                    batch.messages.into_iter().zip(batch.callers).zip(results)
                {
                    self.answer(&message, caller, result);
                }
            }
            let Some(first) = queue.front() else { continue };
            let opened = match &sender {
                Some(sender) => Ok(sender.clone()),
                None => {
                    let opened = self.open(first.deadline(last_progress)).await;
                    catch_up(&mut queue);
                    opened
                }
            };
            sender = opened.clone().ok();
            let now = Instant::now();
            let check = |message: &Message, caller: &Caller| {
                let limit = opened
                    .as_ref()
                    .map_err(Error::clone)?
                    .max_message_bytes()
                    .unwrap_or(usize::MAX);
                if message.size() > limit {
                    Err(too_large("the message is", message.size(), limit))
                } else if caller.deadline(last_progress) <= now {
                    let text =
                        format!("not sent: the broker stored nothing for {:?}", caller.timeout);
                    Err(Error::new(ErrorKind::Timeout, text))
                } else {
                    Ok(())
                }
            };
            let refuse =
                |message: Message, caller, error| self.answer(&message, caller, Err(error));
            // A batch has one deadline, so it must suit each of the callers.
            let go_together = |first: &Caller, next: &Caller| {
                first.timeout == next.timeout
                    && next.deadline(last_progress)
                        < first.deadline(last_progress) + first.timeout / 8
            };
            while slots_taken < self.capabilities.sends_in_flight
                && let Some(batch) = queue.next_batch(check, go_together, refuse)
                && let Some(sender) = &sender
            {
                let deadlines = batch.callers.iter().map(|caller| caller.deadline(last_progress));
                let deadline = deadlines.min().unwrap_or(last_progress);
                slots_taken += 1;
                sends.push(self.send(Attempt::first(sender.clone(), batch, deadline)));
            }
        }
    }

    async fn send(&self, attempt: Attempt) -> (Attempt, Vec<Result<()>>) {
        if let Some(start) = attempt.not_before {
            tokio::time::sleep_until(start).await;
        }
        let span = send_span(self.capabilities.system, self.topic.name(), &attempt.batch.messages);
        let began = Instant::now();
        let results = attempt.send().instrument(span.clone()).await;
        self.metrics.answered(
            &span,
            began.elapsed(),
            results.iter().find_map(|result| result.as_ref().err()),
        );
        (attempt, results)
    }

    async fn open(&self, deadline: Instant) -> Result<Arc<dyn Sender>> {
        let mut pause = Pause::default();
        loop {
            let opening = async {
                self.adapter.provision_topic(&self.topic, self.adapter.provision()).await?;
                self.adapter.sender(&self.topic).await
            };
            let result = within(deadline - Instant::now(), opening).await;
            let next_try = Instant::now() + pause.next();
            match result {
                Err(error) if error.is_temporary() && next_try < deadline => {
                    tokio::time::sleep_until(next_try).await
                }
                result => return result.map(Arc::from),
            }
        }
    }

    fn answer(&self, message: &Message, caller: Caller, result: Result<()>) {
        self.queued_bytes.fetch_sub(message.size(), Ordering::Relaxed);
        match &result {
            Ok(()) => self.metrics.sent.increment(1),
            Err(error) => self.metrics.failed(error),
        }
        if let Err(Err(error)) =
            caller.reply.send(result.map_err(|error| publishing_to(&self.topic, error)))
        {
            tracing::warn!(%error, "a publish that nobody awaits has failed");
        }
    }
}
