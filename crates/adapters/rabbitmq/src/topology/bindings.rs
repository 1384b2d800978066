//! Binding a group's queues, and noticing that the bindings have gone with their exchange.
//!
//! AMQP cannot list bindings. So the group has a marker, an empty exchange that is bound to the
//! topic's and deletes itself when that binding goes. One of the group's records says that it had one.

use std::collections::BTreeMap;
use std::time::Duration;

use ferrybus_adapter_kit::{found, permitted};
use ferrybus_core::adapter::{GroupRecords, Monitor, Provision, Resource, Signal, errors};
use ferrybus_core::{Error, ErrorKind, Result, Topic};
use lapin::ExchangeKind;
use lapin::options::ExchangeDeclareOptions;

use super::layout::has_exchange;
use super::{GroupQueues, provision_group, provision_topic};
use crate::RabbitMq;
use crate::connection::failed;

const MARKED: &str = "bound";
const LOOK_EVERY: Duration = Duration::from_secs(2);
pub(super) const GAP: &str = "its exchange was deleted, and the group missed whatever was published \
    between then and now; have the publishers send that again";

pub(super) fn marker(rabbit: &RabbitMq, topic: &Topic, group: &str) -> String {
    rabbit.names.of_group(topic.name(), group, "bound")
}

/// Each queue with a routing key. A default key is for a queue that has no binding yet, since it
/// would widen for good the keys that an earlier URL named.
fn wanted<'a>(
    rabbit: &RabbitMq,
    topic: &Topic,
    queues: &'a GroupQueues,
    with_defaults: bool,
) -> Vec<(&'a String, String)> {
    let mut bindings = Vec::new();
    for (shard, queue) in queues.shards.iter().enumerate() {
        let mut keys = Vec::from_iter(rabbit.routing.bindings(topic).map(str::to_owned));
        // Someone else's queue has its bindings already.
        if with_defaults && keys.is_empty() && !rabbit.names.is_alias(queue) {
            // A fanout exchange ignores the key, and `#` also suits a topic exchange that someone else made.
            keys.push(if topic.is_ordered() { shard.to_string() } else { "#".to_owned() });
        }
        bindings.extend(keys.into_iter().map(|key| (queue, key)));
    }
    bindings
}

/// What [`bind`] would create, beside these queues.
pub(super) async fn missing(
    rabbit: &RabbitMq,
    topic: &Topic,
    group: &str,
    queues: &GroupQueues,
    new: &[&String],
) -> Result<Vec<Resource>> {
    let (exchange, marker) = (rabbit.names.plain(topic.name()), marker(rabbit, topic, group));
    let lacks_marker = has_exchange(rabbit, &marker).await? == Some(false);
    let mut missing = Vec::new();
    for (queue, key) in wanted(rabbit, topic, queues, true) {
        if lacks_marker || new.contains(&queue) {
            let settings = [("exchange", &exchange), ("routing_key", &key)];
            missing.push(Resource::new("binding", queue).with_settings(settings));
        }
    }
    if lacks_marker {
        let settings = [
            ("type", "fanout"),
            ("internal", "true"),
            ("auto_delete", "true"),
            ("destination", &exchange),
        ];
        missing.push(Resource::new("exchange", marker).with_settings(settings));
    }
    Ok(missing)
}

async fn bind_queues(
    rabbit: &RabbitMq,
    topic: &Topic,
    queues: &GroupQueues,
    with_defaults: bool,
) -> Result<()> {
    let (channel, exchange) = (rabbit.link.channel().await?, rabbit.names.plain(topic.name()));
    for (queue, key) in wanted(rabbit, topic, queues, with_defaults) {
        let (options, arguments) = Default::default();
        let binding = channel.queue_bind(
            queue.as_str().into(),
            exchange.as_str().into(),
            key.into(),
            options,
            arguments,
        );
        // The queue was there a moment ago, so a deletion of the group is under way.
        found(channel.ask(binding).await)?.ok_or_else(|| errors::group_deleted(topic.name()))?;
    }
    Ok(())
}

/// Records that cannot be read tell of no marker.
pub(super) async fn has_had_marker(rabbit: &RabbitMq, queues: &GroupQueues) -> Result<bool> {
    let records = permitted(found(queues.records(rabbit).read().await))?.flatten();
    Ok(records.is_some_and(|records| records.contains_key(MARKED)))
}

/// Whether the group had its marker before [`bind`], and has it now.
pub(super) struct Marking {
    pub before: bool,
    pub now: bool,
}

impl Marking {
    pub fn record(&self) -> BTreeMap<String, Option<String>> {
        [(MARKED.to_owned(), self.now.then(|| "yes".to_owned()))].into()
    }
}

/// Binds the queues, and then the marker.
pub(super) async fn bind(
    rabbit: &RabbitMq,
    topic: &Topic,
    group: &str,
    queues: &GroupQueues,
    has_new_queues: bool,
) -> Result<Marking> {
    let (exchange, marker) = (rabbit.names.plain(topic.name()), marker(rabbit, topic, group));
    let was_bound = has_exchange(rabbit, &marker).await? == Some(true);
    bind_queues(rabbit, topic, queues, has_new_queues || !was_bound).await?;
    let channel = rabbit.link.channel().await?;
    let marking = async {
        let options = ExchangeDeclareOptions {
            durable: true,
            internal: true,
            auto_delete: true,
            ..Default::default()
        };
        let name = || marker.as_str().into();
        channel
            .ask(channel.exchange_declare(
                name(),
                ExchangeKind::Fanout,
                options,
                Default::default(),
            ))
            .await?;
        let (options, arguments) = Default::default();
        let binding =
            channel.exchange_bind(exchange.as_str().into(), name(), "".into(), options, arguments);
        let bound = channel.ask(binding).await;
        if bound.is_err() && !was_bound {
            // With no binding, it would outlive the exchange.
            rabbit
                .link
                .channel()
                .await?
                .exchange_delete(name(), Default::default())
                .await
                .map_err(failed)?;
        }
        bound
    };
    // It takes the right to write to the exchange, which a consumer may lack.
    Ok(Marking { now: permitted(marking.await)?.is_some() || was_bound, before: was_bound })
}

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
