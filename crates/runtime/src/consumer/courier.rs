//! The loops that report results to the broker. Each kind has its own, so that a dead-letter queue
//! that refuses writes holds up no acknowledgement.

use std::mem::take;
use std::panic::AssertUnwindSafe;
use std::time::Duration;

use ferrybus_core::adapter::{Burial, Retry, Subscription};
use ferrybus_core::{DeadLetter, ErrorKind, Result};
use futures_util::FutureExt;
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout_at};

use super::Slot;
use super::board::{Board, Need};
use super::engine::Engine;
use crate::support::{Pause, each_within};

/// How long an acknowledgement waits for others to share its round trip.
const ACK_LINGER: Duration = Duration::from_millis(2);
/// The gap after a small round of retries, so that steady failures share their round trips.
const RETRY_GAP: Duration = Duration::from_millis(10);
const HOOK_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a round of dead letters waits for hooks that are far behind.
const HOOK_PATIENCE: Duration = Duration::from_secs(1);

/// Runs for the life of a subscription.
pub(super) async fn report(
    engine: &Engine,
    subscription: &dyn Subscription,
    alerts: mpsc::Sender<DeadLetter>,
) {
    tokio::join!(
        acknowledge(engine, subscription),
        release(engine, subscription),
        retry(engine, subscription),
        bury(engine, subscription, alerts),
    );
}

fn set_out<T>(engine: &Engine, pick: impl FnOnce(&mut Board) -> &mut Vec<T>) -> Vec<T> {
    engine.update(|board| {
        board.outgoing.under_way += 1;
        take(pick(board))
    })
}

/// Notes how a round went, and pauses after a failure.
async fn conclude(
    engine: &Engine,
    activity: &'static str,
    results: &[Result<()>],
    pause: &mut Pause,
) {
    engine.update(|board| board.outgoing.under_way -= 1);
    let failure = results.iter().find_map(|result| result.as_ref().err());
    engine.status.report(activity, failure);
    let Some(failure) = failure else { return *pause = Pause::default() };
    if matches!(failure.kind(), ErrorKind::NotFound | ErrorKind::NoGroup) {
        // Someone has deleted the queue. If it cannot be made again, health goes on saying so.
        let _ = engine.provision().await;
    }
    pause.wait().await;
}

async fn acknowledge(engine: &Engine, subscription: &dyn Subscription) {
    let mut pause = Pause::default();
    loop {
        engine.until(Need::Acks).await;
        let _ = tokio::time::timeout(ACK_LINGER, engine.until(Need::ManyAcks)).await;
        let batch = set_out(engine, |board| &mut board.outgoing.acks);
        let results =
            each_within(engine.bus.timeout, batch.len(), subscription.acknowledge(&batch)).await;
        let failed = batch
            .iter()
            .zip(&results)
            .filter(|(_, result)| result.is_err())
            .map(|(receipt, _)| *receipt);
        let failed: Vec<_> = failed.collect();
        engine.update(|board| board.outgoing.acks.extend(failed));
        conclude(engine, "acknowledge messages", &results, &mut pause).await;
    }
}

async fn release(engine: &Engine, subscription: &dyn Subscription) {
    loop {
        engine.until(Need::Releases).await;
        let batch = engine.update(|board| take(&mut board.outgoing.releases));
        // The broker takes them back in the end, whatever happens here.
        let _ = tokio::time::timeout(engine.bus.timeout, subscription.release(&batch)).await;
    }
}

async fn retry(engine: &Engine, subscription: &dyn Subscription) {
    let mut pause = Pause::default();
    loop {
        engine.until(Need::Retries).await;
        let (slots, batch): (Vec<Slot>, Vec<Retry>) =
            set_out(engine, |board| &mut board.outgoing.retries).into_iter().unzip();
        let results =
            each_within(engine.bus.timeout, batch.len(), subscription.retry(&batch)).await;
        engine.update(|board| {
            let (_, again) = settle(board, slots, batch, &results);
            board.outgoing.retries.extend(again);
        });
        conclude(engine, "store retries", &results, &mut pause).await;
        // Retries that wait here fill the window, so the gap must not be what limits a consumer.
        if results.len() <= engine.settings.prefetch() / 4 {
            tokio::time::sleep(RETRY_GAP).await;
        }
    }
}

async fn bury(engine: &Engine, subscription: &dyn Subscription, alerts: mpsc::Sender<DeadLetter>) {
    let mut pause = Pause::default();
    loop {
        engine.until(Need::Burials).await;
        let (slots, batch): (Vec<Slot>, Vec<Burial>) =
            set_out(engine, |board| &mut board.outgoing.burials).into_iter().unzip();
        let results = each_within(engine.bus.timeout, batch.len(), subscription.bury(&batch)).await;
        let stored = engine.update(|board| {
            let (stored, again) = settle(board, slots, batch, &results);
            board.outgoing.burials.extend(again);
            stored
        });
        let (deadline, mut missed) = (Instant::now() + HOOK_PATIENCE, 0);
        for Burial { topic, letter, .. } in stored {
            let failure = letter.failure();
            engine.origins[topic].metrics.dead_lettered(failure.kind());
            tracing::error!(
                topic = failure.topic(),
                group = failure.group(),
                id = letter.message().id(),
                attempts = failure.attempts(),
                reason = failure.reason(),
                "dead-lettered",
            );
            missed += usize::from(timeout_at(deadline, alerts.send(letter)).await.is_err());
        }
        if missed > 0 {
            tracing::warn!(group = engine.group, missed, "the dead-letter hooks are too slow");
        }
        conclude(engine, "store dead letters", &results, &mut pause).await;
    }
}

/// Takes the messages whose copies were stored off the board. Gives those copies, and the ones to try again.
fn settle<T>(
    board: &mut Board,
    slots: Vec<Slot>,
    copies: Vec<T>,
    results: &[Result<()>],
) -> (Vec<T>, Vec<(Slot, T)>) {
    let (mut stored, mut again) = (Vec::new(), Vec::new());
    for ((slot, copy), result) in slots.into_iter().zip(copies).zip(results) {
        if result.is_ok() {
            board.copied(slot);
            stored.push(copy);
        } else if board.is_lost(slot) {
            board.copied(slot);
        } else {
            again.push((slot, copy));
        }
    }
    (stored, again)
}

/// Calls the dead-letter hooks, until the sender is dropped.
pub(super) async fn alert(engine: &Engine, mut letters: mpsc::Receiver<DeadLetter>) {
    while let Some(letter) = letters.recv().await {
        for hook in &engine.hooks {
            let calling = AssertUnwindSafe(async { hook(letter.clone()).await }).catch_unwind();
            if !matches!(tokio::time::timeout(HOOK_TIMEOUT, calling).await, Ok(Ok(()))) {
                tracing::warn!(group = engine.group, "a dead-letter hook panicked or timed out");
            }
        }
    }
}
