//! A temporary subscription.

use ferrybus_core::adapter::{Listener, async_trait, errors};
use ferrybus_core::{Message, Result, Topic};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use crate::client::Memory;

const BATCH: usize = 256;

pub(crate) struct MemoryListener {
    topic: String,
    messages: UnboundedReceiver<Message>,
}

impl MemoryListener {
    pub fn open(memory: &Memory, topic: &Topic) -> Result<Self> {
        let ((sender, messages), mut topics) = (unbounded_channel(), memory.broker.topics());
        let stored = topics.get_mut(&memory.names.plain(topic.name()));
        let listeners = &mut stored.ok_or_else(|| errors::missing_topic(topic.name()))?.listeners;
        listeners.retain(|listener| !listener.is_closed());
        listeners.push(sender);
        Ok(Self { topic: topic.name().to_owned(), messages })
    }
}

#[async_trait]
impl Listener for MemoryListener {
    async fn receive(&mut self) -> Result<Vec<Message>> {
        let mut batch = Vec::new();
        match self.messages.recv_many(&mut batch, BATCH).await {
            0 => Err(errors::listener_deleted(&self.topic)),
            _ => Ok(batch),
        }
    }
}
