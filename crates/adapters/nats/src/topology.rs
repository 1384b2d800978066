//! The streams and consumers of topics and groups.

use std::sync::Arc;
use std::time::Duration;

use ferrybus_adapter_kit::{found, unless};
use ferrybus_core::adapter::{Names, Provision, Resource, errors};
use ferrybus_core::{ErrorKind, Result, Topic};
use futures_util::future::try_join_all;
use serde_json::{Value, json};

use crate::connection::Connection;
use crate::queue::Consumer;
use crate::sender::Stream;

pub(crate) const DEAD: &str = "dead";
pub(crate) const RETRY: &str = "retry";
pub(crate) const STATE: &str = "state";
/// The one consumer of a group's own stream.
const READER: &str = "ferrybus";

/// NATS allows no `.` in a name, and ferrybus no `~`.
fn escape(name: String) -> String {
    name.replace('.', "~")
}

/// A topic's stream says in its metadata how many partitions it has, or 0 if it is unordered.
fn partitions(info: &Value) -> Option<u16> {
    info["config"]["metadata"]["ferrybus-partitions"].as_str()?.parse().ok()
}

/// A stream or a consumer, with the path that the API knows it by.
pub(crate) struct Spec {
    kind: &'static str,
    path: String,
    config: Value,
}

impl Spec {
    pub fn resource(&self) -> Resource {
        Resource::new(self.kind, &self.path)
            .with_settings(self.config.as_object().into_iter().flatten())
    }
}

pub(crate) struct Topology {
    pub connection: Arc<Connection>,
    pub names: Names,
    /// The subject to publish to, by topic.
    pub subjects: Vec<(String, String)>,
    pub replicas: u8,
    pub ack_wait: Duration,
}

impl Topology {
    async fn ask(&self, kind: &str, verb: &str, path: &str, body: Value) -> Result<Value> {
        self.connection.api(format!("{}.{verb}.{path}", kind.to_uppercase()), body).await
    }

    pub fn name(&self, topic: &str, group: &str, role: &str) -> String {
        escape(self.names.of_group(topic, group, role))
    }

    async fn stream(&self, name: String) -> Result<Stream> {
        let info = self.ask("stream", "INFO", &name, Value::Null).await?;
        let listed =
            info["config"]["subjects"].as_array().into_iter().flatten().filter_map(Value::as_str);
        let chosen = self
            .subjects
            .iter()
            .filter(|it| escape(self.names.plain(&it.0)) == name)
            .map(|it| &*it.1);
        let subjects = match partitions(&info) {
            Some(count @ 1..) => {
                (0..count).map(|partition| format!("{name}.{partition}")).collect()
            }
            _ => Vec::from_iter(
                chosen.chain(listed).find(|it| !it.contains(['*', '>'])).map(str::to_owned),
            ),
        };
        Ok(Stream { connection: self.connection.clone(), name, subjects, info: info.into() })
    }

    pub async fn topic(&self, topic: &str) -> Result<Stream> {
        found(self.stream(escape(self.names.plain(topic))).await)?
            .ok_or_else(|| errors::missing_topic(topic))
    }

    /// The consumer of the group's retries or dead letters.
    pub async fn own_queue(&self, topic: &str, group: &str, role: &str) -> Result<Consumer> {
        let opening = async {
            Consumer::open(self.stream(self.name(topic, group, role)).await?, READER.into()).await
        };
        found(opening.await)?.ok_or_else(|| errors::missing_group(topic, group))
    }

    /// A stream that someone else made has one partition, whatever its subjects.
    fn consumer_names(&self, topic: &str, group: &str, partitions: Option<u16>) -> Vec<String> {
        match partitions {
            Some(count @ 1..) => {
                (0..count).map(|n| self.name(topic, group, &format!("part-{n}"))).collect()
            }
            _ => vec![self.name(topic, group, "main")],
        }
    }

    /// The group's consumers of the topic, one for each partition.
    pub async fn consumers(&self, topic: &str, group: &str) -> Result<Vec<Consumer>> {
        let stream = self.topic(topic).await?;
        let names = self.consumer_names(topic, group, partitions(&stream.info));
        let opening =
            try_join_all(names.into_iter().map(|name| Consumer::open(stream.clone(), name)));
        found(opening.await)?.ok_or_else(|| errors::missing_group(topic, group))
    }

    fn stream_spec(&self, name: &str, subject: String, retention: &str) -> Spec {
        let config = json!({"name": name, "subjects": [subject], "retention": retention, "storage": "file", "discard": "new", "num_replicas": self.replicas});
        Spec { kind: "stream", path: name.to_owned(), config }
    }

    fn consumer_spec(&self, stream: &str, name: &str, start: &str) -> Spec {
        let config = json!({"durable_name": name, "deliver_policy": start, "ack_policy": "explicit", "ack_wait": self.ack_wait.as_nanos(), "max_ack_pending": -1});
        Spec { kind: "consumer", path: format!("{stream}.{name}"), config }
    }

    fn topic_spec(&self, topic: &Topic) -> Spec {
        let name = escape(self.names.plain(topic.name()));
        let (subject, count) = if topic.is_ordered() {
            (format!("{name}.*"), topic.partitions())
        } else {
            (name.clone(), 0)
        };
        let mut spec = self.stream_spec(&name, subject, "interest");
        spec.config["metadata"] = json!({"ferrybus-partitions": count.to_string()});
        spec
    }

    /// What the topic and the group lack, in the order to create it in.
    pub async fn missing(&self, topic: &Topic, group: Option<&str>) -> Result<Vec<Spec>> {
        let (name, wanted, mut specs) = (topic.name(), self.topic_spec(topic), Vec::new());
        let existing = found(self.topic(name).await)?.map(|stream| stream.info);
        let info = existing.clone().unwrap_or_else(|| json!({"config": wanted.config}).into());
        if partitions(&info).is_some_and(|count| (count > 0) != topic.is_ordered()) {
            return Err(errors::order_mismatch(topic));
        }
        if let Some(group) = group {
            let state = self.name(name, group, STATE);
            specs.push(self.stream_spec(&state, format!("{state}.*"), "limits"));
            (specs[0].config["max_msgs_per_subject"], specs[0].config["discard"]) =
                (1.into(), "old".into());
            for role in
                [DEAD, RETRY].into_iter().filter(|role| *role == DEAD || !topic.is_ordered())
            {
                let stream = self.name(name, group, role);
                specs.extend([
                    self.stream_spec(&stream, stream.clone(), "workqueue"),
                    self.consumer_spec(&stream, READER, "all"),
                ]);
            }
            let start = if info["config"]["retention"] == "workqueue" { "all" } else { "new" };
            for (partition, consumer) in
                self.consumer_names(name, group, partitions(&info)).iter().enumerate()
            {
                let mut spec = self.consumer_spec(&wanted.path, consumer, start);
                if partitions(&info) > Some(0) {
                    spec.config["filter_subject"] = format!("{}.{partition}", wanted.path).into();
                }
                specs.push(spec);
            }
        }
        let look = specs.into_iter().map(async |spec| {
            found(self.ask(spec.kind, "INFO", &spec.path, Value::Null).await)
                .map(|info| info.is_none().then_some(spec))
        });
        Ok(existing
            .is_none()
            .then_some(wanted)
            .into_iter()
            .chain(try_join_all(look).await?.into_iter().flatten())
            .collect())
    }

    pub async fn provision(
        &self,
        topic: &Topic,
        group: Option<&str>,
        mode: Provision,
    ) -> Result<()> {
        let missing = self.missing(topic, group).await?;
        for Spec { kind, path, config } in missing.iter().filter(|_| mode == Provision::Create) {
            let body = match path.split_once('.') {
                Some((stream, _)) => {
                    json!({"stream_name": stream, "config": config, "action": "create"})
                }
                None => config.clone(),
            };
            unless(ErrorKind::Conflict, self.ask(kind, "CREATE", path, body).await)?;
        }
        // Someone else may have made it in the meantime, with the other ordering.
        let missing = if missing.is_empty() { missing } else { self.missing(topic, group).await? };
        missing.first().map_or(Ok(()), |spec| match group {
            Some(group) => Err(errors::missing_resource(topic.name(), group, &spec.resource())),
            None => Err(errors::missing_topic(topic.name())),
        })
    }

    async fn delete(&self, kind: &str, parent: &str, name: &str) -> Result<()> {
        match self.names.is_alias(name) {
            true => Ok(()),
            false => found(self.ask(kind, "DELETE", &format!("{parent}{name}"), Value::Null).await)
                .map(drop),
        }
    }

    pub async fn delete_topic(&self, topic: &str) -> Result<()> {
        self.delete("stream", "", &escape(self.names.plain(topic))).await
    }

    pub async fn delete_group(&self, topic: &str, group: &str) -> Result<()> {
        for role in [RETRY, DEAD, STATE] {
            self.delete("stream", "", &self.name(topic, group, role)).await?;
        }
        let Some(stream) = found(self.topic(topic).await)? else { return Ok(()) };
        for name in self.consumer_names(topic, group, partitions(&stream.info)) {
            self.delete("consumer", &format!("{}.", stream.name), &name).await?;
        }
        Ok(())
    }

    pub async fn groups(&self) -> Result<Vec<(String, String)>> {
        let mut streams = Vec::new();
        loop {
            let page = self
                .connection
                .api("STREAM.NAMES".into(), json!({"offset": streams.len()}))
                .await?;
            let Some(names @ [_, ..]) = page["streams"].as_array().map(Vec::as_slice) else {
                break;
            };
            streams.extend(
                names.iter().map(|name| name.as_str().unwrap_or_default().replace('~', ".")),
            );
        }
        Ok(streams.iter().filter_map(|name| self.names.group_of(name, DEAD)).collect())
    }
}
