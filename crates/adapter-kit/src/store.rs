//! One group's dead letters, in a [`Queue`].

use std::sync::Arc;
use std::time::Duration;

use ferrybus_core::adapter::{
    DeadLetterScan, DeadLetterStore, GroupRecords, Narrowing, async_trait,
};
use ferrybus_core::{DeadLetter, FailureRecord, Result};

use crate::{Envelope, Queue, QueueScan, QueueSender, QueueSettings, ReceivedMessage, in_waves};

/// One group's [`DeadLetterStore`], over a [`Queue`]. A scan hides the dead letters from others while it
/// is open, and shows at most 100,000.
#[derive(Clone)]
pub struct QueueDeadLetters {
    /// The topic's name.
    pub topic: String,
    /// The group's name.
    pub group: String,
    /// Where they are.
    pub dead: Arc<dyn Queue>,
    /// Leads to this group alone, or says why nothing does.
    pub replays: Result<Arc<dyn QueueSender>>,
    /// Whether the topic is ordered.
    pub is_ordered: bool,
    /// The group's records, for someone who gets no [`Queue::message_count`]. See [`QueueScan::begin_ordered`].
    pub records: Option<Arc<dyn GroupRecords>>,
    /// How long `dead` keeps them.
    pub retention: Option<Duration>,
    /// A scan hides them for three times the visibility timeout.
    pub settings: QueueSettings,
}

#[async_trait]
impl DeadLetterStore for QueueDeadLetters {
    fn retention(&self) -> Option<Duration> {
        self.retention
    }

    async fn scan(&self, _: &Narrowing) -> Result<Box<dyn DeadLetterScan>> {
        let restore = |ReceivedMessage { envelope, id, .. }| {
            let failure = FailureRecord::decode(envelope.failure.unwrap_or_default().as_bytes());
            DeadLetter::restore(
                envelope.dead_letter.unwrap_or(id),
                envelope.message,
                failure,
                &self.topic,
                &self.group,
            )
        };
        let (store, dead) = (Arc::new(self.clone()), self.dead.clone());
        Ok(Box::new(match self.is_ordered {
            true => {
                QueueScan::begin_ordered(store, dead, self.settings, &restore, self.records.clone())
                    .await?
            }
            false => QueueScan::begin(store, dead, self.settings, &restore).await?,
        }))
    }

    async fn put(&self, batch: &[DeadLetter]) -> Vec<Result<()>> {
        self.dead.put(&Vec::from_iter(batch.iter().map(Envelope::from))).await
    }

    async fn deliver(&self, batch: &[DeadLetter]) -> Vec<Result<()>> {
        let queue = match &self.replays {
            Ok(queue) => queue,
            Err(error) => return vec![Err(error.clone()); batch.len()],
        };
        let send = |wave: Vec<&DeadLetter>| {
            let envelopes =
                Vec::from_iter(wave.iter().map(|letter| Envelope::from(letter.message().clone())));
            async move { queue.put(&envelopes).await }
        };
        in_waves(batch, self.is_ordered, send).await
    }
}
