//! Turns instants into wall-clock times without reading a clock.

use std::time::SystemTime;

use tokio::time::Instant;

/// One moment, and what the wall clock showed at it.
#[derive(Clone, Copy)]
pub(in crate::consumer) struct Clock {
    pub instant: Instant,
    pub wall: SystemTime,
}

impl Clock {
    pub(super) fn wall_at(self, later: Instant) -> SystemTime {
        self.wall + (later - self.instant)
    }
}
