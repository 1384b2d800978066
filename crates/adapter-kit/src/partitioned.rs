//! One instance of a group whose ordered topics have a queue for each partition.
//!
//! Once a second it shows that it is alive, and takes or gives up partitions. A partition is given up
//! in steps: its lease is revoked, its handlers end, its messages go back, and only then is it freed.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ferrybus_core::adapter::{
    Burial, Delivery, Demand, Monitor, Receipt, Retry, Signal, Subscribe, Subscription, async_trait,
};
use ferrybus_core::{Error, ErrorKind, Result};
use futures_util::future::{join_all, try_join_all};
use parking_lot::Mutex;
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::TaskTracker;

use crate::ownership::{Assignment, Ownership};
use crate::versioned::update;
use crate::{
    FailureDetector, GroupQueues, Queue, QueueSettings, QueueSubscription, VersionedStore,
};

const OWNERS: &str = "owners";
const ROUND: Duration = Duration::from_secs(1);
/// The time between rounds while partitions are on the move.
const QUICK_ROUND: Duration = Duration::from_millis(250);

/// One group's partitions of one ordered topic.
pub struct Partitions {
    /// One for each, in an order that all instances share. See [`Queue::take_over`].
    pub queues: Vec<Arc<dyn Queue>>,
    /// Where the group's instances record who owns which.
    pub store: Arc<dyn VersionedStore>,
}

/// Signals `Ready` when every part is. A part is an ordered topic's place, or `None` for the queues.
struct Readiness {
    monitor: Monitor,
    waiting: Mutex<HashSet<Option<usize>>>,
}

impl Readiness {
    fn hear(&self, part: Option<usize>, signal: Signal) {
        let mut waiting = self.waiting.lock();
        match signal {
            Signal::Ready if !(waiting.remove(&part) && waiting.is_empty()) => return,
            Signal::Outage(_) => _ = waiting.insert(part),
            _ => {}
        }
        self.monitor.signal(signal);
    }
}

/// This instance, as a member for one topic.
struct Member {
    /// It is never used again, so an instance that was expelled stays out.
    id: String,
    topic: usize,
    topic_name: String,
    partitions: Partitions,
    /// When the last write that counted as a heartbeat began.
    beaten: Mutex<Instant>,
}

struct OpenPartition {
    feed: u64,
    is_revoked: bool,
}

impl Member {
    async fn beat_and<R>(&self, mut change: impl FnMut(&mut Ownership) -> R) -> Result<R> {
        let began = Instant::now();
        let both = |ownership: &mut Ownership| ownership.beat(&self.id).map(|()| change(ownership));
        let outcome = update(&*self.partitions.store, OWNERS, both).await?;
        let mut beaten = self.beaten.lock();
        *beaten = began.max(*beaten);
        Ok(outcome)
    }

    /// Returns whether we consume exactly our share, and the rest is in live hands.
    async fn round(
        &self,
        queues: &QueueSubscription,
        open: &mut BTreeMap<u16, OpenPartition>,
        detector: &mut FailureDetector,
    ) -> Result<bool> {
        let drained = open.extract_if(.., |_, it| it.is_revoked && queues.is_drained(it.feed));
        join_all(Vec::from_iter(drained.map(|(_, it)| queues.remove_feed(it.feed)))).await;
        let in_use = BTreeSet::from_iter(open.keys().copied());
        let rebalance = |ownership: &mut Ownership| {
            ownership.expel_the_dead(&self.id, detector, Instant::now());
            ownership.rebalance(
                &self.id,
                &self.topic_name,
                self.partitions.queues.len() as u16,
                &in_use,
            )
        };
        let Assignment { owned, share } = self.beat_and(rebalance).await?;
        for extra in open.values_mut().filter(|it| !it.is_revoked).skip(share) {
            queues.revoke_feed(extra.feed);
            extra.is_revoked = true;
        }
        let new = Vec::from_iter(owned.difference(&in_use).copied());
        let queue = |partition: u16| &self.partitions.queues[usize::from(partition)];
        let taking = Vec::from_iter(new.iter().map(|partition| queue(*partition).take_over()));
        for (partition, is_ready) in new.into_iter().zip(join_all(taking).await) {
            if is_ready? {
                let feed = queues.add_feed(self.topic, queue(partition).clone(), 1);
                open.insert(partition, OpenPartition { feed, is_revoked: false });
            }
        }
        Ok(open.len() == share && detector.are_all_alive())
    }

    async fn run(
        &self,
        queues: &QueueSubscription,
        readiness: &Readiness,
        closing: &CancellationToken,
    ) {
        let (mut open, mut detector, part) =
            (BTreeMap::new(), FailureDetector::default(), Some(self.topic));
        // A round is never cut short, since it may be giving messages back.
        while !closing.is_cancelled() {
            let outcome = self.round(queues, &mut open, &mut detector).await;
            let pause = if matches!(outcome, Ok(false)) { QUICK_ROUND } else { ROUND };
            match outcome {
                Ok(true) => readiness.hear(part, Signal::Ready),
                Ok(false) => {}
                Err(error) if error.is_temporary() => readiness.hear(part, Signal::Outage(error)),
                Err(error) => drop(fail(queues, error)),
            }
            closing.run_until_cancelled(tokio::time::sleep(pause)).await;
        }
    }

    /// If this fails, the others take over when the timeout ends.
    async fn leave(&self) {
        let leave = |ownership: &mut Ownership| {
            ownership.beat(&self.id).map(|()| ownership.leave(&self.id))
        };
        if let Err(error) = update(&*self.partitions.store, OWNERS, leave).await {
            tracing::debug!(%error, topic = self.topic_name, "could not leave the group");
        }
    }
}

/// Subscribing again joins anew, and creates a group that was deleted.
fn fail(queues: &QueueSubscription, error: Error) -> Error {
    let is_gone = matches!(error.kind(), ErrorKind::Conflict | ErrorKind::NotFound);
    queues.fail(if is_gone { error.with_kind(ErrorKind::Unavailable) } else { error })
}

/// A [`QueueSubscription`] that also consumes its share of the [`Partitions`] of ordered topics.
///
/// An instance that is silent for the visibility timeout loses its partitions. Its handlers are
/// cancelled before that, because the runtime's lease is shorter.
pub struct PartitionedSubscription {
    queues: Arc<QueueSubscription>,
    members: Arc<[Member]>,
    settings: QueueSettings,
    closing: CancellationToken,
    task: TaskTracker,
    _close_on_drop: DropGuard,
}

impl PartitionedSubscription {
    /// `topics` has an entry for each topic of the request, with partitions if it is ordered.
    /// If this is dropped, the others wait for the visibility timeout before they forget the instance.
    pub async fn join(
        mut request: Subscribe,
        settings: QueueSettings,
        topics: Vec<(GroupQueues, Option<Partitions>)>,
    ) -> Result<Self> {
        let (topics, partitions): (Vec<_>, Vec<_>) = topics.into_iter().unzip();
        let id = uuid::Uuid::now_v7().simple().to_string();
        let members = Arc::<[Member]>::from_iter(partitions.into_iter().enumerate().filter_map(
            |(topic, partitions)| {
                let topic_name = request.topics[topic].name().to_owned();
                let beaten = Instant::now().into();
                Some(Member { id: id.clone(), topic, topic_name, partitions: partitions?, beaten })
            },
        ));
        let enrol = |ownership: &mut Ownership| {
            ownership.join(&id, settings.visibility_timeout);
            Ok(())
        };
        try_join_all(members.iter().map(|it| update(&*it.partitions.store, OWNERS, enrol))).await?;

        let waiting =
            members.iter().map(|member| Some(member.topic)).chain([None]).collect::<HashSet<_>>();
        let readiness = Arc::new(Readiness { monitor: request.monitor, waiting: waiting.into() });
        let hearing = readiness.clone();
        request.monitor = Monitor::new(move |signal| hearing.hear(None, signal));
        let queues = Arc::new(QueueSubscription::join(request, settings, topics));
        let (closing, task) = (CancellationToken::new(), TaskTracker::new());
        task.spawn(take_part(members.clone(), queues.clone(), readiness, closing.clone()));
        task.close();
        let _close_on_drop = closing.clone().drop_guard();
        Ok(Self { queues, members, settings, closing, task, _close_on_drop })
    }
}

async fn take_part(
    members: Arc<[Member]>,
    queues: Arc<QueueSubscription>,
    readiness: Arc<Readiness>,
    closing: CancellationToken,
) {
    join_all(members.iter().map(|member| member.run(&queues, &readiness, &closing))).await;
    closing.cancelled().await;
    queues.close().await;
    join_all(members.iter().map(Member::leave)).await;
}

#[async_trait]
impl Subscription for PartitionedSubscription {
    async fn receive(&self, demand: Demand) -> Result<Vec<Delivery>> {
        self.queues.receive(demand).await
    }

    async fn acknowledge(&self, batch: &[Receipt]) -> Vec<Result<()>> {
        self.queues.acknowledge(batch).await
    }

    async fn retry(&self, batch: &[Retry]) -> Vec<Result<()>> {
        self.queues.retry(batch).await
    }

    async fn bury(&self, batch: &[Burial]) -> Vec<Result<()>> {
        self.queues.bury(batch).await
    }

    async fn release(&self, batch: &[Receipt]) {
        self.queues.release(batch).await;
    }

    async fn extend(&self, unfinished: &[Receipt]) -> Result<()> {
        let due =
            self.members.iter().filter(|it| it.beaten.lock().elapsed() >= self.settings.youngest());
        // An instance that has been expelled must not renew what is now another's.
        match try_join_all(Vec::from_iter(due.map(|member| member.beat_and(|_| ())))).await {
            Ok(_) => self.queues.extend(unfinished).await,
            Err(error) if error.is_temporary() => Err(error),
            Err(error) => Err(fail(&self.queues, error)),
        }
    }

    async fn close(&self) {
        self.closing.cancel();
        self.task.wait().await;
    }
}
