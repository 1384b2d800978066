//! The loop that moves the backlogs of blocked keys to a temporary file, and back.

use ferrybus_core::adapter::{Delivery, Subscription};
use ferrybus_core::{Error, ErrorKind};
use tokio::time::Instant;

use super::engine::Engine;
use super::spill::{Restored, SpillFiles};
use super::state::{BacklogStep, Need};

const SPILLING: &str = "set the messages of a blocked key aside, so they hold up other keys";

/// Runs for the life of a subscription, or until a file cannot be read. The broker then sends those
/// messages again. Files are used without a thread of their own, since a chunk is small and is not synced.
pub(super) async fn spill(engine: &Engine, subscription: &dyn Subscription) -> Error {
    let (mut files, mut gauge) = (SpillFiles::default(), engine.metrics.spilled());
    let failed = |doing: &str, cause: std::io::Error| {
        let text = format!("cannot {doing} a temporary file: {cause}; see `TMPDIR`");
        Error::new(ErrorKind::Unavailable, text).with_source(cause)
    };
    loop {
        engine.until(Need::BacklogStep).await;
        match engine.update(|state| state.next_backlog_step()) {
            Some(BacklogStep::Tell(keys)) => {
                subscription.set_blocked_keys(&keys);
                if keys.is_empty() {
                    engine.status.report(SPILLING, None);
                }
            }
            Some(BacklogStep::Write(chunks)) => {
                let mut problem = None;
                for (chunk, messages) in chunks {
                    let extent = files.write(&messages).map_err(|cause| problem = Some(cause));
                    engine.update(|state| state.chunk_written(&chunk, extent.ok()));
                }
                engine.status.report(SPILLING, problem.map(|it| failed("write", it)).as_ref());
            }
            Some(BacklogStep::Read { chunk, extent, topic, lease, receipts }) => {
                let (restored, now) = match extent.read() {
                    Ok(restored) => (restored, Instant::now()),
                    Err(cause) => return failed("read", cause),
                };
                let arrive = |(receipt, Restored { message, position, is_redelivered })| {
                    let mut delivery = Delivery::new(receipt, lease.clone(), topic, message);
                    (delivery.position, delivery.redeliveries) = (position, is_redelivered.into());
                    engine.route(delivery, now)
                };
                let arrivals = receipts.into_iter().zip(restored).map(arrive).collect();
                engine.update(|state| {
                    state.touch(now);
                    state.chunk_read(chunk, arrivals);
                });
            }
            None => {}
        }
        gauge.set(engine.update(|state| state.spilled_messages()));
        tokio::task::yield_now().await;
    }
}
