//! Reads a queue of an unordered topic: the main one, or a rung of the retry ladder.

use std::collections::VecDeque;
use std::sync::atomic::Ordering;
use std::time::Duration;

use ferrybus_core::Result;
use ferrybus_core::adapter::ladder;
use tokio::time::{Instant, MissedTickBehavior, interval_at, sleep_until};

use super::receiver::{Ending, QueueReceiver};
use super::renewal;
use super::source::{Entry, Role};
use super::window::{Load, Window};
use crate::wire::WAIT_UNTIL;

/// The window may shrink this often.
const REVIEW_EVERY: Duration = Duration::from_secs(1);

pub(super) async fn read(receiver: &mut QueueReceiver) -> Result<Ending> {
    let (shared, source) = (receiver.shared.clone(), receiver.source.clone());
    let (mut window, is_main) = (Window::new(&shared.request), source.spec.role == Role::Main);
    let mut reviews = interval_at(Instant::now() + REVIEW_EVERY, REVIEW_EVERY);
    reviews.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut waiting = VecDeque::<(Instant, Entry)>::new();
    loop {
        while let Some((_, entry)) = waiting.pop_front_if(|(due, _)| *due <= Instant::now()) {
            receiver.pass_on(entry);
        }
        let due = waiting.front().map(|(due, _)| *due);
        let is_review = tokio::select! {
            biased;
            () = shared.closing.cancelled() => break,
            first = receiver.next() => {
                let rest = renew_counted(receiver, Some(first?)).await?;
                waiting.extend(rest.into_iter().map(|entry| (Instant::now() + wait_of(&entry), entry)));
                continue;
            }
            () = async { sleep_until(due.unwrap_or_else(Instant::now)).await }, if due.is_some() => continue,
            () = source.changed.notified() => false,
            _ = reviews.tick(), if is_main => true,
        };
        source.check_readable()?;
        if is_main {
            resize(receiver, &mut window, is_review).await?;
        }
    }
    // What has been counted once must not go back to be counted again, and renewing it must bring no more.
    for consumer in std::mem::take(&mut receiver.consumers) {
        receiver.channel.cancel(consumer).await?;
    }
    receiver.catch_up().await?;
    renew_counted(receiver, None).await?;
    Ok(Ending::Closing)
}

/// How much longer it stays on its rung.
fn wait_of(entry: &Entry) -> Duration {
    let Role::Rung(rung) = entry.source.spec.role else { return Duration::ZERO };
    let leaves_at = || entry.kept.load().ok()?.properties().ok()?.number(WAIT_UNTIL);
    ladder::remaining(rung, leaves_at().unwrap_or(0))
}

/// Takes all that has arrived, and moves those that were delivered before onto the ladder, which is
/// the group's own and is never long. Returns the rest, and any that could not be moved.
async fn renew_counted(receiver: &mut QueueReceiver, first: Option<Entry>) -> Result<Vec<Entry>> {
    let more = std::iter::from_fn(|| receiver.arrivals.try_recv().ok());
    let mut rest = first.into_iter().map(Ok).chain(more).collect::<Result<Vec<_>>>()?;
    let mut counted = Vec::from_iter(rest.extract_if(.., |it| renewal::delivery_count(it) > 0));
    let rungs = &receiver.shared.queues[receiver.source.spec.topic].rungs;
    let place = |entry: &Entry| {
        let (rung, leaves_at) = ladder::place(wait_of(entry));
        (&*rungs[rung], Some(leaves_at))
    };
    let stored = renewal::copy(&receiver.shared, &counted, place).await;
    counted.drain(..stored).for_each(|entry| entry.finish());
    counted.append(&mut rest);
    Ok(counted)
}

async fn resize(receiver: &mut QueueReceiver, window: &mut Window, is_review: bool) -> Result<()> {
    let source = receiver.source.clone();
    let wanted = match is_review {
        true => source.wanted.swap(0, Ordering::Relaxed),
        false => source.wanted.load(Ordering::Relaxed),
    };
    let load = Load {
        wanted: wanted.max(source.in_flight.load(Ordering::Relaxed)),
        unfinished: source.acks.lock().unfinished(),
        average_bytes: source.average_bytes.load(Ordering::Relaxed),
    };
    if window.adjust(load, is_review) {
        source.prefetch.store(window.size, Ordering::Relaxed);
        // A prefetch is fixed for a consumer's life. The new one comes first, since someone else's
        // queue may delete itself with its last.
        receiver.consume(&source.spec.queue, window.size, Default::default()).await?;
        let old = receiver.consumers.remove(0);
        receiver.channel.cancel(old).await?;
    }
    Ok(())
}
