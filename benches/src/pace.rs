//! Which messages to publish, and when.

use std::ops::Range;
use std::time::{Duration, Instant};

use futures_util::{Stream, StreamExt, stream};

/// A fixed offered rate.
#[derive(Clone, Copy)]
pub struct Pace {
    pub start: Instant,
    pub first: u64,
    pub rate: f64,
}

impl Pace {
    /// When the message should be sent, however late the publisher is.
    pub fn due(self, number: u64) -> Instant {
        self.start + Duration::from_secs_f64((number - self.first) as f64 / self.rate)
    }
}

pub struct Numbers {
    pub range: Range<u64>,
    pub pace: Option<Pace>,
}

impl Numbers {
    pub fn at_once(range: Range<u64>) -> Self {
        Self { range, pace: None }
    }

    /// Each batch has up to `max` of those that are due.
    pub fn batches(self, max: u64) -> impl Stream<Item = Range<u64>> + Unpin {
        let (Range { start, end }, pace) = (self.range, self.pace);
        let next = move |from: u64| async move {
            let mut to = end.min(from + max);
            if let Some(pace) = pace.filter(|_| from < end) {
                if pace.due(from) > Instant::now() {
                    tokio::time::sleep_until(pace.due(from).into()).await;
                }
                let due = pace.first + (pace.start.elapsed().as_secs_f64() * pace.rate) as u64;
                to = to.min(due.max(from) + 1);
            }
            (from < end).then_some((from..to, to))
        };
        Box::pin(stream::unfold(start, next))
    }

    pub fn each(self) -> impl Stream<Item = u64> + Unpin {
        self.batches(1024).flat_map(stream::iter)
    }
}
