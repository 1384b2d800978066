use std::ops::RangeInclusive;
use std::sync::atomic::Ordering;
use std::time::Duration;

use ferrybus_core::adapter::{Burial, Demand, Receipt, Retry, async_trait};
use ferrybus_core::{DeadLetter, Message, Result};
use ferrybus_database::{Dialect, Statement, failed, retry_lock_conflicts};
use sqlx::postgres::{PgArguments, PgRow};
use sqlx::{Decode, Row, Type, query};

use super::Postgres;
use crate::batch::{self, Batch};
use crate::database::{
    Archived, Buried, Claim, Database, History, Member, Queue, Renewal, lease_ran_out,
};

type Query<'a> = sqlx::query::Query<'a, sqlx::Postgres, PgArguments>;

/// Any one send fits, so it is one row.
const LARGEST_BATCH: usize = 5 << 20;
const DELETE_PATIENCE: Duration = Duration::from_secs(30);

/// Differs between a primary and the replica that takes its place.
macro_rules! server {
    () => {
        "CAST(extract(epoch FROM pg_postmaster_start_time()) * 1000000 AS bigint)"
    };
}

/// A replica that takes over may lack the last claims, and then gives their keys to others. An
/// instance that still holds those must join again. Above `READ COMMITTED` a claim would not see
/// the one before it. It then returns no row, where the function's own check would fail the consumer.
const CLAIM: &str = concat!(
    "SELECT * FROM ferrybus_take(CASE WHEN ",
    server!(),
    " = $7 THEN $1 END, $2, $3, $4, $5, $6) WHERE current_setting('transaction_isolation') = 'read committed'"
);

/// The id is random, since a sequence may repeat its last numbers after a failover.
const JOIN: &str = concat!(
    "INSERT INTO ferrybus_instances (id, group_name, expires_at) OVERRIDING SYSTEM VALUE
    VALUES ($1, $2, now() + make_interval(secs => $3)) RETURNING ",
    server!()
);

/// Binds messages as three arrays: keys, headers and payloads.
fn bind_messages<'q>(statement: Query<'q>, messages: &[&Message]) -> Query<'q> {
    let column = |part: fn(&Message) -> Option<&[u8]>| {
        Vec::from_iter(messages.iter().map(|message| part(message)))
    };
    statement
        .bind(column(|message| Some(message.key()?)))
        .bind(column(|message| Some(message.headers().as_packed())))
        .bind(column(|message| Some(message.payload()?)))
}

/// Binds the owner, and receipts as two arrays: claims and places.
fn settle<'q>(sql: &'static str, owner: i64, batch: impl Iterator<Item = Receipt>) -> Query<'q> {
    let (claims, places): (Vec<i64>, Vec<i32>) =
        batch.map(|receipt| (receipt.source() as i64, receipt.position() as i32)).unzip();
    query(sql).bind(owner).bind(claims).bind(places)
}

/// Also returns whether any of its messages has a history. `None` if the lease has run out.
fn read_claim(row: PgRow) -> sqlx::Result<Option<(Claim, bool)>> {
    let Some(positions) = row.try_get("taken")? else { return Ok(None) };
    let mut claim = Claim { positions, has_more: row.try_get("has_more")?, ..Claim::default() };
    if let Some(data) = row.try_get("messages")? {
        let mut bounds = vec![0];
        for length in row.try_get::<Vec<i32>, _>("lengths")? {
            bounds.push(bounds[bounds.len() - 1] + length);
        }
        claim.messages = batch::unpack_run(&bounds, data).collect();
    }
    Ok(Some((claim, row.try_get("has_history")?)))
}

impl Postgres {
    async fn rows<T>(
        &self,
        statement: Query<'_>,
        read: fn(PgRow) -> sqlx::Result<T>,
    ) -> Result<Vec<T>> {
        let rows = self.connections.query(statement).await?;
        rows.into_iter().map(read).collect::<sqlx::Result<_>>().map_err(failed)
    }

    async fn run(&self, statement: Query<'_>) -> Result<()> {
        self.rows(statement, |_| Ok(())).await.map(drop)
    }

    /// The first column of the only row. No row gives the default.
    async fn value<T>(&self, statement: Query<'_>) -> Result<T>
    where
        T: Default + Type<sqlx::Postgres> + for<'r> Decode<'r, sqlx::Postgres>,
    {
        Ok(self.rows(statement, |row| row.try_get(0)).await?.pop().unwrap_or_default())
    }

    /// Deleting a queue locks its claims in another order than a consumer that settles them, so
    /// PostgreSQL may end the statement for a deadlock. It is then run again.
    async fn delete<'q>(&self, statement: impl Fn() -> Query<'q>) -> Result<()> {
        retry_lock_conflicts(DELETE_PATIENCE, || self.run(statement())).await
    }

    /// For a function that returns whether the instance still had its lease.
    async fn run_leased(&self, statement: Query<'_>) -> Result<()> {
        self.value::<bool>(statement).await?.then_some(()).ok_or_else(lease_ran_out)
    }
}

#[async_trait]
impl Database for Postgres {
    fn dialect(&self) -> Dialect {
        Dialect::Postgres
    }

    fn writers(&self) -> usize {
        2
    }

    async fn is_ordered(&self, topic: &str) -> Result<Option<bool>> {
        self.value(query("SELECT ordered FROM ferrybus_topics WHERE name = $1").bind(topic)).await
    }

    async fn create_topic(&self, topic: &str, ordered: bool) -> Result<()> {
        let sql = "INSERT INTO ferrybus_topics VALUES ($1, $2) ON CONFLICT DO NOTHING";
        self.run(query(sql).bind(topic).bind(ordered)).await
    }

    async fn delete_topic(&self, topic: &str) -> Result<()> {
        self.delete(|| query("DELETE FROM ferrybus_topics WHERE name = $1").bind(topic)).await
    }

    async fn find_queue(&self, topic: &str, group: &str) -> Result<Option<Queue>> {
        let sql = "SELECT id, ordered FROM ferrybus_queues JOIN ferrybus_topics ON name = topic
                   WHERE topic = $1 AND group_name = $2";
        let read = |row: PgRow| Ok(Queue { id: row.try_get(0)?, ordered: row.try_get(1)? });
        Ok(self.rows(query(sql).bind(topic).bind(group), read).await?.pop())
    }

    async fn create_queue(&self, topic: &str, group: &str) -> Result<()> {
        let sql = "INSERT INTO ferrybus_queues (topic, group_name) VALUES ($1, $2) ON CONFLICT DO NOTHING";
        self.run(query(sql).bind(topic).bind(group)).await
    }

    async fn delete_queue(&self, topic: &str, group: &str) -> Result<()> {
        let sql = "DELETE FROM ferrybus_queues WHERE topic = $1 AND group_name = $2";
        self.delete(|| query(sql).bind(topic).bind(group)).await
    }

    async fn until_abandoned_work_ends(&self) {
        self.connections.until_abandoned_work_ends().await;
    }

    async fn append(&self, topic: &str, only: Option<Queue>, batch: &[&Message]) -> Result<bool> {
        let mut has_queue = true;
        for Batch { bounds, hashes, data } in Batch::pack(batch, LARGEST_BATCH) {
            let append = query("SELECT ferrybus_append($1, $2, $3, $4, $5)").bind(topic);
            let append = append.bind(only.map(|queue| queue.id)).bind(bounds).bind(hashes);
            has_queue &= self.value::<bool>(append.bind(data)).await?;
        }
        Ok(has_queue)
    }

    async fn messages(&self, queue: Queue, positions: &[i64]) -> Result<Vec<Option<Message>>> {
        let (firsts, counts): (Vec<i64>, Vec<i32>) =
            batch::runs(positions).map(|run| (run.start, (run.end - run.start) as i32)).unzip();
        let read = query("SELECT * FROM ferrybus_read_runs($1, $2, $3)").bind(queue.id);
        let rows = self.connections.query(read.bind(&firsts).bind(&counts)).await?;
        let (mut rows, mut messages) =
            (rows.iter().peekable(), Vec::with_capacity(positions.len()));
        for (first, count) in firsts.into_iter().zip(counts) {
            let end = messages.len() + count as usize;
            if let Some(row) = rows.next_if(|row| row.try_get(0).is_ok_and(|it: i64| it == first)) {
                let bounds: Vec<i32> = row.try_get(1).map_err(failed)?;
                let data: Option<&[u8]> = row.try_get(2).map_err(failed)?;
                messages.extend(batch::unpack_run(&bounds, data.unwrap_or_default()));
            }
            messages.resize(end, None);
        }
        Ok(messages)
    }

    async fn count_unfinished(&self, queue: Queue) -> Result<i64> {
        self.value(query("SELECT count(*) FROM ferrybus_unfinished($1)").bind(queue.id)).await
    }

    async fn first_unfinished(&self, queue: Queue, max: usize) -> Result<Vec<i64>> {
        let first = query("SELECT * FROM ferrybus_unfinished($1) ORDER BY 1 LIMIT $2");
        self.rows(first.bind(queue.id).bind(max as i64), |row| row.try_get(0)).await
    }

    async fn free_space(&self) -> Result<bool> {
        self.value(query("SELECT ferrybus_free_space()")).await
    }

    async fn join(&self, group: &str, lease: Duration) -> Result<Member> {
        self.run(query("SELECT ferrybus_end_instances(NULL)")).await?;
        let id = fastrand::i64(1 << 32..);
        let server = self.value(query(JOIN).bind(id).bind(group).bind(lease.as_secs_f64())).await?;
        Ok(Member { id, server })
    }

    async fn renew(&self, owner: i64, lease: Duration) -> Result<Renewal> {
        let renew = query("SELECT ferrybus_extend($1, $2)").bind(owner).bind(lease.as_secs_f64());
        Ok(if self.value(renew).await? { Renewal::Renewed } else { Renewal::Expired })
    }

    async fn has_silent_peer(&self, owner: i64) -> Result<bool> {
        let sql = "SELECT true FROM ferrybus_instances AS me JOIN ferrybus_instances AS peer USING (group_name)
                   WHERE me.id = $1 AND peer.renewed_at < me.joined_at
                   AND peer.id IN (SELECT owner FROM ferrybus_pending WHERE owner IS NOT NULL) LIMIT 1";
        self.value(query(sql).bind(owner)).await
    }

    async fn leave(&self, owner: i64) -> Result<()> {
        self.run(query("SELECT ferrybus_end_instances($1)").bind(owner)).await
    }

    async fn claim(
        &self,
        member: Member,
        queue: Queue,
        demand: Demand,
        blocked: &[i64],
    ) -> Result<Claim> {
        let id = self.next_claim.fetch_add(1, Ordering::Relaxed);
        let take = query(CLAIM).bind(member.id).bind(queue.id).bind(id).bind(blocked);
        let bytes = i64::try_from(demand.bytes).unwrap_or(i64::MAX);
        let take = take.bind(demand.messages as i32).bind(bytes).bind(member.server);
        let Some(answer) = self.rows(take, read_claim).await?.pop() else {
            self.connections.require_transactions();
            return Ok(Claim::default());
        };
        let (claim, has_history) = answer.ok_or_else(lease_ran_out)?;
        let mut history = Vec::new();
        if has_history {
            let read = |row: PgRow| {
                let (place, redeliveries): (i32, i32) = (row.try_get(0)?, row.try_get(1)?);
                let (place, redeliveries) = (place as usize, redeliveries as u32);
                Ok(History { place, redeliveries, failure: row.try_get(2)? })
            };
            history = self.rows(query("SELECT * FROM ferrybus_history($1)").bind(id), read).await?;
        }
        Ok(Claim { id, history, ..claim })
    }

    async fn acknowledge(&self, owner: i64, batch: &[Receipt]) -> Result<bool> {
        self.value(settle("SELECT ferrybus_complete($1, $2, $3)", owner, batch.iter().copied()))
            .await
    }

    async fn retry(&self, owner: i64, batch: &[Retry]) -> Result<()> {
        let (delays, failures): (Vec<f64>, Vec<String>) =
            batch.iter().map(|one| (one.delay.as_secs_f64(), one.failure.to_json())).unzip();
        let sql = "SELECT ferrybus_postpone($1, $2, $3, $4, $5)";
        let retry = settle(sql, owner, batch.iter().map(|one| one.receipt));
        self.run_leased(retry.bind(delays).bind(failures)).await
    }

    async fn bury(&self, owner: i64, batch: &[Burial]) -> Result<()> {
        let (ids, failures, messages): (Vec<&str>, Vec<String>, Vec<&Message>) = batch
            .iter()
            .map(|Burial { letter, .. }| {
                (letter.id(), letter.failure().to_json(), letter.message())
            })
            .collect();
        let sql = "SELECT ferrybus_reject($1, $2, $3, $4, $5, $6, $7, $8)";
        let bury = settle(sql, owner, batch.iter().map(|one| one.receipt));
        self.run_leased(bind_messages(bury.bind(ids).bind(failures), &messages)).await
    }

    async fn last_dead_letter(&self, queue: Queue) -> Result<i64> {
        let sql = "SELECT coalesce(max(number), 0) FROM ferrybus_dead_letters WHERE queue = $1";
        self.value(query(sql).bind(queue.id)).await
    }

    async fn dead_letters(
        &self,
        queue: Queue,
        numbers: RangeInclusive<i64>,
        max: usize,
    ) -> Result<Vec<Buried>> {
        let sql =
            "SELECT * FROM ferrybus_dead_letters WHERE queue = $1 AND number BETWEEN $2 AND $3
                   ORDER BY number LIMIT $4";
        let page = query(sql).bind(queue.id).bind(numbers.start()).bind(numbers.end());
        let read = |row: PgRow| {
            let (number, id, failure) =
                (row.try_get("number")?, row.try_get("id")?, row.try_get("failure")?);
            let message = batch::restore(
                row.try_get("key")?,
                row.try_get("headers")?,
                row.try_get("payload")?,
            );
            Ok(Buried { number, id, message, failure })
        };
        self.rows(page.bind(max as i64), read).await
    }

    async fn resolve(&self, queue: Queue, batch: &[(&str, Option<&Message>)]) -> Result<Vec<bool>> {
        let entry = |&(letter, replay): &(_, Option<&Message>)| {
            let packed = replay.map(|message| {
                let mut packed = Vec::new();
                batch::pack_into(&mut packed, message);
                packed
            });
            (letter, replay.map(batch::key_hash), packed)
        };
        let (letters, hashes, messages): (Vec<&str>, Vec<_>, Vec<_>) =
            batch.iter().map(entry).collect();
        let resolve = query("SELECT ferrybus_resolve_letters($1, $2, $3, $4)").bind(queue.id);
        self.value(resolve.bind(letters).bind(hashes).bind(messages)).await
    }

    async fn import(&self, queue: Queue, batch: &[DeadLetter]) -> Result<()> {
        let sql = "INSERT INTO ferrybus_dead_letters (queue, id, failure, key, headers, payload)
            SELECT $1, id, failure, key, headers, payload
            FROM unnest($2, $3, $4, $5, $6) WITH ORDINALITY AS batch (id, failure, key, headers, payload, place)
            ORDER BY place ON CONFLICT DO NOTHING";
        let (ids, failures, messages): (Vec<&str>, Vec<String>, Vec<_>) = batch
            .iter()
            .map(|letter| (letter.id(), letter.failure().to_json(), letter.message()))
            .collect();
        self.run(bind_messages(query(sql).bind(queue.id).bind(ids).bind(failures), &messages)).await
    }

    async fn archive(&self, label: &str, batch: &[Archived]) -> Result<()> {
        let sql = "INSERT INTO ferrybus_archive (label, id, kind, letter, type_hash, key_hash, failed_at)
            SELECT $1, id, kind, letter, type_hash, key_hash, failed_at FROM unnest($2, $3, $4, $5, $6, $7)
            WITH ORDINALITY AS batch (id, kind, letter, type_hash, key_hash, failed_at, place)
            ORDER BY place ON CONFLICT DO NOTHING";
        let (ids, kinds, letters): (Vec<&str>, Vec<&str>, Vec<&str>) =
            batch.iter().map(|row| (row.id, row.kind, &*row.letter)).collect();
        let (types, keys, times): (Vec<i64>, Vec<i64>, Vec<i64>) =
            batch.iter().map(|row| (row.type_hash, row.key_hash, row.failed_at)).collect();
        let insert = query(sql).bind(label).bind(ids).bind(kinds).bind(letters);
        self.run(insert.bind(types).bind(keys).bind(times)).await
    }

    async fn read(&self, statement: Statement) -> Result<Vec<ferrybus_database::Row>> {
        self.connections.run(statement).await
    }

    async fn write(&self, statement: Statement) -> Result<Vec<ferrybus_database::Row>> {
        self.connections.run(statement).await
    }

    async fn close(&self) {
        self.connections.close().await;
    }
}
