//! The real runtime, with several publishers and consumers, on a paused clock over a simulated
//! broker. A seed chooses everything. `docs/simulation.md` has the method.

mod broker;
mod checker;
mod consumers;
mod faults;
mod publishers;
mod scenario;
mod trace;
mod world;

use std::panic::catch_unwind;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

pub use checker::{Rule, Violation};
pub use scenario::{Plant, Profile};
use serde::Serialize;

use crate::scenario::Scenario;

/// What one seed did.
pub struct Run {
    /// How many messages the broker confirmed.
    pub messages: usize,
    /// What the checker found.
    pub violations: Vec<Violation>,
    scenario: Scenario,
    trace: Vec<trace::Entry>,
}

impl Run {
    /// The scenario, and then a line for each event.
    pub fn describe(&self) -> String {
        let lines = self.trace.iter().map(|(time, event)| format!("{time:10.3?} {event:?}\n"));
        format!("{:#?}\n{}", self.scenario, String::from_iter(lines))
    }
}

/// Runs one seed on this thread.
pub fn run(profile: Profile, seed: u64, plant: Option<Plant>) -> Run {
    let scenario = Scenario::new(profile, seed, plant);
    let (trace, violations) = match catch_unwind(|| world::play(&scenario)) {
        Ok(trace) => {
            let violations = checker::check(&scenario, &trace);
            (trace, violations)
        }
        Err(_) => {
            (Vec::new(), vec![Violation { rule: Rule::NoPanic, text: "the run panicked".into() }])
        }
    };
    let is_confirmed = |entry: &&trace::Entry| matches!(entry.1, trace::Event::Confirmed(_));
    Run { messages: trace.iter().filter(is_confirmed).count(), violations, scenario, trace }
}

/// A row of `simulation.json`.
#[derive(Serialize)]
pub struct Row {
    /// The kind of broker.
    pub profile: Profile,
    /// How many seeds ran.
    pub seeds: u64,
    /// How many messages the broker confirmed in all.
    pub messages: usize,
    /// In ascending order.
    pub failed_seeds: Vec<u64>,
}

/// Runs seeds from 0 on every core, and prints each that fails.
pub fn run_many(profile: Profile, seeds: u64, plant: Option<Plant>) -> Row {
    let (next, row) = (
        AtomicU64::new(0),
        Mutex::new(Row { profile, seeds, messages: 0, failed_seeds: Vec::new() }),
    );
    let work = || {
        while let Some(seed) =
            Some(next.fetch_add(1, Ordering::Relaxed)).filter(|seed| *seed < seeds)
        {
            let (run, mut row) = (run(profile, seed, plant), lock(&row));
            row.messages += run.messages;
            if let Some(Violation { rule, text }) = run.violations.first() {
                println!("FAILED {rule:?}: {text}; see `just simulate {profile} --seed {seed}`");
                row.failed_seeds.push(seed);
            }
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(work);
        }
    });
    let mut row = row.into_inner().unwrap_or_else(PoisonError::into_inner);
    row.failed_seeds.sort_unstable();
    row
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
