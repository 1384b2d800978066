//! ferrybus beside hand-tuned raw clients, doing the same work with the same durability.
//!
//! An adapter from elsewhere joins by calling [`compare`] from a `main` of its own, with its
//! [`Backend`]. Without the default feature, no other broker's client is built. `docs/benchmarks.md`
//! has the method.

// The raw clients are the only users of some helpers.
#![cfg_attr(not(feature = "built-in"), allow(dead_code))]

#[cfg(feature = "built-in")]
mod appends;
mod backend;
mod compare;
mod dead_letters;
#[cfg(feature = "built-in")]
mod eventstore;
mod ferry;
mod job;
mod measure;
#[cfg(feature = "built-in")]
mod outbox;
mod pace;
mod peers;
#[cfg(feature = "built-in")]
mod raw;
mod report;
mod round_trips;
mod run;
mod tally;

pub use backend::Backend;
#[doc(hidden)]
pub use backend::Server;
pub use compare::compare;
#[doc(hidden)]
pub use job::{Scenario, Subject};
