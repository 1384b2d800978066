//! The testkit as a user's tests call it.

use ferrybus::saga::{Saga, Status, Step};
use ferrybus::testkit::{Fault, SagaTest, given, stored_event};

use crate::account::{Account, moves};
use crate::trip::*;

fn seats_held(saga: &Saga<Trip>) -> SagaTest<'_, Trip, i32> {
    let change = |seats: &mut i32, by| {
        *seats += by;
        None
    };
    SagaTest::new(saga, Trip::default(), 0)
        .database_only()
        .on(move |seats, _: Fly| change(seats, 1))
        .on(move |seats, _: Unfly| change(seats, -1))
}

#[test]
fn one_call_fails_and_times_out_every_step() {
    let saga = trip();
    let runs = seats_held(&saga)
        .fail_each_step(|run| assert_eq!(run.world, i32::from(run.status == Status::Completed)));
    let done = |fault| runs.iter().find(|run| run.fault == Some(fault)).unwrap().done.join(" ");
    assert_eq!(runs.len(), 13);
    assert_eq!(done(("room", Fault::CommandLost)), "fly unfly");
    assert_eq!(done(("room", Fault::ReplyLost)), "fly stay unstay unfly");
    assert_eq!(done(("payment", Fault::ReplyLost)), "fly stay pay mail");
    assert_eq!(done(("tickets", Fault::Refused)), "fly stay pay phone");
}

#[test]
#[should_panic(expected = "with ReplyLost at `flight`, its check failed")]
fn a_missing_compensation_is_found() {
    let saga = Saga::builder("trip", 1).step(flight().nothing_to_undo()).build().unwrap();
    seats_held(&saga)
        .fail_each_step(|run| assert_eq!(run.world, i32::from(run.status == Status::Completed)));
}

#[test]
#[should_panic(expected = "with CommandLost at `flight`, its check failed")]
fn a_compensation_that_harms_when_there_is_nothing_to_undo_is_found() {
    SagaTest::new(&trip(), Trip::default(), true)
        .on(|is_free, _: Fly| std::mem::take(is_free).then(String::new))
        .on(|is_free, _: Unfly| {
            *is_free = !*is_free;
            None
        })
        .fail_each_step(|run| assert_eq!(run.world, run.status == Status::Aborted));
}

#[test]
fn amends_through_another_service_wait_until_the_step_is_known_to_be_done() {
    let builder = || Saga::builder("trip", 1);
    let refusal = builder().step(flight().compensate(Unstay::of)).build().unwrap_err();
    assert!(refusal.to_string().contains("another topic"), "{refusal}");
    let saga = builder().step(flight().correct(Phone::of)).build().unwrap();
    seats_held(&saga).fail_each_step(|run| assert_ne!(run.done, ["phone"]));
}

#[test]
fn a_diagram_has_each_way_back_and_no_markup_from_a_name() {
    let diagram = up_to_payment(1).then(Step::new("\"]<b>", Mail::of)).build().unwrap().mermaid();
    for line in [
        "do1 -.->|timed out| undo1",
        r#"undo1["undo: unstay"] -.-> undo0"#,
        r##"do3["#34;#93;#60;b#62;"]"##,
    ] {
        assert!(diagram.contains(line), "{diagram}");
    }
}

#[test]
fn given_when_then() {
    let old = stored_event::<Account>("Moved", 1, r#"{"pounds":2}"#);
    assert_eq!(given::<Account>([old]).when(-150).then(moves([-150])).cents, 50);
    given::<Account>(moves([1])).when(-2).then_refused("overdrawn");
}

#[test]
#[should_panic(expected = "other events followed")]
fn other_events_fail_the_test() {
    given::<Account>([]).when(1).then(moves([2]));
}
