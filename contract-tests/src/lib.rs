//! One suite of cases that holds every adapter to the same guarantees.
//!
//! Call [`run`] from a test with `harness = false`. `docs/adapters.md` shows how. A case that fails
//! names the [`Rule`] that the adapter most likely broke.

mod cases;
mod child;
mod fixture;
mod intercept;
mod probe;
mod proxy;
mod report;
mod rules;
mod runner;
mod skips;
mod target;

pub use fixture::{Fixture, JOBS, ORDERS};
pub use probe::{Probe, Sighting};
pub use rules::{RULES, Rule};
pub use runner::{Suite, run};
pub use skips::Unsupported;
pub use target::Target;
