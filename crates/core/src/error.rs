use std::fmt;
use std::sync::Arc;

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
    /// Any other refusal.
    Other,
}

/// The error of every ferrybus operation. Its text says what was being done, and why it failed.
#[derive(Clone)]
pub struct Error(Arc<(ErrorKind, String)>);

impl Error {
    /// Makes an error. The text must hold no credentials.
    pub fn new(kind: ErrorKind, text: impl Into<String>) -> Self {
        Self(Arc::new((kind, text.into())))
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.0
    }

    /// Whether the same call may succeed later, unchanged.
    pub fn is_temporary(&self) -> bool {
        use ErrorKind::{EarlierSendFailed, Overloaded, Timeout, Unavailable};
        matches!(self.kind(), Unavailable | Timeout | Overloaded | EarlierSendFailed)
    }

    /// Puts what was being done in front of the text.
    #[must_use]
    pub fn context(self, doing: impl fmt::Display) -> Self {
        Self::new(self.kind(), format!("{doing}: {self}"))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.1)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self} ({:?})", self.kind())
    }
}

impl std::error::Error for Error {}
