//! What a handler takes and returns.

mod batch;
mod context;
mod error;
mod extensions;
mod function;

pub use batch::{Batch, BatchResult};
pub(crate) use context::{CURRENT, Origin, Received, current};
pub use context::{Context, Incoming, caused_by_current, context_for_test};
pub use error::{HandlerError, HandlerResult, ResultExt};
pub use function::Handler;
