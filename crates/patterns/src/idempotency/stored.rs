//! What is kept of a response.

use bytes::Bytes;
use ferrybus_core::{Error, ErrorKind, Headers, Result};
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, SET_COOKIE, TRANSFER_ENCODING};
use http::response::Parts;
use http::{HeaderName, HeaderValue, Response, StatusCode};

const BODY_OMITTED: &str = "idempotent-body-omitted";

/// Whether the status says that the request was turned away, and should be sent again later. A 408
/// does not, since a timeout layer answers so when it has cancelled a handler halfway.
pub(super) fn asks_for_a_retry(status: StatusCode) -> bool {
    matches!(status.as_u16(), 425 | 429 | 503)
}

/// A cookie is a credential, so it is neither stored nor replayed.
pub(super) fn headers_to_store(parts: &Parts, has_body: bool) -> Headers {
    let of_the_body = [CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, TRANSFER_ENCODING];
    let is_kept =
        |name: &HeaderName| name != SET_COOKIE && (has_body || !of_the_body.contains(name));
    let kept = parts.headers.iter().filter(|(name, _)| is_kept(name));
    let mark = (!has_body).then_some((BODY_OMITTED, Some(&b"true"[..])));
    kept.map(|(name, value)| (name.as_str(), Some(value.as_bytes()))).chain(mark).collect()
}

pub(super) fn replay(status: i64, headers: Vec<u8>, body: Vec<u8>) -> Result<Response<Bytes>> {
    let mut response = Response::new(body.into());
    let damaged = || Error::new(ErrorKind::Format, "a stored response is damaged");
    *response.status_mut() = StatusCode::from_u16(status as u16).map_err(|_| damaged())?;
    for (name, value) in Headers::from_packed(headers)?.iter() {
        let value = HeaderValue::from_bytes(value.unwrap_or_default()).ok();
        let (name, value) = name.parse::<HeaderName>().ok().zip(value).ok_or_else(damaged)?;
        response.headers_mut().append(name, value);
    }
    // A row of schema 1 may have one.
    response.headers_mut().remove(SET_COOKIE);
    response.headers_mut().insert("idempotent-replayed", HeaderValue::from_static("true"));
    Ok(response)
}
