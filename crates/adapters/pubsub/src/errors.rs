//! The clients' errors as ferrybus errors.

use std::sync::Arc;
use std::time::Duration;

use ferrybus_core::{Error, ErrorKind};
use google_cloud_gax::error::rpc::Code;

pub(crate) const REQUEST_TIMEOUT: Duration = Duration::from_secs(8);

pub(crate) fn silence() -> Error {
    Error::new(ErrorKind::Timeout, format!("Pub/Sub: no answer within {REQUEST_TIMEOUT:?}"))
}

pub(crate) fn unusable(cause: impl std::error::Error + Send + Sync + 'static) -> Error {
    Error::new(ErrorKind::Config, format!("Pub/Sub: {}", Error::describe(&cause)))
        .with_source(cause)
}

/// The cause is not kept as the source, since its `Debug` can show a token service's raw response.
pub(crate) fn no_credentials(cause: &(dyn std::error::Error + 'static)) -> Error {
    Error::new(ErrorKind::Denied, format!("no Google credentials: {}", Error::describe(cause)))
}

/// The messages of one publish share their error.
pub(crate) fn failed(cause: impl Into<Arc<google_cloud_pubsub::Error>>) -> Error {
    let cause = cause.into();
    if let Some(status) = cause.status() {
        // This copy has none of the response's headers.
        let source = google_cloud_pubsub::Error::service(status.clone());
        return refused(status.code, &status.message).with_source(source);
    }
    let kind = if cause.is_binding() { ErrorKind::Config } else { ErrorKind::Unavailable };
    let error = Error::new(kind, format!("Pub/Sub: {}", Error::describe(&cause)));
    // A raw response may repeat a token.
    let has_response = cause.is_authentication()
        || cause.http_payload().is_some()
        || cause.http_headers().is_some_and(|headers| !headers.is_empty());
    match Arc::try_unwrap(cause) {
        _ if has_response => error,
        Ok(cause) => error.with_source(cause),
        Err(shared) => error.with_source(shared),
    }
}

pub(crate) fn refused(code: Code, text: &str) -> Error {
    let kind = match code {
        Code::NotFound => ErrorKind::NotFound,
        Code::AlreadyExists => ErrorKind::Conflict,
        Code::PermissionDenied | Code::Unauthenticated => ErrorKind::Denied,
        Code::InvalidArgument if says_too_large(text) => ErrorKind::TooLarge,
        Code::InvalidArgument | Code::FailedPrecondition | Code::Unimplemented => ErrorKind::Other,
        _ => ErrorKind::Unavailable,
    };
    Error::new(kind, format!("Pub/Sub: {}: {text}", code.name()))
}

/// Pub/Sub has one code for every invalid argument, so only the text tells that a message is too large.
fn says_too_large(text: &str) -> bool {
    text.contains("too large") || text.contains("exceeds")
}
