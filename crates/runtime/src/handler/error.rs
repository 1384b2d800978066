use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use ferrybus_core::{BoxError, Error, FailureKind, RetryPolicy};

/// A chain of sources can be a circle.
const LONGEST_CHAIN: usize = 64;

/// What a handler returns. An `async fn` may return `anyhow::Result<()>` instead.
pub type HandlerResult = Result<(), HandlerError>;

/// Why a handler failed, and what should happen next. `?` turns any error into one that is retried.
///
/// It converts to `anyhow::Error` and back, and keeps its meaning on the way:
///
/// ```
/// use anyhow::Context as _;
/// use ferrybus::{FailureKind, HandlerError, ResultExt};
///
/// fn cents(text: &str) -> anyhow::Result<u64> {
///     Ok(text.parse().permanent()?)
/// }
///
/// let error = HandlerError::from(cents("1,5").context("bad amount").unwrap_err());
/// assert_eq!(error.kind(), FailureKind::Permanent);
/// assert_eq!(error.to_string(), "bad amount: invalid digit found in string");
/// ```
#[derive(Clone, Debug)]
pub struct HandlerError(Failure);

/// A [`HandlerError`] as a standard error, so that it can pass through middleware. `HandlerError`
/// cannot be one itself, or `?` could not convert every other error into it.
#[derive(Clone, Debug)]
struct Failure {
    verdict: Verdict,
    cause: Arc<dyn std::error::Error + Send + Sync>,
}

/// What is to happen next. It is a failure's source, since `anyhow` hides the type of the error
/// that it wraps, and shows only the types of that error's sources.
#[derive(Clone, Copy, Debug)]
struct Verdict {
    kind: FailureKind,
    delay: Option<Duration>,
    is_unavailable: bool,
}

impl Verdict {
    const RETRY: Self = Self { kind: FailureKind::Transient, delay: None, is_unavailable: false };

    fn find(error: &(dyn std::error::Error + 'static)) -> Option<Self> {
        let chain = std::iter::successors(Some(error), |error| error.source());
        chain.take(LONGEST_CHAIN).find_map(|error| error.downcast_ref().copied())
    }

    fn on(self, cause: impl Into<HandlerError>) -> HandlerError {
        HandlerError(Failure { verdict: self, cause: cause.into().0.cause })
    }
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
        Verdict { delay: Some(delay.min(RetryPolicy::LONGEST_DELAY)), ..Verdict::RETRY }.on(cause)
    }

    /// A failure that is not the message's: something that the handler depends on is down. It uses
    /// no attempt, so the message is tried again until it has another result. If nothing else
    /// succeeds meanwhile, the consumer pauses.
    pub fn unavailable(cause: impl Into<HandlerError>) -> Self {
        Verdict { is_unavailable: true, ..Verdict::RETRY }.on(cause)
    }

    /// A failure of the kind `Timeout`, for a handler that keeps a deadline of its own. It is retried.
    pub fn timeout(cause: impl Into<HandlerError>) -> Self {
        Self::of_kind(FailureKind::Timeout, cause)
    }

    pub(crate) fn of_kind(kind: FailureKind, cause: impl Into<HandlerError>) -> Self {
        Verdict { kind, ..Verdict::RETRY }.on(cause)
    }

    /// Whether it is [`unavailable`](Self::unavailable). Its kind is then `Transient`.
    pub fn is_unavailable(&self) -> bool {
        self.0.verdict.is_unavailable
    }

    /// Whether an outage could explain it. A handler that chose a delay has judged the message itself.
    pub(crate) fn may_be_an_outage(&self) -> bool {
        matches!(self.kind(), FailureKind::Transient | FailureKind::Timeout)
            && self.0.verdict.delay.is_none()
    }

    /// How the attempt failed.
    pub fn kind(&self) -> FailureKind {
        self.0.verdict.kind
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
            .map(|backoff| self.0.verdict.delay.unwrap_or(backoff))
    }
}

impl<E: Into<BoxError>> From<E> for HandlerError {
    fn from(cause: E) -> Self {
        Self(match cause.into().downcast::<Failure>() {
            Ok(failure) => *failure,
            Err(cause) => Failure {
                verdict: Verdict::find(&*cause).unwrap_or(Verdict::RETRY),
                cause: cause.into(),
            },
        })
    }
}

impl From<HandlerError> for anyhow::Error {
    fn from(error: HandlerError) -> Self {
        Self::new(error.0)
    }
}

impl fmt::Display for HandlerError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = Error::describe(&*self.cause);
        // A failure record has a field for the verdict, so its reason leaves that out.
        let ending = Verdict::find(&*self.cause).map(|verdict| format!(": {verdict}"));
        f.write_str(ending.and_then(|ending| text.strip_suffix(&ending)).unwrap_or(&text))
    }
}

impl std::error::Error for Failure {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(&self.verdict)
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.delay {
            Some(delay) => write!(f, "[retry after {delay:?}]"),
            None if self.is_unavailable => f.write_str("[unavailable]"),
            None => write!(f, "[{}]", self.kind),
        }
    }
}

impl std::error::Error for Verdict {}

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
