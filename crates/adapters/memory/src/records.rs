use std::collections::BTreeMap;

use ferrybus_core::Result;
use ferrybus_core::adapter::{GroupRecords, async_trait};

use crate::client::Memory;

pub(crate) struct Records {
    pub memory: Memory,
    pub topic: String,
    pub group: String,
}

#[async_trait]
impl GroupRecords for Records {
    async fn read(&self) -> Result<BTreeMap<String, String>> {
        self.memory.with_queue(&self.topic, &self.group, |queue| queue.records.clone())
    }

    async fn write(&self, changes: &BTreeMap<String, Option<String>>) -> Result<()> {
        self.memory.with_queue(&self.topic, &self.group, |queue| {
            for (name, value) in changes.clone() {
                match value {
                    Some(value) => queue.records.insert(name, value),
                    None => queue.records.remove(&name),
                };
            }
        })
    }
}
