//! One instance of a group, on [`Queue`]s.
//!
//! A poll is not abandoned if that can be helped, because it may still take messages and hide them.
//! Each runs as a task of its own, and closing waits for them before it gives everything back.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use ferrybus_core::adapter::{
    BrokerUrl, Burial, Capabilities, Delays, Delivery, Demand, Lease, Receipt, Retry, Signal,
    Subscribe, Subscription, async_trait, errors, stable_hash, unix_millis,
};
use ferrybus_core::{Error, ErrorKind, FailureRecord, Result};
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::TaskTracker;

use crate::in_flight::{InFlight, Loan};
use crate::{Envelope, Queue, QueueSender, ReceivedMessage};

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
    pub retries: Arc<dyn QueueSender>,
    /// Where dead letters go.
    pub dead: Arc<dyn Queue>,
}

/// How long messages are borrowed for.
#[derive(Clone, Copy, Debug)]
pub struct QueueSettings {
    /// The length of a loan and of each renewal, in whole seconds.
    pub visibility_timeout: Duration,
    /// The longest delay that the runtime asks of one retry.
    pub longest_delay: Duration,
}

impl QueueSettings {
    /// Takes the URL's `lease` option. The default lets a dead instance's work move on within 30 s.
    pub fn take(url: &mut BrokerUrl, longest_delay: Duration) -> Result<Self> {
        let loan = url.take_duration("lease", Duration::from_secs(5)..=Duration::from_secs(600))?;
        Ok(Self {
            visibility_timeout: Duration::from_secs(loan.map_or(20, |loan| loan.as_secs())),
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
        self.visibility_timeout / 5
    }

    /// How long every loan lasts after a renewal, with a margin for the time in transit.
    fn lease(self) -> Duration {
        self.visibility_timeout - self.youngest() - self.visibility_timeout / 10
    }
}

struct Shared {
    request: Subscribe,
    settings: QueueSettings,
    topics: Vec<GroupQueues>,
    /// Each queue that is consumed, and its topic's place.
    feeds: Vec<(Arc<dyn Queue>, usize)>,
    lease: Lease,
    in_flight: Mutex<InFlight>,
    arrived: Notify,
    /// Polls and renewals. One that landed after the release would hide messages again.
    requests: TaskTracker,
    closing: CancellationToken,
}

/// A subscription to [`GroupQueues`]. It also stores the retries and dead letters of deliveries that
/// are not its own, whose receipts have a source past its feeds.
pub struct QueueSubscription {
    shared: Arc<Shared>,
    closed: CancellationToken,
    _close_on_drop: DropGuard,
}

impl QueueSubscription {
    /// `topics` has an entry for each topic of the request.
    pub fn join(request: Subscribe, settings: QueueSettings, topics: Vec<GroupQueues>) -> Self {
        let feeds = Vec::from_iter(topics.iter().enumerate().flat_map(|(topic, queues)| {
            queues.feeds.iter().map(move |queue| (queue.clone(), topic))
        }));
        request.monitor.signal(Signal::Ready);
        let shared = Arc::new(Shared {
            lease: request.monitor.lease(),
            in_flight: InFlight::new(
                feeds.iter().map(|feed| (feed.0.fetch_limit(), feed.0.most_fetches())),
            )
            .into(),
            arrived: Notify::new(),
            requests: TaskTracker::new(),
            closing: CancellationToken::new(),
            request,
            settings,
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
        copies: Vec<(Receipt, usize, Envelope)>,
        pick: fn(&GroupQueues) -> &dyn QueueSender,
    ) -> Vec<Result<()>> {
        let receipts = Vec::from_iter(copies.iter().map(|copy| copy.0));
        let mut by_topic = BTreeMap::<usize, (Vec<usize>, Vec<Envelope>)>::new();
        for (place, (receipt, topic, envelope)) in copies.into_iter().enumerate() {
            // Otherwise an earlier call stored this copy, and failed to delete the original.
            let in_flight = self.shared.in_flight.lock();
            if !self.is_own(receipt)
                || in_flight.loans.get(&receipt.position()).is_some_and(|loan| !loan.deleting)
            {
                by_topic.entry(topic).or_default().extend([(place, envelope)]);
            }
        }
        let mut results = vec![Ok(()); receipts.len()];
        for (topic, (places, envelopes)) in by_topic {
            let stored = pick(&self.shared.topics[topic]).put(&envelopes).await;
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
            result = queue.fetch(count, self.settings.visibility_timeout, queue.long_poll().unwrap_or(POLL_WAIT)) => result,
            () = abandon, if queue.long_poll().is_some() => return,
        };
        let got = result.as_ref().ok().map(Vec::len);
        let (mut parked, mut unwanted) = (BTreeMap::<u64, Vec<String>>::new(), Vec::new());
        let signal = {
            let (mut in_flight, now) = (self.in_flight.lock(), Instant::now());
            let recovered = in_flight.polled(feed, count, got, now);
            match result {
                Ok(fetched) => {
                    for one in fetched {
                        let wait = self.wait_of(&one.envelope);
                        if one.envelope.target.as_ref().is_some_and(|to| *to != self.request.group)
                        {
                            unwanted.push(one.handle);
                        } else if wait > NEARLY_DUE {
                            parked.entry(wait.as_secs() - 1).or_default().push(one.handle);
                        } else {
                            let delivery = self.deliver(&mut in_flight, feed, one, now);
                            in_flight.offer(delivery, (!wait.is_zero()).then(|| now + wait));
                        }
                    }
                    recovered.then_some(Signal::Ready)
                }
                Err(error) if error.is_temporary() => Some(Signal::Outage(error)),
                Err(error) if error.kind() == ErrorKind::Conflict => {
                    drop(in_flight);
                    return drop(self.lose(&error));
                }
                Err(error) => {
                    in_flight.broken = Some(match error.kind() {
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
            queue.set_visibility(Vec::as_slice(handles), Duration::from_secs(*seconds))
        };
        tokio::join!(join_all(parked.iter().map(park)), queue.delete(&unwanted));
    }

    /// A time further off than any retry's comes from a wrong clock, and is not waited for.
    fn wait_of(&self, envelope: &Envelope) -> Duration {
        let Some(until) = envelope.wait_until else { return Duration::ZERO };
        let wait = Duration::from_millis(until.saturating_sub(unix_millis(SystemTime::now())));
        if wait > 2 * self.settings.longest_delay {
            Duration::ZERO
        } else {
            wait.min(self.settings.longest_delay)
        }
    }

    fn deliver(
        &self,
        in_flight: &mut InFlight,
        feed: usize,
        one: ReceivedMessage,
        now: Instant,
    ) -> Delivery {
        let ReceivedMessage { envelope, handle, redeliveries, id, .. } = one;
        let receipt = Receipt::new(feed as u64, in_flight.borrow(feed, handle, now));
        let mut delivery =
            Delivery::new(receipt, self.lease.clone(), self.feeds[feed].1, envelope.message);
        let failure = envelope.failure.filter(|_| envelope.wait_until.is_some());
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
                Some(lease) => queue.set_visibility(handles, lease),
                None => queue.delete(handles),
            });
        }
        let results = join_all(requests).await.into_iter().flatten();
        by_feed.into_values().flat_map(|(numbers, _)| numbers).zip(results).collect()
    }

    fn loans_where(&self, select: impl Fn(&Loan) -> bool) -> Vec<(u64, usize, String)> {
        let in_flight = self.in_flight.lock();
        let selected = in_flight.loans.iter().filter(|(_, loan)| select(loan));
        selected.map(|(number, loan)| (*number, loan.feed, loan.handle.clone())).collect()
    }

    async fn renew(self: Arc<Self>) -> Result<()> {
        let asked = Instant::now();
        let due = self.loans_where(|loan| loan.renewed + self.settings.youngest() <= asked);
        let results = self.settle(due, Some(self.settings.visibility_timeout)).await;
        let mut outcome = Ok(());
        let mut in_flight = self.in_flight.lock();
        for (number, result) in results {
            match (in_flight.loans.get_mut(&number), result) {
                (Some(loan), Ok(())) => loan.renewed = asked,
                (Some(Loan { deleting: false, .. }), Err(error)) => {
                    if error.kind() == ErrorKind::Conflict {
                        drop(in_flight);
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
        let ours =
            self.loans_where(|loan| loan.renewed.elapsed() < self.settings.visibility_timeout);
        self.settle(ours, Some(Duration::ZERO)).await;
        join_all(self.feeds.iter().map(|feed| feed.0.close())).await;
    }
}

#[async_trait]
impl Subscription for QueueSubscription {
    async fn receive(&self, demand: Demand) -> Result<Vec<Delivery>> {
        let shared = &self.shared;
        loop {
            let alarm = {
                let (mut in_flight, now) = (shared.in_flight.lock(), Instant::now());
                in_flight.broken.clone().map_or(Ok(()), Err)?;
                let deliveries = in_flight.take(demand, now);
                if !deliveries.is_empty() {
                    return Ok(deliveries);
                }
                for (feed, count) in in_flight.plan_polls(demand.messages, now) {
                    shared.requests.spawn(shared.clone().poll(feed, count));
                }
                in_flight.alarm(now)
            };
            let _ = tokio::time::timeout_at(alarm.into(), shared.arrived.notified()).await;
        }
    }

    async fn acknowledge(&self, batch: &[Receipt]) -> Vec<Result<()>> {
        let mut loans = Vec::with_capacity(batch.len());
        {
            let mut in_flight = self.shared.in_flight.lock();
            for number in batch.iter().filter(|it| self.is_own(**it)).map(|it| it.position()) {
                if let Some(loan) = in_flight.loans.get_mut(&number) {
                    loan.deleting = true;
                    loans.push((number, loan.feed, loan.handle.clone()));
                }
            }
        }
        let results = self.shared.settle(loans, None).await;
        let (mut in_flight, mut failures) = (self.shared.in_flight.lock(), BTreeMap::new());
        for (number, result) in results {
            match result {
                Err(error)
                    if !matches!(error.kind(), ErrorKind::Conflict | ErrorKind::NotFound) =>
                {
                    failures.insert(number, error);
                }
                _ => drop(in_flight.loans.remove(&number)),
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
            let envelope = Envelope {
                failure: Some(retry.failure.to_json()),
                wait_until: Some(unix_millis(SystemTime::now() + retry.delay) + 1),
                ..retry.message.clone().into()
            };
            (retry.receipt, retry.topic, envelope)
        });
        self.copy(copies.collect(), |queues| &*queues.retries).await
    }

    async fn bury(&self, batch: &[Burial]) -> Vec<Result<()>> {
        let copies = batch.iter().map(|one| (one.receipt, one.topic, Envelope::from(&one.letter)));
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
