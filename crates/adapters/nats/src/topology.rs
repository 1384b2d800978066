//! The streams and consumers of topics and groups. `docs/formats.md` lists them.

use std::sync::Arc;

use ferrybus_adapter_kit::{
    DEAD, Queue, QueueBroker, QueueSender, QueueSettings, RETRY, VersionedStore, found,
};
use ferrybus_core::adapter::{
    self, BrokerUrl, Capabilities, DirectReplies, Listener, Names, Resource, async_trait,
};
use ferrybus_core::{ErrorKind, Result, Topic};
use serde_json::{Map, Value, json};

use crate::connection::{Connection, failed};
use crate::listener::{Ephemeral, Replies};
use crate::queue::Consumer;
use crate::records::State;
use crate::stream::{PARTITIONS, Stream, texts};
use crate::wire::HEADER_ROOM;

/// The one consumer of a group's own stream.
const READER: &str = "ferrybus";

/// NATS allows no `.` in a name, and ferrybus no `~`.
fn escape(name: String) -> String {
    name.replace('.', "~")
}

/// What [`Nats`](crate::Nats) knows of its server.
pub struct JetStream {
    connection: Arc<Connection>,
    /// Pulls never wait behind acknowledgements. Heartbeats go here too, and so stop if pulls do.
    pulls: Arc<Connection>,
    /// Its connection also serves listeners, since the server drops one that they cannot keep up with.
    replies: Replies,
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

    async fn topic_stream(&self, topic: &str) -> Result<Stream> {
        let chosen = self.subjects.iter().find(|it| it.0 == topic).map(|it| &*it.1);
        Stream::open(&self.connection, escape(self.names.plain(topic)), chosen).await
    }

    fn consumer_names(&self, topic: &str, group: &str, partitions: u16) -> Vec<String> {
        let each = (0..partitions).map(|number| self.name(topic, group, &format!("part-{number}")));
        each.chain((partitions == 0).then(|| self.name(topic, group, "main"))).collect()
    }

    /// Its subject is its name, with this ending.
    fn new_stream(&self, name: &str, ending: &str, mut config: Value) -> Resource {
        config["subjects"] = json!([format!("{name}{ending}")]);
        config["num_replicas"] = self.replicas.into();
        Resource::new("stream", name).with_settings(config.as_object().into_iter().flatten())
    }

    fn new_consumer(&self, stream: &str, name: &str, mut config: Value) -> Resource {
        (config["ack_policy"], config["max_ack_pending"]) = ("explicit".into(), (-1).into());
        (config["durable_name"], config["stream"]) = (name.into(), stream.into());
        config["ack_wait"] = json!(self.settings.visibility_timeout.as_nanos());
        Resource::new("consumer", name).with_settings(config.as_object().into_iter().flatten())
    }

    /// Calls the API on a stream or a consumer.
    async fn ask(&self, verb: &str, resource: &Resource) -> Result<()> {
        let setting = |it: &(String, String)| (it.0.clone(), it.1.parse().unwrap_or_default());
        let mut config = Map::from_iter(resource.settings().iter().map(setting));
        let name = resource.name();
        config.insert("name".into(), name.into());
        let (action, body) = match config.remove("stream") {
            Some(Value::String(stream)) => {
                let body = json!({"stream_name": stream, "config": config, "action": "create"});
                (format!("CONSUMER.{verb}.{stream}.{name}"), body)
            }
            _ => (format!("STREAM.{verb}.{name}"), config.into()),
        };
        let body = if verb == "CREATE" { body } else { Value::Null };
        self.connection.api(&action, body).await.map(drop)
    }
}

#[async_trait]
impl QueueBroker for JetStream {
    const SCHEMES: &'static [&'static str] = &["nats", "natss"];

    async fn connect(url: &mut BrokerUrl, settings: QueueSettings) -> Result<Self> {
        let another = || Connection::new(&mut url.clone()).map(Arc::new);
        let (pulls, replies) =
            (another()?, Replies { connection: another()?, is_allowed: false.into() });
        let (connection, names) = (Arc::new(Connection::new(url)?), url.names());
        let (replicas, subjects) = (url.take("replicas")?, url.take_pairs("subject")?);
        url.finish()?;
        let client = connection.call("$JS.API.INFO", async |client| Ok(client)).await?;
        let (server, max_payload) = (client.server_info(), client.max_payload());
        if !client.is_server_compatible(2, 11, 0) || !server.jetstream {
            let has = format!("{} with JetStream set to {}", server.version, server.jetstream);
            let text = format!("2.11 or later with JetStream is needed, and this is {has}");
            return Err(failed(ErrorKind::Config, text));
        }
        let replicas = replicas.unwrap_or(if server.cluster.is_some() { 3 } else { 1 });
        Ok(Self { connection, pulls, replies, names, settings, subjects, replicas, max_payload })
    }

    fn set_capabilities(&self, capabilities: &mut Capabilities) {
        capabilities.max_message_bytes = self.max_payload.saturating_sub(HEADER_ROOM);
        // Percent-encoding can triple them, and a failure record must still fit.
        capabilities.max_header_bytes = HEADER_ROOM / 4;
        capabilities.sends_in_flight = 8;
        capabilities.counts_deliveries = true;
        // One that is out of turn makes the server rewrite a block of the stream.
        capabilities.acknowledgement = adapter::Acknowledgement::InOrder;
    }

    fn topic_resources(&self, topic: &Topic) -> Vec<Resource> {
        let (end, count) = if topic.is_ordered() { (".*", topic.partitions()) } else { ("", 0) };
        let metadata = json!({PARTITIONS: count.to_string()});
        let config = json!({"retention": "interest", "discard": "new", "metadata": metadata});
        vec![self.new_stream(&escape(self.names.plain(topic.name())), end, config)]
    }

    async fn group_resources(&self, topic: &Topic, group: &str) -> Result<Vec<Resource>> {
        let (name, state) = (topic.name(), self.name(topic.name(), group, "state"));
        let mut all = vec![self.new_stream(&state, ".*", json!({"max_msgs_per_subject": 1}))];
        for role in if topic.is_ordered() { &[DEAD][..] } else { &[DEAD, RETRY] } {
            let stream = self.name(name, group, role);
            let config = json!({"retention": "workqueue", "discard": "new"});
            all.push(self.new_stream(&stream, "", config));
            all.push(self.new_consumer(&stream, READER, json!({"deliver_policy": "all"})));
        }
        let existing = found(self.topic_stream(name).await)?;
        let declared = if topic.is_ordered() { topic.partitions() } else { 0 };
        let count = existing.as_ref().map_or(declared, |it| it.partitions.unwrap_or(0));
        let is_queue = existing.is_some_and(|it| it.info["config"]["retention"] == "workqueue");
        let stream = escape(self.names.plain(name));
        let start = if is_queue { "all" } else { "new" };
        for (number, consumer) in self.consumer_names(name, group, count).iter().enumerate() {
            let filter = if count > 0 { format!("{stream}.{number}") } else { String::new() };
            let config = json!({"deliver_policy": start, "filter_subject": filter});
            all.push(self.new_consumer(&stream, consumer, config));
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
        let is_reader = resource.name() == READER && resource.kind() == "consumer";
        if is_reader { Ok(()) } else { self.ask("DELETE", resource).await }
    }

    async fn queue_names(&self) -> Result<Vec<String>> {
        let mut all = Vec::new();
        loop {
            let page = self.connection.api("STREAM.NAMES", json!({"offset": all.len()})).await?;
            if page["streams"][0].is_null() {
                return Ok(all);
            }
            all.extend(texts(&page["streams"]).map(|name| name.replace('~', ".")));
        }
    }

    async fn topic(&self, topic: &str) -> Result<Arc<dyn QueueSender>> {
        Ok(Arc::new(self.topic_stream(topic).await?))
    }

    async fn partitions(&self, topic: &str, group: &str) -> Result<Vec<Arc<dyn Queue>>> {
        let stream = Arc::new(self.topic_stream(topic).await?);
        let names = self.consumer_names(topic, group, stream.partitions.unwrap_or(0));
        let open = |name| Consumer::open(self.pulls.clone(), stream.clone(), String::as_str(name));
        let consumers = futures_util::future::try_join_all(names.iter().map(open)).await?;
        Ok(consumers.into_iter().map(|consumer| Arc::new(consumer) as _).collect())
    }

    async fn group_queue(&self, topic: &str, group: &str, role: &str) -> Result<Arc<dyn Queue>> {
        let stream = Stream::open(&self.connection, self.name(topic, group, role), None).await?;
        Ok(Arc::new(Consumer::open(self.pulls.clone(), stream.into(), READER).await?))
    }

    fn store(&self, topic: &str, group: &str) -> Arc<dyn VersionedStore> {
        Arc::new(State(self.pulls.clone(), self.name(topic, group, "state")))
    }

    async fn listen(&self, topic: &str) -> Result<Box<dyn Listener>> {
        let (stream, name) = (self.topic_stream(topic).await?, escape(self.names.temporary(topic)));
        let (connection, idle_life) =
            (self.replies.connection.clone(), self.settings.visibility_timeout);
        Ok(Box::new(Ephemeral::open(connection, stream, &name, idle_life).await?))
    }

    fn direct_replies(&self) -> Option<&dyn DirectReplies> {
        Some(&self.replies)
    }

    async fn ping(&self) -> Result<()> {
        self.connection.api("INFO", Value::Null).await.map(drop)
    }

    async fn close(&self) {
        let all = [&self.connection, &self.pulls, &self.replies.connection];
        futures_util::future::join_all(all.map(|connection| connection.client.close())).await;
    }
}
