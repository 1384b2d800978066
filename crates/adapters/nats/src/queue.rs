//! A pull consumer, as a queue with visibility timeouts.

use std::time::{Duration, UNIX_EPOCH};

use async_nats::{Client, StatusCode};
use bytes::Bytes;
use ferrybus_adapter_kit::{Envelope, Queue, QueueSender, ReceivedMessage};
use ferrybus_core::adapter::async_trait;
use ferrybus_core::{ErrorKind, Result};
use futures_util::StreamExt;
use serde_json::{Value, json};

use crate::connection::{failed, unavailable};
use crate::sender::Stream;
use crate::wire;

/// A stop and a handover both wait for the last pull.
const LONGEST_WAIT: Duration = Duration::from_millis(750);
const PULL_BYTES: usize = 4 << 20;

/// The numbers that end a delivery's reply subject.
pub(crate) struct Position {
    deliveries: u64,
    pub in_stream: u64,
    pub in_consumer: u64,
    stored_ns: u64,
}

impl Position {
    pub fn of(handle: &str) -> Self {
        // The longer form has a domain and an account before the names.
        let start = if handle.bytes().filter(|byte| *byte == b'.').count() > 8 { 6 } else { 4 };
        let mut numbers = handle.split('.').skip(start).map(|number| number.parse().unwrap_or(0));
        let [deliveries, in_stream, in_consumer, stored_ns] =
            std::array::from_fn(|_| numbers.next().unwrap_or(0));
        Self { deliveries, in_stream, in_consumer, stored_ns }
    }
}

fn read(message: async_nats::Message) -> ReceivedMessage {
    let handle = message.reply.map(|reply| reply.into_string()).unwrap_or_default();
    let Position { deliveries, in_stream, stored_ns, .. } = Position::of(&handle);
    let envelope = wire::decode(message.headers.as_ref(), message.payload);
    let mut received =
        ReceivedMessage::new(envelope, handle, UNIX_EPOCH + Duration::from_nanos(stored_ns));
    (received.id, received.redeliveries) =
        (format!("{in_stream}-{stored_ns}"), deliveries.saturating_sub(1) as u32);
    received
}

#[derive(Clone)]
pub(crate) struct Consumer {
    pub stream: Stream,
    name: String,
    ack_wait: Duration,
    /// How many messages the stream has dropped before this consumer got them.
    pub missed: u64,
    /// A scan of dead letters has nothing to wait for.
    pub waits: bool,
}

impl Consumer {
    pub async fn open(stream: Stream, name: String) -> Result<Self> {
        let mut consumer = Self { stream, name, ack_wait: Duration::ZERO, missed: 0, waits: true };
        let info = consumer.info().await?;
        let (config, number) = (&info["config"], |value: &Value| value.as_u64().unwrap_or(0));
        let is_set =
            |name: &str| !config[name].is_null() && config[name] != -1 && config[name] != false;
        let unsafe_settings = ["max_deliver", "backoff", "deliver_subject", "headers_only"];
        if config["ack_policy"] != "explicit" || unsafe_settings.into_iter().any(is_set) {
            let needs = format!("needs explicit acknowledgements, and none of {unsafe_settings:?}");
            return Err(failed(ErrorKind::Config, format!("consumer `{}` {needs}", consumer.name)));
        }
        if !is_set("filter_subject") && !is_set("filter_subjects") {
            let first = number(&consumer.stream.info["state"]["first_seq"]);
            consumer.missed = first.saturating_sub(number(&info["delivered"]["stream_seq"]) + 1);
        }
        Ok(Self { ack_wait: Duration::from_nanos(number(&config["ack_wait"])), ..consumer })
    }

    pub async fn info(&self) -> Result<Value> {
        let action = format!("CONSUMER.INFO.{}.{}", self.stream.name, self.name);
        self.stream.connection.api(action, Value::Null).await
    }

    /// With no time to wait, it returns the messages that are there.
    pub async fn pull(&self, max: usize, wait: Duration) -> Result<Vec<ReceivedMessage>> {
        let (stream, mut received) = (&self.stream, Vec::new());
        let pulling = async |client: Client| {
            let (inbox, bytes) = (client.new_inbox(), PULL_BYTES.max(2 * client.max_payload()));
            let mut answers = client.subscribe(inbox.clone()).await.map_err(unavailable)?;
            let subject = format!("$JS.API.CONSUMER.MSG.NEXT.{}.{}", stream.name, self.name);
            let request = json!({"batch": max, "max_bytes": bytes, "no_wait": wait.is_zero(), "expires": wait.as_nanos()});
            client
                .publish_with_reply(subject, inbox, request.to_string().into())
                .await
                .map_err(unavailable)?;
            while received.len() < max
                && let Some(answer) = answers.next().await
            {
                match answer.status.filter(|_| answer.reply.is_none()) {
                    None => received.push(read(answer)),
                    Some(StatusCode::NOT_FOUND | StatusCode::TIMEOUT) => break,
                    Some(code) => {
                        return Err(unavailable(format!(
                            "a pull got {code} {}",
                            answer.description.unwrap_or_default()
                        )));
                    }
                }
            }
            Ok(())
        };
        match stream.connection.call(pulling).await {
            // Only its description tells that the consumer was deleted.
            Err(error) if received.is_empty() => self.info().await.and(Err(error)),
            _ => Ok(received),
        }
    }

    /// The server takes a consumer's acknowledgements in order, so its answer to the last covers all.
    async fn answer(&self, handles: &[String], body: Bytes) -> Vec<Result<()>> {
        let Some((last, others)) = handles.split_last() else { return Vec::new() };
        let answering = async |client: Client| {
            for handle in others {
                client.publish(handle.clone(), body.clone()).await.map_err(unavailable)?;
            }
            client.request(last.clone(), body.clone()).await.map(drop).map_err(unavailable)
        };
        vec![self.stream.connection.call(answering).await; handles.len()]
    }
}

#[async_trait]
impl QueueSender for Consumer {
    async fn put(&self, envelopes: &[Envelope]) -> Vec<Result<()>> {
        self.stream.put(envelopes).await
    }
}

#[async_trait]
impl Queue for Consumer {
    fn fetch_limit(&self) -> usize {
        1024
    }

    fn most_fetches(&self) -> usize {
        2
    }

    async fn fetch(
        &self,
        max: usize,
        timeout: Duration,
        wait: Duration,
    ) -> Result<Vec<ReceivedMessage>> {
        let mut received = self.pull(max, Duration::ZERO).await?;
        if received.is_empty() && self.waits {
            received = self.pull(1, wait.min(LONGEST_WAIT)).await?;
        }
        if timeout != self.ack_wait {
            let handles = Vec::from_iter(received.iter().map(|one| one.handle.clone()));
            self.set_visibility(&handles, timeout).await.into_iter().collect::<Result<()>>()?;
        }
        Ok(received)
    }

    async fn set_visibility(&self, handles: &[String], timeout: Duration) -> Vec<Result<()>> {
        let body = match timeout {
            Duration::ZERO => "-NAK".into(),
            _ if timeout == self.ack_wait => "+WPI".into(),
            _ => format!("-NAK {}", json!({"delay": timeout.as_nanos()})).into(),
        };
        self.answer(handles, body).await
    }

    async fn delete(&self, handles: &[String]) -> Vec<Result<()>> {
        self.answer(handles, Bytes::new()).await
    }

    async fn retention(&self) -> Result<Option<Duration>> {
        Ok(self.stream.info["config"]["max_age"]
            .as_u64()
            .filter(|age| *age > 0)
            .map(Duration::from_nanos))
    }

    async fn message_count(&self) -> Result<Option<u64>> {
        let info = self.info().await?;
        Ok(["num_pending", "num_ack_pending"].map(|name| info[name].as_u64()).into_iter().sum())
    }
}
