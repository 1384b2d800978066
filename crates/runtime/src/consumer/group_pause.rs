//! Follows the record that pauses a whole group.

use std::sync::Arc;
use std::time::Duration;

use ferrybus_core::adapter::GroupRecords;
use futures_util::future::join_all;
use tokio::time::{Instant, sleep};

use super::engine::Engine;
use super::pause::Pauser;
use crate::groups::PAUSE_RECORD;
use crate::support::within;

/// The clouds limit calls for tags and labels, so an instance makes one read in this time.
const LOOK_EVERY: Duration = Duration::from_secs(5);
/// A consumer's start waits for the first reads.
const PATIENCE: Duration = Duration::from_secs(4);

pub(super) struct GroupPause {
    engine: Arc<Engine>,
    /// Each topic's records, and whether they had the pause when they were last read.
    topics: Vec<(Box<dyn GroupRecords>, bool)>,
}

impl GroupPause {
    /// Reads every topic's records, so that an instance that joins a paused group handles nothing.
    pub async fn read(engine: &Arc<Engine>) -> Self {
        let (adapter, topics) = (&engine.bus.shared.adapter, engine.routes.topics.iter());
        let records = topics.filter_map(|topic| adapter.records(topic.name(), &engine.group));
        let mut this =
            Self { engine: engine.clone(), topics: records.map(|it| (it, false)).collect() };
        this.look(None).await;
        this
    }

    /// Reads the topic whose turn it is and those that are paused, or with no turn all of them.
    async fn look(&mut self, turn: Option<usize>) {
        let topics = self.topics.iter_mut().enumerate();
        let due = topics.filter(|(place, it)| it.1 || turn.is_none_or(|turn| turn == *place));
        let reads = due.map(|(_, (records, is_paused))| async move {
            // While the records cannot be read, what they last said holds.
            if let Ok(records) = within(PATIENCE, records.read()).await {
                *is_paused = records.contains_key(PAUSE_RECORD);
            }
        });
        join_all(Vec::from_iter(reads)).await;
        self.engine.set_paused(Pauser::Operator, self.topics.iter().any(|it| it.1));
    }

    /// Runs for the life of the consumer.
    pub async fn follow(mut self) {
        let (began, is_durable) = (Instant::now(), self.engine.bus.capabilities().durable);
        for turn in (0..self.topics.len()).cycle() {
            // A test on the in-memory broker may run a paused clock through years.
            let ever_longer = if is_durable { Duration::ZERO } else { began.elapsed() / 64 };
            sleep(LOOK_EVERY.max(ever_longer)).await;
            self.look(Some(turn)).await;
        }
    }
}
