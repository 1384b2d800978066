//! Lets a part outside the runtime show its problem in a bus's health.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::Bus;

/// A part of the program, such as a relay, whose problem shows in its bus's health until it is dropped.
#[derive(Debug)]
pub struct HealthReporter(Arc<Mutex<Option<String>>>);

impl HealthReporter {
    /// It starts with no problem.
    pub fn new(bus: &Bus) -> Self {
        let (problem, mut reporters) = (Arc::default(), bus.shared.reporters.lock());
        reporters.retain(|reporter| reporter.strong_count() > 0);
        reporters.push(Arc::downgrade(&problem));
        Self(problem)
    }

    /// Replaces its problem, and logs a new one.
    pub fn report(&self, problem: Option<String>) {
        let before = std::mem::replace(&mut *self.0.lock(), problem.clone());
        if let Some(problem) = problem.filter(|problem| before.as_ref() != Some(problem)) {
            tracing::warn!("{problem}");
        }
    }
}
