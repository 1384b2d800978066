//! One suite of cases that holds every adapter to the same guarantees, through the public API.
//!
//! Call [`run`] from a test with `harness = false`. `docs/adapters.md` shows how.

mod cases;
mod child;
mod fixture;
mod intercept;
mod mutants;
mod probe;
mod proxy;
mod report;
mod runner;
mod target;

pub use fixture::{Fixture, JOBS, ORDERS, Unsupported};
#[doc(hidden)]
pub use mutants::mutant_trials;
pub use probe::{Probe, Sighting};
pub use runner::{Suite, run};
pub use target::Target;
