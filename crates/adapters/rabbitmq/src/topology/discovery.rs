//! Finding out how a topic was laid out, with few rights.

use ferrybus_adapter_kit::{found, permitted};
use ferrybus_core::adapter::errors;
use ferrybus_core::{Order, Result, Topic};
use lapin::ExchangeKind;
use lapin::options::ExchangeDeclareOptions;
use lapin::types::FieldTable;

use super::layout::{Layout, MAX_SHARDS};
use super::queues::{GroupQueues, has_queue};
use crate::client::RabbitMq;

/// The alias for the exchange with no name, which routes by a queue's name. It is always there.
pub(crate) const DEFAULT_EXCHANGE: &str = "amq.default";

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
    if exchange == DEFAULT_EXCHANGE {
        return Ok(Some(Layout::Unordered));
    } else if has_exchange(rabbit, &exchange).await? == Some(false) {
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

/// The queues of a group, whatever its topic's ordering is.
pub(crate) async fn queues_of(
    rabbit: &RabbitMq,
    topic: &str,
    group: &str,
) -> Result<(Layout, GroupQueues)> {
    let layout = find_layout(rabbit, &Topic::new(topic, Order::PerKey), Some(group)).await?;
    let layout = layout.ok_or_else(|| errors::missing_group(topic, group))?;
    Ok((layout, GroupQueues::new(&rabbit.names, topic, group, layout)))
}
