//! One request's hold on its key.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use ferrybus_core::{BoxError, Error, ErrorKind, Headers, Result};
use ferrybus_database::Database;
use ferrybus_database::internal::{Row, Statement, failed, millis};
use http::{HeaderName, HeaderValue, StatusCode};
use http_body::Body;
use http_body_util::{BodyExt, Full, Limited};
use sqlx::{Pool, Transaction};
use tokio::time::Instant;

use crate::problem::Problem;
use crate::{Response, Settings};

/// A key is free if it is new, if it has expired, or if the server that had it died with no response.
const TAKE: &str = "INSERT INTO ferrybus_idempotency (id, fingerprint, owner, locked_until, expires_at)
    VALUES ($1, $2, $3, {now} + $4, {now} + $4 + $5)
    ON CONFLICT (id) DO UPDATE SET fingerprint = excluded.fingerprint, owner = excluded.owner,
        locked_until = excluded.locked_until, expires_at = excluded.expires_at, status = NULL, headers = NULL, body = NULL
    WHERE ferrybus_idempotency.expires_at < {now} OR (ferrybus_idempotency.status IS NULL
        AND ferrybus_idempotency.locked_until < {now} AND ferrybus_idempotency.fingerprint = excluded.fingerprint)
    RETURNING owner";
const LOOK: &str =
    "SELECT fingerprint, status, headers, body FROM ferrybus_idempotency WHERE id = $1";
const RENEW: &str =
    "UPDATE ferrybus_idempotency SET locked_until = {now} + $3, expires_at = {now} + $3 + $4
    WHERE id = $1 AND owner = $2 AND status IS NULL";
const STORE: &str =
    "UPDATE ferrybus_idempotency SET status = $3, headers = $4, body = $5, expires_at = {now} + $6
    WHERE id = $1 AND owner = $2 AND status IS NULL RETURNING owner";
const RELEASE: &str =
    "DELETE FROM ferrybus_idempotency WHERE id = $1 AND owner = $2 AND status IS NULL";

/// The hold of the running request on its key. It is among the request's extensions.
#[derive(Clone, Debug)]
pub struct Claim {
    id: [u8; 32],
    owner: i64,
    lease: Duration,
    retention: Duration,
    max_body_bytes: usize,
    is_released: Arc<AtomicBool>,
}

pub(crate) enum Taken {
    Ours(Claim),
    Answered(Response),
}

pub(crate) async fn read_whole<B: Body<Error: Into<BoxError>>>(
    body: B,
    limit: usize,
) -> Result<Bytes, BoxError> {
    Ok(Limited::new(body, limit).collect().await?.to_bytes())
}

fn stored_response(row: &Row, status: i64) -> Result<Response> {
    let mut response = Response::new(row.bytes(3)?.unwrap_or_default().into());
    let damaged = || Error::new(ErrorKind::Format, "a stored response is damaged");
    *response.status_mut() = StatusCode::from_u16(status as u16).map_err(|_| damaged())?;
    for (name, value) in Headers::from_packed(row.bytes(2)?.unwrap_or_default())?.iter() {
        let header = name
            .parse::<HeaderName>()
            .ok()
            .zip(HeaderValue::from_bytes(value.unwrap_or_default()).ok());
        let (name, value) = header.ok_or_else(damaged)?;
        response.headers_mut().append(name, value);
    }
    response.headers_mut().insert("idempotent-replayed", HeaderValue::from_static("true"));
    Ok(response)
}

impl Claim {
    pub(crate) async fn take<DB: Database>(
        pool: &Pool<DB>,
        settings: &Settings,
        id: [u8; 32],
        fingerprint: [u8; 32],
    ) -> Result<Taken, Problem> {
        let Settings { lease, retention, max_body_bytes, .. } = *settings;
        let claim = Self {
            id,
            owner: fastrand::i64(..),
            lease,
            retention,
            max_body_bytes,
            is_released: Arc::default(),
        };
        let take = Statement::new(TAKE).bytes(&id[..]).bytes(&fingerprint[..]).number(claim.owner);
        if !take.number(millis(lease)).number(millis(retention)).run(pool).await?.is_empty() {
            return Ok(Taken::Ours(claim));
        }
        if let Some(row) = Statement::new(LOOK).bytes(&id[..]).run(pool).await?.first() {
            if row.bytes(0)?.as_deref() != Some(&fingerprint) {
                return Err(Problem::new(
                    StatusCode::UNPROCESSABLE_ENTITY,
                    "This Idempotency-Key was used for another request",
                ));
            } else if let Some(status) = row.optional_number(1)? {
                return Ok(Taken::Answered(stored_response(row, status)?));
            }
        }
        Err(Problem::new(
            StatusCode::CONFLICT,
            "A request with this Idempotency-Key is still running",
        ))
    }

    fn statement(&self, sql: &'static str) -> Statement {
        Statement::new(sql).bytes(&self.id[..]).number(self.owner)
    }

    /// Stores the response in the handler's transaction, and commits that. So the effects and the
    /// response are both there or both not, whenever the server dies. Return what it gives.
    ///
    /// It rolls back with a `Conflict` if a repeat has taken the key over.
    pub async fn commit<DB: Database, B: Body<Error: Into<BoxError>>>(
        &self,
        mut tx: Transaction<'_, DB>,
        response: http::Response<B>,
    ) -> Result<Response> {
        let (store, response) = self.storing(response).await?;
        // Up to here, a failure is sure to roll back.
        if store.on::<DB>(&mut tx).await.inspect_err(|_| self.release())?.is_empty() {
            return Err(Error::new(
                ErrorKind::Conflict,
                "another request has taken the Idempotency-Key over",
            ));
        }
        tx.commit().await.map_err(failed).map(|()| response)
    }

    /// Says that this request has had no effect. Its response is then not stored, and a repeat runs
    /// the handler again. It does nothing once [`commit`](Self::commit) has succeeded.
    pub fn release(&self) {
        self.is_released.store(true, Ordering::Relaxed);
    }

    async fn storing<B: Body<Error: Into<BoxError>>>(
        &self,
        response: http::Response<B>,
    ) -> Result<(Statement, Response)> {
        let (parts, body) = response.into_parts();
        let body = read_whole(body, self.max_body_bytes).await.map_err(|cause| {
            Error::new(
                ErrorKind::TooLarge,
                format!("cannot store a response within {} bytes: {cause}", self.max_body_bytes),
            )
        })?;
        let headers = Headers::from_iter(
            parts.headers.iter().map(|(name, value)| (name.as_str(), Some(value.as_bytes()))),
        );
        let store = self
            .statement(STORE)
            .number(i64::from(parts.status.as_u16()))
            .bytes(headers.as_packed());
        Ok((
            store.bytes(&body[..]).number(millis(self.retention)),
            Response::from_parts(parts, Full::new(body)),
        ))
    }

    /// Never ends.
    pub(crate) async fn renew<DB: Database>(&self, pool: &Pool<DB>) -> std::convert::Infallible {
        loop {
            tokio::time::sleep(self.lease / 3).await;
            let renewal =
                self.statement(RENEW).number(millis(self.lease)).number(millis(self.retention));
            if let Err(error) = renewal.run(pool).await {
                tracing::warn!(%error, "cannot renew an idempotency key");
            }
        }
    }

    /// Stores the handler's response, unless the handler has done that or has released the key.
    pub(crate) async fn finish<DB: Database, B: Body<Error: Into<BoxError>>>(
        &self,
        pool: &Pool<DB>,
        response: http::Response<B>,
    ) -> Result<Response, Problem> {
        let (store, response) = match self.storing(response).await {
            Ok(stored) => stored,
            Err(error) => {
                tracing::error!(%error, "a response was replaced");
                let title = "The request was carried out, but its response could not be kept";
                self.storing(Problem::new(StatusCode::INTERNAL_SERVER_ERROR, title).into_response())
                    .await?
            }
        };
        let ending =
            if self.is_released.load(Ordering::Relaxed) { self.statement(RELEASE) } else { store };
        let deadline = Instant::now() + self.lease;
        while let Err(error) = ending.clone().run(pool).await {
            if Instant::now() > deadline {
                tracing::error!(%error, "cannot store a response, so a repeat will run the handler again");
                break;
            }
            tokio::time::sleep(self.lease / 30).await;
        }
        Ok(response)
    }
}
