use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use ferrybus_core::adapter::{
    BlockedKey, Burial, Delivery, Demand, Lease, Receipt, Retry, Signal, Subscribe, Subscription,
    async_trait, errors,
};
use ferrybus_core::{Error, ErrorKind, FailureRecord, Result};
use futures_util::future::try_join_all;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use crate::client::Sql;
use crate::database::{Claimed, Member, Queue, Renewal, lease_ran_out};

const FIRST_POLL: Duration = Duration::from_millis(5);
const SLOWEST_POLL: Duration = Duration::from_millis(100);
const LONGEST_REST: Duration = Duration::from_millis(500);
/// A smaller claim takes little longer than its commit, so splitting it gains nothing.
const WORTH_SPLITTING: usize = 256;
/// So many renewals take about three leases.
const LONG_LOCK: usize = 8;

/// If it is dropped without `close`, its lease runs out.
pub(crate) struct SqlSubscription {
    sql: Sql,
    request: Subscribe,
    queues: Vec<Queue>,
    member: Member,
    lease: Lease,
    ready: AtomicBool,
    /// How many renewals in a row have found SQLite's write lock taken.
    locked_renewals: AtomicUsize,
    /// Topics take turns at being first, so that a busy one starves no other.
    turn: AtomicUsize,
    /// For each queue, whether its last claim got all that it asked for.
    has_backlog: Vec<AtomicBool>,
    blocked: Mutex<Vec<BlockedKey>>,
}

impl SqlSubscription {
    pub async fn join(sql: Sql, request: Subscribe) -> Result<Self> {
        let mut queues = Vec::new();
        for topic in &request.topics {
            queues.push(sql.queue(topic.name(), &request.group).await?);
        }
        let member = sql.database.join(&sql.names.plain(&request.group), sql.lease).await?;
        let (lease, ready, turn) =
            (request.monitor.lease(), AtomicBool::new(false), AtomicUsize::new(0));
        let has_backlog = queues.iter().map(|_| AtomicBool::new(false)).collect();
        let (locked_renewals, blocked) = Default::default();
        let instance = Self {
            sql,
            request,
            queues,
            member,
            lease,
            ready,
            locked_renewals,
            turn,
            has_backlog,
            blocked,
        };
        instance.check_ready().await?;
        Ok(instance)
    }

    /// A peer that holds messages may be dead, and then the group only looks idle.
    async fn check_ready(&self) -> Result<()> {
        if !self.ready.load(Ordering::Relaxed)
            && !self.sql.database.has_silent_peer(self.member.id).await?
        {
            self.ready.store(true, Ordering::Relaxed);
            self.request.monitor.signal(Signal::Ready);
        }
        Ok(())
    }

    /// Shows in health a lock that is held for long, as by a process that has frozen.
    fn note_lock(&self) {
        if self.locked_renewals.fetch_add(1, Ordering::Relaxed) >= LONG_LOCK {
            let text = "another connection has held the write lock of the SQLite file for long";
            self.ready.store(false, Ordering::Relaxed);
            self.request.monitor.signal(Signal::Outage(Error::new(ErrorKind::Unavailable, text)));
        }
    }

    /// One connection keeps one of the server's cores busy, so a backlog is claimed over several.
    async fn claim(&self, topic: usize, demand: Demand) -> Result<Vec<Claimed>> {
        let (database, queue) = (&self.sql.database, self.queues[topic]);
        let is_split = !queue.ordered
            && demand.messages >= WORTH_SPLITTING
            && self.has_backlog[topic].load(Ordering::Relaxed);
        let parts = if is_split { database.writers() } else { 1 };
        let share = Demand::new(demand.messages / parts, demand.bytes.div_ceil(parts));
        let of_topic = |blocked: &BlockedKey| (blocked.topic == topic).then(|| blocked.key.clone());
        let blocked = Vec::from_iter(self.blocked.lock().iter().filter_map(of_topic));
        let claim = |_| database.claim(self.member, queue, share, &blocked);
        let claims = try_join_all((0..parts).map(claim)).await?;
        let is_full = claims.iter().all(|rows| rows.len() == share.messages);
        self.has_backlog[topic].store(is_full, Ordering::Relaxed);
        Ok(claims.into_iter().flatten().collect())
    }

    fn deliver(&self, topic: usize, row: Claimed) -> Delivery {
        let receipt = Receipt::new(topic as u64, row.id as u64);
        let mut delivery =
            Delivery::new(receipt, self.lease.clone(), topic, row.columns.into_message());
        delivery.failure =
            row.failure.and_then(|json| FailureRecord::decode(json.as_bytes()).ok()).map(Box::new);
        (delivery.redeliveries, delivery.position) = (row.redeliveries, Some(row.id as u64));
        delivery
    }
}

#[async_trait]
impl Subscription for SqlSubscription {
    async fn receive(&self, mut demand: Demand) -> Result<Vec<Delivery>> {
        let mut poll = FIRST_POLL;
        loop {
            let changed = self.sql.changed.notified();
            let (mut deliveries, began) = (Vec::new(), Instant::now());
            let turn = self.turn.fetch_add(1, Ordering::Relaxed) % self.queues.len();
            for topic in (turn..self.queues.len()).chain(0..turn) {
                if !demand.is_open() {
                    break;
                }
                for row in self.claim(topic, demand).await? {
                    let delivery = self.deliver(topic, row);
                    demand.take(&delivery.message);
                    deliveries.push(delivery);
                }
            }
            if !deliveries.is_empty() {
                return Ok(deliveries);
            }
            // A search through blocked keys and other instances' must not take most of the time.
            if began.elapsed() > FIRST_POLL && self.queues.iter().any(|queue| queue.ordered) {
                sleep((4 * began.elapsed()).min(LONGEST_REST)).await;
            }
            let _ = timeout(poll, changed).await;
            poll = (poll * 2).min(SLOWEST_POLL);
        }
    }

    async fn acknowledge(&self, batch: &[Receipt]) -> Vec<Result<()>> {
        let ids: Vec<i64> = batch.iter().map(|receipt| receipt.position() as i64).collect();
        vec![self.sql.database.acknowledge(self.member.id, &ids).await; batch.len()]
    }

    async fn retry(&self, batch: &[Retry]) -> Vec<Result<()>> {
        vec![self.sql.database.retry(self.member.id, batch).await; batch.len()]
    }

    async fn bury(&self, batch: &[Burial]) -> Vec<Result<()>> {
        vec![self.sql.database.bury(self.member.id, batch).await; batch.len()]
    }

    async fn extend(&self, _unfinished: &[Receipt]) -> Result<()> {
        let fail = |error: Error| {
            self.lease.lose();
            self.request.monitor.signal(Signal::Failed(error.clone()));
            Err(error)
        };
        match self.sql.database.renew(self.member.id, self.sql.lease).await? {
            Renewal::Renewed => self.locked_renewals.store(0, Ordering::Relaxed),
            Renewal::Locked => {
                self.note_lock();
                return Ok(());
            }
            Renewal::Expired => return fail(lease_ran_out()),
        }
        for (topic, queue) in self.request.topics.iter().zip(&self.queues) {
            let current = self
                .sql
                .database
                .find_queue(&self.sql.names.plain(topic.name()), &self.request.group)
                .await?;
            if current.is_none_or(|current| current.id != queue.id) {
                return fail(errors::group_deleted(topic.name()));
            }
        }
        self.check_ready().await
    }

    fn set_blocked_keys(&self, keys: &[BlockedKey]) {
        keys.clone_into(&mut self.blocked.lock());
        self.sql.changed.notify_waiters();
    }

    async fn close(&self) {
        // If this fails, the lease runs out instead.
        let _ = self.sql.database.leave(self.member.id).await;
        self.sql.changed.notify_waiters();
    }
}
