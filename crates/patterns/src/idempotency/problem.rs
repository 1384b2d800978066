//! Refusals, as problem details (RFC 9457).

use bytes::Bytes;
use http::header::{CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderValue, Response, StatusCode};

const DOCUMENTATION: &str =
    "https://datatracker.ietf.org/doc/draft-ietf-httpapi-idempotency-key-header/";

pub(crate) struct Problem(pub StatusCode, pub String);

impl Problem {
    pub fn new(status: StatusCode, title: &str) -> Self {
        Self(status, title.to_owned())
    }

    pub fn into_response(self) -> Response<Bytes> {
        let Self(status, title) = self;
        let body =
            serde_json::json!({"type": DOCUMENTATION, "status": status.as_u16(), "title": title});
        let mut response = Response::new(body.to_string().into());
        *response.status_mut() = status;
        response
            .headers_mut()
            .insert(CONTENT_TYPE, HeaderValue::from_static("application/problem+json"));
        if matches!(status, StatusCode::CONFLICT | StatusCode::SERVICE_UNAVAILABLE) {
            response.headers_mut().insert(RETRY_AFTER, HeaderValue::from_static("1"));
        }
        response
    }
}

/// The cause goes to the log, since the client has no business with it.
impl From<ferrybus_core::Error> for Problem {
    fn from(error: ferrybus_core::Error) -> Self {
        tracing::error!(%error, "cannot look up an idempotency key");
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "The Idempotency-Key cannot be checked just now")
    }
}
