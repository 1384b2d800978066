//! Binding a group's queues, and noticing that the bindings have gone with their exchange.
//!
//! AMQP cannot list bindings. So the group has a marker, an empty exchange that is bound to the
//! topic's and deletes itself when that binding goes. One of the group's records says that it had one.

use std::collections::BTreeMap;

use ferrybus_adapter_kit::{found, permitted};
use ferrybus_core::adapter::{GroupRecords, Resource, errors};
use ferrybus_core::{Result, Topic};
use lapin::ExchangeKind;
use lapin::options::ExchangeDeclareOptions;

use super::GroupQueues;
use super::discovery::has_exchange;
use crate::client::RabbitMq;
use crate::errors::failed;

const MARKED: &str = "bound";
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

pub(super) async fn bind_queues(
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
