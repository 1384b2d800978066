//! A group's dead letters.

use std::ops::RangeInclusive;

use ferrybus_core::adapter::{
    DeadLetterScan, DeadLetterStore, Narrowing, Resolution, async_trait, errors,
};
use ferrybus_core::{DeadLetter, FailureRecord, Result};

use crate::client::Sql;
use crate::database::{Buried, Queue};

#[derive(Clone)]
pub(crate) struct Store {
    pub sql: Sql,
    pub topic: String,
    pub group: String,
    pub queue: Queue,
}

#[async_trait]
impl DeadLetterStore for Store {
    fn takes_any_headers(&self) -> bool {
        true
    }

    async fn scan(&self, _: &Narrowing) -> Result<Box<dyn DeadLetterScan>> {
        let unread = 0..=self.sql.database.last_dead_letter(self.queue).await?;
        Ok(Box::new(Scan { store: self.clone(), unread }))
    }

    async fn put(&self, batch: &[DeadLetter]) -> Vec<Result<()>> {
        vec![self.sql.database.import(self.queue, batch).await; batch.len()]
    }

    async fn deliver(&self, batch: &[DeadLetter]) -> Vec<Result<()>> {
        let messages = Vec::from_iter(batch.iter().map(DeadLetter::message));
        let topic = self.sql.names.plain(&self.topic);
        let stored = match self.sql.database.append(&topic, Some(self.queue), &messages).await {
            Ok(false) => Err(errors::missing_group(&self.topic, &self.group)),
            stored => stored.map(drop),
        };
        self.sql.changed.notify_waiters();
        vec![stored; batch.len()]
    }
}

struct Scan {
    store: Store,
    unread: RangeInclusive<i64>,
}

#[async_trait]
impl DeadLetterScan for Scan {
    async fn next_page(&mut self, max: usize) -> Result<Vec<DeadLetter>> {
        let Store { sql, topic, group, queue } = &self.store;
        let rows = sql.database.dead_letters(*queue, self.unread.clone(), max).await?;
        let restore = |Buried { number, id, message, failure }| {
            self.unread = number + 1..=*self.unread.end();
            let failure = FailureRecord::decode(failure.as_bytes());
            DeadLetter::restore(id, message, failure, topic, group)
        };
        Ok(rows.into_iter().map(restore).collect())
    }

    async fn resolve(&mut self, batch: &[DeadLetter], resolution: Resolution) -> Vec<Result<()>> {
        let (Store { sql, queue, .. }, replays) = (&self.store, resolution == Resolution::Replay);
        let entries = Vec::from_iter(
            batch.iter().map(|letter| (letter.id(), replays.then(|| letter.message()))),
        );
        let found = sql.database.resolve(*queue, &entries).await;
        sql.changed.notify_waiters();
        let result = |(index, letter): (usize, &DeadLetter)| match &found {
            Ok(found) if found[index] => Ok(()),
            Ok(_) => Err(errors::taken(letter.id())),
            Err(error) => Err(error.clone()),
        };
        batch.iter().enumerate().map(result).collect()
    }
}
