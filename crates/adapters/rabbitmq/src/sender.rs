//! Publishing to one topic.

use std::sync::Arc;

use ferrybus_core::adapter::{Sender, async_trait, errors};
use ferrybus_core::{Message, Result, Topic};
use lapin::types::ShortString;

use crate::link::{Link, Publication};
use crate::topology::Layout;
use crate::{routing, wire};

pub(crate) struct TopicSender {
    pub link: Arc<Link>,
    pub topic: Topic,
    pub exchange: ShortString,
    pub pattern: Option<String>,
    pub layout: Layout,
    /// A plain responder knows no deadline, so on someone else's exchange the broker keeps it.
    pub is_foreign: bool,
}

#[async_trait]
impl Sender for TopicSender {
    async fn send(&self, batch: &[Message]) -> Vec<Result<()>> {
        let overtaking = self.layout.overtaking();
        let publications = batch.iter().map(|message| {
            let routing_key = match &self.pattern {
                Some(pattern) => routing::fill(pattern, message),
                None => Ok(self.layout.routing_key(message).into()),
            };
            let (routing_key, properties) = match routing_key {
                Ok(key) if self.is_foreign => (key, wire::write_expiring(message, overtaking)),
                Ok(key) => (key, wire::write(message, Vec::new(), overtaking)),
                Err(error) => (ShortString::default(), Err(error)),
            };
            Publication {
                exchange: self.exchange.clone(),
                routing_key,
                body: message.body(),
                properties,
            }
        });
        let unroutable = |_: &str| {
            if self.topic.allows_no_group() {
                Ok(())
            } else if self.is_foreign {
                let advice = "no queue takes its routing key, which the URL's `routing_key` sets";
                Err(errors::no_group(self.topic.name()).context(advice))
            } else {
                Err(errors::no_group(self.topic.name()))
            }
        };
        self.link.publish(publications.collect(), unroutable).await
    }
}
