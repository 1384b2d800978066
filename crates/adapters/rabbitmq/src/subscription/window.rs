//! The prefetch of an unordered queue, which follows what the runtime asks for. It does no I/O.

use ferrybus_core::adapter::Subscribe;

/// Nothing is known of the messages' size at first.
const LARGEST_START: usize = 64;

pub(super) struct Window {
    pub size: usize,
    least: usize,
    most: usize,
    most_bytes: usize,
}

/// What the queue's consumer has seen lately.
pub(super) struct Load {
    /// The most messages that the runtime has wanted to hold at once.
    pub wanted: usize,
    pub unfinished: usize,
    pub average_bytes: usize,
}

impl Window {
    pub fn new(request: &Subscribe) -> Self {
        let most = request.prefetch.min(u16::MAX.into());
        // Each worker has one running and one ready.
        let least = request.concurrency.saturating_mul(2).clamp(1, most);
        Self { size: least.min(LARGEST_START), least, most, most_bytes: request.prefetch_bytes }
    }

    /// Returns whether the size has changed. Each change costs a new consumer, so they are few.
    pub fn adjust(&mut self, load: Load, may_shrink: bool) -> bool {
        // What has finished still counts for a moment, which is no reason to grow.
        let by_count = (load.wanted * 2 / 3).next_power_of_two().clamp(self.least, self.most);
        let target = by_count.min(self.most_bytes / (load.average_bytes + 1) + 1);
        let is_worth_growing =
            target > self.size && (target == by_count || 2 * target >= 3 * self.size);
        let size = match load.unfinished <= target {
            true if is_worth_growing => target,
            _ if !may_shrink || 2 * target > self.size => self.size,
            true => target,
            // A new consumer gets its whole prefetch, on top of what the old one has left here.
            false => 1,
        };
        std::mem::replace(&mut self.size, size) != size
    }
}

#[cfg(test)]
mod tests {
    use ferrybus_core::adapter::Monitor;

    use super::*;

    #[test]
    fn the_window_follows_demand_within_the_bytes() {
        let mut window =
            Window::new(&Subscribe::new("g".into(), Vec::new(), 1024, Monitor::new(drop)));
        let mut after = |wanted, unfinished, average_bytes| {
            window.adjust(Load { wanted, unfinished, average_bytes }, true);
            window.size
        };
        assert_eq!([after(48, 16, 100), after(900, 32, 100)], [32, 1024]);
        assert_eq!([after(20, 1000, 100), after(20, 500, 100), after(48, 30, 100)], [1, 1, 32]);
        assert_eq!(after(900, 32, 500_000), 68);
    }
}
