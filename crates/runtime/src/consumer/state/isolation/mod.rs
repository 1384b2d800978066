//! Poison-message isolation: finds the message that kills the process, and spares its neighbours.
//!
//! After a death, messages are listed in the group records before they run. Those on a dead process's
//! list are suspects. Each runs alone, under a note that counts a death unless it is taken back.

mod transitions;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, SystemTime};

use tokio::time::Instant;

use super::Slot;
use super::events::Suspected;
use crate::consumer::crashes::{Caution, MOST_OF_A_KIND, Note, ShortHash};

/// A process that wrote a note and is alive takes it back within this time.
const WITHDRAWAL_TIME: Duration = Duration::from_secs(5);
/// With no other message to compare, a suspect waits between these before it risks the process again.
const WAITS_WITH_NO_COMPARISON: [Duration; 2] = [Duration::from_secs(30), Duration::from_secs(600)];
/// How many messages are listed after a single death.
const LIMITED_LISTING: usize = 2048;

#[derive(Clone, Copy, Debug)]
pub(in crate::consumer) struct NoteChange {
    pub fingerprint: u64,
    /// With none, the note is removed.
    pub note: Option<Note>,
}

/// Work for the loop that keeps the records. Each is answered before the next is asked for.
#[derive(Debug)]
pub(in crate::consumer) enum CrashStep {
    /// Write the list, and call `listed`.
    List(Vec<ShortHash>),
    /// Wait until no other consumer isolates a message, read the notes again if the suspect has one,
    /// and call `begin_isolation`.
    Prepare { is_noted: bool },
    /// Write the note, and call `announced`.
    Announce { note: NoteChange, withdrawal: NoteChange },
    /// Write these, and call `isolation_ended` if that is asked for.
    Record { changes: Vec<NoteChange>, ends_isolation: bool },
}

struct KnownNote {
    note: Note,
    /// Since when it has had this many deaths, as far as this process has seen.
    since: Instant,
    /// How many messages had succeeded when it first had any.
    successes_before: u64,
}

struct Suspect {
    slot: Slot,
    fingerprint: u64,
    since: Instant,
    not_before: Instant,
}

/// A suspect's run, with the note that it had before.
#[derive(Clone, Copy)]
struct Run {
    slot: Slot,
    fingerprint: u64,
    attempt: u16,
    found: Option<Note>,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    /// Running handlers are finishing.
    Draining,
    Announcing,
    /// It waits for a worker.
    Granted,
    Running,
    /// The suspect is guilty, and its dead letter is being stored and committed.
    Blaming,
    /// The note is being put right, and only then may others start.
    Closing,
}

struct Turn {
    run: Run,
    stage: Stage,
    until: Instant,
}

pub(super) struct Isolation {
    started: Instant,
    /// Keeps consumers that share a process, and no bus, from running their suspects in step.
    jitter: Duration,
    counts_deliveries: bool,
    caution: Caution,
    candidates: BTreeSet<ShortHash>,
    newest_dead_start: Option<SystemTime>,
    notes: BTreeMap<u64, KnownNote>,
    pub successes: u64,
    unlisted: VecDeque<(Slot, ShortHash)>,
    /// Those on the list that have not ended their attempt, and those of them that wait for the write.
    listed: Vec<(Slot, ShortHash)>,
    being_listed: Vec<Slot>,
    listed_in_all: usize,
    suspects: Vec<Suspect>,
    /// Until when suspects that have no note go before all others.
    first_runs_until: Option<Instant>,
    turn: Option<Turn>,
    /// Suspects that are still running after their time alone.
    overrunning: Vec<Run>,
    /// Messages whose notes go once they have finished.
    noted: Vec<(Slot, u64)>,
    note_changes: Vec<NoteChange>,
    reported: Vec<Suspected>,
}

impl Isolation {
    pub fn new(counts_deliveries: bool, jitter: Duration, now: Instant) -> Self {
        Self {
            started: now,
            jitter,
            counts_deliveries,
            caution: Caution::None,
            candidates: BTreeSet::new(),
            newest_dead_start: None,
            notes: BTreeMap::new(),
            successes: 0,
            unlisted: VecDeque::new(),
            listed: Vec::new(),
            being_listed: Vec::new(),
            listed_in_all: 0,
            suspects: Vec::new(),
            first_runs_until: None,
            turn: None,
            overrunning: Vec::new(),
            noted: Vec::new(),
            note_changes: Vec::new(),
            reported: Vec::new(),
        }
    }

    fn is_listing(&self) -> bool {
        match self.caution {
            Caution::None => false,
            Caution::Limited => self.listed_in_all < LIMITED_LISTING,
            Caution::Full => true,
        }
    }

    pub fn unlisted(&self) -> usize {
        self.unlisted.len() + self.being_listed.len()
    }

    fn have_others_succeeded(&self, known: &KnownNote) -> bool {
        known.note.deaths > 0 && self.successes > known.successes_before
    }

    /// When a suspect may run alone, or be blamed.
    fn due(&self, suspect: &Suspect) -> Instant {
        let Some(known) = self.notes.get(&suspect.fingerprint) else { return suspect.not_before };
        let Note { deaths, others_succeeded, least_age, .. } = known.note;
        // A process that is killed from outside dies about as old each time. One that outlives the
        // last, and dies only when the suspect runs, was not.
        let least_age = match deaths.checked_sub(known.note.fatal_deaths()) {
            Some(_) if others_succeeded => Duration::ZERO,
            Some(extra) if !self.have_others_succeeded(known) => {
                let [shortest, longest] = WAITS_WITH_NO_COMPARISON;
                least_age.max((shortest * (1 << extra.min(8))).min(longest))
            }
            _ => least_age,
        };
        let withdrawn_by = known.since + if deaths > 0 { WITHDRAWAL_TIME } else { Duration::ZERO };
        (withdrawn_by.max(self.started + least_age) + self.jitter).max(suspect.not_before)
    }

    /// Those that have no note go first, so that they leave messages to compare with.
    fn next_suspect(&self, now: Instant, is_in_outage: bool) -> Option<&Suspect> {
        let is_possible = |suspect: &&Suspect| match self.notes.get(&suspect.fingerprint) {
            None => self.has_room_for_a_note(),
            // One more death would prove nothing, and would start the pause's time again.
            Some(known) if is_in_outage && known.note.deaths >= known.note.fatal_deaths() => {
                known.note.others_succeeded || self.have_others_succeeded(known)
            }
            Some(_) => true,
        };
        let due = self.suspects.iter().filter(|suspect| self.due(suspect) <= now);
        due.filter(is_possible).min_by_key(|suspect| self.has_note(suspect))
    }

    fn has_note(&self, suspect: &Suspect) -> bool {
        self.notes.contains_key(&suspect.fingerprint)
    }

    fn has_room_for_a_note(&self) -> bool {
        self.notes.len() < MOST_OF_A_KIND
    }

    /// Whether other messages must wait.
    #[inline]
    pub fn holds_others(&self) -> bool {
        if self.turn.is_some() || self.suspects.is_empty() {
            self.turn.is_some()
        } else if self.has_room_for_a_note() {
            self.first_runs_until.is_some()
        } else {
            // With every note in use, further deaths would teach nothing and only put the tests off.
            let mut known = self.suspects.iter().filter_map(|it| self.notes.get(&it.fingerprint));
            known.any(|known| self.have_others_succeeded(known))
        }
    }

    #[inline]
    pub fn has_granted(&self) -> bool {
        self.turn.as_ref().is_some_and(|turn| turn.stage == Stage::Granted)
    }

    #[inline]
    pub fn next_alarm(&self, now: Instant) -> Option<Instant> {
        if self.suspects.is_empty() && self.turn.is_none() {
            return None;
        }
        let is_timed = |turn: &&Turn| !matches!(turn.stage, Stage::Announcing | Stage::Closing);
        let dues = self.suspects.iter().map(|suspect| self.due(suspect)).filter(|due| *due > now);
        let limit = self.turn.as_ref().filter(is_timed).map(|turn| turn.until);
        dues.chain(limit).chain(self.first_runs_until.filter(|_| self.turn.is_none())).min()
    }

    fn change_note(&mut self, fingerprint: u64, note: Option<Note>) {
        self.note_changes.push(NoteChange { fingerprint, note });
        match (note, self.notes.get_mut(&fingerprint)) {
            (Some(note), Some(known)) => known.note = note,
            (Some(_), None) => {}
            (None, _) => drop(self.notes.remove(&fingerprint)),
        }
    }

    /// Ends the turn, and takes its note back if that may have been written.
    pub fn abandon_turn(&mut self) {
        let Some(turn) = &mut self.turn else { return };
        let (run, stage) = (turn.run, std::mem::replace(&mut turn.stage, Stage::Closing));
        if !matches!(stage, Stage::Draining | Stage::Blaming | Stage::Closing) {
            self.change_note(run.fingerprint, run.found);
        }
    }

    /// As `abandon_turn`, unless the suspect is running.
    pub fn abandon_waiting_turn(&mut self) {
        if self.turn.as_ref().is_some_and(|turn| turn.stage != Stage::Running) {
            self.abandon_turn();
        }
    }

    /// The process has come through this message's attempt. One that was not cut short clears the
    /// message, unless the process died in a later attempt.
    #[inline]
    pub fn attempt_ended(&mut self, slot: Slot, is_complete: bool) {
        self.listed.retain(|(other, _)| *other != slot);
        let is_its_turn = |turn: &&mut Turn| turn.stage == Stage::Running && turn.run.slot == slot;
        let run = match self.turn.as_mut().filter(is_its_turn) {
            Some(turn) => {
                turn.stage = Stage::Closing;
                Some(turn.run)
            }
            None => self.overrunning.extract_if(.., |run| run.slot == slot).next(),
        };
        if let Some(Run { fingerprint, attempt, found, .. }) = run {
            self.change_note(
                fingerprint,
                found.filter(|note| !is_complete || note.attempt > attempt),
            );
        }
    }

    /// The message has left the consumer. One that is unfinished keeps its note.
    #[inline]
    pub fn left(&mut self, slot: Slot, is_finished: bool) {
        if let Some(place) = self.noted.iter().position(|(other, _)| *other == slot) {
            let (_, fingerprint) = self.noted.swap_remove(place);
            if is_finished {
                self.change_note(fingerprint, None);
            }
        }
    }

    /// Keeps only these of the messages that are not running.
    pub fn retain(&mut self, keep: impl Fn(Slot) -> bool) {
        self.unlisted.retain(|(slot, _)| keep(*slot));
        self.listed.retain(|(slot, _)| keep(*slot));
        self.being_listed.retain(|slot| keep(*slot));
        self.suspects.retain(|suspect| keep(suspect.slot));
        if self.turn.as_ref().is_some_and(|turn| !keep(turn.run.slot)) {
            self.abandon_turn();
        }
    }

    /// Forgets the subscription that has ended.
    pub fn reset(&mut self) {
        self.retain(|_| false);
        for run in std::mem::take(&mut self.overrunning) {
            self.change_note(run.fingerprint, run.found);
        }
        self.noted.clear();
    }
}
