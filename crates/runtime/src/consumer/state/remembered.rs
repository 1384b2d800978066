use std::time::Duration;

use ferrybus_core::FailureRecord;
use ferrybus_core::adapter::Capabilities;
use foldhash::HashMap;
use tokio::time::Instant;

use super::message::{InFlight, Key, Phase};

/// A message that stays away for so long has been another instance's.
const KEPT_FOR: Duration = Duration::from_secs(600);

struct Attempts {
    fingerprint: u64,
    position: Option<u64>,
    failure: Box<FailureRecord>,
    due: Option<Instant>,
    expires: Instant,
}

/// The attempts of ordered messages that were given back, in case they return to this instance.
pub(super) struct Remembered {
    by_key: HashMap<Key, Attempts>,
    counts_deliveries: bool,
    /// Whether the consumer must give messages back now and then, to keep under the broker's ceiling.
    has_ceiling: bool,
}

impl Remembered {
    pub fn new(broker: &Capabilities) -> Self {
        let (counts_deliveries, has_ceiling) =
            (broker.counts_deliveries, broker.max_hold.is_some());
        Self { by_key: HashMap::default(), counts_deliveries, has_ceiling }
    }

    pub fn keep(&mut self, mut message: InFlight, now: Instant) {
        let failure = message.failure.take().filter(|_| message.phase != Phase::Settling);
        if let (Some(key), Some(failure)) = (message.key(), failure) {
            let (fingerprint, position) = (message.fingerprint(), message.received.position);
            let (due, expires) = (message.due, now + KEPT_FOR);
            self.by_key.insert(key, Attempts { fingerprint, position, failure, due, expires });
        }
    }

    /// A replay has the same bytes. But it has another position, or else has never been delivered.
    /// Where neither shows, attempts are restored only if a ceiling would otherwise keep resetting them.
    #[inline]
    pub fn restore(&mut self, key: &Key, message: &mut InFlight, now: Instant) {
        if !self.by_key.is_empty()
            && let Some(earlier) = self.by_key.remove(key)
            && now < earlier.expires
            && earlier.position == message.received.position
            && (earlier.position.is_some()
                || message.is_redelivered
                || (self.has_ceiling && !self.counts_deliveries))
            && earlier.fingerprint == message.fingerprint()
        {
            (message.failure, message.due) = (Some(earlier.failure), earlier.due);
        }
    }

    pub fn forget_expired(&mut self, now: Instant) {
        self.by_key.retain(|_, earlier| now < earlier.expires);
    }
}
