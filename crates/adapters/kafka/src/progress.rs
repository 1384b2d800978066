//! One assigned partition: where the group is in it, and what the log has dropped before it was read.

use std::time::{Duration, Instant};

use ferrybus_core::adapter::OffsetTracker;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};

use crate::checkpoint::{self, TopicId};
use crate::config::Start;
use crate::{native, records};

/// What a subscribed Kafka topic stands for.
#[derive(Clone, Copy)]
pub(crate) struct InputTopic {
    /// The place in the subscription's topics.
    pub topic: usize,
    pub is_ladder: bool,
    /// It is the topic itself, and not the group's own for retries or replays.
    pub is_source: bool,
    pub start: Start,
    pub id: TopicId,
}

/// How often a partition that gives nothing is checked for what has been passed over.
const REVIEW_EVERY: Duration = Duration::from_millis(200);

pub(crate) struct Progress {
    pub name: String,
    pub number: i32,
    pub input: InputTopic,
    pub offsets: OffsetTracker,
    pub changed: bool,
    /// The checkpoint of its latest mark.
    marked: Option<String>,
    reviewed: Instant,
    /// The next offset, if the last review found that the log starts after it.
    behind_at: Option<u64>,
    /// Where records have been lost, and how many, until that is reported.
    pub losses: Vec<(u64, u64)>,
}

impl Progress {
    pub fn new(name: String, number: i32, input: InputTopic, offsets: OffsetTracker) -> Self {
        let (changed, marked, behind_at, losses) = Default::default();
        Self {
            name,
            number,
            input,
            offsets,
            changed,
            marked,
            reviewed: Instant::now(),
            behind_at,
            losses,
        }
    }

    /// The record to write, if the group has moved since the last.
    pub fn next_mark(&mut self) -> Option<(String, Option<String>)> {
        let (_, text) = checkpoint::write(&self.offsets, self.input.id)?;
        let is_new = self.marked.replace(text.clone()).as_ref() != Some(&text);
        is_new.then(|| (records::mark(self.input.is_source, self.number), Some(text)))
    }

    pub fn is_unmarked(&self) -> bool {
        self.marked.is_none()
    }

    fn lose_up_to(&mut self, offset: u64) {
        let (from, count) = (self.offsets.next_offset(), self.offsets.skip_to(offset));
        self.losses.extend(from.filter(|_| count > 0).map(|from| (from, count)));
        self.changed = true;
    }

    /// Called when a record is not the next one. Transactions and compaction leave harmless holes,
    /// but whatever lies before the start of the log was deleted unread.
    pub fn jump_to(&mut self, consumer: &BaseConsumer<impl ConsumerContext>, offset: u64) {
        if let Some(start) = native::log_start(consumer.client(), &self.name, self.number) {
            self.lose_up_to(start.min(offset));
        }
    }

    pub fn is_due_for_review(&self, now: Instant) -> bool {
        now >= self.reviewed + REVIEW_EVERY
    }

    /// Called when it gives no record, to move past what has none.
    pub fn review(&mut self, consumer: &BaseConsumer<impl ConsumerContext>) {
        self.reviewed = Instant::now();
        let (client, next) = (consumer.client(), self.offsets.next_offset());
        let start = native::log_start(client, &self.name, self.number);
        if let Some(start) = start.filter(|start| next < Some(*start)) {
            // One empty poll does not prove that nothing from before the start has been fetched.
            if std::mem::replace(&mut self.behind_at, next) == next || next.is_none() {
                self.lose_up_to(start);
            }
        } else if let Some(position) = native::position(client, &self.name, self.number)
            && next.is_some_and(|next| next < position)
        {
            // A transaction ends in a marker, which would otherwise count as a backlog.
            self.offsets.skip_to(position);
            self.changed = true;
        }
    }
}
