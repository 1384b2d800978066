//! Publishing to one topic.

use std::sync::Arc;

use ferrybus_adapter_kit::{Envelope, SubscriberCheck};
use ferrybus_core::adapter::{Sender, async_trait};
use ferrybus_core::{Message, Result, Topic};

use crate::client::Clients;

pub(crate) struct TopicSender {
    pub clients: Arc<Clients>,
    pub topic: Topic,
    pub path: String,
    pub subscriber_check: SubscriberCheck,
}

#[async_trait]
impl Sender for TopicSender {
    async fn send(&self, batch: &[Message]) -> Vec<Result<()>> {
        if let Err(error) = self
            .subscriber_check
            .check(&self.topic, self.clients.has_subscription(&self.path))
            .await
        {
            return vec![Err(error); batch.len()];
        }
        let envelopes = batch.iter().cloned().map(Envelope::from).collect();
        self.clients.publisher.publish(&self.path, envelopes, self.topic.is_ordered()).await
    }
}
