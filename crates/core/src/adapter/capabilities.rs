use std::time::Duration;

use crate::{Error, ErrorKind, Result};

/// How a broker learns that a message is finished.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Acknowledgement {
    /// One by one.
    Single,
    /// One by one, but most cheaply in the order of the receipts. The runtime sorts them, and waits
    /// up to 10 ms for an earlier message that is still running.
    InOrder,
    /// By a position in a log, which covers everything before it.
    Cumulative,
}

/// How well an adapter can delay a retry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Delays {
    /// For any time asked.
    Exact,
    /// For at most this long, and perhaps less than asked. The runtime sends an early retry back
    /// for the rest of its wait.
    UpTo(Duration),
}

/// What a broker can do, as plain data. Start from [`Capabilities::new`] and set what differs.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Capabilities {
    /// The broker's name, as `messaging.system` in telemetry.
    pub system: &'static str,
    /// Whether messages outlive the process.
    pub durable: bool,
    /// The limit on [`Message::size`](crate::Message::size). It leaves room for a failure record.
    pub max_message_bytes: usize,
    /// The limit on a message's key and headers together.
    pub max_header_bytes: usize,
    /// The most messages in one send.
    pub max_batch_messages: usize,
    /// The most bytes in one send, unless it is a single message.
    pub max_batch_bytes: usize,
    /// How many sends to one topic may overlap.
    pub sends_in_flight: usize,
    /// Whether a send keeps a key's messages in order. If not, a batch holds one of each key.
    pub keeps_batch_order: bool,
    /// Whether a send may answer `Timeout` for a message that is still on its way, and a repeat
    /// then waits for that copy. Repeats do not count against `sends_in_flight`.
    pub resumes_sends: bool,
    /// How retries are delayed.
    pub delays: Delays,
    /// How messages are acknowledged.
    pub acknowledgement: Acknowledgement,
    /// Whether every message that a dead instance held comes back with
    /// [`redeliveries`](super::Delivery::redeliveries) above 0. The search for a message that
    /// crashes the process then leaves all others alone.
    pub counts_deliveries: bool,
    /// Whether the topic is a log that can be rewound: it stores messages with no group, and a new
    /// group gets its history.
    pub retains_history: bool,
    /// How long deliveries stay leased without [`extend`](super::Subscription::extend). `None` if
    /// the connection itself holds them.
    pub lease: Option<Duration>,
    /// How long a delivery can stay unacknowledged, renewals or not.
    pub max_hold: Option<Duration>,
    /// How much longer than the bus's timeout provisioning may take, where resources appear slowly.
    pub provisioning_time: Duration,
    /// Why the broker can have no [`Listener`](super::Listener), and so no broadcasts or requests.
    pub no_listeners: Option<&'static str>,
}

impl Capabilities {
    /// A durable queue with messages of 1 MiB, exact delays and no leases.
    pub fn new(system: &'static str) -> Self {
        Self {
            system,
            durable: true,
            max_message_bytes: 1 << 20,
            max_header_bytes: 48 << 10,
            max_batch_messages: 512,
            max_batch_bytes: 1 << 20,
            sends_in_flight: 1,
            keeps_batch_order: true,
            resumes_sends: false,
            delays: Delays::Exact,
            acknowledgement: Acknowledgement::Single,
            counts_deliveries: false,
            retains_history: false,
            lease: None,
            max_hold: None,
            provisioning_time: Duration::ZERO,
            no_listeners: None,
        }
    }

    /// Fails with `Unsupported` if [`no_listeners`](Self::no_listeners) is set.
    pub fn check_listeners(&self) -> Result<()> {
        let Some(limit) = self.no_listeners else { return Ok(()) };
        let text = format!("broadcasts and requests need a temporary subscription, and {limit}");
        Err(Error::new(ErrorKind::Unsupported, text))
    }
}
