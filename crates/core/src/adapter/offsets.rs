use std::collections::BTreeMap;
use std::fmt::Write;
use std::ops::Range;

const CHECKPOINT_MARK: &str = "ferrybus1";

/// Finds the finished prefix of a log whose records finish in any order.
///
/// Offsets may have holes. Memory follows the unfinished records alone, however many have finished
/// behind a slow one.
#[derive(Clone, Debug, Default)]
pub struct OffsetTracker {
    /// Runs of consecutive unfinished offsets, from the last of each run to its first.
    runs: BTreeMap<u64, u64>,
    /// Every record below this is finished, unless it is in a run.
    end: Option<u64>,
    /// The offset after the last one delivered. It is below `end` only after `resume`.
    cursor: u64,
}

impl OffsetTracker {
    /// Goes on from another tracker's [`watermark`](Self::watermark) and
    /// [`checkpoint`](Self::checkpoint). A checkpoint that is not ours is ignored.
    pub fn resume(watermark: u64, checkpoint: &str) -> Self {
        let fresh = Self { runs: BTreeMap::new(), end: Some(watermark), cursor: watermark };
        let read = |mut tracker: Self| {
            for pair in checkpoint.strip_prefix(CHECKPOINT_MARK)?.split(' ').skip(1) {
                let (unfinished, finished) = pair.split_once('+')?;
                let first = tracker.end?;
                let last = first.checked_add(unfinished.parse::<u64>().ok()?.checked_sub(1)?)?;
                tracker.runs.insert(last, first);
                tracker.end = Some(last.checked_add(1)?.checked_add(finished.parse().ok()?)?);
            }
            Some(tracker)
        };
        read(fresh.clone()).unwrap_or(fresh)
    }

    /// Notes a delivered record. Returns `false` if it had finished before `resume`.
    ///
    /// An offset below an earlier one means that the log was rewound, and what was known from there
    /// on is forgotten.
    pub fn deliver(&mut self, offset: u64) -> bool {
        if offset < self.cursor {
            self.forget(offset..u64::MAX);
            self.end = None;
        } else if offset > self.cursor {
            // What was inherited and does not come has been removed from the log.
            self.forget(self.cursor..offset);
        }
        self.cursor = offset + 1;
        if self.end.is_some_and(|end| offset < end) {
            return self.runs.range(offset..).next().is_some_and(|run| *run.1 <= offset);
        }
        let extended =
            self.runs.last_entry().filter(|run| run.key() + 1 == offset).map(|run| run.remove());
        self.runs.insert(offset, extended.unwrap_or(offset));
        self.end = Some(offset + 1);
        true
    }

    /// The offset that should be delivered next, once that is known.
    pub fn next_offset(&self) -> Option<u64> {
        self.end.map(|_| self.cursor)
    }

    /// Notes that the log has no more records below `offset` to deliver. Returns how many offsets
    /// that passes which had not finished before `resume`.
    pub fn skip_to(&mut self, offset: u64) -> u64 {
        let Some(end) = self.end else {
            (self.end, self.cursor) = (Some(offset), offset);
            return 0;
        };
        let skipped = self.cursor..offset.max(self.cursor);
        let overlap = |(last, first): (&u64, &u64)| {
            (last + 1).min(skipped.end).saturating_sub(*first.max(&skipped.start))
        };
        let unfinished = self.runs.range(skipped.start..).map(overlap).sum::<u64>();
        (self.end, self.cursor) = (Some(end.max(offset)), skipped.end);
        if !skipped.is_empty() {
            self.forget(skipped);
        }
        unfinished + offset.saturating_sub(end)
    }

    /// Notes a finished record. Returns `false` if it was not waiting.
    pub fn finish(&mut self, offset: u64) -> bool {
        self.forget(offset..offset + 1)
    }

    /// Whether some record at or after `offset` is known to have finished, or has been delivered.
    pub fn reaches(&self, offset: u64) -> bool {
        self.end > Some(offset)
    }

    /// Makes every record from `offset` on unfinished, and keeps what is known of those before it.
    pub fn rewind(&mut self, offset: u64) {
        self.forget(offset..u64::MAX);
        (self.end, self.cursor) = (self.end.min(Some(offset)), self.cursor.min(offset));
    }

    fn forget(&mut self, offsets: Range<u64>) -> bool {
        let mut found = false;
        while let Some((&last, first)) =
            self.runs.range_mut(offsets.start..).next().filter(|run| *run.1 < offsets.end)
        {
            let first = std::mem::replace(first, offsets.end);
            if last < offsets.end {
                self.runs.remove(&last);
            }
            if first < offsets.start {
                self.runs.insert(offsets.start - 1, first);
            }
            found = true;
            if last + 1 >= offsets.end {
                break;
            }
        }
        found
    }

    /// The offset to resume from: every delivered record below it has finished.
    pub fn watermark(&self) -> Option<u64> {
        self.runs.values().next().copied().or(self.end)
    }

    /// Says which records past the watermark have finished, so that the next owner need not repeat
    /// them. It is a mark, then ` UNFINISHED+FINISHED` counts, and leaves out what does not fit.
    pub fn checkpoint(&self, max_bytes: usize) -> String {
        let mut text = CHECKPOINT_MARK.to_owned();
        let next_firsts = self.runs.values().skip(1).copied().chain(self.end);
        for ((last, first), next) in self.runs.iter().zip(next_firsts) {
            let fitting = text.len();
            if write!(text, " {}+{}", last + 1 - first, next - last - 1).is_err()
                || text.len() > max_bytes
            {
                text.truncate(fitting);
                break;
            }
        }
        text
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_rewind_repeats_only_what_follows_it() {
        for (to, unfinished) in [
            (8, &[8, 9, 10, 11, 12, 13, 14, 15, 16, 17][..]),
            (12, &[10, 12, 13, 14, 15, 16, 17]),
            (14, &[10, 13, 14, 15, 16, 17]),
            (99, &[10, 13, 14, 17]),
        ] {
            let mut tracker = OffsetTracker::resume(10, "ferrybus1 1+2 2+2");
            tracker.rewind(to);
            let start = tracker.watermark().unwrap();
            let mut next = OffsetTracker::resume(start, &tracker.checkpoint(usize::MAX));
            assert_eq!(Vec::from_iter((start..18).filter(|it| next.deliver(*it))), unfinished);
        }
    }

    #[derive(Clone, Debug)]
    enum Step {
        Deliver { hole: u64 },
        Finish { back: u64 },
        Rewind { back: u64 },
    }

    fn steps() -> impl Strategy<Value = Vec<Step>> {
        let step = prop_oneof![
            8 => Just(Step::Deliver { hole: 0 }),
            2 => (1..4_u64).prop_map(|hole| Step::Deliver { hole }),
            12 => (0..12_u64).prop_map(|back| Step::Finish { back }),
            1 => (1..6_u64).prop_map(|back| Step::Rewind { back }),
        ];
        prop::collection::vec(step, 0..200)
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..Default::default() })]

        #[test]
        fn the_watermark_is_the_lowest_unfinished_offset(steps in steps()) {
            let (mut tracker, mut unfinished, mut next) = (OffsetTracker::default(), BTreeSet::new(), None);
            for step in steps {
                let end: u64 = next.unwrap_or(0);
                let offset = match step {
                    Step::Deliver { hole } => end + hole,
                    Step::Rewind { back } => end.saturating_sub(back),
                    Step::Finish { back } => {
                        let offset = end.saturating_sub(back);
                        prop_assert_eq!(tracker.finish(offset), unfinished.remove(&offset));
                        prop_assert_eq!(tracker.watermark(), unfinished.first().copied().or(next));
                        continue;
                    }
                };
                tracker.deliver(offset);
                unfinished.retain(|earlier| *earlier < offset);
                unfinished.insert(offset);
                next = Some(offset + 1);
                prop_assert_eq!(tracker.watermark(), unfinished.first().copied());
            }
        }

        #[test]
        fn the_next_owner_repeats_every_unfinished_record(finished: Vec<bool>, max_bytes in 0..400_usize) {
            let mut first = OffsetTracker::resume(0, "");
            for (offset, finished) in (0..).zip(&finished) {
                first.deliver(offset);
                prop_assert!(!finished || first.finish(offset));
            }
            let (watermark, checkpoint) = (first.watermark().unwrap(), first.checkpoint(max_bytes));
            let is_whole = checkpoint == first.checkpoint(usize::MAX);
            let mut second = OffsetTracker::resume(watermark, &checkpoint);
            for offset in watermark..finished.len() as u64 {
                let repeated = second.deliver(offset);
                prop_assert!(repeated || finished[offset as usize]);
                prop_assert!(!is_whole || repeated != finished[offset as usize]);
                prop_assert_eq!(second.finish(offset), repeated);
            }
            prop_assert_eq!(second.watermark(), Some(finished.len() as u64));
        }
    }

    #[test]
    fn checkpoint_format_1_still_opens_and_survives_compaction() {
        let mut tracker = OffsetTracker::resume(10, "ferrybus1 1+2 2+1");
        assert_eq!(
            [11, 12, 14, 15, 16].map(|offset| tracker.deliver(offset)),
            [false, false, true, false, true]
        );
        assert_eq!(tracker.watermark(), Some(14), "10 and 13 are gone from the log");
    }

    #[test]
    fn a_skip_counts_only_what_had_not_finished_and_passes_nothing_that_is_running() {
        let mut tracker = OffsetTracker::resume(10, "ferrybus1 1+2 2+1");
        assert!(tracker.deliver(10));
        assert_eq!([tracker.skip_to(5), tracker.skip_to(20)], [0, 6]);
        assert_eq!((tracker.watermark(), tracker.next_offset()), (Some(10), Some(20)));
        assert!(tracker.finish(10));
        assert_eq!(tracker.watermark(), Some(20));
    }

    #[test]
    fn a_foreign_or_damaged_checkpoint_skips_nothing() {
        for checkpoint in [
            "",
            "other 1+2",
            "ferrybus1 1+2 x",
            "ferrybus1 0+2",
            "ferrybus1 1+18446744073709551615",
        ] {
            assert!(OffsetTracker::resume(10, checkpoint).deliver(11), "{checkpoint}");
        }
    }

    #[test]
    fn records_that_finish_behind_a_slow_one_take_no_memory() {
        let mut tracker = OffsetTracker::default();
        tracker.deliver(0);
        for offset in 1..10_000 {
            tracker.deliver(offset);
            tracker.finish(offset);
        }
        assert_eq!((tracker.runs.len(), tracker.watermark()), (1, Some(0)));
    }
}
