//! One group's dead letters.

use std::sync::Arc;

use ferrybus_adapter_kit::{QueueDeadLetters, QueueSender, TargetedSender};
use ferrybus_core::adapter::{DeadLetterScan, DeadLetterStore, Narrowing, async_trait};
use ferrybus_core::{DeadLetter, Result};

use crate::admin::Entity;
use crate::client::Amqp1;
use crate::topology;

pub(crate) struct Store {
    amqp: Amqp1,
    queue: Entity,
    store: QueueDeadLetters,
}

impl Store {
    pub async fn open(amqp: &Amqp1, topic: &str, group: &str) -> Result<Self> {
        let declared = topology::as_created(amqp, topic, group).await?;
        let (entities, is_ordered) = (amqp.entities(&declared, group), declared.is_ordered());
        let replays: Result<Arc<dyn QueueSender>> = match &entities.retries {
            Some(retries) => Ok(Arc::new(amqp.link_sender(retries, false))),
            None if amqp.admin.reaches_subscriptions() => {
                Ok(amqp.group_sender(&entities.main, is_ordered))
            }
            None => {
                let sender = amqp.link_sender(&Entity::Topic(topic.to_owned()), is_ordered);
                TargetedSender::through(&amqp.names, topic, group, Arc::new(sender))
            }
        };
        let store = QueueDeadLetters {
            topic: topic.to_owned(),
            group: group.to_owned(),
            // Whoever may handle dead letters may count them.
            records: None,
            dead: Arc::new(amqp.queue(&entities.dead, false)),
            retention: None,
            settings: amqp.settings,
            replays,
            is_ordered,
        };
        Ok(Self { amqp: amqp.clone(), queue: entities.dead, store })
    }
}

#[async_trait]
impl DeadLetterStore for Store {
    /// Each scan has a link of its own, which holds what it has read.
    async fn scan(&self, wanted: &Narrowing) -> Result<Box<dyn DeadLetterScan>> {
        let mut dead = self.amqp.queue(&self.queue, false);
        dead.confirms = true;
        dead.attach().await?;
        QueueDeadLetters { dead: Arc::new(dead), ..self.store.clone() }.scan(wanted).await
    }

    async fn put(&self, batch: &[DeadLetter]) -> Vec<Result<()>> {
        self.store.put(batch).await
    }

    async fn deliver(&self, batch: &[DeadLetter]) -> Vec<Result<()>> {
        self.store.deliver(batch).await
    }
}
