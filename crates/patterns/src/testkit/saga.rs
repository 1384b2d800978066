use std::collections::{HashMap, HashSet};
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};

use ferrybus_core::{Codec, Message};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::saga::definition::Plan;
use crate::saga::machine::{Input, Machine, Note, Outgoing};
use crate::saga::step::Kind;
use crate::saga::wire::Outcome;
use crate::saga::{Command, Saga, Status};

/// What goes wrong at a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault {
    /// Its command is refused. With a corrective action after the pivot, every time, and else once.
    Refused,
    /// It times out once, because its command did not arrive.
    CommandLost,
    /// It times out once, although its command was done.
    ReplyLost,
}

/// One run of a saga, at its end.
#[derive(Debug)]
#[non_exhaustive]
pub struct Run<D, W> {
    /// The step that went wrong, and how. The first run has none.
    pub fault: Option<(&'static str, Fault)>,
    /// Completed or aborted.
    pub status: Status,
    /// The types of the commands that took effect, in order.
    pub done: Vec<String>,
    /// The saga's data.
    pub data: D,
    /// What those commands made of the world.
    pub world: W,
}

type Act<'a, W> = Box<dyn Fn(&mut W, &Message) -> String + 'a>;

/// Runs a saga against fakes of its services, which share a world `W`. They behave as a
/// [`Participant`](crate::saga::Participant) does.
#[must_use = "nothing is run without `fail_each_step`"]
pub struct SagaTest<'a, D, W> {
    saga: &'a Saga<D>,
    data: String,
    world: W,
    acts: HashMap<&'static str, Act<'a, W>>,
    refusals: HashMap<&'static str, String>,
    is_database_only: bool,
}

fn json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("a value that JSON can hold")
}

impl<'a, D: Serialize + DeserializeOwned, W: Clone> SagaTest<'a, D, W> {
    /// Each run starts with this data and this world.
    pub fn new(saga: &'a Saga<D>, data: D, world: W) -> Self {
        let (acts, refusals) = Default::default();
        Self { saga, data: json(&data), world, acts, refusals, is_database_only: false }
    }

    /// Says that the services are [`database_only`](crate::saga::Participant::database_only).
    /// Without this, the compensation of a command that was lost is run too.
    pub fn database_only(self) -> Self {
        Self { is_database_only: true, ..self }
    }

    /// What a command does to the world, and its reply. Without this, it does nothing and replies `null`.
    pub fn on<C: Command>(mut self, act: impl Fn(&mut W, C) -> C::Done + 'a) -> Self {
        let act = move |world: &mut W, message: &Message| {
            let command = C::Codec::decode(&message.payload().cloned().unwrap_or_default());
            json(&act(world, command.expect("a command that can be read back")))
        };
        self.acts.insert(C::NAME, Box::new(act));
        self
    }

    /// What a command is refused with. Without this, `null`.
    pub fn refusal<C: Command>(mut self, refusal: C::Refusal) -> Self {
        self.refusals.insert(C::NAME, json(&refusal));
        self
    }

    /// Runs the saga once with no fault, and then with each [`Fault`] at each step.
    ///
    /// Each run must end with no operator's help, and one that aborts must have compensated what
    /// was done, in reverse. `check` then judges the world, such as that no stock is left reserved.
    #[track_caller]
    pub fn fail_each_step(&self, check: impl Fn(&Run<D, W>)) -> Vec<Run<D, W>> {
        let plan = &*self.saga.0;
        let faults = (0..plan.steps.len()).flat_map(|place| {
            [Fault::Refused, Fault::CommandLost, Fault::ReplyLost].map(|fault| Some((place, fault)))
        });
        let mut runs = Vec::new();
        for fault in [None].into_iter().chain(faults) {
            let mut notes = Vec::new();
            let checked = self.run(plan, fault, &mut notes).and_then(|run| {
                let passed = catch_unwind(AssertUnwindSafe(|| check(&run)));
                passed.map(|()| run).map_err(|_| "its check failed, as shown above".to_owned())
            });
            let name = fault.map_or("no fault".into(), |(place, fault)| {
                format!("{fault:?} at `{}`", plan.steps[place].name)
            });
            let line =
                |Note { step, what, detail }: &Note| format!("\n  {step:20} {what} {detail}");
            match checked {
                Ok(run) => runs.push(run),
                Err(problem) => {
                    panic!("with {name}, {problem}:{}", String::from_iter(notes.iter().map(line)))
                }
            }
        }
        runs
    }

    fn run(
        &self,
        plan: &Plan,
        fault: Option<(usize, Fault)>,
        notes: &mut Vec<Note>,
    ) -> Result<Run<D, W>, String> {
        let (mut machine, mut world, mut input) =
            (Machine::new(self.data.clone()), self.world.clone(), Input::Due);
        let (mut pending, mut replies, mut done, mut acted) =
            (fault, HashMap::new(), Vec::new(), HashSet::new());
        while matches!(machine.status(), Status::Running | Status::Compensating) {
            if notes.len() > 10_000 {
                return Err("the saga does not end".into());
            }
            let effects = machine.advance(plan, std::mem::replace(&mut input, Input::Due));
            notes.extend(effects.notes);
            let Some(Outgoing { message, number, undoes, acts, .. }) = effects.outgoing else {
                continue;
            };
            let name = message.event_type().unwrap_or_default();
            let fault = pending.take_if(|(place, _)| acts == Some(*place));
            let (outcome, reply) = match fault {
                Some((_, Fault::CommandLost)) => continue,
                Some((place, Fault::Refused)) => {
                    pending = fault.filter(|_| plan.steps[place].remedy().is_some());
                    (Outcome::Refused, self.refusals.get(name).cloned())
                }
                _ if self.is_database_only
                    && undoes.is_some_and(|command| !replies.contains_key(&command)) =>
                {
                    (Outcome::Skipped, None)
                }
                _ => {
                    let reply = replies.entry(number).or_insert_with(|| {
                        done.push(name.to_owned());
                        acted.extend(acts);
                        self.acts.get(name).map(|act| act(&mut world, &message))
                    });
                    (Outcome::Done, reply.clone())
                }
            };
            if !matches!(fault, Some((_, Fault::ReplyLost))) {
                input = Input::Reply(number, outcome, reply.unwrap_or("null".into()));
            }
        }
        match machine.status() {
            Status::Parked => {
                return Err(
                    "the saga was parked; a reply that it reads needs `on` or `refusal`".into()
                );
            }
            Status::Aborted => check_compensations(plan, &acted, &done)?,
            _ => {}
        }
        let data = serde_json::from_str(&machine.data)
            .map_err(|cause| format!("its data is unreadable: {cause}"))?;
        let fault = fault.map(|(place, fault)| (plan.steps[place].name, fault));
        Ok(Run { fault, status: machine.status(), done, data, world })
    }
}

fn check_compensations(plan: &Plan, acted: &HashSet<usize>, done: &[String]) -> Result<(), String> {
    let steps = plan.steps.iter().enumerate().rev().filter(|(place, _)| acted.contains(place));
    let remedies = steps
        .filter(|(_, step)| step.kind == Kind::Reversible)
        .filter_map(|(_, step)| step.remedy());
    let expected = Vec::from_iter(remedies.chain(&plan.if_aborted).map(|sending| sending.name));
    match done[done.len().saturating_sub(expected.len())..] == expected {
        true => Ok(()),
        false => Err(format!("it should have ended with {expected:?}")),
    }
}

impl<D, W> fmt::Debug for SagaTest<'_, D, W> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SagaTest").field(self.saga).finish()
    }
}
