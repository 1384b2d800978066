//! A broker with one group on two topics, and the adapter through which a process reaches it.

mod adapter;
mod network;
mod state;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use ferrybus::Topic;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

pub use self::adapter::SimulatedAdapter;
pub use self::network::Process;
pub use self::state::BrokerState;
use crate::lock;

/// A subscription has them in this order.
pub const TOPICS: [Topic; 2] = [Topic::unordered("loose"), Topic::ordered("ordered")];
/// How long the broker waits for an instance that has gone silent.
const SILENCE: Duration = Duration::from_secs(12);
/// How long a push queue lets a delivery go unacknowledged.
const CEILING: Duration = Duration::from_secs(120);

pub struct Broker {
    state: Mutex<BrokerState>,
    changed: Notify,
}

impl Broker {
    pub fn start(state: BrokerState) -> Arc<Self> {
        let broker = Arc::new(Self { state: state.into(), changed: Notify::new() });
        tokio::spawn(broker.clone().keep_time());
        broker
    }

    pub fn look<T>(&self, look: impl FnOnce(&mut BrokerState) -> T) -> T {
        look(&mut lock(&self.state))
    }

    pub fn change<T>(&self, change: impl FnOnce(&mut BrokerState) -> T) -> T {
        let result = self.look(|state| {
            let result = change(state);
            state.advance(Instant::now());
            result
        });
        self.changed.notify_waiters();
        result
    }

    async fn keep_time(self: Arc<Self>) {
        loop {
            let changed = self.changed.notified();
            match self.look(|state| state.next_deadline(Instant::now())) {
                None => changed.await,
                Some(deadline) if timeout_at(deadline, changed).await.is_err() => {
                    self.change(|_| ())
                }
                Some(_) => {}
            }
        }
    }
}
