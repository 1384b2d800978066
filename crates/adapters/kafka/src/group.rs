//! Membership of a consumer group: assignments, commits, and the thread that serves them.
//!
//! Each partition has its own queue, which is read only when there is demand. The group's own
//! queue then holds events alone, and its thread never stops polling. So a slow handler or a long
//! retry delay cannot cost the membership.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError, Weak};
use std::time::{Duration, Instant};

use bytes::BytesMut;
use ferrybus_core::adapter::{Lease, Monitor, OffsetTracker, Signal};
use ferrybus_core::{Error, ErrorKind, Result};
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::base_consumer::PartitionQueue;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer, ConsumerContext, Rebalance};
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::{ClientConfig, ClientContext, Offset, TopicPartitionList};
use tokio::sync::Notify;

use crate::client::{Logging, REQUEST_TIMEOUT, failed, lock};
use crate::start::Start;
use crate::waiting::Waiting;

/// How long a rebalance waits for running handlers.
const REVOKE_GRACE: Duration = Duration::from_secs(10);
const COMMIT_INTERVAL: Duration = Duration::from_millis(250);
/// Nobody hears of a commit that failed, so everything is committed again this often.
const RECOMMIT_INTERVAL: Duration = Duration::from_secs(5);
/// A broker's default limit on a commit's metadata is 4096.
const CHECKPOINT_BYTES: usize = 4000;

/// What a subscribed Kafka topic stands for.
#[derive(Clone, Copy)]
pub(crate) struct Feed {
    /// The place in the subscription's topics.
    pub topic: usize,
    pub is_ladder: bool,
    /// It is the topic itself, and not the group's own for retries or replays.
    pub is_source: bool,
    pub start: Start,
}

pub(crate) struct Partition {
    name: String,
    pub number: i32,
    pub feed: Feed,
    pub queue: PartitionQueue<Group>,
    pub offsets: OffsetTracker,
    pub changed: bool,
    pub spare: BytesMut,
    pub waiting: Waiting,
    is_paused: bool,
}

pub(crate) struct Assignment {
    pub generation: u32,
    pub lease: Lease,
    pub partitions: Vec<Partition>,
    /// Deliveries that the runtime has neither finished nor released.
    pub outstanding: usize,
    /// Partitions take turns at being first, so that a busy one starves no other.
    pub turn: usize,
}

impl Assignment {
    fn offsets(&mut self, all: bool) -> TopicPartitionList {
        let mut list = TopicPartitionList::new();
        for partition in self.partitions.iter_mut().filter(|partition| all || partition.changed) {
            partition.changed = false;
            if let Some(watermark) = partition.offsets.watermark() {
                let mut entry = list.add_partition(&partition.name, partition.number);
                // Only a negative offset is refused.
                let _ = entry.set_offset(Offset::Offset(watermark as i64));
                entry.set_metadata(partition.offsets.checkpoint(CHECKPOINT_BYTES));
            }
        }
        list
    }
}

pub(crate) struct Group {
    feeds: HashMap<String, Feed>,
    monitor: Monitor,
    logging: Logging,
    consumer: OnceLock<Weak<BaseConsumer<Group>>>,
    generations: Mutex<u32>,
    pub assignment: Mutex<Option<Assignment>>,
    pub settled: Condvar,
    pub readable: Arc<Notify>,
    leaving: AtomicBool,
    left: Arc<Notify>,
}

impl Group {
    pub fn join(
        config: &ClientConfig,
        feeds: HashMap<String, Feed>,
        monitor: Monitor,
    ) -> Result<Arc<Self>> {
        let (logging, consumer, generations, assignment, settled, readable, leaving, left) =
            Default::default();
        let group = Self {
            feeds,
            monitor,
            logging,
            consumer,
            generations,
            assignment,
            settled,
            readable,
            leaving,
            left,
        };
        let consumer: Arc<BaseConsumer<Self>> =
            Arc::new(config.create_with_context(group).map_err(failed)?);
        let group = consumer.context().clone();
        group.consumer.get_or_init(|| Arc::downgrade(&consumer));
        consumer
            .subscribe(&Vec::from_iter(group.feeds.keys().map(String::as_str)))
            .map_err(failed)?;
        let serving = group.clone();
        std::thread::Builder::new()
            .name("ferrybus-group".into())
            .spawn(move || serving.serve(consumer))
            .map_err(|cause| {
                Error::new(ErrorKind::Unavailable, format!("cannot start a thread: {cause}"))
            })?;
        Ok(group)
    }

    /// Starts to commit and leave. The future ends when that is done.
    pub fn leave(&self) -> impl Future<Output = ()> {
        self.leaving.store(true, Ordering::SeqCst);
        self.settled.notify_all();
        self.left.notified()
    }

    fn serve(&self, consumer: Arc<BaseConsumer<Self>>) {
        let (mut committed, mut recommitted) = (Instant::now(), Instant::now());
        while !self.leaving.load(Ordering::SeqCst) {
            match consumer.poll(Duration::from_millis(50)) {
                Some(Err(cause)) => self.report(cause),
                Some(Ok(_)) => self.fail(Error::new(
                    ErrorKind::Unavailable,
                    "a record bypassed its partition's queue",
                )),
                None => {}
            }
            if committed.elapsed() >= COMMIT_INTERVAL {
                let all = recommitted.elapsed() >= RECOMMIT_INTERVAL;
                committed = Instant::now();
                recommitted = if all { committed } else { recommitted };
                let offsets =
                    lock(&self.assignment).as_mut().map(|assignment| assignment.offsets(all));
                commit(&consumer, offsets, CommitMode::Async);
            }
        }
        self.give_up(&consumer);
        drop(consumer);
        self.left.notify_one();
    }

    /// librdkafka recovers from most errors by itself.
    pub fn report(&self, cause: KafkaError) {
        let unreadable = matches!(
            cause.rdkafka_error_code(),
            Some(Code::BadCompression | Code::NotImplemented | Code::BadMessage)
        );
        let needs_restart = unreadable || matches!(cause, KafkaError::MessageConsumptionFatal(_));
        let error = failed(cause);
        match error.kind() {
            // Subscribing again creates the topic, or says that it is missing.
            ErrorKind::NotFound => self.fail(Error::new(ErrorKind::Unavailable, error.to_string())),
            ErrorKind::Unavailable if !needs_restart => {
                tracing::debug!(%error, "the consumer is recovering")
            }
            _ => self.fail(error),
        }
    }

    /// A pause also empties the partition's queue, and fetching resumes after the last record read.
    pub fn set_paused(&self, partition: &mut Partition, pause: bool) {
        if partition.is_paused == pause {
            return;
        }
        let Some(consumer) = self.consumer.get().and_then(Weak::upgrade) else { return };
        let mut list = TopicPartitionList::new();
        list.add_partition(&partition.name, partition.number);
        match if pause { consumer.pause(&list) } else { consumer.resume(&list) } {
            Ok(()) => partition.is_paused = pause,
            Err(cause) => self.fail(failed(cause)),
        }
    }

    fn fail(&self, error: Error) {
        self.monitor.signal(Signal::Failed(error));
    }

    fn accept(&self, assigned: &TopicPartitionList) -> Option<()> {
        let consumer =
            self.consumer.get()?.upgrade().filter(|_| !self.leaving.load(Ordering::SeqCst))?;
        // Without the checkpoints, records that had finished past the commit are merely repeated.
        let commits =
            consumer.committed_offsets(assigned.clone(), REQUEST_TIMEOUT).unwrap_or_default();
        let mut partitions = Vec::new();
        for entry in assigned.elements() {
            let (name, number) = (entry.topic(), entry.partition());
            let mut queue = consumer.split_partition_queue(name, number)?;
            let readable = self.readable.clone();
            queue.set_nonempty_callback(move || readable.notify_one());
            let offsets =
                commits.find_partition(name, number).and_then(|commit| match commit.offset() {
                    Offset::Offset(watermark) => {
                        Some(OffsetTracker::resume(watermark as u64, commit.metadata()))
                    }
                    _ => None,
                });
            let (feed, offsets) = (*self.feeds.get(name)?, offsets.unwrap_or_default());
            partitions.push(Partition {
                name: name.to_owned(),
                number,
                feed,
                queue,
                offsets,
                changed: false,
                spare: BytesMut::new(),
                waiting: Waiting::default(),
                is_paused: false,
            });
        }
        let mut generation = lock(&self.generations);
        *generation = generation.wrapping_add(1);
        let assignment = Assignment {
            generation: *generation,
            lease: self.monitor.lease(),
            partitions,
            outstanding: 0,
            turn: 0,
        };
        *lock(&self.assignment) = Some(assignment);
        self.monitor.signal(Signal::Ready);
        Some(())
    }

    /// Lets running handlers finish, and commits, unless another instance has the partitions already.
    fn give_up(&self, consumer: &BaseConsumer<Self>) {
        let Some(lease) =
            lock(&self.assignment).as_ref().map(|assignment| assignment.lease.clone())
        else {
            return;
        };
        let is_lost = consumer.assignment_lost();
        if !is_lost {
            lease.revoke();
            let is_busy = |assignment: &mut Option<Assignment>| {
                !self.leaving.load(Ordering::SeqCst)
                    && assignment.as_ref().is_some_and(|held| held.outstanding > 0)
            };
            drop(
                self.settled
                    .wait_timeout_while(lock(&self.assignment), REVOKE_GRACE, is_busy)
                    .unwrap_or_else(PoisonError::into_inner),
            );
        }
        lease.lose();
        let mut assignment = lock(&self.assignment).take();
        // A pause would outlast the assignment, and stall the partition if it came back.
        for partition in assignment.iter_mut().flat_map(|held| &mut held.partitions) {
            self.set_paused(partition, false);
        }
        if is_lost {
            self.monitor.signal(Signal::Outage(Error::new(
                ErrorKind::Unavailable,
                "it lost its place in the Kafka group",
            )));
        } else {
            commit(
                consumer,
                assignment.map(|mut assignment| assignment.offsets(true)),
                CommitMode::Sync,
            );
        }
    }
}

fn commit(consumer: &BaseConsumer<Group>, offsets: Option<TopicPartitionList>, mode: CommitMode) {
    if let Some(offsets) = offsets.filter(|offsets| offsets.count() > 0)
        && let Err(error) = consumer.commit(&offsets, mode)
    {
        tracing::warn!(%error, "cannot commit offsets; some messages will come again");
    }
}

impl ClientContext for Group {
    fn log(&self, level: RDKafkaLogLevel, facility: &str, text: &str) {
        self.logging.log(level, facility, text);
    }

    fn error(&self, error: KafkaError, reason: &str) {
        self.logging.error(error, reason);
    }
}

impl ConsumerContext for Group {
    fn pre_rebalance(&self, consumer: &BaseConsumer<Self>, rebalance: &Rebalance<'_>) {
        match rebalance {
            Rebalance::Assign(assigned) => {
                let pin = |(name, feed): (&String, &Feed)| feed.start.pin(consumer, name);
                if let Err(cause) = self.feeds.iter().try_for_each(pin) {
                    self.fail(failed(cause).context("cannot set the group's start"));
                } else if self.accept(assigned).is_none() {
                    self.fail(Error::new(
                        ErrorKind::Unavailable,
                        "cannot read an assigned partition",
                    ));
                }
            }
            Rebalance::Revoke(_) | Rebalance::Error(_) => self.give_up(consumer),
        }
    }

    fn post_rebalance(&self, _: &BaseConsumer<Self>, _: &Rebalance<'_>) {
        self.readable.notify_one();
    }
}
