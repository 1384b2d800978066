use std::time::SystemTime;

use ferrybus_core::{IntegrationEvent, Message, Result, Topic};
use futures_util::future::BoxFuture;

use super::store::{self, Scheduled, When};
use crate::outbox::AsConnection;

/// Scheduling as part of a transaction: if that rolls back, nothing has changed.
///
/// It works on a `Transaction` and on a connection. A key has 1 to 512 bytes, and is yours to choose.
/// The schedules must have been [opened](crate::schedule::Schedules::open).
pub trait ScheduleExt: AsConnection {
    /// Schedules an event for a `SystemTime`, or by a [`Cron`](crate::schedule::Cron). It replaces
    /// what the key had. With the same expression and zone as before, the next due time stays, so
    /// every instance may call this at its start.
    ///
    /// # Errors
    /// `Config` for a bad key, and `TooLarge` or `InvalidMessage` for an event that cannot be
    /// published. After those, the transaction can go on.
    fn schedule<E: IntegrationEvent>(
        &mut self,
        key: &str,
        when: impl Into<When>,
        event: &E,
    ) -> BoxFuture<'_, Result<()>> {
        let message = Message::from_event(event);
        store::put::<Self::DB>(self.as_connection(), key, when.into(), E::TOPIC, message)
    }

    /// As [`schedule`](Self::schedule), for a message of your own making.
    fn schedule_message(
        &mut self,
        key: &str,
        when: impl Into<When>,
        topic: &Topic,
        message: Message,
    ) -> BoxFuture<'_, Result<()>> {
        store::put::<Self::DB>(self.as_connection(), key, when.into(), topic, Ok(message))
    }

    /// Moves a schedule's next run. A recurring one goes on after the later of the two times. Returns
    /// `false` if the key has no schedule, as when it has fired already.
    fn reschedule(&mut self, key: &str, time: SystemTime) -> BoxFuture<'_, Result<bool>> {
        store::reschedule::<Self::DB>(self.as_connection(), key, time)
    }

    /// Deletes a schedule, and returns whether it won. With `true`, it never fires again. With
    /// `false`, the key has no schedule, as when it has fired already.
    fn cancel_schedule(&mut self, key: &str) -> BoxFuture<'_, Result<bool>> {
        store::cancel::<Self::DB>(self.as_connection(), key)
    }

    /// Up to 1,000 schedules whose keys start with `prefix`, in the order of their keys. `after` is
    /// the last key of the page before, or empty.
    fn list_schedules(
        &mut self,
        prefix: &str,
        after: &str,
    ) -> BoxFuture<'_, Result<Vec<Scheduled>>> {
        store::list::<Self::DB>(self.as_connection(), prefix, after)
    }
}

impl<T: AsConnection> ScheduleExt for T {}
