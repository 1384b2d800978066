use std::fmt;
use std::sync::Arc;

/// A chain of sources can be a circle.
const LONGEST_CHAIN: usize = 17;

/// The result of a ferrybus operation.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Any error, as codecs and middleware return it.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// What went wrong, for code to act on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A URL, name or setting is wrong, or the broker cannot honour it.
    Config,
    /// The topic exists with the other ordering.
    OrderMismatch,
    /// The topic, group or dead letter does not exist.
    NotFound,
    /// The topic has no group, so the message would vanish.
    NoGroup,
    /// The message cannot be sent as it is, or cannot be encoded.
    InvalidMessage,
    /// The message is over a size limit.
    TooLarge,
    /// The message was not sent, because an earlier one of its key failed.
    EarlierSendFailed,
    /// Too many messages are waiting to be sent, or a group's queue is full.
    Overloaded,
    /// The broker cannot be reached, or cannot do the work just now.
    Unavailable,
    /// The broker did not answer in time. The outcome is unknown.
    Timeout,
    /// The broker refused the credentials or the permission.
    Denied,
    /// Someone else acted on it first.
    Conflict,
    /// Stored data is damaged, or was written by a newer release.
    Format,
    /// The bus is closed.
    Closed,
    /// The adapter does not implement the operation.
    Unsupported,
    /// Any other refusal.
    Other,
}

/// The error of every ferrybus operation. Its text says what was being done, and why it failed.
///
/// The text is complete. [`source`](std::error::Error::source) returns the client library's own
/// error, if there was one, for code that needs a detail such as an SQLSTATE.
#[derive(Clone)]
pub struct Error(Arc<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    text: String,
    source: Option<Arc<dyn std::error::Error + Send + Sync>>,
}

impl Error {
    /// Makes an error. The text must hold no credentials.
    pub fn new(kind: ErrorKind, text: impl Into<String>) -> Self {
        Self(Arc::new(Details { kind, text: text.into(), source: None }))
    }

    /// Keeps the error that caused this one. It must hold no credentials either.
    #[must_use]
    pub fn with_source(mut self, source: impl Into<BoxError>) -> Self {
        Arc::make_mut(&mut self.0).source = Some(source.into().into());
        self
    }

    /// Changes the kind, and keeps the text and the source.
    #[must_use]
    pub fn with_kind(mut self, kind: ErrorKind) -> Self {
        Arc::make_mut(&mut self.0).kind = kind;
        self
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Whether the same call may succeed later, unchanged.
    pub fn is_temporary(&self) -> bool {
        use ErrorKind::{EarlierSendFailed, Overloaded, Timeout, Unavailable};
        matches!(self.kind(), Unavailable | Timeout | Overloaded | EarlierSendFailed)
    }

    /// Puts what was being done in front of the text.
    #[must_use]
    pub fn context(mut self, doing: impl fmt::Display) -> Self {
        let text = format!("{doing}: {self}");
        Arc::make_mut(&mut self.0).text = text;
        self
    }

    /// The text of any error, followed by that of each of its sources. It ends at an error of
    /// ferrybus, whose text already has its causes.
    pub fn describe(error: &(dyn std::error::Error + 'static)) -> String {
        let chain = std::iter::successors(Some(error), |error| {
            if error.is::<Self>() { None } else { error.source() }
        });
        let mut texts = Vec::from_iter(chain.take(LONGEST_CHAIN).map(ToString::to_string));
        // Some libraries repeat their source's text in their own.
        texts.dedup_by(|cause, outer| outer == cause || outer.ends_with(&format!(": {cause}")));
        texts.join(": ")
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.text)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self} ({:?})", self.kind())
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.source.as_deref().map(|source| source as _)
    }
}

#[cfg(test)]
mod tests {
    use std::error::Error as _;
    use std::io;

    use super::*;

    #[test]
    fn the_source_outlives_a_context_and_is_described_once() {
        let error = Error::new(ErrorKind::Other, "SQL: refused")
            .with_source(io::Error::new(io::ErrorKind::ConnectionRefused, "refused"))
            .context("cannot connect")
            .with_kind(ErrorKind::Unavailable);
        let source = error.source().and_then(|source| source.downcast_ref::<io::Error>());
        assert_eq!(source.map(io::Error::kind), Some(io::ErrorKind::ConnectionRefused));
        assert_eq!(Error::describe(&error), "cannot connect: SQL: refused");
        assert!(error.is_temporary());
    }
}
