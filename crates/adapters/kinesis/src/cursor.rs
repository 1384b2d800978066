//! How far a group has got in one shard. It does no I/O.
//!
//! Sequence numbers are long and far apart, so the offset tracker is given each record's count from
//! a known record, the anchor.

use std::collections::BTreeMap;

use ferrybus_core::adapter::OffsetTracker;

/// Keeps an item within one unit of DynamoDB's writes.
const RUNS_BYTES: usize = 700;
/// More than any checkpoint has counted.
const PAST_ALL: u64 = 1 << 48;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Checkpoint {
    /// The sequence number to read from.
    pub anchor: String,
    /// How many records have finished, counting from the anchor.
    pub skip: u64,
    /// [`OffsetTracker::checkpoint`], for those that follow.
    pub runs: String,
}

#[derive(Default)]
pub(crate) struct Cursor {
    tracker: OffsetTracker,
    /// The sequence numbers of unfinished records.
    unfinished: BTreeMap<u64, String>,
    skip: u64,
    next: u64,
    last_read: Option<String>,
    /// The record that a new iterator must start with, for the counts to hold.
    expected: Option<String>,
}

/// What a record is to the group.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Found {
    Known,
    Unfinished(u64),
}

impl Cursor {
    pub fn resume(checkpoint: Option<Checkpoint>) -> Self {
        let Some(Checkpoint { anchor, skip, runs }) = checkpoint else { return Self::default() };
        let tracker = OffsetTracker::resume(skip, &runs);
        Self { tracker, skip, expected: Some(anchor), ..Self::default() }
    }

    /// The sequence number that a new iterator starts with.
    pub fn restart(&mut self) -> Option<String> {
        self.expected = self.last_read.clone().or(self.expected.take());
        self.expected.clone()
    }

    /// Whether this record shows that unfinished ones expired before they were read again.
    pub fn shows_loss(&self, sequence: &str) -> bool {
        self.last_read.is_none()
            && self.expected.as_ref().is_some_and(|anchor| anchor != sequence)
            && self.skip == 0
    }

    pub fn read(&mut self, sequence: &str) -> Found {
        match self.expected.take() {
            // The anchor has expired, so counts from it say nothing.
            Some(anchor) if anchor != sequence && self.last_read.is_none() => {
                *self = Self::default()
            }
            Some(anchor) if anchor != sequence => self.next += PAST_ALL,
            Some(_) if self.last_read.is_some() => return Found::Known,
            _ => {}
        }
        let offset = self.next;
        (self.next, self.last_read) = (offset + 1, Some(sequence.to_owned()));
        if offset < self.skip || !self.tracker.deliver(offset) {
            return Found::Known;
        }
        self.unfinished.insert(offset, sequence.to_owned());
        Found::Unfinished(offset)
    }

    pub fn finish(&mut self, offset: u64) {
        self.tracker.finish(offset);
        self.unfinished.remove(&offset);
    }

    /// Whether the checkpoint that it resumed from covers records that have not been read yet.
    pub fn knows_unread(&self) -> bool {
        self.tracker.reaches(self.next)
    }

    pub fn forget_unread(&mut self) {
        self.tracker.rewind(self.next);
    }

    pub fn is_all_finished(&self) -> bool {
        self.unfinished.is_empty()
    }

    /// `None` until a record has been read.
    pub fn checkpoint(&self) -> Option<Checkpoint> {
        let last_read = (self.next.checked_sub(1)?, self.last_read.as_ref()?);
        let first = self.unfinished.first_key_value().map(|(offset, sequence)| (*offset, sequence));
        let (offset, anchor) = first.unwrap_or(last_read);
        let skip = self.tracker.watermark()?.saturating_sub(offset);
        Some(Checkpoint { anchor: anchor.clone(), skip, runs: self.tracker.checkpoint(RUNS_BYTES) })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Reads a log of these sequence numbers, from the cursor's place. Returns the unfinished ones.
    fn read(cursor: &mut Cursor, log: std::ops::Range<usize>) -> Vec<(usize, u64)> {
        let from = cursor.restart().map_or(0, |anchor| anchor.parse().unwrap());
        let unfinished = |sequence: usize| match cursor.read(&sequence.to_string()) {
            Found::Unfinished(offset) => Some((sequence, offset)),
            Found::Known => None,
        };
        (log.start.max(from)..log.end).filter_map(unfinished).collect()
    }

    #[test]
    fn format_1_still_opens() {
        let checkpoint = Checkpoint { anchor: "5".into(), skip: 2, runs: "ferrybus1 1+2".into() };
        assert_eq!(read(&mut Cursor::resume(Some(checkpoint)), 0..11), [(7, 2), (10, 5)]);
    }

    #[test]
    fn nothing_is_skipped_once_the_anchor_has_expired() {
        let checkpoint = Checkpoint {
            anchor: "5".into(),
            skip: 0,
            runs: format!("ferrybus1 1+{}", PAST_ALL + 2),
        };
        let mut cursor = Cursor::resume(Some(checkpoint));
        assert!(cursor.shows_loss("7") && !cursor.shows_loss("5"));
        let found = read(&mut cursor, 7..10);
        assert_eq!(Vec::from_iter(found.iter().map(|record| record.0)), [7, 8, 9]);
        assert_eq!(cursor.checkpoint().map(|now| (now.anchor, now.skip)), Some(("7".into(), 0)));
    }

    proptest! {
        #[test]
        fn each_owner_gets_exactly_what_is_unfinished(
            owners in prop::collection::vec((0..40_usize, 0..40_usize, any::<[bool; 32]>()), 1..8),
        ) {
            let (mut saved, mut finished) = (None, [false; 40]);
            for (first_stop, second_stop, finishes) in owners {
                let mut cursor = Cursor::resume(saved.clone());
                // The second read is through a renewed iterator.
                let found = [read(&mut cursor, 0..first_stop), read(&mut cursor, 0..second_stop)].concat();
                let expected = (0..first_stop.max(second_stop)).filter(|sequence| !finished[*sequence]);
                prop_assert_eq!(Vec::from_iter(found.iter().map(|record| record.0)), Vec::from_iter(expected));
                for (sequence, offset) in found.into_iter().filter(|record| finishes[record.0 % 32]) {
                    finished[sequence] = true;
                    cursor.finish(offset);
                }
                saved = cursor.checkpoint().or(saved);
            }
        }
    }
}
