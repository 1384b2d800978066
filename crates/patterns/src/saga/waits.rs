//! The rows of waits for events, and of the events that no wait has taken.
//!
//! A wait and its event can commit in either order, without seeing each other. So each row is stored
//! with `is_new`, which is cleared only by a poll that finds no match for it. The row that commits
//! second therefore still has the flag, and polls need to join only the flagged rows.
//!
//! `+ 0` and `|| ''` keep SQLite off an index that would read every event or every instance.

use std::time::Duration;

use ferrybus_core::Result;
use ferrybus_database::{Connections, Database, Statement, millis};

use crate::saga::plan::Plan;

/// How long before an instance's start its events may arrive.
const EARLIEST: Duration = Duration::from_secs(31 * 86_400);

macro_rules! pair {
    () => {
        " w.name = e.name AND w.event = e.event AND w.key = e.key AND w.is_live = 1 AND e.arrived_at + 0 >= w.not_before "
    };
}

macro_rules! oldest_event {
    () => {
        concat!(
            "SELECT e.id, e.payload FROM ferrybus_saga_waits AS w JOIN ferrybus_saga_events AS e ON",
            pair!(),
            "WHERE w.uid = $1 ORDER BY e.id LIMIT 1"
        )
    };
}

const HAS_NEW: &str =
    "SELECT 1 WHERE EXISTS (SELECT 1 FROM ferrybus_saga_events WHERE name = $1 AND is_new = 1)
    OR EXISTS (SELECT 1 FROM ferrybus_saga_waits WHERE name = $1 AND is_new = 1)";
const MATCHED: &str = concat!(
    "SELECT uid FROM (SELECT w.uid FROM ferrybus_saga_events AS e CROSS JOIN ferrybus_saga_waits AS w
        WHERE e.name = $1 AND e.is_new = 1 AND w.version = $2 AND",
    pair!(),
    "LIMIT 100) AS for_new_events
    UNION SELECT uid FROM (SELECT w.uid FROM ferrybus_saga_waits AS w WHERE w.name = $1 AND w.is_new = 1 AND w.version = $2
        AND EXISTS (SELECT 1 FROM ferrybus_saga_events AS e WHERE",
    pair!(),
    ") LIMIT 100) AS for_new_waits ORDER BY uid"
);

macro_rules! settle {
    ($lock:literal) => {
        [
            concat!(
                "UPDATE ferrybus_saga_events SET is_new = 0 WHERE id IN (SELECT id FROM ferrybus_saga_events AS e
                 WHERE name = $1 AND is_new = 1 AND NOT EXISTS (SELECT 1 FROM ferrybus_saga_waits AS w WHERE",
                pair!(), ") LIMIT 1000", $lock, ")"
            ),
            concat!(
                "UPDATE ferrybus_saga_waits SET is_new = 0 WHERE (uid, place) IN (SELECT uid, place FROM ferrybus_saga_waits AS w
                 WHERE name = $1 AND is_new = 1 AND NOT EXISTS (SELECT 1 FROM ferrybus_saga_events AS e WHERE",
                pair!(), ") LIMIT 1000", $lock, ")"
            ),
        ]
    };
}

/// An event stays for as long as an unfinished instance could take it.
const SWEEP: &str = "DELETE FROM ferrybus_saga_events WHERE id IN (SELECT id FROM ferrybus_saga_events WHERE name = $1
    AND arrived_at < coalesce((SELECT started_at FROM ferrybus_sagas WHERE name || '' = $1
        AND status IN ('running', 'compensating', 'parked') ORDER BY uid LIMIT 1), {now}) - $2 LIMIT 1000) RETURNING 1";

pub(super) fn open(uid: &str, place: usize, event: &str, key: &str) -> Statement {
    let sql = "INSERT INTO ferrybus_saga_waits SELECT uid, $2, name, version, $3, $4, started_at - $5, 1, 1
               FROM ferrybus_sagas WHERE uid = $1
               ON CONFLICT (uid, place) DO UPDATE SET key = $4, is_live = 1, is_new = 1";
    Statement::new(sql)
        .text(uid)
        .number(place as i64)
        .text(event)
        .text(key)
        .number(millis(EARLIEST))
}

pub(super) fn close(uid: &str, place: usize, has_its_event: bool) -> Statement {
    let sql = match has_its_event {
        true => "DELETE FROM ferrybus_saga_waits WHERE uid = $1 AND place = $2",
        false => {
            "UPDATE ferrybus_saga_waits SET is_live = 0, is_new = 0 WHERE uid = $1 AND place = $2"
        }
    };
    Statement::new(sql).text(uid).number(place as i64)
}

/// Stores an event. If nothing waits for it, returns the latest instance that has waited in vain.
pub(super) async fn keep<DB: Database>(
    tx: &mut DB::Connection,
    saga: &str,
    event: &str,
    key: &str,
    payload: &[u8],
) -> Result<Option<String>> {
    let about = |sql| Statement::new(sql).text(saga).text(event).text(key);
    let insert = about("INSERT INTO ferrybus_saga_events VALUES ($4, $1, $2, $3, {now}, 1, $5)");
    insert.text(&*uuid::Uuid::now_v7().to_string()).bytes(payload).on::<DB>(tx).await?;
    let sql =
        "SELECT uid, is_live FROM ferrybus_saga_waits WHERE name = $1 AND event = $2 AND key = $3
               ORDER BY is_live DESC, uid DESC LIMIT 1";
    match about(sql).on::<DB>(tx).await?.pop() {
        Some(wait) if wait.number(1)? == 0 => wait.string(0).map(Some),
        _ => Ok(None),
    }
}

/// Locks the oldest event for a locked instance's wait. Returns its id and its payload.
pub(super) async fn find_event<DB: Database>(
    tx: &mut DB::Connection,
    uid: &str,
) -> Result<Option<(String, Vec<u8>)>> {
    let sql = DB::dialect(tx)
        .pick(concat!(oldest_event!(), " FOR UPDATE OF e SKIP LOCKED"), oldest_event!());
    let Some(row) = Statement::new(sql).text(uid).on::<DB>(tx).await?.pop() else {
        return Ok(None);
    };
    Ok(Some((row.string(0)?, row.bytes(1)?.unwrap_or_default())))
}

pub(super) fn delete_event(id: &str) -> Statement {
    Statement::new("DELETE FROM ferrybus_saga_events WHERE id = $1").text(id)
}

/// Marks what has no partner as seen. Returns whether anything was new.
pub(super) async fn settle<DB: Database>(
    connections: &Connections<DB>,
    saga: &str,
) -> Result<bool> {
    // On SQLite, a poll must not take the write lock.
    if connections.run(Statement::new(HAS_NEW).text(saga)).await?.is_empty() {
        return Ok(false);
    }
    for sql in connections.dialect().pick(settle!(" FOR UPDATE SKIP LOCKED"), settle!("")) {
        connections.run(Statement::new(sql).text(saga)).await?;
    }
    Ok(true)
}

/// Some of the instances whose event is there, the oldest first.
pub(super) async fn matched<DB: Database>(
    connections: &Connections<DB>,
    plan: &Plan,
) -> Result<Vec<String>> {
    let matched = Statement::new(MATCHED).text(plan.name).number(i64::from(plan.version));
    connections.run(matched).await?.iter().map(|row| row.string(0)).collect()
}

/// Deletes some old events, and returns whether there were any.
pub(super) async fn sweep<DB: Database>(connections: &Connections<DB>, saga: &str) -> Result<bool> {
    let deleted =
        connections.run(Statement::new(SWEEP).text(saga).number(millis(EARLIEST))).await?;
    Ok(!deleted.is_empty())
}
