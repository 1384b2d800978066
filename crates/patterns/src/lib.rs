//! Patterns that keep a database and a broker in step, each behind a feature. Applications depend
//! on the `ferrybus` crate, which re-exports them.

#[cfg(feature = "eventstore")]
pub mod eventstore;
#[cfg(feature = "inbox")]
mod gate;
#[cfg(any(feature = "eventstore", feature = "saga", feature = "schedule"))]
mod id;
#[cfg(feature = "idempotency")]
pub mod idempotency;
#[cfg(feature = "inbox")]
pub mod inbox;
#[cfg(any(feature = "saga", feature = "schedule"))]
mod lock;
#[cfg(feature = "outbox")]
pub mod outbox;
#[cfg(feature = "saga")]
pub mod saga;
#[cfg(feature = "schedule")]
pub mod schedule;
#[cfg(any(feature = "idempotency", feature = "inbox"))]
mod sweeper;
#[cfg(feature = "testkit")]
pub mod testkit;

/// A header with the time for which a message was scheduled.
#[cfg(any(feature = "inbox", feature = "outbox"))]
const PUBLISH_TIME: &str = "ce_publishtime";
