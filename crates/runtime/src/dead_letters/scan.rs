use std::fmt;
use std::time::Duration;

use ferrybus_core::adapter::{DeadLetterScan, DeadLetterStore, Resolution};
use ferrybus_core::{DeadLetter, Filter, Result};

use crate::support::{each_within, within};

pub(super) const MOST_AT_ONCE: usize = 256;
pub(super) const BATCH_BYTES: usize = 8 << 20;
const FIRST_PAGE: usize = 8;
/// A scan may fetch a whole queue, give it back, or pass over a long log of resolved ones.
const WHOLE_QUEUE_TIMEOUTS: u32 = 20;

/// One pass over dead letters.
pub struct Scan {
    inner: Box<dyn DeadLetterScan>,
    filter: Filter,
    timeout: Duration,
    /// Follows the size of the messages.
    page_size: usize,
}

impl Scan {
    pub(super) async fn begin(
        store: &dyn DeadLetterStore,
        filter: &Filter,
        timeout: Duration,
    ) -> Result<Self> {
        let inner = within(timeout * WHOLE_QUEUE_TIMEOUTS, store.scan(filter.narrowing())).await?;
        Ok(Self { inner, filter: filter.clone(), timeout, page_size: FIRST_PAGE })
    }

    /// Why the broker may hold more than this scan shows.
    pub fn partial(&self) -> Option<String> {
        self.inner.partial()
    }

    /// The next page, or `None` at the end. If this future is dropped, start a new scan.
    pub async fn next_page(&mut self) -> Result<Option<Vec<DeadLetter>>> {
        loop {
            let mut page =
                within(self.timeout * WHOLE_QUEUE_TIMEOUTS, self.inner.next_page(self.page_size))
                    .await?;
            let Some(largest) = page.iter().map(|letter| letter.message().size()).max() else {
                return Ok(None);
            };
            self.page_size = (BATCH_BYTES / (largest + 1)).clamp(1, MOST_AT_ONCE);
            page.retain(|letter| self.filter.matches(letter));
            if !page.is_empty() {
                return Ok(Some(page));
            }
        }
    }

    pub(super) async fn resolve(
        &mut self,
        batch: &[DeadLetter],
        resolution: Resolution,
    ) -> Vec<Result<()>> {
        each_within(self.timeout, batch.len(), self.inner.resolve(batch, resolution)).await
    }

    /// Ends the scan. Dropping it does that too, but a scan that follows at once may then miss some.
    pub async fn close(mut self) {
        // A broker that does not answer takes the dead letters back when the connection ends.
        let _ = tokio::time::timeout(self.timeout * WHOLE_QUEUE_TIMEOUTS, self.inner.close()).await;
    }
}

impl fmt::Debug for Scan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scan").finish_non_exhaustive()
    }
}
