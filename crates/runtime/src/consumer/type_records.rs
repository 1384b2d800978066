//! Keeps an instance and its group's records in step: it records the types that it handles, and
//! reads those that others do.

use std::time::Duration;

use ferrybus_core::{Error, ErrorKind, Result};
use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use tokio::time::{Instant, sleep};

use super::Unhandled;
use super::engine::Engine;
use super::state::{Need, Snapshot};
use crate::handled_types::{HandledTypes, Status};
use crate::support::Backoff;

/// How often a running instance checks that its types are recorded. Someone may have deleted the
/// records, or taken the instance for gone.
const ANNOUNCE_AGAIN: Duration = Duration::from_secs(30);
const ANNOUNCING: &str = "record the types that it handles";

/// A consumer does not start while other instances would drop its messages. One that has run goes on,
/// and so does one whose program chose to skip without records.
pub(super) async fn announce_before_consuming(engine: &Engine) -> Result<()> {
    let is_optional =
        engine.status.has_been_ready() || engine.settings.unhandled == Some(Unhandled::Skip);
    let (deadline, mut backoff) = (Instant::now() + engine.bus.timeout, Backoff::default());
    loop {
        match announce(engine).await {
            Err(_) if is_optional => return Ok(()),
            Err(error) if error.is_temporary() && Instant::now() < deadline => backoff.wait().await,
            Err(error) => {
                let group = &engine.group;
                return Err(error.context(format_args!("group `{group}` cannot {ANNOUNCING}")));
            }
            Ok(()) => return Ok(()),
        }
    }
}

/// Records the types that this instance handles. It is no error if the group has no use of records at all.
async fn announce(engine: &Engine) -> Result<()> {
    let announcing = engine.records.iter().zip(&engine.routes.topics);
    let problems = announcing.map(async |(records, topic)| {
        let mut are_in_use = false;
        let error = records.announce(&mut are_in_use).await.err();
        let before = std::mem::replace(&mut *records.unrecorded.lock(), error.clone());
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
    engine.status.report(ANNOUNCING, problem.as_ref());
    problem.map_or(Ok(()), Err)
}

/// Runs for the life of a subscription.
pub(super) async fn follow(engine: &Engine) {
    let missing = || {
        let is_missing = |error: &Error| error.kind() == ErrorKind::NotFound;
        let records = engine.records.iter();
        records.filter(|it| it.unrecorded.lock().as_ref().is_some_and(is_missing)).count()
    };
    let announcing = async {
        let (began, is_durable) = (Instant::now(), engine.bus.capabilities().durable);
        loop {
            // A test on the in-memory broker may run a paused clock through years.
            let ever_longer = if is_durable { Duration::ZERO } else { began.elapsed() / 8 };
            sleep(ANNOUNCE_AGAIN.max(ever_longer)).await;
            let before = missing();
            // Health shows a failure.
            let _ = announce(engine).await;
            if missing() > before && engine.provision().await.is_ok() {
                let _ = announce(engine).await;
            }
        }
    };
    tokio::join!(announcing, give_verdicts(engine));
}

async fn give_verdicts(engine: &Engine) {
    let (mut reads, mut writes) = (FuturesUnordered::new(), FuturesUnordered::new());
    loop {
        tokio::select! {
            biased;
            Some(()) = reads.next() => {}
            // If it fails, the next message of the type waits in vain, and tries again.
            Some(_) = writes.next() => {}
            () = engine.until(Need::Verdicts) => {}
        }
        let (mut abandoned, stale) = engine.update(|state| {
            state.decide_unhandled(Instant::now());
            (std::mem::take(&mut state.deferrals.abandoned), state.deferrals.begin_reads())
        });
        abandoned.sort();
        abandoned.dedup();
        let abandon =
            |(topic, key): (usize, _)| engine.records[topic].write([key], Status::Abandoned);
        writes.extend(abandoned.into_iter().map(abandon));
        reads.extend(stale.into_iter().map(|topic| read(engine, topic)));
        tokio::task::yield_now().await;
    }
}

/// Goes on through an outage, which holds messages up for no longer than any call to the broker may.
async fn read(engine: &Engine, topic: usize) {
    let (records, mut backoff) = (&engine.records[topic], Backoff::default());
    let snapshot = loop {
        let (asked_at, result) = (Instant::now(), records.read().await);
        engine
            .status
            .report("read its records", result.as_ref().err().filter(|it| it.is_temporary()));
        let unrecorded = records.unrecorded.lock().clone().filter(|error| !error.is_temporary());
        match result {
            Ok(types) => break Snapshot { types, records_error: unrecorded, asked_at },
            Err(error) if error.is_temporary() => {
                engine.update(|state| {
                    state.deferrals.read_failed(topic, error, records.timeout, Instant::now())
                });
                backoff.wait().await;
            }
            Err(error) => {
                break Snapshot {
                    types: HandledTypes::default(),
                    records_error: Some(error),
                    asked_at,
                };
            }
        }
    };
    engine.update(|state| state.deferrals.learn(topic, snapshot));
}
