//! What an instance does next. There is no I/O and no clock here.

mod state;
#[cfg(test)]
mod tests;
mod turn;

pub(crate) use state::{Cancel, Input, Machine, Note, Outgoing};
pub use state::{Resume, Status};
