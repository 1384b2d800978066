//! A table of its own, with one consumer. That reads a batch, handles it, and then deletes it.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use ferrybus::adapter::{BrokerUrl, async_trait};
use futures_util::StreamExt;
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous};
use sqlx::{AssertSqlSafe, QueryBuilder, SqlitePool, query, query_as};

use super::{Stamp, batch_size, handle_row, payloads};
use crate::job::{Client, Job};
use crate::pace::Numbers;
use crate::tally::Tally;

struct Table(Job, SqlitePool);

pub async fn connect(job: Job) -> Result<Box<dyn Client>> {
    let options = SqliteConnectOptions::new()
        .filename(BrokerUrl::parse(&job.url)?.address())
        .journal_mode(SqliteJournalMode::Wal)
        .synchronous(SqliteSynchronous::Full);
    let pool = SqlitePoolOptions::new()
        .max_connections(1)
        .test_before_acquire(false)
        .connect_with(options)
        .await?;
    let create = format!(
        "CREATE TABLE IF NOT EXISTS {} (id INTEGER PRIMARY KEY, headers TEXT, payload BLOB)",
        job.namespace
    );
    query(AssertSqlSafe(create)).execute(&pool).await?;
    Ok(Box::new(Table(job, pool)))
}

#[async_trait(?Send)]
impl Client for Table {
    async fn publish(&self, numbers: Numbers) -> Result<()> {
        let Self(job, pool) = self;
        let mut batches = numbers.batches(batch_size(job, 2000, 4 << 20));
        while let Some(batch) = batches.next().await {
            let mut insert =
                QueryBuilder::new(format!("INSERT INTO {} (headers, payload) ", job.namespace));
            insert.push_values(payloads(job, batch)?, |mut row, payload| {
                row.push_bind(Stamp::new().lines()).push_bind(payload.into_bytes());
            });
            insert.build().execute(pool).await?;
        }
        Ok(())
    }

    async fn consume(&self, tally: Arc<Tally>) -> Result<()> {
        let Self(job, pool) = self;
        let (table, size) = (&job.namespace, batch_size(job, 2000, 4 << 20));
        while !tally.is_complete() {
            let oldest =
                format!("SELECT id, headers, payload FROM {table} ORDER BY id LIMIT {size}");
            let rows: Vec<(i64, String, Vec<u8>)> =
                query_as(AssertSqlSafe(oldest)).fetch_all(pool).await?;
            let Some(last) = rows.last().map(|row| row.0) else {
                tokio::time::sleep(Duration::from_millis(1)).await;
                continue;
            };
            rows.into_iter()
                .try_for_each(|(_, headers, payload)| handle_row(&tally, &(headers, payload)))?;
            query(AssertSqlSafe(format!("DELETE FROM {table} WHERE id <= ?")))
                .bind(last)
                .execute(pool)
                .await?;
        }
        Ok(query(AssertSqlSafe(format!("DROP TABLE {table}"))).execute(pool).await.map(drop)?)
    }
}
