//! A group record that says that a scan is open, for other scans that cannot count the messages.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use ferrybus_core::Result;
use ferrybus_core::adapter::{GroupRecords, unix_millis};
use tokio::time::{Instant, sleep};

const PREFIX: &str = "scan-";
/// A scan waits this long for others to end. It then begins beside them, and sees what they do not hold.
const LONGEST_WAIT: Duration = Duration::from_secs(4);
const LOOK_EVERY: Duration = Duration::from_millis(250);

/// Its value is the time at which it expires, as the scan's hold on its dead letters does.
#[derive(Clone)]
pub(crate) struct ScanMarker {
    records: Arc<dyn GroupRecords>,
    name: String,
    life: Duration,
}

impl ScanMarker {
    /// Scans that begin together take turns, since each would otherwise hold a part and replay nothing.
    pub async fn create(records: Arc<dyn GroupRecords>, life: Duration) -> Result<Self> {
        let marker = Self { records, name: format!("{PREFIX}{:016x}", fastrand::u64(..)), life };
        let (deadline, mut is_set) = (Instant::now() + LONGEST_WAIT, false);
        loop {
            let others = match marker.others().await {
                // Only the scan can remove it now.
                Err(_) if is_set => return Ok(marker),
                others => others?.into_iter().filter(|(_, is_live)| *is_live),
            };
            match others.min().filter(|_| Instant::now() < deadline) {
                None if is_set => return Ok(marker),
                None => is_set = marker.set().await.map(|()| true)?,
                Some((first, _)) => {
                    if is_set && first < marker.name {
                        marker.remove().await;
                        is_set = false;
                    }
                    sleep(LOOK_EVERY).await;
                }
            }
        }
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
