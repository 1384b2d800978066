use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::Instant;

use super::Slot;
use crate::consumer::settings::Batching;

struct Line {
    batching: Batching,
    /// Each message, with the deadline at which its batch runs even if it is not full.
    slots: VecDeque<(Slot, Instant)>,
}

impl Line {
    fn is_due(&self, now: Instant) -> bool {
        self.slots
            .front()
            .is_some_and(|(_, due)| *due <= now || self.slots.len() >= self.batching.size)
    }
}

/// Messages that lack only a worker. Single messages share one line, and each batch handler has its own.
pub(super) struct ReadyLines {
    lines: Vec<Line>,
    line_of_route: Vec<usize>,
    /// Lines take turns, so that a busy one starves no other.
    last_served: usize,
}

impl ReadyLines {
    pub fn new(routes: impl Iterator<Item = Option<Batching>>) -> Self {
        let line = |batching| Line { batching, slots: VecDeque::new() };
        let mut lines = vec![line(Batching { size: 1, wait: Duration::ZERO })];
        let place = |batching: Option<Batching>| {
            batching.map_or(0, |batching| {
                lines.push(line(batching));
                lines.len() - 1
            })
        };
        let line_of_route = routes.map(place).collect();
        Self { lines, line_of_route, last_served: 0 }
    }

    /// An urgent message does not wait for its batch to fill.
    pub fn push(&mut self, route: usize, slot: Slot, now: Instant, is_urgent: bool) {
        let line = &mut self.lines[self.line_of_route[route]];
        let wait = line.batching.wait;
        line.slots.push_back((slot, if is_urgent || wait.is_zero() { now } else { now + wait }));
    }

    pub fn lengths(&self) -> Vec<usize> {
        self.lines.iter().map(|line| line.slots.len()).collect()
    }

    /// Moves so many messages from the front of each line to its back.
    pub fn move_to_back(&mut self, counts: &[usize]) {
        for (line, count) in self.lines.iter_mut().zip(counts) {
            line.slots.rotate_left(*count);
        }
    }

    fn next_line_with_any(&self) -> Option<usize> {
        let count = self.lines.len();
        let mut turns = (1..=count).map(|step| (self.last_served + step) % count);
        turns.find(|index| !self.lines[*index].slots.is_empty())
    }

    /// The last message of the next line that has any.
    pub fn newest(&self) -> Option<Slot> {
        self.lines[self.next_line_with_any()?].slots.back().map(|(slot, _)| *slot)
    }

    pub fn take_newest(&mut self) -> Option<Slot> {
        self.last_served = self.next_line_with_any()?;
        self.lines[self.last_served].slots.pop_back().map(|(slot, _)| slot)
    }

    pub fn len(&self) -> usize {
        self.lines.iter().map(|line| line.slots.len()).sum()
    }

    /// Enough messages to fill a batch of each kind.
    pub fn batch_sizes(&self) -> usize {
        self.lines.iter().map(|line| line.batching.size).sum()
    }

    pub fn is_due(&self, now: Instant) -> bool {
        self.lines.iter().any(|line| line.is_due(now))
    }

    /// Takes the messages of one call, up to `limit`.
    pub fn take(&mut self, now: Instant, limit: usize, into: &mut Vec<Slot>) {
        let count = self.lines.len();
        let mut turns = (1..=count).map(|step| (self.last_served + step) % count);
        if let Some(index) = turns.find(|index| self.lines[*index].is_due(now)) {
            self.last_served = index;
            let line = &mut self.lines[index];
            let size = line.batching.size.min(limit).min(line.slots.len());
            into.extend(line.slots.drain(..size).map(|(slot, _)| slot));
        }
    }

    /// When the next partial batch stops waiting.
    pub fn next_deadline(&self, now: Instant) -> Option<Instant> {
        self.lines[1..]
            .iter()
            .filter_map(|line| line.slots.front())
            .map(|entry| entry.1)
            .filter(|due| *due > now)
            .min()
    }

    pub fn retain(&mut self, keep: impl Fn(Slot) -> bool) {
        for line in &mut self.lines {
            line.slots.retain(|(slot, _)| keep(*slot));
        }
    }
}
