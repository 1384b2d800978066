//! A pull consumer, as a queue with visibility timeouts.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, UNIX_EPOCH};

use async_nats::{Client, StatusCode};
use bytes::Bytes;
use ferrybus_adapter_kit::{Envelope, FetchSettings, Queue, QueueSender, ReceivedMessage};
use ferrybus_core::adapter::{Peeked, async_trait};
use ferrybus_core::{ErrorKind, Result};
use futures_util::StreamExt;
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::connection::{Connection, failed, unavailable};
use crate::order::{Cursor, Position};
use crate::stream::{Stream, filters};
use crate::wire;

/// A stop and a handover both wait for the last pull.
const LONGEST_WAIT: Duration = Duration::from_millis(750);
/// What the pulls of all partitions should come to. A pull's own `max_bytes` would not do: the server
/// then reorders redeliveries, and in a cluster ends the pull before its messages have come.
const PULL_BYTES: usize = 8 << 20;
/// The server deals messages out among open pulls, so the next waits this long for half of the last.
const TURN_WAIT: Duration = Duration::from_millis(20);

fn number(value: &Value) -> u64 {
    value.as_u64().unwrap_or(0)
}

/// On a partition, another client's message has its subject as its key, so that it keeps its order.
pub(crate) fn read(
    message: async_nats::Message,
    stream: &Stream,
    is_partition: bool,
) -> ReceivedMessage {
    let handle = message.reply.map(|reply| reply.into_string()).unwrap_or_default();
    let Position { deliveries, in_stream, stored_ns, .. } = Position::of(&handle);
    let key = is_partition.then(|| message.subject.to_string());
    let mut envelope = wire::decode(message.headers.as_ref(), message.payload, key);
    if !stream.subjects.iter().any(|ours| **ours == *message.subject) {
        envelope.message.headers_mut().append("nats-subject", Some(message.subject.as_bytes()));
    }
    let stored_at = UNIX_EPOCH + Duration::from_nanos(stored_ns);
    let mut received = ReceivedMessage::new(envelope, handle, stored_at);
    received.id = (stored_ns ^ in_stream.reverse_bits()).to_string();
    received.redeliveries = deliveries.saturating_sub(1) as u32;
    received
}

pub(crate) struct Consumer {
    pulls: Arc<Connection>,
    stream: Arc<Stream>,
    /// `STREAM.CONSUMER`, as the API has it.
    path: String,
    /// What `CONSUMER.INFO` said.
    opened: Value,
    /// The size of the largest message in the last pull that had any.
    largest: AtomicUsize,
    /// Only a partition has one.
    cursor: Mutex<Option<Cursor>>,
    turn: tokio::sync::Mutex<()>,
}

impl Consumer {
    pub async fn open(pulls: Arc<Connection>, stream: Arc<Stream>, name: &str) -> Result<Self> {
        let path = format!("{}.{name}", stream.name);
        let opened = pulls.api(&format!("CONSUMER.INFO.{path}"), Value::Null).await?;
        let lossy = ["max_deliver", "backoff", "deliver_subject", "headers_only"];
        let is_on = |it: &Value| !it.is_null() && *it != -1 && *it != false;
        let wrong = (opened["config"]["ack_policy"] != "explicit").then_some("ack_policy");
        if let Some(it) = wrong.or(lossy.into_iter().find(|it| is_on(&opened["config"][it]))) {
            let text = format!("consumer `{name}` cannot have {it}={}", opened["config"][it]);
            return Err(failed(ErrorKind::Config, text));
        }
        let (largest, turn, cursor) = ((1 << 20).into(), ().into(), None.into());
        Ok(Self { pulls, stream, path, opened, largest, turn, cursor })
    }

    fn ack_wait(&self) -> Duration {
        Duration::from_nanos(number(&self.opened["config"]["ack_wait"]))
    }

    async fn info(&self) -> Result<Value> {
        self.stream.connection.api(&format!("CONSUMER.INFO.{}", self.path), Value::Null).await
    }

    /// With `no_wait`, it returns as soon as it has any, or at once if other pulls will take them all.
    async fn pull(&self, max: usize, no_wait: bool) -> Result<Vec<ReceivedMessage>> {
        let (stream, mut largest, is_partition) = (&self.stream, 1, self.cursor.lock().is_some());
        let fitting = PULL_BYTES / stream.subjects.len().max(1) / self.largest.load(Relaxed);
        let max = max.min(self.fetch_settings().limit).min(fitting).max(1);
        let mut turn = tokio::time::timeout(TURN_WAIT, self.turn.lock()).await.ok();
        let mut received = Vec::with_capacity(max);
        let next = format!("$JS.API.CONSUMER.MSG.NEXT.{}", self.path);
        let request = json!({"batch": max, "no_wait": no_wait, "expires": LONGEST_WAIT.as_nanos()});
        let pulling = async |client: Client| {
            let (inbox, body) = (client.new_inbox(), request.to_string().into());
            let mut answers = client.subscribe(inbox.clone()).await.map_err(unavailable)?;
            client.publish_with_reply(next.clone(), inbox, body).await.map_err(unavailable)?;
            while received.len() < max {
                let Some(answer) = answers.next().await else { break };
                let why = answer.description.as_deref().unwrap_or_default();
                match answer.status.filter(|_| answer.reply.is_none()) {
                    None => largest = largest.max(answer.length),
                    Some(StatusCode::NOT_FOUND | StatusCode::TIMEOUT) => break,
                    Some(code) => return Err(unavailable(format!("a pull got {code} {why}"))),
                }
                self.largest.store(largest, Relaxed);
                received.push(read(answer, stream, is_partition));
                turn.take_if(|_| 2 * received.len() >= max);
            }
            Ok(())
        };
        match self.pulls.call(&next, pulling).await {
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
        vec![self.stream.connection.call("$JS.ACK.>", answering).await; handles.len()]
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
    fn fetch_settings(&self) -> FetchSettings {
        let limit = |name| self.opened["config"][name].as_u64().filter(|it| *it > 0).unwrap_or(512);
        let most = limit("max_batch").min(limit("max_ack_pending"));
        FetchSettings { overlap: 2, ahead: true, ..FetchSettings::new(most.min(512) as usize) }
    }

    async fn fetch(
        &self,
        max: usize,
        timeout: Duration,
        wait: Duration,
    ) -> Result<Vec<ReceivedMessage>> {
        let mut received = self.pull(max, true).await?;
        // It may have returned at once. A consumer has time for a pull that waits, and a scan has not.
        if received.is_empty() && wait >= 2 * LONGEST_WAIT {
            received = self.pull(1, false).await?;
        }
        let is_next = |cursor: &mut Cursor| received.iter().all(|it| cursor.admit(&it.handle));
        let handles = || Vec::from_iter(received.iter().map(|one| one.handle.clone()));
        if !self.cursor.lock().as_mut().is_none_or(is_next) {
            self.set_visibility(&handles(), Duration::ZERO).await;
            return Err(failed(ErrorKind::Conflict, "a delivery was lost, or came out of turn"));
        } else if timeout != self.ack_wait() {
            self.set_visibility(&handles(), timeout).await.into_iter().collect::<Result<()>>()?;
        }
        Ok(received)
    }

    /// Takes every unfinished message, and gives them back in order. Only their handles stay in memory.
    async fn take_over(&self) -> Result<bool> {
        let (info, mut taken, mut is_whole) = (self.info().await?, BTreeMap::new(), true);
        let delivered = |name| number(&info["delivered"][name]);
        let (mut last_delivery, newest) = (delivered("consumer_seq"), delivered("stream_seq"));
        let unfinished = number(&info["num_ack_pending"]) as usize;
        while is_whole && let missing @ 1.. = unfinished.saturating_sub(taken.len()) {
            // A new message, or none, means that an earlier owner's timeout has yet to end.
            let received = self.pull(missing.min(taken.len() + 1).min(256), true).await?;
            is_whole = !received.is_empty();
            for ReceivedMessage { handle, .. } in received {
                let Position { in_stream, in_consumer, .. } = Position::of(&handle);
                last_delivery += 1;
                is_whole &= in_stream <= newest && in_consumer == last_delivery;
                taken.insert(in_stream, handle);
            }
        }
        let (redeliveries, handles): (_, Vec<_>) = taken.into_iter().unzip();
        *self.cursor.lock() = Some(Cursor { last_delivery, redeliveries, newest });
        self.set_visibility(&handles, Duration::ZERO).await.pop().transpose()?;
        if !is_whole {
            // Each try can take more new messages, which the next has to take again.
            tokio::time::sleep(LONGEST_WAIT).await;
        }
        Ok(is_whole)
    }

    async fn set_visibility(&self, handles: &[String], timeout: Duration) -> Vec<Result<()>> {
        let body = match timeout {
            Duration::ZERO => "-NAK".into(),
            _ if timeout == self.ack_wait() => "+WPI".into(),
            _ => format!("-NAK {}", json!({"delay": timeout.as_nanos()})).into(),
        };
        self.answer(handles, body).await
    }

    async fn delete(&self, handles: &[String]) -> Vec<Result<()>> {
        self.answer(handles, Bytes::new()).await
    }

    async fn peek(&self, max: usize) -> Result<Vec<Peeked>> {
        crate::peek::oldest(&self.stream, &self.opened, max).await
    }

    fn missed(&self) -> u64 {
        let first = number(&self.stream.info["state"]["first_seq"]);
        let next = number(&self.opened["delivered"]["stream_seq"]) + 1;
        if filters(&self.opened).is_empty() { first.saturating_sub(next) } else { 0 }
    }

    async fn retention(&self) -> Result<Option<Duration>> {
        let age = number(&self.stream.info["config"]["max_age"]);
        Ok((age > 0).then(|| Duration::from_nanos(age)))
    }

    async fn message_count(&self) -> Result<Option<u64>> {
        let info = self.info().await?;
        Ok(["num_pending", "num_ack_pending"].map(|name| info[name].as_u64()).into_iter().sum())
    }
}
