//! Publishing, within the limits on attributes.

use ferrybus_core::{Error, ErrorKind, Result};
use ferrybus_support::{Attributed, Parcel, Rules, native_key};
use futures_util::future::join_all;
use google_cloud_auth::credentials::Credentials;
use google_cloud_gax::retry_policy::{NeverRetry, RetryPolicyExt};
use google_cloud_pubsub::client::BasePublisher;
use google_cloud_pubsub::error::PublishError;
use google_cloud_pubsub::model::Message;
use tokio::sync::Mutex;

use crate::client::{REQUEST_TIMEOUT, failed, unusable};

const RULES: Rules = Rules {
    max_attributes: 100,
    max_value_bytes: 1024,
    is_name: |name| {
        let is_reserved = name.get(..4).is_some_and(|start| start.eq_ignore_ascii_case("goog"));
        (1..=256).contains(&name.len()) && !is_reserved
    },
    is_body: |_| true,
};

pub(crate) struct Publisher {
    endpoint: String,
    credentials: Credentials,
    connected: Mutex<Option<BasePublisher>>,
}

impl Publisher {
    pub fn new(endpoint: String, credentials: Credentials) -> Self {
        Self { endpoint, credentials, connected: Mutex::default() }
    }

    async fn client(&self) -> Result<BasePublisher> {
        let mut connected = self.connected.lock().await;
        if let Some(client) = &*connected {
            return Ok(client.clone());
        }
        let building = BasePublisher::builder()
            .with_endpoint(&self.endpoint)
            .with_credentials(self.credentials.clone())
            .with_retry_policy(NeverRetry.with_time_limit(REQUEST_TIMEOUT));
        Ok(connected.insert(building.build().await.map_err(|cause| unusable(&cause))?).clone())
    }

    /// With ordering keys, a key's messages are stored in order, and none after one that failed.
    pub async fn publish(
        &self,
        topic: &str,
        parcels: Vec<Parcel>,
        is_ordered: bool,
    ) -> Vec<Result<()>> {
        // A failure pauses its key in that publisher alone. So each batch has its own, and the
        // runtime decides what of the key is sent next.
        let publisher = match self.client().await {
            Ok(client) => client.publisher(topic).set_message_count_threshold(1000).build(),
            Err(error) => return vec![Err(error); parcels.len()],
        };
        let sending = Vec::from_iter(parcels.iter().map(|parcel| {
            let key = is_ordered.then(|| native_key(&parcel.message));
            let Attributed { attributes, body } = RULES.spread(parcel, key.as_deref());
            let message = Message::new().set_data(body).set_attributes(attributes);
            publisher.publish(message.set_ordering_key(key.unwrap_or_default()))
        }));
        // This sends them at once.
        drop(publisher);
        let started = tokio::time::Instant::now();
        let results = Vec::from_iter(join_all(sending).await.into_iter().map(|sent| match sent {
            Ok(_) => Ok(()),
            Err(PublishError::Rpc(cause)) => Err(failed(&cause)),
            Err(PublishError::OrderingKeyPaused) => Err(Error::new(
                ErrorKind::EarlierSendFailed,
                "an earlier message of its key failed",
            )),
            Err(cause) => Err(Error::new(ErrorKind::Unavailable, cause.to_string())),
        }));
        // A connection that has gone silent never says so.
        if started.elapsed() > REQUEST_TIMEOUT / 2 && results.iter().any(Result::is_err) {
            *self.connected.lock().await = None;
        }
        results
    }
}
