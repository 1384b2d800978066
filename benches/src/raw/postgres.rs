//! A table of its own. A consumer deletes a batch, handles it, and then commits.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use ferrybus::adapter::{BrokerUrl, async_trait};
use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt};
use sqlx::postgres::PgPoolOptions;
use sqlx::{AssertSqlSafe, Connection, PgConnection, PgPool, query, query_as, raw_sql};

use super::{Stamp, batch_size, handle_row, payloads};
use crate::job::{Client, Job};
use crate::pace::Numbers;
use crate::tally::Tally;

struct Table(Job, PgPool);

pub async fn connect(job: Job) -> Result<Box<dyn Client>> {
    let pool = PgPoolOptions::new().test_before_acquire(false);
    let table =
        Table(job.clone(), pool.connect(&BrokerUrl::parse(&job.url)?.without_options()?).await?);
    let create = "CREATE TABLE IF NOT EXISTS TABLE_NAME (id bigserial PRIMARY KEY, headers text, payload bytea)";
    query(table.sql(create)).execute(&table.1).await?;
    Ok(Box::new(table))
}

/// The transaction also has an id, as one that has written does. It ends with the connection.
pub async fn hold_snapshot(job: &Job) -> Result<PgConnection> {
    let mut report = PgConnection::connect(&BrokerUrl::parse(&job.url)?.without_options()?).await?;
    raw_sql("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT txid_current()")
        .execute(&mut report)
        .await?;
    Ok(report)
}

impl Table {
    fn sql(&self, text: &str) -> AssertSqlSafe<String> {
        AssertSqlSafe(text.replace("TABLE_NAME", &self.0.namespace))
    }

    fn size_and_connections(&self) -> (u64, usize) {
        (batch_size(&self.0, 1000, 4 << 20), if self.0.is_naive() { 1 } else { 2 })
    }
}

#[async_trait(?Send)]
impl Client for Table {
    async fn publish(&self, numbers: Numbers) -> Result<()> {
        let (size, connections) = self.size_and_connections();
        let insert = async |batch| {
            let payloads =
                Vec::from_iter(payloads(&self.0, batch)?.into_iter().map(String::into_bytes));
            let headers = Vec::from_iter(payloads.iter().map(|_| Stamp::new().lines()));
            let sql = self.sql("INSERT INTO TABLE_NAME (headers, payload) SELECT * FROM unnest($1::text[], $2::bytea[])");
            Ok(query(sql).bind(headers).bind(payloads).execute(&self.1).await.map(drop)?)
        };
        numbers.batches(size).map(insert).buffer_unordered(connections).try_collect().await
    }

    async fn consume(&self, tally: Arc<Tally>) -> Result<()> {
        let (size, connections) = self.size_and_connections();
        let take = "DELETE FROM TABLE_NAME WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM TABLE_NAME ORDER BY id LIMIT $1 FOR UPDATE SKIP LOCKED)) RETURNING headers, payload";
        let drain = async |_| {
            while !tally.is_complete() {
                let mut tx = self.1.begin().await?;
                let rows = query_as(self.sql(take)).bind(size as i64).fetch_all(&mut *tx).await?;
                rows.iter().try_for_each(|row| handle_row(&tally, row))?;
                tx.commit().await?;
                if rows.is_empty() {
                    tokio::time::sleep(Duration::from_millis(1)).await;
                }
            }
            anyhow::Ok(())
        };
        try_join_all((0..connections).map(drain)).await?;
        Ok(query(self.sql("DROP TABLE TABLE_NAME")).execute(&self.1).await.map(drop)?)
    }
}
