//! An open AMQP connection, and the steps that every link on it takes.

use std::sync::Arc;
use std::time::Duration;

use fe2o3_amqp::connection::ConnectionHandle;
use fe2o3_amqp::link::SendError;
use fe2o3_amqp::link::delivery::DeliveryFut;
use fe2o3_amqp::session::SessionHandle;
use fe2o3_amqp::types::definitions::SenderSettleMode;
use fe2o3_amqp::types::messaging::{Message, Outcome, Rejected, SerializableBody};
use fe2o3_amqp::{Sendable, Sender, Session};
use ferrybus_core::Result;
use tokio::sync::Mutex;
use tokio::task::unconstrained;
use tokio::time::timeout;

use crate::errors::{Cause, broken, in_time, refused, unavailable};

const LOOK_FOR_CREDIT: Duration = Duration::from_millis(100);

pub(crate) struct Transport {
    pub handle: Mutex<ConnectionHandle<()>>,
    pub is_service_bus: bool,
}

impl Transport {
    pub async fn session(self: &Arc<Self>) -> Result<SessionHandle<()>> {
        // It runs to its end, since the client fails the connection over an answer that nobody awaits.
        let transport = self.clone();
        let begin = async move { Session::begin(&mut *transport.handle.lock().await).await };
        tokio::spawn(begin).await.map_err(broken)?.map_err(broken)
    }
}

/// Goes on if the caller is dropped. Artemis stops answering a connection on which a session ends
/// halfway through an attach.
pub(crate) async fn to_the_end<T: Send + 'static>(
    attaching: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    tokio::spawn(in_time(attaching)).await.map_err(broken)?
}

pub(crate) fn unique_name() -> String {
    format!("ferrybus-{}", uuid::Uuid::now_v7().simple())
}

pub(crate) async fn sender_on(session: &mut SessionHandle<()>, address: &str) -> Result<Sender> {
    let builder = Sender::builder().name(unique_name()).target(address);
    let builder = builder.sender_settle_mode(SenderSettleMode::Unsettled);
    builder.attach(session).await.map_err(Cause::into_error)
}

pub(crate) fn outcome(answer: Result<Outcome, SendError>) -> Result<()> {
    match answer.map_err(Cause::into_error)? {
        Outcome::Accepted(_) => Ok(()),
        Outcome::Rejected(Rejected { error: Some(cause) }) => Err(refused(&cause)),
        _ => Err(unavailable("the broker did not take the message")),
    }
}

/// Writes a message once the link has credit, and returns its outcome to come.
///
/// The client can miss credit that comes just as it begins to wait, so the wait is begun again now
/// and then. Unconstrained, that wait is the only point at which the write can be dropped.
pub(crate) async fn write<T: SerializableBody + Sync>(
    link: &mut Sender,
    message: Message<T>,
) -> Result<DeliveryFut<Result<Outcome, SendError>>, SendError> {
    let message = Sendable::builder().message(message).build();
    loop {
        if let Ok(written) =
            timeout(LOOK_FOR_CREDIT, unconstrained(link.send_batchable_ref(&message))).await
        {
            return written;
        }
    }
}
