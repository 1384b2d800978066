//! One move of an instance.

use std::panic::{AssertUnwindSafe, catch_unwind};

use ferrybus_core::BoxError;

use super::state::{Cancel, Effects, Input, Machine, Note, Outgoing, Resume, Stage};
use crate::id::check_id;
use crate::saga::plan::{Action, Ask, Due, Kind, OnTimeout, Plan, PlannedStep, Remedy, Waiting};
use crate::saga::wire::Outcome;

impl Machine {
    /// Takes an input. If the definition's own code fails, the instance is parked where it has got to.
    pub(crate) fn advance(&mut self, plan: &Plan, input: Input) -> Effects {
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
        if matches!(self.machine.stage, Stage::Completed | Stage::Aborted) {
            self.machine.is_contradicted &= !matches!(input, Input::Resume(_));
            return Ok(());
        } else if self.machine.cancel == Cancel::Asked {
            self.change_data(&self.plan.on_cancelled)?;
            self.machine.cancel = Cancel::Taken;
        }
        let is_cancelled = self.machine.cancel == Cancel::Taken;
        let can_stop = self.machine.is_known_done || self.step().aborts_on_timeout();
        match input {
            Input::Reply(command, ..) if !self.machine.awaits(command) => Ok(()),
            Input::Reply(_, outcome, reply) => self.answer(outcome, Some(&reply)),
            Input::Due | Input::Cancel | Input::Resume(Resume::Retry)
                if is_cancelled && can_stop && self.machine.forward_place().is_some() =>
            {
                self.give_up()
            }
            Input::Due if self.machine.stage == Stage::Wait => self.end_wait(),
            Input::Due if self.machine.is_waiting => self.time_out(),
            Input::Due => self.begin(),
            Input::Event(payload) => self.take_event(&payload),
            Input::Resume(Resume::AsDone) => self.overrule(Outcome::Done),
            Input::Resume(Resume::AsRefused) => self.overrule(Outcome::Refused),
            // A step whose remedy is with another service must be answered before it can be cancelled.
            Input::Resume(Resume::Retry) | Input::Cancel => {
                (self.machine.is_parked, self.machine.failures) = (false, 0);
                self.begin()
            }
        }
    }

    fn change_data(&mut self, change: &Option<Ask<String>>) -> Result<(), BoxError> {
        if let Some(change) = change {
            self.machine.data = change(&self.machine.data)?;
        }
        Ok(())
    }

    /// Starts on the present step, or on its remedy.
    fn begin(&mut self) -> Result<(), BoxError> {
        let Some(place) = self.machine.forward_place() else { return self.send() };
        self.effects.begun.push(place);
        match &self.step().action {
            Action::Send(_) => self.send(),
            Action::Wait(waiting) => self.begin_wait(waiting),
            Action::Branch { decide, yes, no } => {
                let (is_yes, middle) = (decide(&self.machine.data)?, place + 1 + yes);
                self.note("decided", if is_yes { "yes" } else { "no" });
                self.machine.skipped.push(if is_yes {
                    middle..middle + no
                } else {
                    place + 1..middle
                });
                self.go_on()
            }
            Action::Abort => self.undo_before(place, None),
        }
    }

    /// Leaves a step that is done.
    fn go_on(&mut self) -> Result<(), BoxError> {
        let place = self.machine.place;
        match (place + 1..self.plan.steps.len()).find(|next| !self.machine.skips(*next)) {
            _ if self.machine.cancel != Cancel::No => self.undo_before(place + 1, None),
            Some(next) => self.enter(next, Stage::Act, None),
            None => self.enter(place, Stage::Completed, None),
        }
    }

    /// Aborts at a step that may have been done.
    fn give_up(&mut self) -> Result<(), BoxError> {
        let is_unknown = self.step().remedy().is_some() && !self.machine.is_known_done;
        self.undo_before(self.machine.place + 1, is_unknown.then_some(self.machine.commands))
    }

    fn waiting(&self) -> Result<&'a Waiting, BoxError> {
        Ok(self.step().waiting().ok_or("this step is not a wait")?)
    }

    fn begin_wait(&mut self, waiting: &Waiting) -> Result<(), BoxError> {
        (self.machine.stage, self.machine.is_listening) = (Stage::Wait, false);
        self.machine.held_event = None;
        let (due, mut words) = (waiting.deadlines[0](&self.machine.data)?, String::new());
        if let Some(event) = &waiting.event {
            let key = (event.key_of_data)(&self.machine.data)?;
            check_id("a key", &key).map_err(|_| "a wait's key needs 1 to 512 bytes, and no NUL")?;
            words = format!("for `{}` with the key {key:?}", event.name);
            self.effects.listens_for = Some((event.stored_type(), key));
            self.machine.is_listening = true;
        }
        self.effects.due = Some(due);
        self.note("waiting", words);
        Ok(())
    }

    fn take_event(&mut self, payload: &[u8]) -> Result<(), BoxError> {
        let event = self.waiting()?.event.as_ref().ok_or("this step waits for no event")?;
        // If `on_event` fails, the event stays stored until an operator resumes the wait.
        self.machine.is_listening = false;
        if let Some(absorb) = &event.on_event {
            self.machine.data = absorb(&self.machine.data, payload)?;
        }
        self.effects.has_taken_event = true;
        self.note("received", event.name);
        self.go_on()
    }

    fn end_wait(&mut self) -> Result<(), BoxError> {
        let waiting = self.waiting()?;
        self.note(if waiting.event.is_some() { "timed out" } else { "done" }, "");
        if waiting.ending == OnTimeout::Park {
            return Err("its event has not come in time".into());
        }
        self.change_data(&waiting.on_timeout)?;
        if waiting.ending == OnTimeout::Abort { self.give_up() } else { self.go_on() }
    }

    fn overrule(&mut self, outcome: Outcome) -> Result<(), BoxError> {
        let (step, is_refused) = (self.step(), outcome == Outcome::Refused);
        let Machine { stage, is_known_done, is_unanswered, commands, .. } = *self.machine;
        let must_succeed = step.kind == Kind::RetryOnly && step.remedy().is_none();
        if step.command().is_none() && self.machine.forward_place().is_some() {
            return self.overrule_wait(outcome);
        } else if is_refused && is_known_done {
            return Err("its service has answered `done`, so it cannot be taken as refused".into());
        } else if is_refused && (stage != Stage::Act || must_succeed) {
            return Err("this command must succeed, so it cannot be taken as refused".into());
        }
        self.machine.overruled.extend((is_unanswered && !is_known_done).then_some(commands));
        self.answer(outcome, None)
    }

    fn overrule_wait(&mut self, outcome: Outcome) -> Result<(), BoxError> {
        if self.step().waiting().is_none() {
            return Err("a branch can only be tried again".into());
        } else if outcome == Outcome::Refused && self.step().kind != Kind::Reversible {
            return Err("this wait comes after the pivot, so it cannot be taken as refused".into());
        }
        self.note(outcome.name(), "");
        // Otherwise a later wait would take the same event again.
        self.effects.has_taken_event =
            outcome == Outcome::Done && self.machine.held_event.is_some();
        if outcome == Outcome::Refused { self.give_up() } else { self.go_on() }
    }

    fn send(&mut self) -> Result<(), BoxError> {
        let (step, stage) = (self.step(), self.machine.stage);
        let (sending, what) = match (stage, step.remedies.first()) {
            (Stage::Last, _) => (&self.plan.if_aborted[0], "sent"),
            (Stage::Undo, Some(Remedy::Compensate(undo))) => (undo, "compensating"),
            (Stage::Undo | Stage::Correct, Some(Remedy::Correct(amends))) => (amends, "correcting"),
            _ => (step.command().ok_or("this step has no command")?, "sent"),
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
        let timeout = self.own_step().and_then(|step| step.timeout);
        self.effects.due = Some(Due::In(timeout.unwrap_or(self.plan.timeout)));
        Ok(())
    }

    fn time_out(&mut self) -> Result<(), BoxError> {
        self.note("timed out", "");
        if self.machine.stage != Stage::Act || !self.step().aborts_on_timeout() {
            return self.try_again();
        }
        self.give_up()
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
            self.machine.data = absorb(&self.machine.data, reply.as_bytes())?;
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
            _ => self.go_on(),
        }
    }

    fn try_again(&mut self) -> Result<(), BoxError> {
        let policy =
            self.own_step().and_then(|step| step.retry.as_ref()).unwrap_or(&self.plan.retry);
        self.machine.failures = self.machine.failures.saturating_add(1);
        self.machine.is_waiting = false;
        self.effects.due = policy.delay_after(self.machine.failures).map(Due::In);
        // After a timeout, the step may have been done, and then there is nothing to correct.
        let Machine { stage, is_unanswered, place, failures, .. } = *self.machine;
        match self.effects.due {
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
        let is_to_undo =
            |at: &usize| self.plan.steps[*at].remedy().is_some() && !self.machine.skips(*at);
        match (0..place).rfind(is_to_undo) {
            Some(place) => self.enter(place, Stage::Undo, unknown),
            None if self.plan.if_aborted.is_empty() => self.enter(0, Stage::Aborted, None),
            None => self.enter(0, Stage::Last, None),
        }
    }

    fn enter(&mut self, place: usize, stage: Stage, unknown: Option<u32>) -> Result<(), BoxError> {
        let Machine { data, commands, overruled, is_contradicted, skipped, cancel, .. } =
            std::mem::take(self.machine);
        *self.machine = Machine {
            data,
            commands,
            overruled,
            is_contradicted,
            skipped,
            cancel,
            place,
            stage,
            unknown,
            ..Machine::default()
        };
        match stage {
            Stage::Completed => self.note("completed", ""),
            Stage::Aborted => self.note("aborted", ""),
            _ => return self.begin(),
        }
        Ok(())
    }
}
