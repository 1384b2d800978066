//! One request's hold on its key.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use ferrybus_core::{BoxError, Error, ErrorKind, Result};
use ferrybus_database::{
    Connections, Database, Dialect, IDLE_LIMIT, Statement, commit, millis, script,
};
use http::StatusCode;
use http::response::Parts;
use http_body::Body;
use http_body_util::{BodyExt, Full};
use sqlx::Transaction;
use tokio::time::{Instant, sleep};

use super::problem::Problem;
use super::stored::{asks_for_a_retry, headers_to_store, replay};
use super::{Response, ResponseBody, Settings};

const LEAST_STORED_BYTES: usize = 16 << 20;

/// A key is free if it is new, if it has expired, or if the server that had it died with no response.
const TAKE: &str = "INSERT INTO ferrybus_idempotency (id, fingerprint, owner, locked_until, expires_at)
    VALUES ($1, $2, $3, {now} + $4, {now} + $4 + $5)
    ON CONFLICT (id) DO UPDATE SET fingerprint = excluded.fingerprint, owner = excluded.owner,
        locked_until = excluded.locked_until, expires_at = excluded.expires_at, status = NULL, headers = NULL, body = NULL
    WHERE ferrybus_idempotency.expires_at < {now} OR (ferrybus_idempotency.status IS NULL
        AND ferrybus_idempotency.locked_until < {now} AND ferrybus_idempotency.fingerprint = excluded.fingerprint
        AND NOT EXISTS (SELECT 1 FROM ferrybus_idempotency_leases AS lease
            WHERE lease.owner = ferrybus_idempotency.owner AND lease.locked_until >= {now}))
    RETURNING owner";
const LOOK: &str =
    "SELECT fingerprint, status, headers, body FROM ferrybus_idempotency WHERE id = $1";
const RENEW: &str = "INSERT INTO ferrybus_idempotency_leases VALUES ($1, {now} + $2)
    ON CONFLICT (owner) DO UPDATE SET locked_until = excluded.locked_until";
/// An UPDATE would read the index, and at `SERIALIZABLE` conflict with the requests of other keys.
const STORE: &str = "INSERT INTO ferrybus_idempotency (id, owner, fingerprint, status, headers, body, expires_at, locked_until)
    VALUES ($1, $2, $3, $4, $5, $6, {now} + $7, 0)
    ON CONFLICT (id) DO UPDATE SET status = excluded.status, headers = excluded.headers, body = excluded.body, expires_at = excluded.expires_at
    WHERE ferrybus_idempotency.owner = excluded.owner AND ferrybus_idempotency.status IS NULL RETURNING 1";
const RELEASE: &str =
    "DELETE FROM ferrybus_idempotency WHERE id = $1 AND owner = $2 AND status IS NULL";

/// The hold of the running request on its key. It is among the request's extensions.
#[derive(Clone, Debug)]
pub struct Claim(Arc<Hold>);

#[derive(Debug)]
struct Hold {
    id: [u8; 32],
    fingerprint: [u8; 32],
    owner: i64,
    lease: Duration,
    retention: Duration,
    most_stored_bytes: usize,
    /// On PostgreSQL, keeps a process that freezes before its commit from holding the key's row.
    idle_limit_sql: Option<String>,
    /// The key's row has its response, or is to be deleted.
    needs_no_response: AtomicBool,
}

pub(super) enum Taken {
    Ours(Claim),
    Answered(http::Response<Bytes>),
}

impl Claim {
    pub(super) async fn take<DB: Database>(
        connections: &Connections<DB>,
        settings: &Settings,
        id: [u8; 32],
        fingerprint: [u8; 32],
    ) -> Result<Taken, Problem> {
        let (Settings { lease, retention, timeout, .. }, owner) = (settings, fastrand::i64(..));
        let take = Statement::new(TAKE).bytes(&id[..]).bytes(&fingerprint[..]).number(owner);
        let take = take.number(millis(*lease)).number(millis(*timeout) + millis(*retention));
        if !connections.run(take).await?.is_empty() {
            let is_postgres = connections.dialect() == Dialect::Postgres;
            return Ok(Taken::Ours(Self(Arc::new(Hold {
                id,
                fingerprint,
                owner,
                lease: *lease,
                retention: *retention,
                most_stored_bytes: settings.max_body_bytes.max(LEAST_STORED_BYTES),
                idle_limit_sql: is_postgres.then(|| connections.idle_limit_sql(IDLE_LIMIT)),
                needs_no_response: AtomicBool::new(false),
            }))));
        }
        if let Some(row) = connections.run(Statement::new(LOOK).bytes(&id[..])).await?.first() {
            if row.bytes(0)?.as_deref() != Some(&fingerprint) {
                return Err(Problem::new(
                    StatusCode::UNPROCESSABLE_ENTITY,
                    "This Idempotency-Key was used for another request",
                ));
            } else if let Some(status) = row.optional_number(1)? {
                let (headers, body) = (row.bytes(2)?.unwrap_or_default(), row.bytes(3)?);
                return Ok(Taken::Answered(replay(status, headers, body.unwrap_or_default())?));
            }
        }
        Err(Problem::new(
            StatusCode::CONFLICT,
            "A request with this Idempotency-Key is still running",
        ))
    }

    fn statement(&self, sql: &'static str) -> Statement {
        Statement::new(sql).bytes(&self.0.id[..]).number(self.0.owner)
    }

    fn storing(&self, parts: &Parts, body: Option<&[u8]>) -> Statement {
        let body = body.filter(|body| body.len() <= self.0.most_stored_bytes);
        self.statement(STORE)
            .bytes(&self.0.fingerprint[..])
            .number(i64::from(parts.status.as_u16()))
            .bytes(headers_to_store(parts, body.is_some()).as_packed())
            .bytes(body.unwrap_or_default())
            .number(millis(self.0.retention))
    }

    /// Stores the response in the handler's transaction, and commits that. So the effects and the
    /// response are both there or both not, whenever the server dies. Return what it gives.
    ///
    /// It rolls back with a `Conflict` if a repeat has taken the key over. After any error, a
    /// repeat gets the response if the commit went through after all, and else runs the handler.
    pub async fn commit<DB: Database, B: Body<Error: Into<BoxError>>>(
        &self,
        mut tx: Transaction<'_, DB>,
        response: http::Response<B>,
    ) -> Result<Response> {
        // A release deletes only a row that has no response, so it is right whatever follows.
        self.release();
        let (parts, body) = response.into_parts();
        let body = body.collect().await.map_err(|cause| {
            let cause = cause.into();
            Error::new(ErrorKind::Other, format!("cannot read the response: {cause}"))
                .with_source(cause)
        })?;
        let body = body.to_bytes();
        if let Some(sql) = &self.0.idle_limit_sql {
            script::<DB>(&mut tx, sql).await?;
        }
        if self.storing(&parts, Some(&body)).on::<DB>(&mut tx).await?.is_empty() {
            return Err(Error::new(
                ErrorKind::Conflict,
                "another request has taken the Idempotency-Key over",
            ));
        }
        commit(tx).await.map(|()| Response::from_parts(parts, Full::new(body)))
    }

    /// Says that this request has had no effect. Its response is then not stored, and a repeat runs
    /// the handler again. It does nothing once [`commit`](Self::commit) has succeeded.
    pub fn release(&self) {
        self.0.needs_no_response.store(true, Ordering::Relaxed);
    }

    pub(super) async fn renew<DB: Database>(&self, connections: &Connections<DB>) -> Infallible {
        loop {
            sleep(self.0.lease / 3).await;
            let renewal = Statement::new(RENEW).number(self.0.owner).number(millis(self.0.lease));
            if let Err(error) = connections.run(renewal).await {
                tracing::warn!(%error, "cannot renew an idempotency key");
            }
        }
    }

    /// Stores the handler's response, unless the handler has done that or the key is to be released.
    /// A body that has not ended by the deadline is passed on, and not stored.
    pub(super) async fn finish<DB: Database, B: Body<Data = Bytes, Error: Into<BoxError>>>(
        &self,
        connections: &Connections<DB>,
        response: http::Response<B>,
        deadline: Instant,
    ) -> http::Response<ResponseBody<B>> {
        if self.0.needs_no_response.load(Ordering::Relaxed) || asks_for_a_retry(response.status()) {
            self.free_key(connections).await;
            return response.map(ResponseBody::unread);
        }
        let (parts, body) = response.into_parts();
        let body = ResponseBody::read(body, self.0.most_stored_bytes, deadline).await;
        let store = self.storing(&parts, body.as_ref().ok().and_then(ResponseBody::bytes));
        self.end(connections, store).await;
        match body {
            Ok(body) => http::Response::from_parts(parts, body),
            Err(error) => {
                tracing::error!(%error, "the body of a response failed");
                let title = "The request was carried out, but its response could not be read";
                Problem::new(StatusCode::INTERNAL_SERVER_ERROR, title)
                    .into_response()
                    .map(ResponseBody::whole)
            }
        }
    }

    pub(super) async fn free_key<DB: Database>(&self, connections: &Connections<DB>) {
        self.end(connections, self.statement(RELEASE)).await;
    }

    async fn end<DB: Database>(&self, connections: &Connections<DB>, ending: Statement) {
        let began = Instant::now();
        while let Err(error) = connections.run(ending.clone()).await {
            if began.elapsed() > self.0.lease {
                return tracing::error!(%error, "cannot store the end of a request, so a repeat may run the handler again");
            }
            sleep(self.0.lease / 30).await;
        }
    }
}
