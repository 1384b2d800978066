//! Adding to the outbox.

use std::time::SystemTime;

use ferrybus_core::{Error, ErrorKind, IntegrationEvent, Message, Result, Topic};
use ferrybus_database::{Database, is_in_transaction};
use futures_util::future::BoxFuture;

use super::connection::AsConnection;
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
pub trait OutboxExt: AsConnection {
    /// Adds an event. On an ordered topic, a key's events are published in the order of their commits.
    ///
    /// # Errors
    /// `Config` outside a transaction, and `TooLarge` or `InvalidMessage` for an event that cannot be
    /// published. After a failure of the database itself, roll the transaction back.
    fn publish<E: IntegrationEvent>(&mut self, event: &E) -> BoxFuture<'_, Result<()>> {
        add::<Self::DB>(self.as_connection(), E::TOPIC, Message::from_event(event), None)
    }

    /// As [`publish`](Self::publish), to another topic than the event's own.
    fn publish_to<E: IntegrationEvent>(
        &mut self,
        topic: &Topic,
        event: &E,
    ) -> BoxFuture<'_, Result<()>> {
        add::<Self::DB>(self.as_connection(), topic, Message::from_event(event), None)
    }

    /// Adds an event that is published no earlier than `time`. Until then it holds back no other.
    fn publish_at<E: IntegrationEvent>(
        &mut self,
        time: SystemTime,
        event: &E,
    ) -> BoxFuture<'_, Result<()>> {
        add::<Self::DB>(self.as_connection(), E::TOPIC, Message::from_event(event), Some(time))
    }

    /// As [`publish`](Self::publish), for a message of your own making.
    fn publish_message(&mut self, topic: &Topic, message: Message) -> BoxFuture<'_, Result<()>> {
        add::<Self::DB>(self.as_connection(), topic, Ok(message), None)
    }

    /// As [`publish_at`](Self::publish_at), for a message of your own making.
    fn publish_message_at(
        &mut self,
        time: SystemTime,
        topic: &Topic,
        message: Message,
    ) -> BoxFuture<'_, Result<()>> {
        add::<Self::DB>(self.as_connection(), topic, Ok(message), Some(time))
    }
}

impl<T: AsConnection> OutboxExt for T {}

/// The message is stamped by the call itself, which is where the handler's context is known.
fn add<'a, DB: Database>(
    connection: &'a mut DB::Connection,
    topic: &Topic,
    message: Result<Message>,
    time: Option<SystemTime>,
) -> BoxFuture<'a, Result<()>> {
    let prepared = message.and_then(|message| prepare_row(topic, message, time));
    let topic = topic.clone();
    Box::pin(async move {
        let message = prepared?;
        let adding = async {
            if !is_in_transaction::<DB>(connection).await? {
                return Err(Error::new(ErrorKind::Config, "the connection is in no transaction"));
            }
            check_against_relays::<DB>(connection, &message).await?;
            insert_or_refuse::<DB>(connection, &topic, &message, time).await??;
            expect_commit();
            Ok(())
        };
        adding.await.map_err(|error| error.context("cannot add to the outbox"))
    })
}

/// Adds a prepared message. The inner error is a refusal, after which the transaction can go on.
pub(crate) async fn insert_or_refuse<DB: Database>(
    connection: &mut DB::Connection,
    topic: &Topic,
    message: &Message,
    time: Option<SystemTime>,
) -> Result<Result<()>> {
    let insert = insert_if_it_fits(DB::dialect(connection), topic, message, time);
    match insert.on::<DB>(connection).await?.is_empty() {
        true => explain_refusal::<DB>(connection, message).await.map(Err),
        false => Ok(Ok(())),
    }
}
