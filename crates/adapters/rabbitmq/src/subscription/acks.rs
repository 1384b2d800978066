//! Turns deliveries that finish in any order into few acknowledgements. It does no I/O.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use ferrybus_core::adapter::OffsetTracker;

/// The delivery tags of one channel.
#[derive(Default)]
pub(crate) struct Acks {
    tracker: OffsetTracker,
    /// Finished, and the broker has not been told.
    untold: BTreeSet<u64>,
    unfinished: usize,
    /// When the last one finished. It is `None` before the first.
    idle_since: Option<Instant>,
    pin: Option<Pin>,
}

/// An ordered queue stays with this instance while one of its deliveries is unacknowledged. So that
/// one waits for the messages that came from its queue of held ones.
struct Pin {
    anchor: u64,
    is_anchor_finished: bool,
    /// It must go back if the channel closes first, to wake the next instance.
    token: Option<u64>,
}

impl Acks {
    /// Returns for how long nothing had been unfinished.
    pub fn deliver(&mut self, tag: u64) -> Duration {
        self.tracker.deliver(tag);
        self.unfinished += 1;
        match self.idle_since {
            _ if self.unfinished > 1 => Duration::ZERO,
            Some(since) => since.elapsed(),
            None => Duration::MAX,
        }
    }

    pub fn finish(&mut self, tag: u64) {
        if let Some(pin) = self.pin.as_mut().filter(|pin| pin.anchor == tag) {
            return pin.is_anchor_finished = true;
        }
        if self.tracker.finish(tag) {
            self.untold.insert(tag);
            self.unfinished -= 1;
            if self.unfinished == 0 {
                self.idle_since = Some(Instant::now());
            }
        }
    }

    /// Finishes one that the broker has been told of already.
    pub fn forget(&mut self, tag: u64) {
        self.finish(tag);
        self.untold.remove(&tag);
    }

    /// While there is an anchor, the newest token waits with it.
    pub fn finish_token(&mut self, tag: u64) {
        let spare = self.pin.as_mut().map_or(Some(tag), |pin| pin.token.replace(tag));
        spare.into_iter().for_each(|token| self.finish(token));
    }

    /// Makes this delivery the anchor, in place of any other. Returns whether there was one.
    pub fn pin(&mut self, anchor: u64) -> bool {
        let (was_pinned, token) = (self.pin.is_some(), self.unpin());
        self.pin = Some(Pin { anchor, is_anchor_finished: false, token });
        was_pinned
    }

    /// Returns the token, which is still unfinished.
    pub fn unpin(&mut self) -> Option<u64> {
        let pin = self.pin.take()?;
        if pin.is_anchor_finished {
            self.finish(pin.anchor);
        }
        pin.token
    }

    pub fn unfinished(&self) -> usize {
        self.unfinished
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
        (1..=5).for_each(|tag| _ = acks.deliver(tag));
        [1, 3, 4].into_iter().for_each(|tag| acks.finish(tag));
        assert_eq!(acks.take_prefix(), Some(1));
        assert_eq!(acks.take_stragglers(u64::MAX), [3, 4]);
        acks.finish(2);
        acks.finish(2);
        assert_eq!([acks.take_prefix(), acks.take_prefix()], [Some(2), None]);
    }

    #[test]
    fn an_anchor_and_the_newest_token_stay_until_they_are_replaced_or_freed() {
        let mut acks = Acks::default();
        (1..=4).for_each(|tag| _ = acks.deliver(tag));
        assert!(!acks.pin(1));
        acks.finish(1);
        [2, 3].into_iter().for_each(|tag| acks.finish_token(tag));
        assert_eq!((acks.take_prefix(), acks.unfinished()), (None, 3));
        assert!(acks.pin(4));
        acks.finish(4);
        assert_eq!((acks.take_prefix(), acks.unfinished()), (Some(2), 2));
        assert_eq!((acks.unpin(), acks.unfinished()), (Some(3), 1));
    }
}
