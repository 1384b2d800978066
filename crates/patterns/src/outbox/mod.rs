//! Saves a change and announces it atomically. [`OutboxExt`] adds events to your own transaction,
//! and a [`Relay`] publishes them once it has committed.

mod add;
mod connection;
mod insert;
mod inspect;
mod limits;
mod queries;
mod relay;
mod round;

use std::fmt;

pub use add::OutboxExt;
use ferrybus_core::Result;
#[doc(inline)]
pub use ferrybus_database::Value;
use ferrybus_database::{Connections, Database, Schema, Statement};
use ferrybus_runtime::Bus;
pub use insert::Insert;
pub use inspect::{Status, Stuck};
pub use relay::Relay;
use sqlx::Pool;
#[cfg(feature = "schedule")]
pub(crate) use {
    add::insert_or_refuse, connection::AsConnection, limits::check_fits, relay::expect_commit,
};

/// The outbox's tables.
pub const SCHEMA: Schema = Schema::new(
    "outbox",
    &[
        [include_str!("postgres-1.sql"), include_str!("sqlite-1.sql")],
        [include_str!("postgres-2.sql"), include_str!("sqlite-2.sql")],
    ],
);

/// The outbox in one database.
///
/// ```
/// use ferrybus::outbox::{Outbox, OutboxExt};
/// use ferrybus::sqlx::{self, AnyPool};
/// use ferrybus::{BoxError, Bus, Message, Topic};
///
/// async fn sign_up(pool: &AnyPool, name: &str) -> Result<(), BoxError> {
///     let mut tx = pool.begin().await?;
///     sqlx::query("INSERT INTO users VALUES ($1)").bind(name).execute(&mut *tx).await?;
///     tx.publish_message(&Topic::unordered("signups"), Message::new(name.to_owned())).await?;
///     Ok(tx.commit().await?)
/// }
///
/// async fn relay(bus: &Bus, pool: AnyPool) -> ferrybus::Result<()> {
///     let outbox = Outbox::open(pool).await?;
///     bus.service().with(outbox.relay(bus)).run().await
/// }
/// ```
pub struct Outbox<DB: Database> {
    connections: Connections<DB>,
    /// Tells it from the outboxes of other databases.
    id: i64,
}

impl<DB: Database> Outbox<DB> {
    /// Creates or upgrades its tables, as [`Schema::migrate`] does.
    ///
    /// # Errors
    /// `Denied` without the right to create missing tables, `Format` if a newer release has upgraded
    /// them, and `Unavailable` if the database cannot be reached.
    pub async fn open(pool: Pool<DB>) -> Result<Self> {
        let connections = Connections::open(pool).await?;
        connections.migrate(&SCHEMA).await?;
        let id = connections.run(Statement::new(limits::OUTBOX_ID)).await?;
        Ok(Self { id: id.first().map_or(Ok(0), |row| row.number(0))?, connections })
    }

    /// Makes every writer of this outbox refuse a larger [message](ferrybus_core::Message::size),
    /// with [`ErrorKind::TooLarge`](ferrybus_core::ErrorKind::TooLarge). `None` removes the limit.
    ///
    /// The limit is stored in the database. A relay stores its broker's limit too, and the lower
    /// one applies. So this is for a topic with a lower limit, or a database that has had no relay.
    pub async fn set_max_message_bytes(&self, bytes: impl Into<Option<usize>>) -> Result<()> {
        let set = Statement::new("UPDATE ferrybus_outbox_limits SET given_bytes = $1");
        self.connections.run(set.number(bytes.into().map(limits::signed))).await.map(drop)
    }

    /// Starts to describe a relay to this bus.
    pub fn relay(&self, bus: &Bus) -> Relay<DB> {
        Relay::new(self.connections.clone(), self.id, bus)
    }
}

impl<DB: Database> Clone for Outbox<DB> {
    fn clone(&self) -> Self {
        Self { connections: self.connections.clone(), id: self.id }
    }
}

impl<DB: Database> fmt::Debug for Outbox<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Outbox").finish_non_exhaustive()
    }
}
