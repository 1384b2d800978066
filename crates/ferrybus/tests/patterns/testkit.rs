//! The testkit as a user's tests call it.

use ferrybus::saga::{Arm, Saga, Status, Step};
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

fn with_visas<'a>(saga: &'a Saga<Trip>, seats: &'a [Option<&str>]) -> SagaTest<'a, Trip, i32> {
    let trip = |id: &str| Trip { id: id.into(), seat: None };
    let test = SagaTest::new(saga, trip("short"), 0).or(trip("long"), 0).database_only();
    seats.iter().fold(test, |test, seat| {
        test.event(move |_, it| Visa { trip: it.id.clone(), seat: seat.map(str::to_owned) })
    })
}

#[test]
fn waits_time_out_and_are_cancelled_on_every_way_through_the_branches() {
    let saga = trip_with_visa();
    let runs = with_visas(&saga, &[Some("1A"), None]).fail_each_step(|_| ());
    let done = |id, fault| {
        let alike = runs.iter().filter(|run| run.data.id == id && run.fault == fault);
        Vec::from_iter(alike.map(|run| run.done.join(" ")))
    };
    assert_eq!(done("short", None), ["fly pay", "fly unfly"]);
    assert_eq!(done("short", Some(("visa", Fault::TimedOut))), ["fly unfly"]);
    assert_eq!(done("long", Some(("visa", Fault::Cancelled))), ["fly stay unstay unfly"]);
    assert_eq!(done("long", Some(("room", Fault::Cancelled))), ["fly stay unstay unfly"]);
    assert!(done("long", Some(("payment", Fault::Cancelled))).is_empty());
}

#[test]
fn a_step_that_only_a_timeout_leads_to_is_failed_too() {
    let first = visa("first").timeout(THREE_DAYS).or_continue();
    let remind = |arm: Arm<Trip>| {
        arm.then(Step::new("remind", Mail::of)).wait(visa("second").timeout(THREE_DAYS).or_park())
    };
    let saga = up_to_payment(1).wait(first).when("none?", |it| it.seat.is_none(), remind);
    let saga = saga.build().unwrap();
    let runs = with_visas(&saga, &[Some("1A")]).fail_each_step(|_| ());
    for fault in [("remind", Fault::ReplyLost), ("second", Fault::TimedOut)] {
        let run = runs.iter().find(|run| run.fault == Some(fault)).unwrap();
        assert_eq!(
            (run.status, run.done.join(" ")),
            (Status::Completed, "fly stay pay mail".into())
        );
    }
}

#[test]
#[should_panic(expected = "no run reaches `room`")]
fn an_arm_that_no_run_takes_is_found() {
    let visa = |_: &mut _, it: &Trip| Visa { trip: it.id.clone(), seat: Some("1A".into()) };
    let trip = Trip { id: "short".into(), seat: None };
    SagaTest::new(&trip_with_visa(), trip, ()).event(visa).fail_each_step(|_| ());
}

#[test]
#[should_panic(expected = "no run reaches the `abort` of `denied?`")]
fn an_abort_that_no_run_takes_is_found() {
    with_visas(&trip_with_visa(), &[Some("1A")]).fail_each_step(|_| ());
}

#[test]
#[should_panic(expected = "the event has the key \"other\", and the instance waits for \"a\"")]
fn an_event_that_could_never_end_its_wait_is_found() {
    let visa = |_: &mut _, _: &Trip| Visa { trip: "other".into(), seat: None };
    let trip = Trip { id: "a".into(), seat: None };
    SagaTest::new(&trip_with_visa(), trip, ()).event(visa).fail_each_step(|_| ());
}

#[test]
fn a_diagram_has_waits_and_the_way_back_through_each_arm() {
    let diagram = trip_with_visa().mermaid();
    for line in [
        r#"do1{"long#63;"} -->|yes| do2"#,
        "do1 -->|no| do3",
        r#"do3[/"wait: visa"/] -->|"visa"| do4"#,
        "do3 -.->|timed out| undo1",
        "do3 -.->|cancelled| undo1",
        r#"undo1{"long#63;"} -.->|it was yes| undo2"#,
        "undo1 -.->|it was no| undo0",
        "do5([abort]) -.-> undo1",
        "do6 -.->|refused| undo1",
    ] {
        assert!(diagram.contains(line), "{line} is not in {diagram}");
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
