//! Messages for later, once or again and again, each under a key by which it can be moved or
//! cancelled. [`ScheduleExt`] does that in your own transaction, and a [`Scheduler`] puts what is
//! due into the outbox.

mod cron;
mod ext;
mod occurrence;
mod scheduler;
mod store;

use std::fmt;
use std::time::SystemTime;

pub use cron::{Cron, Missed};
pub use ext::ScheduleExt;
use ferrybus_core::{IntegrationEvent, Message, Result, Topic};
use ferrybus_database::{Connections, Database, Schema, commit, in_time};
use ferrybus_runtime::Bus;
use futures_util::future::BoxFuture;
pub use occurrence::due_time;
pub use scheduler::Scheduler;
use sqlx::Pool;
pub use store::{Scheduled, When};

/// The table of schedules. They need the outbox's tables too.
pub const SCHEMA: Schema =
    Schema::new("schedule", &[[include_str!("postgres-1.sql"), include_str!("sqlite-1.sql")]]);

/// The schedules in one database. Each method does what its namesake in [`ScheduleExt`] does, in a
/// transaction of its own.
///
/// ```
/// use ferrybus::outbox::Outbox;
/// use ferrybus::schedule::{Cron, Schedules};
/// use ferrybus::{Bus, Message, Topic};
///
/// async fn run(bus: &Bus, pool: ferrybus::sqlx::AnyPool) -> ferrybus::Result<()> {
///     let (outbox, schedules) = (Outbox::open(pool.clone()).await?, Schedules::open(pool).await?);
///     let nightly = Cron::new("30 2 * * *", "Europe/Berlin")?;
///     let (topic, message) = (Topic::unordered("chores"), Message::new("close the books"));
///     schedules.schedule_message("books", nightly, &topic, message).await?;
///     bus.service().with(schedules.scheduler(bus)).with(outbox.relay(bus)).run().await
/// }
/// ```
pub struct Schedules<DB: Database> {
    connections: Connections<DB>,
}

impl<DB: Database> Schedules<DB> {
    /// Creates or upgrades its tables and the outbox's, as [`Schema::migrate`] does.
    pub async fn open(pool: Pool<DB>) -> Result<Self> {
        let connections = Connections::open(pool).await?;
        connections.migrate(&crate::outbox::SCHEMA).await?;
        connections.migrate(&SCHEMA).await.map(|()| Self { connections })
    }

    /// Starts to describe what fires them. A schedule that cannot fire shows in this bus's health.
    pub fn scheduler(&self, bus: &Bus) -> Scheduler<DB> {
        Scheduler::new(self.connections.clone(), bus)
    }

    async fn write<T>(
        &self,
        work: impl FnOnce(&mut DB::Connection) -> BoxFuture<'_, Result<T>>,
    ) -> Result<T> {
        let writing = async {
            let mut session = self.connections.session().await?;
            let mut tx = session.begin_read_committed().await?;
            let outcome = in_time(work(&mut tx)).await?;
            commit(tx).await.map(|()| outcome)
        };
        writing.await.inspect_err(|error| self.connections.observe(error))
    }

    /// As [`ScheduleExt::schedule`].
    pub async fn schedule<E: IntegrationEvent>(
        &self,
        key: &str,
        when: impl Into<When>,
        event: &E,
    ) -> Result<()> {
        self.schedule_message(key, when, E::TOPIC, Message::from_event(event)?).await
    }

    /// As [`ScheduleExt::schedule_message`].
    pub async fn schedule_message(
        &self,
        key: &str,
        when: impl Into<When>,
        topic: &Topic,
        message: Message,
    ) -> Result<()> {
        self.write(|tx| store::put::<DB>(tx, key, when.into(), topic, Ok(message))).await
    }

    /// As [`ScheduleExt::reschedule`].
    pub async fn reschedule(&self, key: &str, time: SystemTime) -> Result<bool> {
        self.write(|tx| store::reschedule::<DB>(tx, key, time)).await
    }

    /// As [`ScheduleExt::cancel_schedule`].
    pub async fn cancel(&self, key: &str) -> Result<bool> {
        self.write(|tx| store::cancel::<DB>(tx, key)).await
    }

    /// As [`ScheduleExt::list_schedules`].
    pub async fn list(&self, prefix: &str, after: &str) -> Result<Vec<Scheduled>> {
        in_time(store::list::<DB>(&mut *self.connections.reader().await?, prefix, after)).await
    }
}

impl<DB: Database> Clone for Schedules<DB> {
    fn clone(&self) -> Self {
        Self { connections: self.connections.clone() }
    }
}

impl<DB: Database> fmt::Debug for Schedules<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Schedules").finish_non_exhaustive()
    }
}
