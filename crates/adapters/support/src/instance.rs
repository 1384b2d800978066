//! One instance of a group, on [`Queue`]s.
//!
//! A poll is not abandoned if that can be helped, because it may still take messages and hide them.
//! Each runs as a task of its own, and closing waits for them before it gives everything back.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use ferrybus_core::adapter::{
    BrokerUrl, Burial, Capabilities, Delays, Delivery, Demand, Lease, Receipt, Retry, Signal,
    Subscribe, Subscription, async_trait, errors, stable_hash, unix_millis,
};
use ferrybus_core::{Error, ErrorKind, FailureRecord, Result};
use futures_util::future::join_all;
use tokio::sync::Notify;
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::TaskTracker;

use crate::holdings::{Holdings, Loan};
use crate::{Fetched, Outlet, Parcel, Queue, json, lock};

/// A stop waits this long for the last poll.
const POLL_WAIT: Duration = Duration::from_secs(2);
/// How long a stop waits for a long poll, whose answer may be on its way.
const LAST_ANSWER: Duration = Duration::from_secs(1);
/// A retry that is due sooner waits in the instance. Any other waits in the broker.
const NEARLY_DUE: Duration = Duration::from_secs(2);

/// One group's queues for one topic.
pub struct GroupQueues {
    /// Those that it consumes.
    pub feeds: Vec<Arc<dyn Queue>>,
    /// Where retries go, so that they come back through a feed.
    pub retries: Arc<dyn Outlet>,
    /// Where dead letters go.
    pub dead: Arc<dyn Queue>,
}

/// How long messages are borrowed for.
#[derive(Clone, Copy, Debug)]
pub struct Terms {
    /// The length of a loan and of each renewal, in whole seconds.
    pub loan: Duration,
    /// The longest delay that the runtime asks of one retry.
    pub longest_delay: Duration,
}

impl Terms {
    /// Takes the URL's `lease` option. The default lets a dead instance's work move on within 30 s.
    pub fn take(url: &mut BrokerUrl, longest_delay: Duration) -> Result<Self> {
        let loan = url.take_duration("lease", Duration::from_secs(5)..=Duration::from_secs(600))?;
        Ok(Self {
            loan: Duration::from_secs(loan.map_or(20, |loan| loan.as_secs())),
            longest_delay,
        })
    }

    /// The capabilities that follow from these terms.
    pub fn capabilities(self, system: &'static str) -> Capabilities {
        let mut capabilities = Capabilities::new(system);
        capabilities.delays = Delays::UpTo(self.longest_delay);
        capabilities.lease = Some(self.lease());
        capabilities
    }

    /// Younger loans are not renewed, so a message that is handled quickly costs no request.
    fn youngest(self) -> Duration {
        self.loan / 5
    }

    /// How long every loan lasts after a renewal, with a margin for the time in transit.
    fn lease(self) -> Duration {
        self.loan - self.youngest() - self.loan / 10
    }
}

struct Shared {
    request: Subscribe,
    terms: Terms,
    topics: Vec<GroupQueues>,
    /// Each queue that is consumed, and its topic's place.
    feeds: Vec<(Arc<dyn Queue>, usize)>,
    lease: Lease,
    holdings: Mutex<Holdings>,
    arrived: Notify,
    /// Polls and renewals. One that landed after the release would hide messages again.
    requests: TaskTracker,
    closing: CancellationToken,
}

/// A subscription to [`GroupQueues`]. It also stores the retries and dead letters of deliveries that
/// are not its own, whose receipts have a source past its feeds.
pub struct Instance {
    shared: Arc<Shared>,
    closed: CancellationToken,
    _close_on_drop: DropGuard,
}

impl Instance {
    /// `topics` has an entry for each topic of the request.
    pub fn join(request: Subscribe, terms: Terms, topics: Vec<GroupQueues>) -> Self {
        let feeds = Vec::from_iter(topics.iter().enumerate().flat_map(|(topic, queues)| {
            queues.feeds.iter().map(move |queue| (queue.clone(), topic))
        }));
        request.monitor.signal(Signal::Ready);
        let shared = Arc::new(Shared {
            lease: request.monitor.lease(),
            holdings: Holdings::new(
                feeds.iter().map(|feed| (feed.0.fetch_limit(), feed.0.most_fetches())),
            )
            .into(),
            arrived: Notify::new(),
            requests: TaskTracker::new(),
            closing: CancellationToken::new(),
            request,
            terms,
            topics,
            feeds,
        });
        let closed = CancellationToken::new();
        let (leaving, done) = (shared.clone(), closed.clone().drop_guard());
        tokio::spawn(async move {
            leaving.closing.cancelled().await;
            leaving.give_everything_back().await;
            drop(done);
        });
        let _close_on_drop = shared.closing.clone().drop_guard();
        Self { shared, closed, _close_on_drop }
    }

    fn is_own(&self, receipt: Receipt) -> bool {
        receipt.source() < self.shared.feeds.len() as u64
    }

    /// Stores copies in the queue that `pick` gives, and then deletes their originals.
    async fn copy(
        &self,
        copies: Vec<(Receipt, usize, Parcel)>,
        pick: fn(&GroupQueues) -> &dyn Outlet,
    ) -> Vec<Result<()>> {
        let receipts = Vec::from_iter(copies.iter().map(|copy| copy.0));
        let mut by_topic = BTreeMap::<usize, (Vec<usize>, Vec<Parcel>)>::new();
        for (place, (receipt, topic, parcel)) in copies.into_iter().enumerate() {
            // Otherwise an earlier call stored this copy, and failed to delete the original.
            let holdings = lock(&self.shared.holdings);
            if !self.is_own(receipt)
                || holdings.loans.get(&receipt.position()).is_some_and(|loan| !loan.deleting)
            {
                by_topic.entry(topic).or_default().extend([(place, parcel)]);
            }
        }
        let mut results = vec![Ok(()); receipts.len()];
        for (topic, (places, parcels)) in by_topic {
            let stored = pick(&self.shared.topics[topic]).put(&parcels).await;
            places.into_iter().zip(stored).for_each(|(place, result)| results[place] = result);
        }
        let stored = receipts.into_iter().zip(&results).filter(|(_, result)| result.is_ok());
        let originals = Vec::from_iter(stored.map(|(receipt, _)| receipt));
        let mut deleted = self.acknowledge(&originals).await.into_iter();
        results
            .into_iter()
            .map(|stored| stored.and_then(|()| deleted.next().unwrap_or(Ok(()))))
            .collect()
    }
}

impl Shared {
    async fn poll(self: Arc<Self>, feed: usize, count: usize) {
        let (queue, topic) = &self.feeds[feed];
        let abandon = async {
            self.closing.cancelled().await;
            tokio::time::sleep(LAST_ANSWER).await;
        };
        let result = tokio::select! {
            result = queue.fetch(count, self.terms.loan, queue.long_poll().unwrap_or(POLL_WAIT)) => result,
            () = abandon, if queue.long_poll().is_some() => return,
        };
        let got = result.as_ref().ok().map(Vec::len);
        let (mut parked, mut unwanted) = (BTreeMap::<u64, Vec<String>>::new(), Vec::new());
        let signal = {
            let (mut holdings, now) = (lock(&self.holdings), Instant::now());
            let recovered = holdings.polled(feed, count, got, now);
            match result {
                Ok(fetched) => {
                    for one in fetched {
                        let wait = self.wait_of(&one.parcel);
                        if one.parcel.target.as_ref().is_some_and(|to| *to != self.request.group) {
                            unwanted.push(one.handle);
                        } else if wait > NEARLY_DUE {
                            parked.entry(wait.as_secs() - 1).or_default().push(one.handle);
                        } else {
                            let delivery = self.deliver(&mut holdings, feed, one, now);
                            holdings.offer(delivery, (!wait.is_zero()).then(|| now + wait));
                        }
                    }
                    recovered.then_some(Signal::Ready)
                }
                Err(error) if error.is_temporary() => Some(Signal::Outage(error)),
                Err(error) if error.kind() == ErrorKind::Conflict => {
                    drop(holdings);
                    return drop(self.lose(&error));
                }
                Err(error) => {
                    holdings.broken = Some(match error.kind() {
                        ErrorKind::NotFound => {
                            errors::group_deleted(self.request.topics[*topic].name())
                        }
                        _ => error,
                    });
                    None
                }
            }
        };
        signal.into_iter().for_each(|signal| self.request.monitor.signal(signal));
        self.arrived.notify_one();
        // If these fail, the messages come again when their loans end.
        let park = |(seconds, handles): (&u64, _)| {
            queue.set_lease(Vec::as_slice(handles), Duration::from_secs(*seconds))
        };
        tokio::join!(join_all(parked.iter().map(park)), queue.delete(&unwanted));
    }

    /// A time further off than any retry's comes from a wrong clock, and is not waited for.
    fn wait_of(&self, parcel: &Parcel) -> Duration {
        let Some(until) = parcel.wait_until else { return Duration::ZERO };
        let wait = Duration::from_millis(until.saturating_sub(unix_millis(SystemTime::now())));
        if wait > 2 * self.terms.longest_delay {
            Duration::ZERO
        } else {
            wait.min(self.terms.longest_delay)
        }
    }

    fn deliver(
        &self,
        holdings: &mut Holdings,
        feed: usize,
        one: Fetched,
        now: Instant,
    ) -> Delivery {
        let Fetched { parcel, handle, redeliveries, id, .. } = one;
        let receipt = Receipt::new(feed as u64, holdings.borrow(feed, handle, now));
        let mut delivery =
            Delivery::new(receipt, self.lease.clone(), self.feeds[feed].1, parcel.message);
        let failure = parcel.failure.filter(|_| parcel.wait_until.is_some());
        delivery.failure =
            failure.and_then(|json| FailureRecord::decode(json.as_bytes()).ok()).map(Box::new);
        (delivery.redeliveries, delivery.received_at) = (redeliveries, Some(now));
        delivery.position = (!id.is_empty()).then(|| stable_hash(id.as_bytes()));
        delivery
    }

    /// Sets the lease of each loan, or deletes it if there is none. Gives their numbers and results.
    async fn settle(
        &self,
        loans: Vec<(u64, usize, String)>,
        lease: Option<Duration>,
    ) -> Vec<(u64, Result<()>)> {
        let mut by_feed = BTreeMap::<usize, (Vec<u64>, Vec<String>)>::new();
        for (number, feed, handle) in loans {
            by_feed.entry(feed).or_default().extend([(number, handle)]);
        }
        let mut requests = Vec::new();
        for (feed, (_, handles)) in &by_feed {
            let queue = &self.feeds[*feed].0;
            requests.push(match lease {
                Some(lease) => queue.set_lease(handles, lease),
                None => queue.delete(handles),
            });
        }
        let results = join_all(requests).await.into_iter().flatten();
        by_feed.into_values().flat_map(|(numbers, _)| numbers).zip(results).collect()
    }

    fn loans_where(&self, select: impl Fn(&Loan) -> bool) -> Vec<(u64, usize, String)> {
        let holdings = lock(&self.holdings);
        let selected = holdings.loans.iter().filter(|(_, loan)| select(loan));
        selected.map(|(number, loan)| (*number, loan.feed, loan.handle.clone())).collect()
    }

    async fn renew(self: Arc<Self>) -> Result<()> {
        let asked = Instant::now();
        let due = self.loans_where(|loan| loan.renewed + self.terms.youngest() <= asked);
        let results = self.settle(due, Some(self.terms.loan)).await;
        let mut outcome = Ok(());
        let mut holdings = lock(&self.holdings);
        for (number, result) in results {
            match (holdings.loans.get_mut(&number), result) {
                (Some(loan), Ok(())) => loan.renewed = asked,
                (Some(Loan { deleting: false, .. }), Err(error)) => {
                    if error.kind() == ErrorKind::Conflict {
                        drop(holdings);
                        return Err(self.lose(&error));
                    }
                    outcome = Err(error);
                }
                _ => {}
            }
        }
        outcome
    }

    fn lose(&self, cause: &Error) -> Error {
        let error = cause.clone().context("a lease ran out").with_kind(ErrorKind::Unavailable);
        self.lease.lose();
        self.request.monitor.signal(Signal::Failed(error.clone()));
        error
    }

    async fn give_everything_back(&self) {
        self.requests.close();
        self.requests.wait().await;
        // A loan that has ended may be another instance's by now.
        let ours = self.loans_where(|loan| loan.renewed.elapsed() < self.terms.loan);
        self.settle(ours, Some(Duration::ZERO)).await;
        join_all(self.feeds.iter().map(|feed| feed.0.close())).await;
    }
}

#[async_trait]
impl Subscription for Instance {
    async fn receive(&self, demand: Demand) -> Result<Vec<Delivery>> {
        let shared = &self.shared;
        loop {
            let alarm = {
                let (mut holdings, now) = (lock(&shared.holdings), Instant::now());
                holdings.broken.clone().map_or(Ok(()), Err)?;
                let deliveries = holdings.take(demand, now);
                if !deliveries.is_empty() {
                    return Ok(deliveries);
                }
                for (feed, count) in holdings.plan_polls(demand.messages, now) {
                    shared.requests.spawn(shared.clone().poll(feed, count));
                }
                holdings.alarm(now)
            };
            let _ = tokio::time::timeout_at(alarm.into(), shared.arrived.notified()).await;
        }
    }

    async fn acknowledge(&self, batch: &[Receipt]) -> Vec<Result<()>> {
        let mut loans = Vec::with_capacity(batch.len());
        {
            let mut holdings = lock(&self.shared.holdings);
            for number in batch.iter().filter(|it| self.is_own(**it)).map(|it| it.position()) {
                if let Some(loan) = holdings.loans.get_mut(&number) {
                    loan.deleting = true;
                    loans.push((number, loan.feed, loan.handle.clone()));
                }
            }
        }
        let results = self.shared.settle(loans, None).await;
        let (mut holdings, mut failures) = (lock(&self.shared.holdings), BTreeMap::new());
        for (number, result) in results {
            match result {
                Err(error)
                    if !matches!(error.kind(), ErrorKind::Conflict | ErrorKind::NotFound) =>
                {
                    failures.insert(number, error);
                }
                _ => drop(holdings.loans.remove(&number)),
            }
        }
        batch
            .iter()
            .map(|it| {
                self.is_own(*it)
                    .then(|| failures.remove(&it.position()))
                    .flatten()
                    .map_or(Ok(()), Err)
            })
            .collect()
    }

    async fn retry(&self, batch: &[Retry]) -> Vec<Result<()>> {
        let copies = batch.iter().map(|retry| {
            let parcel = Parcel {
                failure: Some(json(&retry.failure)),
                wait_until: Some(unix_millis(SystemTime::now() + retry.delay) + 1),
                ..retry.message.clone().into()
            };
            (retry.receipt, retry.topic, parcel)
        });
        self.copy(copies.collect(), |queues| &*queues.retries).await
    }

    async fn bury(&self, batch: &[Burial]) -> Vec<Result<()>> {
        let copies = batch.iter().map(|one| (one.receipt, one.topic, Parcel::from(&one.letter)));
        self.copy(copies.collect(), |queues| &*queues.dead).await
    }

    async fn extend(&self, _unfinished: &[Receipt]) -> Result<()> {
        let renewal = self.shared.requests.spawn(self.shared.clone().renew());
        renewal.await.map_err(|cause| {
            Error::new(ErrorKind::Unavailable, cause.to_string()).with_source(cause)
        })?
    }

    async fn close(&self) {
        self.shared.closing.cancel();
        self.closed.cancelled().await;
    }
}
