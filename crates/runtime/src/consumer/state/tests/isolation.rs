use std::collections::{BTreeMap, BTreeSet};

use ferrybus_core::{Error, ErrorKind};

use super::*;
use crate::consumer::crashes::{Caution, Evidence, Note, ShortHash};

/// What outlives a process.
#[derive(Default)]
struct Records {
    list: BTreeSet<ShortHash>,
    notes: BTreeMap<u64, Note>,
    newest_dead_start: Option<std::time::SystemTime>,
}

impl Records {
    fn change(&mut self, NoteChange { fingerprint, note }: NoteChange) {
        self.notes.remove(&fingerprint);
        self.notes.extend(note.map(|note| (fingerprint, note)));
    }

    /// A process that starts in a crash loop, and gets these messages.
    fn start(&self, texts: &[&str]) -> Harness {
        let mut h = Harness::new(|_| ());
        let (candidates, notes) = (self.list.clone(), self.notes.clone());
        let (caution, newest_dead_start) = (Caution::Full, self.newest_dead_start);
        h.state.learn_of_crashes(Evidence { caution, candidates, newest_dead_start, notes });
        texts.iter().for_each(|text| h.admit(text));
        h
    }

    /// Does the work of the loop that keeps the records.
    fn follow(&mut self, h: &mut Harness) {
        while let Some(step) = h.state.next_crash_step(h.now) {
            match step {
                CrashStep::List(list) => {
                    self.list = list.into_iter().collect();
                    h.state.listed(true);
                }
                CrashStep::Prepare { .. } => drop(h.state.begin_isolation(h.now)),
                CrashStep::Announce { note, .. } => {
                    self.change(note);
                    h.state.announced(Ok(()), h.now);
                }
                CrashStep::Record { changes, ends_isolation } => {
                    changes.into_iter().for_each(|change| self.change(change));
                    if ends_isolation {
                        h.state.isolation_ended(h.now);
                    }
                }
            }
        }
    }

    /// Runs a process for up to `life`, or until `killer` starts. Returns whether it did.
    fn live(&mut self, h: &mut Harness, killer: &str, life: Duration) -> bool {
        let end = h.now + life;
        loop {
            self.follow(h);
            match h.take() {
                Some(job) if text_of(&job) == killer => return true,
                Some(job) => h.finish(job, Ends::Done),
                None if h.step_towards(end) => {}
                None => return false,
            }
        }
    }

    fn deaths(&self) -> Vec<u8> {
        self.notes.values().map(|note| note.deaths).collect()
    }
}

#[test]
fn a_killer_is_blamed_after_three_deaths_alone_with_others_finished_between() {
    let mut records = Records::default();
    for deaths in [vec![], vec![1], vec![2], vec![3]] {
        let mut h = records.start(&["a:0", "killer:0", "b:0"]);
        assert!(records.live(&mut h, "killer:0", 60 * SECOND));
        assert_eq!(records.deaths(), deaths);
    }
    let mut h = records.start(&["killer:0", "killer:1"]);
    assert!(!records.live(&mut h, "killer:0", 60 * SECOND));
    assert_eq!(h.state.settlements.burials[0].1.failure.kind(), FailureKind::Crash);
    assert_eq!(h.bury(), [("killer:0".into(), 1)]);
    records.live(&mut h, "", SECOND);
    assert_eq!((records.deaths(), h.state.settlements.acks.len()), (vec![], 1));
}

#[test]
fn with_no_other_message_to_compare_none_is_blamed_and_the_deaths_slow_down() {
    let (mut records, mut age) = (Records::default(), Duration::ZERO);
    for _ in 0..12 {
        let mut h = records.start(&["lone:0"]);
        assert!(records.live(&mut h, "lone:0", 3600 * SECOND));
        age = h.now - h.began;
    }
    assert_eq!(age, 600 * SECOND);
}

#[test]
fn a_process_that_is_always_killed_young_never_runs_its_suspect_again() {
    let mut records = Records::default();
    for _ in 0..30 {
        let mut h = records.start(&["unlucky:0", "a:0"]);
        records.live(&mut h, "unlucky:0", 4 * SECOND);
    }
    assert_eq!(records.deaths(), [1]);
}

/// A process in which `slow:0` has died alone once, and is now running alone again.
fn running_alone() -> (Records, Harness, Job) {
    let mut records = Records::default();
    for _ in 0..2 {
        records.live(&mut records.start(&["slow:0"]), "slow:0", SECOND);
    }
    let mut h = records.start(&["slow:0"]);
    h.wait(5 * SECOND);
    records.follow(&mut h);
    let job = h.take().unwrap();
    assert_eq!(records.deaths(), [2]);
    (records, h, job)
}

#[test]
fn others_wait_for_a_suspect_only_a_few_seconds_and_it_is_then_not_alone() {
    let (mut records, mut h, _slow) = running_alone();
    h.admit("other:0");
    assert!(!records.live(&mut h, "other:0", 3 * SECOND));
    assert!(records.live(&mut h, "other:0", SECOND));
    assert_eq!(records.deaths(), [0]);
}

#[test]
fn a_lost_connection_is_no_death_and_a_whole_attempt_clears_the_message() {
    for (ends, deaths) in
        [(Ends::Interrupted, vec![1]), (Ends::Transient, vec![]), (Ends::Done, vec![])]
    {
        let (mut records, mut h, job) = running_alone();
        h.end_lease(Lease::lose);
        h.finish(job, ends);
        records.follow(&mut h);
        assert_eq!(records.deaths(), deaths, "{ends:?}");
    }
}

#[test]
fn a_suspect_does_not_stop_others_to_wait_for_a_slow_handler() {
    let (mut records, ..) = running_alone();
    let mut h = records.start(&["slow:0", "hangs:0"]);
    assert!(records.live(&mut h, "hangs:0", SECOND));
    h.wait(30 * SECOND);
    h.admit("other:0");
    assert!(records.live(&mut h, "other:0", Duration::ZERO));
}

#[test]
fn messages_run_when_the_records_cannot_be_written() {
    let (records, ..) = running_alone();
    let mut h = records.start(&["slow:0", "a:0"]);
    assert!(matches!(h.state.next_crash_step(h.now), Some(CrashStep::List(_))));
    h.state.listed(false);
    h.wait(60 * SECOND);
    assert!(matches!(h.state.next_crash_step(h.now), Some(CrashStep::Prepare { is_noted: true })));
    h.state.cannot_isolate(&Error::new(ErrorKind::Denied, "no"), h.now);
    assert_eq!(h.run(|_| Ends::Done).len(), 2);
}

#[test]
fn a_message_that_takes_minutes_to_kill_is_blamed_in_the_end() {
    let mut records = Records::default();
    let is_blamed = (0..12).any(|_| {
        let mut h = records.start(&["a:0", "killer:0"]);
        if records.live(&mut h, "killer:0", 3600 * SECOND) {
            records.live(&mut h, "", 90 * SECOND);
        }
        !h.bury().is_empty()
    });
    assert!(is_blamed);
}

#[test]
fn where_processes_also_die_without_the_suspect_it_takes_a_fourth_death() {
    let newest_dead_start = Some(UNIX_EPOCH + 1_900_000_000 * SECOND);
    let mut records = Records { newest_dead_start, ..Records::default() };
    let mut dies =
        || records.live(&mut records.start(&["a:0", "killer:0"]), "killer:0", 60 * SECOND);
    assert_eq!([(); 6].map(|()| dies()), [true, true, true, true, true, false]);
}
