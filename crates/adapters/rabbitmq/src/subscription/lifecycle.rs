//! Runs a receiver with the reader for its kind of queue, and winds it down or opens it again.

use std::sync::atomic::Ordering;
use std::time::Duration;

use ferrybus_core::{ErrorKind, Result};
use tokio_util::sync::CancellationToken;

use super::held::HeldQueue;
use super::receiver::{Ending, QueueReceiver, acknowledge};
use super::source::{Role, Source};
use super::{ordered, unordered};

impl QueueReceiver {
    /// Runs until the subscription closes, or a message cannot be read. Any other error ends the subscription.
    pub async fn run(mut self) -> Result<()> {
        loop {
            let (source, channel, done) =
                (self.source.clone(), self.channel.clone(), CancellationToken::new());
            let working = async {
                let _on_exit = done.drop_guard_ref();
                self.work().await
            };
            let (ending, _) = tokio::join!(working, acknowledge(&channel, &source, &done));
            self.shared.sources.lock().remove(&source.number);
            if ending.as_ref().is_err_and(|error| error.kind() != ErrorKind::Format) {
                // The connection is about to close, and a silent one would never answer.
                return ending.map(drop);
            }
            // The broker takes back what is unacknowledged, whether or not it hears this.
            let _ = channel.close(200, "stopped".into()).await;
            match ending {
                Ok(Ending::StepDown) if !self.shared.closing.is_cancelled() => {
                    let overflowing = std::mem::take(&mut self.overflowing);
                    self = Self::open(self.shared.clone(), source.spec.clone()).await?;
                    self.overflowing = overflowing;
                }
                Ok(_) => return Ok(()),
                Err(error) => {
                    self.shared.halt(&format!("queue `{}`", source.spec.queue), &error);
                    return Ok(());
                }
            }
        }
    }

    async fn work(&mut self) -> Result<Ending> {
        let mut held = None;
        let ending = match self.source.spec.role {
            Role::Shard { number, .. } => {
                let held = held.insert(HeldQueue::new(self, number));
                ordered::read(self, held, number).await
            }
            _ => unordered::read(self).await,
        };
        let source = &self.source;
        let waits_for_handlers = match &ending {
            Ok(Ending::StepDown) => {
                source.lease.revoke();
                true
            }
            Ok(Ending::Closing) => false,
            Err(error) => error.kind() == ErrorKind::Format,
        };
        let in_flight = |source: &Source| source.in_flight.load(Ordering::SeqCst);
        while waits_for_handlers
            && in_flight(source) + held.as_ref().map_or(0, |held| held.measure(in_flight)) > 0
            && !self.shared.closing.is_cancelled()
        {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        source.lease.lose();
        if let Some(held) = held.as_mut().filter(|_| ending.is_ok() || waits_for_handlers) {
            held.let_go().await?;
            held.close().await?;
        }
        source.acks.lock().unpin();
        ending
    }
}
