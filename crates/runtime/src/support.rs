//! Deadlines, and pauses between tries.

use std::any::Any;
use std::panic::AssertUnwindSafe;
use std::time::Duration;

use ferrybus_core::adapter::Listener;
use ferrybus_core::{Error, ErrorKind, Message, Result};
use futures_util::FutureExt;

/// Gives a broker call a deadline.
pub(crate) async fn within<T>(limit: Duration, call: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(limit, call).await.unwrap_or_else(|_| Err(no_answer(limit)))
}

/// Gives a broker call on `count` entries a deadline, and makes sure of one result for each.
pub(crate) async fn each_within(
    limit: Duration,
    count: usize,
    call: impl Future<Output = Vec<Result<()>>>,
) -> Vec<Result<()>> {
    let error = match tokio::time::timeout(limit, call).await {
        Ok(results) if results.len() == count => return results,
        Ok(results) => Error::new(
            ErrorKind::Other,
            format!("the adapter gave {} results for {count} entries", results.len()),
        ),
        Err(_) => no_answer(limit),
    };
    vec![Err(error); count]
}

fn no_answer(limit: Duration) -> Error {
    Error::new(ErrorKind::Timeout, format!("the broker did not answer within {limit:.1?}"))
}

/// What a listener leaves behind goes by itself in the end, so this does not wait for long.
pub(crate) async fn close_listener(mut listener: Box<dyn Listener>) {
    let _ = tokio::time::timeout(Duration::from_secs(3), listener.close()).await;
}

/// The wait before asking a broker again, which doubles from 50 ms to 2 s.
#[derive(Default)]
pub(crate) struct Backoff(Duration);

impl Backoff {
    /// `random` is from 0 to 1. It takes up to half off, so that a fleet does not come back in step.
    pub fn next(&mut self, random: f64) -> Duration {
        self.0 = (self.0 * 2).clamp(Duration::from_millis(50), Duration::from_secs(2));
        self.0.mul_f64(1.0 - random / 2.0)
    }

    pub async fn wait(&mut self) {
        tokio::time::sleep(self.next(fastrand::f64())).await;
    }
}

pub(crate) fn panic_text(panic: &(dyn Any + Send)) -> &str {
    let text = panic.downcast_ref::<&str>().copied();
    text.or(panic.downcast_ref::<String>().map(String::as_str)).unwrap_or("no message")
}

/// A panic of the adapter is a failure too, or else nothing would open another listener.
pub(crate) async fn receive_from(listener: &mut dyn Listener) -> Result<Vec<Message>> {
    AssertUnwindSafe(listener.receive()).catch_unwind().await.unwrap_or_else(|panic| {
        let text = format!("the adapter panicked: {}", panic_text(&*panic));
        Err(Error::new(ErrorKind::Other, text))
    })
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use tokio::time::Instant;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_fleet_does_not_come_back_in_step() {
        fastrand::seed(1);
        let mut waits = BTreeSet::new();
        for _ in 0..20 {
            let began = Instant::now();
            Backoff(Duration::from_secs(2)).wait().await;
            waits.insert(began.elapsed().as_millis());
        }
        assert!(waits.len() > 15 && waits.iter().all(|it| (1000..=2001).contains(it)), "{waits:?}");
    }
}
