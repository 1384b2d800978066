//! Swaps deliveries for fresh copies, which no delivery limit has counted.
//!
//! A quorum queue counts each time that it gets a message back, and drops the message at a limit.
//! A policy can set that limit, and a client cannot read it.

use std::time::Duration;

use ferrybus_core::Result;
use tokio::time::timeout;

use super::shared::Shared;
use super::source::{Entry, read};
use crate::link::Publication;
use crate::properties::Field;
use crate::wire::{self, DELIVERIES, FAILURE, Overtaking, WAIT_UNTIL};

const BATCH_BYTES: usize = 2 << 20;
const PATIENCE: Duration = Duration::from_secs(5);

/// How often its queue has counted it. One that cannot be read is left for the runtime's side to find.
pub(super) fn delivery_count(entry: &Entry) -> u32 {
    let count = || Some(wire::delivery_count(&entry.kept.load().ok()?.properties().ok()?));
    if entry.envelope.is_redelivered { count().unwrap_or(0) } else { 0 }
}

/// Stores copies, in order, each in the queue that `place` gives with the time at which it may leave
/// there. Returns how many from the start are stored.
pub(super) async fn copy<'q>(
    shared: &Shared,
    entries: &[Entry],
    place: impl Fn(&Entry) -> (&'q str, Option<u64>),
) -> usize {
    let mut stored = 0;
    while stored < entries.len() {
        let (mut copies, mut bytes) = (Vec::new(), 0);
        for entry in &entries[stored..] {
            let (queue, leaves_at) = place(entry);
            let Ok((properties, body)) = fresh(entry, leaves_at) else { break };
            copies.push((queue, properties, body));
            bytes += entry.kept.size();
            if bytes >= BATCH_BYTES {
                break;
            }
        }
        let batch = copies.iter_mut().map(|(queue, properties, body)| {
            Publication::to_queue(queue, body, Ok(std::mem::take(properties)))
        });
        let results = timeout(PATIENCE, shared.link.enqueue_promptly(batch.collect())).await;
        let count = results.unwrap_or_default().iter().take_while(|result| result.is_ok()).count();
        stored += count;
        if count == 0 || count < copies.len() {
            break;
        }
    }
    stored
}

fn fresh(entry: &Entry, leaves_at: Option<u64>) -> Result<(Vec<u8>, bytes::Bytes)> {
    let content = entry.kept.load()?;
    let properties = content.properties()?;
    let text = |name, number: u64| Field::text(name, number.to_string().into_bytes());
    // The count goes along, since only a message that was delivered before is suspected of a crash.
    let redeliveries = wire::redeliveries(&properties).max(entry.envelope.is_redelivered.into());
    let mut extra = vec![text(DELIVERIES, redeliveries.into())];
    extra.extend(leaves_at.map(|millis| text(WAIT_UNTIL, millis)));
    let failure = properties.header(FAILURE).filter(|_| entry.source.has_retries());
    extra.extend(failure.map(|json| Field::text(FAILURE, json)));
    let message = read(&entry.source, &content, &properties);
    Ok((wire::write(&message, extra, Overtaking::Never)?, content.body()))
}
