//! A definition with its types forgotten. Its functions take the saga's data as JSON.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use ferrybus_core::{BoxError, Message, RetryPolicy, Topic};
use ferrybus_runtime::{Consumer, Context, HandlerResult};
use futures_util::future::BoxFuture;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::saga::Command;

/// Computes something from the data.
pub(crate) type Ask<T> = Box<dyn Fn(&str) -> Result<T, BoxError> + Send + Sync>;
/// From the data and a reply or an event to the new data.
pub(crate) type Absorb = Box<dyn Fn(&str, &[u8]) -> Result<String, BoxError> + Send + Sync>;
pub(crate) type Deadline = Ask<Due>;
type KeyOfEvent = Box<dyn Fn(&[u8]) -> Result<String, BoxError> + Send + Sync>;
/// An event's type and version.
pub(crate) type EventType = (&'static str, u32);
type Keep =
    dyn Fn(EventType, Context<EventSink>) -> BoxFuture<'static, HandlerResult> + Send + Sync;

/// Stores an event for the waits of a saga.
pub(crate) struct EventSink(pub Arc<Keep>);

pub(crate) fn read<T: DeserializeOwned>(what: &str, json: &[u8]) -> Result<T, BoxError> {
    serde_json::from_slice(json).map_err(|cause| format!("cannot read {what}: {cause}").into())
}

pub(crate) fn ask<D: DeserializeOwned, T>(
    compute: impl Fn(&D) -> T + Send + Sync + 'static,
) -> Ask<T> {
    Box::new(move |data| Ok(compute(&read("the data", data.as_bytes())?)))
}

pub(crate) fn absorb<D: Serialize + DeserializeOwned, R>(
    decode: impl Fn(&[u8]) -> Result<R, BoxError> + Send + Sync + 'static,
    change: impl Fn(&mut D, R) + Send + Sync + 'static,
) -> Absorb {
    Box::new(move |data, news| {
        let mut data = read("the data", data.as_bytes())?;
        change(&mut data, decode(news)?);
        Ok(serde_json::to_string(&data)?)
    })
}

pub(crate) fn change_data<D: Serialize + DeserializeOwned>(
    change: impl Fn(&mut D) + Send + Sync + 'static,
) -> Ask<String> {
    let absorb = absorb(|_| Ok(()), move |data, ()| change(data));
    Box::new(move |data| absorb(data, &[]))
}

/// A [`Saga`](crate::saga::Saga).
pub(crate) struct Plan {
    pub name: &'static str,
    pub version: u32,
    /// In order. A branch is followed by the steps of its first arm, and then by those of its second.
    pub steps: Vec<PlannedStep>,
    /// More than one is refused when it is built.
    pub if_aborted: Vec<Sending>,
    pub on_cancelled: Option<Ask<String>>,
    pub timeout: Duration,
    pub retry: RetryPolicy,
}

impl Plan {
    pub fn awaited(&self) -> impl Iterator<Item = &Awaited> {
        self.steps.iter().filter_map(|step| step.waiting()?.event.as_ref())
    }
}

/// A command, and how it is made from the data.
pub(crate) struct Sending {
    /// Its type on the wire.
    pub name: &'static str,
    pub topic: &'static Topic,
    pub make: Ask<Message>,
}

impl Sending {
    pub fn new<D: DeserializeOwned, C: Command>(
        make: impl Fn(&D) -> C + Send + Sync + 'static,
    ) -> Self {
        let make = ask(move |data| Message::from_event(&make(data)));
        Self { name: C::NAME, topic: C::TOPIC, make: Box::new(move |data| Ok(make(data)??)) }
    }
}

/// When an instance is next looked at.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Due {
    In(Duration),
    At(SystemTime),
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum OnTimeout {
    #[default]
    Abort,
    Continue,
    Park,
}

/// The event of a wait.
pub(crate) struct Awaited {
    pub name: &'static str,
    pub version: u32,
    pub topic: &'static Topic,
    pub key_of_data: Ask<String>,
    pub key_of_event: KeyOfEvent,
    pub on_event: Option<Absorb>,
    /// Adds its handler, which needs its type.
    pub subscribe: fn(Consumer<EventSink>) -> Consumer<EventSink>,
}

impl Awaited {
    /// As the tables have it.
    pub fn stored_type(&self) -> String {
        format!("{}@{}", self.name, self.version)
    }
}

#[derive(Default)]
pub(crate) struct Waiting {
    pub event: Option<Awaited>,
    /// Any other number than one is refused when the saga is built.
    pub deadlines: Vec<Deadline>,
    pub ending: OnTimeout,
    pub on_timeout: Option<Ask<String>>,
}

pub(crate) enum Action {
    Send(Sending),
    Wait(Waiting),
    /// With the number of steps in each arm, those of inner branches included.
    Branch {
        decide: Ask<bool>,
        yes: usize,
        no: usize,
    },
    Abort,
}

/// Where a step stands in its saga.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Kind {
    /// Before the pivot.
    Reversible,
    /// The point of no return.
    Pivot,
    /// After the pivot.
    RetryOnly,
}

pub(crate) enum Remedy {
    Compensate(Sending),
    Correct(Sending),
    NoneNeeded,
}

pub(crate) struct PlannedStep {
    pub name: &'static str,
    pub kind: Kind,
    pub action: Action,
    /// More than one is refused when the saga is built.
    pub remedies: Vec<Remedy>,
    pub on_done: Option<Absorb>,
    pub on_refused: Option<Absorb>,
    pub timeout: Option<Duration>,
    pub retry: Option<RetryPolicy>,
}

impl PlannedStep {
    pub fn new(name: &'static str, action: Action) -> Self {
        let (remedies, on_done, on_refused, timeout, retry) = Default::default();
        Self { name, kind: Kind::Reversible, action, remedies, on_done, on_refused, timeout, retry }
    }

    pub fn command(&self) -> Option<&Sending> {
        if let Action::Send(sending) = &self.action { Some(sending) } else { None }
    }

    pub fn waiting(&self) -> Option<&Waiting> {
        if let Action::Wait(waiting) = &self.action { Some(waiting) } else { None }
    }

    /// Its compensation or its corrective action.
    pub fn remedy(&self) -> Option<&Sending> {
        match self.remedies.first()? {
            Remedy::Compensate(sending) | Remedy::Correct(sending) => Some(sending),
            Remedy::NoneNeeded => None,
        }
    }

    /// Another service's remedy cannot look up what happened.
    pub fn has_remedy_elsewhere(&self) -> bool {
        let both = self.command().zip(self.remedy());
        both.is_some_and(|(command, remedy)| command.topic.name() != remedy.topic.name())
    }

    /// Otherwise it is asked again.
    pub fn aborts_on_timeout(&self) -> bool {
        self.kind == Kind::Reversible && !self.has_remedy_elsewhere()
    }
}
