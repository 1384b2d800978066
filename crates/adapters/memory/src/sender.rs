//! Publishing to one topic.

use ferrybus_core::adapter::{Sender, async_trait, errors};
use ferrybus_core::{Message, Result, Topic};
use tokio::sync::mpsc::UnboundedSender;

use crate::client::Memory;

pub(crate) struct TopicSender {
    pub memory: Memory,
    pub topic: Topic,
}

#[async_trait]
impl Sender for TopicSender {
    async fn send(&self, batch: &[Message]) -> Vec<Result<()>> {
        let Self { memory: Memory { broker, names, .. }, topic } = self;
        let result = match broker.topics().get_mut(&names.plain(topic.name())) {
            None => Err(errors::missing_topic(topic.name())),
            Some(stored) => {
                for queue in stored.groups.values_mut() {
                    batch
                        .iter()
                        .for_each(|message| queue.push(broker.next_number(), message.clone()));
                }
                let offer =
                    |to: &UnboundedSender<_>| batch.iter().all(|it| to.send(it.clone()).is_ok());
                stored.listeners.retain(offer);
                let is_unheard = stored.groups.is_empty() && stored.listeners.is_empty();
                match is_unheard && !topic.allows_no_group() {
                    true => Err(errors::no_group(topic.name())),
                    false => Ok(()),
                }
            }
        };
        broker.changed.notify_waiters();
        vec![result; batch.len()]
    }
}
