use std::time::Duration;

use ferrybus_core::{IntegrationEvent, Json, RetryPolicy, Topic};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde::{Deserialize, Serialize};

use super::*;
use crate::saga::plan::Kind;
use crate::saga::wire::Outcome;
use crate::saga::{Arm, Command, Saga, SagaBuilder, Step, Wait};

#[derive(Serialize, Deserialize)]
struct Do(String);

impl IntegrationEvent for Do {
    const NAME: &'static str = "do";
    const TOPIC: &'static Topic = &Topic::unordered("work");
    type Codec = Json;
}

impl Command for Do {
    type Done = ();
    type Refusal = ();
}

fn step(name: &'static str) -> Step<(), Do> {
    Step::new(name, move |()| Do(name.into()))
}

fn reversible(name: &'static str) -> Step<(), Do> {
    step(name).compensate(move |()| Do(format!("-{name}")))
}

fn endless(name: &'static str) -> Wait<(), Do> {
    Wait::for_event(name, |()| "key", |_| "key")
}

fn wait(name: &'static str) -> Wait<(), Do> {
    endless(name).timeout(Duration::from_secs(1))
}

fn builder() -> SagaBuilder<()> {
    Saga::builder("test", 1).retry(RetryPolicy::new().attempts(2))
}

#[test]
fn an_impossible_shape_is_refused_with_its_cause() {
    let amends = |_: &()| Do("sorry".into());
    let maybe_past_pivot = || builder().when("a", |()| true, |arm| arm.pivot(step("b")));
    for (builder, cause) in [
        (builder(), "no step"),
        (builder().step(step("a")), "`a` needs `compensate`"),
        (builder().step(reversible("a")).step(reversible("a")), "earlier one"),
        (builder().step(reversible("a").correct(amends)), "only one"),
        (builder().step(reversible("a").timeout(Duration::ZERO)), "zero"),
        (builder().pivot(step("a")).pivot(step("b")), "second pivot"),
        (builder().pivot(reversible("a")), "never undone"),
        (builder().pivot(step("a")).step(reversible("b")), "after its pivot"),
        (builder().pivot(step("a")).then(reversible("b")), "never compensated"),
        (builder().step(reversible("a")).then(step("b")), "no pivot"),
        (builder().wait(endless("a")), "`a` could wait for ever"),
        (builder().wait(wait("a").timeout(Duration::MAX)), "only one `timeout`"),
        (builder().pivot(step("a")).wait(wait("b")), "`or_continue` or `or_park`"),
        (builder().when("a", |()| true, |arm| arm), "no step in either arm"),
        (builder().when("a", |()| true, |arm| arm.step(step("b"))), "`b` needs `compensate`"),
        (builder().when("a", |()| true, |arm| arm.wait(wait("a"))), "earlier one"),
        (builder().when("a", |()| true, |arm| arm.abort().wait(wait("b"))), "after `abort`"),
        (builder().pivot(step("a")).when("b", |()| true, Arm::abort), "aborts after the pivot"),
        (maybe_past_pivot().step(reversible("c")), "after its pivot"),
        (maybe_past_pivot().wait(wait("c")), "after its pivot"),
        (maybe_past_pivot().pivot(step("c")), "second pivot"),
        (
            builder().branch("a", |()| true, |it| it.pivot(step("b")), |it| it.then(step("c"))),
            "no pivot",
        ),
        (Saga::builder("a b", 1).pivot(step("a")), "name"),
    ] {
        let error = builder.build().unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_name_stays_text_in_the_diagram() {
    let diagram = builder().pivot(step(r#"a"] --> <b>"#)).build().unwrap().mermaid();
    assert!(diagram.contains(r#"do0{{"a#34;#93; --#62; #60;b#62;"}} -->|done|"#), "{diagram}");
}

#[test]
fn a_step_that_is_done_stays_done_when_the_definition_fails() {
    let broken = Step::new("b", |()| -> Do { panic!("as planned") });
    let unreadable = step("a").on_done(|(), ()| panic!("as planned"));
    for (saga, step) in
        [(builder().pivot(step("a")).then(broken), "b"), (builder().pivot(unreadable), "a")]
    {
        let (plan, mut machine) = (saga.build().unwrap().0, Machine::new("null".into()));
        machine.advance(&plan, Input::Due);
        let notes = machine.advance(&plan, Input::Reply(1, Outcome::Done, "null".into())).notes;
        assert_eq!((notes[0].what, machine.step_name(&plan)), ("done", step));
        let notes = machine.advance(&plan, Input::Resume(Resume::AsRefused)).notes;
        assert!(machine.status() == Status::Parked && notes[0].detail.contains("cannot be taken"));
    }
}

fn inputs() -> impl Strategy<Value = Vec<(u8, u32)>> {
    prop::collection::vec((0..6_u8, 0..3_u32), 0..30)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(7), ..ProptestConfig::default() })]

    /// Whatever is lost, late, repeated or refused, and however often an operator says to retry.
    #[test]
    fn a_saga_ends_complete_or_with_every_possible_effect_undone_in_reverse(inputs in inputs()) {
        let saga = builder()
            .step(reversible("a"))
            .step(step("check").nothing_to_undo())
            .step(reversible("b"))
            .pivot(step("pivot"))
            .then(step("c"))
            .if_aborted(|()| Do("last".into()))
            .build()
            .unwrap();
        let (mut machine, mut sent, mut refused) = (Machine::new("null".into()), Vec::<String>::new(), Vec::new());
        for (kind, age) in [(0, 0)].into_iter().chain(inputs).chain([(5, 0), (3, 0)].repeat(8)) {
            let command = machine.commands.saturating_sub(age);
            let input = match kind {
                0 | 1 if machine.is_parked => continue,
                0 | 1 => Input::Due,
                2 => Input::Reply(command, Outcome::Refused, "null".into()),
                3 | 4 => Input::Reply(command, Outcome::Done, "null".into()),
                _ => Input::Resume(Resume::Retry),
            };
            if kind == 2 && machine.awaits(command) {
                refused.extend(sent.last().cloned());
            }
            if let Some(outgoing) = machine.advance(&saga.0, input).outgoing {
                sent.push(serde_json::from_slice(outgoing.message.body()).unwrap());
            }
        }
        sent.dedup();
        let all = ["a", "check", "b", "pivot", "c"];
        if machine.status() == Status::Completed {
            prop_assert_eq!(sent, all);
        } else {
            let taken = &all[..sent.iter().take_while(|name| all.contains(&&***name)).count()];
            let is_refused = |name: &str| refused.iter().any(|other| other == name);
            prop_assert!(machine.status() == Status::Aborted && (taken.len() < 4 || is_refused("pivot")));
            let undone = ["b", "a"].into_iter().filter(|name| taken.contains(name) && !is_refused(name));
            let expected = Vec::from_iter(undone.map(|name| format!("-{name}")).chain(["last".into()]));
            prop_assert_eq!(&sent[taken.len()..], expected);
        }
    }

    /// The same with waits and branches, and with a cancel at any moment.
    #[test]
    fn only_the_arm_that_was_taken_is_undone_and_a_cancel_that_wins_aborts(
        inputs in prop::collection::vec(0..8_u8, 0..20),
        is_yes: bool,
    ) {
        let yes = |arm: Arm<()>| arm.step(reversible("yes")).wait(wait("event"));
        let no = |arm: Arm<()>| arm.wait(Wait::for_duration("pause", |()| Duration::ZERO)).step(reversible("no"));
        let saga = builder()
            .step(reversible("a"))
            .branch("which", move |()| is_yes, yes, no)
            .step(reversible("b"))
            .pivot(step("pivot"))
            .wait(wait("after").or_park())
            .then(step("c"))
            .build()
            .unwrap();
        let (mut machine, mut sent, mut refused) = (Machine::new("null".into()), Vec::<String>::new(), Vec::new());
        let mut sent_by_cancel = None;
        for kind in [0].into_iter().chain(inputs).chain([4, 2, 5, 0].repeat(40)) {
            let can_cancel = machine.forward_place().is_some_and(|at| saga.0.steps[at].kind == Kind::Reversible);
            let input = match kind {
                0 if !machine.is_parked => Input::Due,
                1 if machine.is_unanswered => {
                    refused.extend(sent.last().cloned());
                    Input::Reply(machine.commands, Outcome::Refused, "null".into())
                }
                2 | 3 => Input::Reply(machine.commands, Outcome::Done, "null".into()),
                4 if machine.is_parked => Input::Resume(Resume::Retry),
                5 if machine.is_listening && machine.cancel == Cancel::No => Input::Event(b"\"\"".into()),
                // A reply may get there before the signal of a cancel does.
                6 | 7 if can_cancel && !machine.ends_undone() => {
                    (machine.cancel, sent_by_cancel) = (Cancel::Asked, Some(sent.len()));
                    if kind == 6 { Input::Cancel } else { continue }
                }
                _ => continue,
            };
            if let Some(outgoing) = machine.advance(&saga.0, input).outgoing {
                sent.push(serde_json::from_slice(outgoing.message.body()).unwrap());
            }
        }
        if let Some(count) = sent_by_cancel {
            prop_assert!(machine.status() == Status::Aborted && sent[count..].iter().all(|it| it.starts_with('-')));
        }
        sent.dedup();
        let all = ["a", if is_yes { "yes" } else { "no" }, "b", "pivot", "c"];
        if machine.status() == Status::Completed {
            prop_assert_eq!(sent, all);
        } else {
            let count = sent.iter().take_while(|name| !name.starts_with('-')).count();
            prop_assert!(machine.status() == Status::Aborted && sent[..count] == all[..count]);
            let undone = all[..count].iter().rev().filter(|name| !refused.iter().any(|other| other == *name));
            prop_assert_eq!(&sent[count..], Vec::from_iter(undone.map(|name| format!("-{name}"))));
        }
    }
}
