//! A temporary subscription, which Google deletes a day after its last pull.

use std::time::Duration;

use ferrybus_adapter_kit::TARGET;
use ferrybus_core::adapter::{Listener, async_trait, errors};
use ferrybus_core::{Error, ErrorKind, Message, Result, Topic};
use google_cloud_pubsub::model::ExpirationPolicy;
use tokio::time::{Instant, sleep};

use crate::client::PubSub;
use crate::errors::failed;
use crate::queue::read;
use crate::topology::{SHORTEST_ACK_DEADLINE, until_visible};

/// These two are the least that Google allows, in seconds.
const IDLE_LIFE: i64 = 86_400;
const RETENTION: i64 = 600;
/// The subscription keeps its messages through an outage of this length, with time to spare.
const LONGEST_OUTAGE: Duration = Duration::from_secs(RETENTION as u64 / 2);
const ERROR_PAUSE: Duration = Duration::from_millis(500);
const LONG_POLL: Duration = Duration::from_secs(20);
const MOST_PULLED: usize = 1000;

pub(crate) struct PubSubListener {
    pubsub: PubSub,
    topic: String,
    subscription: String,
    answered_at: Instant,
}

impl PubSubListener {
    pub async fn open(pubsub: &PubSub, topic: &Topic) -> Result<Self> {
        pubsub.provision.check_temporary("a subscription")?;
        let subscription = pubsub.path("subscriptions", pubsub.names.temporary(topic.name()));
        let seconds = |count| google_cloud_wkt::Duration::clamp(count, 0);
        let request = (pubsub.clients.subscriptions.create_subscription())
            .set_name(&subscription)
            .set_topic(pubsub.topic_path(topic.name()))
            .set_ack_deadline_seconds(SHORTEST_ACK_DEADLINE)
            .set_message_retention_duration(seconds(RETENTION))
            .set_expiration_policy(ExpirationPolicy::new().set_ttl(seconds(IDLE_LIFE)))
            .set_enable_message_ordering(topic.is_ordered())
            // A replay is for its group alone.
            .set_filter(format!("NOT attributes:{TARGET}"));
        let cannot = |cause| failed(cause).context(format_args!("cannot create {subscription}"));
        request.send().await.map_err(cannot)?;
        let visible = until_visible(|| pubsub.subscription(&subscription)).await;
        let (pubsub, topic) = (pubsub.clone(), topic.name().to_owned());
        let mut listener = Self { pubsub, topic, subscription, answered_at: Instant::now() };
        if visible.is_err() {
            listener.close().await;
        }
        visible.map(|_| listener)
    }
}

#[async_trait]
impl Listener for PubSubListener {
    async fn receive(&mut self) -> Result<Vec<Message>> {
        let (puller, subscription) = (&self.pubsub.clients.puller, &self.subscription);
        let pulled = puller.pull(subscription, MOST_PULLED, LONG_POLL).await;
        if self.answered_at.elapsed() > LONGEST_OUTAGE {
            let text =
                "it was out of touch for longer than the subscription surely keeps a message";
            return Err(Error::new(ErrorKind::Unavailable, text));
        }
        let received = match pulled {
            Err(error) if error.is_temporary() => {
                sleep(ERROR_PAUSE).await;
                return Ok(Vec::new());
            }
            Err(error) if error.kind() == ErrorKind::NotFound => {
                return Err(errors::listener_deleted(&self.topic));
            }
            pulled => pulled?,
        };
        self.answered_at = Instant::now();
        let ids = Vec::from_iter(received.iter().map(|one| one.ack_id.clone()));
        if !ids.is_empty() {
            // If this fails, they come again.
            let _ = puller.acknowledge(subscription, &ids).await;
        }
        Ok(received.into_iter().map(|one| read(one, false).envelope.message).collect())
    }

    async fn close(&mut self) {
        let request = self.pubsub.clients.subscriptions.delete_subscription();
        if let Err(cause) = request.set_subscription(&self.subscription).send().await {
            let (error, subscription) = (failed(cause), &self.subscription);
            tracing::debug!(%error, subscription, "a temporary subscription stays for a day");
        }
    }
}
