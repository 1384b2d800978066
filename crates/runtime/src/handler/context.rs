use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use ferrybus_core::adapter::Lease;
use ferrybus_core::{IntegrationEvent, Message, Topic};

use crate::telemetry::{GroupMetrics, in_current_trace};
use crate::{Bus, Publish};

tokio::task_local! {
    /// The message that this task is handling, unless it is handling a batch.
    pub(crate) static CURRENT: Option<Incoming>;
}

/// Marks a message as caused by the one that this task is handling, if there is one.
pub fn caused_by_current(message: Message) -> Message {
    let message = in_current_trace(message);
    match CURRENT.try_with(Clone::clone) {
        Ok(Some(current)) => message.caused_by(current.message()),
        _ => message,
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
    /// The binary-mode form of a structured CloudEvent.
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
}

impl Incoming {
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

/// What a handler has beside its event: the consumer's state, the message, and a way to publish.
pub struct Context<S = ()> {
    state: Arc<S>,
    incoming: Incoming,
}

impl<S> Context<S> {
    pub(crate) fn new(state: Arc<S>, incoming: Incoming) -> Self {
        Self { state, incoming }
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
        let bus = &self.incoming.received.origin.bus;
        bus.encode(event, |message| self.publish_message(E::TOPIC, message))
    }

    /// Publishes a message of your own making, marked as caused by this one.
    pub fn publish_message(&self, topic: &Topic, message: Message) -> Publish {
        self.incoming
            .received
            .origin
            .bus
            .enqueue(topic, in_current_trace(message).caused_by(self.message()))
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
