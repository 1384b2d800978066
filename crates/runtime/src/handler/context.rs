use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use ferrybus_core::adapter::{Lease, Monitor};
use ferrybus_core::{IntegrationEvent, Message, Topic};

use super::extensions::Extensions;
use crate::telemetry::{GroupMetrics, in_current_trace};
use crate::{Bus, Publish};

tokio::task_local! {
    /// The message that this task is handling, unless it is handling a batch.
    pub(crate) static CURRENT: Option<Incoming>;
}

pub(crate) fn current() -> Option<Incoming> {
    CURRENT.try_with(Clone::clone).ok().flatten()
}

/// Marks a message as caused by the one that this task is handling, if there is one.
pub fn caused_by_current(message: Message) -> Message {
    let message = in_current_trace(message);
    match current() {
        Some(current) => message.caused_by(current.message()),
        None => message,
    }
}

/// One topic of one consumer.
pub(crate) struct Origin {
    pub bus: Bus,
    pub group: String,
    pub topic: Topic,
    /// The topic's place in the subscription.
    pub index: usize,
    pub metrics: GroupMetrics,
    pub handler_timeout: Duration,
}

pub(crate) struct Received {
    pub origin: Arc<Origin>,
    pub lease: Lease,
    pub original: Message,
    pub position: Option<u64>,
    /// What the payload codecs made of it, for a raw handler.
    pub decoded: Option<Box<Message>>,
    /// The message as a typed handler sees it: decoded, and out of its format's envelope.
    pub unwrapped: Option<Box<Message>>,
}

impl Drop for Received {
    fn drop(&mut self) {
        self.origin.metrics.in_flight.decrement(1);
    }
}

/// One attempt at a message.
#[derive(Clone)]
pub struct Incoming {
    pub(crate) received: Arc<Received>,
    pub(crate) attempt: u32,
    extensions: Extensions,
}

impl Incoming {
    pub(crate) fn new(received: Arc<Received>, attempt: u32) -> Self {
        Self { received, attempt, extensions: Extensions::default() }
    }

    /// Attaches a value, which the handler reads with [`Context::extension`]. It replaces an earlier
    /// value of the same type, and lasts for this attempt.
    pub fn insert_extension<T: Send + Sync + 'static>(&mut self, value: T) {
        self.extensions.insert(value);
    }

    /// The value of this type that an outer layer has attached.
    pub fn extension<T: 'static>(&self) -> Option<&T> {
        self.extensions.get()
    }

    /// The message, with its id, key and headers.
    pub fn message(&self) -> &Message {
        self.received.unwrapped.as_deref().unwrap_or(&self.received.original)
    }

    /// The topic that it was published to.
    pub fn topic(&self) -> &Topic {
        &self.received.origin.topic
    }

    /// The group that is handling it.
    pub fn group(&self) -> &str {
        &self.received.origin.group
    }

    /// Which attempt this is, from 1.
    pub fn attempt(&self) -> u32 {
        self.attempt
    }
}

impl fmt::Debug for Incoming {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Incoming")
            .field("topic", &self.topic().name())
            .field("group", &self.group())
            .field("id", &self.message().id())
            .field("attempt", &self.attempt)
            .finish()
    }
}

/// A context with no consumer behind it, for the testkit. `prepare` stands for the middleware.
pub fn context_for_test<S>(
    bus: &Bus,
    topic: &Topic,
    message: Message,
    attempt: u32,
    state: S,
    prepare: impl FnOnce(&mut Incoming),
) -> Context<S> {
    let (group, handler_timeout) = ("test".to_owned(), Duration::from_secs(300));
    let metrics = GroupMetrics::new(bus.capabilities().system, topic.name(), &group);
    metrics.in_flight.increment(1);
    let origin = Origin {
        bus: bus.clone(),
        group,
        topic: topic.clone(),
        index: 0,
        metrics,
        handler_timeout,
    };
    let received = Received {
        origin: Arc::new(origin),
        lease: Monitor::new(drop).lease(),
        original: message,
        position: None,
        decoded: None,
        unwrapped: None,
    };
    let mut incoming = Incoming::new(Arc::new(received), attempt);
    prepare(&mut incoming);
    Context::new(Arc::new(state), incoming)
}

/// What a handler has beside its event: the consumer's state, the message, and a way to publish.
///
/// ```
/// use ferrybus::{Context, HandlerResult, Message, Topic};
///
/// const RECEIPTS: Topic = Topic::unordered("receipts");
///
/// struct Shop {
///     name: String,
/// }
///
/// async fn thank(order: Message, cx: Context<Shop>) -> HandlerResult {
///     println!("attempt {} at {:?}", cx.attempt(), order.id());
///     let receipt = Message::new(format!("Thank you, from {}", cx.state().name));
///     Ok(cx.publish_message(&RECEIPTS, receipt).await?)
/// }
/// ```
pub struct Context<S = ()> {
    state: Arc<S>,
    incoming: Incoming,
}

impl<S> Context<S> {
    pub(crate) fn new(state: Arc<S>, incoming: Incoming) -> Self {
        Self { state, incoming }
    }

    pub(crate) fn incoming(&self) -> &Incoming {
        &self.incoming
    }

    pub(crate) fn bus(&self) -> &Bus {
        &self.incoming.received.origin.bus
    }

    /// What was given to [`Consumer::state`](crate::Consumer::state).
    pub fn state(&self) -> &S {
        &self.state
    }

    /// The message, with its id, key and headers.
    pub fn message(&self) -> &Message {
        self.incoming.message()
    }

    /// The topic that it was published to.
    pub fn topic(&self) -> &Topic {
        self.incoming.topic()
    }

    /// The group that is handling it.
    pub fn group(&self) -> &str {
        self.incoming.group()
    }

    /// Which attempt this is, from 1.
    pub fn attempt(&self) -> u32 {
        self.incoming.attempt
    }

    /// The value of this type that [middleware](crate::middleware) has attached to the message.
    pub fn extension<T: 'static>(&self) -> Option<&T> {
        self.incoming.extension()
    }

    /// How long each attempt may take: its consumer's [`handler_timeout`](crate::Consumer::handler_timeout).
    pub fn handler_timeout(&self) -> Duration {
        self.incoming.received.origin.handler_timeout
    }

    /// Tells the message from equal ones in its topic, and is the same when it is delivered again.
    /// A retry or a replay may have another. RabbitMQ returns none.
    pub fn position(&self) -> Option<u64> {
        self.incoming.received.position
    }

    /// Publishes an event as [`Bus::publish`] does, marked as caused by this message. That holds
    /// in a task that the handler spawned, too.
    pub fn publish<E: IntegrationEvent>(&self, event: &E) -> Publish {
        self.publish_to(E::TOPIC, event)
    }

    /// As [`publish`](Self::publish), to another topic than the event's own.
    pub fn publish_to<E: IntegrationEvent>(&self, topic: &Topic, event: &E) -> Publish {
        self.bus().encode(topic, event, |message| self.publish_message(topic, message))
    }

    /// Publishes a message of your own making, marked as caused by this one.
    pub fn publish_message(&self, topic: &Topic, message: Message) -> Publish {
        let cause = self.message();
        self.bus().enqueue(topic, in_current_trace(message).caused_by(cause), Some(cause))
    }
}

impl<S> Clone for Context<S> {
    fn clone(&self) -> Self {
        Self::new(self.state.clone(), self.incoming.clone())
    }
}

impl<S> fmt::Debug for Context<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Context").field(&self.incoming).finish()
    }
}
