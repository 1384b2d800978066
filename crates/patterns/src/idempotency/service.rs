//! What becomes of one request.

use std::task::{Context, Poll};

use axum::extract::OriginalUri;
use bytes::Bytes;
use ferrybus_core::BoxError;
use ferrybus_database::Database;
use futures_util::future::BoxFuture;
use http::request::Parts;
use http::{Method, Request, StatusCode};
use http_body::Body;
use http_body_util::{BodyExt, Either, Full, LengthLimitError, Limited};
use sha2::{Digest, Sha256};
use tokio::time::{Instant, timeout_at};
use tower::{Layer, Service};

use super::claim::Taken;
use super::problem::Problem;
use super::{Claim, IdempotencyLayer, ResponseBody};

const HEADER: &str = "idempotency-key";
const MOST_KEY_BYTES: usize = 255;

/// A body that was passed on, or one that was read whole.
type Passed<B> = Either<B, Full<Bytes>>;

/// The service that [`IdempotencyLayer`] makes.
#[derive(Debug)]
pub struct Idempotency<S, DB: Database> {
    inner: S,
    layer: IdempotencyLayer<DB>,
}

impl<S: Clone, DB: Database> Clone for Idempotency<S, DB> {
    fn clone(&self) -> Self {
        self.layer.layer(self.inner.clone())
    }
}

impl<S, DB: Database> Layer<S> for IdempotencyLayer<DB> {
    type Service = Idempotency<S, DB>;

    fn layer(&self, inner: S) -> Self::Service {
        Idempotency { inner, layer: self.clone() }
    }
}

/// The draft asks for a quoted string, and most clients send a bare one.
fn key_of(parts: &Parts) -> Option<&str> {
    let mut given = parts.headers.get_all(HEADER).iter();
    let text = given.next().filter(|_| given.next().is_none())?.to_str().ok()?;
    let key = match text.strip_prefix('"') {
        Some(rest) => rest.strip_suffix('"')?,
        None => text,
    };
    (1..=MOST_KEY_BYTES).contains(&key.len()).then_some(key)
}

fn hash(parts: &[&[u8]]) -> [u8; 32] {
    let add = |hash: Sha256, part: &&[u8]| {
        hash.chain_update((part.len() as u64).to_be_bytes()).chain_update(part)
    };
    parts.iter().fold(Sha256::new(), add).finalize().into()
}

impl<DB: Database> IdempotencyLayer<DB> {
    fn applies_to<B>(&self, request: &Request<B>) -> bool {
        matches!(*request.method(), Method::POST | Method::PATCH)
            && (self.settings.is_required || request.headers().contains_key(HEADER))
    }

    async fn admit<B: Body<Error: Into<BoxError>>>(
        &self,
        parts: &Parts,
        body: B,
    ) -> Result<(Taken, Bytes), Problem> {
        let (settings, limit) = (&self.settings, self.settings.max_body_bytes);
        let client = (settings.client)(parts)
            .ok_or_else(|| Problem::new(StatusCode::UNAUTHORIZED, "The client is not known"))?;
        let key = key_of(parts).ok_or_else(|| {
            Problem(StatusCode::BAD_REQUEST, format!("The request needs one Idempotency-Key of 1 to {MOST_KEY_BYTES} ASCII characters"))
        })?;
        let body = Limited::new(body, limit).collect().await.map_err(|cause| match cause
            .is::<LengthLimitError>(
        ) {
            true => {
                Problem(StatusCode::PAYLOAD_TOO_LARGE, format!("The body may have {limit} bytes"))
            }
            false => Problem::new(StatusCode::BAD_REQUEST, "The body could not be read"),
        })?;
        let body = body.to_bytes();
        // axum's `nest` takes the start of the path out of the request's own URI.
        let uri = parts.extensions.get::<OriginalUri>().map_or(&parts.uri, |original| &original.0);
        let target = uri.path_and_query().map_or("", |target| target.as_str());
        let fingerprint = hash(&[parts.method.as_str().as_bytes(), target.as_bytes(), &body]);
        settings.sweeper.nudge(&self.connections);
        let id = hash(&[client.as_bytes(), key.as_bytes()]);
        Ok((Claim::take(&self.connections, settings, id, fingerprint).await?, body))
    }
}

impl<S, DB, In, Out> Service<Request<In>> for Idempotency<S, DB>
where
    DB: Database,
    S: Service<Request<Passed<In>>, Response = http::Response<Out>, Future: Send, Error: Send>
        + Clone
        + Send
        + 'static,
    In: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    Out: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Response = http::Response<ResponseBody<Out>>;
    type Error = S::Error;
    type Future = BoxFuture<'static, Result<Self::Response, S::Error>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        // This is the clone that was made ready.
        let spare = self.clone();
        let Self { mut inner, layer } = std::mem::replace(self, spare);
        if !layer.applies_to(&request) {
            let passing = inner.call(request.map(Either::Left));
            return Box::pin(async move { Ok(passing.await?.map(ResponseBody::unread)) });
        }
        let refuse = |problem: Problem| Ok(problem.into_response().map(ResponseBody::whole));
        let serving: Self::Future = Box::pin(async move {
            let ((mut parts, body), connections) = (request.into_parts(), &layer.connections);
            let (claim, body) = match layer.admit(&parts, body).await {
                Ok((Taken::Ours(claim), body)) => (claim, body),
                Ok((Taken::Answered(response), _)) => return Ok(response.map(ResponseBody::whole)),
                Err(problem) => return refuse(problem),
            };
            parts.extensions.insert(claim.clone());
            let deadline = Instant::now() + layer.settings.timeout;
            let handling = inner.call(Request::from_parts(parts, Either::Right(Full::new(body))));
            let finishing = async {
                // The handler is dropped here, so its transaction has ended before the key is freed.
                let handled = timeout_at(deadline, handling).await;
                let Ok(response) = handled else {
                    tracing::error!(timeout = ?layer.settings.timeout, "a request's handler was cancelled");
                    claim.free_key(connections).await;
                    return refuse(Problem::new(
                        StatusCode::GATEWAY_TIMEOUT,
                        "The request took too long",
                    ));
                };
                Ok(claim.finish(connections, response?, deadline).await)
            };
            tokio::select! {
                response = finishing => response,
                never = claim.renew(connections) => match never {},
            }
        });
        Box::pin(async move {
            // A client that hangs up must not stop the handler halfway, since it will ask again.
            tokio::spawn(serving).await.unwrap_or_else(|cause| {
                tracing::error!(%cause, "a request's outcome is unknown, so its key stays busy for one lease");
                refuse(Problem::new(StatusCode::INTERNAL_SERVER_ERROR, "The request failed"))
            })
        })
    }
}
