//! A few hundred seeds, the planted bugs, and determinism.

use clap::ValueEnum;
use ferrybus_simulation::{Plant, Profile, Rule, run, run_many};

#[test]
fn a_hundred_seeds_pass_on_each_profile() {
    for profile in Profile::value_variants() {
        let row = run_many(*profile, 100, None);
        assert!(row.messages > 1000, "only {} messages on {profile}", row.messages);
        assert!(row.failed_seeds.is_empty(), "{:?} failed on {profile}", row.failed_seeds);
    }
}

#[test]
fn instances_that_pass_poison_messages_around_do_not_pause_for_ever() {
    assert!(run(Profile::PushQueue, 9695, None).violations.is_empty());
}

#[test]
fn a_seed_gives_the_same_trace_each_time() {
    for (seed, profile) in (100..124).zip(Profile::value_variants().iter().cycle()) {
        let trace = move || run(*profile, seed, None).describe();
        let on_another_thread = std::thread::spawn(trace).join().unwrap();
        assert!(trace() == on_another_thread, "seed {seed} on {profile}");
    }
}

#[test]
fn the_checker_finds_each_planted_bug() {
    for (plant, profile, rule) in [
        (Plant::AckBeforeStore, Profile::PushQueue, Rule::NothingLost),
        (Plant::RequeueAtTheBack, Profile::VisibilityQueue, Rule::KeyOrder),
        (Plant::EarlyHandOver, Profile::Log, Rule::OneAtATime),
        (Plant::NoDelays, Profile::PushQueue, Rule::Delays),
        (Plant::NoBreaker, Profile::VisibilityQueue, Rule::DeadLetters),
        (Plant::NoCrashRecords, Profile::Log, Rule::Drains),
        (Plant::ForgedNotes, Profile::PushQueue, Rule::Blame),
    ] {
        let finds =
            |seed| run(profile, seed, Some(plant)).violations.iter().any(|it| it.rule == rule);
        assert!((0..500).any(finds), "{plant:?} was not found");
    }
}
