//! Bringing events to a generation: by position in the background, and by stream when inline.

use std::collections::BTreeMap;
use std::time::Duration;

use ferrybus_core::{Error, Result};
use ferrybus_database::{Connections, Database, Dialect, Statement, in_time};
use tokio::time::{Instant, timeout};

use super::Model;
use super::generation::Lock;
use crate::eventstore::StoredEvent;
use crate::eventstore::event::{PAGE, page_of_all, page_of_stream, signed};

/// Events that run no statement must not make a healthy transaction look abandoned.
const KEEP_ALIVE: Duration = Duration::from_secs(2);

macro_rules! advance_stream {
    ($generation:literal) => {
        concat!(
            "INSERT INTO ferrybus_projected SELECT generation, $1, $2, $3, 0 FROM ferrybus_projections WHERE ",
            $generation,
            " ON CONFLICT (generation, aggregate, aggregate_id)
             DO UPDATE SET previous = ferrybus_projected.version, version = excluded.version
             WHERE ferrybus_projected.version < excluded.version RETURNING generation, previous"
        )
    };
}

/// Gives positions to committed events. Says whether more may be waiting for one.
pub(super) async fn number_events<DB: Database>(connection: &mut DB::Connection) -> Result<bool> {
    if DB::dialect(connection) == Dialect::Sqlite {
        return Ok(false);
    }
    Ok(in_time(numbering().on::<DB>(connection)).await?[0].number(0)? == PAGE as i64)
}

fn numbering() -> Statement {
    Statement::new("SELECT ferrybus_events_number($1)").number(PAGE as i64)
}

/// Gives positions to some committed events, and returns the last position that has been given.
pub(super) async fn advance_head<DB: Database>(connections: &Connections<DB>) -> Result<i64> {
    if connections.dialect() == Dialect::Postgres {
        connections.run(numbering()).await?;
    }
    let last = Statement::new("SELECT coalesce(max(position), 0) FROM ferrybus_events");
    connections.run(last).await?[0].number(0)
}

/// Waits for any other instance's batch. A generation that is gone has no position.
pub(super) async fn lock_position<DB: Database>(
    connection: &mut DB::Connection,
    generation: i64,
) -> Result<Option<i64>> {
    let sql =
        "UPDATE ferrybus_projections SET error = NULL WHERE generation = $1 RETURNING position";
    let rows = in_time(Statement::new(sql).number(generation).on::<DB>(connection)).await?;
    rows.first().map(|row| row.number(0)).transpose()
}

pub(super) struct Halt {
    pub error: Error,
    /// How many events of the batch came before the one that failed.
    pub after: usize,
}

impl From<Error> for Halt {
    fn from(error: Error) -> Self {
        Self { error, after: 0 }
    }
}

impl<DB: Database> Model<DB> {
    /// Applies a stream's events up to `version`, unless another version of the projection serves.
    pub async fn apply_inline(
        &self,
        connection: &mut DB::Connection,
        stream: (&str, &str),
        version: u64,
    ) -> Result<()> {
        self.lock(connection, Lock::Shared).await?;
        let advance = Statement::new(advance_stream!("name = $4 AND version = $5 AND is_live = 1"));
        let advance = advance.text(stream.0).text(stream.1).number(signed(version));
        let Some(row) =
            advance.text(self.name).number(self.version).on::<DB>(connection).await?.pop()
        else {
            return Ok(());
        };
        for after in (row.number(1)? as u64..version).step_by(PAGE) {
            for event in page_of_stream::<DB>(connection, stream, after, version).await? {
                self.apply(connection, row.number(0)?, &event).await?;
            }
        }
        // After an SQL error that the projection ignored, PostgreSQL would roll back at the commit, without a word.
        Statement::new("SELECT 1").on::<DB>(connection).await.map(drop)
    }

    /// Applies the next events and moves the checkpoint, in the caller's transaction. Returns how many there were.
    pub(super) async fn apply_batch(
        &self,
        connection: &mut DB::Connection,
        generation: i64,
        most: usize,
    ) -> Result<usize, Halt> {
        let Some(position) = lock_position::<DB>(connection, generation).await? else {
            return Ok(0);
        };
        let events = in_time(page_of_all::<DB>(connection, position, most)).await?;
        let own = || {
            events
                .iter()
                .map(|(_, event)| event)
                .enumerate()
                .filter(|(_, event)| self.reads(&event.aggregate))
        };
        let (mut lasts, mut applied) = (BTreeMap::new(), BTreeMap::new());
        for (_, event) in own().filter(|_| self.is_inline) {
            lasts.insert((&event.aggregate, &event.aggregate_id), event);
        }
        // An append locks its stream and then the projection's rows, and so must this.
        for (stream, last) in lasts {
            applied.insert(stream, in_time(claim::<DB>(connection, generation, last)).await?);
        }
        let mut last_sign = Instant::now();
        for (after, event) in own() {
            let stream = (&event.aggregate, &event.aggregate_id);
            if applied.get(&stream).is_none_or(|applied| *applied < event.version) {
                let applying = timeout(self.timeout, self.apply(connection, generation, event));
                let late = |_| {
                    let cause = format!("it took longer than its TIMEOUT of {:?}", self.timeout);
                    Err(self.failed_on(event, cause.into()))
                };
                applying.await.unwrap_or_else(late).map_err(|error| Halt { error, after })?;
            }
            if last_sign.elapsed() > KEEP_ALIVE {
                in_time(Statement::new("SELECT 1").on::<DB>(connection)).await?;
                last_sign = Instant::now();
            }
        }
        if let Some((position, _)) = events.last() {
            let sql = "UPDATE ferrybus_projections SET position = $2 WHERE generation = $1";
            in_time(Statement::new(sql).number(generation).number(*position).on::<DB>(connection))
                .await?;
        }
        Ok(events.len())
    }
}

/// Moves an inline projection's checkpoint for a stream to this event, and returns where it was.
async fn claim<DB: Database>(
    connection: &mut DB::Connection,
    generation: i64,
    event: &StoredEvent,
) -> Result<u64> {
    let last = event.version;
    let of_stream = |sql| {
        let statement = Statement::new(sql).text(&*event.aggregate).text(&*event.aggregate_id);
        statement.number(signed(last)).number(generation)
    };
    // Mostly the append has done it, and then this must not wait for the stream's next writer.
    let done = "SELECT 1 FROM ferrybus_projected
                WHERE aggregate = $1 AND aggregate_id = $2 AND version >= $3 AND generation = $4";
    if !of_stream(done).on::<DB>(connection).await?.is_empty() {
        return Ok(last);
    }
    let rows = of_stream(advance_stream!("generation = $4")).on::<DB>(connection).await?;
    rows.first().map_or(Ok(last), |row| Ok(row.number(1)? as u64))
}
