//! Connections that are given up at the first doubt.
//!
//! sqlx's own pool pings a connection that comes back, with no time limit. On a silent network each
//! of its places would stay taken until TCP gives up.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use ferrybus_core::{Error, ErrorKind, Result};
use sqlx::postgres::PgConnectOptions;
use sqlx::{Connection, PgConnection};
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::timeout;

use super::failed;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const STATEMENT_TIMEOUT: Duration = Duration::from_secs(30);
/// A gateway on the way may have forgotten an older connection without a word.
const LONGEST_IDLE: Duration = Duration::from_secs(50);
/// A claim must see what was committed while it waited for its turn.
const READ_COMMITTED: &str =
    "SELECT set_config('default_transaction_isolation', 'read committed', false)
                              WHERE current_setting('transaction_isolation') <> 'read committed'";

pub(crate) struct Pool {
    options: PgConnectOptions,
    places: Semaphore,
    idle: Mutex<Vec<(PgConnection, Instant)>>,
}

/// A connection in use. Unless it is given back, those that were idle beside it are dropped too.
pub(crate) struct Borrowed<'a> {
    pub connection: PgConnection,
    pub doubt: Doubt<'a>,
}

pub(crate) struct Doubt<'a> {
    pool: Option<&'a Pool>,
    _place: SemaphorePermit<'a>,
}

impl Drop for Doubt<'_> {
    fn drop(&mut self) {
        if let Some(pool) = self.pool {
            pool.idle().clear();
        }
    }
}

impl Doubt<'_> {
    pub fn give_back(mut self, connection: PgConnection) {
        if let Some(pool) = self.pool.take() {
            pool.idle().push((connection, Instant::now()));
        }
    }
}

pub(crate) async fn in_time<T>(work: impl Future<Output = sqlx::Result<T>>) -> Result<T> {
    within(STATEMENT_TIMEOUT, work).await
}

async fn within<T>(limit: Duration, work: impl Future<Output = sqlx::Result<T>>) -> Result<T> {
    let silence =
        |_| Error::new(ErrorKind::Timeout, format!("PostgreSQL: no answer within {limit:?}"));
    timeout(limit, work).await.map_err(silence)?.map_err(failed)
}

impl Pool {
    pub fn new(options: PgConnectOptions, size: usize) -> Self {
        Self { options, places: Semaphore::new(size), idle: Mutex::default() }
    }

    fn idle(&self) -> MutexGuard<'_, Vec<(PgConnection, Instant)>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub async fn borrow(&self) -> Result<Borrowed<'_>> {
        let closed = |_| Error::new(ErrorKind::Closed, "the bus is closed");
        let place = self.places.acquire().await.map_err(closed)?;
        self.idle().retain(|(_, since)| since.elapsed() < LONGEST_IDLE);
        let idle = self.idle().pop();
        let connection = match idle {
            Some((connection, _)) => connection,
            None => self.connect().await?,
        };
        Ok(Borrowed { connection, doubt: Doubt { pool: Some(self), _place: place } })
    }

    async fn connect(&self) -> Result<PgConnection> {
        let connecting = async {
            let mut connection = PgConnection::connect_with(&self.options).await?;
            sqlx::query(READ_COMMITTED).execute(&mut connection).await?;
            Ok(connection)
        };
        within(CONNECT_TIMEOUT, connecting).await.map_err(|error| {
            let (host, port) = (self.options.get_host(), self.options.get_port());
            error.context(format_args!("cannot connect to {host}:{port}"))
        })
    }

    pub async fn close(&self) {
        self.places.close();
        let idle = std::mem::take(&mut *self.idle());
        for (connection, _) in idle {
            // It is as closed if this fails.
            let _ = connection.close().await;
        }
    }
}
