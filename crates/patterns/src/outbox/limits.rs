//! How large a message the outbox takes. One that the broker refuses would hold back its key.

use std::sync::{Arc, Weak};

use ferrybus_core::adapter::Capabilities;
use ferrybus_core::{Error, ErrorKind, Message, Result};
use ferrybus_database::{Connections, Database, Statement};
use parking_lot::{Mutex, MutexGuard};

pub(super) const OUTBOX_ID: &str = "SELECT outbox_id FROM ferrybus_outbox_limits";

/// The limits of this process's relays. They apply before a relay has got to store them.
static RELAYS: Mutex<Vec<Weak<BrokerLimits>>> = Mutex::new(Vec::new());

fn relays() -> MutexGuard<'static, Vec<Weak<BrokerLimits>>> {
    RELAYS.lock()
}

pub(super) fn signed(bytes: usize) -> i64 {
    i64::try_from(bytes).unwrap_or(i64::MAX)
}

/// The size of its key and headers.
pub(super) fn header_bytes(message: &Message) -> i64 {
    signed(message.size() - message.body().len())
}

fn check(message: &Message, most: i64, most_in_headers: i64) -> Result<()> {
    let (what, size, limit) = match (signed(message.size()), header_bytes(message)) {
        (size, _) if size > most => ("the message is", size, most),
        (_, size) if size > most_in_headers => ("the key and headers are", size, most_in_headers),
        _ => return Ok(()),
    };
    let text =
        format!("{what} too large for the broker: {size} bytes, and the limit is {limit} bytes");
    Err(Error::new(ErrorKind::TooLarge, text))
}

pub(super) struct BrokerLimits {
    outbox_id: i64,
    message_bytes: i64,
    header_bytes: i64,
}

impl BrokerLimits {
    /// They apply in this process until they are dropped.
    pub fn register(outbox_id: i64, broker: &Capabilities) -> Arc<Self> {
        let (message_bytes, header_bytes) =
            (signed(broker.max_message_bytes), signed(broker.max_header_bytes));
        let (limits, mut relays) =
            (Arc::new(Self { outbox_id, message_bytes, header_bytes }), relays());
        relays.retain(|known| known.strong_count() > 0);
        relays.push(Arc::downgrade(&limits));
        limits
    }

    /// Makes them apply in every process.
    pub async fn store<DB: Database>(&self, connections: &Connections<DB>) -> Result<()> {
        let sql = "UPDATE ferrybus_outbox_limits SET broker_bytes = $1, broker_header_bytes = $2
                   WHERE broker_bytes IS DISTINCT FROM $1 OR broker_header_bytes IS DISTINCT FROM $2";
        let store = Statement::new(sql).number(self.message_bytes).number(self.header_bytes);
        connections.run(store).await.map(drop)
    }
}

/// Asks the database only about a message that some relay of this process would refuse.
pub(super) async fn check_against_relays<DB: Database>(
    connection: &mut DB::Connection,
    message: &Message,
) -> Result<()> {
    let refusal = |limits: Arc<BrokerLimits>| {
        Some((limits.outbox_id, check(message, limits.message_bytes, limits.header_bytes).err()?))
    };
    let refusals = Vec::from_iter(relays().iter().filter_map(Weak::upgrade).filter_map(refusal));
    if refusals.is_empty() {
        return Ok(());
    }
    let rows = Statement::new(OUTBOX_ID).on::<DB>(connection).await?;
    let ours = rows.first().map(|row| row.number(0)).transpose()?;
    refusals.into_iter().find(|(id, _)| Some(*id) == ours).map_or(Ok(()), |(_, error)| Err(error))
}

async fn stored_refusal<DB: Database>(
    connection: &mut DB::Connection,
    message: &Message,
) -> Result<Option<Error>> {
    let sql = "SELECT given_bytes, broker_bytes, broker_header_bytes FROM ferrybus_outbox_limits";
    for row in Statement::new(sql).on::<DB>(connection).await? {
        let limit = |column| row.optional_number(column).map(|limit| limit.unwrap_or(i64::MAX));
        if let Err(error) = check(message, limit(0)?.min(limit(1)?), limit(2)?) {
            return Ok(Some(error));
        }
    }
    Ok(None)
}

/// Says why the stored limits have refused a message.
pub(super) async fn explain_refusal<DB: Database>(
    connection: &mut DB::Connection,
    message: &Message,
) -> Result<Error> {
    let raised = "the message was over a limit that has just been raised";
    let refusal = stored_refusal::<DB>(connection, message).await?;
    Ok(refusal.unwrap_or_else(|| Error::new(ErrorKind::TooLarge, raised)))
}

/// For a message that is added later.
#[cfg(feature = "schedule")]
pub(crate) async fn check_fits<DB: Database>(
    connection: &mut DB::Connection,
    message: &Message,
) -> Result<()> {
    check_against_relays::<DB>(connection, message).await?;
    stored_refusal::<DB>(connection, message).await?.map_or(Ok(()), Err)
}
