use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use ferrybus_core::{Error, ErrorKind, Result};
use tokio::task::JoinHandle;
use tokio::time::Instant;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::engine::Engine;
use super::pause::Pauser;
use super::session::{Session, supervise};

/// A consumer at work. Dropping it starts a clean stop in the background.
#[must_use = "the consumer stops when this is dropped"]
pub struct RunningConsumer {
    engine: Arc<Engine>,
    task: JoinHandle<Result<()>>,
    stop: DropGuard,
    stopped: CancellationToken,
}

impl RunningConsumer {
    pub(super) async fn start(engine: Arc<Engine>) -> Result<Self> {
        let (session, watchers) = Session::first(&engine).await?;
        let (stop, stopped) = (CancellationToken::new(), CancellationToken::new());
        let (supervising, mark_stopped) =
            (supervise(session, watchers, stop.clone()), stopped.clone().drop_guard());
        let task = tokio::spawn(async move {
            let _on_exit = mark_stopped;
            supervising.await
        });
        Ok(Self { engine, task, stop: stop.drop_guard(), stopped })
    }

    /// Starts no more handlers, and fetches nothing more, until [`resume`](Self::resume). Running
    /// handlers finish. The instance stays in its group, and keeps the messages and keys that it has.
    pub fn pause(&self) {
        self.set_paused(true);
    }

    /// Undoes [`pause`](Self::pause). It ends neither a pause for an outage, nor a
    /// [pause of the whole group](crate::Bus::pause_group).
    pub fn resume(&self) {
        self.set_paused(false);
    }

    fn set_paused(&self, is_paused: bool) {
        self.engine.set_paused(Pauser::Caller, is_paused);
    }

    /// Waits until the instance has joined its group, or has stopped. Cancel-safe.
    pub async fn ready(&self) {
        self.stopped.run_until_cancelled(self.engine.status.ready()).await;
    }

    /// Waits until the consumer has had nothing to do for `quiet`, or has stopped. The time counts
    /// from this call, while it is ready and not paused, holds no message, and no retry that it scheduled is
    /// pending. Cancel-safe.
    pub async fn idle_for(&self, quiet: Duration) {
        let called = Instant::now();
        let waiting = async {
            loop {
                let since = self
                    .engine
                    .update(|state| state.idle_since())
                    .filter(|_| self.engine.status.is_ready());
                if since.is_some_and(|since| {
                    Instant::now().checked_duration_since(since.max(called)) >= Some(quiet)
                }) {
                    return;
                }
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
        };
        self.stopped.run_until_cancelled(waiting).await;
    }

    /// Waits until the consumer stops by itself: at its `max_messages`, or after an error that
    /// waiting cannot fix. [`stop`](Self::stop) then returns the result. Cancel-safe.
    pub async fn stopped(&self) {
        self.stopped.cancelled().await;
    }

    /// Stops fetching, lets running handlers finish within the shutdown timeout, reports their
    /// results, and gives the other messages back. If this future is dropped, the stop goes on.
    ///
    /// # Errors
    /// The error that had stopped the consumer, if one had: the bus was closed, the topic was made
    /// again with the other ordering, or the broker holds data of a newer release.
    pub async fn stop(self) -> Result<()> {
        drop(self.stop);
        self.task
            .await
            .map_err(|cause| Error::new(ErrorKind::Other, format!("the consumer died: {cause}")))?
    }

    /// As [`stop`](Self::stop), but it cancels running handlers at once. Their messages go back to
    /// the broker, and use no attempt.
    pub async fn stop_now(self) -> Result<()> {
        self.engine.drain();
        self.engine.cancel_handlers();
        self.stop().await
    }

    pub(super) async fn run_until(self, shutdown: impl Future) -> Result<()> {
        tokio::select! {
            biased;
            _ = shutdown => {}
            () = self.stopped() => {}
        }
        self.stop().await
    }
}

impl fmt::Debug for RunningConsumer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RunningConsumer").field("group", &self.engine.group).finish_non_exhaustive()
    }
}
