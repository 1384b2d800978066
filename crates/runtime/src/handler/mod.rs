//! What a handler takes and gives.

mod batch;
mod context;
mod error;

pub use batch::{Batch, BatchResult};
pub(crate) use context::{CURRENT, Origin, Received, caused_by_current};
pub use context::{Context, Incoming};
pub use error::{HandlerError, HandlerResult, ResultExt};
