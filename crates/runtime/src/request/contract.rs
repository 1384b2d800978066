use std::fmt;

use ferrybus_core::{Error, IntegrationEvent};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::HandlerError;

/// An event whose sender waits for a reply. Send it with [`Bus::request`](crate::Bus::request), and
/// answer it with [`Consumer::on_request`](crate::Consumer::on_request). Both answers travel as JSON.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a request",
    note = "write `impl ferrybus::Request for {Self} {{ type Reply = ...; type Error = ...; }}`"
)]
pub trait Request: IntegrationEvent {
    /// What the responder answers.
    type Reply: Serialize + DeserializeOwned + Send;
    /// What it answers when it will not, or cannot, do what is asked.
    type Error: Serialize + DeserializeOwned + Send;
}

/// What a responder returns. `Ok(Ok(reply))` and `Ok(Err(error))` both go to the caller. The outer
/// `Err` is a failure of the handler, which is retried as any other is, but never after the deadline.
pub type Answer<R> = Result<Result<<R as Request>::Reply, <R as Request>::Error>, HandlerError>;

/// Why a request has no reply. `E` is its [`Request::Error`].
///
/// After `Timeout` or `Failed` it **may have taken effect**, so repeat it only if it is idempotent.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum RequestError<E> {
    /// The responder answered with its error.
    Refused(E),
    /// The broker has not stored it, so it is safe to repeat. The kind is `NoGroup` if nothing
    /// consumes its topic.
    NotSent(Error),
    /// No reply came in time. No handler starts on it from now on, if the clocks agree.
    Timeout(Error),
    /// It was dead-lettered, its reply cannot be read, or its sending failed halfway.
    Failed(Error),
}

impl<E: fmt::Debug> fmt::Display for RequestError<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Refused(error) => write!(f, "the responder refused the request: {error:?}"),
            Self::NotSent(error) | Self::Timeout(error) | Self::Failed(error) => error.fmt(f),
        }
    }
}

impl<E: fmt::Debug> std::error::Error for RequestError<E> {}
