//! Publishing: checks at the call, then one lane for each topic.

mod attempt;
mod lane;
mod queue;

use std::pin::Pin;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::time::Duration;

use ferrybus_core::adapter::{Adapter, Capabilities};
use ferrybus_core::{Error, ErrorKind, Message, Result, Topic};
use foldhash::HashMap;
use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;
use tokio_util::task::TaskTracker;

use crate::support::lock;

/// How many bytes may wait for one topic.
const QUEUE_BYTES: usize = 512 << 20;
const MAX_HEADER_NAME: usize = 255;

/// A message on its way to the broker. It gives `Ok` once the broker has stored the message.
#[derive(Debug)]
#[must_use = "only the result tells whether the message was stored"]
pub struct Publish(Result<oneshot::Receiver<Result<()>>>);

impl Publish {
    pub(crate) fn refused(error: Error) -> Self {
        Self(Err(error))
    }
}

impl Future for Publish {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let abandoned =
            |_| Err(Error::new(ErrorKind::Closed, "the publisher stopped; the outcome is unknown"));
        match &mut self.0 {
            Ok(reply) => Pin::new(reply).poll(cx).map(|result| result.unwrap_or_else(abandoned)),
            Err(error) => Poll::Ready(Err(error.clone())),
        }
    }
}

/// Who waits for a message's result, and since when.
struct Caller {
    reply: oneshot::Sender<Result<()>>,
    since: Instant,
    timeout: Duration,
}

struct Entrance {
    queue: mpsc::UnboundedSender<(Message, Caller)>,
    queued_bytes: Arc<AtomicUsize>,
}

pub(crate) struct Publisher {
    adapter: Arc<dyn Adapter>,
    capabilities: Capabilities,
    /// Unordered lanes and ordered ones, by topic. `None` once closed.
    lanes: Mutex<Option<[HashMap<String, Entrance>; 2]>>,
    tasks: TaskTracker,
    runtime: Handle,
}

impl Publisher {
    pub fn new(adapter: Arc<dyn Adapter>) -> Self {
        Self {
            capabilities: adapter.capabilities(),
            adapter,
            lanes: Mutex::new(Some(Default::default())),
            tasks: TaskTracker::new(),
            runtime: Handle::current(),
        }
    }

    pub fn enqueue(&self, topic: &Topic, message: Message, timeout: Duration) -> Publish {
        Publish(
            self.try_enqueue(topic, message, timeout).map_err(|error| publishing_to(topic, error)),
        )
    }

    fn try_enqueue(
        &self,
        topic: &Topic,
        message: Message,
        timeout: Duration,
    ) -> Result<oneshot::Receiver<Result<()>>> {
        check_key(topic, &message)?;
        check_message(&message, &self.capabilities)?;
        let (reply, result) = oneshot::channel();
        let caller = Caller { reply, since: Instant::now(), timeout };
        let closed = || Error::new(ErrorKind::Closed, "the bus is closed");

        let mut lanes = lock(&self.lanes);
        let lanes = &mut lanes.as_mut().ok_or_else(closed)?[usize::from(topic.is_ordered())];
        let lane = match lanes.get(topic.name()) {
            Some(lane) => lane,
            None => lanes.entry(topic.name().to_owned()).or_insert(self.open_lane(topic)?),
        };
        if lane.queued_bytes.load(Ordering::Relaxed) >= QUEUE_BYTES {
            let text = format!(
                "{} MiB are already waiting; await earlier publishes first",
                QUEUE_BYTES >> 20
            );
            return Err(Error::new(ErrorKind::Overloaded, text));
        }
        lane.queued_bytes.fetch_add(message.size(), Ordering::Relaxed);
        lane.queue.send((message, caller)).map_err(|_| closed())?;
        Ok(result)
    }

    fn open_lane(&self, topic: &Topic) -> Result<Entrance> {
        topic.validate()?;
        let (queue, arrivals) = mpsc::unbounded_channel();
        let queued_bytes = Arc::<AtomicUsize>::default();
        let lane = lane::Lane::new(self.adapter.clone(), topic.clone(), queued_bytes.clone());
        self.tasks.spawn_on(lane.run(arrivals), &self.runtime);
        Ok(Entrance { queue, queued_bytes })
    }

    pub fn is_closed(&self) -> bool {
        self.tasks.is_closed()
    }

    pub async fn close(&self) {
        lock(&self.lanes).take();
        self.tasks.close();
        self.tasks.wait().await;
    }
}

pub(crate) fn publishing_to(topic: &Topic, error: Error) -> Error {
    error.context(format_args!("cannot publish to `{}`", topic.name().escape_debug()))
}

pub(crate) fn too_large(what: &str, size: usize, limit: usize) -> Error {
    Error::new(
        ErrorKind::TooLarge,
        format!("{what} too large: {size} bytes, and the limit is {limit} bytes"),
    )
}

pub(crate) fn check_key(topic: &Topic, message: &Message) -> Result<()> {
    if topic.is_ordered() && message.key().is_none() {
        return Err(Error::new(
            ErrorKind::InvalidMessage,
            "the topic is ordered, so a message needs a key",
        ));
    }
    Ok(())
}

pub(crate) fn check_size(message: &Message, limits: &Capabilities) -> Result<()> {
    if message.size() > limits.max_message_bytes {
        return Err(too_large("the message is", message.size(), limits.max_message_bytes));
    }
    Ok(())
}

pub(crate) fn check_message(message: &Message, limits: &Capabilities) -> Result<()> {
    check_size(message, limits)?;
    let metadata = message.size() - message.body().len();
    if metadata > limits.max_header_bytes {
        return Err(too_large("the key and headers are", metadata, limits.max_header_bytes));
    }
    for (name, _) in message.headers().iter() {
        let problem = if name.is_empty() || name.len() > MAX_HEADER_NAME || name.contains('\0') {
            format!("must have 1 to {MAX_HEADER_NAME} bytes, and no NUL")
        } else if name.starts_with("ferrybus-") {
            "starts with `ferrybus-`, which is reserved".to_owned()
        } else {
            continue;
        };
        let shown: String = name.chars().take(40).collect();
        return Err(Error::new(
            ErrorKind::InvalidMessage,
            format!("the header name {shown:?} {problem}"),
        ));
    }
    Ok(())
}
