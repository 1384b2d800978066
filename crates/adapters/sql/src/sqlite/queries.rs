use std::ops::RangeInclusive;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use ferrybus_core::adapter::{Burial, Demand, Retry, async_trait, unix_millis};
use ferrybus_core::{DeadLetter, Message, Result};
use ferrybus_database::{Dialect, Statement, failed};
use sqlx::query::Query;
use sqlx::sqlite::{SqliteArguments, SqliteRow};
use sqlx::{QueryBuilder, Row, SqliteConnection, Transaction, query, query_as, query_scalar};
use tokio::time::timeout;

use super::Sqlite;
use crate::database::{
    Archived, Buried, Claimed, Columns, Database, Member, Queue, Renewal, lease_ran_out,
};

type SqliteQuery<'q> = Query<'q, sqlx::Sqlite, SqliteArguments>;

/// Holds for a row that instance ?1 may take from queue ?2, at time ?3. ?4 says whether keys count.
macro_rules! claimable {
    () => {
        "+queue = ?2 AND owner IS NULL AND due_at <= ?3 AND NOT (?4 AND EXISTS (
            SELECT 1 FROM ferrybus_messages INDEXED BY ferrybus_messages_owned
            WHERE queue = ?2 AND key = free.key AND owner IS NOT NULL AND owner <> ?1))"
    };
}

fn in_time(from_now: Duration) -> i64 {
    unix_millis(SystemTime::now() + from_now) as i64
}

fn now() -> i64 {
    in_time(Duration::ZERO)
}

/// SQLite has no arrays, and `json_each` takes a list of any length in one prepared statement.
fn json_list(ids: impl Iterator<Item = i64>) -> String {
    format!("{:?}", ids.collect::<Vec<_>>())
}

fn hex_list(keys: &[Bytes]) -> String {
    format!("{:?}", Vec::from_iter(keys.iter().map(|key| format!("{key:x}"))))
}

fn columns(row: &SqliteRow) -> sqlx::Result<Columns> {
    Ok(Columns {
        key: row.try_get("key")?,
        headers: row.try_get("headers")?,
        payload: row.try_get("payload")?,
    })
}

async fn insert(
    connection: &mut SqliteConnection,
    queue: Queue,
    messages: &[&Message],
) -> Result<()> {
    let due_at = if queue.ordered { 0 } else { now() };
    let mut rest = messages;
    // Sizes that are powers of two need only a few prepared statements.
    while let Some(chunk) =
        rest.len().checked_ilog2().and_then(|log| rest.split_off(..1 << log.min(8)))
    {
        let mut insert = QueryBuilder::new(
            "INSERT INTO ferrybus_messages (queue, due_at, key, headers, payload) ",
        );
        insert.push_values(chunk, |mut row, message| {
            row.push_bind(queue.id).push_bind(due_at).push_bind(message.key().map(|key| &key[..]));
            row.push_bind(message.headers().as_packed())
                .push_bind(message.payload().map(|payload| &payload[..]));
        });
        insert.build().execute(&mut *connection).await.map_err(failed)?;
    }
    Ok(())
}

fn free(owner: i64, died: bool) -> SqliteQuery<'static> {
    let sql = "UPDATE ferrybus_messages INDEXED BY ferrybus_messages_owned
               SET owner = NULL, redeliveries = redeliveries + ? WHERE owner IS NOT NULL AND owner = ?";
    query(sql).bind(died).bind(owner)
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
        execute_and_commit(self.begin().await?, statements).await
    }

    /// Releases the messages of any instance whose lease has expired.
    async fn reap(&self, connection: &mut SqliteConnection) -> Result<()> {
        let expired =
            query_scalar::<_, i64>("SELECT id FROM ferrybus_instances WHERE expires_at < ?");
        for owner in expired.bind(now()).fetch_all(&mut *connection).await.map_err(failed)? {
            if !self.heartbeats.is_alive(owner) {
                for statement in [free(owner, true), remove_instance(owner)] {
                    statement.execute(&mut *connection).await.map_err(failed)?;
                }
                self.heartbeats.remove(owner);
            }
        }
        Ok(())
    }

    /// Begins a transaction, if the instance still has its lease.
    async fn begin_as(&self, owner: i64) -> Result<Transaction<'static, sqlx::Sqlite>> {
        let mut tx = self.begin().await?;
        let alive = find_instance(owner).fetch_optional(&mut *tx).await.map_err(failed)?;
        alive.map(|_| tx).ok_or_else(lease_ran_out)
    }

    async fn execute_as(&self, owner: i64, statements: Vec<SqliteQuery<'_>>) -> Result<()> {
        execute_and_commit(self.begin_as(owner).await?, statements).await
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

    async fn publish(&self, topic: &str, batch: &[Message]) -> Result<bool> {
        let mut tx = self.begin().await?;
        let sql = "SELECT id, ordered FROM ferrybus_queues JOIN ferrybus_topics ON name = topic WHERE topic = ?";
        let queues: Vec<(i64, bool)> =
            query_as(sql).bind(topic).fetch_all(&mut *tx).await.map_err(failed)?;
        for &(id, ordered) in &queues {
            insert(&mut tx, Queue { id, ordered }, &Vec::from_iter(batch)).await?;
        }
        tx.commit().await.map_err(failed)?;
        Ok(!queues.is_empty())
    }

    async fn enqueue(&self, queue: Queue, batch: &[&Message]) -> Result<()> {
        let mut tx = self.begin().await?;
        insert(&mut tx, queue, batch).await?;
        tx.commit().await.map_err(failed)
    }

    async fn join(&self, group: &str, lease: Duration) -> Result<Member> {
        let mut tx = self.begin().await?;
        self.reap(&mut tx).await?;
        let sql = "INSERT INTO ferrybus_instances (group_name, joined_at, renewed_at, expires_at) VALUES (?1, ?2, ?2, ?3)";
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
        let Ok(begun) = timeout(lease / 8, self.begin()).await else {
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
                SELECT owner FROM ferrybus_messages INDEXED BY ferrybus_messages_owned WHERE owner IS NOT NULL))";
        query_scalar(sql).bind(owner).fetch_one(self.readers.pool()).await.map_err(failed)
    }

    async fn leave(&self, owner: i64) -> Result<()> {
        self.heartbeats.remove(owner);
        self.execute_as(owner, vec![free(owner, false), remove_instance(owner)]).await
    }

    async fn claim(
        &self,
        Member { id: owner, .. }: Member,
        queue: Queue,
        demand: Demand,
        blocked: &[Bytes],
    ) -> Result<Vec<Claimed>> {
        // The search may pass over a long backlog of other instances' keys, so it takes no lock.
        let sql = concat!(
            "SELECT id, coalesce(length(payload), 0) + length(headers) FROM ferrybus_messages AS free
             WHERE queue = ?2 AND (?6 = '[]' OR key IS NULL OR key NOT IN (SELECT unhex(value) FROM json_each(?6))) AND ",
            claimable!(),
            " ORDER BY due_at, id LIMIT ?5"
        );
        let search = query_as::<_, (i64, i64)>(sql).bind(owner).bind(queue.id).bind(now());
        let search =
            search.bind(queue.ordered).bind(demand.messages as i64).bind(hex_list(blocked));
        let candidates = search.fetch_all(self.readers.pool()).await.map_err(failed)?;
        if candidates.is_empty() {
            return Ok(Vec::new());
        }
        let mut room = demand.bytes as i64;
        let ids = candidates.into_iter().map_while(|(id, size)| {
            let fits = room > 0;
            room -= size;
            fits.then_some(id)
        });
        let mut tx = self.begin_as(owner).await?;
        let sql = concat!(
            "UPDATE ferrybus_messages AS free SET owner = ?1
             WHERE id IN (SELECT value FROM json_each(?5)) AND ",
            claimable!(),
            " RETURNING id, key, headers, payload, failure, redeliveries"
        );
        let take = query(sql).bind(owner).bind(queue.id).bind(now()).bind(queue.ordered);
        let take = take.bind(json_list(ids)).try_map(|row: SqliteRow| {
            let (id, failure, redeliveries) =
                (row.try_get("id")?, row.try_get("failure")?, row.try_get("redeliveries")?);
            Ok(Claimed { id, columns: columns(&row)?, failure, redeliveries })
        });
        let mut claimed = take.fetch_all(&mut *tx).await.map_err(failed)?;
        tx.commit().await.map_err(failed)?;
        claimed.sort_by_key(|row| row.id);
        Ok(claimed)
    }

    async fn acknowledge(&self, owner: i64, ids: &[i64]) -> Result<()> {
        let sql = "DELETE FROM ferrybus_messages WHERE id IN (SELECT value FROM json_each(?)) AND owner = ?";
        self.execute(vec![query(sql).bind(json_list(ids.iter().copied())).bind(owner)]).await
    }

    async fn retry(&self, owner: i64, batch: &[Retry]) -> Result<()> {
        let statement = |retry: &Retry| {
            query("UPDATE ferrybus_messages SET owner = NULL, redeliveries = 0, due_at = ?, failure = ? WHERE id = ? AND owner = ?")
                .bind(in_time(retry.delay) + 1)
                .bind(retry.failure.to_json())
                .bind(retry.receipt.position() as i64)
                .bind(owner)
        };
        self.execute_as(owner, batch.iter().map(statement).collect()).await
    }

    async fn bury(&self, owner: i64, batch: &[Burial]) -> Result<()> {
        let statements = |Burial { receipt, letter, .. }: &Burial| {
            let id = receipt.position() as i64;
            let copy = "INSERT INTO ferrybus_dead_letters (id, failure, queue, key, headers, payload)
                        SELECT ?, ?, queue, key, headers, payload FROM ferrybus_messages WHERE id = ? AND owner = ?
                        ON CONFLICT DO NOTHING";
            [
                query(copy).bind(letter.id()).bind(letter.failure().to_json()).bind(id).bind(owner),
                query("DELETE FROM ferrybus_messages WHERE id = ? AND owner = ?")
                    .bind(id)
                    .bind(owner),
            ]
        };
        self.execute_as(owner, batch.iter().flat_map(statements).collect()).await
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
            Ok(Buried { number, id, columns: columns(&row)?, failure })
        };
        page.try_map(read).fetch_all(self.readers.pool()).await.map_err(failed)
    }

    async fn resolve(&self, queue: Queue, batch: &[(&str, Option<&Message>)]) -> Result<Vec<bool>> {
        let mut tx = self.begin().await?;
        let (mut found, mut replays) = (Vec::new(), Vec::new());
        for (id, replay) in batch {
            let remove = query("DELETE FROM ferrybus_dead_letters WHERE id = ? AND queue = ?")
                .bind(id)
                .bind(queue.id);
            let was_there = remove.execute(&mut *tx).await.map_err(failed)?.rows_affected() > 0;
            replays.extend(replay.filter(|_| was_there));
            found.push(was_there);
        }
        insert(&mut tx, queue, &replays).await?;
        tx.commit().await.map_err(failed)?;
        Ok(found)
    }

    async fn import(&self, queue: Queue, batch: &[DeadLetter]) -> Result<()> {
        let insert = |letter: &DeadLetter| {
            let sql =
                "INSERT INTO ferrybus_dead_letters (id, queue, failure, key, headers, payload)
                       VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING";
            let message = letter.message();
            query(sql)
                .bind(letter.id())
                .bind(queue.id)
                .bind(letter.failure().to_json())
                .bind(message.key().map(|key| &key[..]))
                .bind(message.headers().as_packed())
                .bind(message.payload().map(|payload| &payload[..]))
        };
        self.execute(batch.iter().map(insert).collect()).await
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
        let mut tx = self.begin().await?;
        let rows = statement.on::<sqlx::Sqlite>(&mut tx).await?;
        tx.commit().await.map_err(failed).map(|()| rows)
    }

    async fn close(&self) {
        self.readers.close().await;
        self.writer.close().await;
    }
}
