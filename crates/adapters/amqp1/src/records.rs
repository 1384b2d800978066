//! A group's records, as a queue that is only ever browsed. Each message changes one record.

use std::collections::BTreeMap;

use ferrybus_adapter_kit::{Envelope, QueueSender, found};
use ferrybus_core::adapter::{
    CRASH_RECORD_LIFE, CRASH_RECORD_PREFIX, GroupRecords, async_trait, errors,
};
use ferrybus_core::{Message, Result};

use crate::admin::{Entity, RECORD_NAME};
use crate::client::Amqp1;

/// Holds `NAME=VALUE`, or `NAME=` to remove a record.
const PROPERTY: &str = "record";

pub(crate) struct Records {
    pub amqp: Amqp1,
    pub queue: Entity,
}

#[async_trait]
impl GroupRecords for Records {
    async fn read(&self) -> Result<BTreeMap<String, String>> {
        let Self { amqp: Amqp1 { admin, peer, .. }, queue } = self;
        let changes = found(admin.browse(peer, queue, PROPERTY).await)?;
        let changes = changes.ok_or_else(|| errors::missing_records(&admin.resource(queue)))?;
        let pairs = changes.iter().filter_map(|change| change.split_once('='));
        let mut records = BTreeMap::new();
        records.extend(pairs.map(|(name, value)| (name.to_owned(), value.to_owned())));
        records.retain(|_, value| !value.is_empty());
        Ok(records)
    }

    async fn write(&self, changes: &BTreeMap<String, Option<String>>) -> Result<()> {
        let envelopes = Vec::from_iter(changes.iter().map(|(name, value)| {
            let change = format!("{name}={}", value.as_deref().unwrap_or_default());
            let message =
                Message::new("-").with_header(PROPERTY, change).with_header(RECORD_NAME, name);
            let life = name.starts_with(CRASH_RECORD_PREFIX).then_some(CRASH_RECORD_LIFE);
            Envelope { life, ..message.into() }
        }));
        self.amqp.link_sender(&self.queue, false).put(&envelopes).await.into_iter().collect()
    }
}
