//! Replays that go through the topic itself, so that they never run beside their key.

use std::sync::Arc;

use ferrybus_core::adapter::{Names, async_trait};
use ferrybus_core::{Error, ErrorKind, Result};

use crate::{Envelope, QueueSender};

/// Marks each envelope for one group. The others skip it.
pub struct TargetedSender {
    topic: Arc<dyn QueueSender>,
    group: String,
}

impl TargetedSender {
    /// Why someone else's topic is refused.
    pub fn refusal() -> Error {
        let text = "an ordered topic that someone else made cannot take replays: its other subscribers would get them too";
        Error::new(ErrorKind::Config, text)
    }

    /// `sender` leads to the topic.
    pub fn through(
        names: &Names,
        topic: &str,
        group: &str,
        sender: Arc<dyn QueueSender>,
    ) -> Result<Arc<dyn QueueSender>> {
        match names.is_alias(&names.plain(topic)) {
            true => Err(Self::refusal()),
            false => Ok(Arc::new(Self { topic: sender, group: group.to_owned() })),
        }
    }
}

#[async_trait]
impl QueueSender for TargetedSender {
    async fn put(&self, envelopes: &[Envelope]) -> Vec<Result<()>> {
        let mark =
            |envelope: &Envelope| Envelope { target: Some(self.group.clone()), ..envelope.clone() };
        self.topic.put(&Vec::from_iter(envelopes.iter().map(mark))).await
    }
}
