use std::fmt;
use std::marker::PhantomData;
use std::time::Duration;

use ferrybus_core::RetryPolicy;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::saga::Command;
use crate::saga::plan::{Action, PlannedStep, Remedy, Sending, absorb, read};

/// One command `C` of a saga whose data is `D`, and what follows from it.
///
/// Its functions may be called more than once, and must have no effects of their own.
#[must_use]
pub struct Step<D, C>(pub(crate) PlannedStep, PhantomData<fn(D) -> C>);

impl<D: Serialize + DeserializeOwned, C: Command> Step<D, C> {
    /// A step that sends this command. Its name is stored with each instance.
    pub fn new(name: &'static str, command: impl Fn(&D) -> C + Send + Sync + 'static) -> Self {
        Self(PlannedStep::new(name, Action::Send(Sending::new(command))), PhantomData)
    }

    /// Keeps something of the reply for later steps.
    pub fn on_done(mut self, change: impl Fn(&mut D, C::Done) + Send + Sync + 'static) -> Self {
        self.0.on_done = Some(absorb(|json| read("the reply", json), change));
        self
    }

    /// Keeps something of a refusal, such as its reason.
    pub fn on_refused(
        mut self,
        change: impl Fn(&mut D, C::Refusal) + Send + Sync + 'static,
    ) -> Self {
        self.0.on_refused = Some(absorb(|json| read("the reply", json), change));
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
