//! Tests for your own code, with no broker, no database and no waiting. A check that fails panics,
//! as `assert!` does.

#[cfg(feature = "schema")]
mod compatibility;
#[cfg(feature = "schema")]
mod contracts;
mod recorder;
mod test_bus;

#[cfg(feature = "schema")]
pub use contracts::Contracts;
#[cfg(feature = "saga")]
pub use ferrybus_patterns::testkit::{Fault, Run, SagaTest};
#[cfg(feature = "eventstore")]
pub use ferrybus_patterns::testkit::{Given, When, given, personal, stored_event};
pub use test_bus::{TestBus, TestContext};
