use std::collections::VecDeque;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use ferrybus_core::adapter::{
    BlockedKey, Burial, Delivery, Demand, Lease, Receipt, Retry, Signal, Subscribe, Subscription,
    async_trait, errors, stable_hash,
};
use ferrybus_core::{Error, ErrorKind, FailureRecord, Result};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use crate::batch::NUMBER_SHIFT;
use crate::cleaner;
use crate::client::Sql;
use crate::database::{Claim, History, Member, Queue, Renewal, lease_ran_out};
use crate::fetcher::{FIRST_POLL, Fetcher, SLOWEST_POLL};

const LONGEST_REST: Duration = Duration::from_millis(500);
/// A claim that takes so long is waiting for a lock or for the disk.
const SLOW_CLAIM: Duration = Duration::from_millis(400);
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
    blocked: Mutex<Vec<BlockedKey>>,
    fetcher: Fetcher,
    /// What has been claimed beyond the demand.
    fetched: Mutex<VecDeque<Delivery>>,
    _cleaner: cleaner::Running,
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
        let (locked_renewals, blocked) = Default::default();
        let prefetch = Demand::new(request.prefetch, request.prefetch_bytes);
        let instance = Self {
            fetcher: Fetcher::new(sql.database.clone(), member, prefetch),
            fetched: Mutex::default(),
            _cleaner: sql.cleaner.start(&sql.database),
            sql,
            request,
            queues,
            member,
            lease,
            ready,
            locked_renewals,
            turn,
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

    async fn claim(&self, topic: usize, demand: Demand) -> Result<Claim> {
        let of_topic = |it: &BlockedKey| (it.topic == topic).then(|| stable_hash(&it.key) as i64);
        let blocked = Vec::from_iter(self.blocked.lock().iter().filter_map(of_topic));
        let mut fetching = pin!(self.fetcher.fetch(self.queues[topic], demand, blocked));
        loop {
            let answer = timeout(SLOW_CLAIM, &mut fetching).await;
            if matches!(answer, Err(_) | Ok(Ok(Claim { has_more: true, .. }))) {
                self.request.monitor.signal(Signal::Busy);
            }
            if let Ok(claim) = answer {
                return claim;
            }
        }
    }

    /// Moves what has been fetched to `deliveries`, as far as the demand goes.
    fn hand_over(&self, demand: &mut Demand, deliveries: &mut Vec<Delivery>) {
        let mut fetched = self.fetched.lock();
        while demand.is_open()
            && let Some(delivery) = fetched.pop_front()
        {
            demand.take(&delivery.message);
            deliveries.push(delivery);
        }
    }

    async fn deliveries(&self, topic: usize, claim: Claim) -> Result<Vec<Delivery>> {
        let messages = claim.messages;
        let (mut deliveries, mut missing) = (Vec::with_capacity(messages.len()), Vec::new());
        let mut history = claim.history.into_iter().peekable();
        for (place, (message, position)) in messages.into_iter().zip(claim.positions).enumerate() {
            let receipt = Receipt::new(claim.id as u64, place as u64);
            let earlier = history.next_if(|earlier| earlier.place == place);
            let Some(message) = message else {
                missing.push(receipt);
                continue;
            };
            let mut delivery = Delivery::new(receipt, self.lease.clone(), topic, message);
            // A message from schema 1 has its old id as its batch's number, and so keeps its position.
            delivery.position = Some((position as u64).rotate_right(NUMBER_SHIFT));
            if let Some(History { redeliveries, failure, .. }) = earlier {
                let failure = failure.and_then(|json| FailureRecord::decode(json.as_bytes()).ok());
                (delivery.redeliveries, delivery.failure) = (redeliveries, failure.map(Box::new));
            }
            deliveries.push(delivery);
        }
        if !missing.is_empty() {
            self.report_missing(topic, &missing).await?;
        }
        Ok(deliveries)
    }

    /// Claimed messages are gone if someone has deleted them, or has finished them after our lease ended.
    async fn report_missing(&self, topic: usize, missing: &[Receipt]) -> Result<()> {
        if !self.sql.database.acknowledge(self.member.id, missing).await? {
            return Err(lease_ran_out());
        }
        self.check_queues().await?;
        let cause =
            "their rows were deleted from `ferrybus_log`; restore them from a backup".into();
        let count = Some(missing.len() as u64);
        self.request.monitor.signal(Signal::MessagesLost { topic, count, cause });
        Ok(())
    }

    fn fail(&self, error: Error) -> Result<()> {
        self.lease.lose();
        self.request.monitor.signal(Signal::Failed(error.clone()));
        Err(error)
    }

    async fn check_queues(&self) -> Result<()> {
        for (topic, queue) in self.request.topics.iter().zip(&self.queues) {
            let name = self.sql.names.plain(topic.name());
            let current = self.sql.database.find_queue(&name, &self.request.group).await?;
            if current.is_none_or(|current| current.id != queue.id) {
                return self.fail(errors::group_deleted(topic.name()));
            }
        }
        Ok(())
    }
}

#[async_trait]
impl Subscription for SqlSubscription {
    async fn receive(&self, mut demand: Demand) -> Result<Vec<Delivery>> {
        let mut poll = FIRST_POLL;
        loop {
            let changed = self.sql.changed.notified();
            let (mut deliveries, mut has_more, began) = (Vec::new(), false, Instant::now());
            self.hand_over(&mut demand, &mut deliveries);
            if !deliveries.is_empty() {
                return Ok(deliveries);
            }
            let turn = self.turn.fetch_add(1, Ordering::Relaxed) % self.queues.len();
            for topic in (turn..self.queues.len()).chain(0..turn) {
                if !demand.is_open() {
                    break;
                }
                let claim = self.claim(topic, demand).await?;
                has_more |= claim.has_more;
                let claimed = self.deliveries(topic, claim).await?;
                self.fetched.lock().extend(claimed);
                self.hand_over(&mut demand, &mut deliveries);
            }
            if !deliveries.is_empty() {
                return Ok(deliveries);
            }
            // A search through blocked keys and other instances' must not take most of the time.
            if began.elapsed() > FIRST_POLL && self.queues.iter().any(|queue| queue.ordered) {
                sleep((4 * began.elapsed()).min(LONGEST_REST)).await;
            }
            if !has_more {
                let _ = timeout(poll, changed).await;
                poll = (poll * 2).min(SLOWEST_POLL);
            }
        }
    }

    async fn acknowledge(&self, batch: &[Receipt]) -> Vec<Result<()>> {
        vec![self.sql.database.acknowledge(self.member.id, batch).await.map(drop); batch.len()]
    }

    async fn retry(&self, batch: &[Retry]) -> Vec<Result<()>> {
        vec![self.sql.database.retry(self.member.id, batch).await; batch.len()]
    }

    async fn bury(&self, batch: &[Burial]) -> Vec<Result<()>> {
        vec![self.sql.database.bury(self.member.id, batch).await; batch.len()]
    }

    async fn extend(&self, _unfinished: &[Receipt]) -> Result<()> {
        match self.sql.database.renew(self.member.id, self.sql.lease).await? {
            Renewal::Renewed => self.locked_renewals.store(0, Ordering::Relaxed),
            Renewal::Locked => {
                self.note_lock();
                return Ok(());
            }
            Renewal::Expired => return self.fail(lease_ran_out()),
        }
        self.check_queues().await?;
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
