//! Follows the record that pauses a whole group.

use std::sync::Arc;
use std::time::Duration;

use ferrybus_core::adapter::GroupRecords;
use ferrybus_core::{Error, Result};
use futures_util::future::join_all;
use tokio::time::{Instant, sleep};

use super::engine::Engine;
use super::pause::Pauser;
use crate::groups::PAUSE_RECORD;
use crate::support::within;

/// The clouds limit calls for tags and labels, so an instance makes one read in this time.
const LOOK_EVERY: Duration = Duration::from_secs(5);
const PATIENCE: Duration = Duration::from_secs(4);
/// A consumer's start waits this long to learn of a pause. An outage of the records alone must not
/// keep a group from working for good.
const LONGEST_START: Duration = Duration::from_secs(30);
const AFTER_A_FAILED_READ: Duration = Duration::from_millis(500);

pub(super) struct GroupPause {
    engine: Arc<Engine>,
    /// Each topic's records, and whether they had the pause when they were last read.
    topics: Vec<(Box<dyn GroupRecords>, bool)>,
}

impl GroupPause {
    /// Reads every topic's records, so that an instance that joins a paused group handles nothing.
    pub async fn read(engine: &Arc<Engine>) -> Self {
        let records = engine.routes.topics.iter().filter_map(|it| engine.group_records(it.name()));
        let mut this =
            Self { engine: engine.clone(), topics: records.map(|it| (it, false)).collect() };
        let deadline = Instant::now() + LONGEST_START;
        while let Err(error) = this.look(None).await {
            if Instant::now() >= deadline {
                tracing::warn!(group = &*engine.group, %error, "starting without knowing whether the group is paused");
                break;
            }
            sleep(AFTER_A_FAILED_READ).await;
        }
        this
    }

    /// Reads the topic whose turn it is and those that are paused, or with no turn all of them.
    /// It fails only where another try may succeed.
    async fn look(&mut self, turn: Option<usize>) -> Result<()> {
        let topics = self.topics.iter_mut().enumerate();
        let due = topics.filter(|(place, it)| it.1 || turn.is_none_or(|turn| turn == *place));
        let reads = due.map(|(_, (records, is_paused))| async move {
            // While the records cannot be read, what they last said holds.
            *is_paused = within(PATIENCE, records.read()).await?.contains_key(PAUSE_RECORD);
            Ok(())
        });
        let results = join_all(Vec::from_iter(reads)).await;
        self.engine.set_paused(Pauser::Operator, self.topics.iter().any(|it| it.1));
        results.into_iter().find(|it| it.as_ref().is_err_and(Error::is_temporary)).unwrap_or(Ok(()))
    }

    /// Runs for the life of the consumer.
    pub async fn follow(mut self) {
        let (began, is_durable) = (Instant::now(), self.engine.bus.capabilities().durable);
        for turn in (0..self.topics.len()).cycle() {
            // A test on the in-memory broker may run a paused clock through years.
            let ever_longer = if is_durable { Duration::ZERO } else { began.elapsed() / 64 };
            sleep(LOOK_EVERY.max(ever_longer)).await;
            drop(self.look(Some(turn)).await);
        }
    }
}
