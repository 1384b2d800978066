//! A group record that says that a scan is open, for a queue that cannot count its messages.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use ferrybus_core::Result;
use ferrybus_core::adapter::{GroupRecords, unix_millis};

use crate::{found, permitted};

const PREFIX: &str = "scan-";

/// Its value is the time at which it expires, as the scan's hold on its dead letters does.
#[derive(Clone)]
pub(crate) struct ScanMarker {
    records: Arc<dyn GroupRecords>,
    name: String,
    life: Duration,
}

impl ScanMarker {
    pub fn new(records: Arc<dyn GroupRecords>, life: Duration) -> Self {
        Self { records, name: format!("{PREFIX}{:016x}", fastrand::u64(..)), life }
    }

    /// The markers of other scans, and whether each is live. Someone with no right to them sees none.
    async fn others(&self) -> Result<Vec<(String, bool)>> {
        let all = permitted(found(self.records.read().await))?.flatten().unwrap_or_default();
        let others =
            all.into_iter().filter(|(name, _)| name.starts_with(PREFIX) && *name != self.name);
        let now = unix_millis(SystemTime::now());
        Ok(others.map(|(name, end)| (name, end.parse().is_ok_and(|end: u64| end > now))).collect())
    }

    pub async fn is_another_open(&self) -> Result<bool> {
        Ok(self.others().await?.iter().any(|(_, is_live)| *is_live))
    }

    /// Writes or renews it, and removes those that have expired.
    pub async fn set(&self) -> Result<()> {
        let expired = self.others().await?.into_iter().filter(|(_, is_live)| !is_live);
        let mut changes = BTreeMap::from_iter(expired.map(|(name, _)| (name, None)));
        let end = unix_millis(SystemTime::now() + self.life).to_string();
        changes.insert(self.name.clone(), Some(end));
        permitted(found(self.records.write(&changes).await)).map(drop)
    }

    /// If this fails, the marker expires by itself.
    pub async fn remove(&self) {
        drop(self.records.write(&[(self.name.clone(), None)].into()).await);
    }
}
