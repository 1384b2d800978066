//! Choosing the messages of a claim, and storing it.

use std::collections::HashSet;

use ferrybus_core::Result;
use ferrybus_core::adapter::Demand;
use ferrybus_database::failed;
use sqlx::{SqliteConnection, query, query_as, query_scalar};

use super::log;
use super::pending::{self, Entry};
use super::values::{from_json, now, to_json};
use crate::batch::key_hash;
use crate::database::{Claim, History, Queue};

/// So many batches and skipped messages are passed in one claim, at most.
const MOST_PASSED: usize = 4096;
const FIRST_PAGE: i64 = 16;
const LARGEST_PAGE: i64 = 256;

/// What a claim would change. It holds for as long as the cursor has the same version.
pub(super) struct Plan {
    queue: Queue,
    owner: i64,
    room: Demand,
    /// The hashes of the keys that it must leave.
    excluded: HashSet<i64>,
    version: i64,
    next: i64,
    taken: Vec<Entry>,
    skipped: Vec<Entry>,
    passed: usize,
    /// What is left of each waiting row that it takes from.
    leftovers: Vec<(i64, Vec<Option<Entry>>)>,
}

impl Plan {
    /// It only reads. Returns `None` if there is nothing to claim or to pass.
    pub async fn make(
        connection: &mut SqliteConnection,
        owner: i64,
        queue: Queue,
        room: Demand,
        blocked: &[i64],
    ) -> Result<Option<Self>> {
        let sql = "SELECT version, next, topic,
                EXISTS (SELECT 1 FROM ferrybus_pending WHERE queue = ?1 AND owner IS NULL AND rank <= ?2),
                EXISTS (SELECT 1 FROM ferrybus_log WHERE topic = owning.topic AND number >= next >> 15)
            FROM ferrybus_cursors JOIN ferrybus_queues AS owning ON id = queue WHERE queue = ?1";
        let due = if queue.ordered { i64::MAX } else { now() };
        let cursor = query_as::<_, (i64, i64, String, bool, bool)>(sql).bind(queue.id).bind(due);
        let cursor = cursor.fetch_optional(&mut *connection).await.map_err(failed)?;
        let Some((version, next, topic, has_waiting, has_unread)) =
            cursor.filter(|it| it.3 || it.4)
        else {
            return Ok(None);
        };
        let (taken, skipped, passed, leftovers) = Default::default();
        let excluded = blocked.iter().copied().collect();
        let mut plan =
            Self { queue, owner, room, excluded, version, next, taken, skipped, passed, leftovers };
        if queue.ordered {
            plan.exclude_held_keys(connection).await?;
        }
        if has_waiting {
            plan.take_waiting(connection, due).await?;
        }
        if has_unread {
            plan.take_unread(connection, &topic).await?;
        }
        Ok((plan.next != next || !plan.taken.is_empty()).then_some(plan))
    }

    async fn exclude_held_keys(&mut self, connection: &mut SqliteConnection) -> Result<()> {
        let sql = "SELECT entries FROM ferrybus_pending WHERE queue = ? AND owner IS NOT NULL AND owner <> ?";
        let claims = query_scalar::<_, String>(sql).bind(self.queue.id).bind(self.owner);
        for entries in claims.fetch_all(&mut *connection).await.map_err(failed)? {
            for mut entry in from_json::<Option<Entry>>(&entries)?.into_iter().flatten() {
                self.find_key(connection, &mut entry).await?;
                self.excluded.extend(entry.key_hash);
            }
        }
        Ok(())
    }

    /// The migration from schema 1 is SQL, which cannot hash a key.
    async fn find_key(&self, connection: &mut SqliteConnection, entry: &mut Entry) -> Result<()> {
        if self.queue.ordered && entry.key_hash.is_none() {
            let message = log::messages(connection, &[entry.position]).await?.pop().flatten();
            entry.key_hash = message.as_ref().map(key_hash);
        }
        Ok(())
    }

    fn is_excluded(&self, entry: &Entry) -> bool {
        entry.key_hash.is_some_and(|hash| self.excluded.contains(&hash))
    }

    fn take(&mut self, entry: Entry) {
        self.room = Demand::new(self.room.messages - 1, self.room.bytes.saturating_sub(entry.size));
        self.taken.push(entry);
    }

    async fn take_waiting(&mut self, connection: &mut SqliteConnection, due: i64) -> Result<()> {
        let sql = "SELECT rank, id, entries FROM ferrybus_pending
            WHERE queue = ? AND owner IS NULL AND (rank, id) > (?, ?) AND rank <= ?
            AND (keys IS NULL OR EXISTS (SELECT 1 FROM json_each(keys) WHERE value NOT IN (SELECT value FROM json_each(?))))
            ORDER BY rank, id LIMIT ?";
        let excluded = to_json(&Vec::from_iter(&self.excluded));
        let (mut after, mut page) = ((i64::MIN, 0), FIRST_PAGE);
        loop {
            let read = query_as(sql)
                .bind(self.queue.id)
                .bind(after.0)
                .bind(after.1)
                .bind(due)
                .bind(&excluded);
            let rows: Vec<(i64, i64, String)> =
                read.bind(page).fetch_all(&mut *connection).await.map_err(failed)?;
            for (rank, id, entries) in &rows {
                let (mut entries, before) =
                    (from_json::<Option<Entry>>(entries)?, self.taken.len());
                for slot in &mut entries {
                    let Some(entry) = slot.as_mut().filter(|_| self.room.is_open()) else {
                        continue;
                    };
                    self.find_key(connection, entry).await?;
                    if let Some(entry) = slot.take_if(|entry| !self.is_excluded(entry)) {
                        self.take(entry);
                    }
                }
                if self.taken.len() > before {
                    self.leftovers.push((*id, entries));
                }
                if !self.room.is_open() {
                    return Ok(());
                }
                after = (*rank, *id);
            }
            if (rows.len() as i64) < page {
                return Ok(());
            }
            page = LARGEST_PAGE.min(2 * page);
        }
    }

    async fn take_unread(&mut self, connection: &mut SqliteConnection, topic: &str) -> Result<()> {
        let sql = "SELECT number, coalesce(queue = ?, 1), bounds, hashes FROM ferrybus_log
            WHERE topic = ? AND number >= ? ORDER BY number LIMIT ?";
        let mut page = FIRST_PAGE;
        while self.room.is_open() && self.passed < MOST_PASSED {
            let read = query_as(sql).bind(self.queue.id).bind(topic).bind(log::number(self.next));
            let rows: Vec<(i64, bool, String, String)> =
                read.bind(page).fetch_all(&mut *connection).await.map_err(failed)?;
            for (number, is_ours, bounds, hashes) in &rows {
                let (bounds, hashes) = (from_json::<usize>(bounds)?, from_json::<i64>(hashes)?);
                let read =
                    if *number == log::number(self.next) { log::index(self.next) } else { 0 };
                for (index, pair) in bounds.windows(2).enumerate().skip(read).filter(|_| *is_ours) {
                    let position = log::position(*number, index);
                    if !self.room.is_open() || self.passed >= MOST_PASSED {
                        self.next = position;
                        return Ok(());
                    }
                    let (size, key_hash) = (pair[1] - pair[0], hashes.get(index).copied());
                    let mut entry =
                        Entry { position, size, key_hash, redeliveries: 0, failure: None };
                    self.find_key(connection, &mut entry).await?;
                    if self.is_excluded(&entry) {
                        self.skipped.push(entry);
                        self.passed += 1;
                    } else {
                        self.take(entry);
                    }
                }
                (self.next, self.passed) = (log::position(number + 1, 0), self.passed + 1);
            }
            if (rows.len() as i64) < page {
                break;
            }
            page = LARGEST_PAGE.min(4 * page);
        }
        Ok(())
    }

    /// Returns `None`, and changes nothing, if the plan no longer holds.
    pub async fn store(self, tx: &mut SqliteConnection) -> Result<Option<Claim>> {
        let sql = "UPDATE ferrybus_cursors SET version = version + 1, next = ? WHERE queue = ? AND version = ?";
        let advance = query(sql).bind(self.next).bind(self.queue.id).bind(self.version);
        if advance.execute(&mut *tx).await.map_err(failed)?.rows_affected() == 0 {
            return Ok(None);
        }
        for (id, rest) in &self.leftovers {
            pending::update(tx, *id, rest).await?;
        }
        // A small row is quicker to take a part of.
        for skipped in self.skipped.chunks(512) {
            pending::add(tx, self.queue.id, None, self.version + 1, skipped).await?;
        }
        let mut claim = Claim { has_more: self.passed >= MOST_PASSED, ..Claim::default() };
        if !self.taken.is_empty() {
            claim.id = pending::add(tx, self.queue.id, Some(self.owner), 0, &self.taken).await?;
        }
        for (place, Entry { position, redeliveries, failure, .. }) in
            self.taken.into_iter().enumerate()
        {
            claim.positions.push(position);
            if redeliveries > 0 || failure.is_some() {
                claim.history.push(History { place, redeliveries, failure });
            }
        }
        Ok(Some(claim))
    }
}
