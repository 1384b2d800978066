//! Which groups there are, from the names of their queues.

use ferrybus_core::Result;
use ferrybus_support::{is_hashed, permitted};

use crate::Sqs;
use crate::client::failed;
use crate::names::Place;

/// Has the name that a queue of dead letters would have had, if it had not been hashed.
const NAME_TAG: &str = "ferrybus-name";

impl Sqs {
    /// With no right to tag, the group works, and only cannot be discovered.
    pub(crate) async fn tag_if_hashed(&self, dead: &Place, topic: &str, group: &str) -> Result<()> {
        if is_hashed(&dead.name) {
            let request = self.clients.sqs.tag_queue().set_queue_url(self.find(dead).await?);
            let name = self.names.of_group(topic, group, "dead");
            permitted(request.tags(NAME_TAG, name).send().await.map_err(failed))?;
        }
        Ok(())
    }

    pub(crate) async fn discover(&self) -> Result<Vec<(String, String)>> {
        let mut urls =
            self.clients.sqs.list_queues().max_results(1000).into_paginator().items().send();
        let mut groups = Vec::new();
        while let Some(url) = urls.try_next().await.map_err(failed)? {
            let mut name = url.rsplit('/').next().map(str::to_owned);
            if name.as_deref().is_some_and(is_hashed) {
                let tags = self.clients.sqs.list_queue_tags().queue_url(&url).send().await;
                // It may be someone else's, or have been deleted just now.
                name = tags.ok().and_then(|answer| answer.tags?.remove(NAME_TAG));
            }
            groups.extend(name.and_then(|name| self.names.group_of(&name, "dead")));
        }
        Ok(groups)
    }
}
