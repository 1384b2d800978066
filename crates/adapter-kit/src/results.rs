//! Errors that a caller expects, as options.

use ferrybus_core::{ErrorKind, Result};

/// Turns `NotFound` into `None`.
pub fn found<T>(result: Result<T>) -> Result<Option<T>> {
    unless(ErrorKind::NotFound, result)
}

/// Turns `Denied` into `None`, for a check that someone with no admin rights must do without.
pub fn permitted<T>(result: Result<T>) -> Result<Option<T>> {
    unless(ErrorKind::Denied, result)
}

/// Turns this kind of error into `None`.
pub fn unless<T>(kind: ErrorKind, result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.kind() == kind => Ok(None),
        result => result.map(Some),
    }
}
