//! The policy of ferrybus, written once for every broker: publish batching, the consumer engine,
//! retries and dead letters. Applications depend on the `ferrybus` crate, which re-exports it.

#![forbid(unsafe_code)]

mod bus;
mod codecs;
mod consumer;
mod dead_letters;
mod domain;
mod groups;
mod handled_types;
mod handler;
mod health;
mod health_reporter;
pub mod middleware;
mod outgoing;
mod peek;
mod propagation;
mod publish;
mod publishing;
mod request;
mod service;
mod shutdown;
mod support;
mod telemetry;

pub use bus::Bus;
pub use consumer::{Consumer, Gap, RunningConsumer, Unhandled};
pub use dead_letters::{Audit, AuditFile, AuditRecord, DeadLetters, Scan, Selection};
pub use domain::{Dispatcher, DomainHandler};
pub use groups::GroupStatus;
pub use handler::{
    Batch, BatchResult, Context, Handler, HandlerError, HandlerResult, Incoming, ResultExt,
};
pub use health::Health;
pub use outgoing::Outgoing;
pub use publish::Publish;
pub use request::{Answer, Call, Request, RequestError};
pub use service::{Component, RunningService, Service, Stop};
pub use shutdown::shutdown_signal;

/// For the patterns of this workspace. It is no part of the API.
#[doc(hidden)]
pub mod internal {
    pub use crate::dead_letters::edited_at;
    pub use crate::handler::{caused_by_current, context_for_test};
    pub use crate::health_reporter::HealthReporter;
    pub use crate::publishing::prepare;
    pub use crate::service::{Part, Stage};
}
