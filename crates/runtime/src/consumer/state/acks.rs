//! Which acknowledgements go to the broker next.

use std::collections::BTreeMap;
use std::time::Duration;

use ferrybus_core::adapter::{Acknowledgement, Receipt};
use tokio::time::Instant;

use super::ConsumerState;
use super::message::Phase;

/// How long a running call holds back the acknowledgements of later messages.
const ORDER_PATIENCE: Duration = Duration::from_millis(10);

impl ConsumerState {
    /// Takes those that are due. That is all of them, unless the broker does best with them in order.
    pub fn take_acks(&mut self, now: Instant) -> Vec<Receipt> {
        let mut acks = std::mem::take(&mut self.settlements.acks);
        if self.acknowledgement != Acknowledgement::InOrder {
            return acks;
        }
        acks.sort();
        if self.running == 0 {
            return acks;
        }
        let mut first_running = BTreeMap::new();
        for (_, message) in &self.messages {
            // A key's messages start late, and would hold the others back one after another.
            if matches!(message.phase, Phase::Running { since } if now < since + ORDER_PATIENCE)
                && message.key().is_none()
            {
                let first =
                    first_running.entry(message.receipt.source()).or_insert(message.receipt);
                *first = message.receipt.min(*first);
            }
        }
        let is_early =
            |it: &mut Receipt| first_running.get(&it.source()).is_some_and(|first| *it > *first);
        self.settlements.acks.extend(acks.extract_if(.., is_early));
        acks
    }
}
