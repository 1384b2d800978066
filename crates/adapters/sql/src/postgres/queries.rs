use std::ops::RangeInclusive;
use std::time::Duration;

use bytes::Bytes;
use ferrybus_core::adapter::{Burial, Demand, Retry, async_trait, stable_hash};
use ferrybus_core::{DeadLetter, Message, Result};
use ferrybus_database::{Dialect, Statement, failed, retry_lock_conflicts};
use sqlx::postgres::{PgArguments, PgRow};
use sqlx::{Decode, Row, Type, query};

use super::Postgres;
use crate::database::{
    Archived, Buried, Claimed, Columns, Database, Member, Queue, Renewal, lease_ran_out,
};

type Query<'a> = sqlx::query::Query<'a, sqlx::Postgres, PgArguments>;

const DELETE_PATIENCE: Duration = Duration::from_secs(30);

/// Differs between a primary and the replica that takes its place.
macro_rules! server {
    () => {
        "CAST(extract(epoch FROM pg_postmaster_start_time()) * 1000000 AS bigint)"
    };
}

/// A replica that takes over may lack the last commits, and then gives their ids to new messages.
/// An instance that still holds the old ones must not claim those, or it would settle the wrong one.
/// Above `READ COMMITTED` a claim would not see the one before it, so it then returns no row.
macro_rules! claim_by {
    ($function:literal) => {
        concat!(
            "SELECT CASE WHEN ",
            server!(),
            " = $6 THEN ",
            $function,
            "($1, $2, $3, $4, $5) END
            WHERE current_setting('transaction_isolation') = 'read committed'"
        )
    };
}

/// The id is random, since a sequence may repeat its last numbers after a failover.
const JOIN: &str = concat!(
    "INSERT INTO ferrybus_instances (id, group_name, expires_at) OVERRIDING SYSTEM VALUE
    VALUES ($1, $2, now() + make_interval(secs => $3)) RETURNING ",
    server!()
);

/// Binds messages as four arrays: key hashes, keys, headers and payloads.
fn bind_messages<'q>(statement: Query<'q>, messages: &[Option<&Message>]) -> Query<'q> {
    let column = |part: fn(&Message) -> Option<&[u8]>| {
        Vec::from_iter(messages.iter().map(|message| message.and_then(part)))
    };
    let keys = column(|message| Some(message.key()?));
    statement
        .bind(Vec::from_iter(keys.iter().map(|key| stable_hash(key.unwrap_or_default()) as i64)))
        .bind(keys)
        .bind(column(|message| Some(message.headers().as_packed())))
        .bind(column(|message| Some(message.payload()?)))
}

fn columns(row: &PgRow) -> sqlx::Result<Columns> {
    let (key, headers, payload) =
        (row.try_get("key")?, row.try_get("headers")?, row.try_get("payload")?);
    Ok(Columns { key, headers, payload })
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

    /// Deleting a queue locks its messages in another order than a consumer that settles them, so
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

    async fn publish(&self, topic: &str, batch: &[Message]) -> Result<bool> {
        let publish = query("SELECT ferrybus_publish($1, $2, $3, $4, $5)").bind(topic);
        self.value(bind_messages(publish, &Vec::from_iter(batch.iter().map(Some)))).await
    }

    async fn enqueue(&self, queue: Queue, batch: &[&Message]) -> Result<()> {
        let sql = "INSERT INTO ferrybus_messages (queue, due_at, key_hash, key, headers, payload)
            SELECT $1, CASE WHEN $2 THEN '-infinity' ELSE now() END, hash, key, headers, payload
            FROM unnest($3, $4, $5, $6) WITH ORDINALITY AS batch (hash, key, headers, payload, place) ORDER BY place";
        let messages = Vec::from_iter(batch.iter().copied().map(Some));
        self.run(bind_messages(query(sql).bind(queue.id).bind(queue.ordered), &messages)).await
    }

    async fn join(&self, group: &str, lease: Duration) -> Result<Member> {
        self.run(query("SELECT ferrybus_reap(NULL)")).await?;
        let id = fastrand::i64(1 << 32..);
        let server = self.value(query(JOIN).bind(id).bind(group).bind(lease.as_secs_f64())).await?;
        Ok(Member { id, server })
    }

    async fn renew(&self, owner: i64, lease: Duration) -> Result<Renewal> {
        let renew = query("SELECT ferrybus_renew($1, $2)").bind(owner).bind(lease.as_secs_f64());
        Ok(if self.value(renew).await? { Renewal::Renewed } else { Renewal::Expired })
    }

    async fn has_silent_peer(&self, owner: i64) -> Result<bool> {
        let sql = "SELECT true FROM ferrybus_instances AS me JOIN ferrybus_instances AS peer USING (group_name)
                   WHERE me.id = $1 AND peer.renewed_at < me.joined_at
                   AND peer.id IN (SELECT owner FROM ferrybus_messages WHERE owner IS NOT NULL) LIMIT 1";
        self.value(query(sql).bind(owner)).await
    }

    async fn leave(&self, owner: i64) -> Result<()> {
        self.run(query("SELECT ferrybus_reap($1)").bind(owner)).await
    }

    async fn claim(
        &self,
        member: Member,
        queue: Queue,
        demand: Demand,
        blocked: &[Bytes],
    ) -> Result<Vec<Claimed>> {
        let [count, bytes] =
            [demand.messages, demand.bytes].map(|limit| i64::try_from(limit).unwrap_or(i64::MAX));
        let claim = if self.leaves_blocked_keys && !blocked.is_empty() {
            let hashes = Vec::from_iter(blocked.iter().map(|key| stable_hash(key) as i64));
            query(claim_by!("ferrybus_claim_except")).bind(member.id).bind(queue.id).bind(hashes)
        } else {
            query(claim_by!("ferrybus_claim")).bind(member.id).bind(queue.id).bind(queue.ordered)
        };
        let claim = claim.bind(count).bind(bytes).bind(member.server);
        let read = |row: PgRow| row.try_get::<Option<Vec<i64>>, _>(0);
        let Some(ids) = self.rows(claim, read).await?.pop() else {
            self.connections.require_transactions();
            return Ok(Vec::new());
        };
        let ids = ids.ok_or_else(lease_ran_out)?;
        if ids.is_empty() {
            return Ok(Vec::new());
        }
        let sql =
            "SELECT id, key, headers, payload, failure, redeliveries FROM ferrybus_read($1, $2)";
        let read = |row: PgRow| {
            let (id, failure) = (row.try_get("id")?, row.try_get("failure")?);
            let redeliveries = row.try_get::<i32, _>("redeliveries")? as u32;
            Ok(Claimed { id, columns: columns(&row)?, failure, redeliveries })
        };
        let mut claimed = self.rows(query(sql).bind(member.id).bind(ids), read).await?;
        claimed.sort_by_key(|row| row.id);
        Ok(claimed)
    }

    async fn acknowledge(&self, owner: i64, ids: &[i64]) -> Result<()> {
        self.run(query("SELECT ferrybus_acknowledge($1, $2)").bind(owner).bind(ids)).await
    }

    async fn retry(&self, owner: i64, batch: &[Retry]) -> Result<()> {
        let (ids, delays, failures): (Vec<i64>, Vec<f64>, Vec<String>) = batch
            .iter()
            .map(|one| {
                (one.receipt.position() as i64, one.delay.as_secs_f64(), one.failure.to_json())
            })
            .collect();
        let retry = query("SELECT ferrybus_retry($1, $2, $3, $4)").bind(owner);
        self.run_leased(retry.bind(ids).bind(delays).bind(failures)).await
    }

    async fn bury(&self, owner: i64, batch: &[Burial]) -> Result<()> {
        let (ids, letters, failures): (Vec<i64>, Vec<&str>, Vec<String>) = batch
            .iter()
            .map(|one| {
                (one.receipt.position() as i64, one.letter.id(), one.letter.failure().to_json())
            })
            .collect();
        let bury = || {
            let bury = query("SELECT ferrybus_bury($1, $2, $3, $4)").bind(owner);
            self.run_leased(bury.bind(&ids).bind(&letters).bind(&failures))
        };
        let Err(error) = bury().await else { return Ok(()) };
        // An import may have brought the same id. That copy goes only while its message is still here.
        let replace = query(
            "WITH gone AS (
                 DELETE FROM ferrybus_dead_letters AS dead
                 USING unnest($2::bigint[], $3::text[]) AS batch (id, letter), ferrybus_messages AS live
                 WHERE live.id = batch.id AND live.owner = $1 AND (dead.id, dead.queue) = (batch.letter, live.queue)
                 RETURNING 1
             ) SELECT count(*) > 0 FROM gone",
        );
        if !error.is_temporary()
            && self.value(replace.bind(owner).bind(&ids).bind(&letters)).await?
        {
            return bury().await;
        }
        Err(error)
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
            Ok(Buried { number, id, columns: columns(&row)?, failure })
        };
        self.rows(page.bind(max as i64), read).await
    }

    async fn resolve(&self, queue: Queue, batch: &[(&str, Option<&Message>)]) -> Result<Vec<bool>> {
        let (letters, replays): (Vec<&str>, Vec<_>) = batch.iter().copied().unzip();
        let resolve = query("SELECT ferrybus_resolve($1, $2, $3, $4, $5, $6, $7)").bind(queue.id);
        self.value(bind_messages(resolve.bind(queue.ordered).bind(letters), &replays)).await
    }

    async fn import(&self, queue: Queue, batch: &[DeadLetter]) -> Result<()> {
        let sql = "INSERT INTO ferrybus_dead_letters (queue, id, failure, key, headers, payload)
            SELECT $1, id, failure, key, headers, payload
            FROM unnest($2, $3, $4, $5, $6, $7) WITH ORDINALITY AS batch (id, failure, hash, key, headers, payload, place)
            ORDER BY place ON CONFLICT DO NOTHING";
        let (ids, failures, messages): (Vec<&str>, Vec<String>, Vec<_>) = batch
            .iter()
            .map(|letter| (letter.id(), letter.failure().to_json(), Some(letter.message())))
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
