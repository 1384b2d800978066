//! How a topic spreads its messages, and finding that out with few rights.

use ferrybus_adapter_kit::{found, permitted};
use ferrybus_core::adapter::{Names, errors, stable_hash};
use ferrybus_core::{Message, Result, Topic};
use lapin::ExchangeKind;
use lapin::options::ExchangeDeclareOptions;
use lapin::types::FieldTable;

use super::queues::{GroupQueues, has_queue};
use crate::RabbitMq;
use crate::wire::Overtaking;

pub(super) const MAX_SHARDS: u16 = 64;

/// How a topic's exchange spreads messages over a group's queues.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Layout {
    /// A fanout exchange, and one queue for each group.
    Unordered,
    /// A direct exchange, and this many queues for each group, each with one active consumer.
    Ordered(u16),
}

pub(crate) fn shard_of(key: &[u8], shards: usize) -> usize {
    (stable_hash(key) % shards as u64) as usize
}

impl Layout {
    pub fn of(topic: &Topic) -> Self {
        if topic.is_ordered() { Self::Ordered(topic.partitions()) } else { Self::Unordered }
    }

    /// AMQP cannot read an exchange's settings, but it can ask whether a name exists.
    pub fn marker(self, names: &Names, topic: &str) -> String {
        match self {
            Self::Unordered => names.marker(topic, "unordered"),
            Self::Ordered(shards) => names.marker(topic, &format!("ordered-{shards}")),
        }
    }

    pub fn shard(self, message: &Message) -> usize {
        match self {
            Self::Unordered => 0,
            Self::Ordered(shards) => shard_of(message.key().map_or(&[], |key| key), shards.into()),
        }
    }

    pub fn overtaking(self) -> Overtaking {
        if self == Self::Unordered { Overtaking::Allowed } else { Overtaking::Never }
    }

    pub fn routing_key(self, message: &Message) -> String {
        match self {
            Self::Unordered => String::new(),
            Self::Ordered(_) => self.shard(message).to_string(),
        }
    }
}

/// `None` if this user may not ask. From RabbitMQ 4.2.7 on, that takes some right to the exchange.
pub(super) async fn has_exchange(rabbit: &RabbitMq, name: &str) -> Result<Option<bool>> {
    let passive = ExchangeDeclareOptions { passive: true, ..Default::default() };
    let channel = rabbit.link.channel().await?;
    let asking =
        channel.exchange_declare(name.into(), ExchangeKind::Fanout, passive, FieldTable::default());
    Ok(permitted(found(channel.ask(asking).await))?.map(|answer| answer.is_some()))
}

/// The layout that the topic was created with, or `None` if there is no such topic.
pub(crate) async fn find_layout(
    rabbit: &RabbitMq,
    topic: &Topic,
    group: Option<&str>,
) -> Result<Option<Layout>> {
    let exchange = rabbit.names.plain(topic.name());
    if has_exchange(rabbit, &exchange).await? == Some(false) {
        return Ok(None);
    }
    let likely = [Layout::of(topic), Layout::Unordered, Layout::of(&Topic::ordered(""))];
    for layout in likely.into_iter().chain((1..=MAX_SHARDS).map(Layout::Ordered)) {
        match has_exchange(rabbit, &layout.marker(&rabbit.names, topic.name())).await? {
            Some(true) => return Ok(Some(layout)),
            None if !rabbit.names.is_alias(&exchange) => {
                return infer(rabbit, topic, group).await.map(Some);
            }
            None => break,
            Some(false) => {}
        }
    }
    // Someone else made the exchange, and it does not spread keys.
    Ok(Some(Layout::Unordered))
}

/// For a user who may not see the markers. A group's queues tell the layout, and a publisher has
/// only the topic's declaration to go by.
async fn infer(rabbit: &RabbitMq, topic: &Topic, group: Option<&str>) -> Result<Layout> {
    let Some(group) = group else { return Ok(Layout::of(topic)) };
    let shards = |layout| GroupQueues::new(&rabbit.names, topic.name(), group, layout).shards;
    let mut count = 0;
    for queue in shards(Layout::Ordered(MAX_SHARDS)) {
        if has_queue(&rabbit.link, &queue).await? != Some(true) {
            break;
        }
        count += 1;
    }
    Ok(match count {
        0 if has_queue(&rabbit.link, &shards(Layout::Unordered)[0]).await? == Some(true) => {
            Layout::Unordered
        }
        0 => Layout::of(topic),
        count => Layout::Ordered(count),
    })
}

pub(crate) async fn layout(
    rabbit: &RabbitMq,
    topic: &Topic,
    group: Option<&str>,
) -> Result<Layout> {
    let found = find_layout(rabbit, topic, group).await?;
    check_order(topic, found.ok_or_else(|| errors::missing_topic(topic.name()))?)
}

pub(super) fn check_order(topic: &Topic, layout: Layout) -> Result<Layout> {
    if (layout != Layout::Unordered) == topic.is_ordered() {
        Ok(layout)
    } else {
        Err(errors::order_mismatch(topic))
    }
}
