use std::collections::{HashMap, HashSet, VecDeque};
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};

use ferrybus_core::{Codec, IntegrationEvent, Message};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::saga::machine::{Cancel, Input, Machine, Note, Outgoing};
use crate::saga::plan::{Action, Kind, Plan, PlannedStep};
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
    /// Its event does not come in time. If that parks the saga, it comes late.
    TimedOut,
    /// The instance is cancelled. That is tried before the pivot: at each wait, and at each command
    /// if the saga has `on_cancelled`.
    Cancelled,
}

/// How a run departs from the plain one at a step.
#[derive(Clone, Copy)]
enum Injection {
    Fault(Fault),
    /// Another of the events that were given for a wait.
    Event(usize),
}

/// One run of a saga, at its end.
#[derive(Debug)]
#[non_exhaustive]
pub struct Run<D, W> {
    /// The step that went wrong last, and how. The first run has none.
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
type MakeEvent<'a, W> = Box<dyn Fn(&mut W, &str) -> Message + 'a>;

/// Runs a saga against fakes of its services, which share a world `W`. They behave as a
/// [`Participant`](crate::saga::Participant) does.
#[must_use = "nothing is run without `fail_each_step`"]
pub struct SagaTest<'a, D, W> {
    saga: &'a Saga<D>,
    /// The data as JSON, and the world.
    starts: Vec<(String, W)>,
    events: HashMap<&'static str, Vec<MakeEvent<'a, W>>>,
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
        let (acts, events, refusals) = Default::default();
        Self {
            saga,
            starts: vec![(json(&data), world)],
            acts,
            events,
            refusals,
            is_database_only: false,
        }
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

    /// An event that ends a wait, and what its coming does to the world. Each wait needs one. If a
    /// type has several, such as an approval and a rejection, each gets a run.
    pub fn event<E: IntegrationEvent>(mut self, make: impl Fn(&mut W, &D) -> E + 'a) -> Self {
        let make = move |world: &mut W, data: &str| {
            let data = serde_json::from_str(data).expect("data that can be read back");
            Message::from_event(&make(world, &data)).expect("an event that can be written")
        };
        self.events.entry(E::NAME).or_default().push(Box::new(make));
        self
    }

    /// Also makes every run from this data and this world, so as to reach other arms of a branch.
    pub fn or(mut self, data: D, world: W) -> Self {
        self.starts.push((json(&data), world));
        self
    }

    /// Runs the saga once with no fault, and then with each [`Fault`] at each step, on every way
    /// through its branches that those runs find. It fails if no run reaches some step.
    ///
    /// Each run must end with no operator's help, and one that aborts must have compensated what
    /// was done, in reverse. `check` then judges the world, such as that no stock is left reserved.
    #[track_caller]
    pub fn fail_each_step(&self, check: impl Fn(&Run<D, W>)) -> Vec<Run<D, W>> {
        let (plan, mut runs, mut reached) = (&*self.saga.0, Vec::new(), HashSet::new());
        for start in &self.starts {
            let (mut scripts, mut visited) = (VecDeque::from([Vec::new()]), HashSet::new());
            while let Some(script) = scripts.pop_front() {
                let (mut notes, mut path) = (Vec::new(), Vec::new());
                let checked = self.run(start, &script, &mut notes, &mut path).and_then(|run| {
                    let passed = catch_unwind(AssertUnwindSafe(|| check(&run)));
                    passed.map(|()| run).map_err(|_| "its check failed, as shown above".to_owned())
                });
                match checked {
                    Ok(run) => runs.push(run),
                    Err(problem) => panic!("{}", report(plan, &script, &problem, &notes)),
                }
                path.dedup();
                // A step gets its faults once for each way that leads to it.
                for (index, &place) in path.iter().enumerate() {
                    if visited.insert(path[..=index].to_vec()) {
                        let extended = |injection| [&script[..], &[(place, injection)]].concat();
                        scripts.extend(
                            self.injections_at(&plan.steps[place]).into_iter().map(extended),
                        );
                    }
                }
                reached.extend(path);
            }
        }
        if let Some(place) = (0..plan.steps.len()).find(|place| !reached.contains(place)) {
            let PlannedStep { name, action, .. } = &plan.steps[place];
            let what = if matches!(action, Action::Abort) { "the `abort` of " } else { "" };
            panic!(
                "no run reaches {what}`{name}`; add data that leads there with `or`, or an `event`"
            );
        }
        runs
    }

    fn injections_at(&self, step: &PlannedStep) -> Vec<Injection> {
        let mut injections = Vec::new();
        if step.command().is_some() {
            injections.extend(
                [Fault::Refused, Fault::CommandLost, Fault::ReplyLost].map(Injection::Fault),
            );
        } else if let Some(event) = step.waiting().and_then(|it| it.event.as_ref()) {
            injections.push(Injection::Fault(Fault::TimedOut));
            injections
                .extend((1..self.events.get(event.name).map_or(0, Vec::len)).map(Injection::Event));
        }
        // But for `on_cancelled`, a cancel during a command does what a timeout does.
        let differs = step.command().is_some() && self.saga.0.on_cancelled.is_some();
        if step.kind == Kind::Reversible && (differs || step.waiting().is_some()) {
            injections.push(Injection::Fault(Fault::Cancelled));
        }
        injections
    }

    fn make_event(&self, number: usize, machine: &Machine, world: &mut W) -> Result<Input, String> {
        let step = machine.listening_place().map(|place| &self.saga.0.steps[place]);
        let Some(event) = step.and_then(|step| step.waiting()?.event.as_ref()) else {
            return Ok(Input::Due);
        };
        let makers = self.events.get(event.name);
        let make = &makers.ok_or(format!("a wait needs `event` for `{}`", event.name))?[number];
        let payload = make(world, &machine.data).body().to_vec();
        match [(event.key_of_event)(&payload), (event.key_of_data)(&machine.data)].map(Result::ok) {
            [Some(got), Some(wanted)] if got != wanted => {
                Err(format!("the event has the key {got:?}, and the instance waits for {wanted:?}"))
            }
            _ => Ok(Input::Event(payload)),
        }
    }

    fn run(
        &self,
        (data, world): &(String, W),
        script: &[(usize, Injection)],
        notes: &mut Vec<Note>,
        path: &mut Vec<usize>,
    ) -> Result<Run<D, W>, String> {
        let (plan, mut pending) =
            (&*self.saga.0, HashMap::<_, _>::from_iter(script.iter().copied()));
        let (mut machine, mut world, mut input) =
            (Machine::new(data.clone()), world.clone(), Input::Due);
        let (mut replies, mut done, mut acted) = (HashMap::new(), Vec::new(), HashSet::new());
        // A wait that has parked its saga is ended by a late event.
        while matches!(machine.status(), Status::Running | Status::Compensating)
            || matches!(input, Input::Event(_))
        {
            if notes.len() > 10_000 {
                return Err("the saga does not end".into());
            } else if matches!(input, Input::Cancel) {
                machine.cancel = Cancel::Asked;
            }
            let effects = machine.advance(plan, std::mem::replace(&mut input, Input::Due));
            notes.extend(effects.notes);
            path.extend(effects.begun);
            let injection = machine.forward_place().and_then(|place| pending.remove(&place));
            let Some(Outgoing { message, number, undoes, acts, .. }) = effects.outgoing else {
                input = match injection {
                    Some(Injection::Fault(Fault::TimedOut)) => Input::Due,
                    Some(Injection::Fault(Fault::Cancelled)) => Input::Cancel,
                    Some(Injection::Event(number)) => {
                        self.make_event(number, &machine, &mut world)?
                    }
                    _ => {
                        pending.extend(machine.forward_place().zip(injection));
                        self.make_event(0, &machine, &mut world)?
                    }
                };
                continue;
            };
            let name = message.event_type().unwrap_or_default();
            let (outcome, reply) = match injection {
                Some(Injection::Fault(Fault::CommandLost)) => continue,
                Some(Injection::Fault(Fault::Refused)) => {
                    let is_for_good = |place: &usize| plan.steps[*place].remedy().is_some();
                    pending.extend(acts.filter(is_for_good).zip(injection));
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
            input = match injection {
                Some(Injection::Fault(Fault::ReplyLost)) => Input::Due,
                Some(Injection::Fault(Fault::Cancelled)) => Input::Cancel,
                _ => Input::Reply(number, outcome, reply.unwrap_or("null".into())),
            };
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
        let fault = script.iter().rev().find_map(|(place, injection)| match injection {
            Injection::Fault(fault) => Some((plan.steps[*place].name, *fault)),
            Injection::Event(_) => None,
        });
        Ok(Run { fault, status: machine.status(), done, data, world })
    }
}

fn report(plan: &Plan, script: &[(usize, Injection)], problem: &str, notes: &[Note]) -> String {
    let name = |(place, injection): &(usize, Injection)| match injection {
        Injection::Fault(fault) => format!("{fault:?} at `{}`", plan.steps[*place].name),
        Injection::Event(number) => {
            format!("event {} at `{}`", number + 1, plan.steps[*place].name)
        }
    };
    let names = Vec::from_iter(script.iter().map(name)).join(" and ");
    let names = if names.is_empty() { "no fault" } else { &names };
    let line = |Note { step, what, detail }: &Note| format!("\n  {step:20} {what} {detail}");
    format!("with {names}, {problem}:{}", String::from_iter(notes.iter().map(line)))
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
