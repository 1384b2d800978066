//! Topics, subscriptions and queues, through the management API, which speaks Atom.

use std::sync::Arc;
use std::time::Duration;

use ferrybus_adapter_kit::{QueueSettings, found, hashed_name, unless};
use ferrybus_core::adapter::errors::bad_url;
use ferrybus_core::adapter::{Capabilities, Names, Resource, async_trait};
use ferrybus_core::{Error, ErrorKind, Result};
use reqwest::{Client, Method};
use roxmltree::{Document, Node};

use super::status::status;
use super::{Credentials, peek, tokens};
use crate::admin::{Admin, DEAD, Entity, Facts, KeyAffinity, TEMPORARY};
use crate::connection::Peer;

const VERSION: &str = "api-version=2021-05";
const NAME_BYTES: usize = 260;
const SUBSCRIPTION_BYTES: usize = 50;
/// A change conflicts with any other of the same topic that has not ended.
const CONFLICTS: usize = 10;
const CONFLICT_PAUSE: Duration = Duration::from_secs(1);
const PAGE: usize = 100;
/// A message's properties count towards its size.
const PROPERTY_KILOBYTES: usize = 64;
/// A topic's metadata, by whether it is ordered. A queue's is its name before any hashing.
const MARKS: [&str; 2] = ["ferrybus unordered", "ferrybus ordered"];

pub(super) struct ServiceBus {
    client: Client,
    base: String,
    credentials: Credentials,
    names: Names,
    settings: QueueSettings,
    max_message_bytes: usize,
}

fn field<'a>(node: Node<'a, '_>, name: &str) -> Option<&'a str> {
    node.children().find(|child| child.has_tag_name(name))?.text()
}

/// What `read` makes of each description in an entry or an Atom feed.
fn descriptions<T>(xml: &str, read: impl Fn(Node, &str) -> T) -> Result<Vec<T>> {
    let document = Document::parse(xml.trim_start_matches('\u{feff}')).map_err(|cause| {
        Error::new(ErrorKind::Other, format!("the management API did not answer in XML: {cause}"))
            .with_source(cause)
    })?;
    let entries = document.descendants().filter(|node| node.has_tag_name("entry"));
    let described = |entry: Node| {
        let content = entry.children().find(|child| child.has_tag_name("content"))?;
        Some(read(content.first_element_child()?, field(entry, "title").unwrap_or_default()))
    };
    Ok(entries.filter_map(described).collect())
}

fn facts(description: Node, _: &str) -> Facts {
    let number = |name| field(description, name).and_then(|text| text.parse().ok());
    let is_ordered = match field(description, "RequiresSession") {
        Some(text) => Some(text == "true"),
        None => MARKS
            .iter()
            .position(|mark| field(description, "UserMetadata") == Some(mark))
            .map(|place| place == 1),
    };
    let lock = field(description, "LockDuration")
        .and_then(|text| text.parse::<jiff::SignedDuration>().ok());
    Facts {
        is_ordered,
        messages: number("MessageCount").unwrap_or(0),
        // If it does not say, publishing goes on.
        subscribers: number("SubscriptionCount").unwrap_or(1),
        lock: lock.map(|lock| lock.unsigned_abs()),
    }
}

impl ServiceBus {
    pub fn new(
        base: String,
        credentials: Credentials,
        names: Names,
        settings: QueueSettings,
        max_message_bytes: usize,
    ) -> Result<Self> {
        let builder = Client::builder()
            .timeout(Duration::from_secs(20))
            .redirect(reqwest::redirect::Policy::none());
        let builder = if credentials.is_emulator { builder.no_proxy() } else { builder };
        let client =
            builder.build().map_err(|cause| bad_url(Error::describe(&cause)).with_source(cause))?;
        Ok(Self { client, base, credentials, names, settings, max_message_bytes })
    }

    fn busy(&self, entity: &Entity) -> Error {
        Error::new(
            ErrorKind::Unavailable,
            format!("{} is being changed by someone else", self.resource(entity)),
        )
    }

    /// Service Bus does not tell upper case from lower.
    fn legal(&self, name: String, max_bytes: usize) -> String {
        let is_legal = name.len() <= max_bytes && !name.contains(|c: char| c.is_ascii_uppercase());
        if is_legal || self.names.is_alias(&name) {
            name
        } else {
            hashed_name(&name, max_bytes).to_lowercase()
        }
    }

    async fn request(
        &self,
        method: Method,
        path: &str,
        query: &str,
        body: String,
    ) -> Result<String> {
        let resource = format!("{}/{path}", self.base);
        let sending = self
            .client
            .request(method, format!("{resource}?{VERSION}{query}"))
            .header(
                "authorization",
                self.credentials.sign(&resource.to_lowercase(), tokens::expiry()),
            )
            .header("content-type", "application/atom+xml;type=entry;charset=utf-8")
            .body(body)
            .send();
        let unreachable = |cause: reqwest::Error| {
            Error::new(ErrorKind::Unavailable, Error::describe(&cause)).with_source(cause)
        };
        let response = sending.await.map_err(unreachable)?;
        let (code, text) =
            (response.status().as_u16(), response.text().await.map_err(unreachable)?);
        let document = Document::parse(&text).ok();
        let detail = document.as_ref().and_then(|error| field(error.root_element(), "Detail"));
        status(code, detail.unwrap_or_default())
            .map_err(|error| error.context(format_args!("`{path}`")))?;
        Ok(text)
    }

    /// Service Bus reads the elements in this order alone. The values need no escaping.
    fn description(&self, entity: &Entity, is_ordered: bool) -> String {
        // A scan locks dead letters for three leases.
        let is_dead =
            matches!(entity, Entity::Queue(name) if self.names.group_of(name, DEAD).is_some());
        let seconds = self.settings.visibility_timeout.as_secs() * if is_dead { 3 } else { 1 };
        // The default is 1 GB, and this is the most that every tier allows. The emulator allows less.
        let size = if self.credentials.is_emulator {
            ""
        } else {
            "<MaxSizeInMegabytes>5120</MaxSizeInMegabytes>"
        };
        // Only the premium tier has this setting, and only it takes messages over the default of 1 MiB.
        let kilobytes = self.max_message_bytes.div_ceil(1024) + PROPERTY_KILOBYTES;
        let message_size = match kilobytes {
            ..=1024 => String::new(),
            _ => format!("<MaxMessageSizeInKilobytes>{kilobytes}</MaxMessageSizeInKilobytes>"),
        };
        // A subscription has its topic's sizes.
        let own_size = if matches!(entity, Entity::Queue(_)) { size } else { "" };
        let locking = format!(
            "<LockDuration>PT{seconds}S</LockDuration>{own_size}<RequiresSession>{is_ordered}</RequiresSession>"
        );
        // By default it takes a message away after ten deliveries, which is the emulator's most.
        let deliveries = if self.credentials.is_emulator { 10 } else { i32::MAX };
        let locking = format!("{locking}<MaxDeliveryCount>{deliveries}</MaxDeliveryCount>");
        let (kind, fields) = match entity {
            Entity::Topic(_) => {
                let mark = MARKS[usize::from(is_ordered)];
                (
                    "Topic",
                    format!(
                        "{size}<UserMetadata>{mark}</UserMetadata><SupportOrdering>true</SupportOrdering>{message_size}"
                    ),
                )
            }
            // This is the shortest time that Service Bus allows.
            Entity::Subscription { group, .. } if group.starts_with(TEMPORARY) => {
                ("Subscription", locking + "<AutoDeleteOnIdle>PT5M</AutoDeleteOnIdle>")
            }
            Entity::Subscription { .. } => ("Subscription", locking),
            Entity::Queue(name) if self.names.is_alias(name) => ("Queue", locking + &message_size),
            Entity::Queue(name) => {
                ("Queue", format!("{locking}<UserMetadata>{name}</UserMetadata>{message_size}"))
            }
        };
        format!(
            "<entry xmlns=\"http://www.w3.org/2005/Atom\"><content type=\"application/xml\">\
             <{kind}Description xmlns=\"http://schemas.microsoft.com/netservices/2010/10/servicebus/connect\">\
             {fields}</{kind}Description></content></entry>"
        )
    }
}

#[async_trait]
impl Admin for ServiceBus {
    fn capabilities(&self, settings: QueueSettings) -> Capabilities {
        let mut capabilities = settings.capabilities("servicebus");
        capabilities.max_message_bytes = self.max_message_bytes;
        // All properties together may have 64 KiB.
        capabilities.max_header_bytes = 12 << 10;
        capabilities
    }

    fn address(&self, entity: &Entity) -> String {
        match entity {
            Entity::Topic(topic) => self.legal(self.names.plain(topic), NAME_BYTES),
            Entity::Subscription { topic, group } => {
                let alias = Some(self.names.of_group(topic, group, "main"))
                    .filter(|name| self.names.is_alias(name));
                let name = alias.unwrap_or_else(|| self.legal(group.clone(), SUBSCRIPTION_BYTES));
                format!("{}/Subscriptions/{name}", self.address(&Entity::Topic(topic.clone())))
            }
            Entity::Queue(name) => self.legal(name.clone(), NAME_BYTES),
        }
    }

    fn resource(&self, entity: &Entity) -> Resource {
        let kind = match entity {
            Entity::Topic(_) => "topic",
            Entity::Subscription { .. } => "subscription",
            Entity::Queue(_) => "queue",
        };
        Resource::new(kind, self.address(entity))
    }

    fn reaches_subscriptions(&self) -> bool {
        false
    }

    /// A missing topic or queue gives an empty Atom feed, and a missing subscription gives 404.
    async fn describe(&self, entity: &Entity) -> Result<Option<Facts>> {
        let answer =
            self.request(Method::GET, &self.address(entity), "&enrich=true", String::new()).await;
        found(answer)?.map_or(Ok(None), |xml| Ok(descriptions(&xml, facts)?.pop()))
    }

    async fn create(&self, entity: &Entity, is_ordered: bool) -> Result<()> {
        for _ in 0..CONFLICTS {
            let created = self
                .request(
                    Method::PUT,
                    &self.address(entity),
                    "",
                    self.description(entity, is_ordered),
                )
                .await;
            if unless(ErrorKind::Conflict, created)?.is_some()
                || self.describe(entity).await?.is_some()
            {
                return Ok(());
            }
            tokio::time::sleep(CONFLICT_PAUSE).await;
        }
        Err(self.busy(entity))
    }

    async fn delete(&self, entity: &Entity) -> Result<()> {
        let name = match entity {
            Entity::Topic(topic) => self.names.plain(topic),
            Entity::Subscription { topic, group } => self.names.of_group(topic, group, "main"),
            Entity::Queue(name) => name.clone(),
        };
        if self.names.is_alias(&name) {
            return Ok(());
        }
        for _ in 0..CONFLICTS {
            let deleted =
                self.request(Method::DELETE, &self.address(entity), "", String::new()).await;
            if unless(ErrorKind::Conflict, found(deleted))?.is_some() {
                return Ok(());
            }
            tokio::time::sleep(CONFLICT_PAUSE).await;
        }
        Err(self.busy(entity))
    }

    async fn browse(
        &self,
        peer: &Arc<Peer>,
        queue: &Entity,
        property: &str,
    ) -> Result<Vec<String>> {
        let messages = peek::all(peer, &self.address(queue)).await?;
        let values =
            messages.iter().filter_map(|it| it.envelope.message.headers().get_str(property));
        Ok(values.map(str::to_owned).collect())
    }

    async fn queues(&self) -> Result<Vec<String>> {
        let name = |description: Node, title: &str| {
            let unhashed = field(description, "UserMetadata")
                .filter(|_| ferrybus_adapter_kit::is_hashed(title));
            unhashed.unwrap_or(title).to_owned()
        };
        let mut names = Vec::new();
        loop {
            let query = format!("&$skip={}&$top={PAGE}", names.len());
            let page = descriptions(
                &self.request(Method::GET, "$Resources/Queues", &query, String::new()).await?,
                name,
            )?;
            let is_last = page.len() < PAGE;
            names.extend(page);
            if is_last {
                return Ok(names);
            }
        }
    }

    fn key_affinity(&self) -> KeyAffinity {
        KeyAffinity::Sessions
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The names of an entity's settings, in order, with the values of its sizes.
    fn settings(entity: &Entity, max_message_bytes: usize) -> Vec<String> {
        let credentials = Credentials::read("name:key@shop", None).unwrap();
        let settings = QueueSettings {
            visibility_timeout: Duration::from_secs(20),
            longest_delay: Duration::ZERO,
        };
        let base = "https://shop.invalid".to_owned();
        let admin =
            ServiceBus::new(base, credentials, Names::default(), settings, max_message_bytes)
                .unwrap();
        let xml = admin.description(entity, false);
        let document = Document::parse(&xml).unwrap();
        let fields =
            document.descendants().filter(|node| node.is_element() && node.text().is_some());
        let show = |field: roxmltree::Node| match field.tag_name().name() {
            name if name.contains("Size") => format!("{name}={}", field.text().unwrap()),
            name => name.to_owned(),
        };
        fields.map(show).collect()
    }

    #[test]
    fn an_entity_gets_its_sizes_in_the_order_that_service_bus_reads() {
        let (topic, queue) = (Entity::Topic("orders".into()), Entity::Queue("dead".into()));
        let (size, large) = ("MaxSizeInMegabytes=5120", "MaxMessageSizeInKilobytes=2112");
        assert_eq!(settings(&topic, 200 << 10), [size, "UserMetadata", "SupportOrdering"]);
        assert_eq!(settings(&topic, 2 << 20), [size, "UserMetadata", "SupportOrdering", large]);
        assert_eq!(
            settings(&queue, 2 << 20),
            ["LockDuration", size, "RequiresSession", "MaxDeliveryCount", "UserMetadata", large]
        );
    }
}
