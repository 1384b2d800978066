//! How messages move between the in-flight table and isolation.

use std::collections::BTreeMap;
use std::time::Duration;

use ferrybus_core::{Error, FailureKind, Result};
use tokio::time::Instant;

use super::{CrashStep, Isolation, KnownNote, NoteChange, Run, Stage, Suspect, Turn};
use crate::consumer::crashes::{Caution, Evidence, MOST_LISTED, Note, ShortHash};
use crate::consumer::state::events::{Notice, Suspected};
use crate::consumer::state::message::Phase;
use crate::consumer::state::{ConsumerState, Slot};

/// How long a suspect first runs alone, before others start again. Each time that the process dies
/// later in its run, it gets four times as long.
const ALONE_FOR: Duration = Duration::from_secs(4);
/// For how long the suspects that have no note may keep all others waiting.
const FIRST_RUNS_FOR: Duration = Duration::from_secs(5);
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

impl ConsumerState {
    /// Takes a message that would be ready, if it must be listed or run alone.
    #[inline]
    pub(in crate::consumer::state) fn suspects(&mut self, slot: Slot) -> bool {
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
    pub(in crate::consumer::state) fn review_suspects(&mut self) {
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
    pub(in crate::consumer::state) fn has_crash_step(&self) -> bool {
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
        if let Some(note @ Note { deaths, others_succeeded: true, .. }) = found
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
            others_succeeded: known
                .is_some_and(|it| it.note.others_succeeded || isolation.have_others_succeeded(it)),
            has_other_deaths: found.is_some_and(|note| {
                note.has_other_deaths || isolation.newest_dead_start > Some(note.written + ROUNDING)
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
    pub(in crate::consumer::state) fn take_isolated(&mut self) -> Option<Slot> {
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
    pub(in crate::consumer::state) fn limit_isolation(&mut self) {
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
                let cleared = |note| Note { deaths: 0, others_succeeded: false, ..note };
                let run = Run { found: turn.run.found.map(cleared), ..turn.run };
                let overruns = run.found.map_or(0, |note| note.overruns).saturating_add(1);
                let least_age = least_age(now - isolation.started, overruns);
                let note = Note {
                    deaths: 0,
                    attempt: run.attempt,
                    others_succeeded: false,
                    has_other_deaths: false,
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
