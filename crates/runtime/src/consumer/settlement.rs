//! The loops that report results to the broker. Each kind has its own, so that a dead-letter queue
//! that refuses writes holds up no acknowledgement.

use std::mem::take;
use std::panic::AssertUnwindSafe;
use std::time::Duration;

use ferrybus_core::adapter::{Burial, Retry, Subscription};
use ferrybus_core::{DeadLetter, Error, ErrorKind};
use futures_util::FutureExt;
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout_at};

use super::engine::Engine;
use super::state::{ConsumerState, Need, Rejection, Slot};
use crate::support::{Backoff, each_within};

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

fn begin_round<T>(engine: &Engine, pick: impl FnOnce(&mut ConsumerState) -> Vec<T>) -> Vec<T> {
    engine.update(|state| {
        state.settlements.under_way += 1;
        pick(state)
    })
}

fn end_round(engine: &Engine) {
    engine.update(|state| state.settlements.under_way -= 1);
}

/// Shows in health why some entries must be sent again, and pauses before that.
async fn note_failure(
    engine: &Engine,
    activity: &'static str,
    failure: Option<&Error>,
    backoff: &mut Backoff,
) {
    engine.status.report(activity, failure);
    let Some(failure) = failure else { return *backoff = Backoff::default() };
    if matches!(failure.kind(), ErrorKind::NotFound | ErrorKind::NoGroup) {
        // Someone has deleted the queue. If it cannot be made again, health goes on saying so.
        let _ = engine.provision().await;
    }
    backoff.wait().await;
}

async fn acknowledge(engine: &Engine, subscription: &dyn Subscription) {
    let mut backoff = Backoff::default();
    loop {
        engine.until(Need::Acks).await;
        let _ = tokio::time::timeout(ACK_LINGER, engine.until(Need::ManyAcks)).await;
        let batch = begin_round(engine, |state| state.take_acks(Instant::now()));
        // They all wait for an earlier call, and nothing signals when that ends.
        if batch.is_empty() {
            end_round(engine);
            tokio::time::sleep(ACK_LINGER).await;
            continue;
        }
        let results =
            each_within(engine.bus.timeout, batch.len(), subscription.acknowledge(&batch)).await;
        let failed = batch.iter().zip(&results).filter(|(_, result)| result.is_err());
        let failed = Vec::from_iter(failed.map(|(receipt, _)| *receipt));
        engine.update(|state| state.settlements.acks.extend(failed));
        end_round(engine);
        let failure = results.iter().find_map(|result| result.as_ref().err());
        note_failure(engine, "acknowledge messages", failure, &mut backoff).await;
    }
}

async fn release(engine: &Engine, subscription: &dyn Subscription) {
    loop {
        engine.until(Need::Releases).await;
        let batch = engine.update(|state| take(&mut state.settlements.releases));
        // The broker takes them back in the end, whatever happens here.
        let _ = tokio::time::timeout(engine.bus.timeout, subscription.release(&batch)).await;
    }
}

async fn retry(engine: &Engine, subscription: &dyn Subscription) {
    let mut backoff = Backoff::default();
    loop {
        engine.until(Need::Retries).await;
        let (slots, batch): (Vec<Slot>, Vec<Retry>) =
            begin_round(engine, |state| take(&mut state.settlements.retries)).into_iter().unzip();
        let results =
            each_within(engine.bus.timeout, batch.len(), subscription.retry(&batch)).await;
        let (now, mut failure) = (Instant::now(), None);
        engine.update(|state| {
            for ((slot, retry), result) in slots.into_iter().zip(batch).zip(&results) {
                if result.is_ok() || state.is_lost(slot) {
                    state.retried(slot, now);
                } else {
                    failure = failure.or(result.as_ref().err());
                    state.settlements.retries.push((slot, retry));
                }
            }
        });
        end_round(engine);
        note_failure(engine, "store retries", failure, &mut backoff).await;
        // Retries that wait here fill the window, so the gap must not be what limits a consumer.
        if results.len() <= engine.settings.prefetch() / 4 {
            tokio::time::sleep(RETRY_GAP).await;
        }
    }
}

async fn bury(engine: &Engine, subscription: &dyn Subscription, alerts: mpsc::Sender<DeadLetter>) {
    // Those that failed stay here, so that a repeat has the same id.
    let (mut backoff, mut waiting) = (Backoff::default(), Vec::<(Slot, Burial)>::new());
    loop {
        let rejections = if waiting.is_empty() {
            engine.until(Need::Burials).await;
            begin_round(engine, |state| take(&mut state.settlements.burials))
        } else {
            engine.update(|state| take(&mut state.settlements.burials))
        };
        let burial = |(slot, Rejection { receipt, topic, message, failure, position })| {
            (slot, Burial::new(receipt, topic, DeadLetter::of_delivery(message, failure, position)))
        };
        let (slots, batch): (Vec<Slot>, Vec<Burial>) =
            waiting.drain(..).chain(rejections.into_iter().map(burial)).unzip();
        let results = each_within(engine.bus.timeout, batch.len(), subscription.bury(&batch)).await;
        let (now, mut stored, mut failure) = (Instant::now(), Vec::new(), None);
        engine.update(|state| {
            for ((slot, burial), result) in slots.into_iter().zip(batch).zip(&results) {
                if result.is_ok() || state.is_lost(slot) {
                    state.buried(slot, result.is_ok(), now);
                    stored.extend(result.is_ok().then_some(burial));
                } else {
                    failure = failure.or(result.as_ref().err());
                    waiting.push((slot, burial));
                }
            }
        });
        announce(engine, stored, &alerts).await;
        if waiting.is_empty() {
            end_round(engine);
        }
        note_failure(engine, "store dead letters", failure, &mut backoff).await;
    }
}

/// Tells the metrics, the log and the hooks.
async fn announce(engine: &Engine, stored: Vec<Burial>, alerts: &mpsc::Sender<DeadLetter>) {
    let (deadline, mut missed) = (Instant::now() + HOOK_PATIENCE, 0);
    for Burial { topic, letter, .. } in stored {
        let failure = letter.failure();
        let fate = if engine.settings.is_broadcast {
            "dropped, since a broadcast has no dead letters"
        } else {
            engine.origins[topic].metrics.dead_lettered(failure.kind());
            "dead-lettered"
        };
        tracing::error!(
            topic = failure.topic(),
            group = failure.group(),
            id = letter.message().id(),
            attempts = failure.attempts(),
            reason = failure.reason(),
            "{fate}",
        );
        missed += usize::from(timeout_at(deadline, alerts.send(letter)).await.is_err());
    }
    if missed > 0 {
        tracing::warn!(group = engine.group, missed, "the dead-letter hooks are too slow");
    }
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
