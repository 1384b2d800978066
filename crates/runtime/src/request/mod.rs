//! Request and reply. A request is an event with a deadline and an address for its reply.

mod call;
mod channel;
mod contract;
mod responder;
mod wire;

pub use call::Call;
pub(crate) use channel::ReplyChannel;
pub use contract::{Answer, Request, RequestError};
pub(crate) use responder::{report_failure, respond};
pub(crate) use wire::{reply_topic, reply_topic_of};
