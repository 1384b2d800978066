//! A consumer has a connection of its own, with a channel for each queue.

mod acks;
mod held;
mod lifecycle;
mod ordered;
mod receiver;
mod renewal;
mod shared;
mod source;
mod unordered;
mod window;

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use ferrybus_adapter_kit::found;
use ferrybus_core::adapter::{
    BlockedKey, Burial, Delivery, Demand, LeaseState, Receipt, Retry, Signal, Subscribe,
    Subscription, async_trait, errors, ladder,
};
use ferrybus_core::{Error, ErrorKind, FailureRecord, Result};
use futures_util::future::try_join_all;
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_util::sync::{CancellationToken, DropGuard};

use self::receiver::QueueReceiver;
use self::shared::Shared;
use self::source::{Entry, Role, Spec, read};
use self::window::Window;
use crate::client::RabbitMq;
use crate::dead_letters;
use crate::errors::lost;
use crate::link::Publication;
use crate::properties::Field;
use crate::spill::Spill;
use crate::topology::{self, GroupQueues, Watch};
use crate::wire::{self, FAILURE, Overtaking, WAIT_UNTIL};

/// Few retries are due at once, and the rest may as well wait in the broker.
const RUNG_PREFETCH: usize = 128;
/// How long the receivers may take to end. The runtime waits a little longer.
const WIND_DOWN: Duration = Duration::from_secs(3);

pub(crate) struct RabbitMqSubscription {
    shared: Arc<Shared>,
    inbox: tokio::sync::Mutex<mpsc::UnboundedReceiver<Entry>>,
    closed: CancellationToken,
    _close_on_drop: DropGuard,
}

/// The consumer with the highest priority gets an ordered queue. Random priorities spread the queues
/// over the instances, and opposite ones for each pair split them evenly between two.
fn priorities() -> impl Iterator<Item = i32> {
    std::iter::repeat_with(|| fastrand::i32(-1_000_000..=1_000_000))
        .flat_map(|priority| [priority, -priority])
}

fn specs(rabbit: &RabbitMq, request: &Subscribe, queues: &[GroupQueues]) -> Vec<Spec> {
    let mut specs = Vec::new();
    for (topic, group) in queues.iter().enumerate() {
        let mut add = |queue: &String, role, prefetch| {
            specs.push(Spec { queue: queue.clone(), topic, role, prefetch })
        };
        for (number, (queue, priority)) in group.shards.iter().zip(priorities()).enumerate() {
            match request.topics[topic].is_ordered() {
                true => add(
                    queue,
                    Role::Shard { number, priority },
                    rabbit.ordered_prefetch.get().into(),
                ),
                false => add(queue, Role::Main, Window::new(request).size),
            }
        }
        for (rung, queue) in group.rungs.iter().enumerate() {
            add(queue, Role::Rung(rung), request.prefetch.min(RUNG_PREFETCH));
        }
    }
    specs
}

impl RabbitMqSubscription {
    pub async fn join(rabbit: &RabbitMq, request: Subscribe) -> Result<Self> {
        let mut queues = Vec::new();
        for topic in &request.topics {
            let layout = topology::layout(rabbit, topic, Some(&request.group)).await?;
            queues.push(GroupQueues::new(&rabbit.names, topic.name(), &request.group, layout));
        }
        let connection = rabbit.link.connect().await?;
        let (specs, (to_inbox, inbox)) =
            (specs(rabbit, &request, &queues), mpsc::unbounded_channel());
        let shared = Arc::new(Shared {
            link: rabbit.link.clone(),
            spill: Spill::new(request.prefetch_bytes),
            inbox: to_inbox,
            sources: Mutex::default(),
            sources_made: AtomicU64::new(0),
            blocked: Mutex::default(),
            closing: CancellationToken::new(),
            connection,
            request,
            queues,
        });
        let open = async |spec: Spec| {
            let deleted = errors::group_deleted(shared.request.topics[spec.topic].name());
            found(QueueReceiver::open(shared.clone(), spec).await)?.ok_or(deleted)
        };
        let receivers = try_join_all(specs.into_iter().map(open)).await?;
        shared.request.monitor.signal(Signal::Ready);
        let mut watches = JoinSet::new();
        for (place, (topic, queues)) in shared.request.topics.iter().zip(&shared.queues).enumerate()
        {
            let (rabbit, group) = (rabbit.clone(), shared.request.group.clone());
            let watch = Watch { rabbit, topic: topic.clone(), group, queues: queues.clone() };
            watches.spawn(watch.run(place, shared.request.monitor.clone()));
        }
        let closed = CancellationToken::new();
        let (serving, mark_closed) = (shared.clone(), closed.clone().drop_guard());
        tokio::spawn(async move {
            serve(&serving, receivers, watches).await;
            drop(mark_closed);
        });
        let _close_on_drop = shared.closing.clone().drop_guard();
        Ok(Self { shared, inbox: inbox.into(), closed, _close_on_drop })
    }

    /// Takes deliveries back from the runtime. Those of a channel that has closed are forgotten.
    fn settle(&self, receipts: impl Iterator<Item = Receipt>, are_finished: bool) {
        let sources = self.shared.sources.lock();
        for receipt in receipts {
            let Some(source) = sources.get(&receipt.source()) else { continue };
            if are_finished {
                source.acks.lock().finish(receipt.position());
            }
            source.in_flight.fetch_sub(1, Ordering::SeqCst);
        }
        for source in sources.values().filter(|source| source.acks.lock().untold() > 0) {
            source.finished.notify_one();
        }
    }

    async fn copy(&self, mut copies: Vec<(Receipt, Publication<'_>)>) -> Vec<Result<()>> {
        for (receipt, publication) in &mut copies {
            if !self.shared.sources.lock().contains_key(&receipt.source()) {
                publication.properties = Err(lost());
            }
        }
        let (receipts, publications): (Vec<_>, Vec<_>) = copies.into_iter().unzip();
        let results = self.shared.link.enqueue(publications).await;
        let stored = receipts.into_iter().zip(&results).filter(|(_, result)| result.is_ok());
        self.settle(stored.map(|(receipt, _)| receipt), true);
        results
    }

    /// Lets each main queue's window follow the demand.
    fn want(&self, demand: Demand) {
        for source in self.shared.sources.lock().values().filter(|it| it.spec.role == Role::Main) {
            let wanted = source.in_flight.load(Ordering::Relaxed) + demand.messages;
            source.wanted.fetch_max(wanted, Ordering::Relaxed);
            if wanted > source.prefetch.load(Ordering::Relaxed) {
                source.changed.notify_one();
            }
        }
    }
}

/// `None` if its channel has closed, or cannot be read.
fn deliver(Entry { source, envelope, kept, received_at, .. }: Entry) -> Result<Option<Delivery>> {
    if source.is_ordered() {
        source.untaken.fetch_sub(1, Ordering::Relaxed);
    }
    if source.lease.state() != LeaseState::Held || source.check_readable().is_err() {
        return Ok(None);
    }
    let content = kept.load()?;
    let properties = match content.properties() {
        Ok(properties) => properties,
        Err(error) => {
            source.unreadable.get_or_init(|| error);
            source.changed.notify_one();
            return Ok(None);
        }
    };
    let (receipt, message) =
        (Receipt::new(source.number, envelope.tag), read(&source, &content, &properties));
    let mut delivery = Delivery::new(receipt, source.lease.clone(), source.spec.topic, message);
    (delivery.received_at, delivery.redeliveries) =
        (Some(received_at), wire::redeliveries(&properties).max(envelope.is_redelivered.into()));
    let failure = source.has_retries().then(|| properties.header(FAILURE)).flatten();
    delivery.failure = failure.and_then(|json| FailureRecord::decode(json).ok()).map(Box::new);
    let average = source.average_bytes.load(Ordering::Relaxed);
    source.average_bytes.store((average * 3 + kept.size()) / 4, Ordering::Relaxed);
    source.in_flight.fetch_add(1, Ordering::SeqCst);
    Ok(Some(delivery))
}

/// Owns the connection, and the tasks of its receivers.
async fn serve(shared: &Shared, receivers: Vec<QueueReceiver>, watches: JoinSet<()>) {
    let mut tasks = JoinSet::from_iter(receivers.into_iter().map(QueueReceiver::run));
    let mut failure = pin!(shared.connection.failure());
    let error = loop {
        tokio::select! {
            biased;
            () = shared.closing.cancelled() => break None,
            error = &mut failure => break Some(error),
            Some(ended) = tasks.join_next() => {
                let died = |cause| {
                    let text = format!("a receiver died: {cause}");
                    Err(Error::new(ErrorKind::Unavailable, text).with_source(cause))
                };
                if let Err(error) = ended.unwrap_or_else(died) {
                    // The connection knows more about why it failed, if it did.
                    break Some(timeout(Duration::from_millis(20), &mut failure).await.unwrap_or(error));
                }
            }
        }
    };
    drop(watches);
    if let Some(error) = error {
        let sources = std::mem::take(&mut *shared.sources.lock());
        sources.values().for_each(|source| source.lease.lose());
        match error.kind() {
            ErrorKind::Format => shared.halt("its queues", &error),
            // Whatever the cause, subscribing again fixes it or returns the real error.
            _ => {
                let error = error.with_kind(ErrorKind::Unavailable);
                shared.request.monitor.signal(Signal::Failed(error));
            }
        }
        shared.closing.cancel();
    }
    let _ = timeout(WIND_DOWN, async { while tasks.join_next().await.is_some() {} }).await;
    shared.connection.close().await;
}

#[async_trait]
impl Subscription for RabbitMqSubscription {
    async fn receive(&self, mut demand: Demand) -> Result<Vec<Delivery>> {
        self.want(demand);
        let (mut inbox, mut deliveries) = (self.inbox.lock().await, Vec::new());
        while demand.is_open() {
            let entry = match inbox.try_recv() {
                Ok(entry) => entry,
                Err(_) if deliveries.is_empty() => inbox.recv().await.ok_or_else(lost)?,
                Err(_) => break,
            };
            if let Some(delivery) = deliver(entry)? {
                demand.take(&delivery.message);
                if deliveries.is_empty() {
                    deliveries.reserve(demand.messages.min(inbox.len()) + 1);
                }
                deliveries.push(delivery);
            }
        }
        Ok(deliveries)
    }

    async fn acknowledge(&self, batch: &[Receipt]) -> Vec<Result<()>> {
        self.settle(batch.iter().copied(), true);
        vec![Ok(()); batch.len()]
    }

    async fn retry(&self, batch: &[Retry]) -> Vec<Result<()>> {
        let copies =
            batch.iter().map(|Retry { receipt, topic, message, failure, delay, .. }| {
                let (rung, leaves_at) = ladder::place(*delay);
                let wait_until = Field::text(WAIT_UNTIL, leaves_at.to_string().into_bytes());
                let properties = wire::write_copy(message, failure, wait_until, Overtaking::Never);
                let queue = &self.shared.queues[*topic].rungs[rung];
                (*receipt, Publication::to_queue(queue, message.body(), properties))
            });
        self.copy(copies.collect()).await
    }

    async fn bury(&self, batch: &[Burial]) -> Vec<Result<()>> {
        let copies = batch.iter().map(|Burial { receipt, topic, letter, .. }| {
            (*receipt, dead_letters::publication(&self.shared.queues[*topic].dead, letter))
        });
        self.copy(copies.collect()).await
    }

    /// They go back when their channel closes.
    async fn release(&self, batch: &[Receipt]) {
        self.settle(batch.iter().copied(), false);
    }

    fn set_blocked_keys(&self, keys: &[BlockedKey]) {
        keys.clone_into(&mut self.shared.blocked.lock());
    }

    async fn close(&self) {
        self.shared.closing.cancel();
        self.closed.cancelled().await;
    }
}
