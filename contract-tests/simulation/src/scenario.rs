//! What a seed chooses. Each kind of fault is left out of most runs, so that one does not hide another.

use std::fmt;
use std::time::Duration;

use clap::ValueEnum;
use fastrand::Rng;
use serde::Serialize;

use crate::trace::Nature;

/// A kind of broker.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, ValueEnum)]
#[serde(rename_all = "snake_case")]
#[value(rename_all = "snake_case")]
pub enum Profile {
    /// As Kafka: partitions, late commits, rebalances, and no count of deliveries
    Log,
    /// As RabbitMQ: a connection holds its messages, up to a ceiling, and they come back at once
    PushQueue,
    /// As SQS or SQL: each message is hidden for a time that must be renewed
    VisibilityQueue,
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_possible_value().map_or(Ok(()), |value| f.write_str(value.get_name()))
    }
}

/// A bug that the checker must find.
#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum Plant {
    /// The broker finishes a delivery, and then fails to store its retry
    AckBeforeStore,
    /// Messages that come back go behind the rest of their key
    RequeueAtTheBack,
    /// A key goes to the next instance while its handler is still running
    EarlyHandOver,
    /// The broker ignores delays, and says that they are exact
    NoDelays,
    /// The consumers have no circuit breaker
    NoBreaker,
    /// The group records drop whatever is about crashes
    NoCrashRecords,
    /// The group records make every note say that its message is guilty
    ForgedNotes,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Kill,
    /// Ten kills, each soon after the start.
    CrashLoop,
    CleanRestart,
    Revocation,
    LostLease,
    /// One process cannot reach the broker for this long.
    Partition(Duration),
    Duplicate,
    Pause(Duration),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Symptom {
    Error,
    Timeout,
    Unavailable,
}

#[derive(Clone, Copy, Debug)]
pub struct Outage {
    pub from: Duration,
    pub length: Duration,
    pub symptom: Symptom,
}

#[derive(Clone, Debug)]
pub struct Settings {
    pub concurrency: usize,
    pub prefetch: usize,
    pub attempts: u32,
    pub backoff: Duration,
    pub handler_timeout: Duration,
    pub shutdown_timeout: Duration,
    pub max_pause: Duration,
    /// Messages a second.
    pub rate_limit: Option<u32>,
    /// The size of the unordered topic's batches.
    pub batch: Option<usize>,
}

#[derive(Clone, Debug)]
pub struct Workload {
    pub publishers: u16,
    /// For each publisher.
    pub keys: u16,
    pub bursts: u32,
    pub largest_burst: u32,
    pub longest_gap: Duration,
    pub publish_timeout: Duration,
    pub longest_work: Duration,
    /// Each with its share of a thousand messages.
    pub natures: Vec<(Nature, u32)>,
    pub most_killers: u32,
    /// How many messages follow one that blocks key 0.
    pub hot_key: Option<u32>,
}

#[derive(Clone, Debug)]
pub struct Scenario {
    pub profile: Profile,
    pub seed: u64,
    pub plant: Option<Plant>,
    pub partitions: usize,
    pub consumers: usize,
    pub settings: Settings,
    pub workload: Workload,
    pub longest_latency: Duration,
    /// Of a thousand calls to the broker, how many fail. Half of those have had their effect.
    pub failing_calls: u32,
    /// How far a process's wall clock may be off.
    pub clock_skew: Duration,
    /// Each with the wait before it.
    pub faults: Vec<(Duration, Fault)>,
    pub outages: Vec<Outage>,
    /// When a release that has one more event type is rolled out.
    pub upgrade: Option<Duration>,
}

/// How long the message that blocks a hot key waits for its retry, in seconds.
pub const HOT_KEY_WAIT: u16 = 150;

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

fn millis(rng: &mut Rng, choices: &[u64]) -> Duration {
    Duration::from_millis(pick(rng, choices))
}

fn one_in(rng: &mut Rng, odds: u32) -> bool {
    rng.u32(..odds) == 0
}

impl Scenario {
    pub fn new(profile: Profile, seed: u64, plant: Option<Plant>) -> Self {
        let rng = &mut Rng::with_seed(seed);
        // A third of the runs have a sound broker and sound processes, so that time can be judged too.
        let is_rough = !one_in(rng, 3);
        let (settings, workload) = (Settings::new(rng), Workload::new(rng, is_rough));
        let kinds = [
            Fault::Kill,
            Fault::CrashLoop,
            Fault::CleanRestart,
            Fault::Revocation,
            Fault::LostLease,
            Fault::Partition(millis(rng, &[500, 8_000, 45_000])),
            Fault::Duplicate,
            Fault::Pause(millis(rng, &[300, 40_000])),
        ];
        let kinds = Vec::from_iter(kinds.into_iter().filter(|_| is_rough && one_in(rng, 3)));
        let count = if kinds.is_empty() { 0 } else { rng.usize(1..8) };
        let fault = |_| (Duration::from_millis(rng.u64(..4000)), pick(rng, &kinds));
        let faults = (0..count).map(fault).collect();
        let mut from = Duration::ZERO;
        let count = pick(rng, &[0, 0, 0, 1, 1, 2]);
        let outage = |_| {
            let length = millis(rng, &[400, 5_000, 20_000, 60_000, 60_000, 600_000]);
            let symptom = pick(rng, &[Symptom::Error, Symptom::Timeout, Symptom::Unavailable]);
            from += Duration::from_millis(rng.u64(..8000)) + length;
            Outage { from: from - length, length, symptom }
        };
        Self {
            outages: (0..count).map(outage).collect(),
            profile,
            seed,
            plant,
            partitions: rng.usize(1..=4),
            consumers: rng.usize(1..=3),
            settings,
            workload,
            longest_latency: millis(rng, if is_rough { &[0, 3, 30, 400] } else { &[0, 3, 30] }),
            failing_calls: if is_rough { pick(rng, &[0, 0, 10, 100]) } else { 0 },
            clock_skew: millis(rng, &[0, 0, 200]),
            faults,
            upgrade: (is_rough && one_in(rng, 5)).then(|| Duration::from_millis(rng.u64(..6000))),
        }
    }

    /// Whether nothing goes wrong with the broker or the processes.
    pub fn is_calm(&self) -> bool {
        self.faults.is_empty()
            && self.failing_calls == 0
            && self.upgrade.is_none()
            && self.workload.most_killers == 0
            && self.longest_latency < Duration::from_millis(100)
    }
}

impl Settings {
    fn new(rng: &mut Rng) -> Self {
        Self {
            concurrency: pick(rng, &[1, 4, 16, 16, 64]),
            prefetch: pick(rng, &[8, 32, 32, 128, 1024]),
            attempts: pick(rng, &[1, 2, 4, 4]),
            backoff: millis(rng, &[50, 1000, 1000, 7000]),
            handler_timeout: millis(rng, &[3000, 10_000]),
            shutdown_timeout: millis(rng, &[100, 20_000]),
            max_pause: millis(rng, &[90_000, 3_600_000, 3_600_000]),
            rate_limit: one_in(rng, 8).then(|| pick(rng, &[20, 500])),
            batch: one_in(rng, 5).then(|| rng.usize(2..=8)),
        }
    }
}

impl Workload {
    fn new(rng: &mut Rng, is_rough: bool) -> Self {
        let natures = [
            Nature::FailsOnce,
            Nature::Waits(pick(rng, &[1, 12])),
            Nature::AlwaysFails,
            Nature::Panics,
            Nature::Hangs,
            Nature::Refused,
            Nature::TooLarge,
        ];
        let mut share = |nature| one_in(rng, 4).then(|| (nature, pick(rng, &[10, 10, 40, 120])));
        let natures = natures.into_iter().filter_map(&mut share).collect();
        Self {
            publishers: rng.u16(1..=3),
            keys: pick(rng, &[1, 4, 20]),
            bursts: rng.u32(2..12),
            largest_burst: pick(rng, &[2, 12, 30]),
            longest_gap: millis(rng, &[50, 1000, 4000]),
            publish_timeout: millis(rng, &[2000, 30_000]),
            longest_work: millis(rng, &[0, 10, 200, 1500]),
            natures,
            most_killers: if is_rough && one_in(rng, 4) { pick(rng, &[1, 1, 2, 6]) } else { 0 },
            hot_key: one_in(rng, 6).then(|| rng.u32(20..150)),
        }
    }
}
