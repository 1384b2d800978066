//! Reading and writing the event types that a group handles on one topic.

use std::time::Duration;

use ferrybus_core::adapter::GroupRecords;
use ferrybus_core::{Error, ErrorKind, Result};
use parking_lot::Mutex;
use tokio::time::sleep;

use crate::Bus;
use crate::bus::no_records;
use crate::handled_types::{HandledTypes, Status, TRUSTED_FOR, TypeKey, changes};
use crate::support::within;

/// Another round is needed if writers overlap, or if a write takes a while to be seen.
const MOST_ROUNDS: u32 = 6;
const SPREADING: Duration = Duration::from_millis(100);

/// The records of one topic, and this instance's part in them.
pub(super) struct TopicRecords {
    store: Option<Box<dyn GroupRecords>>,
    is_alone: bool,
    pub timeout: Duration,
    own: Vec<TypeKey>,
    /// Why its own types are not recorded. Then those of other instances may not be either.
    pub unrecorded: Mutex<Option<Error>>,
}

impl TopicRecords {
    pub fn new(bus: &Bus, topic: &str, group: &str, own: Vec<TypeKey>) -> Self {
        Self::with(bus, bus.shared.adapter.records(topic, group), own)
    }

    /// For a consumer that is alone, so that no other instance handles anything for it.
    pub fn none(bus: &Bus) -> Self {
        Self { is_alone: true, ..Self::with(bus, None, Vec::new()) }
    }

    fn with(bus: &Bus, store: Option<Box<dyn GroupRecords>>, own: Vec<TypeKey>) -> Self {
        Self { store, is_alone: false, timeout: bus.timeout, own, unrecorded: Mutex::default() }
    }

    pub async fn read(&self) -> Result<HandledTypes> {
        if self.is_alone {
            return Ok(HandledTypes::default());
        }
        let store = self.store.as_ref().ok_or_else(no_records)?;
        Ok(HandledTypes::from_records(&within(self.timeout, store.read()).await?))
    }

    pub async fn write(
        &self,
        keys: impl IntoIterator<Item = TypeKey>,
        status: Status,
    ) -> Result<()> {
        let store = self.store.as_ref().ok_or_else(no_records)?;
        let changes = changes(keys, Some(status));
        if changes.is_empty() { Ok(()) } else { within(self.timeout, store.write(&changes)).await }
    }

    /// `are_in_use` is set if other instances have recorded types, and so rely on the records.
    pub async fn announce(&self, are_in_use: &mut bool) -> Result<()> {
        if self.own.is_empty() {
            return Ok(());
        }
        for round in 0..MOST_ROUNDS {
            let types = self.read().await?;
            let is_lacking = |key: &TypeKey| types.status(*key) != Some(Status::Handled);
            let lacking = Vec::from_iter(self.own.iter().copied().filter(is_lacking));
            if lacking.is_empty() {
                return Ok(());
            } else if !types.is_empty() {
                *are_in_use = true;
                // Another instance that is starting may be about to finish those that are new already.
                let is_unannounced = |key: &TypeKey| types.status(*key) != Some(Status::New);
                self.write(lacking.iter().copied().filter(is_unannounced), Status::New).await?;
                sleep(TRUSTED_FOR).await;
                // If a write that overlapped has undone it, the others have not learned of it yet.
                let types = self.read().await?;
                if lacking.iter().any(|key| types.status(*key).is_none()) {
                    continue;
                }
            }
            self.write(lacking, Status::Handled).await?;
            sleep(round * SPREADING).await;
        }
        Err(Error::new(ErrorKind::Other, "what it writes there does not stay"))
    }
}
