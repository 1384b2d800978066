//! What a peer's handler does with a message.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Result, ensure};
use ferrybus::IntegrationEvent;

use crate::JOB;
use crate::job::{KEYS, Reading, SLOW_HANDLER, Scenario};
use crate::tally::Tally;

pub const RETRY_DELAY: Duration = Duration::from_secs(1);

pub struct Work {
    pub tally: Arc<Tally>,
    seen: Vec<AtomicBool>,
    next_of_key: Vec<AtomicU64>,
    overtaken: AtomicU64,
}

impl Work {
    pub fn new(tally: Arc<Tally>) -> Arc<Self> {
        Arc::new(Self {
            tally,
            seen: (0..JOB.total()).map(|_| AtomicBool::new(false)).collect(),
            next_of_key: (0..KEYS).map(AtomicU64::new).collect(),
            overtaken: AtomicU64::new(0),
        })
    }

    /// Routes by type, as ferrybus does. A message of another type is not counted, so the run fails.
    pub async fn route(&self, event_type: Option<&str>, number: u64) -> bool {
        event_type != Some(Reading::NAME) || self.handle(number).await
    }

    /// Returns whether the handler succeeds. Only a message's first attempt counts.
    pub async fn handle(&self, number: u64) -> bool {
        if self.seen[number as usize].swap(true, Ordering::Relaxed) {
            return true;
        }
        if JOB.scenario == Scenario::SlowOrdered {
            tokio::time::sleep(SLOW_HANDLER).await;
            let next = &self.next_of_key[(number % KEYS) as usize];
            let is_overtaken = next.fetch_add(KEYS, Ordering::Relaxed) != number;
            self.overtaken.fetch_add(is_overtaken.into(), Ordering::Relaxed);
        }
        self.tally.add(number);
        JOB.scenario != Scenario::RetryMix || !number.is_multiple_of(100)
    }

    pub fn check_order(&self) -> Result<()> {
        let overtaken = self.overtaken.load(Ordering::SeqCst);
        ensure!(overtaken == 0, "{overtaken} messages were out of order");
        Ok(())
    }
}
