//! Where handlers get their transactions.

use std::sync::Arc;
use std::time::Duration;

use ferrybus_core::{Error, ErrorKind, Result};
use ferrybus_database::{Connections, Database, Row, Statement, commit, is_bad_value};
use ferrybus_runtime::{HandlerError, HandlerResult};
use sqlx::Transaction;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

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

    /// Begins a transaction with this statement. The handler has not run yet, so trouble with the
    /// database uses none of the message's attempts.
    ///
    /// If this process freezes, PostgreSQL frees the transaction's locks after `time_limit`.
    pub async fn admit(
        &self,
        first: Statement,
        time_limit: Duration,
    ) -> Result<Admitted<DB>, HandlerError> {
        let closed = |_| Error::new(ErrorKind::Closed, "the database is closed");
        let admitting = async {
            let _turn = self.writers.clone().acquire_owned().await.map_err(closed)?;
            let mut tx = self.connections.begin(Some(time_limit)).await?;
            first.on::<DB>(&mut tx).await.map(|rows| Admitted { tx, rows, _turn })
        };
        admitting.await.map_err(|error| {
            self.connections.observe(&error);
            if is_bad_value(&error) { error.into() } else { HandlerError::unavailable(error) }
        })
    }
}

impl<DB: Database> Admitted<DB> {
    /// Commits what the handler did.
    ///
    /// A lost connection may be the handler's doing, so it uses an attempt. If it is an outage, the
    /// next `admit` says so.
    pub async fn commit(mut self) -> HandlerResult {
        // After an error that the handler swallowed, PostgreSQL would turn the commit into a silent rollback.
        Statement::new("SELECT 1").on::<DB>(&mut self.tx).await?;
        Ok(commit(self.tx).await?)
    }
}

impl<DB: Database> Clone for TransactionGate<DB> {
    fn clone(&self) -> Self {
        Self { connections: self.connections.clone(), writers: self.writers.clone() }
    }
}
