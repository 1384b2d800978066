//! What an instance does next. There is no I/O and no clock here.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use ferrybus_core::{BoxError, Message, Topic};
use serde::{Deserialize, Serialize};

use crate::saga::definition::Plan;
use crate::saga::step::{Kind, PlannedStep, Remedy};
use crate::saga::wire::Outcome;

/// Where an instance stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Status {
    /// It is going forward.
    Running,
    /// It is undoing its steps.
    Compensating,
    /// It waits for an operator, or for a very late reply.
    Parked,
    /// Every step is done.
    Completed,
    /// Every step is undone.
    Aborted,
}

/// An operator's word on the command that an instance is waiting for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Resume {
    /// Send it again, with fresh attempts.
    Retry,
    /// It has been done by other means. No reply is taken into the data.
    AsDone,
    /// It has not been done and never will be.
    AsRefused,
}

/// What moves an instance.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Input {
    /// Its time has come: to start, to time out, or to try again.
    Due,
    /// The number of a command, its outcome, and the reply's JSON.
    Reply(u32, Outcome, String),
    /// An operator has spoken.
    Resume(Resume),
}

/// Which of a step's commands is meant.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Stage {
    #[default]
    Act,
    Undo,
    /// After the pivot.
    Correct,
    /// `if_aborted`.
    Last,
    Completed,
    Aborted,
}

/// An instance's state.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Machine {
    /// JSON, which has a column of its own.
    #[serde(skip)]
    pub data: String,
    place: usize,
    stage: Stage,
    /// How many commands it has made.
    commands: u32,
    /// The latest has had no answer. A resend keeps its number, and a try after a refusal gets a new one.
    is_unanswered: bool,
    /// Being due means a timeout, and not the end of a pause.
    is_waiting: bool,
    is_parked: bool,
    pub(crate) failures: u32,
    /// The command that timed out, while it is being compensated.
    unknown: Option<u32>,
    /// The latest was done, but `on_done` failed on its reply.
    is_known_done: bool,
    /// Commands that an operator answered while they could still be on their way.
    overruled: Vec<u32>,
    /// One of those was done after all, so it ends parked.
    is_contradicted: bool,
}

/// A line of an instance's history.
#[derive(Clone, Debug)]
pub struct Note {
    /// Empty for the saga as a whole.
    pub step: &'static str,
    /// A word or two.
    pub what: &'static str,
    /// A command's type, a reply or a reason.
    pub detail: String,
}

/// A command to send.
#[derive(Clone, Debug)]
pub struct Outgoing {
    pub(crate) topic: &'static Topic,
    /// With no id yet.
    pub message: Message,
    /// Its number in its instance.
    pub number: u32,
    /// The command that it undoes only if that was done.
    pub undoes: Option<u32>,
    /// Its step's place, if it is the step's own command.
    #[cfg_attr(not(feature = "testkit"), allow(dead_code))]
    pub acts: Option<usize>,
}

/// What must be stored together with the new state.
#[derive(Debug, Default)]
pub struct Effects {
    /// For the history.
    pub notes: Vec<Note>,
    /// For the outbox.
    pub outgoing: Option<Outgoing>,
    /// When it is next due.
    pub due_in: Option<Duration>,
}

impl Machine {
    /// An instance that starts once it is due.
    pub fn new(data: String) -> Self {
        Self { data, ..Self::default() }
    }

    /// Where it stands.
    pub fn status(&self) -> Status {
        match self.stage {
            _ if self.is_parked => Status::Parked,
            Stage::Completed | Stage::Aborted if self.is_contradicted => Status::Parked,
            Stage::Act | Stage::Correct => Status::Running,
            Stage::Undo | Stage::Last => Status::Compensating,
            Stage::Completed => Status::Completed,
            Stage::Aborted => Status::Aborted,
        }
    }

    /// Only the reply to this command counts.
    pub(crate) fn awaits(&self, command: u32) -> bool {
        self.is_unanswered && self.commands == command
    }

    /// Whether being due means that a reply has not come.
    pub(crate) fn is_waiting(&self) -> bool {
        self.is_waiting && !self.is_parked
    }

    /// Takes a `done` that is not awaited. Says whether an operator had answered in its place.
    pub(crate) fn is_contradicted_by(&mut self, command: u32) -> bool {
        let is_overruled = self.overruled.extract_if(.., |known| *known == command).count() > 0;
        self.is_contradicted |= is_overruled;
        is_overruled
    }

    pub(crate) fn step_name(&self, plan: &Plan) -> &'static str {
        let is_at_step = matches!(self.stage, Stage::Act | Stage::Undo | Stage::Correct);
        plan.steps.get(self.place).filter(|_| is_at_step).map_or("", |step| step.name)
    }

    /// Takes an input. If the definition's own code fails, the instance is parked where it has got to.
    pub fn advance(&mut self, plan: &Plan, input: Input) -> Effects {
        let mut turn = Turn { plan, machine: self, effects: Effects::default() };
        let taken = catch_unwind(AssertUnwindSafe(|| turn.take(input)));
        let mut effects = turn.effects;
        let reason = match taken {
            Ok(Ok(())) => return effects,
            Ok(Err(error)) => error.to_string(),
            Err(panic) => {
                let text = panic.downcast_ref::<String>().map(|text| &**text);
                format!(
                    "the definition panicked: {}",
                    text.or(panic.downcast_ref().copied()).unwrap_or("?")
                )
            }
        };
        self.park(plan, reason, &mut effects);
        effects
    }

    pub(crate) fn park(&mut self, plan: &Plan, reason: String, effects: &mut Effects) {
        (self.is_parked, effects.due_in) = (true, None);
        effects.notes.push(Note { step: self.step_name(plan), what: "parked", detail: reason });
    }
}

struct Turn<'a> {
    plan: &'a Plan,
    machine: &'a mut Machine,
    effects: Effects,
}

impl<'a> Turn<'a> {
    fn step(&self) -> &'a PlannedStep {
        &self.plan.steps[self.machine.place]
    }

    /// `if_aborted` belongs to no step, and has the saga's settings.
    fn own_step(&self) -> Option<&'a PlannedStep> {
        (self.machine.stage != Stage::Last).then(|| self.step())
    }

    fn note(&mut self, what: &'static str, detail: impl Into<String>) {
        let step = self.machine.step_name(self.plan);
        self.effects.notes.push(Note { step, what, detail: detail.into() });
    }

    fn take(&mut self, input: Input) -> Result<(), BoxError> {
        match input {
            _ if matches!(self.machine.stage, Stage::Completed | Stage::Aborted) => {
                self.machine.is_contradicted &= !matches!(input, Input::Resume(_));
                Ok(())
            }
            Input::Due if self.machine.is_waiting => self.time_out(),
            Input::Due => self.send(),
            Input::Reply(command, ..) if !self.machine.awaits(command) => Ok(()),
            Input::Reply(_, outcome, reply) => self.answer(outcome, Some(&reply)),
            Input::Resume(Resume::AsDone) => self.overrule(Outcome::Done),
            Input::Resume(Resume::AsRefused) => self.overrule(Outcome::Refused),
            Input::Resume(Resume::Retry) => {
                (self.machine.is_parked, self.machine.failures) = (false, 0);
                self.send()
            }
        }
    }

    fn overrule(&mut self, outcome: Outcome) -> Result<(), BoxError> {
        let (step, is_refused) = (self.step(), outcome == Outcome::Refused);
        let Machine { stage, is_known_done, is_unanswered, commands, .. } = *self.machine;
        let must_succeed = step.kind == Kind::RetryOnly && step.remedy().is_none();
        if is_refused && is_known_done {
            return Err("its service has answered `done`, so it cannot be taken as refused".into());
        } else if is_refused && (stage != Stage::Act || must_succeed) {
            return Err("this command must succeed, so it cannot be taken as refused".into());
        }
        self.machine.overruled.extend((is_unanswered && !is_known_done).then_some(commands));
        self.answer(outcome, None)
    }

    fn send(&mut self) -> Result<(), BoxError> {
        let (step, stage) = (self.step(), self.machine.stage);
        let (sending, what) = match (stage, step.remedies.first()) {
            (Stage::Last, _) => (&self.plan.if_aborted[0], "sent"),
            (Stage::Undo, Some(Remedy::Compensate(undo))) => (undo, "compensating"),
            (Stage::Undo | Stage::Correct, Some(Remedy::Correct(amends))) => (amends, "correcting"),
            _ => (&step.action, "sent"),
        };
        self.note(if self.machine.is_unanswered { "sent again" } else { what }, sending.name);
        let machine = &mut *self.machine;
        machine.commands += u32::from(!machine.is_unanswered);
        (machine.is_unanswered, machine.is_waiting) = (true, true);
        self.effects.outgoing = Some(Outgoing {
            topic: sending.topic,
            message: (sending.make)(&machine.data)?,
            number: machine.commands,
            undoes: machine.unknown,
            acts: (stage == Stage::Act).then_some(machine.place),
        });
        self.effects.due_in =
            self.own_step().and_then(|step| step.timeout).or(Some(self.plan.timeout));
        Ok(())
    }

    fn time_out(&mut self) -> Result<(), BoxError> {
        self.note("timed out", "");
        if self.machine.stage != Stage::Act || !self.step().aborts_on_timeout() {
            return self.try_again();
        }
        let unknown = self.step().remedy().map(|_| self.machine.commands);
        self.undo_before(self.machine.place + 1, unknown)
    }

    fn answer(&mut self, outcome: Outcome, reply: Option<&str>) -> Result<(), BoxError> {
        let (step, is_refused) = (self.step(), outcome == Outcome::Refused);
        let Machine { stage, place, .. } = *self.machine;
        if (stage, outcome) == (Stage::Act, Outcome::Skipped) {
            return Err("only a compensation can be answered with `skipped`".into());
        }
        self.note(outcome.name(), reply.filter(|reply| *reply != "null").unwrap_or_default());
        self.machine.is_known_done = !is_refused;
        let absorb = if is_refused { &step.on_refused } else { &step.on_done };
        if let (Stage::Act, Some(absorb), Some(reply)) = (stage, absorb, reply) {
            self.machine.data = absorb(&self.machine.data, reply)?;
        }
        (self.machine.is_unanswered, self.machine.is_parked) = (false, false);
        match stage {
            Stage::Act if is_refused && step.kind != Kind::RetryOnly => {
                self.undo_before(place, None)
            }
            _ if is_refused && reply.is_none() => self.enter(place, Stage::Correct, None),
            _ if is_refused => self.try_again(),
            Stage::Undo => self.undo_before(place, None),
            Stage::Last => self.enter(place, Stage::Aborted, None),
            _ if place + 1 == self.plan.steps.len() => self.enter(place, Stage::Completed, None),
            _ => self.enter(place + 1, Stage::Act, None),
        }
    }

    fn try_again(&mut self) -> Result<(), BoxError> {
        let policy =
            self.own_step().and_then(|step| step.retry.as_ref()).unwrap_or(&self.plan.retry);
        self.machine.failures = self.machine.failures.saturating_add(1);
        self.machine.is_waiting = false;
        self.effects.due_in = policy.delay_after(self.machine.failures);
        // After a timeout, the step may have been done, and then there is nothing to correct.
        let Machine { stage, is_unanswered, place, failures, .. } = *self.machine;
        match self.effects.due_in {
            Some(_) => {}
            None if stage == Stage::Act && !is_unanswered && self.step().remedy().is_some() => {
                return self.enter(place, Stage::Correct, None);
            }
            None => {
                self.machine.is_parked = true;
                self.note("parked", format!("attempt {failures} was its last"));
            }
        }
        Ok(())
    }

    fn undo_before(&mut self, place: usize, unknown: Option<u32>) -> Result<(), BoxError> {
        match self.plan.steps[..place].iter().rposition(|step| step.remedy().is_some()) {
            Some(place) => self.enter(place, Stage::Undo, unknown),
            None if self.plan.if_aborted.is_empty() => self.enter(0, Stage::Aborted, None),
            None => self.enter(0, Stage::Last, None),
        }
    }

    fn enter(&mut self, place: usize, stage: Stage, unknown: Option<u32>) -> Result<(), BoxError> {
        let Machine { data, commands, overruled, is_contradicted, .. } =
            std::mem::take(self.machine);
        *self.machine = Machine {
            data,
            commands,
            overruled,
            is_contradicted,
            place,
            stage,
            unknown,
            ..Machine::default()
        };
        match stage {
            Stage::Completed => self.note("completed", ""),
            Stage::Aborted => self.note("aborted", ""),
            _ => return self.send(),
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests;
