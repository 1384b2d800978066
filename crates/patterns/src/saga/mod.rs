//! A business process over several services, which either finishes or is undone. A [`Saga`] lists
//! its steps, an [`Orchestrator`] sends their commands, and each [`Participant`] answers.

mod command;
pub(crate) mod definition;
mod diagram;
mod inspect;
mod instance;
pub(crate) mod machine;
mod orchestrator;
mod participant;
pub(crate) mod step;
mod timers;
pub(crate) mod wire;

pub use command::{Command, Reply};
pub use definition::{Saga, SagaBuilder};
use ferrybus_database::Schema;
pub use inspect::{Entry, Instance, Query, Sagas};
pub use machine::{Resume, Status};
pub use orchestrator::Orchestrator;
pub use participant::Participant;
pub use step::Step;

/// The tables of orchestrators and participants.
pub const SCHEMA: Schema =
    Schema::new("saga", &[[include_str!("postgres-1.sql"), include_str!("sqlite-1.sql")]]);
