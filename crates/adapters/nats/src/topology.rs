//! The streams and consumers of topics and groups. `docs/formats.md` lists them.

use std::sync::Arc;

use ferrybus_adapter_kit::{
    DEAD, Queue, QueueBroker, QueueSender, QueueSettings, RETRY, VersionedStore, found,
};
use ferrybus_core::adapter::{BrokerUrl, Capabilities, Names, Resource, async_trait, errors};
use ferrybus_core::{ErrorKind, Result, Topic};
use serde_json::{Map, Value, json};

use crate::connection::{Connection, failed};
use crate::queue::Consumer;
use crate::records::State;
use crate::sender::{Stream, takes};
use crate::wire::HEADER_ROOM;

/// The one consumer of a group's own stream.
const READER: &str = "ferrybus";
const PARTITIONS: &str = "ferrybus-partitions";

/// NATS allows no `.` in a name, and ferrybus no `~`.
fn escape(name: String) -> String {
    name.replace('.', "~")
}

/// A topic's stream says how many partitions it has, or 0 if it is unordered. Someone else's may not.
fn partitions(info: &Value) -> Option<u16> {
    info["config"]["metadata"][PARTITIONS].as_str()?.parse().ok()
}

fn resource(kind: &'static str, name: &str, settings: Value) -> Resource {
    Resource::new(kind, name).with_settings(settings.as_object().into_iter().flatten())
}

/// What [`Nats`](crate::Nats) knows of its server.
pub struct JetStream {
    connection: Arc<Connection>,
    names: Names,
    settings: QueueSettings,
    /// The subject to publish to, by topic.
    subjects: Vec<(String, String)>,
    replicas: u8,
    max_payload: usize,
}

impl JetStream {
    fn name(&self, topic: &str, group: &str, role: &str) -> String {
        escape(self.names.of_group(topic, group, role))
    }

    async fn stream(&self, name: String, chosen: Option<&str>) -> Result<Stream> {
        let info = self.connection.api(format!("STREAM.INFO.{name}"), Value::Null).await?;
        let own = json!({"filter_subjects": info["config"]["subjects"]});
        let listed =
            own["filter_subjects"].as_array().into_iter().flatten().filter_map(Value::as_str);
        let mut offered = chosen.into_iter().chain(listed.filter(|_| chosen.is_none()));
        let literal = offered.find(|it| !it.contains(['*', '>']) && takes(&own, it));
        let subjects = match partitions(&info) {
            Some(count @ 1..) => (0..count).map(|number| format!("{name}.{number}")).collect(),
            _ => Vec::from_iter(literal.map(str::to_owned)),
        };
        Ok(Stream { connection: self.connection.clone(), name, subjects, info: info.into() })
    }

    async fn topic_stream(&self, topic: &str) -> Result<Stream> {
        let chosen = self.subjects.iter().find(|it| it.0 == topic).map(|it| &*it.1);
        self.stream(escape(self.names.plain(topic)), chosen).await
    }

    fn consumer_names(&self, topic: &str, group: &str, partitions: u16) -> Vec<String> {
        let each = (0..partitions).map(|number| self.name(topic, group, &format!("part-{number}")));
        each.chain((partitions == 0).then(|| self.name(topic, group, "main"))).collect()
    }

    fn new_stream(&self, name: &str, subject: String, mut config: Value) -> Resource {
        (config["subjects"], config["num_replicas"]) = (json!([subject]), self.replicas.into());
        resource("stream", name, config)
    }

    fn new_consumer(&self, stream: &str, name: &str, mut config: Value) -> Resource {
        (config["ack_policy"], config["max_ack_pending"]) = ("explicit".into(), (-1).into());
        config["durable_name"] = name.into();
        config["ack_wait"] = json!(self.settings.visibility_timeout.as_nanos());
        resource("consumer", name, config).with_settings([("stream", json!(stream))])
    }

    /// Calls the API on a stream or a consumer.
    async fn ask(&self, verb: &str, resource: &Resource) -> Result<()> {
        let setting = |it: &(String, String)| (it.0.clone(), it.1.parse().unwrap_or_default());
        let (mut config, name) =
            (Map::from_iter(resource.settings().iter().map(setting)), resource.name());
        config.insert("name".into(), name.into());
        let (action, body) = match config.remove("stream") {
            Some(Value::String(stream)) => {
                let body = json!({"stream_name": stream, "config": config, "action": "create"});
                (format!("CONSUMER.{verb}.{stream}.{name}"), body)
            }
            _ => (format!("STREAM.{verb}.{name}"), config.into()),
        };
        self.connection
            .api(action, if verb == "CREATE" { body } else { Value::Null })
            .await
            .map(drop)
    }
}

#[async_trait]
impl QueueBroker for JetStream {
    const SCHEMES: &'static [&'static str] = &["nats", "natss"];

    async fn connect(url: &mut BrokerUrl, settings: QueueSettings) -> Result<Self> {
        let (connection, names) = (Arc::new(Connection::new(url)?), url.names());
        let (replicas, subjects) = (url.take("replicas")?, url.take_pairs("subject")?);
        url.finish()?;
        let client = connection.call("\"", async |client| Ok(client)).await?;
        let (server, max_payload) = (client.server_info(), client.max_payload());
        if !client.is_server_compatible(2, 11, 0) || !server.jetstream {
            let has = format!("{} with JetStream set to {}", server.version, server.jetstream);
            let text = format!("2.11 or later with JetStream is needed, and this is {has}");
            return Err(failed(ErrorKind::Config, text));
        }
        let replicas = replicas.unwrap_or(if server.cluster.is_some() { 3 } else { 1 });
        Ok(Self { connection, names, settings, subjects, replicas, max_payload })
    }

    fn set_capabilities(&self, capabilities: &mut Capabilities) {
        capabilities.max_message_bytes = self.max_payload.saturating_sub(HEADER_ROOM);
        // Percent-encoding can triple them, and a failure record must still fit.
        capabilities.max_header_bytes = HEADER_ROOM / 4;
        capabilities.sends_in_flight = 8;
        capabilities.counts_deliveries = true;
    }

    async fn topic_resources(&self, topic: &Topic) -> Result<Vec<Resource>> {
        let existing =
            found(self.topic_stream(topic.name()).await)?.and_then(|it| partitions(&it.info));
        if existing.is_some_and(|count| (count > 0) != topic.is_ordered()) {
            return Err(errors::order_mismatch(topic));
        }
        let name = escape(self.names.plain(topic.name()));
        let (end, count) = if topic.is_ordered() { (".*", topic.partitions()) } else { ("", 0) };
        let metadata = json!({PARTITIONS: count.to_string()});
        let config = json!({"retention": "interest", "discard": "new", "metadata": metadata});
        Ok(vec![self.new_stream(&name, format!("{name}{end}"), config)])
    }

    async fn group_resources(&self, topic: &Topic, group: &str) -> Result<Vec<Resource>> {
        let (name, state) = (topic.name(), self.name(topic.name(), group, "state"));
        let mut all =
            vec![self.new_stream(&state, format!("{state}.*"), json!({"max_msgs_per_subject": 1}))];
        for role in if topic.is_ordered() { &[DEAD][..] } else { &[DEAD, RETRY] } {
            let (stream, config) =
                (self.name(name, group, role), json!({"retention": "workqueue", "discard": "new"}));
            all.push(self.new_stream(&stream, stream.clone(), config));
            all.push(self.new_consumer(&stream, READER, json!({"deliver_policy": "all"})));
        }
        let (stream, info) = (
            escape(self.names.plain(name)),
            found(self.topic_stream(name).await)?.map(|it| it.info),
        );
        let declared = if topic.is_ordered() { topic.partitions() } else { 0 };
        let count = info.as_ref().map_or(declared, |info| partitions(info).unwrap_or(0));
        let is_queue = info.is_some_and(|info| info["config"]["retention"] == "workqueue");
        for (number, consumer) in self.consumer_names(name, group, count).iter().enumerate() {
            let filter = if count > 0 { format!("{stream}.{number}") } else { String::new() };
            let start = if is_queue { "all" } else { "new" };
            all.push(self.new_consumer(
                &stream,
                consumer,
                json!({"deliver_policy": start, "filter_subject": filter}),
            ));
        }
        Ok(all)
    }

    async fn find(&self, resource: &Resource) -> Result<()> {
        self.ask("INFO", resource).await
    }

    async fn create(&self, resource: &Resource) -> Result<()> {
        self.ask("CREATE", resource).await
    }

    async fn delete(&self, resource: &Resource) -> Result<()> {
        // A reader goes with its stream, and stays if that is someone else's.
        if resource.name() == READER && resource.kind() == "consumer" {
            Ok(())
        } else {
            self.ask("DELETE", resource).await
        }
    }

    async fn queue_names(&self) -> Result<Vec<String>> {
        let mut all = Vec::new();
        loop {
            let page =
                self.connection.api("STREAM.NAMES".into(), json!({"offset": all.len()})).await?;
            let Some(names) = page["streams"].as_array().filter(|it| !it.is_empty()) else {
                return Ok(all);
            };
            all.extend(names.iter().map(|it| it.as_str().unwrap_or_default().replace('~', ".")));
        }
    }

    async fn topic(&self, topic: &str) -> Result<Arc<dyn QueueSender>> {
        Ok(Arc::new(self.topic_stream(topic).await?))
    }

    async fn partitions(&self, topic: &str, group: &str) -> Result<Vec<Arc<dyn Queue>>> {
        let stream = self.topic_stream(topic).await?;
        let names = self.consumer_names(topic, group, partitions(&stream.info).unwrap_or(0));
        let opening =
            Vec::from_iter(names.iter().map(|it| Consumer::open(stream.clone(), it, true)));
        let consumers = futures_util::future::try_join_all(opening).await?;
        Ok(consumers.into_iter().map(|consumer| Arc::new(consumer) as _).collect())
    }

    async fn group_queue(&self, topic: &str, group: &str, role: &str) -> Result<Arc<dyn Queue>> {
        let stream = self.stream(self.name(topic, group, role), None).await?;
        Ok(Arc::new(Consumer::open(stream, READER, role != DEAD).await?))
    }

    fn store(&self, topic: &str, group: &str) -> Arc<dyn VersionedStore> {
        Arc::new(State(self.connection.clone(), self.name(topic, group, "state")))
    }

    async fn ping(&self) -> Result<()> {
        self.connection.api("INFO".into(), Value::Null).await.map(drop)
    }

    async fn close(&self) {
        self.connection.client.close().await;
    }
}
