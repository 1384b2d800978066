//! An inbox: the far end of an ephemeral consumer, or a bus's channel for replies.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use async_nats::{Client, PublishErrorKind::MaxPayloadExceeded, Subscriber};
use ferrybus_adapter_kit::Disconnect;
use ferrybus_core::adapter::{DirectReplies, Listener, async_trait};
use ferrybus_core::{ErrorKind, Message, Result};
use futures_util::StreamExt;
use serde_json::{Value, json};

use crate::connection::{Connection, failed, unavailable};
use crate::order::Position;
use crate::queue::read;
use crate::stream::Stream;
use crate::wire;

const HEARTBEAT: Duration = Duration::from_secs(2);
const INBOXES: &str = "_INBOX.";

struct Inbox {
    subject: String,
    messages: Subscriber,
    lost: Disconnect,
}

impl Inbox {
    async fn open(connection: &Connection) -> Result<Self> {
        let (client, lost) = connection.hold().await?;
        let subject = client.new_inbox();
        let messages = client.subscribe(subject.clone()).await.map_err(unavailable)?;
        Ok(Self { subject, messages, lost })
    }

    async fn next(&mut self) -> Result<async_nats::Message> {
        tokio::select! {
            biased;
            () = self.lost.notified() => Err(unavailable("the connection was lost")),
            message = self.messages.next() => message.ok_or_else(|| unavailable("the client closed")),
        }
    }
}

/// A consumer that pushes to an inbox. The server deletes it once that has been gone for a while.
pub(crate) struct Ephemeral {
    connection: Arc<Connection>,
    stream: Stream,
    /// `STREAM.CONSUMER`, as the API has it.
    path: String,
    inbox: Inbox,
    last_delivery: u64,
}

impl Ephemeral {
    pub async fn open(
        connection: Arc<Connection>,
        stream: Stream,
        name: &str,
        idle_life: Duration,
    ) -> Result<Self> {
        let (inbox, path) = (Inbox::open(&connection).await?, format!("{}.{name}", stream.name));
        let config = json!({
            "name": name, "deliver_subject": inbox.subject, "deliver_policy": "new", "ack_policy": "none",
            "idle_heartbeat": HEARTBEAT.as_nanos(), "inactive_threshold": idle_life.as_nanos(), "mem_storage": true,
        });
        let body = json!({"stream_name": stream.name, "config": config, "action": "create"});
        connection.api(&format!("CONSUMER.CREATE.{path}"), body).await?;
        Ok(Self { connection, stream, path, inbox, last_delivery: 0 })
    }
}

#[async_trait]
impl Listener for Ephemeral {
    async fn receive(&mut self) -> Result<Vec<Message>> {
        let next = tokio::time::timeout(3 * HEARTBEAT, self.inbox.next()).await;
        let next = next.map_err(|_| unavailable("the consumer's heartbeats have stopped"))??;
        let number = match &next.reply {
            Some(handle) => {
                self.last_delivery += 1;
                Some(Position::of(handle).in_consumer)
            }
            None => next
                .headers
                .as_ref()
                .and_then(|it| it.get("Nats-Last-Consumer")?.as_str().parse().ok()),
        };
        if number != Some(self.last_delivery) {
            return Err(unavailable("a delivery was lost, or the consumer was deleted"));
        }
        let is_partition = self.stream.partitions > Some(0);
        let envelope =
            next.reply.is_some().then(|| read(next, &self.stream, is_partition).envelope);
        // A replay is for its group alone.
        Ok(Vec::from_iter(envelope.filter(|it| it.target.is_none()).map(|it| it.message)))
    }

    async fn close(&mut self) {
        // If this fails, the server deletes it.
        let _ = self.connection.api(&format!("CONSUMER.DELETE.{}", self.path), Value::Null).await;
    }
}

#[async_trait]
impl Listener for Inbox {
    async fn receive(&mut self) -> Result<Vec<Message>> {
        let reply = self.next().await?;
        Ok(vec![wire::decode(reply.headers.as_ref(), reply.payload, None).message])
    }
}

pub(crate) struct Replies {
    pub connection: Arc<Connection>,
    /// Whether the server has taken a reply without a complaint.
    pub is_allowed: AtomicBool,
}

#[async_trait]
impl DirectReplies for Replies {
    async fn open(&self) -> Result<(String, Box<dyn Listener>)> {
        let inbox = Inbox::open(&self.connection).await?;
        // The server answers this only once it has the subscription.
        self.connection.api("INFO", Value::Null).await?;
        Ok((inbox.subject.clone(), Box::new(inbox)))
    }

    fn check_address(&self, address: &str) -> Result<()> {
        // Any other subject would let a requester use this login, as on JetStream's API.
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
        if !address.starts_with(INBOXES) || !address.chars().all(is_plain) {
            return Err(failed(ErrorKind::InvalidMessage, "the reply address is no inbox"));
        }
        Ok(())
    }

    async fn send(&self, address: &str, reply: &Message) -> Result<()> {
        let (headers, body) = wire::encode(&reply.clone().into());
        let sending = async |client: Client| {
            let sent = client.publish_with_headers(address.to_owned(), headers, body).await;
            sent.map_err(|cause| match cause.kind() {
                MaxPayloadExceeded => failed(ErrorKind::TooLarge, cause),
                _ => unavailable(cause),
            })?;
            // Nothing confirms a reply, so the first waits for a round trip to hear of a missing right.
            if !self.is_allowed.load(Relaxed) {
                client.request("$JS.API.INFO", "".into()).await.map_err(unavailable)?;
            }
            Ok(())
        };
        self.connection.call(address, sending).await.map(|()| self.is_allowed.store(true, Relaxed))
    }
}
