//! A business process over several services, which either finishes or is undone. A [`Saga`] lists
//! its steps, an [`Orchestrator`] sends their commands, and each [`Participant`] answers.

mod cancel;
mod command;
mod definition;
mod diagram;
mod events;
mod inspect;
mod instance;
mod lag;
pub(crate) mod machine;
mod orchestrator;
mod participant;
pub(crate) mod plan;
mod replies;
mod shape;
mod step;
mod timers;
mod wait;
mod waits;
pub(crate) mod wire;

pub use command::{Command, Reply};
pub use definition::{Arm, Saga, SagaBuilder};
use ferrybus_database::Schema;
pub use inspect::{Entry, Instance, Query, Sagas};
pub use machine::{Resume, Status};
pub use orchestrator::Orchestrator;
pub use participant::Participant;
pub use step::Step;
pub use wait::Wait;

/// The tables of orchestrators and participants.
pub const SCHEMA: Schema = Schema::new(
    "saga",
    &[
        [include_str!("postgres-1.sql"), include_str!("sqlite-1.sql")],
        [include_str!("postgres-2.sql"), include_str!("sqlite-2.sql")],
    ],
);
