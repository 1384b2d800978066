use std::ops::RangeInclusive;
use std::time::Duration;

use ferrybus_core::adapter::{Burial, Demand, Receipt, Retry, async_trait};
use ferrybus_core::{DeadLetter, Message, Result};
use ferrybus_database::{Dialect, Statement, failed};
use sqlx::query::Query;
use sqlx::sqlite::{SqliteArguments, SqliteRow};
use sqlx::{Row, SqliteConnection, Transaction, query, query_as, query_scalar};
use tokio::time::timeout;

use super::claim::Plan;
use super::pending::{self, Entry};
use super::values::{in_time, now};
use super::{Commit, Sqlite, log};
use crate::batch;
use crate::database::{Archived, Buried, Claim, Database, Member, Queue, Renewal, lease_ran_out};

type SqliteQuery<'q> = Query<'q, sqlx::Sqlite, SqliteArguments>;

/// So many bytes are freed in one transaction, which holds up every other writer.
const TRIM_STEP: i64 = 2 << 20;

/// The position of each message that queue ?1 has not finished.
macro_rules! unfinished {
    () => {
        "SELECT value ->> 0 FROM (
            SELECT entries FROM ferrybus_pending WHERE queue = ?1 AND owner IS NULL UNION ALL
            SELECT entries FROM ferrybus_pending WHERE queue = ?1 AND owner IS NOT NULL
        ), json_each(entries) WHERE type = 'array'
        UNION ALL
        SELECT number << 15 | (key - 1) FROM ferrybus_cursors AS cursor JOIN ferrybus_queues AS owning ON owning.id = cursor.queue
        CROSS JOIN ferrybus_log AS batch ON batch.topic = owning.topic AND number >= next >> 15, json_each(bounds)
        WHERE cursor.queue = ?1 AND coalesce(batch.queue, ?1) = ?1 AND key > 0 AND number << 15 | (key - 1) >= next"
    };
}

fn insert_dead_letter(queue: i64, letter: &DeadLetter) -> SqliteQuery<'static> {
    let sql = "INSERT INTO ferrybus_dead_letters (id, queue, failure, key, headers, payload)
               VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING";
    let message = letter.message();
    query(sql)
        .bind(letter.id())
        .bind(queue)
        .bind(letter.failure().to_json())
        .bind(message.key().map(|key| &key[..]))
        .bind(message.headers().as_packed())
        .bind(message.payload().map(|payload| &payload[..]))
}

fn remove_instance(owner: i64) -> SqliteQuery<'static> {
    query("DELETE FROM ferrybus_instances WHERE id = ?").bind(owner)
}

fn find_instance(owner: i64) -> SqliteQuery<'static> {
    query("SELECT 1 FROM ferrybus_instances WHERE id = ?").bind(owner)
}

async fn execute_and_commit(
    mut tx: Transaction<'_, sqlx::Sqlite>,
    statements: Vec<SqliteQuery<'_>>,
) -> Result<()> {
    for statement in statements {
        statement.execute(&mut *tx).await.map_err(failed)?;
    }
    tx.commit().await.map_err(failed)
}

impl Sqlite {
    async fn execute(&self, statements: Vec<SqliteQuery<'_>>) -> Result<()> {
        execute_and_commit(self.begin(Commit::Synced).await?, statements).await
    }

    /// Releases the messages of any instance whose lease has expired.
    async fn reap(&self, connection: &mut SqliteConnection) -> Result<()> {
        let expired =
            query_scalar::<_, i64>("SELECT id FROM ferrybus_instances WHERE expires_at < ?");
        for owner in expired.bind(now()).fetch_all(&mut *connection).await.map_err(failed)? {
            if !self.heartbeats.is_alive(owner) {
                remove_instance(owner).execute(&mut *connection).await.map_err(failed)?;
                self.heartbeats.remove(owner);
            }
        }
        pending::release(connection, None).await
    }

    /// Begins a transaction, if the instance still has its lease.
    async fn begin_as(
        &self,
        owner: i64,
        commit: Commit,
    ) -> Result<Option<Transaction<'static, sqlx::Sqlite>>> {
        let mut tx = self.begin(commit).await?;
        Ok(find_instance(owner).fetch_optional(&mut *tx).await.map_err(failed)?.map(|_| tx))
    }
}

#[async_trait]
impl Database for Sqlite {
    fn dialect(&self) -> Dialect {
        Dialect::Sqlite
    }

    fn writers(&self) -> usize {
        1
    }

    async fn is_ordered(&self, topic: &str) -> Result<Option<bool>> {
        let ordered =
            query_scalar("SELECT ordered FROM ferrybus_topics WHERE name = ?").bind(topic);
        ordered.fetch_optional(self.readers.pool()).await.map_err(failed)
    }

    async fn create_topic(&self, topic: &str, ordered: bool) -> Result<()> {
        self.execute(vec![
            query("INSERT OR IGNORE INTO ferrybus_topics VALUES (?, ?)").bind(topic).bind(ordered),
        ])
        .await
    }

    async fn delete_topic(&self, topic: &str) -> Result<()> {
        self.execute(vec![query("DELETE FROM ferrybus_topics WHERE name = ?").bind(topic)]).await
    }

    async fn find_queue(&self, topic: &str, group: &str) -> Result<Option<Queue>> {
        let sql = "SELECT id, ordered FROM ferrybus_queues JOIN ferrybus_topics ON name = topic WHERE topic = ? AND group_name = ?";
        let found = query_as(sql)
            .bind(topic)
            .bind(group)
            .fetch_optional(self.readers.pool())
            .await
            .map_err(failed)?;
        Ok(found.map(|(id, ordered)| Queue { id, ordered }))
    }

    async fn create_queue(&self, topic: &str, group: &str) -> Result<()> {
        self.execute(vec![
            query("INSERT OR IGNORE INTO ferrybus_queues (topic, group_name) VALUES (?, ?)")
                .bind(topic)
                .bind(group),
        ])
        .await
    }

    async fn delete_queue(&self, topic: &str, group: &str) -> Result<()> {
        self.execute(vec![
            query("DELETE FROM ferrybus_queues WHERE topic = ? AND group_name = ?")
                .bind(topic)
                .bind(group),
        ])
        .await
    }

    async fn append(&self, topic: &str, only: Option<Queue>, batch: &[&Message]) -> Result<bool> {
        let mut tx = self.begin(Commit::Synced).await?;
        let has_queue = log::append(&mut tx, topic, only, batch).await?;
        tx.commit().await.map_err(failed).map(|()| has_queue)
    }

    async fn messages(&self, _: Queue, positions: &[i64]) -> Result<Vec<Option<Message>>> {
        log::messages(&mut *self.reader().await?, positions).await
    }

    async fn count_unfinished(&self, queue: Queue) -> Result<i64> {
        let count = query_scalar(concat!("SELECT count(*) FROM (", unfinished!(), ")"));
        count.bind(queue.id).fetch_one(self.readers.pool()).await.map_err(failed)
    }

    async fn first_unfinished(&self, queue: Queue, max: usize) -> Result<Vec<i64>> {
        let first = query_scalar(concat!(unfinished!(), " ORDER BY 1 LIMIT ?2")).bind(queue.id);
        first.bind(max as i64).fetch_all(self.readers.pool()).await.map_err(failed)
    }

    async fn free_space(&self) -> Result<bool> {
        let (spent, mut bytes) = (log::spent(&mut *self.reader().await?).await?, 0);
        let ends_step = |batch: &log::Spent| {
            bytes += batch.size;
            bytes / TRIM_STEP > (bytes - batch.size) / TRIM_STEP
        };
        for step in Vec::from_iter(spent.split_inclusive(ends_step)) {
            let mut tx = self.begin(Commit::Lazy).await?;
            log::trim(&mut tx, step).await?;
            tx.commit().await.map_err(failed)?;
        }
        Ok(bytes > 8 * TRIM_STEP)
    }

    async fn join(&self, group: &str, lease: Duration) -> Result<Member> {
        let mut tx = self.begin(Commit::Synced).await?;
        self.reap(&mut tx).await?;
        let sql = "INSERT INTO ferrybus_instances (group_name, joined_at, renewed_at, expires_at, schema) VALUES (?1, ?2, ?2, ?3, 2)";
        let joined = query(sql)
            .bind(group)
            .bind(now())
            .bind(in_time(lease))
            .execute(&mut *tx)
            .await
            .map_err(failed)?;
        tx.commit().await.map_err(failed)?;
        Ok(Member { id: joined.last_insert_rowid(), server: 0 })
    }

    async fn renew(&self, owner: i64, lease: Duration) -> Result<Renewal> {
        let Ok(begun) = timeout(lease / 8, self.begin(Commit::Synced)).await else {
            self.heartbeats.renew(owner, lease)?;
            let alive = find_instance(owner).fetch_optional(self.readers.pool()).await;
            return Ok(alive.map_err(failed)?.map_or(Renewal::Expired, |_| Renewal::Locked));
        };
        let mut tx = begun?;
        let renew =
            query("UPDATE ferrybus_instances SET renewed_at = ?, expires_at = ? WHERE id = ?");
        let renewed = renew
            .bind(now())
            .bind(in_time(lease))
            .bind(owner)
            .execute(&mut *tx)
            .await
            .map_err(failed)?;
        self.reap(&mut tx).await?;
        tx.commit().await.map_err(failed)?;
        self.heartbeats.remove(owner);
        Ok(if renewed.rows_affected() > 0 { Renewal::Renewed } else { Renewal::Expired })
    }

    async fn has_silent_peer(&self, owner: i64) -> Result<bool> {
        let sql = "SELECT EXISTS (
            SELECT 1 FROM ferrybus_instances AS me JOIN ferrybus_instances AS peer USING (group_name)
            WHERE me.id = ? AND peer.renewed_at < me.joined_at AND peer.id IN (
                SELECT owner FROM ferrybus_pending INDEXED BY ferrybus_pending_claimed WHERE owner IS NOT NULL))";
        query_scalar(sql).bind(owner).fetch_one(self.readers.pool()).await.map_err(failed)
    }

    async fn leave(&self, owner: i64) -> Result<()> {
        self.heartbeats.remove(owner);
        let mut tx = self.begin(Commit::Synced).await?;
        remove_instance(owner).execute(&mut *tx).await.map_err(failed)?;
        pending::release(&mut tx, Some(owner)).await?;
        tx.commit().await.map_err(failed)
    }

    async fn claim(
        &self,
        Member { id: owner, .. }: Member,
        queue: Queue,
        demand: Demand,
        blocked: &[i64],
    ) -> Result<Claim> {
        // The search may pass over a long backlog of skipped keys, so the first one takes no lock.
        let plan = Plan::make(&mut *self.reader().await?, owner, queue, demand, blocked).await?;
        let Some(plan) = plan else { return Ok(Claim::default()) };
        let mut tx = self.begin_as(owner, Commit::Lazy).await?.ok_or_else(lease_ran_out)?;
        let mut claim = plan.store(&mut tx).await?;
        if claim.is_none()
            && let Some(plan) = Plan::make(&mut tx, owner, queue, demand, blocked).await?
        {
            claim = plan.store(&mut tx).await?;
        }
        tx.commit().await.map_err(failed).map(|()| claim.unwrap_or_default())
    }

    async fn acknowledge(&self, owner: i64, batch: &[Receipt]) -> Result<bool> {
        let Some(mut tx) = self.begin_as(owner, Commit::Lazy).await? else { return Ok(false) };
        pending::finish(&mut tx, owner, batch.iter().copied()).await?;
        tx.commit().await.map_err(failed).map(|()| true)
    }

    async fn retry(&self, owner: i64, batch: &[Retry]) -> Result<()> {
        let mut tx = self.begin_as(owner, Commit::Synced).await?.ok_or_else(lease_ran_out)?;
        let finished = pending::finish(&mut tx, owner, batch.iter().map(|it| it.receipt)).await?;
        for (retry, finished) in batch.iter().zip(finished) {
            let Some((queue, entry)) = finished else { continue };
            let entry = Entry { redeliveries: 0, failure: Some(retry.failure.to_json()), ..entry };
            pending::add(&mut tx, queue, None, in_time(retry.delay) + 1, &[entry]).await?;
        }
        tx.commit().await.map_err(failed)
    }

    async fn bury(&self, owner: i64, batch: &[Burial]) -> Result<()> {
        let mut tx = self.begin_as(owner, Commit::Synced).await?.ok_or_else(lease_ran_out)?;
        let finished = pending::finish(&mut tx, owner, batch.iter().map(|it| it.receipt)).await?;
        let insert = |(burial, finished): (&Burial, Option<(i64, Entry)>)| {
            Some(insert_dead_letter(finished?.0, &burial.letter))
        };
        execute_and_commit(tx, batch.iter().zip(finished).filter_map(insert).collect()).await
    }

    async fn last_dead_letter(&self, queue: Queue) -> Result<i64> {
        let last = query_scalar(
            "SELECT coalesce(max(number), 0) FROM ferrybus_dead_letters WHERE queue = ?",
        )
        .bind(queue.id);
        last.fetch_one(self.readers.pool()).await.map_err(failed)
    }

    async fn dead_letters(
        &self,
        queue: Queue,
        numbers: RangeInclusive<i64>,
        max: usize,
    ) -> Result<Vec<Buried>> {
        let sql = "SELECT * FROM ferrybus_dead_letters WHERE queue = ? AND number BETWEEN ? AND ? ORDER BY number LIMIT ?";
        let page =
            query(sql).bind(queue.id).bind(numbers.start()).bind(numbers.end()).bind(max as i64);
        let read = |row: SqliteRow| {
            let (number, id, failure) =
                (row.try_get("number")?, row.try_get("id")?, row.try_get("failure")?);
            let message = batch::restore(
                row.try_get("key")?,
                row.try_get("headers")?,
                row.try_get("payload")?,
            );
            Ok(Buried { number, id, message, failure })
        };
        page.try_map(read).fetch_all(self.readers.pool()).await.map_err(failed)
    }

    async fn resolve(&self, queue: Queue, batch: &[(&str, Option<&Message>)]) -> Result<Vec<bool>> {
        let mut tx = self.begin(Commit::Synced).await?;
        let (mut found, mut replays) = (Vec::new(), Vec::new());
        for (id, replay) in batch {
            let remove = query("DELETE FROM ferrybus_dead_letters WHERE id = ? AND queue = ?")
                .bind(id)
                .bind(queue.id);
            let was_there = remove.execute(&mut *tx).await.map_err(failed)?.rows_affected() > 0;
            replays.extend(replay.filter(|_| was_there));
            found.push(was_there);
        }
        let topic = query_scalar("SELECT topic FROM ferrybus_queues WHERE id = ?").bind(queue.id);
        let topic: Option<String> = topic.fetch_optional(&mut *tx).await.map_err(failed)?;
        log::append(&mut tx, &topic.unwrap_or_default(), Some(queue), &replays).await?;
        tx.commit().await.map_err(failed)?;
        Ok(found)
    }

    async fn import(&self, queue: Queue, batch: &[DeadLetter]) -> Result<()> {
        self.execute(batch.iter().map(|letter| insert_dead_letter(queue.id, letter)).collect())
            .await
    }

    async fn archive(&self, label: &str, batch: &[Archived]) -> Result<()> {
        let insert = |row: &Archived| {
            let sql = "INSERT INTO ferrybus_archive (label, id, kind, letter, type_hash, key_hash, failed_at)
                       VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING";
            let insert = query(sql).bind(label).bind(row.id).bind(row.kind).bind(&row.letter);
            insert.bind(row.type_hash).bind(row.key_hash).bind(row.failed_at)
        };
        self.execute(batch.iter().map(insert).collect()).await
    }

    async fn read(&self, statement: Statement) -> Result<Vec<ferrybus_database::Row>> {
        self.readers.run(statement).await
    }

    async fn write(&self, statement: Statement) -> Result<Vec<ferrybus_database::Row>> {
        let mut tx = self.begin(Commit::Synced).await?;
        let rows = statement.on::<sqlx::Sqlite>(&mut tx).await?;
        tx.commit().await.map_err(failed).map(|()| rows)
    }

    async fn close(&self) {
        self.readers.close().await;
        self.writer.close().await;
    }
}
