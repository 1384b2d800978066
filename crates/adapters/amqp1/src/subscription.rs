//! The queues that a group's subscription works on, with their links attached.

use std::sync::Arc;

use ferrybus_adapter_kit::{GroupQueues, Queue};
use ferrybus_core::{Result, Topic};

use crate::admin::KeyAffinity;
use crate::artemis::rebalance;
use crate::client::Amqp1;
use crate::servicebus::sessions;

impl Amqp1 {
    pub(crate) async fn group_queues(&self, topic: &Topic, group: &str) -> Result<GroupQueues> {
        let entities = self.entities(topic, group);
        let main = Arc::new(self.queue(&entities.main, topic.is_ordered()));
        match topic.is_ordered().then(|| self.admin.key_affinity()) {
            Some(KeyAffinity::Shards) => rebalance::begin(&main).await?,
            Some(KeyAffinity::Sessions) => sessions::begin(&main),
            None => drop(main.attach().await?),
        }
        let mut feeds: Vec<Arc<dyn Queue>> = vec![main];
        let retries = match &entities.retries {
            Some(entity) => {
                let retries = Arc::new(self.queue(entity, false));
                retries.attach().await?;
                feeds.push(retries.clone());
                retries
            }
            None => self.group_sender(&entities.main, topic.is_ordered()),
        };
        Ok(GroupQueues { retries, dead: Arc::new(self.queue(&entities.dead, false)), feeds })
    }
}
