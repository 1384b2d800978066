//! The topics and subscriptions behind a topic and its groups.

use std::time::Duration;

use ferrybus_adapter_kit::{TARGET, found, hashed_name, permitted, unless};
use ferrybus_core::adapter::{Provision, Resource, errors};
use ferrybus_core::{Error, ErrorKind, Result, Topic};
use google_cloud_gax::paginator::ItemPaginator;
use google_cloud_pubsub::model::{ExpirationPolicy, Subscription};

use crate::client::PubSub;
use crate::errors::failed;

const ORDER_LABEL: &str = "ferrybus-order";
pub(crate) const SHORTEST_ACK_DEADLINE: i32 = 10;
const FIRST_LOOK_WAIT: Duration = Duration::from_millis(100);
const LONGEST_LOOK_WAIT: Duration = Duration::from_secs(2);
const SIGHTINGS_AFTER_A_MISS: u32 = 5;

/// Full resource names.
pub(crate) struct Pair {
    pub topic: String,
    pub subscription: String,
}

pub(crate) struct GroupPaths {
    pub main: Pair,
    /// For an unordered topic: its retries and replays.
    pub retry: Pair,
    pub dead: Pair,
}

pub(crate) fn resource(kind: &'static str, path: &str) -> Resource {
    Resource::new(kind, path.rsplit('/').next().unwrap_or(path))
}

/// Google remembers for a while that a resource was not found, even once it has been created. The
/// runtime's deadline ends the wait.
pub(crate) async fn until_visible<T, F: Future<Output = Result<T>>>(
    look: impl Fn() -> F,
) -> Result<()> {
    let (mut wait, mut sightings_wanted) = (FIRST_LOOK_WAIT, SIGHTINGS_AFTER_A_MISS);
    while sightings_wanted > 0 {
        // Each of its servers remembers by itself, so one sighting proves little.
        sightings_wanted = match found(permitted(look().await))? {
            Some(_) => sightings_wanted - 1,
            None => {
                tokio::time::sleep(wait).await;
                wait = LONGEST_LOOK_WAIT.min(2 * wait);
                SIGHTINGS_AFTER_A_MISS
            }
        };
    }
    Ok(())
}

/// What a hashed name may have been, since it has `_` for `.`. Its hash tells which it was.
fn spellings(start: &str) -> Vec<String> {
    let mut all = vec![start.to_owned()];
    for (place, _) in start.match_indices('_').take(12) {
        all.extend(Vec::from_iter(
            all.iter().map(|name| [&name[..place], ".", &name[place + 1..]].concat()),
        ));
    }
    all
}

impl PubSub {
    pub(crate) fn path(&self, collection: &str, name: String) -> String {
        let is_legal = name.len() >= 3
            && name.starts_with(|c: char| c.is_ascii_alphabetic())
            && !name.to_ascii_lowercase().starts_with("goog");
        match is_legal || self.names.is_alias(&name) {
            true => self.their_path(collection, &name),
            false => self.their_path(collection, &hashed_name(&format!("n-{name}"), 255)),
        }
    }

    /// From an id, or a full name.
    pub(crate) fn their_path(&self, collection: &str, name: &str) -> String {
        match name.starts_with("projects/") {
            true => name.to_owned(),
            false => format!("projects/{}/{collection}/{name}", self.clients.project),
        }
    }

    pub(crate) async fn discover(&self) -> Result<Vec<(String, String)>> {
        let request = self.clients.subscriptions.list_subscriptions();
        let mut all = request
            .set_project(format!("projects/{}", self.clients.project))
            .set_page_size(1000)
            .by_item();
        let mut groups = Vec::new();
        while let Some(path) = all.next().await.transpose().map_err(failed)?.map(|it| it.name) {
            let name = resource("subscription", &path);
            let hashed = name.name().strip_prefix("n-").and_then(|rest| rest.split_once("---"));
            let spellings =
                hashed.map_or(vec![name.name().to_owned()], |(start, _)| spellings(start));
            let mut candidates =
                spellings.iter().filter_map(|name| self.names.group_of(name, "dead"));
            let is_it = |(topic, group): &(String, String)| {
                resource("subscription", &self.group_paths(topic, group).dead.subscription) == name
            };
            groups.extend(candidates.find(is_it));
        }
        Ok(groups)
    }

    pub(crate) fn topic_path(&self, topic: &str) -> String {
        self.path("topics", self.names.plain(topic))
    }

    pub(crate) fn records_path(&self, topic: &str, group: &str) -> String {
        self.path("topics", self.names.of_group(topic, group, "records"))
    }

    pub(crate) fn group_paths(&self, topic: &str, group: &str) -> GroupPaths {
        let [main, retry, dead] = ["main", "retry", "dead"].map(|role| {
            let path = |collection| self.path(collection, self.names.of_group(topic, group, role));
            Pair { topic: path("topics"), subscription: path("subscriptions") }
        });
        GroupPaths { main: Pair { topic: self.topic_path(topic), ..main }, retry, dead }
    }

    pub(crate) async fn subscription(&self, path: &str) -> Result<Subscription> {
        let request = self.clients.subscriptions.get_subscription().set_subscription(path);
        request.send().await.map_err(|cause| failed(cause).context(resource("subscription", path)))
    }

    /// Whether the topic is ordered, or `None` if someone else made it.
    pub(crate) async fn declared_order(&self, path: &str) -> Result<Option<bool>> {
        let topic = self.clients.topics.get_topic().set_topic(path).send().await;
        let topic = topic.map_err(|cause| failed(cause).context(resource("topic", path)))?;
        Ok(topic.labels.get(ORDER_LABEL).map(|order| order == "per-key"))
    }

    async fn create_topic(&self, path: &str, is_ordered: bool) -> Result<()> {
        let label = (ORDER_LABEL, if is_ordered { "per-key" } else { "none" });
        let created =
            self.clients.topics.create_topic().set_name(path).set_labels([label]).send().await;
        let created =
            created.map_err(|cause| failed(cause).context(format_args!("cannot create {path}")));
        unless(ErrorKind::Conflict, created)?;
        until_visible(|| self.declared_order(path)).await
    }

    /// `ordered_for` is the group, if this is its subscription to an ordered topic.
    async fn create_subscription(&self, pair: &Pair, ordered_for: Option<&str>) -> Result<()> {
        let filter = ordered_for
            .map(|group| format!(r#"NOT attributes:{TARGET} OR attributes.{TARGET} = "{group}""#));
        // The longest that each allows.
        let days = if self.clients.is_emulator { 7 } else { 31 };
        let request = self
            .clients
            .subscriptions
            .create_subscription()
            .set_name(&pair.subscription)
            .set_topic(&pair.topic)
            .set_ack_deadline_seconds(
                (self.settings.visibility_timeout.as_secs() as i32).max(SHORTEST_ACK_DEADLINE),
            )
            .set_message_retention_duration(google_cloud_wkt::Duration::clamp(days * 86_400, 0))
            // With no time to live, an idle subscription is never deleted.
            .set_expiration_policy(ExpirationPolicy::new())
            .set_enable_message_ordering(ordered_for.is_some())
            .set_filter(filter.unwrap_or_default());
        let created = request.send().await;
        let created = created.map_err(|cause| {
            failed(cause).context(format_args!("cannot create {}", pair.subscription))
        });
        unless(ErrorKind::Conflict, created)?;
        until_visible(|| self.subscription(&pair.subscription)).await
    }

    /// For a name from `Names`. Someone else's topic stays.
    pub(crate) async fn remove_topic(&self, name: String) -> Result<()> {
        if self.names.is_alias(&name) {
            return Ok(());
        }
        let path = self.path("topics", name);
        let deleted = self.clients.topics.delete_topic().set_topic(path).send().await;
        found(deleted.map_err(failed)).map(drop)
    }
}

pub(crate) async fn provision_topic(pubsub: &PubSub, topic: &Topic, mode: Provision) -> Result<()> {
    let path = pubsub.topic_path(topic.name());
    // The publisher and subscriber roles may not look at a topic.
    let look = async || found(permitted(pubsub.declared_order(&path).await));
    let mut order = look().await?;
    if order.is_none() && mode == Provision::Create {
        pubsub.create_topic(&path, topic.is_ordered()).await?;
        order = look().await?;
    }
    match order.ok_or_else(|| errors::missing_topic(topic.name()))?.flatten() {
        Some(is_ordered) if is_ordered != topic.is_ordered() => Err(errors::order_mismatch(topic)),
        _ => Ok(()),
    }
}

pub(crate) async fn provision_group(
    pubsub: &PubSub,
    topic: &Topic,
    group: &str,
    mode: Provision,
) -> Result<()> {
    let paths = pubsub.group_paths(topic.name(), group);
    let provision = async |pair: &Pair| {
        let is_main = pair.subscription == paths.main.subscription;
        let name = resource("subscription", &pair.subscription);
        match found(permitted(pubsub.subscription(&pair.subscription).await))? {
            // Google may name a project by its number.
            Some(Some(it)) if resource("topic", &it.topic) != resource("topic", &pair.topic) => {
                let text =
                    format!("{name} gets the messages of {}, not of {}", it.topic, pair.topic);
                Err(Error::new(ErrorKind::Config, text))
            }
            Some(Some(it)) if is_main && it.enable_message_ordering != topic.is_ordered() => {
                Err(errors::order_mismatch(topic).context(name))
            }
            Some(_) => Ok(()),
            None if mode != Provision::Create => {
                Err(errors::missing_resource(topic.name(), group, &name))
            }
            None => {
                if !is_main {
                    pubsub.create_topic(&pair.topic, false).await?;
                }
                pubsub
                    .create_subscription(pair, (is_main && topic.is_ordered()).then_some(group))
                    .await
            }
        }
    };
    // The main one comes last, so that a group gets no message before it has the rest.
    let retry = async { if topic.is_ordered() { Ok(()) } else { provision(&paths.retry).await } };
    // The group works without records, so a lack of rights is no error here.
    let records = async {
        let path = pubsub.records_path(topic.name(), group);
        if mode == Provision::Create
            && found(permitted(pubsub.declared_order(&path).await))?.is_none()
        {
            permitted(pubsub.create_topic(&path, false).await)?;
        }
        Ok(())
    };
    tokio::try_join!(provision(&paths.dead), retry, records)?;
    provision(&paths.main).await
}

pub(crate) async fn missing(pubsub: &PubSub, topic: &Topic, group: &str) -> Result<Vec<Resource>> {
    found(provision_topic(pubsub, topic, Provision::Verify).await)?;
    let mut missing = Vec::new();
    let GroupPaths { main, retry, dead } = pubsub.group_paths(topic.name(), group);
    for pair in [main, dead].into_iter().chain((!topic.is_ordered()).then_some(retry)) {
        if found(pubsub.declared_order(&pair.topic).await)?.is_none() {
            missing.push(resource("topic", &pair.topic));
        }
        if found(pubsub.subscription(&pair.subscription).await)?.is_none() {
            missing.push(resource("subscription", &pair.subscription));
        }
    }
    let records = pubsub.records_path(topic.name(), group);
    if found(pubsub.declared_order(&records).await)?.is_none() {
        missing.push(resource("topic", &records));
    }
    Ok(missing)
}

pub(crate) async fn delete_group(pubsub: &PubSub, topic: &Topic, group: &str) -> Result<()> {
    let name = |role| pubsub.names.of_group(topic.name(), group, role);
    for name in ["main", "retry", "dead"].map(name) {
        if !pubsub.names.is_alias(&name) {
            let request = pubsub.clients.subscriptions.delete_subscription();
            let deleted = request.set_subscription(pubsub.path("subscriptions", name)).send().await;
            found(deleted.map_err(failed))?;
        }
    }
    let remove = |role| pubsub.remove_topic(name(role));
    tokio::try_join!(remove("retry"), remove("dead"), remove("records")).map(drop)
}
