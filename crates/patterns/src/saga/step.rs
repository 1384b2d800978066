use std::fmt;
use std::marker::PhantomData;
use std::time::Duration;

use ferrybus_core::{BoxError, Message, RetryPolicy, Topic};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::saga::Command;

type Make = Box<dyn Fn(&str) -> Result<Message, BoxError> + Send + Sync>;
/// From the data and a reply to the new data, all as JSON.
pub(crate) type Absorb = Box<dyn Fn(&str, &str) -> Result<String, BoxError> + Send + Sync>;

/// A command, and how it is made from the data.
pub struct Sending {
    /// Its type on the wire.
    pub name: &'static str,
    pub(crate) topic: &'static Topic,
    pub(crate) make: Make,
}

impl Sending {
    pub(crate) fn new<D: DeserializeOwned, C: Command>(
        make: impl Fn(&D) -> C + Send + Sync + 'static,
    ) -> Self {
        let make = move |data: &str| Ok(Message::from_event(&make(&read("the data", data)?))?);
        Self { name: C::NAME, topic: C::TOPIC, make: Box::new(make) }
    }
}

fn read<T: DeserializeOwned>(what: &str, json: &str) -> Result<T, BoxError> {
    serde_json::from_str(json).map_err(|cause| format!("cannot read {what}: {cause}").into())
}

fn absorb<D: Serialize + DeserializeOwned, R: DeserializeOwned>(
    change: impl Fn(&mut D, R) + Send + Sync + 'static,
) -> Option<Absorb> {
    Some(Box::new(move |data, reply| {
        let mut data = read("the data", data)?;
        change(&mut data, read("the reply", reply)?);
        Ok(serde_json::to_string(&data)?)
    }))
}

/// Where a step stands in its saga.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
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

/// A [`Step`], with its types forgotten.
pub struct PlannedStep {
    /// Its name.
    pub name: &'static str,
    /// Its place.
    pub kind: Kind,
    /// Its command.
    pub action: Sending,
    /// More than one is refused when the saga is built.
    pub(crate) remedies: Vec<Remedy>,
    pub(crate) on_done: Option<Absorb>,
    pub(crate) on_refused: Option<Absorb>,
    pub(crate) timeout: Option<Duration>,
    pub(crate) retry: Option<RetryPolicy>,
}

impl PlannedStep {
    /// Otherwise it is asked again. Another service's corrective action cannot look up what happened.
    pub(crate) fn aborts_on_timeout(&self) -> bool {
        let is_beside = |remedy: &Sending| remedy.topic.name() == self.action.topic.name();
        self.kind == Kind::Reversible && self.remedy().is_none_or(is_beside)
    }

    /// Its compensation or its corrective action.
    pub fn remedy(&self) -> Option<&Sending> {
        match self.remedies.first()? {
            Remedy::Compensate(sending) | Remedy::Correct(sending) => Some(sending),
            Remedy::NoneNeeded => None,
        }
    }
}

/// One command `C` of a saga whose data is `D`, and what follows from it.
///
/// Its functions may be called more than once, and must have no effects of their own.
#[must_use]
pub struct Step<D, C>(pub(crate) PlannedStep, PhantomData<fn(D) -> C>);

impl<D: Serialize + DeserializeOwned, C: Command> Step<D, C> {
    /// A step that sends this command. Its name is stored with each instance.
    pub fn new(name: &'static str, command: impl Fn(&D) -> C + Send + Sync + 'static) -> Self {
        let (remedies, on_done, on_refused, timeout, retry) = Default::default();
        let (kind, action) = (Kind::Reversible, Sending::new(command));
        Self(
            PlannedStep { name, kind, action, remedies, on_done, on_refused, timeout, retry },
            PhantomData,
        )
    }

    /// Keeps something of the reply for later steps.
    pub fn on_done(mut self, change: impl Fn(&mut D, C::Done) + Send + Sync + 'static) -> Self {
        self.0.on_done = absorb(change);
        self
    }

    /// Keeps something of a refusal, such as its reason.
    pub fn on_refused(
        mut self,
        change: impl Fn(&mut D, C::Refusal) + Send + Sync + 'static,
    ) -> Self {
        self.0.on_refused = absorb(change);
        self
    }

    /// How long it waits for each reply, in place of the [saga's](crate::saga::SagaBuilder::timeout).
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.0.timeout = Some(timeout);
        self
    }

    /// How its commands are repeated, in place of the [saga's](crate::saga::SagaBuilder::retry) way.
    pub fn retry(mut self, policy: RetryPolicy) -> Self {
        self.0.retry = Some(policy);
        self
    }

    /// Undoes the step if the saga aborts. It is also sent if the step timed out, so it cannot
    /// count on [`on_done`](Self::on_done). It must be on the topic of the step's own command.
    pub fn compensate<U: Command>(
        mut self,
        command: impl Fn(&D) -> U + Send + Sync + 'static,
    ) -> Self {
        self.0.remedies.push(Remedy::Compensate(Sending::new(command)));
        self
    }

    /// Makes amends, through any service. Before the pivot it stands in for a compensation, as an
    /// apology does for a mail; if it is on another topic, a step that times out is asked again. After it, it is sent once the step has been refused for the last
    /// time, and the saga then goes on.
    pub fn correct<U: Command>(
        mut self,
        command: impl Fn(&D) -> U + Send + Sync + 'static,
    ) -> Self {
        self.0.remedies.push(Remedy::Correct(Sending::new(command)));
        self
    }

    /// Says that the step changes nothing, as a check does.
    pub fn nothing_to_undo(mut self) -> Self {
        self.0.remedies.push(Remedy::NoneNeeded);
        self
    }
}

impl<D, C> fmt::Debug for Step<D, C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Step").field(&self.0.name).finish()
    }
}
