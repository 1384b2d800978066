//! A stream, and publishing to it.

use std::sync::Arc;

use async_nats::{Client, PublishErrorKind::MaxPayloadExceeded};
use ferrybus_adapter_kit::{Envelope, QueueSender};
use ferrybus_core::adapter::{async_trait, stable_hash};
use ferrybus_core::{ErrorKind, Result};
use futures_util::StreamExt;
use serde_json::Value;

use crate::connection::{Connection, covers, failed, parse, unavailable};
use crate::wire;

/// The metadata that says how many partitions a topic has, or 0 if it is unordered.
pub(crate) const PARTITIONS: &str = "ferrybus-partitions";

pub(crate) struct Stream {
    pub connection: Arc<Connection>,
    pub name: String,
    /// Someone else's stream does not say.
    pub partitions: Option<u16>,
    /// One for each partition. There is none if they all have wildcards.
    pub subjects: Vec<String>,
    /// What `STREAM.INFO` said.
    pub info: Value,
}

pub(crate) fn texts(list: &Value) -> impl Iterator<Item = &str> {
    list.as_array().into_iter().flatten().filter_map(Value::as_str)
}

/// The subjects that a consumer gets. With none, it gets all.
pub(crate) fn filters(consumer: &Value) -> Vec<&str> {
    let config = &consumer["config"];
    texts(&config["filter_subjects"]).chain(config["filter_subject"].as_str()).collect()
}

impl Stream {
    /// `chosen` is the subject to publish to, in place of the stream's first.
    pub async fn open(via: &Arc<Connection>, name: String, chosen: Option<&str>) -> Result<Self> {
        let info = via.api(&format!("STREAM.INFO.{name}"), Value::Null).await?;
        let listed = Vec::from_iter(texts(&info["config"]["subjects"]));
        // A mirror lists none, and gets what is published to its origin.
        let takes = |it: &str| listed.is_empty() || listed.iter().any(|all| covers(all, it));
        let fits = |it: &&str| !it.contains(['*', '>']) && takes(it);
        let literal = chosen.or(listed.iter().copied().find(fits)).filter(fits);
        let count = info["config"]["metadata"][PARTITIONS].as_str().and_then(|it| it.parse().ok());
        let subjects = match count {
            Some(count @ 1..) => (0..count).map(|number| format!("{name}.{number}")).collect(),
            _ => Vec::from_iter(literal.map(str::to_owned)),
        };
        Ok(Self { connection: via.clone(), name, partitions: count, subjects, info })
    }

    /// Fills in each result as its answer comes.
    async fn publish(&self, batch: &[Envelope], results: &mut [Option<Result<()>>]) -> Result<()> {
        let publishing = async |client: Client| {
            let inbox = client.new_inbox();
            let mut answers = client.subscribe(format!("{inbox}.*")).await.map_err(unavailable)?;
            for (place, envelope) in batch.iter().enumerate() {
                let hash = envelope.message.key().map_or(0, stable_hash);
                let subject = self.subjects[(hash % self.subjects.len() as u64) as usize].clone();
                let (reply, (headers, body)) = (format!("{inbox}.{place}"), wire::encode(envelope));
                let sent = client.publish_with_reply_and_headers(subject, reply, headers, body);
                results[place] = sent.await.err().map(|cause| match cause.kind() {
                    MaxPayloadExceeded => Err(failed(ErrorKind::TooLarge, cause)),
                    _ => Err(unavailable(cause)),
                });
            }
            let mut awaited = results.iter().filter(|result| result.is_none()).count();
            while awaited > 0 {
                let Some(answer) = answers.next().await else { break };
                let place = answer.subject[inbox.len() + 1..].parse::<usize>().ok();
                if let Some(result @ None) = place.and_then(|place| results.get_mut(place)) {
                    (*result, awaited) = (Some(parse(&answer).map(drop)), awaited - 1);
                }
            }
            Ok(())
        };
        let advice = "needs a `subject` option, TOPIC:SUBJECT, that it takes, with no wildcard";
        match &self.subjects[..] {
            [] => Err(failed(ErrorKind::Config, format!("stream `{}` {advice}", self.name))),
            [only] => self.connection.call(only, publishing).await,
            _ => self.connection.call(&format!("{}.*", self.name), publishing).await,
        }
    }
}

#[async_trait]
impl QueueSender for Stream {
    async fn put(&self, envelopes: &[Envelope]) -> Vec<Result<()>> {
        let mut results = vec![None; envelopes.len()];
        let error = self.publish(envelopes, &mut results).await.err();
        let unanswered = || Err(error.clone().unwrap_or_else(|| unavailable("the client closed")));
        results.into_iter().map(|result| result.unwrap_or_else(unanswered)).collect()
    }

    /// An interest stream confirms a message that no consumer's filter takes, and drops it.
    async fn has_subscribers(&self) -> Result<bool> {
        let action = format!("CONSUMER.LIST.{}", self.name);
        let list = self.connection.api(&action, Value::Null).await?;
        let all = Vec::from_iter(list["consumers"].as_array().into_iter().flatten().map(filters));
        let is_taken = |subject: &String| all.iter().flatten().any(|it| covers(it, subject));
        // Past one page, there are surely enough.
        Ok(list["total"] != all.len()
            || all.contains(&vec![])
            || self.subjects.iter().all(is_taken))
    }

    fn is_ordered(&self) -> Option<bool> {
        self.partitions.map(|count| count > 0)
    }

    fn max_message_bytes(&self) -> Option<usize> {
        Some(self.info["config"]["max_msg_size"].as_u64()? as usize)
    }
}
