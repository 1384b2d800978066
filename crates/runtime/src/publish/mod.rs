//! Publishing: checks at the call, then one task for each topic.

mod attempt;
mod checks;
mod encoding;
mod queue;
mod refusals;
mod state;
mod topic;

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use ferrybus_core::adapter::{Adapter, Capabilities};
use ferrybus_core::{Error, ErrorKind, Message, Result, Topic};
use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot};
use tokio::task::coop;
use tokio::time::Instant;
use tokio_util::task::TaskTracker;

pub(crate) use self::attempt::MayBeStored;
use self::checks::check_to_send;
pub(crate) use self::checks::{check_headers, check_key, check_message, check_size, publishing_to};
use self::refusals::Refusals;
use self::state::Caller;
use self::topic::{Arrivals, Reply, TopicPublisher, TopicStatus};
use crate::codecs::Encoding;

/// How many bytes may wait for one topic.
const QUEUE_BYTES: usize = 512 << 20;
/// Callers that wait for room stop here, which leaves the rest to those that cannot wait.
const ROOM_BYTES: usize = 32 << 20;

/// A message on its way to the broker. It returns `Ok` once the broker has stored the message.
#[derive(Debug)]
#[must_use = "only the result tells whether the message was stored"]
pub struct Publish(Stage);

#[derive(Debug)]
enum Stage {
    Queued(oneshot::Receiver<Result<()>>),
    /// While this lasts, the key's later messages fail too.
    Refused(Arc<Error>),
    Reported(Error),
}

impl Publish {
    /// Reports a refusal at the call at once.
    pub(crate) fn unless_refused(mut self) -> Result<Self> {
        self.take_refusal().map_or(Ok(self), Err)
    }

    fn take_refusal(&mut self) -> Option<Error> {
        let error = match &self.0 {
            Stage::Queued(_) => return None,
            Stage::Refused(error) => Error::clone(error),
            Stage::Reported(error) => error.clone(),
        };
        self.0 = Stage::Reported(error.clone());
        Some(error)
    }
}

impl Future for Publish {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let abandoned =
            |_| Err(Error::new(ErrorKind::Closed, "the publisher stopped; the outcome is unknown"));
        match &mut self.0 {
            Stage::Queued(reply) => Pin::new(reply).poll(cx).map(|it| it.unwrap_or_else(abandoned)),
            _ => Poll::Ready(self.take_refusal().map_or(Ok(()), Err)),
        }
    }
}

/// The way to a topic's task.
struct SenderHandle {
    queue: mpsc::UnboundedSender<(Message, Caller<Reply>, Option<Encoding>)>,
    status: Arc<TopicStatus>,
    refusals: Refusals,
}

/// Unordered topics and ordered ones, by name. `None` once the bus is closed.
type Handles = Option<[HashMap<String, SenderHandle>; 2]>;

pub(crate) struct Publisher {
    adapter: Arc<dyn Adapter>,
    capabilities: Capabilities,
    handles: Arc<Mutex<Handles>>,
    tasks: TaskTracker,
    runtime: Handle,
}

fn closed() -> Error {
    Error::new(ErrorKind::Closed, "the bus is closed")
}

impl Publisher {
    pub fn new(adapter: Arc<dyn Adapter>) -> Self {
        Self {
            capabilities: adapter.capabilities(),
            adapter,
            handles: Arc::new(Mutex::new(Some(Default::default()))),
            tasks: TaskTracker::new(),
            runtime: Handle::current(),
        }
    }

    pub fn enqueue(
        &self,
        topic: &Topic,
        message: Message,
        encoding: Option<Encoding>,
        timeout: Duration,
    ) -> Publish {
        // A codec may make a message smaller, so the size of its result is checked instead.
        let checked = check_key(topic, &message).and_then(|()| match encoding {
            Some(_) => check_headers(&message, &self.capabilities),
            None => check_to_send(&message, &self.capabilities),
        });
        let (reply, result) = oneshot::channel();
        let since = Instant::now();
        let queued = self.with_handle(topic, |handle| {
            let checked = checked.and_then(|()| check_room(&handle.status));
            if let Err(error) = checked {
                return Ok(handle.refuse(topic, message.key().cloned(), error, since + timeout));
            }
            handle.refusals.check(message.key(), since)?;
            handle.status.queued_bytes.fetch_add(message.size(), Ordering::Relaxed);
            handle
                .queue
                .send((message, Caller { reply, since, timeout }, encoding))
                .map_err(|_| closed())?;
            Ok(Publish(Stage::Queued(result)))
        });
        queued.unwrap_or_else(|error| Publish(Stage::Reported(publishing_to(topic, error))))
    }

    /// Fails a publish whose message could not be made.
    pub fn refuse(
        &self,
        topic: &Topic,
        key: Option<Bytes>,
        error: Error,
        timeout: Duration,
    ) -> Publish {
        let expires = Instant::now() + timeout;
        self.with_handle(topic, |handle| Ok(handle.refuse(topic, key, error, expires)))
            .unwrap_or_else(|error| Publish(Stage::Reported(publishing_to(topic, error))))
    }

    /// Calls `enqueue` once the topic has room, and in the order in which callers began to wait.
    pub async fn when_ready(
        &self,
        topic: &Topic,
        key: Option<Bytes>,
        enqueue: impl FnOnce() -> Publish,
    ) -> Result<Publish> {
        let status = self.with_handle(topic, |handle| Ok(handle.status.clone()));
        let status = status.map_err(|error| publishing_to(topic, error))?;
        let failure = key.filter(|_| topic.is_ordered()).map(|key| status.waiters.lock().add(&key));
        // A task that is out of budget would otherwise lose its place in the line.
        let _turn = coop::unconstrained(status.turn.lock()).await;
        loop {
            let drained = status.drained.notified();
            let has_room = status.queued_bytes.load(Ordering::Acquire) < ROOM_BYTES;
            if let Some(error) = failure.as_ref().and_then(|failure| failure.get()) {
                return Err(publishing_to(topic, error.clone()));
            } else if has_room {
                return enqueue().unless_refused();
            }
            drained.await;
        }
    }

    /// Starts the topic's task, if it has none.
    fn with_handle<T>(
        &self,
        topic: &Topic,
        work: impl FnOnce(&mut SenderHandle) -> Result<T>,
    ) -> Result<T> {
        let mut handles = self.handles.lock();
        let handles = &mut handles.as_mut().ok_or_else(closed)?[usize::from(topic.is_ordered())];
        match handles.get_mut(topic.name()).filter(|handle| !handle.queue.is_closed()) {
            Some(handle) => work(handle),
            None => work(
                handles.entry(topic.name().to_owned()).insert_entry(self.start(topic)?).into_mut(),
            ),
        }
    }

    fn start(&self, topic: &Topic) -> Result<SenderHandle> {
        topic.validate()?;
        let ((queue, arrivals), status) =
            (mpsc::unbounded_channel(), Arc::<TopicStatus>::default());
        let task = TopicPublisher::new(self.adapter.clone(), topic.clone(), status.clone());
        let (handles, topic) = (Arc::downgrade(&self.handles), topic.clone());
        let retire = move |arrivals: &Arrivals| {
            // Messages are queued under this lock, so none can come between the look and the removal.
            if let Some(handles) = handles.upgrade()
                && let Some(handles) = &mut *handles.lock()
                && arrivals.is_empty()
                && !arrivals.is_closed()
            {
                handles[usize::from(topic.is_ordered())].remove(topic.name());
            }
        };
        self.tasks.spawn_on(task.run(arrivals, retire), &self.runtime);
        Ok(SenderHandle { queue, status, refusals: Refusals::default() })
    }

    /// For health.
    pub fn problems(&self) -> Vec<String> {
        let handles = self.handles.lock();
        let all = handles.iter().flatten().flat_map(HashMap::values);
        all.filter_map(|handle| handle.status.panic.lock().as_ref().map(Error::to_string)).collect()
    }

    pub fn is_closed(&self) -> bool {
        self.tasks.is_closed()
    }

    pub async fn close(&self) {
        self.handles.lock().take();
        self.tasks.close();
        self.tasks.wait().await;
    }
}

impl SenderHandle {
    fn refuse(
        &mut self,
        topic: &Topic,
        key: Option<Bytes>,
        error: Error,
        expires: Instant,
    ) -> Publish {
        let error = Arc::new(publishing_to(topic, error));
        if let Some(key) = key.filter(|_| topic.is_ordered()) {
            self.refusals.add(key, &error, expires);
        }
        Publish(Stage::Refused(error))
    }
}

fn check_room(status: &TopicStatus) -> Result<()> {
    if status.queued_bytes.load(Ordering::Relaxed) < QUEUE_BYTES {
        return Ok(());
    }
    let advice = "await earlier publishes first, or use `publish_when_ready`";
    let text = format!("{} MiB are already waiting; {advice}", QUEUE_BYTES >> 20);
    Err(Error::new(ErrorKind::Overloaded, text))
}
