//! A topic and one subscription to it, used as a queue.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use ferrybus_adapter_kit::{
    Envelope, FetchSettings, Queue, QueueSender, ReceivedMessage, SubscriberCheck,
    decode_attributes, decode_verbatim, in_chunks, permitted,
};
use ferrybus_core::adapter::async_trait;
use ferrybus_core::{ErrorKind, Result};

use crate::client::{Clients, PubSub};
use crate::puller::Received;

const MOST_PULLED: usize = 1000;
/// Ids of about 200 bytes stay under the limit of 512 KB for a request.
const MOST_IDS: usize = 1000;

pub(crate) struct PubSubQueue {
    pub clients: Arc<Clients>,
    pub topic: String,
    pub subscription: String,
    /// How long a pulled message stays hidden. `None` if we may not look.
    pub ack_deadline: Option<Duration>,
    pub retention: Option<Duration>,
    pub is_ordered: bool,
    /// Its attributes are someone else's, whatever their names.
    pub is_verbatim: bool,
    /// The one group that should get what is put here.
    pub target: Option<String>,
    pub subscriber_check: SubscriberCheck,
}

pub(crate) fn read(Received { ack_id, message }: Received, is_verbatim: bool) -> ReceivedMessage {
    let read = if is_verbatim { decode_verbatim } else { decode_attributes };
    let key = Some(message.ordering_key).filter(|key| !key.is_empty());
    ReceivedMessage {
        envelope: read(message.attributes, message.data, key),
        handle: ack_id,
        id: message.message_id,
        stored_at: UNIX_EPOCH
            + Duration::new(
                message.publish_time.seconds.clamp(0, 1 << 40) as u64,
                message.publish_time.nanos.max(0) as u32,
            ),
        redeliveries: 0,
        origin: None,
        types: Default::default(),
    }
}

#[async_trait]
impl Queue for PubSubQueue {
    fn fetch_settings(&self) -> FetchSettings {
        FetchSettings {
            overlap: 32,
            // Google may deliver messages to a pull just as it times out, so pulls must seldom do that.
            long_poll: Some(Duration::from_secs(20)),
            // Google is quick only while several pulls are open.
            idle_overlap: 3,
            has_separate_leases: true,
            misses_when_empty: if self.clients.is_emulator { 1 } else { 6 },
            ..FetchSettings::new(MOST_PULLED)
        }
    }

    async fn retention(&self) -> Result<Option<Duration>> {
        Ok(self.retention)
    }

    async fn unseen(&self, _: usize) -> Option<String> {
        Some("Pub/Sub does not say how many it holds, and may keep some back".to_owned())
    }

    async fn fetch(
        &self,
        max: usize,
        lease: Duration,
        wait: Duration,
    ) -> Result<Vec<ReceivedMessage>> {
        let mut received = self.clients.puller.pull(&self.subscription, max, wait).await?;
        if self.ack_deadline != Some(lease) && !received.is_empty() {
            let ids = Vec::from_iter(received.iter().map(|one| one.ack_id.clone()));
            let results = self.clients.puller.set_deadline(&self.subscription, &ids, lease).await?;
            if let Some(Err(error)) = results.first().filter(|_| results.iter().all(Result::is_err))
                && error.kind() != ErrorKind::Conflict
            {
                return Err(error.clone());
            }
            // One that is not held for so long comes again by itself, and its key's later ones with it.
            let (mut results, mut dropped_keys) = (results.iter(), HashSet::new());
            received.retain(|one| {
                let (key, is_held) =
                    (&one.message.ordering_key, results.next().is_some_and(Result::is_ok));
                if !is_held && !key.is_empty() {
                    dropped_keys.insert(key.clone());
                }
                is_held && !dropped_keys.contains(key)
            });
        }
        Ok(received.into_iter().map(|one| read(one, self.is_verbatim)).collect())
    }

    async fn set_visibility(&self, handles: &[String], lease: Duration) -> Vec<Result<()>> {
        let (puller, subscription) = (&self.clients.puller, &self.subscription);
        in_chunks(handles.chunks(MOST_IDS), |ids| {
            Box::pin(puller.set_deadline(subscription, ids, lease))
        })
        .await
    }

    async fn delete(&self, handles: &[String]) -> Vec<Result<()>> {
        let (puller, subscription) = (&self.clients.puller, &self.subscription);
        in_chunks(handles.chunks(MOST_IDS), |ids| Box::pin(puller.acknowledge(subscription, ids)))
            .await
    }
}

#[async_trait]
impl QueueSender for PubSubQueue {
    async fn put(&self, envelopes: &[Envelope]) -> Vec<Result<()>> {
        // With no subscription, the topic would accept them and keep nothing.
        if let Err(error) = self
            .subscriber_check
            .require(&self.topic, self.clients.has_subscription(&self.topic))
            .await
        {
            return vec![Err(error); envelopes.len()];
        }
        let addressed =
            |envelope: &Envelope| Envelope { target: self.target.clone(), ..envelope.clone() };
        let envelopes = envelopes.iter().map(addressed).collect();
        self.clients.publisher.publish(&self.topic, envelopes, self.is_ordered).await
    }
}

impl PubSub {
    pub(crate) async fn queue(&self, topic: String, subscription: String) -> Result<PubSubQueue> {
        let settings = permitted(self.subscription(&subscription).await)?;
        Ok(PubSubQueue {
            clients: self.clients.clone(),
            ack_deadline: settings
                .as_ref()
                .map(|it| Duration::from_secs(it.ack_deadline_seconds as u64)),
            retention: settings
                .as_ref()
                .and_then(|it| it.message_retention_duration?.try_into().ok()),
            is_verbatim: false,
            is_ordered: settings.is_some_and(|it| it.enable_message_ordering),
            target: None,
            subscriber_check: SubscriberCheck::default(),
            topic,
            subscription,
        })
    }
}
