use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use ferrybus_core::{Error, ErrorKind, Result, RetryPolicy};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::saga::step::{Kind, PlannedStep, Remedy, Sending};
use crate::saga::{Command, Step, diagram, wire};

/// A [`Saga`], with its type forgotten.
pub struct Plan {
    pub(crate) name: &'static str,
    pub(crate) version: u32,
    /// In order.
    pub steps: Vec<PlannedStep>,
    /// More than one is refused when it is built.
    pub if_aborted: Vec<Sending>,
    pub(crate) timeout: Duration,
    pub(crate) retry: RetryPolicy,
}

/// One version of a business process, whose instances each hold a `D`. Clones are cheap.
///
/// ```
/// # use ferrybus::saga::Command;
/// # use ferrybus::{IntegrationEvent, Topic};
/// # const STOCK: Topic = Topic::unordered("to-stock");
/// # #[derive(serde::Serialize, serde::Deserialize, IntegrationEvent)]
/// # #[event(name = "stock.reserve", topic = STOCK)]
/// # struct Reserve(String);
/// # impl Command for Reserve { type Done = (); type Refusal = (); }
/// # #[derive(serde::Serialize, serde::Deserialize, IntegrationEvent)]
/// # #[event(name = "stock.release", topic = STOCK)]
/// # struct Release(String);
/// # impl Command for Release { type Done = (); type Refusal = (); }
/// use ferrybus::saga::{Saga, Step};
///
/// let reserve = Step::new("reserve", |sku: &String| Reserve(sku.clone()));
/// let saga = Saga::builder("order", 1).step(reserve.compensate(|sku| Release(sku.clone()))).build()?;
/// assert!(saga.mermaid().contains("reserve"));
/// # Ok::<_, ferrybus::Error>(())
/// ```
pub struct Saga<D>(pub(crate) Arc<Plan>, PhantomData<fn(D)>);

impl<D: Serialize + DeserializeOwned> Saga<D> {
    /// Starts a definition. Its name is as a topic's, of up to 51 characters. Raise the version
    /// when the steps change, or when old data could not be read.
    pub fn builder(name: &'static str, version: u32) -> SagaBuilder<D> {
        let (timeout, retry) = (Duration::from_secs(300), RetryPolicy::new().attempts(10));
        let (steps, if_aborted) = Default::default();
        SagaBuilder(Plan { name, version, steps, if_aborted, timeout, retry }, PhantomData)
    }

    /// The definition as a Mermaid flowchart.
    pub fn mermaid(&self) -> String {
        diagram::mermaid(&self.0.steps, &self.0.if_aborted)
    }
}

/// A [`Saga`] that is being defined.
#[must_use]
pub struct SagaBuilder<D>(Plan, PhantomData<fn(D)>);

impl<D: Serialize + DeserializeOwned> SagaBuilder<D> {
    /// Adds a step that can be taken back. If it is refused or times out, the saga aborts.
    pub fn step<C: Command>(self, step: Step<D, C>) -> Self {
        self.add(Kind::Reversible, step.0)
    }

    /// Adds the step that decides. If it is refused, the saga aborts, and once it is done, the saga
    /// can only complete. If it times out, it is asked again.
    pub fn pivot<C: Command>(self, step: Step<D, C>) -> Self {
        self.add(Kind::Pivot, step.0)
    }

    /// Adds a step after the pivot, which is retried until it is done.
    pub fn then<C: Command>(self, step: Step<D, C>) -> Self {
        self.add(Kind::RetryOnly, step.0)
    }

    fn add(mut self, kind: Kind, step: PlannedStep) -> Self {
        self.0.steps.push(PlannedStep { kind, ..step });
        self
    }

    /// The last command of a saga that aborts, after its compensations.
    pub fn if_aborted<C: Command>(
        mut self,
        command: impl Fn(&D) -> C + Send + Sync + 'static,
    ) -> Self {
        self.0.if_aborted.push(Sending::new(command));
        self
    }

    /// How long each command waits for its reply. The default is 5 min.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.0.timeout = timeout;
        self
    }

    /// How a command that must succeed is repeated, before the saga is parked for an operator. The
    /// default is [`RetryPolicy`]'s, with 10 attempts.
    pub fn retry(mut self, policy: RetryPolicy) -> Self {
        self.0.retry = policy;
        self
    }

    /// Ends the definition.
    ///
    /// # Errors
    /// `Config` for a shape in which an instance could end neither complete nor undone.
    pub fn build(self) -> Result<Saga<D>> {
        let doing = format!("cannot define saga `{}`", self.0.name.escape_debug());
        self.0.check().map_err(|error| error.context(doing))?;
        Ok(Saga(Arc::new(self.0), PhantomData))
    }
}

impl Plan {
    fn check(&self) -> Result<()> {
        let refusal = |text: &str| Err(Error::new(ErrorKind::Config, text));
        wire::replies_of(self.name).validate()?;
        if self.steps.is_empty() {
            return refusal("it has no step");
        } else if self.if_aborted.len() > 1 {
            return refusal("it has `if_aborted` twice");
        } else if self.timeout.is_zero() {
            return refusal("its timeout is zero");
        }
        self.retry.validate()?;
        self.if_aborted.iter().try_for_each(|sending| sending.topic.validate())?;
        for (place, step) in self.steps.iter().enumerate() {
            step.retry.iter().try_for_each(RetryPolicy::validate)?;
            step.remedy()
                .iter()
                .chain([&&step.action])
                .try_for_each(|sending| sending.topic.validate())?;
            if let Some(problem) = problem_of(step, &self.steps[..place]) {
                return refusal(&format!("step `{}` {problem}", step.name));
            }
        }
        Ok(())
    }

    /// What running instances depend on.
    pub(crate) fn shape(&self) -> String {
        let step = |step: &PlannedStep| {
            (step.name, step.kind, step.action.name, step.remedy().map(|remedy| remedy.name))
        };
        let steps = Vec::from_iter(self.steps.iter().map(step));
        serde_json::json!([steps, self.if_aborted.first().map(|sending| sending.name)]).to_string()
    }
}

fn problem_of(step: &PlannedStep, earlier: &[PlannedStep]) -> Option<&'static str> {
    let is_past_pivot = earlier.iter().any(|earlier| earlier.kind == Kind::Pivot);
    Some(match (step.kind, &step.remedies[..]) {
        _ if step.name.is_empty() || step.name.contains(char::is_control) => {
            "needs a name of one line"
        }
        _ if earlier.iter().any(|earlier| earlier.name == step.name) => {
            "has the name of an earlier one"
        }
        _ if step.timeout == Some(Duration::ZERO) => "has a timeout of zero",
        (_, [_, _, ..]) => "takes only one of `compensate`, `correct` and `nothing_to_undo`",
        (Kind::Reversible, _) if is_past_pivot => {
            "could abort the saga after its pivot; add it with `then`"
        }
        (Kind::Reversible, []) => {
            "needs `compensate`, `correct` or `nothing_to_undo`, or must be the pivot"
        }
        (Kind::Reversible, [Remedy::Compensate(undo)])
            if undo.topic.name() != step.action.topic.name() =>
        {
            "has its compensation on another topic, whose service cannot know if the step was done; use `correct`"
        }
        (Kind::Pivot, _) if is_past_pivot => "is a second pivot",
        (Kind::Pivot, [_]) => "is the pivot, which is never undone",
        (Kind::RetryOnly, _) if !is_past_pivot => "is retry-only, and has no pivot before it",
        (Kind::RetryOnly, [Remedy::Compensate(_)]) => {
            "comes after the pivot, so it is never compensated"
        }
        _ => return None,
    })
}

impl<D> Clone for Saga<D> {
    fn clone(&self) -> Self {
        Self(self.0.clone(), PhantomData)
    }
}

impl<D> fmt::Debug for Saga<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Saga").field(&self.0.name).field(&self.0.version).finish()
    }
}

impl<D> fmt::Debug for SagaBuilder<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SagaBuilder").field(&self.0.name).field(&self.0.version).finish()
    }
}
