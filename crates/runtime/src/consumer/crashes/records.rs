//! The group records about crashes, and their stored form. It does no I/O.
//!
//! - A young process keeps a **marker**, which says by when it will write again. One that is overdue
//!   means that a process has died.
//! - After a death, a process keeps a **list** of the messages that it is running.
//! - A message from a dead process's list runs alone, under a **note** that counts its deaths.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use ferrybus_core::adapter::CRASH_RECORD_PREFIX;

/// Some brokers have room for only 50 records, so there are this many of each kind.
pub(in crate::consumer) const MOST_OF_A_KIND: usize = 4;
/// So many short hashes fit in a record's value.
pub(in crate::consumer) const MOST_LISTED: usize = 16;

pub(in crate::consumer) type Changes = BTreeMap<String, Option<String>>;

fn seconds(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).map_or(0, |since| since.as_secs())
}

fn time_of(seconds: u64) -> Option<SystemTime> {
    UNIX_EPOCH.checked_add(Duration::from_secs(seconds))
}

fn numbers<const N: usize>(value: &str) -> Option<[u64; N]> {
    // A later release may add fields.
    let fields = value.split('-').take(N).map(|field| field.parse().ok());
    fields.collect::<Option<Vec<_>>>()?.try_into().ok()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::consumer) struct Marker {
    pub owner: u32,
    pub deadline: SystemTime,
    /// How old its process will be when it next writes.
    pub age: Duration,
}

impl Marker {
    pub fn name(place: usize) -> String {
        format!("{CRASH_RECORD_PREFIX}marker-{place}")
    }

    pub fn value(self) -> String {
        format!("{}-{}-{}", self.owner, seconds(self.deadline) + 1, self.age.as_secs())
    }

    fn parse(value: &str) -> Option<Self> {
        let [owner, deadline, age] = numbers(value)?;
        let (owner, deadline) = (owner.try_into().ok()?, time_of(deadline)?);
        Some(Self { owner, deadline, age: Duration::from_secs(u16::try_from(age).ok()?.into()) })
    }
}

/// Fifteen bits of a message's fingerprint. A message that matches by chance only runs alone once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::consumer) struct ShortHash(u16);

impl ShortHash {
    pub fn of(fingerprint: u64) -> Self {
        Self(fingerprint as u16 & 0x7fff)
    }

    pub fn list_name(place: usize) -> String {
        format!("{CRASH_RECORD_PREFIX}list-{place}")
    }

    pub fn list_value(list: &[Self]) -> String {
        let digits = |hash: &Self| [10, 5, 0].map(|shift| u32::from(hash.0 >> shift & 31));
        list.iter().flat_map(digits).filter_map(|digit| char::from_digit(digit, 32)).collect()
    }

    fn parse_list(value: &str) -> Vec<Self> {
        let parse = |digits| u16::from_str_radix(str::from_utf8(digits).ok()?, 32).ok();
        value.as_bytes().chunks_exact(3).filter_map(parse).map(Self).collect()
    }
}

/// What is known of a message that has run alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::consumer) struct Note {
    /// How many of those runs never ended.
    pub deaths: u8,
    /// The latest attempt that one of them was.
    pub attempt: u16,
    /// Whether other messages succeeded between two of the deaths.
    pub others_succeeded: bool,
    /// Whether a process has died without running it since the first, so that something else kills too.
    pub has_other_deaths: bool,
    /// How often it was still running when its time alone was up, and then never ended.
    pub overruns: u8,
    /// The age that a process must reach before it runs the message again.
    pub least_age: Duration,
    pub written: SystemTime,
}

impl Note {
    /// How many deaths convict. The first may be chance, since many suspects take turns.
    pub fn fatal_deaths(self) -> u8 {
        3 + u8::from(self.has_other_deaths)
    }

    pub fn name(fingerprint: u64) -> String {
        format!("{CRASH_RECORD_PREFIX}note-{fingerprint:016x}")
    }

    pub fn value(self) -> String {
        let (others_succeeded, least_age) =
            (u8::from(self.others_succeeded), self.least_age.as_secs());
        let (Self { deaths, attempt, overruns, .. }, written) = (self, seconds(self.written));
        let has_other_deaths = u8::from(self.has_other_deaths);
        format!(
            "{deaths}-{attempt}-{others_succeeded}-{has_other_deaths}-{overruns}-{least_age}-{written}"
        )
    }

    fn parse(value: &str) -> Option<Self> {
        let [deaths, attempt, others_succeeded, has_other_deaths, overruns, least_age, written] =
            numbers(value)?;
        Some(Self {
            deaths: deaths.try_into().ok()?,
            attempt: attempt.try_into().ok()?,
            others_succeeded: others_succeeded != 0,
            has_other_deaths: has_other_deaths != 0,
            overruns: overruns.try_into().ok()?,
            least_age: Duration::from_secs(u16::try_from(least_age).ok()?.into()),
            written: time_of(written)?,
        })
    }
}

/// Markers and lists go by their place, which a process shares between the two. Notes go by the
/// message's fingerprint.
#[derive(Debug, Default)]
pub(in crate::consumer) struct CrashRecords {
    pub markers: BTreeMap<usize, Marker>,
    pub lists: BTreeMap<usize, Vec<ShortHash>>,
    pub notes: BTreeMap<u64, Note>,
}

impl CrashRecords {
    /// A record that cannot be read is no evidence.
    pub fn parse(records: &BTreeMap<String, String>) -> Self {
        let mut all = Self::default();
        for (name, value) in records {
            let place = |id: &str| id.parse().ok().filter(|place| *place < MOST_OF_A_KIND);
            match name.strip_prefix(CRASH_RECORD_PREFIX).and_then(|rest| rest.split_once('-')) {
                Some(("marker", id)) => all.markers.extend(place(id).zip(Marker::parse(value))),
                Some(("list", id)) => {
                    all.lists.extend(place(id).map(|place| (place, ShortHash::parse_list(value))));
                }
                Some(("note", id)) => {
                    all.notes.extend(u64::from_str_radix(id, 16).ok().zip(Note::parse(value)));
                }
                _ => {}
            }
        }
        all
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(stored: &[(&str, &str)]) -> CrashRecords {
        CrashRecords::parse(&stored.iter().map(|it| (it.0.into(), it.1.into())).collect())
    }

    #[test]
    fn format_1_still_opens() {
        let records = parse(&[
            ("crash-marker-2", "77-1800000001-3"),
            ("crash-list-2", "000vvv01a"),
            ("crash-note-00000000000000ff", "2-1-1-0-0-9-1800000000"),
            ("type-491b422e3af0d9a5-1", "new"),
        ]);
        let marker = records.markers[&2];
        let written = Marker { deadline: marker.deadline - Duration::from_millis(1), ..marker };
        assert_eq!(
            (marker.owner, marker.age.as_secs(), &*written.value()),
            (77, 3, "77-1800000001-3")
        );
        assert_eq!(records.lists[&2], [0, u64::MAX, 42].map(ShortHash::of));
        assert_eq!(ShortHash::list_value(&records.lists[&2]), "000vvv01a");
        let note = records.notes[&255];
        assert_eq!((note.deaths, note.others_succeeded, note.least_age.as_secs()), (2, true, 9));
        assert_eq!(note.value(), "2-1-1-0-0-9-1800000000");
    }

    #[test]
    fn damaged_records_are_no_evidence() {
        let records = parse(&[
            ("crash-marker-0", "1-18446744073709551615-0"),
            ("crash-marker-9", "1-5-0"),
            ("crash-note-ff", "3-1-1-0-0-18446744073709551615-0"),
            ("crash-note-fe", "3-1"),
            ("crash-list-1", "zzzé"),
        ]);
        assert!(records.markers.is_empty() && records.notes.is_empty());
        assert_eq!(records.lists[&1], []);
    }
}
