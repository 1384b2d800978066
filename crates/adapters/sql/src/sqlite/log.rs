//! Writing, reading and trimming the log.

use std::collections::HashMap;

use ferrybus_core::{Message, Result};
use ferrybus_database::failed;
use futures_util::TryStreamExt;
use sqlx::{Row, SqliteConnection, query, query_as};

use super::values::{from_json, to_json};
use crate::batch::{self, Batch};
use crate::database::Queue;

/// SQLite reads a whole value to return any part of it.
const LARGEST_BATCH: usize = 64 << 10;

/// The batches that every cursor has passed, and of which less than half is still pending, with the
/// indexes of the pending messages. It steps through the index from one topic to the next.
const SPENT: &str = "WITH RECURSIVE topics (name) AS (
        SELECT min(topic) FROM ferrybus_log UNION ALL
        SELECT (SELECT min(topic) FROM ferrybus_log WHERE topic > name) FROM topics WHERE name IS NOT NULL
    ), tails AS MATERIALIZED (
        SELECT name, (SELECT coalesce(min(next) >> 15, 1 << 62) FROM ferrybus_queues JOIN ferrybus_cursors ON queue = id WHERE topic = name) AS tail
        FROM topics
    ), wanted AS (
        SELECT (value ->> 0) >> 15 AS batch, json_group_array((value ->> 0) & 511) AS kept, sum(value ->> 1) AS size
        FROM ferrybus_pending, json_each(entries) WHERE type = 'array' GROUP BY 1
    )
    SELECT number, length(data), kept FROM tails CROSS JOIN ferrybus_log ON topic = name AND number < tail
    LEFT JOIN wanted ON batch = number WHERE 2 * coalesce(size, 0) < length(data) LIMIT 100000";

pub(super) fn position(number: i64, index: usize) -> i64 {
    number << batch::NUMBER_SHIFT | index as i64
}

pub(super) fn number(position: i64) -> i64 {
    position >> batch::NUMBER_SHIFT
}

pub(super) fn index(position: i64) -> usize {
    position as usize % batch::MAX_MESSAGES
}

/// Returns whether the topic has a queue.
pub(super) async fn append(
    tx: &mut SqliteConnection,
    topic: &str,
    only: Option<Queue>,
    messages: &[&Message],
) -> Result<bool> {
    let sql = "INSERT INTO ferrybus_log (topic, queue, bounds, hashes, data)
        SELECT name, ?2, ?3, iif(ordered, ?4, '[]'), ?5 FROM ferrybus_topics
        WHERE name = ?1 AND EXISTS (SELECT 1 FROM ferrybus_queues WHERE topic = ?1)";
    for Batch { bounds, hashes, data } in Batch::pack(messages, LARGEST_BATCH) {
        let insert = query(sql).bind(topic).bind(only.map(|queue| queue.id));
        let insert = insert.bind(to_json(&bounds)).bind(to_json(&hashes)).bind(data);
        if insert.execute(&mut *tx).await.map_err(failed)?.rows_affected() == 0 {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Returns the message at each position, or `None` if it is gone.
pub(super) async fn messages(
    connection: &mut SqliteConnection,
    positions: &[i64],
) -> Result<Vec<Option<Message>>> {
    let (mut places, mut messages) = (HashMap::<_, Vec<_>>::new(), vec![None; positions.len()]);
    for (place, position) in positions.iter().enumerate() {
        places.entry(number(*position)).or_default().push(place);
    }
    let sql = "SELECT number, bounds, data FROM ferrybus_log WHERE number IN (SELECT value FROM json_each(?))";
    let mut rows = query(sql).bind(to_json(&Vec::from_iter(places.keys()))).fetch(connection);
    while let Some(row) = rows.try_next().await.map_err(failed)? {
        let bounds: Vec<i32> = from_json(row.try_get(1).map_err(failed)?)?;
        let data: &[u8] = row.try_get(2).map_err(failed)?;
        for &place in &places[&row.try_get::<i64, _>(0).map_err(failed)?] {
            let index = index(positions[place]);
            messages[place] = bounds.get(index..index + 2).and_then(|pair| {
                batch::unpack_run(pair, data.get(pair[0] as usize..)?).next().flatten()
            });
        }
    }
    Ok(messages)
}

/// A batch that is mostly or wholly finished. It cannot become needed again.
pub(super) struct Spent {
    number: i64,
    pub size: i64,
    /// The indexes of its pending messages, in JSON.
    kept: Option<String>,
}

pub(super) async fn spent(connection: &mut SqliteConnection) -> Result<Vec<Spent>> {
    let rows = query_as(SPENT).fetch_all(connection).await.map_err(failed)?;
    Ok(rows.into_iter().map(|(number, size, kept)| Spent { number, size, kept }).collect())
}

/// Deletes batches, or clears all but their pending messages.
pub(super) async fn trim(tx: &mut SqliteConnection, batches: &[Spent]) -> Result<()> {
    let finished =
        Vec::from_iter(batches.iter().filter(|it| it.kept.is_none()).map(|it| it.number));
    let delete = query("DELETE FROM ferrybus_log WHERE number IN (SELECT value FROM json_each(?))");
    delete.bind(to_json(&finished)).execute(&mut *tx).await.map_err(failed)?;
    for Spent { number, kept, .. } in batches {
        let Some(kept) = kept else { continue };
        let read = query_as("SELECT bounds, data FROM ferrybus_log WHERE number = ?").bind(number);
        let row: Option<(String, Vec<u8>)> = read.fetch_optional(&mut *tx).await.map_err(failed)?;
        let Some((bounds, data)) = row else { continue };
        let (kept, bounds) = (from_json::<usize>(kept)?, from_json::<usize>(&bounds)?);
        let (mut new_bounds, mut new_data) = (vec![0], Vec::new());
        for (index, pair) in bounds.windows(2).enumerate() {
            if kept.contains(&index) {
                new_data.extend_from_slice(data.get(pair[0]..pair[1]).unwrap_or_default());
            }
            new_bounds.push(new_data.len());
        }
        let write =
            query("UPDATE ferrybus_log SET bounds = ?, hashes = '[]', data = ? WHERE number = ?");
        let write = write.bind(to_json(&new_bounds)).bind(new_data).bind(number);
        write.execute(&mut *tx).await.map_err(failed)?;
    }
    Ok(())
}
