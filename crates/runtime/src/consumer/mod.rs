//! The consumer engine.
//!
//! The [`state`] holds every unfinished message and makes every decision, with no I/O. Small async
//! loops around it fetch ([`session`]), run handlers ([`worker`]) and report back ([`settlement`]).

mod broadcast;
mod builder;
mod crash_tracker;
mod crashes;
mod decoder;
mod engine;
mod gaps;
mod group_pause;
mod handle;
mod notices;
mod pause;
mod plan;
mod routes;
mod session;
mod settings;
mod settlement;
mod span;
mod spill;
mod spiller;
mod state;
mod topic_records;
mod type_records;
mod worker;

pub use builder::Consumer;
pub use gaps::Gap;
pub use handle::RunningConsumer;
pub use settings::Unhandled;
