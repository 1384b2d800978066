//! Holds a trace to the guarantees. It uses nothing of ferrybus.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::scenario::{Scenario, Symptom};
use crate::trace::{Ending, Entry, Event, Name, Nature, ProcessId};

/// So many different messages that fail in a row must be taken for an outage.
const AN_OUTAGE: usize = 10;

/// A guarantee.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    /// A confirmed message is stored, one that was certainly refused is not, and a key's are stored in order.
    Publishing,
    /// Every stored message is handled or dead-lettered.
    NothingLost,
    /// A message first finishes after the earlier ones of its key.
    KeyOrder,
    /// No two handlers run for one key at once.
    OneAtATime,
    /// With no fault and no change of instances, no message succeeds twice.
    NoDuplicates,
    /// A retry is never early.
    Delays,
    /// A message is dead-lettered only for its own failures, and after all its attempts.
    DeadLetters,
    /// A message is blamed for a crash only if the process kept dying with it alone, and others finished between.
    Blame,
    /// The concurrency, the rate limit, a pause and the time for a stop are kept to.
    Limits,
    /// Neither a blocked key nor an outage that is over keeps other messages waiting.
    Promptness,
    /// Once the faults have ended, everything finishes and health is green.
    Drains,
    /// Nothing panics, and no consumer fails.
    NoPanic,
}

/// How a run broke a guarantee.
#[derive(Clone, Debug)]
pub struct Violation {
    /// Which one.
    pub rule: Rule,
    /// What happened.
    pub text: String,
}

#[derive(Clone, Copy)]
struct Call {
    number: u64,
    attempt: u32,
    began: Duration,
}

#[derive(Default)]
struct ProcessFacts {
    running: Vec<(Name, Call)>,
    starts: Vec<Duration>,
    /// Whether its latest write said that a message is about to run alone.
    has_announced: bool,
    paused_since: Option<Duration>,
    /// The messages, or keys, that have failed a first attempt since its last success, with their calls.
    streak: BTreeSet<((Option<u16>, u32), u64)>,
    /// The messages whose latest attempt failed in what was plainly an outage.
    in_outage: BTreeSet<Name>,
}

#[derive(Default)]
struct MessageFacts {
    is_refused: bool,
    stored: Option<Duration>,
    finished: Option<Duration>,
    calls: u32,
    calls_since_delay: u32,
    /// When it asked for a delay, in which attempt, and in which process.
    delayed: Option<(Duration, u32, ProcessId)>,
    /// When its retry was due, if that has come only earlier.
    missed_due: Option<Duration>,
    /// How many messages had succeeded at each death with it running alone.
    deaths_alone: Vec<usize>,
    /// Whether it was ever in a call that failed or was cancelled, but for an unavailable dependency.
    has_failed: bool,
}

struct Checker<'a> {
    scenario: &'a Scenario,
    now: Duration,
    messages: BTreeMap<Name, MessageFacts>,
    processes: BTreeMap<ProcessId, ProcessFacts>,
    /// For each key, the stored messages that have not finished, and the last that was stored.
    unfinished: BTreeMap<u16, (BTreeSet<Name>, u32)>,
    successes: usize,
    /// How many messages had succeeded each time that a process died between such a write and the handler.
    announced_deaths: Vec<usize>,
    violations: Vec<Violation>,
}

pub fn check(scenario: &Scenario, trace: &[Entry]) -> Vec<Violation> {
    let (messages, processes, unfinished, violations) = Default::default();
    let mut checker = Checker {
        scenario,
        now: Duration::ZERO,
        messages,
        processes,
        unfinished,
        successes: 0,
        announced_deaths: Vec::new(),
        violations,
    };
    for (time, event) in trace {
        checker.now = *time;
        checker.take(event);
    }
    checker.check_promptness();
    checker.violations
}

impl Checker<'_> {
    fn require(&mut self, holds: bool, rule: Rule, text: impl FnOnce() -> String) {
        if !holds {
            self.violations
                .push(Violation { rule, text: format!("at {:.3?}, {}", self.now, text()) });
        }
    }

    fn facts(&mut self, name: Name) -> &mut MessageFacts {
        self.messages.entry(name).or_default()
    }

    fn process(&mut self, id: ProcessId) -> &mut ProcessFacts {
        self.processes.entry(id).or_default()
    }

    fn take(&mut self, event: &Event) {
        match *event {
            Event::Offered { name, is_behind_refusal } => {
                self.facts(name).is_refused = is_behind_refusal
            }
            Event::Stored(name) => self.stored(name),
            Event::Confirmed(name) | Event::PublishFailed { name, is_certain: true } => {
                let holds =
                    self.facts(name).stored.is_some() == matches!(event, Event::Confirmed(_));
                self.require(holds, Rule::Publishing, || {
                    format!("the result was wrong: {event:?}")
                });
                self.facts(name).is_refused = !matches!(event, Event::Confirmed(_));
            }
            Event::Began { process, name, attempt, call } => {
                self.began(process, name, Call { number: call, attempt, began: self.now });
            }
            Event::Ended { process, name, call, ending } => self.ended(process, name, call, ending),
            Event::DeadLettered { process, name, kind, attempts } => {
                self.dead_lettered(process, name, kind, attempts)
            }
            Event::Died(process) => {
                let (successes, facts) = (self.successes, self.process(process));
                match std::mem::take(&mut facts.running)[..] {
                    [(name, _)] => self.facts(name).deaths_alone.push(successes),
                    [] if facts.has_announced => self.announced_deaths.push(successes),
                    _ => {}
                }
            }
            Event::Recorded { process, ref changes } => {
                self.process(process).has_announced =
                    changes.iter().any(|it| it.0.contains("note") && it.1.is_some());
            }
            Event::Stopped { process, took } => {
                let longest = self.scenario.settings.shutdown_timeout + Duration::from_secs(12);
                let holds = took <= longest && self.process(process).running.is_empty();
                self.require(holds, Rule::Limits, || {
                    format!("the stop of {process} took {took:?}, or left a handler")
                });
            }
            Event::Paused(process) => self.process(process).paused_since = Some(self.now),
            Event::Resumed(process) => self.process(process).paused_since = None,
            Event::Finished { backlog, ref problems } => {
                self.require(backlog == 0 && problems.is_empty(), Rule::Drains, || {
                    format!("{event:?}")
                });
                let early =
                    self.messages.iter().find_map(|(name, it)| Some((*name, it.missed_due?)));
                self.require(early.is_none(), Rule::Delays, || {
                    format!("this was not yet due: {early:?}")
                });
                let is_lost =
                    |it: &(&Name, &MessageFacts)| it.1.stored.is_some() && it.1.finished.is_none();
                let lost = self.messages.iter().find(is_lost).map(|(name, _)| *name);
                self.require(backlog > 0 || lost.is_none(), Rule::NothingLost, || {
                    format!("{lost:?} is gone")
                });
            }
            Event::Broke(ref text) => self.require(false, Rule::NoPanic, || text.clone()),
            _ => {}
        }
    }

    fn stored(&mut self, name: Name) {
        let (now, facts) = (self.now, self.facts(name));
        let (is_refused, is_first) = (facts.is_refused, facts.stored.is_none());
        facts.stored.get_or_insert(now);
        self.require(!is_refused, Rule::Publishing, || {
            format!("{name:?} was stored, and should have been refused")
        });
        if let Some(key) = name.key.filter(|_| is_first) {
            let (unfinished, last) = self.unfinished.entry(key).or_default();
            unfinished.insert(name);
            let is_in_order = std::mem::replace(last, name.number) <= name.number;
            self.require(is_in_order, Rule::Publishing, || {
                format!("{name:?} was stored after a later one")
            });
        }
    }

    fn began(&mut self, process: ProcessId, name: Name, call: Call) {
        let (now, settings, skew) = (self.now, &self.scenario.settings, self.scenario.clock_skew);
        let facts = self.facts(name);
        facts.calls += 1;
        if let (Nature::Waits(seconds), Some((asked, attempt, asker))) =
            (name.nature, facts.delayed)
        {
            let due = asked + Duration::from_secs(seconds.into());
            // A second copy has a history of its own, and so has an ordered message that has moved.
            let is_that_retry = call.attempt > attempt
                && facts.calls_since_delay == 0
                && (name.key.is_none() || process == asker);
            facts.calls_since_delay += 1;
            // If the retry comes on time as well, the early one was such a copy.
            if now + skew >= due {
                facts.missed_due = None;
            } else if is_that_retry {
                facts.missed_due = Some(due);
            }
        }
        let facts = self.process(process);
        facts.running.push((name, call));
        facts.starts.push(now);
        let calls = BTreeSet::from_iter(facts.running.iter().map(|(_, call)| call.number)).len();
        let lately = facts
            .starts
            .iter()
            .rev()
            .take_while(|start| now - **start < Duration::from_secs(1))
            .count();
        // A timer may be a few milliseconds late, and a batch goes whole.
        let allowed = settings
            .rate_limit
            .map_or(usize::MAX, |rate| rate as usize * 101 / 100 + settings.batch.unwrap_or(1));
        let holds = calls <= settings.concurrency
            && lately <= allowed
            && facts.paused_since.is_none_or(|since| since == now);
        self.require(holds, Rule::Limits, || {
            format!("{process} began {name:?}, with {calls} calls and {lately} in a second")
        });
    }

    fn ended(&mut self, process: ProcessId, name: Name, number: u64, ending: Ending) {
        let (now, timeout) = (self.now, self.scenario.settings.handler_timeout);
        let running = &mut self.process(process).running;
        let Some(place) =
            running.iter().position(|(other, its)| (*other, its.number) == (name, number))
        else {
            return;
        };
        let (_, call) = running.remove(place);
        // One may begin in the very moment in which another is cancelled.
        let overlaps = |(other, its): &&(Name, Call)| {
            name.key.is_some() && other.key == name.key && its.began.max(call.began) < now
        };
        let beside =
            self.processes.values().flat_map(|it| &it.running).find(overlaps).map(|it| it.0);
        self.require(beside.is_none(), Rule::OneAtATime, || {
            format!("{name:?} ran beside {beside:?}")
        });

        let facts = self.process(process);
        let is_timeout = ending == Ending::Cancelled && now - call.began >= timeout;
        if ending == Ending::Succeeded {
            facts.streak.clear();
            facts.in_outage.remove(&name);
        } else if ending == Ending::Outage || is_timeout {
            let identity = (name.key, if name.key.is_some() { 0 } else { name.number });
            facts.streak.extend((call.attempt == 1).then_some((identity, call.number)));
            // The runtime hears of a batch's failures only once the whole call has ended.
            let has_ended =
                |number: &u64| facts.running.iter().all(|(_, call)| call.number != *number);
            let known = facts.streak.iter().filter(|(_, number)| has_ended(number));
            let failed = BTreeSet::from_iter(known.map(|(identity, _)| identity)).len();
            // No pause can have run out before this time.
            let is_plain = failed >= AN_OUTAGE && now < self.scenario.settings.max_pause;
            let in_outage = &mut self.process(process).in_outage;
            if is_plain {
                in_outage.insert(name)
            } else {
                in_outage.remove(&name)
            };
        } else {
            facts.in_outage.remove(&name);
        }
        // A batch fails as a whole if another of its messages hangs or panics, even after this one has ended.
        let is_batched = name.key.is_none() && self.scenario.settings.batch.is_some();
        let facts = self.facts(name);
        facts.has_failed |=
            is_batched || !matches!(ending, Ending::Succeeded | Ending::Unavailable);
        match ending {
            Ending::Succeeded => {
                let holds = facts.finished.is_none()
                    || is_batched
                    || !self.scenario.is_calm()
                    || self.scenario.consumers > 1;
                self.require(holds, Rule::NoDuplicates, || format!("{name:?} succeeded twice"));
                self.successes += 1;
                self.finished(name);
            }
            Ending::Failed if !is_batched => facts.delayed = Some((now, call.attempt, process)),
            _ => {}
        }
    }

    fn finished(&mut self, name: Name) {
        let now = self.now;
        self.facts(name).finished.get_or_insert(now);
        let Some((unfinished, _)) = name.key.and_then(|key| self.unfinished.get_mut(&key)) else {
            return;
        };
        let earlier = unfinished
            .first()
            .copied()
            .filter(|first| unfinished.contains(&name) && *first != name);
        unfinished.remove(&name);
        self.require(earlier.is_none(), Rule::KeyOrder, || {
            format!("{name:?} overtook {earlier:?}")
        });
    }

    fn dead_lettered(&mut self, process: ProcessId, name: Name, kind: &str, attempts: u32) {
        let text = || format!("{name:?} was dead-lettered as `{kind}` after {attempts} attempts");
        let (allowed, in_outage) =
            (self.scenario.settings.attempts, self.process(process).in_outage.contains(&name));
        let (announced, facts) = (self.announced_deaths.clone(), self.facts(name));
        if kind == "crash" {
            let deaths = &facts.deaths_alone;
            let all = || deaths.iter().chain(&announced);
            let is_proven = deaths.len() >= 2 && all().min() < all().max();
            // One that hangs can be hit by kills from outside again and again, and then looks the same.
            let is_plausible = matches!(name.nature, Nature::KillsTheProcess | Nature::Hangs);
            self.require(is_proven && is_plausible, Rule::Blame, text);
        } else {
            let holds = match kind {
                "permanent" => name.nature == Nature::Refused,
                "transient" | "timeout" | "panic" => {
                    let is_spared = in_outage && name.nature == Nature::Healthy;
                    facts.has_failed && !is_spared && attempts >= allowed && facts.calls >= attempts
                }
                _ => false,
            };
            self.require(holds, Rule::DeadLetters, text);
        }
        self.finished(name);
    }

    /// In a calm run whose other messages are quick, each but those of the hot key must finish within 30 s of when it could.
    fn check_promptness(&mut self) {
        let Scenario { workload, settings, outages, .. } = self.scenario;
        let is_quick = workload.natures.is_empty()
            && workload.longest_work <= Duration::from_millis(10)
            && settings.rate_limit.is_none()
            && settings.backoff <= Duration::from_secs(1);
        if !self.scenario.is_calm() || !is_quick {
            return;
        }
        // The last call that hangs takes its time to fail.
        let hang = |symptom| {
            if symptom == Symptom::Timeout { settings.handler_timeout } else { Duration::ZERO }
        };
        let outages_end = outages
            .iter()
            .map(|it| it.from + it.length + hang(it.symptom))
            .max()
            .unwrap_or_default();
        let is_late = |(name, facts): &(&Name, &MessageFacts)| {
            let due = facts.stored.map(|stored| stored.max(outages_end) + Duration::from_secs(30));
            name.key != Some(0)
                && due.is_some_and(|due| facts.finished.is_none_or(|finished| finished > due))
        };
        let late = self.messages.iter().find(is_late).map(|(name, facts)| (*name, facts.finished));
        self.require(late.is_none(), Rule::Promptness, || format!("this finished late: {late:?}"));
    }
}
