//! The broker's state, and the adapter's handle to it.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use ferrybus_core::adapter::{BrokerUrl, Names, Provision, errors};
use ferrybus_core::{Message, Result};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;
use tokio::sync::mpsc::UnboundedSender;

use crate::queue::Queue;

static NAMED: Mutex<BTreeMap<String, Weak<Broker>>> = Mutex::new(BTreeMap::new());

#[derive(Default)]
pub(crate) struct Stored {
    pub ordered: bool,
    pub groups: HashMap<String, Queue>,
    pub listeners: Vec<UnboundedSender<Message>>,
}

#[derive(Default)]
pub(crate) struct Broker {
    topics: Mutex<HashMap<String, Stored>>,
    pub changed: Notify,
    numbers: AtomicU64,
}

impl Broker {
    pub fn topics(&self) -> MutexGuard<'_, HashMap<String, Stored>> {
        self.topics.lock()
    }

    pub fn next_number(&self) -> u64 {
        self.numbers.fetch_add(1, Ordering::Relaxed)
    }
}

/// The in-memory adapter. Clones share one broker.
#[derive(Clone)]
pub struct Memory {
    pub(crate) broker: Arc<Broker>,
    /// An anonymous broker has none.
    pub(crate) broker_name: Option<String>,
    pub(crate) names: Names,
    pub(crate) provision: Provision,
}

impl Memory {
    /// Opens the broker that a `memory://` URL names.
    pub fn open(url: &str) -> Result<Self> {
        let url = BrokerUrl::parse_for(&["memory"], url)?;
        url.finish()?;
        let mut named = NAMED.lock();
        named.retain(|_, broker| broker.strong_count() > 0);
        let broker = named.get(url.address()).and_then(Weak::upgrade).unwrap_or_default();
        if !url.address().is_empty() {
            named.insert(url.address().to_owned(), Arc::downgrade(&broker));
        }
        let broker_name = Some(url.broker_name().to_owned()).filter(|name| name != "memory://");
        Ok(Self { broker, broker_name, names: url.names(), provision: url.provision() })
    }

    pub(crate) fn with_queue<T>(
        &self,
        topic: &str,
        group: &str,
        change: impl FnOnce(&mut Queue) -> T,
    ) -> Result<T> {
        let mut topics = self.broker.topics();
        let queue = topics
            .get_mut(&self.names.plain(topic))
            .and_then(|stored| stored.groups.get_mut(group));
        queue.map(change).ok_or_else(|| errors::missing_group(topic, group))
    }
}

impl fmt::Debug for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Memory").finish_non_exhaustive()
    }
}
