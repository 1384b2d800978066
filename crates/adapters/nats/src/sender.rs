//! Publishing to a stream.

use std::sync::Arc;

use ferrybus_adapter_kit::{Envelope, QueueSender};
use ferrybus_core::adapter::{async_trait, stable_hash};
use ferrybus_core::{ErrorKind, Result};
use futures_util::StreamExt;
use serde_json::Value;

use crate::connection::{Connection, check, failed, unavailable};
use crate::wire;

#[derive(Clone)]
pub(crate) struct Stream {
    pub connection: Arc<Connection>,
    pub name: String,
    /// One for each partition. There is none if they all have wildcards.
    pub subjects: Vec<String>,
    /// What `STREAM.INFO` said.
    pub info: Arc<Value>,
}

/// Whether a consumer with these settings gets the subject.
pub(crate) fn takes(config: &Value, subject: &str) -> bool {
    let covers = |filter: &Value| {
        let (filter, mut tokens) = (filter.as_str().unwrap_or(">"), subject.split('.'));
        let mut fits = |part| tokens.next().is_some_and(|it| [it, "*", ">"].contains(&part));
        filter.split('.').all(&mut fits) && (filter.ends_with('>') || tokens.next().is_none())
    };
    config["filter_subjects"]
        .as_array()
        .map_or(covers(&config["filter_subject"]), |all| all.iter().any(covers))
}

impl Stream {
    /// Fills in each result as its answer comes.
    async fn publish(
        &self,
        envelopes: &[Envelope],
        results: &mut [Option<Result<()>>],
    ) -> Result<()> {
        if self.subjects.is_empty() {
            let advice = "needs a `subject` option that it takes, with no wildcard";
            return Err(failed(ErrorKind::Config, format!("stream `{}` {advice}", self.name)));
        }
        let publishing = async |client: async_nats::Client| {
            let inbox = client.new_inbox();
            let mut answers = client.subscribe(format!("{inbox}.*")).await.map_err(unavailable)?;
            for (place, envelope) in envelopes.iter().enumerate() {
                let hash = envelope.message.key().map_or(0, stable_hash);
                let subject = self.subjects[(hash % self.subjects.len() as u64) as usize].clone();
                let (reply, (headers, body)) = (format!("{inbox}.{place}"), wire::encode(envelope));
                if let Err(cause) =
                    client.publish_with_reply_and_headers(subject, reply, headers, body).await
                {
                    let is_large = cause.kind() == async_nats::PublishErrorKind::MaxPayloadExceeded;
                    let kind = if is_large { ErrorKind::TooLarge } else { ErrorKind::Unavailable };
                    results[place] = Some(Err(failed(kind, cause)));
                }
            }
            let mut awaited = results.iter().filter(|result| result.is_none()).count();
            while awaited > 0
                && let Some(answer) = answers.next().await
            {
                let place = answer.subject[inbox.len() + 1..].parse::<usize>().ok();
                let Some(result @ None) = place.and_then(|place| results.get_mut(place)) else {
                    continue;
                };
                (*result, awaited) = (Some(check(&answer)), awaited - 1);
            }
            Ok(())
        };
        let is_partitioned = self.subjects.len() > 1;
        let subject = if is_partitioned {
            format!("{}.", self.name)
        } else {
            format!("{}\"", self.subjects[0])
        };
        self.connection.call(&subject, publishing).await
    }
}

#[async_trait]
impl QueueSender for Stream {
    async fn put(&self, envelopes: &[Envelope]) -> Vec<Result<()>> {
        let mut results = vec![None; envelopes.len()];
        let error = self.publish(envelopes, &mut results).await.err();
        let unanswered =
            || Err(error.clone().unwrap_or_else(|| unavailable("the client has closed")));
        results.into_iter().map(|result| result.unwrap_or_else(unanswered)).collect()
    }

    /// An interest stream confirms a message that no consumer's filter takes, and drops it.
    async fn has_subscribers(&self) -> Result<bool> {
        let list = self.connection.api(format!("CONSUMER.LIST.{}", self.name), Value::Null).await?;
        let consumers = list["consumers"].as_array().map_or(&[][..], Vec::as_slice);
        let is_taken = |subject: &String| consumers.iter().any(|it| takes(&it["config"], subject));
        // Past one page, there are surely enough.
        Ok(list["total"] != consumers.len() || self.subjects.iter().all(is_taken))
    }

    fn max_message_bytes(&self) -> Option<usize> {
        Some(self.info["config"]["max_msg_size"].as_u64()? as usize)
    }
}
