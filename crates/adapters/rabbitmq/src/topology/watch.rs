//! Binding a running group again after its exchange was deleted.

use std::time::Duration;

use ferrybus_core::adapter::{Monitor, Provision, Signal};
use ferrybus_core::{Error, ErrorKind, Result, Topic};

use super::bindings::{GAP, bind_queues, has_had_marker, marker};
use super::discovery::has_exchange;
use super::{GroupQueues, provision_group, provision_topic};
use crate::client::RabbitMq;

const LOOK_EVERY: Duration = Duration::from_secs(2);

/// Watches a running group's bindings to one topic.
pub(crate) struct Watch {
    pub rabbit: RabbitMq,
    pub topic: Topic,
    pub group: String,
    pub queues: GroupQueues,
}

impl Watch {
    /// Binds the group again if its exchange is deleted, or says in health that it may not.
    /// `place` is the topic's in the subscription.
    pub async fn run(self, place: usize, monitor: Monitor) {
        let (mut has_marker, mut was_unbound) = (None, false);
        loop {
            // An outage is the subscription's to report.
            if let Ok(is_bound) = self.is_bound(&mut has_marker).await {
                let has_gap = was_unbound || !is_bound;
                let is_bound = match self.rabbit.provision {
                    Provision::Create if has_gap => self.repair().await.is_ok(),
                    _ => is_bound,
                };
                if has_gap {
                    // A repair may lack the right to a new marker. With no repair, only one shows a binding.
                    has_marker = Some(self.rabbit.provision != Provision::Create);
                }
                if !is_bound {
                    monitor.signal(Signal::Outage(self.unbound()));
                } else if has_gap {
                    monitor.signal(Signal::MessagesLost {
                        topic: place,
                        count: None,
                        cause: self.gap(),
                    });
                    monitor.signal(Signal::Ready);
                }
                was_unbound = !is_bound;
            }
            tokio::time::sleep(LOOK_EVERY).await;
        }
    }

    async fn is_bound(&self, has_marker: &mut Option<bool>) -> Result<bool> {
        let Self { rabbit, topic, group, queues } = self;
        let has_had_one = match *has_marker {
            Some(had) => had,
            None => has_had_marker(rabbit, queues).await?,
        };
        let found = has_exchange(rabbit, &marker(rabbit, topic, group)).await?;
        if *has_marker.insert(has_had_one || found == Some(true)) && found.is_some() {
            return Ok(found == Some(true));
        }
        let exists = has_exchange(rabbit, &rabbit.names.plain(topic.name())).await? != Some(false);
        if exists && rabbit.provision == Provision::Create {
            // With no marker, nothing tells whether it is still the same exchange.
            bind_queues(rabbit, topic, queues, true).await?;
        }
        Ok(exists)
    }

    async fn repair(&self) -> Result<bool> {
        let Self { rabbit, topic, group, .. } = self;
        // Someone else's exchange is theirs to make again.
        let is_theirs = rabbit.names.is_alias(&rabbit.names.plain(topic.name()));
        provision_topic(
            rabbit,
            topic,
            if is_theirs { Provision::Verify } else { Provision::Create },
        )
        .await?;
        provision_group(rabbit, topic, group, Provision::Create).await
    }

    fn gap(&self) -> String {
        let has_keys = self.rabbit.routing.bindings(&self.topic).next().is_some();
        match self.queues.shards.iter().find(|it| !has_keys && self.rabbit.names.is_alias(it)) {
            Some(queue) => format!("{GAP}, once the owner of queue `{queue}` has bound it again"),
            None => GAP.to_owned(),
        }
    }

    fn unbound(&self) -> Error {
        let exchange = self.rabbit.names.plain(self.topic.name());
        let advice = match self.rabbit.provision {
            Provision::Create => "the group binds them again once it is back",
            _ => "once it is back, `ferrybus provision` binds them again",
        };
        let text = format!(
            "exchange `{exchange}` was deleted, with the bindings of the group's queues; {advice}"
        );
        Error::new(ErrorKind::NotFound, text)
    }
}
