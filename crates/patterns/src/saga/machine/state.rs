//! An instance's state, what moves it, and what follows from a move.

use std::ops::Range;

use ferrybus_core::{Message, Topic};
use serde::{Deserialize, Serialize};

use crate::saga::plan::{Due, Plan};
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

/// An operator's word on the command or the event that an instance is waiting for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Resume {
    /// Send it again with fresh attempts, or wait for it anew.
    Retry,
    /// It has been done by other means. No reply is taken into the data.
    AsDone,
    /// It has not been done and never will be.
    AsRefused,
}

/// What moves an instance.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Input {
    /// Its time has come: to start, to time out, or to try again.
    Due,
    /// The number of a command, its outcome, and the reply's JSON.
    Reply(u32, Outcome, String),
    /// An operator has spoken.
    Resume(Resume),
    /// The payload of the event that it waits for.
    Event(Vec<u8>),
    /// It has been marked as cancelled.
    Cancel,
}

/// What it does at its step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Stage {
    #[default]
    Act,
    Wait,
    Undo,
    /// After the pivot.
    Correct,
    /// `if_aborted`.
    Last,
    Completed,
    Aborted,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Cancel {
    #[default]
    No,
    Asked,
    /// `on_cancelled` has run.
    Taken,
}

/// An instance's state.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Machine {
    /// JSON, which has a column of its own.
    #[serde(skip)]
    pub data: String,
    pub(super) place: usize,
    pub(super) stage: Stage,
    /// How many commands it has made.
    pub(super) commands: u32,
    /// The latest has had no answer. A resend keeps its number, and a try after a refusal gets a new one.
    pub(super) is_unanswered: bool,
    /// Being due means a timeout, and not the end of a pause.
    pub(super) is_waiting: bool,
    pub(super) is_parked: bool,
    pub(crate) failures: u32,
    /// The command that timed out, while it is being compensated.
    pub(super) unknown: Option<u32>,
    /// The latest was done, but `on_done` failed on its reply.
    pub(super) is_known_done: bool,
    /// Commands that an operator answered while they could still be on their way.
    pub(super) overruled: Vec<u32>,
    /// One of those was done after all, so it ends parked.
    pub(super) is_contradicted: bool,
    /// The places of the arms that it did not take.
    pub(super) skipped: Vec<Range<usize>>,
    /// An event would end its wait.
    pub(super) is_listening: bool,
    /// The stored event that `on_event` has failed on.
    pub(crate) held_event: Option<String>,
    pub(crate) cancel: Cancel,
}

/// A line of an instance's history.
#[derive(Clone, Debug)]
pub(crate) struct Note {
    /// Empty for the saga as a whole.
    pub step: &'static str,
    /// A word or two.
    pub what: &'static str,
    /// A command's type, a reply or a reason.
    pub detail: String,
}

/// A command to send.
#[derive(Clone, Debug)]
pub(crate) struct Outgoing {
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
pub(crate) struct Effects {
    /// For the history.
    pub notes: Vec<Note>,
    /// For the outbox.
    pub outgoing: Option<Outgoing>,
    /// When it is next due.
    pub due: Option<Due>,
    /// The type and the key of the event that it begins to wait for.
    pub listens_for: Option<(String, String)>,
    /// The held event has ended its wait.
    pub has_taken_event: bool,
    /// The places of the steps that it has begun, in order.
    pub begun: Vec<usize>,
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
            Stage::Act | Stage::Wait | Stage::Correct => Status::Running,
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

    /// Its place, if it waits for an event there.
    pub(crate) fn listening_place(&self) -> Option<usize> {
        self.is_listening.then_some(self.place)
    }

    /// Its place, if it is going forward.
    pub(crate) fn forward_place(&self) -> Option<usize> {
        matches!(self.stage, Stage::Act | Stage::Wait).then_some(self.place)
    }

    pub(crate) fn ends_undone(&self) -> bool {
        self.cancel != Cancel::No
            || matches!(self.stage, Stage::Undo | Stage::Last | Stage::Aborted)
    }

    /// Whether it has what the first release would drop when it rewrites an instance.
    pub(crate) fn needs_format_2(&self) -> bool {
        self.cancel != Cancel::No || !self.skipped.is_empty()
    }

    pub(crate) fn skips(&self, place: usize) -> bool {
        self.skipped.iter().any(|arm| arm.contains(&place))
    }

    /// Takes a `done` that is not awaited. Says whether an operator had answered in its place.
    pub(crate) fn is_contradicted_by(&mut self, command: u32) -> bool {
        let is_overruled = self.overruled.extract_if(.., |known| *known == command).count() > 0;
        self.is_contradicted |= is_overruled;
        is_overruled
    }

    pub(crate) fn step_name(&self, plan: &Plan) -> &'static str {
        let is_at_step = !matches!(self.stage, Stage::Last | Stage::Completed | Stage::Aborted);
        plan.steps.get(self.place).filter(|_| is_at_step).map_or("", |step| step.name)
    }

    pub(crate) fn park(&mut self, plan: &Plan, reason: String, effects: &mut Effects) {
        (self.is_parked, effects.due) = (true, None);
        effects.notes.push(Note { step: self.step_name(plan), what: "parked", detail: reason });
    }
}
