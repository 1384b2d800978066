//! Tests for your own aggregates and sagas, with no broker and no database.

#[cfg(feature = "eventstore")]
mod aggregate;
#[cfg(feature = "saga")]
mod saga;

#[cfg(feature = "eventstore")]
pub use aggregate::{Given, When, given, personal, stored_event};
#[cfg(feature = "saga")]
pub use saga::{Fault, Run, SagaTest};
