//! How a process shows that it is alive, and learns that others have died. It does no I/O.
//!
//! A message that kills its process comes back and kills the next one, so only young processes
//! matter. Each writes its marker at ever longer intervals, and removes it when it is no longer young.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, SystemTime};

use ferrybus_core::adapter::{CRASH_RECORD_LIFE, Capabilities};
use tokio::time::Instant;

use super::records::{Changes, CrashRecords, MOST_OF_A_KIND, Marker, Note, ShortHash};

const FIRST_INTERVAL: Duration = Duration::from_secs(3);
const LONGEST_INTERVAL: Duration = Duration::from_secs(600);
/// A process may have much else to do again before it reaches the message that kills it.
const SHORTEST_YOUTH: Duration = Duration::from_secs(900);
/// How late a marker may be, for a slow write or a clock that is off.
const MARGIN: Duration = Duration::from_secs(2);
/// A dead instance's messages come back within this time of its lease's end.
const COMEBACK: Duration = Duration::from_secs(30);
/// No supervisor waits so long to restart a process, so an older death is no part of a loop.
const RECENT: Duration = Duration::from_secs(3600);

/// How hard a consumer looks for a message that kills the process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(in crate::consumer) enum Caution {
    #[default]
    None,
    /// One process has died or may have, or several have a while ago. Only so many messages are listed.
    Limited,
    /// Several have just died.
    Full,
}

/// What the records say, for the consumer's state.
#[derive(Debug, Default)]
pub(in crate::consumer) struct Evidence {
    pub caution: Caution,
    /// The messages that other processes have listed as running.
    pub candidates: BTreeSet<ShortHash>,
    /// When the newest of the dead processes had started.
    pub newest_dead_start: Option<SystemTime>,
    pub notes: BTreeMap<u64, Note>,
}

pub(in crate::consumer) struct CheckIn {
    pub evidence: Evidence,
    pub changes: Changes,
    /// When to read the records again.
    pub next: Option<Instant>,
}

pub(in crate::consumer) struct Presence {
    id: u32,
    started: Instant,
    /// For how long this process keeps a marker.
    youth: Duration,
    /// For how long after a death its messages may still come.
    watch_for: Duration,
    /// How many weak signs call for caution: older deaths, or markers that were never renewed, which
    /// are all that a quick loop leaves.
    enough_signs: usize,
    pub place: Option<usize>,
    renew_at: Instant,
    /// The processes that had only just started when this one did. It is `None` before the first read.
    newcomers: Option<Vec<Marker>>,
    dead: Vec<Marker>,
    /// Since when this process has been receiving messages, with the latest death known.
    watching_since: Option<Instant>,
}

impl Presence {
    pub fn new(id: u32, broker: &Capabilities, handler_timeout: Duration, now: Instant) -> Self {
        // A lease as the runtime knows it is shorter than the broker's own.
        let watch_for = COMEBACK + 2 * broker.lease.unwrap_or_default();
        Self {
            id,
            started: now,
            youth: watch_for + handler_timeout.clamp(SHORTEST_YOUTH, RECENT),
            watch_for,
            // Where deliveries are counted, caution costs a healthy start next to nothing.
            enough_signs: if broker.counts_deliveries { 1 } else { 2 },
            place: None,
            renew_at: now,
            newcomers: None,
            dead: Vec::new(),
            watching_since: None,
        }
    }

    /// The changes that remove this process's marker and list.
    pub fn sign_off(&mut self) -> Changes {
        self.place.take().into_iter().flat_map(removal).collect()
    }

    pub fn check_in(
        &mut self,
        mut records: CrashRecords,
        is_receiving: bool,
        now: Instant,
        wall: SystemTime,
    ) -> CheckIn {
        let mut changes = remove_outdated(&mut records, wall);
        let own = records.markers.iter().find(|(_, marker)| marker.owner == self.id);
        self.place = own.map(|(place, _)| *place);
        let others = || records.markers.iter().filter(|(_, marker)| marker.owner != self.id);
        let (dead, alive): (BTreeMap<usize, Marker>, BTreeMap<usize, Marker>) =
            others().partition(|(_, marker)| marker.deadline < wall);
        let newcomers = self.newcomers.get_or_insert_with(|| {
            alive.values().copied().filter(|it| it.age <= FIRST_INTERVAL).collect()
        });
        newcomers.retain(|newcomer| alive.values().any(|marker| marker == newcomer));
        let newcomers = newcomers.len();

        if !is_receiving || dead.values().any(|marker| !self.dead.contains(marker)) {
            self.watching_since = None;
        }
        self.dead = dead.values().copied().collect();
        let watching_since =
            (is_receiving && !dead.is_empty()).then(|| *self.watching_since.get_or_insert(now));
        // This process may need as long as the dead one did to reach the message again.
        let longest_life = dead.values().map(|marker| marker.age).max().unwrap_or_default();
        let close_watch_ends = watching_since.map(|since| since + self.watch_for);
        let watch_ends = close_watch_ends.map(|end| end + longest_life.min(RECENT));
        if watch_ends.is_some_and(|end| end <= now) {
            changes.extend(dead.keys().copied().flat_map(removal));
            self.dead.clear();
        }
        let is_recent = !self.dead.is_empty() && close_watch_ends.is_none_or(|end| now < end);
        let caution = match (is_recent, self.dead.len() + newcomers) {
            (true, 2..) => Caution::Full,
            (_, signs) if is_recent || signs >= self.enough_signs => Caution::Limited,
            _ => Caution::None,
        };

        let age = now - self.started;
        let is_young = age < self.youth || !self.dead.is_empty();
        if !is_young {
            changes.extend(self.sign_off());
        } else if now >= self.renew_at || self.place.is_none() {
            let interval = (2 * age).clamp(FIRST_INTERVAL, LONGEST_INTERVAL);
            self.renew_at = now + interval;
            let free = (0..MOST_OF_A_KIND).find(|place| !records.markers.contains_key(place));
            let longest_dead = dead.iter().min_by_key(|(_, marker)| marker.deadline);
            if self.place.is_none() {
                self.place = free.or(longest_dead.map(|(place, _)| *place));
                let inherited = self.place.filter(|place| records.lists.contains_key(place));
                changes.extend(inherited.map(|place| (ShortHash::list_name(place), None)));
            }
            let (deadline, age) = (wall + interval + MARGIN, (age + interval).min(RECENT));
            let marker = Marker { owner: self.id, deadline, age };
            changes.extend(self.place.map(|place| (Marker::name(place), Some(marker.value()))));
        }
        let own_list = self.place.filter(|place| records.lists.remove(place).is_some());
        if caution == Caution::None {
            changes.extend(own_list.map(|place| (ShortHash::list_name(place), None)));
        }

        let overdue_at = |marker: &Marker| {
            let wait = marker.deadline.duration_since(wall).unwrap_or_default();
            now + wait.min(LONGEST_INTERVAL) + Duration::from_millis(50)
        };
        let next = match is_young {
            // Until it is receiving, its watch cannot begin.
            true if !is_receiving && !dead.is_empty() => Some(now + FIRST_INTERVAL),
            true => close_watch_ends.into_iter().chain(watch_ends).find(|end| *end > now),
            false => None,
        };
        let while_young =
            alive.values().map(overdue_at).chain([self.renew_at]).filter(|_| is_young);
        let for_notes = (!records.notes.is_empty()).then(|| now + LONGEST_INTERVAL);
        let next = while_young.chain(next).chain(for_notes).min();
        let candidates = records.lists.into_values().flatten().collect();
        let starts = dead.values().filter_map(|it| it.deadline.checked_sub(it.age + MARGIN));
        let (newest_dead_start, notes) = (starts.max(), records.notes);
        CheckIn {
            evidence: Evidence { caution, candidates, newest_dead_start, notes },
            changes,
            next,
        }
    }
}

fn removal(place: usize) -> [(String, Option<String>); 2] {
    [(Marker::name(place), None), (ShortHash::list_name(place), None)]
}

/// Drops what is too old to be evidence, and returns the changes that remove it from the broker.
fn remove_outdated(records: &mut CrashRecords, wall: SystemTime) -> Changes {
    // A time far in the future comes from a wrong clock, and would keep its place for ever.
    let is_off_by = |time: SystemTime, limit| {
        wall.duration_since(time).unwrap_or_else(|ahead| ahead.duration()) > limit
    };
    let CrashRecords { markers, lists, notes } = records;
    let markers_gone = markers.extract_if(.., |_, marker| is_off_by(marker.deadline, RECENT));
    let mut names = Vec::from_iter(markers_gone.map(|(place, _)| Marker::name(place)));
    let orphans = lists.extract_if(.., |place, _| !markers.contains_key(place));
    names.extend(orphans.map(|(place, _)| ShortHash::list_name(place)));
    // The message of an old note has probably finished elsewhere, and another may need its place.
    let life = if notes.len() >= MOST_OF_A_KIND { LONGEST_INTERVAL } else { CRASH_RECORD_LIFE };
    let notes_gone = notes.extract_if(.., |_, note| is_off_by(note.written, life));
    names.extend(notes_gone.map(|(fingerprint, _)| Note::name(fingerprint)));
    names.into_iter().map(|name| (name, None)).collect()
}

#[cfg(test)]
mod tests {
    use std::time::UNIX_EPOCH;

    use super::*;

    struct Group {
        records: BTreeMap<String, String>,
        began: Instant,
        processes: u32,
    }

    impl Group {
        fn new() -> Self {
            Self { records: BTreeMap::new(), began: Instant::now(), processes: 0 }
        }

        fn apply(&mut self, changes: Changes) {
            for (name, value) in changes {
                match value {
                    Some(value) => self.records.insert(name, value),
                    None => self.records.remove(&name),
                };
            }
        }

        /// Runs a process between two times, in seconds. Returns it, and its caution at each read.
        fn run(&mut self, from: u64, until: u64) -> (Presence, Vec<Caution>) {
            let at = |seconds| self.began + Duration::from_secs(seconds);
            let (mut next, end, mut cautions) = (Some(at(from)), at(until), Vec::new());
            let (broker, timeout) = (Capabilities::new("log"), Duration::from_secs(300));
            let mut presence = Presence::new(self.processes, &broker, timeout, at(from));
            self.processes += 1;
            while let Some(now) = next.filter(|next| *next <= end) {
                let wall = UNIX_EPOCH + Duration::from_secs(1_800_000_000) + (now - self.began);
                let read = presence.check_in(CrashRecords::parse(&self.records), true, now, wall);
                assert!(read.next.is_none_or(|next| next > now));
                self.apply(read.changes);
                cautions.push(read.evidence.caution);
                next = read.next;
            }
            (presence, cautions)
        }
    }

    #[test]
    fn clean_restarts_leave_no_evidence() {
        let mut group = Group::new();
        for second in 0..30 {
            let (mut presence, cautions) = group.run(5 * second, 5 * second + 4);
            assert_eq!((cautions, group.records.len()), (vec![Caution::None; 2], 1));
            group.apply(presence.sign_off());
        }
        assert!(group.records.is_empty());
    }

    #[test]
    fn a_process_that_grows_old_stops_writing_and_leaves_nothing() {
        let mut group = Group::new();
        assert!(group.run(0, 100_000).1.len() < 10);
        assert!(group.records.is_empty());
    }

    #[test]
    fn a_loop_is_noticed_however_quick_it_is_and_takes_few_records() {
        let mut group = Group::new();
        let cautions = [0; 3].map(|_| group.run(0, 0).1[0]);
        assert_eq!(cautions, [Caution::None, Caution::None, Caution::Limited]);
        let cautions = Vec::from_iter((1..30).map(|turn| group.run(20 * turn, 20 * turn + 5).1[0]));
        assert_eq!((cautions, group.records.len()), (vec![Caution::Full; 29], MOST_OF_A_KIND));
    }

    #[test]
    fn a_process_that_outlives_its_watch_clears_the_death() {
        let mut group = Group::new();
        group.run(0, 1);
        let (_, cautions) = group.run(2, 60);
        assert!(cautions.contains(&Caution::Limited));
        assert_eq!((cautions.last(), group.records.len()), (Some(&Caution::None), 1));
    }
}
