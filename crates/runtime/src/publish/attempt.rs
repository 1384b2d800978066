//! One call to a sender, and which of its messages are sent again.

use std::fmt;
use std::sync::Arc;

use ferrybus_core::adapter::Sender;
use ferrybus_core::{Error, ErrorKind, Message, Result};
use tokio::time::Instant;

use super::queue::{Batch, SendQueue};
use crate::support::Backoff;

/// The source of a `NoGroup` error that followed a try whose outcome is unknown.
#[derive(Debug)]
pub(crate) struct MayBeStored;

impl fmt::Display for MayBeStored {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an earlier try may have been stored")
    }
}

impl std::error::Error for MayBeStored {}

pub(super) struct Attempt<C> {
    pub sender: Arc<dyn Sender>,
    pub batch: Batch<C>,
    pub deadline: Instant,
    backoff: Backoff,
    pub not_before: Option<Instant>,
    /// Whether it counts against the adapter's limit on overlapping sends.
    pub takes_slot: bool,
}

impl<C> Attempt<C> {
    pub fn first(sender: Arc<dyn Sender>, batch: Batch<C>, deadline: Instant) -> Self {
        Self {
            sender,
            batch,
            deadline,
            backoff: Backoff::default(),
            not_before: None,
            takes_slot: true,
        }
    }

    /// Returns the messages whose results are final, and leaves those in `results`. The rest make up
    /// the next attempt, so that they hold back no other message's result or key.
    pub fn split(
        mut self,
        queue: &mut SendQueue<C>,
        results: &mut Vec<Result<()>>,
        now: Instant,
        random: f64,
    ) -> (Batch<C>, Option<Self>) {
        if results.iter().all(Result::is_ok) {
            return (self.batch, None);
        }
        for result in results.iter_mut().filter(|_| self.not_before.is_some()) {
            if let Err(error) = result
                && error.kind() == ErrorKind::NoGroup
            {
                *error = error.clone().context(MayBeStored).with_source(MayBeStored);
            }
        }
        let again = to_repeat(&self.batch.messages, results);
        let next_try = now + self.backoff.next(random);
        if next_try >= self.deadline || !again.contains(&true) {
            let unknown = |cause| {
                let text = format!("timed out, and the outcome is unknown: {cause}");
                Error::new(ErrorKind::Timeout, text)
            };
            for (result, _) in results.iter_mut().zip(again).filter(|(_, again)| *again) {
                *result = result.clone().map_err(unknown);
            }
            return (self.batch, None);
        }
        let mut flags = again.iter();
        results.retain(|_| flags.next() == Some(&false));
        let (finished, rest) = queue.split(self.batch, &again);
        (finished, Some(Self { batch: rest, not_before: Some(next_try), ..self }))
    }
}

fn to_repeat(messages: &[Message], results: &[Result<()>]) -> Vec<bool> {
    let mut repeated_keys = foldhash::HashSet::default();
    let is_repeated = |(message, result): (_, &Result<()>)| match result {
        // A message that the adapter held back is tried again only along with what held it back.
        Err(error) if error.kind() == ErrorKind::EarlierSendFailed => {
            repeated_keys.contains(&Message::key(message))
        }
        // Each repeat would put another copy in the groups whose queues have room.
        Err(error) if error.kind() == ErrorKind::Overloaded => false,
        Err(error) if error.is_temporary() => {
            repeated_keys.insert(Message::key(message));
            true
        }
        _ => false,
    };
    messages.iter().zip(results).map(is_repeated).collect()
}
