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
    waiting: BTreeSet<u64>,
    /// Whether more held messages are about to be added.
    is_open: bool,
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
        if let Some(pin) = &mut self.pin {
            if pin.anchor == tag {
                return pin.is_anchor_finished = true;
            } else if pin.waiting.remove(&tag) && pin.waiting.is_empty() && !pin.is_open {
                self.unpin().into_iter().for_each(|token| self.finish(token));
            }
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
    pub fn open_pin(&mut self, anchor: u64) -> bool {
        let (token, waiting) = Default::default();
        let new = Pin { anchor, is_anchor_finished: false, token, waiting, is_open: true };
        let Some(old) = self.pin.take() else {
            self.pin = Some(new);
            return false;
        };
        self.pin = Some(Pin { token: old.token, waiting: old.waiting, ..new });
        if old.is_anchor_finished {
            self.finish(old.anchor);
        }
        true
    }

    /// Adds the held messages that the anchor waits for.
    pub fn close_pin(&mut self, held: impl Iterator<Item = u64>) {
        let Some(pin) = &mut self.pin else { return };
        pin.waiting.extend(held);
        pin.is_open = false;
        if pin.waiting.is_empty() {
            self.unpin().into_iter().for_each(|token| self.finish(token));
        }
    }

    /// Returns the token, which is still unfinished.
    pub fn unpin(&mut self) -> Option<u64> {
        let pin = self.pin.take()?;
        if pin.is_anchor_finished {
            self.finish(pin.anchor);
        }
        pin.token
    }

    pub fn is_pinned(&self) -> bool {
        self.pin.is_some()
    }

    pub fn unfinished(&self) -> usize {
        self.unfinished
    }

    /// How many held messages are unfinished.
    pub fn held(&self) -> usize {
        self.pin.as_ref().map_or(0, |pin| pin.waiting.len())
    }

    pub fn unfinished_unless_held(&self) -> usize {
        self.unfinished - self.held()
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
    fn a_new_anchor_frees_the_old_one_and_keeps_the_tokens_while_copies_are_on_their_way() {
        let mut acks = Acks::default();
        (1..=4).for_each(|tag| _ = acks.deliver(tag));
        acks.open_pin(1);
        acks.close_pin([2].into_iter());
        acks.finish(1);
        acks.finish_token(3);
        assert!(acks.open_pin(4));
        [2, 4].into_iter().for_each(|tag| acks.finish(tag));
        assert_eq!((acks.take_prefix(), acks.unfinished()), (Some(2), 2));
        acks.deliver(5);
        acks.close_pin([5].into_iter());
        assert_eq!(acks.unfinished_unless_held(), 2);
        acks.finish(5);
        assert_eq!((acks.take_prefix(), acks.unfinished()), (Some(5), 0));
    }

    #[test]
    fn an_anchor_and_its_tokens_wait_for_the_held_messages() {
        let mut acks = Acks::default();
        (1..=4).for_each(|tag| _ = acks.deliver(tag));
        assert!(!acks.open_pin(1));
        acks.close_pin([2, 3].into_iter());
        acks.finish_token(4);
        [1, 2].into_iter().for_each(|tag| acks.finish(tag));
        assert_eq!((acks.take_prefix(), acks.unfinished()), (None, 3));
        acks.finish(3);
        assert_eq!((acks.take_prefix(), acks.unfinished()), (Some(4), 0));
    }
}
