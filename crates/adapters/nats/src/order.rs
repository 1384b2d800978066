//! The order of a partition's deliveries.
//!
//! The server redelivers in any order, and goes on past a delivery that was lost on its way. So a new
//! owner first puts what is unfinished in order, and gives the partition up at any surprise after that.

use std::collections::VecDeque;

/// The numbers that end a delivery's reply subject.
pub(crate) struct Position {
    pub deliveries: u64,
    pub in_stream: u64,
    pub in_consumer: u64,
    pub stored_ns: u64,
}

impl Position {
    pub fn of(handle: &str) -> Self {
        // The longer form has a domain and an account before the names.
        let start = if handle.bytes().filter(|byte| *byte == b'.').count() > 8 { 6 } else { 4 };
        let mut numbers = handle.split('.').skip(start).map(|number| number.parse().unwrap_or(0));
        let mut next = || numbers.next().unwrap_or(0);
        Self { deliveries: next(), in_stream: next(), in_consumer: next(), stored_ns: next() }
    }
}

/// What must come next.
pub(crate) struct Cursor {
    pub last_delivery: u64,
    pub redeliveries: VecDeque<u64>,
    pub newest: u64,
}

impl Cursor {
    pub fn admit(&mut self, handle: &str) -> bool {
        let Position { in_stream, in_consumer, .. } = Position::of(handle);
        let expected = self.redeliveries.pop_front();
        let is_next = expected.map_or(in_stream > self.newest, |next| in_stream == next);
        (self.last_delivery, self.newest) = (self.last_delivery + 1, self.newest.max(in_stream));
        is_next && in_consumer == self.last_delivery
    }
}
