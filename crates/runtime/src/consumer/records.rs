//! Keeps an instance and its group's records in step: it records the types that it handles, and
//! reads those that others do.

use std::sync::Mutex;
use std::time::Duration;

use ferrybus_core::adapter::GroupRecords;
use ferrybus_core::{Error, ErrorKind, Result};
use futures_util::future::join_all;
use tokio::time::{Instant, sleep};

use super::Unhandled;
use super::board::{Need, Snapshot};
use super::engine::Engine;
use crate::Bus;
use crate::bus::no_records;
use crate::handled_types::{HandledTypes, Status, TRUSTED_FOR, TypeKey, changes};
use crate::support::{Pause, lock, within};

/// How often an instance that could not record its types tries again.
const ANNOUNCE_AGAIN: Duration = Duration::from_secs(10);
/// Only overlapping writers make another round necessary.
const MOST_ROUNDS: usize = 6;

/// The records of one topic, and this instance's part in them.
pub(super) struct TopicRecords {
    store: Option<Box<dyn GroupRecords>>,
    timeout: Duration,
    own: Vec<TypeKey>,
    /// Why its own types are not recorded. Then those of other instances may not be either.
    unrecorded: Mutex<Option<Error>>,
}

impl TopicRecords {
    pub fn new(bus: &Bus, topic: &str, group: &str, own: Vec<TypeKey>) -> Self {
        let store = bus.shared.adapter.records(topic, group);
        Self { store, timeout: bus.timeout, own, unrecorded: Mutex::default() }
    }

    async fn read(&self) -> Result<HandledTypes> {
        let store = self.store.as_ref().ok_or_else(no_records)?;
        Ok(HandledTypes::from_records(&within(self.timeout, store.read()).await?))
    }

    async fn write(&self, keys: impl IntoIterator<Item = TypeKey>, status: Status) -> Result<()> {
        let store = self.store.as_ref().ok_or_else(no_records)?;
        let changes = changes(keys, Some(status));
        if changes.is_empty() { Ok(()) } else { within(self.timeout, store.write(&changes)).await }
    }

    /// `are_in_use` is set if other instances have recorded types, and so rely on the records.
    async fn announce(&self, are_in_use: &mut bool) -> Result<()> {
        if self.own.is_empty() {
            return Ok(());
        }
        for _ in 0..MOST_ROUNDS {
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
            }
            self.write(lacking, Status::Handled).await?;
        }
        Err(Error::new(ErrorKind::Unavailable, "what it writes there does not stay"))
    }
}

/// Records the types that this instance handles. It consumes even if that fails, because the others
/// would otherwise drop more of its messages and not fewer.
pub(super) async fn announce(engine: &Engine) {
    let announcing = engine.records.iter().zip(&engine.routes.topics);
    let problems = announcing.map(async |(records, topic)| {
        let mut are_in_use = false;
        let error = records.announce(&mut are_in_use).await.err();
        let before = std::mem::replace(&mut *lock(&records.unrecorded), error.clone());
        let error = error?;
        if are_in_use || error.is_temporary() {
            return Some(error);
        } else if before.is_none() && engine.settings.unhandled != Some(Unhandled::Skip) {
            tracing::warn!(
                group = engine.group,
                topic = topic.name(),
                %error,
                "the group's records cannot be used, so events with no handler will be dead-lettered",
            );
        }
        None
    });
    let problem = join_all(problems).await.into_iter().flatten().next();
    engine.status.report("record the types that it handles", problem.as_ref());
}

/// Runs for the life of a subscription.
pub(super) async fn follow(engine: &Engine) {
    let announcing = async {
        while engine.records.iter().any(|it| it.store.is_some() && lock(&it.unrecorded).is_some()) {
            sleep(ANNOUNCE_AGAIN).await;
            announce(engine).await;
        }
    };
    tokio::join!(announcing, give_verdicts(engine));
}

async fn give_verdicts(engine: &Engine) {
    loop {
        engine.until(Need::Verdicts).await;
        let (mut abandoned, stale) = engine.update(|board| {
            board.decide_unhandled(Instant::now());
            (std::mem::take(&mut board.deferrals.abandoned), board.deferrals.to_read())
        });
        abandoned.sort();
        abandoned.dedup();
        for (topic, key) in abandoned {
            // If this fails, the next message of the type waits in vain, and tries again.
            let _ = engine.records[topic].write([key], Status::Abandoned).await;
        }
        for topic in stale {
            let snapshot = read(engine, &engine.records[topic]).await;
            engine.update(|board| board.deferrals.learn(topic, snapshot));
        }
        tokio::task::yield_now().await;
    }
}

/// An outage is waited out for as long as a missing instance would be.
async fn read(engine: &Engine, records: &TopicRecords) -> Snapshot {
    let (deadline, mut pause) =
        (Instant::now() + engine.settings.unhandled_timeout, Pause::default());
    loop {
        let (asked_at, result) = (Instant::now(), records.read().await);
        let outage = result.as_ref().err().filter(|error| error.is_temporary());
        engine.status.report("read its records", outage);
        if outage.is_some() && asked_at < deadline {
            pause.wait().await;
            continue;
        }
        let unrecorded = lock(&records.unrecorded).clone().filter(|error| !error.is_temporary());
        return match result {
            Ok(types) => Snapshot { types, doubt: unrecorded, asked_at },
            Err(error) => Snapshot { types: HandledTypes::default(), doubt: Some(error), asked_at },
        };
    }
}
