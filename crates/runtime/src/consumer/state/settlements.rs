use ferrybus_core::adapter::{Lease, LeaseState, Receipt, Retry};
use ferrybus_core::{FailureRecord, Message};

use super::Slot;

/// A message that becomes a dead letter. Making that needs a clock, so it is done outside the state.
pub(in crate::consumer) struct Rejection {
    pub receipt: Receipt,
    pub topic: usize,
    pub message: Message,
    pub failure: FailureRecord,
    pub position: Option<u64>,
}

/// What the broker has yet to be told.
#[derive(Default)]
pub(in crate::consumer) struct Settlements {
    pub acks: Vec<Receipt>,
    pub releases: Vec<Receipt>,
    pub retries: Vec<(Slot, Retry)>,
    pub burials: Vec<(Slot, Rejection)>,
    /// How many settlement loops are busy with a batch.
    pub under_way: usize,
    prefetch: usize,
}

impl Settlements {
    pub fn new(prefetch: usize) -> Self {
        Self { prefetch, ..Self::default() }
    }

    pub fn clear(&mut self) {
        *self = Self::new(self.prefetch);
    }

    pub fn give_back(&mut self, receipt: Receipt, lease: &Lease) {
        if lease.state() != LeaseState::Lost {
            self.releases.push(receipt);
        }
    }

    /// Whether waiting for more would hold up a broker that counts unacknowledged messages.
    pub fn has_many_acks(&self) -> bool {
        self.acks.len() > self.prefetch / 4
    }

    /// Whether so many acknowledgements are stuck that fetching must wait.
    pub fn is_clogged(&self) -> bool {
        self.acks.len() >= self.prefetch * 4
    }

    pub fn is_empty(&self) -> bool {
        self.under_way == 0
            && self.acks.is_empty()
            && self.retries.is_empty()
            && self.burials.is_empty()
    }
}
