//! Saves a change and announces it atomically. [`OutboxExt`] adds events to your own transaction,
//! and a [`Relay`] publishes them once it has committed.

mod add;
mod inspect;
mod relay;
mod round;

use std::fmt;

pub use add::OutboxExt;
use ferrybus_core::Result;
use ferrybus_database::{Database, Schema};
use ferrybus_runtime::Bus;
pub use inspect::{Status, Stuck};
pub use relay::Relay;
use sqlx::Pool;

/// The outbox's tables.
pub const SCHEMA: Schema =
    Schema::new("outbox", &[[include_str!("postgres-1.sql"), include_str!("sqlite-1.sql")]]);

/// The outbox in one database.
pub struct Outbox<DB: Database> {
    pool: Pool<DB>,
}

impl<DB: Database> Outbox<DB> {
    /// Creates or upgrades its tables, as [`Schema::migrate`] does.
    pub async fn open(pool: Pool<DB>) -> Result<Self> {
        SCHEMA.migrate(&pool).await.map(|()| Self { pool })
    }

    /// Starts to describe a relay to this bus.
    pub fn relay(&self, bus: &Bus) -> Relay<DB> {
        Relay::new(self.pool.clone(), bus)
    }
}

impl<DB: Database> Clone for Outbox<DB> {
    fn clone(&self) -> Self {
        Self { pool: self.pool.clone() }
    }
}

impl<DB: Database> fmt::Debug for Outbox<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Outbox").finish_non_exhaustive()
    }
}
