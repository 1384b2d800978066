//! Delays for a broker that has only first-in, first-out queues.
//!
//! Each rung is a queue in which every message waits equally long, so none waits behind a longer
//! one. A retry takes the longest rung that is not too long. The runtime then sends it back for
//! the rest of its wait, until it is due.

use std::time::{Duration, SystemTime};

use super::unix_millis;

/// The wait on each rung. These are part of the stored format.
pub const RUNGS: [Duration; 6] = [
    Duration::from_millis(250),
    Duration::from_secs(1),
    Duration::from_secs(4),
    Duration::from_secs(16),
    Duration::from_secs(64),
    Duration::from_secs(256),
];

/// The longest rung.
pub const TOP: Duration = RUNGS[RUNGS.len() - 1];

/// The rung for this delay, and when the message may leave it, in [`unix_millis`].
pub fn place(delay: Duration) -> (usize, u64) {
    // A message may leave a rung a little sooner than the one ahead, and be that much late.
    let rung = RUNGS.iter().rposition(|wait| *wait <= delay + RUNGS[0]).unwrap_or(0);
    (rung, unix_millis(SystemTime::now() + delay.min(RUNGS[rung])) + 1)
}

/// How much longer a message stays on its rung. A clock that is off cannot make it stay for more
/// than the rung's own wait.
pub fn remaining(rung: usize, leaves_at: u64) -> Duration {
    let left = Duration::from_millis(leaves_at.saturating_sub(unix_millis(SystemTime::now())));
    left.min(*RUNGS.get(rung).unwrap_or(&TOP))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_delay_takes_the_longest_rung_that_makes_it_at_most_250_ms_late() {
        let rungs = [0, 749, 750, 3749, 3750, 86_400_000]
            .map(|millis| place(Duration::from_millis(millis)).0);
        assert_eq!(rungs, [0, 0, 1, 1, 2, 5]);
    }

    #[test]
    fn a_clock_far_ahead_cannot_block_a_rung() {
        assert_eq!(remaining(1, u64::MAX), RUNGS[1]);
        assert_eq!(remaining(1, 0), Duration::ZERO);
    }
}
