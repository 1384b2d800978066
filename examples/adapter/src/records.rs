use std::collections::BTreeMap;

use ferrybus::Result;
use ferrybus::adapter::{GroupRecords, async_trait};

use crate::dead_letters::Store;

pub struct Records(pub Store);

#[async_trait]
impl GroupRecords for Records {
    async fn read(&self) -> Result<BTreeMap<String, String>> {
        let Store { toy, topic, group } = &self.0;
        let all = toy.queue(topic, group, |queue| queue.records.clone())?;
        Ok(all.into_iter().filter_map(|(name, value)| Some((name, value?))).collect())
    }

    async fn write(&self, changes: &BTreeMap<String, Option<String>>) -> Result<()> {
        let Store { toy, topic, group } = &self.0;
        toy.queue(topic, group, |queue| queue.records.extend(changes.clone()))
    }
}
