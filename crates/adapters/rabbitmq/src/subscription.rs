//! A consumer has a connection of its own, with a channel for each queue.
//!
//! It never cancels a consumer: on an ordered queue that would activate the next instance while
//! this one still holds earlier messages. It only ever closes the connection.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ferrybus_core::adapter::{
    Burial, Delivery, Demand, Lease, LeaseState, Monitor, Receipt, Retry, Signal, Subscribe,
    Subscription, async_trait, errors, ladder,
};
use ferrybus_core::{Error, ErrorKind, FailureRecord, Message, Result};
use ferrybus_support::lock;
use futures_util::StreamExt;
use futures_util::future::try_join_all;
use lapin::options::{BasicAckOptions, BasicConsumeOptions, BasicQosOptions};
use lapin::types::{AMQPValue, FieldTable};
use lapin::{Channel, Connection, Consumer};
use tokio::sync::{Notify, mpsc};
use tokio::task::JoinSet;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::acks::Acks;
use crate::link::{Link, Publication, failed};
use crate::topology::{self, GroupQueues};
use crate::trials::Trials;
use crate::wire::{self, FAILURE, WAIT_UNTIL};
use crate::{RabbitMq, dead_letters};

/// How long a finished delivery waits for those before it, before it is acknowledged alone.
const STRAGGLER_WAIT: Duration = Duration::from_millis(50);
/// Few retries are due at once, and the rest may as well wait in the broker.
const RUNG_PREFETCH: usize = 128;

/// One queue that is being consumed. Its place among the feeds is the source in its receipts.
struct Feed {
    queue: String,
    topic: usize,
    rung: Option<usize>,
    prefetch: usize,
    channel: Channel,
    /// Dropping the last clone would cancel the consumer.
    consumer: Consumer,
    acks: Mutex<Acks>,
    finished: Notify,
}

pub(crate) struct Instance {
    link: Arc<Link>,
    queues: Vec<GroupQueues>,
    feeds: Vec<Arc<Feed>>,
    inbox: tokio::sync::Mutex<mpsc::UnboundedReceiver<Delivery>>,
    trials: Trials,
    lease: Lease,
    closing: CancellationToken,
    closed: CancellationToken,
    _close_on_drop: DropGuard,
}

impl Instance {
    pub async fn join(rabbit: &RabbitMq, request: Subscribe) -> Result<Self> {
        let mut queues = Vec::new();
        for topic in &request.topics {
            queues.push(GroupQueues::new(
                &rabbit.names,
                topic.name(),
                &request.group,
                topology::layout(rabbit, topic).await?,
            ));
        }
        let connection = rabbit.link.connect().await?;
        let trials = Trials::new(connection.create_channel().await.map_err(failed)?);
        let mut opening = Vec::new();
        for (topic, group) in queues.iter().enumerate() {
            for (queue, priority) in group.shards.iter().zip(priorities()) {
                let priority = request.topics[topic].is_ordered().then_some(priority);
                let prefetch =
                    priority.map_or(request.prefetch, |_| rabbit.ordered_prefetch.get().into());
                opening.push(Feed::open(&connection, queue, topic, None, prefetch, priority));
            }
            for (rung, queue) in group.rungs.iter().enumerate() {
                opening.push(Feed::open(
                    &connection,
                    queue,
                    topic,
                    Some(rung),
                    request.prefetch.min(RUNG_PREFETCH),
                    None,
                ));
            }
        }
        let feeds = try_join_all(opening).await?;
        // The broker's prefetch limits bound this queue.
        let (deliveries, inbox) = mpsc::unbounded_channel();
        let (lease, closing, closed) =
            (request.monitor.lease(), CancellationToken::new(), CancellationToken::new());
        request.monitor.signal(Signal::Ready);
        let serving = serve(
            connection,
            feeds.clone(),
            deliveries,
            lease.clone(),
            request.monitor,
            closing.clone(),
        );
        let mark_closed = closed.clone().drop_guard();
        tokio::spawn(async move {
            serving.await;
            drop(mark_closed);
        });
        let _close_on_drop = closing.clone().drop_guard();
        Ok(Self {
            link: rabbit.link.clone(),
            queues,
            feeds,
            inbox: inbox.into(),
            trials,
            lease,
            closing,
            closed,
            _close_on_drop,
        })
    }

    fn finish(&self, receipts: impl Iterator<Item = Receipt>) {
        for receipt in receipts {
            lock(&self.feeds[receipt.source() as usize].acks).finish(receipt.position());
        }
        for feed in self.feeds.iter().filter(|feed| lock(&feed.acks).untold() > 0) {
            feed.finished.notify_one();
        }
    }

    async fn copy(&self, copies: Vec<(Receipt, Publication<'_>)>) -> Vec<Result<()>> {
        if self.lease.state() == LeaseState::Lost {
            return vec![
                Err(Error::new(ErrorKind::Unavailable, "the connection was lost"));
                copies.len()
            ];
        }
        let (receipts, publications): (Vec<_>, Vec<_>) = copies.into_iter().unzip();
        let results = self.link.enqueue(publications).await;
        self.finish(
            receipts
                .into_iter()
                .zip(&results)
                .filter(|(_, result)| result.is_ok())
                .map(|(receipt, _)| receipt),
        );
        results
    }
}

/// The consumer with the highest priority gets an ordered queue. Random priorities spread the queues
/// over the instances, and opposite ones for each pair split them evenly between two.
fn priorities() -> impl Iterator<Item = i32> {
    std::iter::repeat_with(|| fastrand::i32(-1_000_000..=1_000_000))
        .flat_map(|priority| [priority, -priority])
}

/// Owns the connection and the tasks of its feeds.
async fn serve(
    connection: Connection,
    feeds: Vec<Arc<Feed>>,
    deliveries: mpsc::UnboundedSender<Delivery>,
    lease: Lease,
    monitor: Monitor,
    closing: CancellationToken,
) {
    let (mut readers, mut ackers) = (JoinSet::new(), JoinSet::new());
    let ending = closing.child_token();
    for (source, feed) in feeds.iter().enumerate() {
        readers.spawn(feed.clone().read(source as u64, lease.clone(), deliveries.clone()));
        ackers.spawn(feed.clone().acknowledge(ending.clone()));
    }
    if let Some(Some(ended)) = closing.run_until_cancelled(readers.join_next()).await {
        let cause = ended.map_or_else(|cause| cause.to_string(), |error| error.to_string());
        lease.lose();
        // Whatever the cause, subscribing again mends it or gives the real error.
        monitor.signal(Signal::Failed(Error::new(ErrorKind::Unavailable, cause)));
    }
    ending.cancel();
    while ackers.join_next().await.is_some() {}
    // The broker takes back what is unacknowledged, whether or not it hears these.
    let _ = try_join_all(feeds.iter().map(|feed| feed.channel.close(200, "stopped".into()))).await;
    let _ = connection.close(200, "stopped".into()).await;
}

impl Feed {
    async fn open(
        connection: &Connection,
        queue: &str,
        topic: usize,
        rung: Option<usize>,
        prefetch: usize,
        priority: Option<i32>,
    ) -> Result<Arc<Self>> {
        let channel = connection.create_channel().await.map_err(failed)?;
        channel
            .basic_qos(prefetch.try_into().unwrap_or(u16::MAX), BasicQosOptions::default())
            .await
            .map_err(failed)?;
        let mut arguments = FieldTable::default();
        if let Some(priority) = priority {
            arguments.insert("x-priority".into(), AMQPValue::LongInt(priority));
        }
        let consuming = channel.basic_consume(
            queue.into(),
            "".into(),
            BasicConsumeOptions::default(),
            arguments,
        );
        let consumer = consuming.await.map_err(|cause| match failed(cause) {
            error if error.kind() == ErrorKind::NotFound => errors::group_deleted(queue),
            error => error,
        })?;
        let (queue, acks, finished) = (queue.to_owned(), Mutex::default(), Notify::new());
        Ok(Arc::new(Self { queue, topic, rung, prefetch, channel, consumer, acks, finished }))
    }

    async fn read(
        self: Arc<Self>,
        source: u64,
        lease: Lease,
        deliveries: mpsc::UnboundedSender<Delivery>,
    ) -> Error {
        let mut consumer = self.consumer.clone();
        loop {
            let lapin::message::Delivery { delivery_tag, properties, data, .. } =
                match consumer.next().await {
                    Some(Ok(incoming)) => incoming,
                    Some(Err(cause)) => return failed(cause),
                    None => {
                        return Error::new(
                            ErrorKind::Unavailable,
                            format!("RabbitMQ stopped delivering `{}`", self.queue),
                        );
                    }
                };
            lock(&self.acks).deliver(delivery_tag);
            let receipt = Receipt::new(source, delivery_tag);
            let mut delivery =
                Delivery::new(receipt, lease.clone(), self.topic, wire::read(&properties, data));
            delivery.received_at = Some(Instant::now());
            delivery.redeliveries = wire::redeliveries(&properties);
            if let Some(rung) = self.rung {
                delivery.failure = wire::own(&properties, FAILURE)
                    .and_then(|json| FailureRecord::decode(json).ok())
                    .map(Box::new);
                let leaves_at =
                    wire::own_text(&properties, WAIT_UNTIL).and_then(|millis| millis.parse().ok());
                let wait = ladder::remaining(rung, leaves_at.unwrap_or(0));
                if !wait.is_zero() {
                    tokio::time::sleep(wait).await;
                }
            }
            // The receiver is gone only while the connection is closing.
            let _ = deliveries.send(delivery);
        }
    }

    /// The one place that acknowledges on this channel, so that no tag is told twice.
    async fn acknowledge(self: Arc<Self>, ending: CancellationToken) -> lapin::Result<()> {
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
                () = self.finished.notified() => 0,
            };
            let is_last = give_up_to == u64::MAX;
            let (prefix, stragglers) = {
                let mut acks = lock(&self.acks);
                let prefix = acks.take_prefix();
                // Stragglers must not use up the broker's window.
                if acks.untold() * 2 >= self.prefetch {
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
            try_join_all(
                tags.map(|(tag, multiple)| {
                    self.channel.basic_ack(tag, BasicAckOptions { multiple })
                }),
            )
            .await?;
            if is_last {
                return Ok(());
            }
        }
    }
}

#[async_trait]
impl Subscription for Instance {
    async fn receive(&self, mut demand: Demand) -> Result<Vec<Delivery>> {
        let mut inbox = self.inbox.lock().await;
        let mut next = Some(
            inbox
                .recv()
                .await
                .ok_or_else(|| Error::new(ErrorKind::Unavailable, "the connection was lost"))?,
        );
        let mut deliveries = Vec::with_capacity(demand.messages.min(inbox.len() + 1));
        while let Some(delivery) = next {
            demand.take(&delivery.message);
            deliveries.push(delivery);
            next = demand.is_open().then(|| inbox.try_recv().ok()).flatten();
        }
        Ok(deliveries)
    }

    async fn acknowledge(&self, batch: &[Receipt]) -> Vec<Result<()>> {
        self.finish(batch.iter().copied());
        vec![Ok(()); batch.len()]
    }

    async fn retry(&self, batch: &[Retry]) -> Vec<Result<()>> {
        let copies =
            batch.iter().map(|Retry { receipt, topic, message, failure, delay, .. }| {
                let (rung, leaves_at) = ladder::place(*delay);
                let properties =
                    wire::write_copy(message, failure, WAIT_UNTIL, leaves_at.to_string());
                (
                    *receipt,
                    Publication::to_queue(
                        &self.queues[*topic].rungs[rung],
                        message.body(),
                        properties,
                    ),
                )
            });
        self.copy(copies.collect()).await
    }

    async fn bury(&self, batch: &[Burial]) -> Vec<Result<()>> {
        let copies = batch.iter().map(|Burial { receipt, topic, letter, .. }| {
            (*receipt, dead_letters::publication(&self.queues[*topic].dead, letter))
        });
        self.copy(copies.collect()).await
    }

    async fn begin_trial(
        &self,
        _delivery: Receipt,
        topic: usize,
        message: &Message,
    ) -> Result<u32> {
        self.trials.begin(&self.link, &self.queues[topic].trials, message).await
    }

    async fn end_trial(&self, _delivery: Receipt) -> Result<()> {
        self.trials.end().await
    }

    async fn close(&self) {
        self.closing.cancel();
        self.closed.cancelled().await;
    }
}
