//! Adding to the outbox.

use std::time::SystemTime;

use ferrybus_core::{Error, ErrorKind, IntegrationEvent, Message, Result, Topic};
use ferrybus_database::{Database, is_in_transaction};
use futures_util::future::BoxFuture;
use sqlx::Transaction;
use sqlx::pool::PoolConnection;

use super::insert::{insert_if_it_fits, prepare_row};
use super::limits::{check_against_relays, explain_refusal};
use super::relay::expect_commit;

/// Publishing as part of a transaction: if that rolls back, nothing is sent.
///
/// It works on a `Transaction`, and on a connection that is in a transaction. A connection that is
/// not gets [`ErrorKind::Config`]. A message that is too large for the broker gets
/// [`ErrorKind::TooLarge`], and the transaction can go on.
///
/// The message gets its id now, and keeps it however often it is relayed. In a handler it is marked
/// as caused by the handled message. The outbox must have been [opened](crate::outbox::Outbox::open).
pub trait OutboxExt: sealed::Sealed {
    /// Adds an event. On an ordered topic, a key's events are published in the order of their commits.
    ///
    /// # Errors
    /// `Config` outside a transaction, and `TooLarge` or `InvalidMessage` for an event that cannot be
    /// published. After a failure of the database itself, roll the transaction back.
    fn publish<E: IntegrationEvent>(&mut self, event: &E) -> BoxFuture<'_, Result<()>> {
        self.add(E::TOPIC, Message::from_event(event), None)
    }

    /// As [`publish`](Self::publish), to another topic than the event's own.
    fn publish_to<E: IntegrationEvent>(
        &mut self,
        topic: &Topic,
        event: &E,
    ) -> BoxFuture<'_, Result<()>> {
        self.add(topic, Message::from_event(event), None)
    }

    /// Adds an event that is published no earlier than `time`. Until then it holds back no other.
    fn publish_at<E: IntegrationEvent>(
        &mut self,
        time: SystemTime,
        event: &E,
    ) -> BoxFuture<'_, Result<()>> {
        self.add(E::TOPIC, Message::from_event(event), Some(time))
    }

    /// As [`publish`](Self::publish), for a message of your own making.
    fn publish_message(&mut self, topic: &Topic, message: Message) -> BoxFuture<'_, Result<()>> {
        self.add(topic, Ok(message), None)
    }

    /// As [`publish_at`](Self::publish_at), for a message of your own making.
    fn publish_message_at(
        &mut self,
        time: SystemTime,
        topic: &Topic,
        message: Message,
    ) -> BoxFuture<'_, Result<()>> {
        self.add(topic, Ok(message), Some(time))
    }
}

impl<T: sealed::Sealed> OutboxExt for T {}

mod sealed {
    use super::{BoxFuture, Message, Result, SystemTime, Topic};

    pub trait Sealed {
        fn add(
            &mut self,
            topic: &Topic,
            message: Result<Message>,
            time: Option<SystemTime>,
        ) -> BoxFuture<'_, Result<()>>;
    }
}

macro_rules! seal {
    ([$($generics:tt)*] $type:ty, $database:ty) => {
        impl<$($generics)*> sealed::Sealed for $type {
            fn add(
                &mut self,
                topic: &Topic,
                message: Result<Message>,
                time: Option<SystemTime>,
            ) -> BoxFuture<'_, Result<()>> {
                add::<$database>(self, topic, message, time)
            }
        }
    };
}

seal!([DB: Database] Transaction<'_, DB>, DB);
seal!([DB: Database] PoolConnection<DB>, DB);
seal!([] sqlx::AnyConnection, sqlx::Any);
#[cfg(feature = "postgres")]
seal!([] sqlx::PgConnection, sqlx::Postgres);
#[cfg(feature = "sqlite")]
seal!([] sqlx::SqliteConnection, sqlx::Sqlite);

/// The message is stamped by the call itself, which is where the handler's context is known.
fn add<'a, DB: Database>(
    connection: &'a mut DB::Connection,
    topic: &Topic,
    message: Result<Message>,
    time: Option<SystemTime>,
) -> BoxFuture<'a, Result<()>> {
    let dialect = DB::dialect(connection);
    let prepared = message.and_then(|message| prepare_row(topic, message, time));
    let prepared =
        prepared.map(|message| (insert_if_it_fits(dialect, topic, &message, time), message));
    Box::pin(async move {
        let (insert, message) = prepared?;
        let adding = async {
            if !is_in_transaction::<DB>(connection).await? {
                return Err(Error::new(ErrorKind::Config, "the connection is in no transaction"));
            }
            check_against_relays::<DB>(connection, &message).await?;
            if insert.on::<DB>(connection).await?.is_empty() {
                return Err(explain_refusal::<DB>(connection, &message).await?);
            }
            expect_commit();
            Ok(())
        };
        adding.await.map_err(|error| error.context("cannot add to the outbox"))
    })
}

/// Adds a prepared message whose time has come, and waits for no other writer of its key. The inner
/// error is a refusal, after which the transaction can go on.
#[cfg(feature = "schedule")]
pub(crate) async fn add_due<DB: Database>(
    connection: &mut DB::Connection,
    topic: &Topic,
    message: &Message,
    due: SystemTime,
) -> Result<Result<()>> {
    let insert = insert_if_it_fits(DB::dialect(connection), topic, message, Some(due));
    match insert.on::<DB>(connection).await?.is_empty() {
        true => explain_refusal::<DB>(connection, message).await.map(Err),
        false => Ok(Ok(())),
    }
}
