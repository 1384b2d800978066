//! One instance of a group: its shards, and the retry queues of its unordered topics.

use std::sync::Arc;

use ferrybus_adapter_kit::{GroupQueues, Queue, QueueSubscription};
use ferrybus_core::Result;
use ferrybus_core::adapter::{
    Burial, Delivery, Demand, Monitor, Receipt, Retry, Signal, Subscribe, Subscription, async_trait,
};
use futures_util::future::try_join_all;
use tokio_util::sync::DropGuard;
use tokio_util::task::TaskTracker;

use crate::client::Kinesis;
use crate::member::Member;
use crate::shards::FIRST_SOURCE;
use crate::shared::Shared;
use crate::table::Leases;
use crate::topology::{DEAD, RETRY};

/// Stands for the retry queues in [`Shared::hear`].
const QUEUES: u64 = u64::MAX;

pub(crate) struct KinesisSubscription {
    shared: Arc<Shared>,
    /// It also stores the retries and dead letters of records.
    queues: QueueSubscription,
    members: TaskTracker,
    _close_on_drop: DropGuard,
}

fn is_record(receipt: Receipt) -> bool {
    receipt.source() >= FIRST_SOURCE
}

impl KinesisSubscription {
    pub async fn join(kinesis: &Kinesis, request: Subscribe) -> Result<Self> {
        let (mut queues, mut leases, group) = (Vec::new(), Vec::new(), &request.group);
        for topic in &request.topics {
            let dead: Arc<dyn Queue> = kinesis.queue(topic.name(), group, DEAD).await?;
            let mut feeds = Vec::<Arc<dyn Queue>>::new();
            if !topic.is_ordered() {
                feeds.push(kinesis.queue(topic.name(), group, RETRY).await?);
            }
            // An ordered topic's retries wait in the runtime.
            let retries = feeds.first().unwrap_or(&dead).clone();
            queues.push(GroupQueues { feeds, retries, dead });
            leases.push(Leases { table: kinesis.table(topic.name()), group: group.clone() });
        }
        let shared = Arc::new(Shared::new(request.clone(), leases, kinesis.poll));
        let enrol = async |leases: &Leases| {
            leases.enrol(&shared.id, kinesis.settings.visibility_timeout).await
        };
        try_join_all(shared.leases.iter().map(enrol)).await?;

        let members = TaskTracker::new();
        for (place, topic) in request.topics.iter().enumerate() {
            members.spawn(Member::new(shared.clone(), place, kinesis.stream(topic.name())).run());
        }
        members.close();
        let (hearing, mut request) = (shared.clone(), request);
        request.monitor = Monitor::new(move |signal| match signal {
            Signal::Ready => hearing.hear(QUEUES, None),
            Signal::Outage(error) => hearing.hear(QUEUES, Some(error)),
            other => hearing.request.monitor.signal(other),
        });
        let queues = QueueSubscription::join(request, kinesis.settings, queues);
        let _close_on_drop = shared.closing.clone().drop_guard();
        Ok(Self { shared, queues, members, _close_on_drop })
    }

    fn settle(&self, receipts: impl Iterator<Item = Receipt>, is_finished: bool) {
        let mut shards = self.shared.shards.lock();
        if receipts.filter(|receipt| shards.settle(*receipt, is_finished)).count() > 0 {
            self.shared.nudge();
        }
    }

    /// Finishes the records whose results are good.
    fn finish(
        &self,
        receipts: impl Iterator<Item = Receipt>,
        results: Vec<Result<()>>,
    ) -> Vec<Result<()>> {
        self.settle(receipts.zip(&results).filter(|it| it.1.is_ok()).map(|it| it.0), true);
        results
    }

    async fn records(&self, demand: Demand) -> Vec<Delivery> {
        loop {
            let deliveries = self.shared.shards.lock().take(demand);
            if !deliveries.is_empty() {
                return deliveries;
            }
            self.shared.arrived.notified().await;
        }
    }
}

#[async_trait]
impl Subscription for KinesisSubscription {
    async fn receive(&self, demand: Demand) -> Result<Vec<Delivery>> {
        tokio::select! {
            // Retries are due, and asking for them must go on under a backlog of records.
            biased;
            retries = self.queues.receive(demand) => retries,
            records = self.records(demand) => Ok(records),
        }
    }

    async fn acknowledge(&self, batch: &[Receipt]) -> Vec<Result<()>> {
        self.settle(batch.iter().copied().filter(|receipt| is_record(*receipt)), true);
        self.queues.acknowledge(batch).await
    }

    async fn retry(&self, batch: &[Retry]) -> Vec<Result<()>> {
        self.finish(batch.iter().map(|retry| retry.receipt), self.queues.retry(batch).await)
    }

    async fn bury(&self, batch: &[Burial]) -> Vec<Result<()>> {
        self.finish(batch.iter().map(|burial| burial.receipt), self.queues.bury(batch).await)
    }

    async fn release(&self, batch: &[Receipt]) {
        self.settle(batch.iter().copied(), false);
    }

    async fn extend(&self, unfinished: &[Receipt]) -> Result<()> {
        let beats = try_join_all(self.shared.leases.iter().map(|it| it.beat(&self.shared.id)));
        let (beats, renewed) = tokio::join!(beats, self.queues.extend(unfinished));
        if beats?.contains(&false) { Err(self.shared.lose()) } else { renewed }
    }

    async fn close(&self) {
        self.shared.closing.cancel();
        tokio::join!(self.members.wait(), self.queues.close());
    }
}
