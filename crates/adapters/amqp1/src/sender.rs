//! Publishing to one topic.

use std::sync::Arc;

use ferrybus_adapter_kit::{Envelope, QueueSender, SubscriberCheck};
use ferrybus_core::adapter::{Sender, async_trait};
use ferrybus_core::{Message, Result, Topic};

use crate::admin::{Admin, Entity};
use crate::link_sender::LinkSender;

pub(crate) struct TopicSender {
    pub sender: LinkSender,
    pub admin: Arc<dyn Admin>,
    pub topic: Topic,
    pub subscriber_check: SubscriberCheck,
}

#[async_trait]
impl Sender for TopicSender {
    async fn send(&self, batch: &[Message]) -> Vec<Result<()>> {
        let has_group = async {
            let facts = self.admin.describe(&Entity::Topic(self.topic.name().to_owned())).await?;
            Ok(facts.is_some_and(|facts| facts.subscribers > 0))
        };
        match self.subscriber_check.check(&self.topic, has_group).await {
            Ok(()) => {
                self.sender.put(&Vec::from_iter(batch.iter().cloned().map(Envelope::from))).await
            }
            Err(error) => vec![Err(error); batch.len()],
        }
    }
}
