//! What the receivers of one subscription share.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use ferrybus_core::adapter::{BlockedKey, Signal, Subscribe};
use ferrybus_core::{Error, ErrorKind};
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::source::{Entry, Source};
use crate::connection::Connection;
use crate::link::Link;
use crate::spill::Spill;
use crate::topology::GroupQueues;

pub(super) struct Shared {
    pub link: Arc<Link>,
    pub connection: Connection,
    pub request: Subscribe,
    /// For each topic.
    pub queues: Vec<GroupQueues>,
    pub spill: Arc<Spill>,
    pub inbox: mpsc::UnboundedSender<Entry>,
    pub sources: Mutex<BTreeMap<u64, Arc<Source>>>,
    pub sources_made: AtomicU64,
    pub blocked: Mutex<Vec<BlockedKey>>,
    pub closing: CancellationToken,
}

impl Shared {
    /// Subscribing again would only have the message delivered again, until a limit dropped it.
    pub fn halt(&self, what: &str, cause: &Error) {
        let advice = "remove that message, and restart the consumer";
        let text = format!("it has stopped reading {what}: {cause}; {advice}");
        let error = Error::new(ErrorKind::Format, text).with_source(cause.clone());
        self.request.monitor.signal(Signal::Outage(error));
    }
}
