//! One run: start everything, inflict the faults, end them, and wait until all has drained.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ferrybus::Bus;
use futures_util::future::join_all;
use tokio::time::{sleep, timeout};

use crate::broker::{Broker, BrokerState, Process, SimulatedAdapter};
use crate::consumers::Seat;
use crate::scenario::{Scenario, Symptom};
use crate::trace::{Entry, Event, Name, Trace};
use crate::{faults, publishers};

/// It outlasts several of the longest pauses, and the search for several messages that kill the process.
const LONGEST_DRAIN: Duration = Duration::from_secs(12 * 3600);

pub struct World {
    pub scenario: Scenario,
    pub trace: Arc<Trace>,
    pub broker: Arc<Broker>,
    pub seats: Vec<Seat>,
    /// How the handlers' dependency fails, while it does.
    pub outage: Mutex<Option<Symptom>>,
    /// The messages that fail once, and have.
    pub has_failed: Mutex<BTreeSet<Name>>,
    /// Whether an instance of the new release has started, so that its event type may be published.
    pub is_deployed: AtomicBool,
    pub killers: AtomicU32,
    pub messages_named: AtomicU32,
    pub calls: AtomicU64,
    processes: AtomicU32,
}

impl World {
    pub fn new_process(&self) -> (Arc<Process>, Bus) {
        let skew =
            Duration::from_millis(fastrand::u64(..=self.scenario.clock_skew.as_millis() as u64));
        let process = Arc::new(Process::new(self.processes.fetch_add(1, Ordering::Relaxed), skew));
        let (broker, trace) = (self.broker.clone(), self.trace.clone());
        let bus = Bus::new(SimulatedAdapter { broker, process: process.clone(), trace });
        (process, bus.with_source("/simulation"))
    }

    pub fn kill(&self, process: &Process) {
        if !process.is_dead() {
            process.die();
            self.trace.add(Event::Died(process.id));
            self.broker.change(|state| state.fall_silent(process.id, None));
        }
    }

    fn backlog(&self, select: impl Fn(&Name) -> bool) -> usize {
        self.broker.look(|state| state.unfinished().filter(select).count())
    }

    /// A message is blamed for a crash, and a pause ends, only if others succeed. So a few keep coming.
    async fn drain(&self) {
        let (workload, (_, bus)) =
            (self.messages_named.load(Ordering::Relaxed), self.new_process());
        let began = self.trace.elapsed();
        let wait = || {
            sleep(
                ((self.trace.elapsed() - began) / 8)
                    .clamp(Duration::from_secs(2), Duration::from_secs(60)),
            )
        };
        while self.backlog(|name| name.number < workload) > 0 {
            wait().await;
            if self.backlog(|name| name.number >= workload) < 20 {
                publishers::trickle(self, &bus).await;
            }
        }
        while self.backlog(|_| true) > 0 {
            wait().await;
        }
    }
}

async fn run(scenario: Scenario) -> Vec<Entry> {
    let world = Arc::new(World {
        trace: Arc::new(Trace::new()),
        broker: Broker::start(BrokerState::new(&scenario)),
        seats: (0..scenario.consumers).map(|_| Seat::default()).collect(),
        outage: Mutex::default(),
        has_failed: Mutex::default(),
        is_deployed: AtomicBool::new(false),
        killers: AtomicU32::new(0),
        messages_named: AtomicU32::new(0),
        calls: AtomicU64::new(0),
        processes: AtomicU32::new(0),
        scenario,
    });
    let seats = Vec::from_iter(
        (0..world.seats.len()).map(|seat| tokio::spawn(Seat::keep(world.clone(), seat))),
    );
    let publishing =
        (0..world.scenario.workload.publishers).map(|it| publishers::publish(&world, it));
    tokio::join!(join_all(publishing), faults::inflict(&world));

    world.broker.change(|state| state.weather.failing_calls = 0);
    world.trace.add(Event::FaultsEnded);
    let _ = timeout(LONGEST_DRAIN, world.drain()).await;
    // Health shows some troubles for a minute after they have ended.
    sleep(Duration::from_secs(70)).await;
    let mut problems = Vec::new();
    for bus in Vec::from_iter(world.seats.iter().filter_map(Seat::bus)) {
        problems.extend_from_slice(bus.health().await.problems());
    }
    world.trace.add(Event::Finished { backlog: world.backlog(|_| true), problems });
    world.seats.iter().for_each(Seat::retire);
    for result in join_all(seats).await {
        result.unwrap_or_else(|panic| world.trace.add(Event::Broke(panic.to_string())));
    }
    world.trace.take()
}

thread_local! {
    /// tokio catches a task's panic, and the runtime then subscribes again, so only the hook sees it.
    static PANICS: std::cell::RefCell<Vec<String>> = const { std::cell::RefCell::new(Vec::new()) };
}

pub fn play(scenario: &Scenario) -> Vec<Entry> {
    static HOOK: std::sync::Once = std::sync::Once::new();
    HOOK.call_once(|| {
        let usual = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            PANICS.with_borrow_mut(|panics| panics.push(panic.to_string()));
            usual(panic);
        }));
    });
    PANICS.take();
    // The runtime's jitter comes from this thread's generator too.
    fastrand::seed(scenario.seed);
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    let mut trace = runtime.expect("a runtime").block_on(run(scenario.clone()));
    trace.extend(PANICS.take().into_iter().map(|panic| (Duration::ZERO, Event::Broke(panic))));
    trace
}
