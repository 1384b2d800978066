//! The exchanges and queues behind a topic and its groups.

mod bindings;
mod discovery;
mod layout;
mod queues;
mod watch;

use ferrybus_adapter_kit::{found, permitted};
use ferrybus_core::adapter::{Counts, GroupRecords, Provision, Resource, errors};
use ferrybus_core::{Error, ErrorKind, Result, Topic};
use futures_util::future::try_join_all;
use lapin::ExchangeKind;
use lapin::options::ExchangeDeclareOptions;
use lapin::types::FieldTable;

pub(crate) use self::discovery::{DEFAULT_EXCHANGE, layout, queues_of};
use self::discovery::{check_order, find_layout};
use self::layout::MAX_SHARDS;
pub(crate) use self::layout::{Layout, shard_of};
use self::queues::absent;
pub(crate) use self::queues::{GroupQueues, has_queue};
pub(crate) use self::watch::Watch;
use crate::client::RabbitMq;
use crate::dead_letters::catalogue;
use crate::errors::failed;

/// A topic's exchanges, each with whether it is internal. The marker comes first, so that the topic
/// is never seen without it.
fn exchanges(rabbit: &RabbitMq, topic: &Topic) -> [(String, ExchangeKind, bool); 2] {
    let is_routed =
        rabbit.routing.bindings(topic).next().or(rabbit.routing.pattern(topic)).is_some();
    let kind = match (topic.is_ordered(), is_routed) {
        (true, _) => ExchangeKind::Direct,
        (false, true) => ExchangeKind::Topic,
        (false, false) => ExchangeKind::Fanout,
    };
    let marker = Layout::of(topic).marker(&rabbit.names, topic.name());
    [(marker, ExchangeKind::Fanout, true), (rabbit.names.plain(topic.name()), kind, false)]
}

pub(crate) async fn provision_topic(
    rabbit: &RabbitMq,
    topic: &Topic,
    mode: Provision,
) -> Result<()> {
    rabbit.routing.check(topic)?;
    if topic.is_ordered() && topic.partitions() > MAX_SHARDS {
        let text = format!(
            "topic `{topic}` asks for {} partitions, and the limit on RabbitMQ is {MAX_SHARDS}",
            topic.partitions()
        );
        return Err(Error::new(ErrorKind::Config, text));
    }
    match find_layout(rabbit, topic, None).await? {
        Some(layout) => return check_order(topic, layout).map(drop),
        None if mode != Provision::Create => return Err(errors::missing_topic(topic.name())),
        None => {}
    }
    let channel = rabbit.link.channel().await?;
    for (name, kind, internal) in exchanges(rabbit, topic) {
        let options = ExchangeDeclareOptions { durable: true, internal, ..Default::default() };
        channel
            .ask(channel.exchange_declare(name.into(), kind, options, FieldTable::default()))
            .await?;
    }
    Ok(())
}

/// Returns whether the group's bindings had gone with an earlier exchange of this name.
pub(crate) async fn provision_group(
    rabbit: &RabbitMq,
    topic: &Topic,
    group: &str,
    mode: Provision,
) -> Result<bool> {
    let layout = layout(rabbit, topic, Some(group)).await?;
    let queues = GroupQueues::new(&rabbit.names, topic.name(), group, layout);
    let absent = absent(rabbit, queues.required()).await?;
    // An aliased queue is never bound, so creating one would lose the group's messages.
    let is_theirs = |queue: &String| rabbit.names.is_alias(queue) && queues.shards.contains(queue);
    if let Some(queue) = absent.iter().rfind(|queue| mode != Provision::Create || is_theirs(queue))
    {
        return Err(errors::missing_resource(topic.name(), group, &Resource::new("queue", *queue)));
    } else if mode != Provision::Create {
        return Ok(false);
    }
    if !absent.is_empty()
        && let Err(error) = catalogue::add(rabbit, topic.name(), group).await
    {
        tracing::warn!(%error, group, "the group works, but `ferrybus dlq groups` will not find it");
    }
    for queue in &absent {
        queues.declare(rabbit, queue).await?;
    }
    let held = self::absent(rabbit, queues.held.iter()).await?;
    permitted(try_join_all(held.into_iter().map(|queue| queues.declare(rabbit, queue))).await)?;
    let has_new_queues = absent.iter().any(|queue| queues.shards.contains(queue));
    let has_records = has_queue(&rabbit.link, &queues.records).await?;
    let had_marker = bindings::has_had_marker(rabbit, &queues).await.unwrap_or(false);
    let marking = bindings::bind(rabbit, topic, group, &queues, has_new_queues).await?;
    let recording = async {
        if has_records == Some(false) {
            queues.declare(rabbit, &queues.records).await?;
        } else if had_marker == marking.now {
            return Ok(None);
        }
        // A new stream needs a first message anyway: a reader cannot tell an empty one from a slow one.
        permitted(queues.records(rabbit).write(&marking.record()).await)
    };
    // The group works without them, as it must where streams are not allowed.
    if let Err(error) = recording.await {
        tracing::warn!(%error, stream = queues.records, "cannot prepare the group's records");
    }
    Ok(had_marker && !marking.before && !has_new_queues)
}

/// As [`provision_group`], where no consumer is running that could report a gap.
pub(crate) async fn provision_and_log(
    rabbit: &RabbitMq,
    topic: &Topic,
    group: &str,
    mode: Provision,
) -> Result<()> {
    if provision_group(rabbit, topic, group, mode).await? {
        let cause = bindings::GAP;
        tracing::error!("group `{group}` may have lost messages of topic `{topic}`: {cause}");
    }
    Ok(())
}

pub(crate) async fn missing(
    rabbit: &RabbitMq,
    topic: &Topic,
    group: &str,
) -> Result<Vec<Resource>> {
    let mut missing = Vec::new();
    let layout = match found(provision_topic(rabbit, topic, Provision::Verify).await)? {
        Some(()) => layout(rabbit, topic, Some(group)).await?,
        None => {
            missing.extend(exchanges(rabbit, topic).map(|(name, kind, internal)| {
                let kind = format!("{kind:?}").to_lowercase();
                let settings = [("type", kind), ("internal", internal.to_string())];
                Resource::new("exchange", name).with_settings(settings)
            }));
            Layout::of(topic)
        }
    };
    let queues = GroupQueues::new(&rabbit.names, topic.name(), group, layout);
    let absent = absent(rabbit, queues.all()).await?;
    missing.extend(absent.iter().map(|queue| queues.resource(queue)));
    missing.extend(bindings::missing(rabbit, topic, group, &queues, &absent).await?);
    Ok(missing)
}

/// AMQP counts only the messages that no consumer holds.
pub(crate) async fn counts(rabbit: &RabbitMq, topic: &str, group: &str) -> Result<Counts> {
    let (_, GroupQueues { shards, held, rungs, dead, .. }) =
        queues_of(rabbit, topic, group).await?;
    let count = async |queue: &str| {
        let found = rabbit.link.channel().await?.look(queue).await?;
        found
            .map(|it| u64::from(it.message_count()))
            .ok_or_else(|| errors::missing_group(topic, group))
    };
    let mut backlog = 0;
    for queue in shards.iter().chain(&rungs) {
        backlog += count(queue).await?;
    }
    for queue in &held {
        backlog += permitted(found(count(queue).await))?.flatten().unwrap_or(0);
    }
    Ok(Counts::new(backlog, count(&dead).await?))
}

/// Each instance has one consumer on the group's first queue. On an ordered topic the broker counts
/// only the active one, so there it can tell only that there is none.
pub(crate) async fn instances(rabbit: &RabbitMq, topic: &str, group: &str) -> Result<Option<u64>> {
    let (layout, GroupQueues { shards, .. }) = queues_of(rabbit, topic, group).await?;
    let found = rabbit.link.channel().await?.look(&shards[0]).await?;
    let count = found.map(|queue| queue.consumer_count().into());
    Ok(count.filter(|count| *count == 0 || matches!(layout, Layout::Unordered)))
}

pub(crate) async fn delete_group(rabbit: &RabbitMq, topic: &Topic, group: &str) -> Result<()> {
    let layout = find_layout(rabbit, topic, Some(group)).await?.unwrap_or(Layout::of(topic));
    let queues = GroupQueues::new(&rabbit.names, topic.name(), group, layout);
    // A stop moves prefetched messages there, which no handler has seen.
    if let ([main], [first, ..]) = (&queues.shards[..], &queues.rungs[..])
        && rabbit.names.is_alias(main)
        && rabbit.link.channel().await?.look(first).await?.is_some_and(|it| it.message_count() > 0)
    {
        let text = format!(
            "`{first}` still has messages from `{main}`; run a consumer until they are handled"
        );
        return Err(Error::new(ErrorKind::Conflict, text));
    }
    let delete = async || {
        let channel = rabbit.link.channel().await?;
        for queue in queues.all().filter(|queue| !rabbit.names.is_alias(queue)) {
            let deletion = channel.queue_delete(queue.as_str().into(), Default::default());
            deletion.await.map_err(failed)?;
        }
        // The first release made this queue for each group. A refusal closes its channel.
        let (trials, spare) =
            (rabbit.names.of_group(topic.name(), group, "trials"), rabbit.link.channel().await?);
        permitted(spare.ask(spare.queue_delete(trials.into(), Default::default())).await)?;
        let marker = bindings::marker(rabbit, topic, group);
        channel.exchange_delete(marker.into(), Default::default()).await.map_err(failed)
    };
    // The broker closes a connection that begins to read a stream while the stream is being deleted.
    // A consumer of this bus may be reading the group's records, on the same connection.
    let mut retries_left = 3;
    while let Err(error) = delete().await {
        if !error.is_temporary() || retries_left == 0 {
            return Err(error);
        }
        retries_left -= 1;
    }
    // A note that stays behind does no harm.
    let _ = catalogue::remove(rabbit, topic.name(), group).await;
    Ok(())
}

pub(crate) async fn delete_topic(rabbit: &RabbitMq, topic: &Topic) -> Result<()> {
    let exchange = rabbit.names.plain(topic.name());
    if rabbit.names.is_alias(&exchange) {
        return Ok(());
    }
    let Some(layout) = find_layout(rabbit, topic, None).await? else { return Ok(()) };
    let channel = rabbit.link.channel().await?;
    for exchange in [exchange, layout.marker(&rabbit.names, topic.name())] {
        channel.exchange_delete(exchange.into(), Default::default()).await.map_err(failed)?;
    }
    Ok(())
}
