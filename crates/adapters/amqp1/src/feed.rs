//! One queue or subscription, as a [`Queue`]. It has one link, or one for each lane or session.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use fe2o3_amqp::Receiver;
use fe2o3_amqp::types::messaging::Source;
use ferrybus_adapter_kit::{Envelope, Queue, QueueSender, QueueSettings, ReceivedMessage};
use ferrybus_core::adapter::async_trait;
use ferrybus_core::{Error, ErrorKind, Result};
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::admin::{Admin, Entity};
use crate::connection::Attached;
use crate::inlet::{Inlet, parse_handle};
use crate::outlet::Out;
use crate::servicebus::Locks;

const MOST_CREDIT: usize = 1024;
/// A session's messages run one by one, so it needs few at hand.
const SESSION_CREDIT: usize = 32;
/// A longer wait only keeps a stop waiting, since messages are pushed.
const LONGEST_WAIT: Duration = Duration::from_secs(1);

pub(crate) struct Feed {
    pub outlet: Out,
    pub admin: Arc<dyn Admin>,
    pub entity: Entity,
    pub settings: QueueSettings,
    pub locks: Option<Locks>,
    /// Whether a deletion waits for Service Bus to confirm it, at the cost of a request.
    pub confirms: bool,
    pub closing: CancellationToken,
    inlets: Mutex<BTreeMap<u64, Arc<Inlet>>>,
    /// What went wrong in a task that gives it links.
    trouble: Mutex<Option<Error>>,
    /// When a fetch last wanted more than there was.
    hungry_at: Mutex<Option<Instant>>,
    arrived: Arc<Notify>,
    _close_on_drop: DropGuard,
}

/// Whatever a link had lent is back in the broker.
pub(crate) fn lost(cause: Error) -> Error {
    match cause.kind() {
        ErrorKind::Format => cause,
        _ => cause.with_kind(ErrorKind::Conflict),
    }
}

impl Feed {
    pub fn new(
        outlet: Out,
        admin: Arc<dyn Admin>,
        entity: Entity,
        settings: QueueSettings,
    ) -> Self {
        let closing = CancellationToken::new();
        Self {
            locks: outlet
                .peer
                .is_service_bus()
                .then(|| Locks::new(outlet.peer.clone(), &outlet.address)),
            _close_on_drop: closing.clone().drop_guard(),
            inlets: Mutex::default(),
            trouble: Mutex::default(),
            hungry_at: Mutex::default(),
            confirms: false,
            arrived: Arc::default(),
            outlet,
            admin,
            entity,
            settings,
            closing,
        }
    }

    fn has_sessions(&self) -> bool {
        self.locks.is_some() && self.outlet.is_ordered
    }

    /// Locks on single messages, which only a renewal keeps.
    fn message_locks(&self) -> Option<&Locks> {
        self.locks.as_ref().filter(|_| !self.has_sessions())
    }

    pub async fn attach(&self) -> Result<Arc<Inlet>> {
        let source = Source::builder().address(&self.outlet.address).build();
        Ok(self.add(self.outlet.peer.receiver(source, Default::default()).await?, None))
    }

    /// With `settling`, the link takes nothing for that long after its first message.
    pub fn add(&self, receiver: Attached<Receiver>, settling: Option<Duration>) -> Arc<Inlet> {
        let inlet = Arc::new(Inlet::start(receiver, self.arrived.clone(), settling));
        self.inlets.lock().insert(inlet.number, inlet.clone());
        self.wake();
        inlet
    }

    /// For a link that has lent nothing.
    pub async fn remove(&self, inlet: &Inlet) {
        self.inlets.lock().remove(&inlet.number);
        inlet.close().await;
    }

    pub fn inlets(&self) -> Vec<Arc<Inlet>> {
        self.inlets.lock().values().cloned().collect()
    }

    pub fn wants_more(&self) -> bool {
        self.hungry_at.lock().is_some_and(|at| at.elapsed() < LONGEST_WAIT / 2)
    }

    pub fn wake(&self) {
        self.arrived.notify_one();
    }

    /// Fetches fail with it, until it is replaced.
    pub fn set_trouble(&self, trouble: Option<Error>) {
        *self.trouble.lock() = trouble;
        self.wake();
    }

    fn take(&self, max: usize) -> Result<Vec<ReceivedMessage>> {
        let (mut inlets, mut taken) = (Vec::new(), Vec::new());
        // Under the lock, so that one which is being removed is not taken for broken.
        for inlet in self.inlets.lock().values() {
            inlet.check().map_err(lost)?;
            inlets.push((inlet.lent(), inlet.waiting_since(), inlet.clone()));
        }
        // The link that has least under way goes first, so that keys run side by side.
        inlets.sort_by_key(|(lent, waiting_since, _)| {
            (waiting_since.is_some(), *lent, *waiting_since)
        });
        let fresh_for = self.message_locks().map(|_| self.settings.visibility_timeout / 10);
        for (place, (lent, _, inlet)) in inlets.iter().enumerate() {
            let window = match self.has_sessions() {
                true => SESSION_CREDIT.saturating_sub(*lent),
                false => max.min(MOST_CREDIT / inlets.len()),
            };
            let share = (max - taken.len()).div_ceil(inlets.len() - place);
            taken.extend(inlet.take(share.min(window), window, fresh_for));
        }
        *self.hungry_at.lock() = (taken.len() < max).then(Instant::now);
        match self.trouble.lock().clone() {
            Some(error) if taken.is_empty() => Err(error),
            _ => Ok(taken),
        }
    }

    /// Calls `act` for each link's messages, and gives its result for each of their handles.
    async fn by_inlet<F>(
        &self,
        handles: &[String],
        act: impl Fn(Arc<Inlet>, Vec<u64>) -> F,
    ) -> Vec<Result<()>>
    where
        F: Future<Output = Result<()>>,
    {
        let (mut messages, mut results) = (BTreeMap::<u64, Vec<u64>>::new(), BTreeMap::new());
        let handles = Vec::from_iter(handles.iter().map(|handle| parse_handle(handle)));
        handles
            .iter()
            .for_each(|(inlet, message)| messages.entry(*inlet).or_default().push(*message));
        for (number, messages) in messages {
            let inlet = self.inlets.lock().get(&number).cloned();
            let inlet = inlet.ok_or_else(|| Error::new(ErrorKind::Conflict, "the link is closed"));
            let acting = async {
                let inlet = inlet?;
                inlet.check().map_err(lost)?;
                act(inlet, messages).await
            };
            results.insert(number, acting.await);
        }
        handles.iter().map(|(inlet, _)| results[inlet].clone()).collect()
    }
}

#[async_trait]
impl QueueSender for Feed {
    async fn put(&self, envelopes: &[Envelope]) -> Vec<Result<()>> {
        self.outlet.put(envelopes).await
    }
}

#[async_trait]
impl Queue for Feed {
    fn most_fetches(&self) -> usize {
        1
    }

    fn fetch_limit(&self) -> usize {
        MOST_CREDIT
    }

    async fn message_count(&self) -> Result<Option<u64>> {
        Ok(Some(self.admin.describe(&self.entity).await?.map_or(0, |facts| facts.messages)))
    }

    async fn fetch(&self, max: usize, _: Duration, wait: Duration) -> Result<Vec<ReceivedMessage>> {
        let deadline = Instant::now() + if wait > LONGEST_WAIT { LONGEST_WAIT / 5 } else { wait };
        loop {
            let taken = self.take(max)?;
            if !taken.is_empty() || timeout_at(deadline, self.arrived.notified()).await.is_err() {
                return Ok(taken);
            }
        }
    }

    /// Loans are only ever ended all together, which `close` does.
    async fn set_visibility(&self, handles: &[String], lease: Duration) -> Vec<Result<()>> {
        let renew = |inlet: Arc<Inlet>, messages: Vec<u64>| async move {
            match self.message_locks().filter(|_| !lease.is_zero()) {
                Some(locks) => locks.renew_messages(&inlet, &messages).await,
                None => Ok(()),
            }
        };
        self.by_inlet(handles, renew).await
    }

    async fn delete(&self, handles: &[String]) -> Vec<Result<()>> {
        let accept = |inlet: Arc<Inlet>, messages: Vec<u64>| async move {
            if let Some(locks) = self.message_locks().filter(|_| self.confirms) {
                locks.complete(&inlet, &messages).await?;
            }
            inlet.accept(&messages);
            Ok(())
        };
        let results = self.by_inlet(handles, accept).await;
        if self.has_sessions() {
            self.wake();
        }
        results
    }

    async fn close(&self) {
        self.closing.cancel();
        join_all(self.inlets().iter().map(|inlet| inlet.close())).await;
    }
}
