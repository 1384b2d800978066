use ferrybus_core::{IntegrationEvent, Json, RetryPolicy};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::saga::{Command, Saga, SagaBuilder, Step};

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

fn builder() -> SagaBuilder<()> {
    Saga::builder("test", 1).retry(RetryPolicy::new().attempts(2))
}

#[test]
fn an_impossible_shape_is_refused_with_its_cause() {
    let amends = |_: &()| Do("sorry".into());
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
}
