//! A group's records, as the labels of a topic that holds nothing else.

use std::collections::{BTreeMap, HashMap};

use ferrybus_adapter_kit::found;
use ferrybus_core::Result;
use ferrybus_core::adapter::{GroupRecords, async_trait, errors};
use google_cloud_pubsub::model::Topic;
use google_cloud_wkt::FieldMask;

use crate::client::PubSub;
use crate::errors::failed;
use crate::topology::resource;

/// Tells them from the labels that an organisation puts on every topic.
const PREFIX: &str = "ferrybus_";

pub(crate) struct Records {
    pub pubsub: PubSub,
    pub path: String,
}

impl Records {
    async fn labels(&self) -> Result<HashMap<String, String>> {
        let topic = self.pubsub.clients.topics.get_topic().set_topic(&self.path).send().await;
        let missing = || errors::missing_records(&resource("topic", &self.path));
        Ok(found(topic.map_err(failed))?.ok_or_else(missing)?.labels)
    }
}

#[async_trait]
impl GroupRecords for Records {
    async fn read(&self) -> Result<BTreeMap<String, String>> {
        let record =
            |(key, value): (String, _)| Some((key.strip_prefix(PREFIX)?.to_owned(), value));
        Ok(self.labels().await?.into_iter().filter_map(record).collect())
    }

    /// Labels can only be replaced all together, so this may undo a write that overlaps it.
    async fn write(&self, changes: &BTreeMap<String, Option<String>>) -> Result<()> {
        let mut labels = self.labels().await?;
        for (name, value) in changes {
            match value {
                Some(value) => labels.insert(format!("{PREFIX}{name}"), value.clone()),
                None => labels.remove(&format!("{PREFIX}{name}")),
            };
        }
        let request = self.pubsub.clients.topics.update_topic();
        let request = request
            .set_topic(Topic::new().set_name(&self.path).set_labels(labels))
            .set_update_mask(FieldMask::default().set_paths(["labels"]));
        request.send().await.map(drop).map_err(failed)
    }
}
