//! One receiving link, and the messages that it has not settled.

use std::collections::{BTreeMap, VecDeque};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use fe2o3_amqp::Receiver;
use fe2o3_amqp::link::RecvError;
use fe2o3_amqp::link::delivery::DeliveryInfo;
use fe2o3_amqp::types::messaging::Body;
use fe2o3_amqp::types::primitives::Value;
use ferrybus_adapter_kit::ReceivedMessage;
use ferrybus_core::{Error, ErrorKind, Result};
use futures_util::FutureExt;
use futures_util::future::Fuse;
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::connection::Attached;
use crate::errors::{Cause, broken, in_time, unavailable};
use crate::wire;

/// Service Bus keeps a lock after its link has gone, so a closing link waits for transfers that
/// were on their way.
const LAST_TRANSFERS: Duration = Duration::from_millis(100);

enum Command {
    /// Have up to this many waiting or on their way.
    Want(usize),
    Accept(Vec<DeliveryInfo>),
    Release(Vec<DeliveryInfo>),
    Close,
}

struct State {
    waiting: VecDeque<(u64, Instant, ReceivedMessage)>,
    /// Those that wait, and those that have been taken.
    unsettled: BTreeMap<u64, DeliveryInfo>,
    /// Nothing more is taken or asked for.
    is_paused: bool,
    /// When a message last came or was accepted.
    active_at: Option<Instant>,
    failure: Option<Error>,
}

/// Dropping it closes the link.
pub(crate) struct LinkReceiver {
    pub number: u64,
    pub name: String,
    state: Arc<Mutex<State>>,
    commands: mpsc::UnboundedSender<Command>,
    closed: CancellationToken,
}

/// The link's number and the message's.
pub(crate) fn parse_handle(handle: &str) -> (u64, u64) {
    let (link, message) = handle.split_once(':').unwrap_or_default();
    (link.parse().unwrap_or(0), message.parse().unwrap_or(0))
}

impl LinkReceiver {
    /// `arrived` is told of each message, and of a failure. With `settling`, the first message comes
    /// alone, and the next no sooner than that.
    pub fn start(
        receiver: Attached<Receiver>,
        arrived: Arc<Notify>,
        settling: Option<Duration>,
    ) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        let (waiting, unsettled) = Default::default();
        let state = State { waiting, unsettled, is_paused: false, active_at: None, failure: None };
        let (commands, inbox) = mpsc::unbounded_channel();
        let link = Self {
            number: NEXT.fetch_add(1, Ordering::Relaxed),
            name: receiver.link.name().to_owned(),
            state: Arc::new(state.into()),
            closed: CancellationToken::new(),
            commands,
        };
        let (pump, done) = (
            Pump {
                receiver,
                link_number: link.number,
                state: link.state.clone(),
                arrived,
                settling,
            },
            link.closed.clone().drop_guard(),
        );
        tokio::spawn(async move {
            pump.run(inbox).await;
            drop(done);
        });
        link
    }

    fn command(&self, command: Command) {
        // If the pump has ended, `check` says why.
        drop(self.commands.send(command));
    }

    /// Fails if the link has.
    pub fn check(&self) -> Result<()> {
        self.state.lock().failure.clone().map_or(Ok(()), Err)
    }

    /// The link stays open, and so keeps its messages in flight until the handlers have been cancelled.
    pub fn fail(&self, error: Error) {
        self.state.lock().failure.get_or_insert(error);
    }

    /// Takes up to `max`, and asks the broker for enough to have `window` more. Any that have waited
    /// for longer than `fresh_for` go back instead.
    pub fn take(
        &self,
        max: usize,
        window: usize,
        fresh_for: Option<Duration>,
    ) -> Vec<ReceivedMessage> {
        let mut state = self.state.lock();
        if state.is_paused || state.failure.is_some() {
            return Vec::new();
        }
        let mut stale = Vec::new();
        while let Some((number, ..)) = state
            .waiting
            .pop_front_if(|first| fresh_for.is_some_and(|most| first.1.elapsed() > most))
        {
            stale.extend(state.unsettled.remove(&number));
        }
        if !stale.is_empty() {
            self.command(Command::Release(stale));
        }
        let count = max.min(state.waiting.len());
        let taken = Vec::from_iter(state.waiting.drain(..count).map(|waiting| waiting.2));
        // A lock runs while its message waits here, so none is fetched ahead.
        self.command(Command::Want(if fresh_for.is_some() {
            window.saturating_sub(count)
        } else {
            window
        }));
        taken
    }

    pub fn accept(&self, messages: &[u64]) {
        let mut state = self.state.lock();
        state.active_at = Some(Instant::now());
        let deliveries = messages.iter().filter_map(|number| state.unsettled.remove(number));
        self.command(Command::Accept(deliveries.collect()));
    }

    /// The delivery tags of those that are still unsettled.
    pub fn tags(&self, messages: &[u64]) -> Vec<Vec<u8>> {
        let state = self.state.lock();
        let deliveries = messages.iter().filter_map(|number| state.unsettled.get(number));
        deliveries.map(|delivery| delivery.delivery_tag().to_vec()).collect()
    }

    /// How many have been taken and not accepted.
    pub fn in_flight(&self) -> usize {
        let state = self.state.lock();
        state.unsettled.len().saturating_sub(state.waiting.len())
    }

    /// When the oldest message that has not been taken came.
    pub fn waiting_since(&self) -> Option<Instant> {
        self.state.lock().waiting.front().map(|first| first.1)
    }

    pub fn set_paused(&self, is_paused: bool) {
        self.state.lock().is_paused = is_paused;
    }

    /// Pauses it if nothing is unsettled, and `is_done` agrees. That is given the time since its last message.
    pub fn pause_if_idle(&self, is_done: impl FnOnce(Option<Duration>) -> bool) -> bool {
        let mut state = self.state.lock();
        state.is_paused |=
            state.unsettled.is_empty() && is_done(state.active_at.map(|at| at.elapsed()));
        state.is_paused
    }

    /// Gives back all that is unsettled.
    pub async fn close(&self) {
        self.set_paused(true);
        self.command(Command::Close);
        self.closed.cancelled().await;
    }
}

struct Pump {
    receiver: Attached<Receiver>,
    link_number: u64,
    state: Arc<Mutex<State>>,
    arrived: Arc<Notify>,
    settling: Option<Duration>,
}

impl Pump {
    async fn run(mut self, commands: mpsc::UnboundedReceiver<Command>) {
        let failure = self.serve(commands).await.err();
        self.state
            .lock()
            .failure
            .get_or_insert(failure.unwrap_or_else(|| unavailable("the link is closed")));
        self.arrived.notify_one();
        if let Err(error) = in_time(self.close()).await {
            tracing::debug!(%error, "a link did not close cleanly");
        }
    }

    async fn serve(&mut self, mut commands: mpsc::UnboundedReceiver<Command>) -> Result<()> {
        let (link, mut count, mut credit) = (&mut self.receiver.link, 0, 0_usize);
        let mut most = if self.settling.is_some() { 1 } else { usize::MAX };
        let mut settled = pin!(Fuse::terminated());
        loop {
            tokio::select! {
                biased;
                command = commands.recv() => match command.unwrap_or(Command::Close) {
                    Command::Want(window) => {
                        let room = window.min(most).saturating_sub(self.state.lock().waiting.len());
                        // Credit is never lowered: the client fails a transfer that was already on its way.
                        if room > credit + credit / 4 {
                            credit = room;
                            link.set_credit(room as u32).await.map_err(broken)?;
                        }
                    }
                    Command::Accept(deliveries) => link.accept_all(deliveries).await.map_err(broken)?,
                    Command::Release(deliveries) => link.release_all(deliveries).await.map_err(broken)?,
                    Command::Close => return Ok(()),
                },
                () = &mut settled => {
                    most = usize::MAX;
                    self.arrived.notify_one();
                }
                delivery = link.recv::<Body<Value>>() => {
                    if let Some(settling) = self.settling.take() {
                        most = 0;
                        settled.set(sleep(settling).fuse());
                    }
                    let (delivery, message) = delivery.map_err(unreadable)?.into_parts();
                    (count, credit) = (count + 1, credit.saturating_sub(1));
                    let fetched = wire::decode(message, format!("{}:{count}", self.link_number));
                    let (mut state, now) = (self.state.lock(), Instant::now());
                    state.unsettled.insert(count, delivery);
                    state.waiting.push_back((count, now, fetched));
                    state.active_at = Some(now);
                    self.arrived.notify_one();
                }
            }
        }
    }

    /// The session is dropped and not ended, since the client spins while it waits for an end.
    async fn close(self) -> Result<()> {
        let Attached { mut link, session: _session, connection } = self.receiver;
        // Artemis takes everything back, in order, when the link closes. It may answer a drain after
        // the session has gone, over which the client closes the whole connection.
        if connection.transport.is_service_bus {
            let mut unsettled =
                Vec::from_iter(std::mem::take(&mut self.state.lock().unsettled).into_values());
            // With no credit left, what is released does not come straight back.
            link.drain().await.map_err(broken)?;
            while let Ok(Ok(delivery)) = timeout(LAST_TRANSFERS, link.recv::<Body<Value>>()).await {
                unsettled.push(delivery.into_parts().0);
            }
            link.release_all(unsettled).await.map_err(broken)?;
        }
        link.close().await.map_err(broken)
    }
}

fn unreadable(cause: RecvError) -> Error {
    match cause {
        RecvError::MessageDecode(_) => Error::new(
            ErrorKind::Format,
            format!("a message is not valid AMQP, and stays in its queue: {cause}"),
        )
        .with_source(cause),
        _ => cause.into_error(),
    }
}
