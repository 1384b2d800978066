//! The Kafka topics behind a topic and its groups.

use std::time::Duration;

use ferrybus_adapter_kit::{found, permitted, unless};
use ferrybus_core::adapter::{Names, Provision, Resource, errors, ladder};
use ferrybus_core::{Error, ErrorKind, FailureRecord, Result, Topic};
use tokio::time::{Instant, sleep};

use crate::admin::{Settings, Spec};
use crate::client::Kafka;
use crate::config::{BATCH_BYTES, Start};
use crate::connection::FAILOVER;
use crate::reader::StandaloneConsumer;
use crate::records::Records;
use crate::threads::blocking;

/// What a retry or a dead letter adds to its message, with room to spare.
pub(crate) const TRAILER_BYTES: usize = 4 * FailureRecord::MAX_BYTES;
const MARGIN: Duration = Duration::from_secs(2);
const FOR_EVER: i64 = -1;
const WEEK_MS: i64 = 7 * 24 * 3_600_000;
/// Kafka compacts only closed segments. Some services allow no shorter time than this.
const RECORDS_SEGMENT_MS: i64 = 4 * 3_600_000;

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
    pub records: String,
}

impl GroupTopics {
    pub fn new(names: &Names, topic: &str, group: &str) -> Self {
        let [retry, replay, dead, claims, records] =
            ["retry", "replay", "dead", "claims", "records"]
                .map(|role| names.of_group(topic, group, role));
        Self { source: names.plain(topic), retry, replay, dead, claims, records }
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
    kafka.admin.create(specs, kafka.config.replication.map(|replicas| replicas.get().into())).await
}

fn retention_ms(topic: &Topic) -> i64 {
    topic.retention().as_millis().min(i64::MAX as u128) as i64
}

fn source_spec(kafka: &Kafka, topic: &Topic) -> Spec {
    let settings = vec![
        ("retention.ms", retention_ms(topic).to_string()),
        ("max.message.bytes", default_limit(kafka).to_string()),
    ];
    Spec {
        name: kafka.config.names.plain(topic.name()),
        partitions: topic.partitions().into(),
        settings,
    }
}

fn marker_spec(kafka: &Kafka, topic: &Topic) -> Spec {
    Spec { name: marker(kafka, topic, topic.is_ordered()), partitions: 1, settings: Vec::new() }
}

/// How long retries and replays are kept: as long as their source, and at least for a week.
fn returns_retention(topic: &Topic, source: &Settings) -> i64 {
    let is_only_compacted =
        source.get("cleanup.policy").is_some_and(|it: String| !it.contains("delete"));
    match source.get("retention.ms").unwrap_or(retention_ms(topic)) {
        millis if millis < 0 || is_only_compacted => FOR_EVER,
        millis => millis.max(WEEK_MS),
    }
}

/// The topic for retries or replays, those for dead letters and claims, and that for records.
fn group_specs(
    kafka: &Kafka,
    topic: &Topic,
    group: &str,
    partitions: usize,
    source: &Settings,
) -> [Spec; 4] {
    let GroupTopics { retry, replay, dead, claims, records, .. } =
        GroupTopics::new(&kafka.config.names, topic.name(), group);
    let limit =
        source.get("max.message.bytes").unwrap_or(0).max(default_limit(kafka)) + TRAILER_BYTES;
    let copies = |name, partitions, retention: i64| {
        let settings = vec![
            ("cleanup.policy", "delete".to_owned()),
            ("retention.ms", retention.to_string()),
            ("retention.bytes", "-1".to_owned()),
            ("max.message.bytes", limit.min(i32::MAX as usize).to_string()),
        ];
        Spec { name, partitions, settings }
    };
    let returns = match topic.is_ordered() {
        true => copies(replay, partitions, returns_retention(topic, source)),
        false => copies(retry, ladder::RUNGS.len(), returns_retention(topic, source)),
    };
    let settings = vec![
        ("cleanup.policy", "compact".to_owned()),
        ("segment.ms", RECORDS_SEGMENT_MS.to_string()),
    ];
    [
        returns,
        copies(dead, 1, FOR_EVER),
        claims_spec(claims),
        Spec { name: records, partitions: 1, settings },
    ]
}

pub(crate) async fn provision_topic(kafka: &Kafka, topic: &Topic, mode: Provision) -> Result<()> {
    let exists = async |name: &str| Ok(kafka.admin.partitions(name).await?.is_some());
    let check_order = async || match exists(&marker(kafka, topic, !topic.is_ordered())).await {
        Ok(true) => Err(errors::order_mismatch(topic)),
        // Someone who may use only the topic itself cannot see a marker.
        Err::<_, Error>(error) if error.kind() != ErrorKind::Denied => Err(error),
        _ => Ok(()),
    };
    check_order().await?;
    let source = source_spec(kafka, topic);
    let is_alias = kafka.config.names.is_alias(&source.name);
    if exists(&source.name).await? {
        kafka.theirs.lock().extend(is_alias.then_some(source.name));
    } else if mode == Provision::Create && !kafka.theirs.lock().contains(&source.name) {
        create(kafka, &[source]).await?;
    } else if is_alias {
        let text = format!("`{}`, the alias of topic `{topic}`, does not exist", source.name);
        return Err(Error::new(ErrorKind::NotFound, text));
    } else {
        return Err(errors::missing_topic(topic.name()));
    }
    if mode != Provision::Create {
        return Ok(());
    }
    let marker = marker_spec(kafka, topic);
    if !exists(&marker.name).await? {
        create(kafka, &[marker]).await?;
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
    let source = kafka.config.names.plain(topic.name());
    let partitions = kafka
        .admin
        .partitions(&source)
        .await?
        .ok_or_else(|| errors::missing_topic(topic.name()))?;
    let settings = kafka.admin.settings(&source).await?;
    let [returns, dead, claims, records] = group_specs(kafka, topic, group, partitions, &settings);
    let (returns_name, mut missing) = (returns.name.clone(), Vec::new());
    for spec in [returns, dead, claims] {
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
    if mode == Provision::Create {
        let is_new = missing.iter().any(|spec| spec.name == returns_name);
        tokio::try_join!(create(kafka, &missing), create_records(kafka, records))?;
        if !is_new && !kafka.config.names.is_alias(&returns_name) {
            lengthen_retention(kafka, &returns_name, returns_retention(topic, &settings)).await?;
        }
    }
    pin_start(kafka, topic, group).await
}

/// The group works without it, so a refusal is no error.
async fn create_records(kafka: &Kafka, spec: Spec) -> Result<()> {
    if permitted(kafka.admin.partitions(&spec.name).await)? != Some(None) {
        return Ok(());
    }
    create(kafka, &[spec]).await.or_else(|error| match error.kind() {
        ErrorKind::Denied | ErrorKind::Config => {
            tracing::warn!(%error, "the group has no topic for its records");
            Ok(())
        }
        _ => Err(error),
    })
}

/// The source's retention may have been raised since this topic was made.
async fn lengthen_retention(kafka: &Kafka, name: &str, wanted: i64) -> Result<()> {
    let settings = kafka.admin.settings(name).await?;
    let is_shorter = |present: i64| present >= 0 && (wanted == FOR_EVER || present < wanted);
    if settings.get("retention.ms").is_some_and(is_shorter)
        && permitted(
            kafka.admin.change(name, &settings, "retention.ms", &wanted.to_string()).await,
        )?
        .is_none()
    {
        tracing::warn!(
            "`{name}` may delete retries before their source would; set its `retention.ms` to {wanted}"
        );
    }
    Ok(())
}

async fn pin_start(kafka: &Kafka, topic: &Topic, group: &str) -> Result<()> {
    let (start, source) = (kafka.config.start, kafka.config.names.plain(topic.name()));
    if start == Start::Beginning {
        return Ok(());
    }
    let (id, standalone) =
        (kafka.admin.topic_id(&source).await?, StandaloneConsumer::new(&kafka.config, group)?);
    let records = Records::new(kafka, topic.name(), group).if_present().await?;
    let pinned =
        blocking(move || start.pin(standalone.consumer(), &source, id, records.as_ref())).await;
    match unless(ErrorKind::Conflict, pinned)
        .map_err(|error| error.context("cannot set the group's start"))?
    {
        None => {
            tracing::warn!(%topic, "the group is running, so its start is set when a member subscribes")
        }
        Some(None) => {}
        Some(Some(marks)) => drop(permitted(marks.await.into_iter().collect::<Result<()>>())?),
    }
    Ok(())
}

pub(crate) async fn missing(kafka: &Kafka, topic: &Topic, group: &str) -> Result<Vec<Resource>> {
    found(provision_topic(kafka, topic, Provision::Verify).await)?;
    let source = source_spec(kafka, topic);
    let partitions = kafka.admin.partitions(&source.name).await?.unwrap_or(source.partitions);
    let of_group =
        group_specs(kafka, topic, group, partitions, &kafka.admin.settings(&source.name).await?);
    let mut missing = Vec::new();
    for spec in [source, marker_spec(kafka, topic)].into_iter().chain(of_group) {
        if kafka.admin.partitions(&spec.name).await?.is_none() {
            missing.push(spec.resource());
        }
    }
    Ok(missing)
}

/// Those with an alias are someone else's.
async fn delete_own(kafka: &Kafka, names: impl IntoIterator<Item = String>) -> Result<()> {
    let own = Vec::from_iter(names.into_iter().filter(|name| !kafka.config.names.is_alias(name)));
    kafka.admin.delete(&own).await
}

pub(crate) async fn delete_group(kafka: &Kafka, topic: &Topic, group: &str) -> Result<()> {
    let GroupTopics { source, retry, replay, dead, claims, records } =
        GroupTopics::new(&kafka.config.names, topic.name(), group);
    // The group itself stays, since it may read other topics.
    let id = kafka.config.names.plain(group);
    if !kafka.config.names.is_alias(&id) {
        let partitions = kafka.admin.partition_list(&[&source]).await?;
        // A member that was killed counts as running until its session ends.
        let deadline = Instant::now() + (kafka.config.session_timeout + MARGIN).min(FAILOVER);
        while !kafka.admin.delete_offsets(id.clone(), partitions.clone()).await? {
            if Instant::now() >= deadline {
                tracing::warn!(%topic, group, "the group is still running, so Kafka keeps its offsets");
                break;
            }
            sleep(MARGIN / 10).await;
        }
    }
    delete_own(kafka, [retry, replay, dead, claims, records]).await
}

pub(crate) async fn delete_topic(kafka: &Kafka, topic: &Topic) -> Result<()> {
    let source = kafka.config.names.plain(topic.name());
    delete_own(kafka, [source, marker(kafka, topic, true), marker(kafka, topic, false)]).await
}
