use std::collections::HashMap;
use std::ops::Range;

use ferrybus_core::adapter::{
    DeadLetterScan, DeadLetterStore, Narrowing, Resolution, async_trait, errors,
};
use ferrybus_core::{DeadLetter, Result};

use crate::client::Memory;
use crate::queue::Queue;

#[derive(Clone)]
pub(crate) struct Store {
    pub memory: Memory,
    pub topic: String,
    pub group: String,
}

impl Store {
    /// `change` also gets a number for a new entry.
    fn each(
        &self,
        batch: &[DeadLetter],
        change: impl Fn(&mut Queue, &DeadLetter, u64) -> Result<()>,
    ) -> Vec<Result<()>> {
        let Self { memory, topic, group } = self;
        let one = |letter| {
            memory.with_queue(topic, group, |queue| {
                change(queue, letter, memory.broker.next_number())
            })?
        };
        let results = batch.iter().map(one).collect();
        memory.broker.changed.notify_waiters();
        results
    }
}

#[async_trait]
impl DeadLetterStore for Store {
    fn takes_any_headers(&self) -> bool {
        true
    }

    async fn scan(&self, _: &Narrowing) -> Result<Box<dyn DeadLetterScan>> {
        let unread = 0..self.memory.broker.next_number();
        Ok(Box::new(Scan { store: self.clone(), unread, page: HashMap::new() }))
    }

    async fn put(&self, batch: &[DeadLetter]) -> Vec<Result<()>> {
        self.each(batch, |queue, letter, number| {
            queue.add_dead_letter(number, letter);
            Ok(())
        })
    }

    async fn deliver(&self, batch: &[DeadLetter]) -> Vec<Result<()>> {
        self.each(batch, |queue, letter, number| {
            queue.push(number, letter.message().clone());
            Ok(())
        })
    }
}

struct Scan {
    store: Store,
    unread: Range<u64>,
    /// The number of each dead letter in the latest page.
    page: HashMap<String, u64>,
}

#[async_trait]
impl DeadLetterScan for Scan {
    async fn next_page(&mut self, max: usize) -> Result<Vec<DeadLetter>> {
        self.page.clear();
        self.store.memory.with_queue(&self.store.topic, &self.store.group, |queue| {
            let read = queue.dead.range(self.unread.clone()).take(max).map(|(number, letter)| {
                self.unread.start = number + 1;
                self.page.insert(letter.id().to_owned(), *number);
                letter.clone()
            });
            read.collect()
        })
    }

    async fn resolve(&mut self, batch: &[DeadLetter], resolution: Resolution) -> Vec<Result<()>> {
        self.store.each(batch, |queue, letter, number| {
            let removed =
                self.page.get(letter.id()).and_then(|place| queue.remove_dead_letter(*place));
            removed.ok_or_else(|| errors::taken(letter.id()))?;
            if resolution == Resolution::Replay {
                queue.push(number, letter.message().clone());
            }
            Ok(())
        })
    }
}
