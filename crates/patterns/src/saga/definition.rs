use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use ferrybus_core::{Result, RetryPolicy};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::saga::plan::{Action, Kind, Plan, PlannedStep, Sending, ask, change_data};
use crate::saga::{Command, Step, Wait, diagram, shape};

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
        let (steps, if_aborted, on_cancelled) = Default::default();
        SagaBuilder(
            Plan { name, version, steps, if_aborted, on_cancelled, timeout, retry },
            PhantomData,
        )
    }

    /// The definition as a Mermaid flowchart.
    pub fn mermaid(&self) -> String {
        diagram::mermaid(&self.0)
    }
}

/// A [`Saga`] that is being defined.
#[must_use]
pub struct SagaBuilder<D>(Plan, PhantomData<fn(D)>);

/// The steps on one side of a [branch](SagaBuilder::branch).
#[must_use]
pub struct Arm<D>(Steps, PhantomData<fn(D)>);

struct Steps {
    /// That of its branch.
    name: &'static str,
    steps: Vec<PlannedStep>,
}

/// The methods that add steps, to a saga or to an arm.
macro_rules! adding_steps {
    () => {
        /// Adds a step that can be taken back. If it is refused or times out, the saga aborts.
        pub fn step<C: Command>(self, step: Step<D, C>) -> Self {
            self.add(PlannedStep { kind: Kind::Reversible, ..step.0 })
        }

        /// Adds the step that decides. If it is refused, the saga aborts, and once it is done, the saga
        /// can only complete. If it times out, it is asked again.
        pub fn pivot<C: Command>(self, step: Step<D, C>) -> Self {
            self.add(PlannedStep { kind: Kind::Pivot, ..step.0 })
        }

        /// Adds a step after the pivot, which is retried until it is done.
        pub fn then<C: Command>(self, step: Step<D, C>) -> Self {
            self.add(PlannedStep { kind: Kind::RetryOnly, ..step.0 })
        }

        /// Adds a step that waits for an event or for a time.
        pub fn wait<E>(self, wait: Wait<D, E>) -> Self {
            self.add(PlannedStep::new(wait.name, Action::Wait(wait.waiting)))
        }

        /// Takes the steps of one arm, by what `condition` says when an instance gets here, and then
        /// goes on. Only those steps are compensated. If either arm has a pivot, what follows the
        /// branch counts as after the pivot.
        pub fn branch(
            self,
            name: &'static str,
            condition: impl Fn(&D) -> bool + Send + Sync + 'static,
            yes: impl FnOnce(Arm<D>) -> Arm<D>,
            no: impl FnOnce(Arm<D>) -> Arm<D>,
        ) -> Self {
            let empty = || Arm(Steps { name, steps: Vec::new() }, PhantomData);
            let (yes, no) = (yes(empty()).0.steps, no(empty()).0.steps);
            let branch = Action::Branch { decide: ask(condition), yes: yes.len(), no: no.len() };
            yes.into_iter().chain(no).fold(self.add(PlannedStep::new(name, branch)), Self::add)
        }

        /// A [`branch`](Self::branch) whose second arm is empty.
        pub fn when(
            self,
            name: &'static str,
            condition: impl Fn(&D) -> bool + Send + Sync + 'static,
            yes: impl FnOnce(Arm<D>) -> Arm<D>,
        ) -> Self {
            self.branch(name, condition, yes, |no| no)
        }

        fn add(mut self, step: PlannedStep) -> Self {
            self.0.steps.push(step);
            self
        }
    };
}

impl<D: Serialize + DeserializeOwned> Arm<D> {
    adding_steps!();

    /// Aborts the saga, as a refusal would. It must end its arm, and come before the pivot.
    pub fn abort(self) -> Self {
        let name = self.0.name;
        self.add(PlannedStep::new(name, Action::Abort))
    }
}

impl<D: Serialize + DeserializeOwned> SagaBuilder<D> {
    adding_steps!();

    /// Changes the data of an instance that is [cancelled](crate::saga::Orchestrator::cancel),
    /// before its compensations are made.
    pub fn on_cancelled(mut self, change: impl Fn(&mut D) + Send + Sync + 'static) -> Self {
        self.0.on_cancelled = Some(change_data(change));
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
    pub fn build(mut self) -> Result<Saga<D>> {
        let doing = format!("cannot define saga `{}`", self.0.name.escape_debug());
        shape::check(&mut self.0).map_err(|error| error.context(doing))?;
        Ok(Saga(Arc::new(self.0), PhantomData))
    }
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

impl<D> fmt::Debug for Arm<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Arm").field(&self.0.name).finish()
    }
}
