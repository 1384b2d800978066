//! The Kafka topics behind a topic and its groups.

use ferrybus_core::adapter::{Names, Provision, Resource, errors, ladder};
use ferrybus_core::{ErrorKind, FailureRecord, Result, Topic};
use rdkafka::consumer::BaseConsumer;
use rdkafka::error::RDKafkaErrorCode as Code;

use crate::Kafka;
use crate::admin::Spec;
use crate::client::{Logging, blocking, failed, once_led};
use crate::config::BATCH_BYTES;
use crate::start::Start;

/// What a retry or a dead letter adds to its message, with room to spare.
const TRAILER_BYTES: usize = 4 * FailureRecord::MAX_BYTES;

/// The names of one group's topics.
pub(crate) struct GroupTopics {
    pub source: String,
    /// For an unordered topic: one partition for each rung of the ladder. Replays take the first.
    pub retry: String,
    /// For an ordered topic: partitioned like the source.
    pub replay: String,
    pub dead: String,
    /// Who took which dead letter, since Kafka cannot delete one record.
    pub claims: String,
}

impl GroupTopics {
    pub fn new(names: &Names, topic: &str, group: &str) -> Self {
        let [retry, replay, dead, claims] =
            ["retry", "replay", "dead", "claims"].map(|role| names.of_group(topic, group, role));
        Self { source: names.plain(topic), retry, replay, dead, claims }
    }
}

fn marker(kafka: &Kafka, topic: &Topic, ordered: bool) -> String {
    kafka.config.names.marker(topic.name(), if ordered { "ordered" } else { "unordered" })
}

fn default_limit(kafka: &Kafka) -> usize {
    kafka.config.max_message_bytes.max(BATCH_BYTES) + TRAILER_BYTES
}

pub(crate) fn claims_spec(name: String) -> Spec {
    // With the broker's clock on each claim, all readers agree on which have lapsed.
    let settings = vec![
        ("cleanup.policy", "compact".to_owned()),
        ("message.timestamp.type", "LogAppendTime".to_owned()),
    ];
    Spec { name, partitions: 1, settings }
}

pub(crate) async fn create(kafka: &Kafka, specs: &[Spec]) -> Result<()> {
    if specs.is_empty() {
        return Ok(());
    }
    let replication = match kafka.config.replication {
        Some(replication) => replication.get().into(),
        None => kafka.admin.broker_count().await?.min(3),
    };
    kafka.admin.create(specs, replication).await
}

pub(crate) async fn provision_topic(kafka: &Kafka, topic: &Topic, mode: Provision) -> Result<()> {
    let exists = async |name: &str| Ok(kafka.admin.partitions(name).await?.is_some());
    let check_order = async || match exists(&marker(kafka, topic, !topic.is_ordered())).await {
        Ok(true) => Err(errors::order_mismatch(topic)),
        // Someone who may use only the topic itself cannot see a marker.
        Err::<_, ferrybus_core::Error>(error) if error.kind() != ErrorKind::Denied => Err(error),
        _ => Ok(()),
    };
    check_order().await?;
    let name = kafka.config.names.plain(topic.name());
    let mut missing = Vec::new();
    if !exists(&name).await? {
        let retention = topic.retention().as_millis().min(i64::MAX as u128).to_string();
        let settings = vec![
            ("retention.ms", retention),
            ("max.message.bytes", default_limit(kafka).to_string()),
        ];
        missing.push(Spec { name, partitions: topic.partitions().into(), settings });
    }
    if mode != Provision::Create {
        return if missing.is_empty() { Ok(()) } else { Err(errors::missing_topic(topic.name())) };
    }
    create(kafka, &missing).await?;
    let name = marker(kafka, topic, topic.is_ordered());
    if !exists(&name).await? {
        create(kafka, &[Spec { name, partitions: 1, settings: Vec::new() }]).await?;
        // Someone may have declared the opposite at the same moment.
        check_order().await?;
    }
    Ok(())
}

pub(crate) async fn provision_group(
    kafka: &Kafka,
    topic: &Topic,
    group: &str,
    mode: Provision,
) -> Result<()> {
    let GroupTopics { source, retry, replay, dead, claims } =
        GroupTopics::new(&kafka.config.names, topic.name(), group);
    let partitions = kafka
        .admin
        .partitions(&source)
        .await?
        .ok_or_else(|| errors::missing_topic(topic.name()))?;
    let limit =
        kafka.admin.max_message_bytes(&source).await?.unwrap_or(0).max(default_limit(kafka))
            + TRAILER_BYTES;
    let copies = |name, partitions, retention: i64| {
        let settings = vec![
            ("cleanup.policy", "delete".to_owned()),
            ("retention.ms", retention.to_string()),
            ("retention.bytes", "-1".to_owned()),
            ("max.message.bytes", limit.min(i32::MAX as usize).to_string()),
        ];
        Spec { name, partitions, settings }
    };
    let retention =
        topic.retention().as_millis().clamp(7 * 24 * 3_600_000, i64::MAX as u128) as i64;
    let returns = if topic.is_ordered() {
        copies(replay, partitions, retention)
    } else {
        copies(retry, ladder::RUNGS.len(), retention)
    };
    let mut missing = Vec::new();
    for spec in [returns, copies(dead, 1, -1), claims_spec(claims)] {
        match kafka.admin.partitions(&spec.name).await? {
            Some(present) if present >= spec.partitions => {}
            _ if mode != Provision::Create => {
                let resource = Resource::new("topic", spec.name);
                return Err(errors::missing_resource(topic.name(), group, &resource));
            }
            Some(_) => kafka.admin.grow(&spec.name, spec.partitions).await?,
            None => missing.push(spec),
        }
    }
    create(kafka, &missing).await?;
    pin_start(kafka, source, group).await
}

async fn pin_start(kafka: &Kafka, source: String, group: &str) -> Result<()> {
    let (start, config) = (kafka.config.start, kafka.config.consumer(group));
    if start == Start::Beginning {
        return Ok(());
    }
    let pin = move || {
        let outsider: BaseConsumer<_> =
            config.create_with_context(Logging::default()).map_err(failed)?;
        once_led(|| start.pin(&outsider, &source)).or_else(|cause| {
            match cause.rdkafka_error_code() {
                // A running group takes commits from its members alone.
                Some(Code::UnknownMemberId | Code::RebalanceInProgress) => {
                    tracing::warn!(
                        source,
                        "the group is running, so its start is set when a member subscribes"
                    );
                    Ok(())
                }
                _ => Err(failed(cause).context("cannot set the group's start")),
            }
        })
    };
    blocking(pin).await
}

pub(crate) async fn missing(kafka: &Kafka, topic: &Topic, group: &str) -> Result<Vec<Resource>> {
    match provision_topic(kafka, topic, Provision::Verify).await {
        Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
        _ => {}
    }
    let GroupTopics { source, retry, replay, dead, claims } =
        GroupTopics::new(&kafka.config.names, topic.name(), group);
    let returns = if topic.is_ordered() { replay } else { retry };
    let mut missing = Vec::new();
    for name in [source, marker(kafka, topic, topic.is_ordered()), returns, dead, claims] {
        if kafka.admin.partitions(&name).await?.is_none() {
            missing.push(Resource::new("topic", name));
        }
    }
    Ok(missing)
}

pub(crate) async fn delete_group(kafka: &Kafka, topic: &Topic, group: &str) -> Result<()> {
    let GroupTopics { retry, replay, dead, claims, .. } =
        GroupTopics::new(&kafka.config.names, topic.name(), group);
    // The group's offsets stay: they may cover other topics, and Kafka expires them by itself.
    kafka.admin.delete(&[retry, replay, dead, claims]).await
}

pub(crate) async fn delete_topic(kafka: &Kafka, topic: &Topic) -> Result<()> {
    kafka
        .admin
        .delete(&[
            kafka.config.names.plain(topic.name()),
            marker(kafka, topic, true),
            marker(kafka, topic, false),
        ])
        .await
}
