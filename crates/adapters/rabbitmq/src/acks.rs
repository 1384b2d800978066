//! Turns deliveries that finish in any order into few acknowledgements. It does no I/O.

use std::collections::BTreeSet;

use ferrybus_core::adapter::OffsetTracker;

/// The delivery tags of one channel.
#[derive(Default)]
pub(crate) struct Acks {
    tracker: OffsetTracker,
    /// Finished, and the broker has not been told.
    untold: BTreeSet<u64>,
}

impl Acks {
    pub fn deliver(&mut self, tag: u64) {
        self.tracker.deliver(tag);
    }

    pub fn finish(&mut self, tag: u64) {
        if self.tracker.finish(tag) {
            self.untold.insert(tag);
        }
    }

    /// The tag for one `multiple` acknowledgement of the finished prefix. The broker closes the
    /// channel if it has heard of that very tag before, so it is the highest one untold.
    pub fn take_prefix(&mut self) -> Option<u64> {
        let stragglers = self.untold.split_off(&self.tracker.watermark()?);
        std::mem::replace(&mut self.untold, stragglers).last().copied()
    }

    pub fn untold(&self) -> usize {
        self.untold.len()
    }

    /// The tags up to `last` that finished behind an unfinished one, to acknowledge one by one.
    pub fn take_stragglers(&mut self, last: u64) -> Vec<u64> {
        self.untold.extract_if(..=last, |_| true).collect()
    }

    pub fn newest_untold(&self) -> Option<u64> {
        self.untold.last().copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_prefix_never_covers_an_unfinished_tag_or_names_a_told_one() {
        let mut acks = Acks::default();
        (1..=5).for_each(|tag| acks.deliver(tag));
        [1, 3, 4].into_iter().for_each(|tag| acks.finish(tag));
        assert_eq!(acks.take_prefix(), Some(1));
        assert_eq!(acks.take_stragglers(u64::MAX), [3, 4]);
        acks.finish(2);
        acks.finish(2);
        assert_eq!([acks.take_prefix(), acks.take_prefix()], [Some(2), None]);
    }
}
