use ferrybus_core::adapter::{DeadLetterScan, Resolution, async_trait, errors};
use ferrybus_core::{DeadLetter, FailureRecord, Result};

use crate::Sql;
use crate::database::{Buried, Queue};

pub(crate) struct Scan {
    sql: Sql,
    topic: String,
    group: String,
    queue: Queue,
    next: i64,
    last: i64,
}

impl Scan {
    pub async fn begin(sql: Sql, topic: &str, group: &str) -> Result<Self> {
        let queue = sql.queue(topic, group).await?;
        let last = sql.database.last_dead_letter(queue).await?;
        Ok(Self { sql, topic: topic.to_owned(), group: group.to_owned(), queue, next: 0, last })
    }
}

#[async_trait]
impl DeadLetterScan for Scan {
    async fn next_page(&mut self, max: usize) -> Result<Vec<DeadLetter>> {
        let rows = self.sql.database.dead_letters(self.queue, self.next..=self.last, max).await?;
        let restore = |Buried { number, id, columns, failure }| {
            self.next = number + 1;
            let failure = FailureRecord::decode(failure.as_bytes());
            DeadLetter::restore(id, columns.into_message(), failure, &self.topic, &self.group)
        };
        Ok(rows.into_iter().map(restore).collect())
    }

    async fn resolve(&mut self, batch: &[Resolution]) -> Vec<Result<()>> {
        let found = self.sql.database.resolve(self.queue, batch).await;
        self.sql.changed.notify_waiters();
        let result = |(index, resolution): (usize, &Resolution)| match &found {
            Ok(found) if found[index] => Ok(()),
            Ok(_) => Err(errors::taken(&resolution.id)),
            Err(error) => Err(error.clone()),
        };
        batch.iter().enumerate().map(result).collect()
    }
}
