//! The adapter's handle, which everything that talks to the broker holds.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use ferrybus_adapter_kit::{QueueSender, QueueSettings};
use ferrybus_core::Result;
use ferrybus_core::adapter::{BrokerUrl, Names, Provision};

use crate::admin::{Admin, Entity};
use crate::artemis::shards::ShardedSender;
use crate::connection::Peer;
use crate::link_sender::LinkSender;
use crate::queue::AmqpQueue;
use crate::{artemis, servicebus};

const LONGEST_DELAY: Duration = Duration::from_secs(7 * 24 * 3600);

/// The AMQP 1.0 adapter. Clones share its connection.
#[derive(Clone)]
pub struct Amqp1 {
    pub(crate) peer: Arc<Peer>,
    pub(crate) admin: Arc<dyn Admin>,
    pub(crate) broker_name: Arc<str>,
    pub(crate) names: Names,
    pub(crate) provision: Provision,
    pub(crate) settings: QueueSettings,
}

impl Amqp1 {
    /// Connects, and fails within a few seconds if the broker refuses or does not answer.
    pub async fn connect(url: &str) -> Result<Self> {
        let mut url = BrokerUrl::parse_for(&["amqp1", "amqp1s", "servicebus"], url)?;
        let settings = QueueSettings::take(&mut url, LONGEST_DELAY)?;
        let (peer, admin) = match url.scheme() {
            "servicebus" => servicebus::open(&mut url, settings)?,
            _ => artemis::open(&mut url, settings)?,
        };
        url.finish()?;
        peer.connection().await?;
        Ok(Self {
            peer,
            admin,
            broker_name: url.broker_name().into(),
            names: url.names(),
            provision: url.provision(),
            settings,
        })
    }

    pub(crate) fn link_sender(&self, entity: &Entity, is_ordered: bool) -> LinkSender {
        LinkSender::new(self.peer.clone(), self.admin.address(entity), is_ordered)
    }

    /// Sends to one group, on a broker that allows it.
    pub(crate) fn group_sender(&self, main: &Entity, is_ordered: bool) -> Arc<dyn QueueSender> {
        let shard = |address| LinkSender::new(self.peer.clone(), address, true);
        match is_ordered {
            true => {
                Arc::new(ShardedSender(self.admin.shards(main).into_iter().map(shard).collect()))
            }
            false => Arc::new(self.link_sender(main, false)),
        }
    }

    /// It has no link yet.
    pub(crate) fn queue(&self, entity: &Entity, is_ordered: bool) -> AmqpQueue {
        let sender = self.link_sender(entity, is_ordered);
        AmqpQueue::new(sender, self.admin.clone(), entity.clone(), self.settings)
    }
}

impl fmt::Debug for Amqp1 {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Amqp1").field("host", &self.peer.host).finish_non_exhaustive()
    }
}
