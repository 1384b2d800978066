use std::convert::Infallible;
use std::fmt;

use ferrybus_core::Error;

/// A stream was not at the version that its writer expected. Nothing was written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Conflict {
    /// The writer's version.
    pub expected: u64,
    /// The stream's, just afterwards.
    pub actual: u64,
}

/// Why events were not appended. `E` is the aggregate's own error.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum WriteError<E = Infallible> {
    /// The aggregate refused the command.
    Refused(E),
    /// Another writer came first.
    Conflict(Conflict),
    /// The database or a projection failed, or an event cannot be stored or read. A transaction
    /// of your own must be rolled back.
    Store(Error),
}

impl<E> From<Error> for WriteError<E> {
    fn from(error: Error) -> Self {
        Self::Store(error)
    }
}

impl<E: fmt::Display> fmt::Display for WriteError<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Refused(reason) => reason.fmt(f),
            Self::Conflict(Conflict { expected, actual }) => {
                write!(f, "the stream is at version {actual}, and {expected} was expected")
            }
            Self::Store(error) => error.fmt(f),
        }
    }
}

impl<E: fmt::Debug + fmt::Display> std::error::Error for WriteError<E> {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match self {
            Self::Store(error) => Some(error),
            _ => None,
        }
    }
}
