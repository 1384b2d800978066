use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use ferrybus_core::{BoxError, Error, FailureKind, RetryPolicy};

/// What a handler gives back.
pub type HandlerResult = Result<(), HandlerError>;

/// Why a handler failed, and what should happen next. `?` turns any error into one that is retried.
#[derive(Clone, Debug)]
pub struct HandlerError(Failure);

/// A [`HandlerError`] as a standard error, so that it can pass through middleware. `HandlerError`
/// cannot be one itself, or `?` could not convert every other error into it.
#[derive(Clone, Debug)]
struct Failure {
    kind: FailureKind,
    delay: Option<Duration>,
    is_unavailable: bool,
    cause: Arc<dyn std::error::Error + Send + Sync>,
}

impl HandlerError {
    /// A failure that is retried, as the consumer's [`RetryPolicy`] says.
    pub fn transient(cause: impl Into<HandlerError>) -> Self {
        Self::of_kind(FailureKind::Transient, cause)
    }

    /// A failure that no retry can fix. The message is dead-lettered at once.
    pub fn permanent(cause: impl Into<HandlerError>) -> Self {
        Self::of_kind(FailureKind::Permanent, cause)
    }

    /// A failure that is retried after this delay, in place of the policy's. It still uses an attempt.
    pub fn retry_after(delay: Duration, cause: impl Into<HandlerError>) -> Self {
        Self(Failure {
            delay: Some(delay.min(RetryPolicy::LONGEST_DELAY)),
            ..Self::transient(cause).0
        })
    }

    /// A failure that is not the message's: something that the handler depends on is down. It uses
    /// no attempt, so the message is tried again until it has another result. If nothing else
    /// succeeds meanwhile, the consumer pauses.
    pub fn unavailable(cause: impl Into<HandlerError>) -> Self {
        Self(Failure { is_unavailable: true, ..Self::transient(cause).0 })
    }

    pub(crate) fn of_kind(kind: FailureKind, cause: impl Into<HandlerError>) -> Self {
        Self(Failure { kind, delay: None, is_unavailable: false, cause: cause.into().0.cause })
    }

    /// Whether it is [`unavailable`](Self::unavailable). Its kind is then `Transient`.
    pub fn is_unavailable(&self) -> bool {
        self.0.is_unavailable
    }

    /// Whether an outage could explain it. A handler that chose a delay has judged the message itself.
    pub(crate) fn may_be_an_outage(&self) -> bool {
        matches!(self.kind(), FailureKind::Transient | FailureKind::Timeout)
            && self.0.delay.is_none()
    }

    /// How the attempt failed.
    pub fn kind(&self) -> FailureKind {
        self.0.kind
    }

    /// The error that the handler met.
    pub fn cause(&self) -> &(dyn std::error::Error + Send + Sync + 'static) {
        &*self.0.cause
    }

    /// For middleware to return. `HandlerError::from` turns it back, with its kind and delay.
    pub fn into_boxed(self) -> BoxError {
        Box::new(self.0)
    }

    /// The wait before the next attempt, or `None` if the message is to be dead-lettered.
    pub(crate) fn next_delay(&self, policy: &RetryPolicy, failures: u32) -> Option<Duration> {
        let may_pass = matches!(
            self.kind(),
            FailureKind::Transient | FailureKind::Panic | FailureKind::Timeout
        );
        policy
            .delay_after(failures)
            .filter(|_| may_pass)
            .map(|backoff| self.0.delay.unwrap_or(backoff))
    }
}

impl<E: Into<BoxError>> From<E> for HandlerError {
    fn from(cause: E) -> Self {
        Self(match cause.into().downcast::<Failure>() {
            Ok(failure) => *failure,
            Err(cause) => Failure {
                kind: FailureKind::Transient,
                delay: None,
                is_unavailable: false,
                cause: cause.into(),
            },
        })
    }
}

impl fmt::Display for HandlerError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&Error::describe(&*self.cause))
    }
}

impl std::error::Error for Failure {}

/// Says in one call what an error means: `parse(&text).permanent()?`.
pub trait ResultExt<T>: sealed::Sealed {
    /// See [`HandlerError::permanent`].
    fn permanent(self) -> Result<T, HandlerError>;

    /// See [`HandlerError::retry_after`].
    fn retry_after(self, delay: Duration) -> Result<T, HandlerError>;

    /// See [`HandlerError::unavailable`].
    fn unavailable(self) -> Result<T, HandlerError>;
}

impl<T, E: Into<HandlerError>> ResultExt<T> for Result<T, E> {
    fn permanent(self) -> Result<T, HandlerError> {
        self.map_err(HandlerError::permanent)
    }

    fn retry_after(self, delay: Duration) -> Result<T, HandlerError> {
        self.map_err(|cause| HandlerError::retry_after(delay, cause))
    }

    fn unavailable(self) -> Result<T, HandlerError> {
        self.map_err(HandlerError::unavailable)
    }
}

mod sealed {
    pub trait Sealed {}
    impl<T, E> Sealed for Result<T, E> {}
}
