//! The consumer engine.
//!
//! The [`board`] holds every unfinished message and makes every decision, with no I/O. Small async
//! loops around it fetch ([`session`]), run handlers ([`worker`]) and report back ([`courier`]).

mod board;
mod builder;
mod courier;
mod engine;
mod handle;
mod keys;
mod ready;
mod records;
mod routes;
mod session;
mod settings;
mod worker;

pub use builder::Consumer;
pub use handle::RunningConsumer;
pub use routes::Unhandled;

/// A message's place on the board.
type Slot = usize;
