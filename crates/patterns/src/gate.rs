//! Where handlers get their transactions.

use std::sync::Arc;
use std::time::Duration;

use ferrybus_core::{Error, ErrorKind, Result};
use ferrybus_database::{Connections, Database, Row, Statement, commit};
use sqlx::Transaction;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

const ERROR_PAUSE: Duration = Duration::from_millis(500);

pub(crate) struct TransactionGate<DB: Database> {
    pub connections: Connections<DB>,
    /// SQLite has one writer, and a fair queue beats its busy loop.
    writers: Arc<Semaphore>,
}

/// A handler's transaction.
pub(crate) struct Admitted<DB: Database> {
    /// It rolls back if it is dropped.
    pub tx: Transaction<'static, DB>,
    /// What its first statement returned.
    pub rows: Vec<Row>,
    _turn: OwnedSemaphorePermit,
}

impl<DB: Database> TransactionGate<DB> {
    pub fn new(connections: Connections<DB>) -> Self {
        let writers = connections.dialect().pick(Semaphore::MAX_PERMITS, 1);
        Self { connections, writers: Arc::new(Semaphore::new(writers)) }
    }

    /// Begins a transaction with this statement. It waits out trouble with the database: the
    /// handler has not run yet, so that must not use up its attempts.
    ///
    /// If this process freezes, PostgreSQL frees the transaction's locks after `time_limit`.
    pub async fn admit(&self, first: Statement, time_limit: Duration) -> Result<Admitted<DB>> {
        let closed = |_| Error::new(ErrorKind::Closed, "the database is closed");
        let _turn = self.writers.clone().acquire_owned().await.map_err(closed)?;
        loop {
            let admitting = async {
                let mut tx = self.connections.begin(Some(time_limit)).await?;
                first.clone().on::<DB>(&mut tx).await.map(|rows| (tx, rows))
            };
            match admitting.await {
                Ok((tx, rows)) => return Ok(Admitted { tx, rows, _turn }),
                Err(error) if error.kind() == ErrorKind::Closed => return Err(error),
                Err(error) => {
                    self.connections.observe(&error);
                    tracing::warn!(%error, "a handler is waiting for the database");
                }
            }
            tokio::time::sleep(ERROR_PAUSE).await;
        }
    }
}

impl<DB: Database> Admitted<DB> {
    /// Commits what the handler did.
    pub async fn commit(mut self) -> Result<()> {
        // After an error that the handler swallowed, PostgreSQL would turn the commit into a silent rollback.
        Statement::new("SELECT 1").on::<DB>(&mut self.tx).await?;
        commit(self.tx).await
    }
}

impl<DB: Database> Clone for TransactionGate<DB> {
    fn clone(&self) -> Self {
        Self { connections: self.connections.clone(), writers: self.writers.clone() }
    }
}
