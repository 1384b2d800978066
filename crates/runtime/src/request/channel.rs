//! The one channel on which a bus gets its replies, and the requests that wait for them.

use std::sync::{Arc, Once};
use std::time::Duration;

use ferrybus_core::adapter::{Adapter, Listener};
use ferrybus_core::{Error, ErrorKind, Message, Result, Topic};
use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::{Notify, oneshot, watch};
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::TaskTracker;

use super::wire;
use crate::support::{Backoff, close_listener, receive_from, within};

const OPEN_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Default)]
enum State {
    #[default]
    Closed,
    /// With its address.
    Open(Arc<str>),
    /// The last try to open it has failed.
    Failed(Error),
}

struct Shared {
    adapter: Arc<dyn Adapter>,
    /// For a broker with no direct replies.
    topic: Topic,
    state: watch::Sender<State>,
    /// By the request's id.
    waiting: Mutex<HashMap<Vec<u8>, oneshot::Sender<Message>>>,
    wanted: Notify,
    closing: CancellationToken,
}

/// It opens for the first request, and again after a failure for as long as a request waits.
pub(crate) struct ReplyChannel {
    shared: Arc<Shared>,
    tasks: TaskTracker,
    /// The bus's, since a caller's own may end sooner.
    runtime: Handle,
    started: Once,
    _close_on_drop: DropGuard,
}

/// One request's place. Once it is dropped, a reply to that request is ignored.
pub(super) struct Waiter<'a> {
    shared: &'a Shared,
    id: &'a str,
    reply: oneshot::Receiver<Message>,
}

fn closed() -> Error {
    Error::new(ErrorKind::Closed, "the bus is closed")
}

impl ReplyChannel {
    pub fn new(
        adapter: Arc<dyn Adapter>,
        topic: Topic,
        bus_closing: &CancellationToken,
        tasks: TaskTracker,
        runtime: Handle,
    ) -> Self {
        let (closing, (state, waiting, wanted)) = (bus_closing.child_token(), Default::default());
        Self {
            _close_on_drop: closing.clone().drop_guard(),
            shared: Arc::new(Shared { adapter, topic, state, waiting, wanted, closing }),
            tasks,
            runtime,
            started: Once::new(),
        }
    }

    pub(super) fn wait_for<'a>(&'a self, id: &'a str) -> Waiter<'a> {
        self.started
            .call_once(|| drop(self.tasks.spawn_on(self.shared.clone().run(), &self.runtime)));
        let (sender, reply) = oneshot::channel();
        self.shared.waiting.lock().insert(id.into(), sender);
        Waiter { shared: &self.shared, id, reply }
    }

    /// Why it is not open, if a try has failed.
    pub(super) fn problem(&self) -> Option<Error> {
        if let State::Failed(error) = &*self.shared.state.borrow() {
            Some(error.clone())
        } else {
            None
        }
    }
}

impl Waiter<'_> {
    /// Waits until a reply to this address would arrive.
    pub async fn address(&self) -> Result<Arc<str>> {
        let (mut states, mut is_fresh) = (self.shared.state.subscribe(), false);
        loop {
            match &*states.borrow_and_update() {
                State::Open(address) => return Ok(address.clone()),
                State::Failed(error) if is_fresh && !error.is_temporary() => {
                    return Err(error.clone());
                }
                _ => self.shared.wanted.notify_one(),
            }
            let changed = self.shared.closing.run_until_cancelled(states.changed()).await;
            is_fresh = changed.ok_or_else(closed)?.is_ok();
        }
    }

    pub async fn reply(&mut self) -> Result<Message> {
        let reply = self.shared.closing.run_until_cancelled(&mut self.reply).await;
        let unknown = || closed().context("the outcome is unknown");
        reply.and_then(Result::ok).ok_or_else(unknown)
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        self.shared.waiting.lock().remove(self.id.as_bytes());
    }
}

impl Shared {
    async fn run(self: Arc<Self>) {
        let (mut backoff, closing) = (Backoff::default(), &self.closing);
        while let Some(opened) = closing.run_until_cancelled(self.open_when_wanted()).await {
            match opened {
                Ok((address, mut listener)) => {
                    self.state.send_replace(State::Open(address.into()));
                    let ended = closing.run_until_cancelled(self.pass_on(&mut *listener)).await;
                    self.state.send_replace(State::Closed);
                    if let Some(error) = ended {
                        tracing::warn!(%error, "the channel for replies failed, so requests may time out");
                    }
                    close_listener(listener).await;
                    backoff = Backoff::default();
                }
                Err(error) => {
                    let error = error.context("cannot open the channel for replies");
                    self.state.send_replace(State::Failed(error));
                }
            }
            closing.run_until_cancelled(backoff.wait()).await;
        }
    }

    async fn open_when_wanted(&self) -> Result<(String, Box<dyn Listener>)> {
        while self.waiting.lock().is_empty() {
            self.wanted.notified().await;
        }
        let Self { adapter, topic, .. } = self;
        let opening = async {
            if let Some(direct) = adapter.direct_replies() {
                return direct.open().await;
            }
            topic.validate()?;
            adapter.capabilities().check_listeners()?;
            adapter.provision_topic(topic, adapter.provision()).await?;
            Ok((topic.name().to_owned(), adapter.listen(topic).await?))
        };
        within(OPEN_TIMEOUT + adapter.capabilities().provisioning_time, opening).await
    }

    /// A reply that nobody waits for is late, repeated, or another bus's.
    async fn pass_on(&self, listener: &mut dyn Listener) -> Error {
        let correlation = wire::headers(&*self.adapter).correlation;
        loop {
            let replies = match receive_from(listener).await {
                Ok(replies) => replies,
                Err(error) => return error,
            };
            for reply in replies {
                let id = reply.headers().get(correlation);
                if let Some(waiter) = id.and_then(|id| self.waiting.lock().remove(id)) {
                    let _ = waiter.send(reply);
                }
            }
            tokio::task::coop::consume_budget().await;
        }
    }
}
