//! The SDK's errors in our terms.

use aws_sdk_sqs::config::http::HttpResponse;
use aws_sdk_sqs::error::{BuildError, ErrorMetadata, ProvideErrorMetadata, SdkError};
use ferrybus_adapter_kit::found;
use ferrybus_core::{Error, ErrorKind, Result};

/// Whether a question about something that does not exist shows that AWS knows the caller.
pub fn answered<T, E>(answer: Result<T, SdkError<E, HttpResponse>>) -> Result<()>
where
    E: ProvideErrorMetadata + std::error::Error + Send + Sync + 'static,
{
    match answer {
        // Only a caller whose credentials are good is told that it has no permission.
        Err(cause) if cause.code().is_some_and(|code| code.starts_with("AccessDenied")) => Ok(()),
        answer => found(answer.map_err(failed)).map(drop),
    }
}

/// For a request.
pub fn failed<E>(cause: SdkError<E, HttpResponse>) -> Error
where
    E: ProvideErrorMetadata + std::error::Error + Send + Sync + 'static,
{
    let is_our_fault = cause.raw_response().is_some_and(|reply| reply.status().is_client_error());
    let error = match (cause.code(), &cause) {
        (Some(code), _) => refused(code, cause.message(), is_our_fault),
        (None, SdkError::ConstructionFailure(_)) => {
            Error::new(ErrorKind::Config, Error::describe(&cause))
        }
        (None, _) => {
            Error::new(ErrorKind::Unavailable, format!("AWS: {}", Error::describe(&cause)))
        }
    };
    if let Some(code) = cause.code().filter(|code| repeats_the_request(code)) {
        return error.with_source(ErrorMetadata::builder().code(code).build());
    }
    // A failure to refresh the credentials comes this way, and may hold a token service's raw response.
    if matches!(&cause, SdkError::DispatchFailure(failure) if !failure.is_io() && !failure.is_timeout())
    {
        return error;
    }
    // The `SdkError` itself is not kept, since its `Debug` shows the raw response.
    match cause.into_source() {
        Ok(source) => error.with_source(source),
        Err(_) => error,
    }
}

/// For a request that lacks a required part.
pub fn unbuilt(cause: BuildError) -> Error {
    Error::new(ErrorKind::Other, cause.to_string()).with_source(cause)
}

/// Whether the message with this code has the request as it was signed, with the session token.
fn repeats_the_request(code: &str) -> bool {
    code.contains("Signature")
}

/// SQS and SNS report an expired receipt and an oversized message under their general codes for an
/// invalid parameter, so only the text tells those from other mistakes.
fn kind_in_text(text: &str) -> Option<ErrorKind> {
    if text.contains("ReceiptHandle") {
        Some(ErrorKind::Conflict)
    } else if text.contains("must be shorter") || text.contains("too long") {
        Some(ErrorKind::TooLarge)
    } else {
        None
    }
}

/// For a whole request, or one entry of a batch.
pub fn refused(code: &str, text: Option<&str>, is_our_fault: bool) -> Error {
    let (code, text) =
        (code.trim_start_matches("AWS.SimpleQueueService."), text.unwrap_or_default());
    let has = |words: &[&str]| words.iter().any(|word| code.contains(word));
    let kind_in_text = kind_in_text(text);
    let kind = if has(&[
        "Throttl",
        "OverLimit",
        "LimitExceeded",
        "ThroughputExceeded",
        "QueueDeletedRecently",
        "Expired",
        "ConcurrentAccess",
    ]) {
        ErrorKind::Unavailable
    } else if has(&[
        "AccessDenied",
        "Authorization",
        "ClientTokenId",
        "Signature",
        "UnrecognizedClient",
    ]) {
        ErrorKind::Denied
    } else if matches!(
        code,
        "NonExistentQueue" | "QueueDoesNotExist" | "NotFound" | "ResourceNotFoundException"
    ) {
        ErrorKind::NotFound
    } else if has(&[
        "ReceiptHandle",
        "MessageNotInflight",
        "ResourceInUse",
        "ConditionalCheckFailed",
    ]) || kind_in_text == Some(ErrorKind::Conflict)
    {
        ErrorKind::Conflict
    } else if has(&["TooLong"]) || kind_in_text == Some(ErrorKind::TooLarge) {
        ErrorKind::TooLarge
    } else if has(&["InvalidMessageContents"]) {
        ErrorKind::InvalidMessage
    } else if is_our_fault {
        ErrorKind::Other
    } else {
        ErrorKind::Unavailable
    };
    let text =
        if repeats_the_request(code) { "the secret key or the clock is wrong" } else { text };
    Error::new(kind, format!("AWS: {code}: {text}"))
}
