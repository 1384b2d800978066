//! The rows of messages that a cursor has passed and that are not finished.

use std::collections::{BTreeMap, BTreeSet};

use ferrybus_core::Result;
use ferrybus_core::adapter::Receipt;
use ferrybus_database::failed;
use serde::{Deserialize, Serialize};
use sqlx::{SqliteConnection, query, query_as};

use super::values::{from_json, to_json};

const FEW_KEYS: usize = 16;

#[derive(Clone, Deserialize, Serialize)]
#[serde(from = "Stored", into = "Stored")]
pub(super) struct Entry {
    pub position: i64,
    pub size: usize,
    pub key_hash: Option<i64>,
    pub redeliveries: u32,
    pub failure: Option<String>,
}

type Stored = (i64, usize, Option<i64>, u32, Option<String>);

impl From<Stored> for Entry {
    fn from((position, size, key_hash, redeliveries, failure): Stored) -> Self {
        Self { position, size, key_hash, redeliveries, failure }
    }
}

impl From<Entry> for Stored {
    fn from(Entry { position, size, key_hash, redeliveries, failure }: Entry) -> Self {
        (position, size, key_hash, redeliveries, failure)
    }
}

/// Returns the row's id.
pub(super) async fn add(
    tx: &mut SqliteConnection,
    queue: i64,
    owner: Option<i64>,
    rank: i64,
    entries: &[Entry],
) -> Result<i64> {
    let insert = query(
        "INSERT INTO ferrybus_pending (queue, owner, rank, entries, keys) VALUES (?, ?, ?, ?, ?)",
    );
    let keys = owner.is_none().then(|| BTreeSet::from_iter(entries.iter().map(|it| it.key_hash)));
    let keys = keys.filter(|keys| keys.len() <= FEW_KEYS && !keys.contains(&None));
    let insert = insert.bind(queue).bind(owner).bind(rank).bind(to_json(entries));
    let insert = insert.bind(keys.map(|keys| to_json(&Vec::from_iter(keys))));
    Ok(insert.execute(tx).await.map_err(failed)?.last_insert_rowid())
}

/// Stores what is left of a row.
pub(super) async fn update(
    tx: &mut SqliteConnection,
    id: i64,
    rest: &[Option<Entry>],
) -> Result<()> {
    let change = if rest.iter().any(Option::is_some) {
        query("UPDATE ferrybus_pending SET entries = ? WHERE id = ?").bind(to_json(rest))
    } else {
        query("DELETE FROM ferrybus_pending WHERE id = ?")
    };
    change.bind(id).execute(tx).await.map(drop).map_err(failed)
}

/// Takes messages out of their claims. Returns the queue and the entry of each that `owner` still had.
pub(super) async fn finish(
    tx: &mut SqliteConnection,
    owner: i64,
    receipts: impl Iterator<Item = Receipt>,
) -> Result<Vec<Option<(i64, Entry)>>> {
    let (mut claims, mut finished) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
    for (turn, receipt) in receipts.enumerate() {
        claims
            .entry(receipt.source() as i64)
            .or_default()
            .push((turn, receipt.position() as usize));
        finished.push(None);
    }
    for (id, places) in claims {
        let read =
            query_as("SELECT queue, entries FROM ferrybus_pending WHERE id = ? AND owner = ?");
        let row = read.bind(id).bind(owner).fetch_optional(&mut *tx).await.map_err(failed)?;
        let Some((queue, entries)): Option<(i64, String)> = row else { continue };
        let mut entries: Vec<Option<Entry>> = from_json(&entries)?;
        for (turn, place) in places {
            finished[turn] = entries.get_mut(place).and_then(Option::take).map(|it| (queue, it));
        }
        update(tx, id, &entries).await?;
    }
    Ok(finished)
}

/// Puts the claims of the instances that are gone at the front of their queues. Unless an instance
/// is the one that is `leaving`, each of its messages counts a redelivery.
pub(super) async fn release(tx: &mut SqliteConnection, leaving: Option<i64>) -> Result<()> {
    let sql = "SELECT id, queue, owner, entries FROM ferrybus_pending INDEXED BY ferrybus_pending_claimed
        WHERE owner IS NOT NULL AND owner NOT IN (SELECT id FROM ferrybus_instances) ORDER BY id DESC";
    let claims: Vec<(i64, i64, i64, String)> =
        query_as(sql).fetch_all(&mut *tx).await.map_err(failed)?;
    // The newest goes first, so the oldest ends up in front.
    for (id, queue, owner, entries) in claims {
        let mut entries: Vec<Option<Entry>> = from_json(&entries)?;
        for entry in entries.iter_mut().flatten() {
            entry.redeliveries += u32::from(leaving != Some(owner));
        }
        let sql = "UPDATE ferrybus_cursors SET version = version + 1 WHERE queue = ?1;
            UPDATE ferrybus_pending SET owner = NULL, entries = ?3,
                rank = -(SELECT version FROM ferrybus_cursors WHERE queue = ?1) WHERE id = ?2";
        query(sql)
            .bind(queue)
            .bind(id)
            .bind(to_json(&entries))
            .execute(&mut *tx)
            .await
            .map_err(failed)?;
    }
    Ok(())
}
