//! `Idempotency-Key` for HTTP, as a `tower` layer: a request that is repeated runs once, and gets
//! the first response again.

mod body;
mod claim;
mod problem;
mod service;
mod stored;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

pub use body::ResponseBody;
use bytes::Bytes;
pub use claim::Claim;
use ferrybus_core::Result;
use ferrybus_database::{Connections, Database, Schema};
use http::request::Parts;
use http_body_util::Full;
pub use service::Idempotency;
use sqlx::Pool;

use crate::sweeper::Sweeper;

/// The tables of idempotency keys.
pub const SCHEMA: Schema = Schema::new(
    "idempotency",
    &[
        [include_str!("postgres-1.sql"), include_str!("sqlite-1.sql")],
        [include_str!("postgres-2.sql"), include_str!("sqlite-2.sql")],
    ],
);

const SWEEP: &[&str] = &[
    "DELETE FROM ferrybus_idempotency_leases WHERE locked_until < {now}",
    "DELETE FROM ferrybus_idempotency WHERE expires_at < {now} AND id IN
    (SELECT id FROM ferrybus_idempotency WHERE expires_at < {now} LIMIT 1000) RETURNING expires_at",
];

/// A response that has been read whole.
pub type Response = http::Response<Full<Bytes>>;

type FindClient = dyn Fn(&Parts) -> Option<String> + Send + Sync;

#[derive(Clone)]
struct Settings {
    client: Arc<FindClient>,
    is_required: bool,
    retention: Duration,
    lease: Duration,
    timeout: Duration,
    max_body_bytes: usize,
    sweeper: Sweeper,
}

/// Applies to POST and PATCH requests, and passes the others on.
///
/// | Request | Answer |
/// |---|---|
/// | The first with its key | The handler's. It is stored even if it is an error, except for 425, 429 and 503 |
/// | A repeat | The stored one, with `Idempotent-Replayed: true` |
/// | A repeat while the first is running | 409 |
/// | The key again, with another method, path, query or body | 422 |
/// | No key, or a malformed one | 400 |
#[must_use]
pub struct IdempotencyLayer<DB: Database> {
    connections: Connections<DB>,
    settings: Settings,
}

impl<DB: Database> IdempotencyLayer<DB> {
    /// Creates or upgrades its tables, as [`Schema::migrate`] does.
    ///
    /// `client` says who is asking, so that no client can use or read another's keys. Put the layer
    /// inside your authentication, and read what that found. `None` is answered with 401.
    pub async fn open(
        pool: Pool<DB>,
        client: impl Fn(&Parts) -> Option<String> + Send + Sync + 'static,
    ) -> Result<Self> {
        let connections = Connections::open(pool).await?;
        connections.migrate(&SCHEMA).await?;
        let settings = Settings {
            client: Arc::new(client),
            is_required: true,
            retention: Duration::from_secs(24 * 3600),
            lease: Duration::from_secs(30),
            timeout: Duration::from_secs(300),
            max_body_bytes: 1 << 20,
            sweeper: Sweeper::new(SWEEP),
        };
        Ok(Self { connections, settings })
    }

    /// Lets a request with no key through, with no protection and no [`Claim`].
    pub fn optional(mut self) -> Self {
        self.settings.is_required = false;
        self
    }

    /// How long a response is kept. The default is 24 hours.
    pub fn retention(mut self, retention: Duration) -> Self {
        self.settings.retention = retention;
        self
    }

    /// How long a server that died keeps a key busy. A repeat then runs the handler again. The
    /// default is 30 s, and the least 300 ms. A running request renews it.
    pub fn lease(mut self, lease: Duration) -> Self {
        self.settings.lease = lease.max(Duration::from_millis(300));
        self
    }

    /// How long a handler may take. It is then cancelled, its client gets 504, and a repeat runs it
    /// again. The default is 5 minutes, and the most is a day.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.settings.timeout = timeout.min(Duration::from_secs(24 * 3600));
        self
    }

    /// The limit on a request's body, over which it gets 413. The default is 1 MiB.
    ///
    /// A response's body is stored up to this limit or 16 MiB, whichever is more. A larger one is
    /// sent whole, and a repeat gets its status and headers with `Idempotent-Body-Omitted: true`.
    pub fn max_body_bytes(mut self, bytes: usize) -> Self {
        self.settings.max_body_bytes = bytes;
        self
    }
}

impl<DB: Database> Clone for IdempotencyLayer<DB> {
    fn clone(&self) -> Self {
        Self { connections: self.connections.clone(), settings: self.settings.clone() }
    }
}

impl<DB: Database> fmt::Debug for IdempotencyLayer<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("IdempotencyLayer")
            .field("retention", &self.settings.retention)
            .finish_non_exhaustive()
    }
}
