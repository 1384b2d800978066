use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};

use crate::Error;

/// What a subscription tells the runtime between calls.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Signal {
    /// It has joined its group, or has recovered, and gets whatever is published.
    Ready,
    /// It is out of touch, and is recovering by itself. `Ready` follows.
    Outage(Error),
    /// It is beyond repair. The runtime cancels its handlers and closes it. Then it subscribes
    /// again, unless the error is permanent and the consumer has never been ready.
    Failed(Error),
    /// One of its leases was revoked or lost. A [`Lease`] sends this itself.
    LeaseChanged,
    /// A `receive` is taking long for another reason than a lack of messages. The consumer does not
    /// count the time until now as idle.
    Busy,
    /// The group will never get some messages. The runtime reports that, and goes on.
    MessagesLost {
        /// The topic's place in the subscription.
        topic: usize,
        /// How many, if that is known.
        count: Option<u64>,
        /// What happened, and what to do about it.
        cause: String,
    },
}

/// Carries [`Signal`]s to the runtime. It can be called from any thread, and does not block.
#[derive(Clone)]
pub struct Monitor(Arc<dyn Fn(Signal) + Send + Sync>);

impl Monitor {
    /// A monitor that calls `listener` with each signal.
    pub fn new(listener: impl Fn(Signal) + Send + Sync + 'static) -> Self {
        Self(Arc::new(listener))
    }

    /// Sends a signal.
    pub fn signal(&self, signal: Signal) {
        (self.0)(signal);
    }

    /// Makes a lease that is held.
    pub fn lease(&self) -> Lease {
        Lease(Arc::new((AtomicU8::new(LeaseState::Held as u8), self.clone())))
    }
}

impl fmt::Debug for Monitor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Monitor")
    }
}

/// Where a [`Lease`] stands. It only ever moves down this list.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LeaseState {
    /// The deliveries belong to this instance.
    Held,
    /// The broker wants them back. Running handlers finish, and the runtime releases the rest.
    Revoked,
    /// They may be with another instance already. The runtime cancels their handlers and forgets them.
    Lost,
}

/// This instance's ownership of some deliveries, such as those of a partition or a channel. On an
/// ordered topic, the unfinished deliveries of one key share a lease.
#[derive(Clone, Debug)]
pub struct Lease(Arc<(AtomicU8, Monitor)>);

impl Lease {
    /// Where it stands.
    pub fn state(&self) -> LeaseState {
        [LeaseState::Held, LeaseState::Revoked, LeaseState::Lost]
            [usize::from(self.0.0.load(Ordering::Acquire))]
    }

    /// Moves it to [`LeaseState::Revoked`].
    pub fn revoke(&self) {
        self.advance(LeaseState::Revoked);
    }

    /// Moves it to [`LeaseState::Lost`].
    pub fn lose(&self) {
        self.advance(LeaseState::Lost);
    }

    fn advance(&self, state: LeaseState) {
        if self.0.0.fetch_max(state as u8, Ordering::AcqRel) < state as u8 {
            self.0.1.signal(Signal::LeaseChanged);
        }
    }
}
