//! A group record that says that a scan is open, for other scans that cannot count the messages.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use ferrybus_core::Result;
use ferrybus_core::adapter::{GroupRecords, unix_millis};

const PREFIX: &str = "scan-";

/// Its value is the time at which it expires, as the scan's hold on its dead letters does.
#[derive(Clone)]
pub(crate) struct ScanMarker {
    records: Arc<dyn GroupRecords>,
    name: String,
    life: Duration,
}

impl ScanMarker {
    pub async fn create(records: Arc<dyn GroupRecords>, life: Duration) -> Result<Self> {
        let marker = Self { records, name: format!("{PREFIX}{:016x}", fastrand::u64(..)), life };
        marker.set().await.map(|()| marker)
    }

    /// The markers of other scans, and whether each is live.
    async fn others(&self) -> Result<Vec<(String, bool)>> {
        let all = self.records.read().await?;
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
        self.records.write(&changes).await
    }

    /// If this fails, the marker expires by itself.
    pub async fn remove(&self) {
        drop(self.records.write(&[(self.name.clone(), None)].into()).await);
    }
}
