//! Addresses and queues, through Artemis's management address.

use std::sync::Arc;

use fe2o3_amqp::types::primitives::{SimpleValue, Value as Amqp};
use ferrybus_adapter_kit::{QueueSettings, found, unless};
use ferrybus_core::adapter::{Capabilities, Names, Resource, async_trait};
use ferrybus_core::{Error, ErrorKind, Result};
use serde_json::{Value, json};

use super::shards::{SHARDS, filter};
use crate::admin::{Admin, Entity, Facts, KeyAffinity, RECORD_NAME};
use crate::connection::Peer;
use crate::rpc::Rpc;

/// More than any listing here has.
const PAGE_ROWS: u32 = 100_000;
/// Artemis's words when a queue, such as a broadcast consumer's, goes while it is being listed.
const GONE_MEANWHILE: &str = "is null";
const LISTING_TRIES: usize = 20;

pub(super) struct Artemis {
    peer: Arc<Peer>,
    names: Names,
    rpc: Rpc,
}

/// A management reply has no field for a code. Artemis's codes are part of the text, and a broker
/// that is starting or stopping returns none.
fn failure_from_text(text: &str) -> Error {
    let says = |words: &[&str]| words.iter().any(|word| text.contains(word));
    let kind = if says(&["AMQ229018", "AMQ229019", "AMQ229204"]) {
        ErrorKind::Conflict
    } else if says(&["AMQ229017", "AMQ229067", "AMQ229203"]) {
        ErrorKind::NotFound
    } else if says(&["AMQ229032", "AMQ229213"]) {
        ErrorKind::Denied
    } else if says(&["not started", "is stopped", GONE_MEANWHILE]) {
        ErrorKind::Unavailable
    } else {
        ErrorKind::Other
    };
    Error::new(kind, format!("Artemis says: {text}"))
}

fn unreadable(cause: serde_json::Error) -> Error {
    Error::new(ErrorKind::Other, format!("Artemis gave an unknown answer: {cause}"))
        .with_source(cause)
}

fn number(row: &Value, name: &str) -> u64 {
    row[name].as_str().map_or(row[name].as_u64(), |text| text.parse().ok()).unwrap_or(0)
}

fn totals(queues: &[Value]) -> Facts {
    Facts {
        messages: queues.iter().map(|row| number(row, "messageCount")).sum(),
        subscribers: queues.iter().map(|row| number(row, "consumerCount")).min().unwrap_or(0),
        ..Facts::default()
    }
}

impl Artemis {
    pub fn new(peer: Arc<Peer>, names: Names) -> Self {
        Self { peer, names, rpc: Rpc::new("activemq.management", 4) }
    }

    async fn order(&self, operation: &str, arguments: Value) -> Result<Value> {
        self.order_of("broker", operation, arguments).await
    }

    async fn order_of(&self, resource: &str, operation: &str, arguments: Value) -> Result<Value> {
        let properties = [("_AMQ_ResourceName", resource), ("_AMQ_OperationName", operation)];
        let connection = self.peer.connection().await?;
        let reply =
            self.rpc.call(&connection.transport, &properties, arguments.to_string().into()).await?;
        let text = if let Amqp::String(text) = &reply.body { text } else { "" };
        let mut results: Vec<Value> = serde_json::from_str(text).unwrap_or_default();
        let result = results.pop().unwrap_or_default();
        match reply.property("_AMQ_OperationSucceeded") {
            Some(SimpleValue::Bool(true)) => Ok(result),
            _ => Err(failure_from_text(result.as_str().unwrap_or(text))),
        }
    }

    async fn list(
        &self,
        listing: &str,
        [field, operation, value]: [&str; 3],
    ) -> Result<Vec<Value>> {
        let filter = json!({"field": field, "operation": operation, "value": value}).to_string();
        let mut tries = 1..LISTING_TRIES;
        let text = loop {
            match self.order(listing, json!([filter, 1, PAGE_ROWS])).await {
                Err(error)
                    if error.to_string().contains(GONE_MEANWHILE) && tries.next().is_some() => {}
                listed => break listed?,
            }
        };
        let mut page: Value =
            serde_json::from_str(text.as_str().unwrap_or_default()).map_err(unreadable)?;
        serde_json::from_value(page["data"].take()).map_err(unreadable)
    }

    /// Its row in a listing. Asking it directly gives an error that does not say that it is missing.
    async fn find(&self, listing: &str, name: &str) -> Result<Option<Value>> {
        let rows = self.list(listing, ["name", "EQUALS", name]).await?;
        Ok(rows.into_iter().find(|row| row["name"] == name))
    }

    /// The queues that a group has if its topic is ordered. Someone else's queue stands alone.
    fn shard_names(&self, main: &str) -> Vec<String> {
        let count = if self.names.is_alias(main) { 1 } else { SHARDS };
        let others = (1..count).map(|shard| format!("{main}-{shard}"));
        [main.to_owned()].into_iter().chain(others).collect()
    }

    /// Those that exist, in order.
    async fn shard_rows(&self, main: &str) -> Result<Vec<Value>> {
        let rows = self.list("listQueues", ["name", "CONTAINS", main]).await?;
        let row = |name: &String| rows.iter().find(|row| row["name"] == **name).cloned();
        Ok(self.shard_names(main).iter().filter_map(row).collect())
    }

    async fn describe_topic(&self, topic: &str, address: &str) -> Result<Option<Facts>> {
        if self.find("listAddresses", address).await?.is_none() {
            return Ok(None);
        }
        // A group counts once it has its first shard, which is made last.
        let later_shards = Vec::from_iter((1..SHARDS).map(filter));
        let queues = self.list("listQueues", ["address", "EQUALS", address]).await?;
        let is_group = |row: &&Value| !later_shards.iter().any(|shard| row["filter"] == **shard);
        let subscribers = queues.iter().filter(is_group).count() as u64;
        Ok(Some(Facts { is_ordered: self.ordering(topic).await?, subscribers, ..Facts::default() }))
    }

    async fn describe_group(&self, main: &str) -> Result<Option<Facts>> {
        let rows = self.shard_rows(main).await?;
        let Some(first) = rows.first().filter(|row| row["name"] == main) else { return Ok(None) };
        let is_ordered = (!self.names.is_alias(main)).then(|| first["exclusive"] == "true");
        let is_whole = is_ordered != Some(true) || rows.len() == SHARDS;
        Ok(is_whole.then(|| Facts { is_ordered, ..totals(&rows) }))
    }

    /// An address, and the queue on it.
    fn place(&self, entity: &Entity) -> (String, Option<String>) {
        match entity {
            Entity::Topic(topic) => (self.names.plain(topic), None),
            Entity::Subscription { topic, group } => {
                (self.names.plain(topic), Some(self.names.of_group(topic, group, "main")))
            }
            Entity::Queue(name) => (name.clone(), Some(name.clone())),
        }
    }

    fn marker(&self, topic: &str, is_ordered: bool) -> String {
        self.names.marker(topic, if is_ordered { "ordered" } else { "unordered" })
    }

    async fn ordering(&self, topic: &str) -> Result<Option<bool>> {
        for is_ordered in [true, false] {
            if self.find("listAddresses", &self.marker(topic, is_ordered)).await?.is_some() {
                return Ok(Some(is_ordered));
            }
        }
        Ok(None)
    }

    async fn create_address(&self, name: &str, routing: &str) -> Result<()> {
        let created = self.order("createAddress", json!([name, routing])).await;
        unless(ErrorKind::Conflict, created).map(drop)
    }

    async fn delete_address(&self, name: &str) -> Result<()> {
        found(self.order("deleteAddress", json!([name, true])).await).map(drop)
    }

    /// By default Artemis takes a message away after ten deliveries, and makes what a link names.
    async fn configure(&self, address: &str) -> Result<()> {
        let mut settings = json!({
            "maxDeliveryAttempts": -1,
            "redeliveryDelay": 0,
            "autoCreateAddresses": false,
            "autoCreateQueues": false,
            "autoDeleteAddresses": false,
            "autoDeleteQueues": false,
        });
        if self.names.group_of(address, "records").is_some() {
            settings["managementBrowsePageSize"] = PAGE_ROWS.into();
            // A record that expires is dropped, and not moved to another queue.
            settings["expiryAddress"] = "".into();
        }
        self.order("addAddressSettings", json!([address, settings.to_string()])).await.map(drop)
    }
}

#[async_trait]
impl Admin for Artemis {
    fn capabilities(&self, settings: QueueSettings) -> Capabilities {
        // Over AMQP it does not count a delivery that ends with its connection.
        settings.capabilities("activemq")
    }

    fn address(&self, entity: &Entity) -> String {
        match self.place(entity) {
            (address, Some(queue)) => format!("{address}::{queue}"),
            (address, None) => address,
        }
    }

    fn shards(&self, entity: &Entity) -> Vec<String> {
        let (address, main) = self.place(entity);
        let names = main.iter().flat_map(|main| self.shard_names(main));
        names.map(|queue| format!("{address}::{queue}")).collect()
    }

    fn resource(&self, entity: &Entity) -> Resource {
        match self.place(entity) {
            (_, Some(queue)) => Resource::new("queue", queue),
            (address, None) => Resource::new("address", address),
        }
    }

    fn reaches_subscriptions(&self) -> bool {
        true
    }

    async fn describe(&self, entity: &Entity) -> Result<Option<Facts>> {
        let (address, queue) = self.place(entity);
        match (entity, queue) {
            (Entity::Topic(topic), _) => self.describe_topic(topic, &address).await,
            (Entity::Subscription { .. }, Some(main)) => self.describe_group(&main).await,
            _ => Ok(self.find("listQueues", &address).await?.map(|row| totals(&[row]))),
        }
    }

    async fn create(&self, entity: &Entity, is_ordered: bool) -> Result<()> {
        let (address, queue) = self.place(entity);
        let routing = if matches!(entity, Entity::Queue(_)) { "ANYCAST" } else { "MULTICAST" };
        if let Entity::Topic(topic) = entity {
            // The mark comes first, so that no topic is ever seen without it.
            self.create_address(&self.marker(topic, is_ordered), routing).await?;
        }
        if !matches!(entity, Entity::Subscription { .. }) {
            self.configure(&address).await?;
            self.create_address(&address, routing).await?;
        }
        let Some(name) = queue else { return Ok(()) };
        let names = if is_ordered { self.shard_names(&name) } else { vec![name] };
        for (shard, name) in names.iter().enumerate().rev() {
            let mut settings = json!({
                "name": name,
                "address": address,
                "routing-type": routing,
                "durable": true,
                "max-consumers": -1,
                "purge-on-no-consumers": false,
                "exclusive": is_ordered,
                // Message groups are not used.
                "group-buckets": 0,
            });
            if self.names.group_of(name, "records").is_some() {
                // Only each record's latest message is kept.
                settings["last-value"] = true.into();
                settings["last-value-key"] = RECORD_NAME.into();
            } else if names.len() > 1 {
                settings["filter-string"] = filter(shard).into();
            }
            let created = self.order("createQueue", json!([settings.to_string(), true])).await;
            unless(ErrorKind::Conflict, created)?;
        }
        Ok(())
    }

    async fn delete(&self, entity: &Entity) -> Result<()> {
        let (address, queue) = self.place(entity);
        if let (Entity::Subscription { .. }, Some(main)) = (entity, queue) {
            if self.names.is_alias(&main) {
                return Ok(());
            }
            for row in self.shard_rows(&main).await? {
                found(self.order("destroyQueue", json!([row["name"], true, false])).await)?;
            }
            return Ok(());
        }
        if !self.names.is_alias(&address) {
            self.delete_address(&address).await?;
            self.order("removeAddressSettings", json!([address])).await?;
        }
        if let Entity::Topic(topic) = entity {
            self.delete_address(&self.marker(topic, true)).await?;
            self.delete_address(&self.marker(topic, false)).await?;
        }
        Ok(())
    }

    async fn browse(&self, _: &Arc<Peer>, queue: &Entity, property: &str) -> Result<Vec<String>> {
        let name = self.resource(queue).name().to_owned();
        let resource = format!("queue.{name}");
        let count = async || {
            let count = self.order_of(&resource, "countMessages", json!([""])).await;
            count.map(|count| count.as_u64().unwrap_or(0))
        };
        let before = count().await?;
        let text = self.order_of(&resource, "listMessagesAsJSON", json!([""])).await?;
        let rows: Vec<Value> =
            serde_json::from_str(text.as_str().unwrap_or_default()).map_err(unreadable)?;
        // Old values go and new ones come meanwhile, so one count alone proves no limit.
        if (rows.len() as u64) < before && (rows.len() as u64) < count().await? {
            let text = format!(
                "Artemis shows only a part of `{name}`; raise its `management-browse-page-size`"
            );
            return Err(Error::new(ErrorKind::Config, text));
        }
        // Some versions put a prefix before the name.
        let prefixed = format!("applicationProperties.{property}");
        let value = |row: &Value| Some(row.get(property).or(row.get(&prefixed))?.as_str()?.into());
        Ok(rows.iter().filter_map(value).collect())
    }

    async fn queues(&self) -> Result<Vec<String>> {
        let names = self.order("getQueueNames", json!(["ANYCAST"])).await?;
        serde_json::from_value(names).map_err(unreadable)
    }

    fn key_affinity(&self) -> KeyAffinity {
        KeyAffinity::Shards
    }
}
