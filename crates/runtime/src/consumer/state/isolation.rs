//! Poison-message isolation: finds the message that kills the process, and spares its neighbours.
//!
//! After a death, messages are listed in the group records before they run. Those on a dead process's
//! list are suspects. Each runs alone, under a note that counts a death unless it is taken back.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, SystemTime};

use ferrybus_core::{Error, FailureKind, Result};
use tokio::time::Instant;

use super::events::{Notice, Suspected};
use super::message::Phase;
use super::{ConsumerState, Slot};
use crate::consumer::crashes::{Caution, Evidence, MOST_LISTED, MOST_OF_A_KIND, Note, ShortHash};

/// How long a suspect first runs alone, before others start again. Each time that the process dies
/// later in its run, it gets four times as long.
const ALONE_FOR: Duration = Duration::from_secs(4);
/// For how long the suspects that have no note may keep all others waiting.
const FIRST_RUNS_FOR: Duration = Duration::from_secs(5);
/// A process that wrote a note and is alive takes it back within this time.
const WITHDRAWAL_TIME: Duration = Duration::from_secs(5);
/// How long running handlers may take to make way. It grows with the suspect's wait.
const SHORTEST_DRAIN: Duration = Duration::from_secs(2);
/// A log takes a moment to commit a verdict. If another message killed the process first, the blamed
/// one would come back with no note.
const COMMIT_TIME: Duration = Duration::from_secs(2);
/// The records have their times in whole seconds.
const ROUNDING: Duration = Duration::from_secs(2);
const TRY_AGAIN: Duration = Duration::from_secs(1);
/// A process of this age has shown enough, however old the one before it was.
const OLD_ENOUGH: Duration = Duration::from_secs(60);
/// With no other message to compare, a suspect waits between these before it risks the process again.
const UNWITNESSED_WAITS: [Duration; 2] = [Duration::from_secs(30), Duration::from_secs(600)];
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

    fn has_witness(&self, known: &KnownNote) -> bool {
        known.note.deaths > 0 && self.successes > known.successes_before
    }

    /// When a suspect may run alone, or be blamed.
    fn due(&self, suspect: &Suspect) -> Instant {
        let Some(known) = self.notes.get(&suspect.fingerprint) else { return suspect.not_before };
        let Note { deaths, is_witnessed, least_age, .. } = known.note;
        // A process that is killed from outside dies about as old each time. One that outlives the
        // last, and dies only when the suspect runs, was not.
        let least_age = match deaths.checked_sub(known.note.fatal_deaths()) {
            Some(_) if is_witnessed => Duration::ZERO,
            Some(extra) if !self.has_witness(known) => {
                let [shortest, longest] = UNWITNESSED_WAITS;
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
                known.note.is_witnessed || self.has_witness(known)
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
            known.any(|known| self.has_witness(known))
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

impl ConsumerState {
    /// Takes a message that would be ready, if it must be listed or run alone.
    #[inline]
    pub(super) fn suspects(&mut self, slot: Slot) -> bool {
        let (isolation, message) = (&mut self.isolation, &mut self.messages[slot]);
        let is_watched =
            isolation.is_listing() && (message.is_redelivered || !isolation.counts_deliveries);
        if !is_watched && isolation.notes.is_empty() {
            return false;
        }
        let (fingerprint, now) = (message.fingerprint(), self.now);
        let hash = ShortHash::of(fingerprint);
        let suspect = Suspect { slot, fingerprint, since: now, not_before: now };
        if isolation.notes.contains_key(&fingerprint) {
            isolation.noted.retain(|(other, _)| *other != slot);
            isolation.noted.push((slot, fingerprint));
            isolation.suspects.push(suspect);
        } else if !is_watched {
            return false;
        } else if isolation.candidates.contains(&hash) {
            isolation.first_runs_until.get_or_insert(now + FIRST_RUNS_FOR);
            isolation.suspects.push(suspect);
        } else {
            isolation.unlisted.push_back((slot, hash));
        }
        message.phase = Phase::Suspected;
        self.review_suspects();
        true
    }

    pub fn learn_of_crashes(&mut self, evidence: Evidence) {
        let Evidence { caution, candidates, newest_dead_start, notes } = evidence;
        self.isolation.newest_dead_start = self.isolation.newest_dead_start.max(newest_dead_start);
        if caution != self.isolation.caution {
            self.isolation.listed_in_all = 0;
        }
        (self.isolation.caution, self.isolation.candidates) = (caution, candidates);
        self.learn_notes(notes);
    }

    pub fn learn_notes(&mut self, mut notes: BTreeMap<u64, Note>) {
        let (isolation, now) = (&mut self.isolation, self.now);
        // What this process has yet to write, or will take back, is newer than what it has read.
        let taken_back = isolation.overrunning.iter().map(|run| (run.fingerprint, run.found));
        let unwritten = isolation.note_changes.iter().map(|it| (it.fingerprint, it.note));
        for (fingerprint, note) in taken_back.chain(unwritten) {
            notes.remove(&fingerprint);
            notes.extend(note.map(|note| (fingerprint, note)));
        }
        let mut before = std::mem::take(&mut isolation.notes);
        for (fingerprint, note) in notes {
            let mut known = KnownNote { note, since: now, successes_before: isolation.successes };
            if let Some(earlier) = before.remove(&fingerprint) {
                if earlier.note.deaths == note.deaths {
                    known.since = earlier.since;
                }
                if earlier.note.deaths > 0 {
                    known.successes_before = earlier.successes_before;
                }
            }
            isolation.notes.insert(fingerprint, known);
        }
        if !isolation.is_listing() {
            self.stop_listing();
        }
        self.review_suspects();
    }

    fn stop_listing(&mut self) {
        self.clear_first_runs();
        for (slot, _) in std::mem::take(&mut self.isolation.unlisted) {
            self.push_ready(slot, false);
        }
    }

    /// Lets the suspects that have no note run with the others, unless one is about to be free for them.
    fn clear_first_runs(&mut self) {
        let isolation = &mut self.isolation;
        if !isolation.has_room_for_a_note()
            && isolation.suspects.iter().any(|it| isolation.has_note(it))
        {
            return isolation.first_runs_until = Some(self.now + FIRST_RUNS_FOR);
        }
        let on_turn = isolation.turn.as_ref().map(|turn| turn.run.slot);
        let has_no_note = |suspect: &mut Suspect| {
            !isolation.notes.contains_key(&suspect.fingerprint) && Some(suspect.slot) != on_turn
        };
        let cleared = Vec::from_iter(isolation.suspects.extract_if(.., has_no_note));
        isolation.first_runs_until = None;
        for Suspect { slot, fingerprint, .. } in cleared {
            match self.isolation.is_listing() {
                true => self.isolation.unlisted.push_back((slot, ShortHash::of(fingerprint))),
                false => self.push_ready(slot, false),
            }
        }
    }

    /// Called when the suspects have changed.
    pub(super) fn review_suspects(&mut self) {
        let isolation = &mut self.isolation;
        if isolation.suspects.iter().all(|it| isolation.has_note(it)) {
            isolation.first_runs_until = None;
        }
        let describe = |(slot, fingerprint): &(Slot, u64)| {
            let (received, known) =
                (&self.messages[*slot].received, isolation.notes.get(fingerprint)?);
            let (id, deaths) = (received.original.id().map(str::to_owned), known.note.deaths);
            (deaths > 0).then_some(Suspected { topic: received.origin.index, id, deaths })
        };
        let suspected = Vec::from_iter(isolation.noted.iter().filter_map(describe));
        if suspected != isolation.reported {
            self.notices.push(Notice::Suspects(suspected.clone()));
            isolation.reported = suspected;
        }
    }

    fn wants_isolation(&self) -> bool {
        self.isolation.next_suspect(self.now, self.breaker.is_failing()).is_some()
            && self.may_start_any()
    }

    /// Small writes are worth it only if workers would otherwise stand idle.
    fn wants_list(&self) -> bool {
        let Isolation { unlisted, listed, .. } = &self.isolation;
        !unlisted.is_empty()
            && listed.len() < MOST_LISTED
            && (listed.len() <= MOST_LISTED / 2 || self.ready.len() == 0)
            && !self.isolation.holds_others()
    }

    #[inline]
    pub(super) fn has_crash_step(&self) -> bool {
        !self.isolation.note_changes.is_empty()
            || match self.isolation.turn.as_ref().map(|turn| turn.stage) {
                None => self.wants_list() || self.wants_isolation(),
                Some(Stage::Draining) => self.running == 0,
                Some(stage) => stage == Stage::Closing,
            }
    }

    pub fn next_crash_step(&mut self, now: Instant) -> Option<CrashStep> {
        self.advance(now);
        let stage = self.isolation.turn.as_ref().map(|turn| turn.stage);
        let ends_isolation = stage == Some(Stage::Closing);
        if ends_isolation || !self.isolation.note_changes.is_empty() {
            self.review_suspects();
            return Some(CrashStep::Record { changes: self.take_note_changes(), ends_isolation });
        }
        match stage {
            Some(Stage::Draining) if self.running == 0 => self.announce(),
            None if self.wants_isolation() => {
                let suspect = self.isolation.next_suspect(self.now, self.breaker.is_failing())?;
                Some(CrashStep::Prepare { is_noted: self.isolation.has_note(suspect) })
            }
            None if self.wants_list() => {
                let isolation = &mut self.isolation;
                let count = (MOST_LISTED - isolation.listed.len()).min(isolation.unlisted.len());
                for (slot, hash) in isolation.unlisted.drain(..count) {
                    isolation.listed.push((slot, hash));
                    isolation.being_listed.push(slot);
                }
                isolation.listed_in_all += count;
                Some(CrashStep::List(isolation.listed.iter().map(|(_, hash)| *hash).collect()))
            }
            _ => None,
        }
    }

    pub fn take_note_changes(&mut self) -> Vec<NoteChange> {
        std::mem::take(&mut self.isolation.note_changes)
    }

    /// If the list cannot be written, messages run without it until the records are next read.
    pub fn listed(&mut self, is_written: bool) {
        for slot in std::mem::take(&mut self.isolation.being_listed) {
            self.push_ready(slot, true);
        }
        if !is_written {
            self.isolation.caution = Caution::None;
        }
        if !self.isolation.is_listing() {
            self.stop_listing();
        }
    }

    /// Gives the next suspect its turn, to run alone or be blamed. Returns whether one has begun.
    pub fn begin_isolation(&mut self, now: Instant) -> bool {
        self.advance(now);
        let next = self
            .isolation
            .next_suspect(self.now, self.breaker.is_failing())
            .filter(|_| self.may_start_any());
        let Some(&Suspect { slot, fingerprint, since, .. }) = next else { return false };
        let found = self.isolation.notes.get(&fingerprint).map(|known| known.note);
        let attempt = (self.messages[slot].attempts() + 1).try_into().unwrap_or(u16::MAX);
        if let Some(note @ Note { deaths, is_witnessed: true, .. }) = found
            && deaths >= note.fatal_deaths()
        {
            self.isolation.suspects.retain(|suspect| suspect.slot != slot);
            let reason =
                format!("the process died {deaths} times while it was handling this message alone");
            self.reject(slot, FailureKind::Crash, &reason);
            let (run, until) = (Run { slot, fingerprint, attempt, found }, self.now + COMMIT_TIME);
            self.isolation.turn = Some(Turn { run, stage: Stage::Blaming, until });
            return true;
        }
        let drain_for = SHORTEST_DRAIN.max((self.now - since) / 2);
        let is_slow =
            |phase| matches!(phase, Phase::Running { since } if self.now - since > drain_for);
        if self.messages.iter().any(|(_, message)| is_slow(message.phase)) {
            self.postpone_suspects(TRY_AGAIN);
            return false;
        }
        let (run, until) = (Run { slot, fingerprint, attempt, found }, self.now + drain_for);
        self.isolation.turn = Some(Turn { run, stage: Stage::Draining, until });
        true
    }

    /// After a single death, a suspect that has no note is not worth waiting for.
    fn postpone_suspects(&mut self, wait: Duration) {
        for suspect in &mut self.isolation.suspects {
            suspect.not_before = self.now + wait;
        }
        self.isolation.first_runs_until = None;
        if self.isolation.caution != Caution::Full {
            self.clear_first_runs();
        }
    }

    /// The records cannot be used. If that will last, the suspects run as any other, and none is blamed.
    pub fn cannot_isolate(&mut self, error: &Error, now: Instant) {
        self.advance(now);
        if error.is_temporary() {
            self.postpone_suspects(TRY_AGAIN);
            self.clear_first_runs();
        } else {
            self.learn_of_crashes(Evidence::default());
        }
    }

    /// The note counts this run as a death, until it is taken back.
    fn announce(&mut self) -> Option<CrashStep> {
        let (written, isolation) = (self.wall(), &mut self.isolation);
        let Run { fingerprint, attempt, found, .. } = isolation.turn.as_ref()?.run;
        let overruns = found.map_or(0, |note| note.overruns);
        let known = isolation.notes.get(&fingerprint);
        let note = Note {
            deaths: found.map_or(0, |note| note.deaths).saturating_add(1),
            attempt: found.map_or(attempt, |note| note.attempt.max(attempt)),
            is_witnessed: known.is_some_and(|it| it.note.is_witnessed || isolation.has_witness(it)),
            has_rival: found.is_some_and(|note| {
                note.has_rival || isolation.newest_dead_start > Some(note.written + ROUNDING)
            }),
            overruns,
            least_age: least_age(self.now - isolation.started, overruns),
            written,
        };
        isolation.turn.as_mut()?.stage = Stage::Announcing;
        Some(CrashStep::Announce {
            note: NoteChange { fingerprint, note: Some(note) },
            withdrawal: NoteChange { fingerprint, note: found },
        })
    }

    pub fn announced(&mut self, written: Result<()>, now: Instant) {
        self.advance(now);
        let turn = self.isolation.turn.as_mut().filter(|turn| turn.stage == Stage::Announcing);
        match (turn, written) {
            (Some(turn), Ok(())) => {
                let overruns = turn.run.found.map_or(0, |note| note.overruns);
                (turn.stage, turn.until) = (Stage::Granted, self.now + alone_for(overruns));
                self.isolation.first_runs_until.get_or_insert(self.now + FIRST_RUNS_FOR);
            }
            (Some(_), Err(error)) => {
                self.isolation.abandon_turn();
                self.cannot_isolate(&error, now);
            }
            (None, _) => {}
        }
    }

    /// Hands the suspect to a worker.
    pub(super) fn take_isolated(&mut self) -> Option<Slot> {
        let turn = self.isolation.turn.as_mut().filter(|turn| turn.stage == Stage::Granted)?;
        let slot = turn.run.slot;
        turn.stage = Stage::Running;
        self.isolation.suspects.retain(|suspect| suspect.slot != slot);
        self.review_suspects();
        Some(slot)
    }

    pub fn isolation_ended(&mut self, now: Instant) {
        self.advance(now);
        self.isolation.turn = None;
        if !self.isolation.is_listing() {
            self.stop_listing();
        }
        self.review_suspects();
    }

    /// Ends whatever has kept the others waiting for too long.
    pub(super) fn limit_isolation(&mut self) {
        let (now, written, isolation) = (self.now, self.wall(), &mut self.isolation);
        match isolation.turn.as_mut().filter(|turn| turn.until <= now) {
            Some(Turn { stage: Stage::Draining | Stage::Granted, until, .. }) => {
                let waited = isolation.suspects.iter().map(|it| *until - it.since).max();
                isolation.abandon_turn();
                // The others now get as long as they have waited.
                self.postpone_suspects(SHORTEST_DRAIN.max(waited.unwrap_or_default() / 3));
            }
            Some(Turn { stage: Stage::Blaming, .. }) => isolation.abandon_turn(),
            Some(turn @ Turn { stage: Stage::Running, .. }) => {
                turn.stage = Stage::Closing;
                // It has outlived the time in which it is said to have killed, so those deaths were not its doing.
                let cleared = |note| Note { deaths: 0, is_witnessed: false, ..note };
                let run = Run { found: turn.run.found.map(cleared), ..turn.run };
                let overruns = run.found.map_or(0, |note| note.overruns).saturating_add(1);
                let least_age = least_age(now - isolation.started, overruns);
                let note = Note {
                    deaths: 0,
                    attempt: run.attempt,
                    is_witnessed: false,
                    has_rival: false,
                    overruns,
                    least_age,
                    written,
                };
                isolation.overrunning.push(run);
                isolation
                    .note_changes
                    .push(NoteChange { fingerprint: run.fingerprint, note: Some(note) });
            }
            _ => {}
        }
        let isolation = &self.isolation;
        if isolation.turn.is_none() && isolation.first_runs_until.is_some_and(|end| end <= now) {
            self.clear_first_runs();
        }
    }
}

fn alone_for(overruns: u8) -> Duration {
    ALONE_FOR * 4_u32.pow(overruns.min(6).into())
}

/// How old a process can have become, if it died during a run that began at this age.
fn least_age(age: Duration, overruns: u8) -> Duration {
    age.min(OLD_ENOUGH) + alone_for(overruns) + Duration::from_secs(1)
}
