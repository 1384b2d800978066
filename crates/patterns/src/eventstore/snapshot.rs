use std::fmt;
use std::time::Duration;

use ferrybus_core::Result;
use ferrybus_database::Database;
use ferrybus_database::{Statement, millis};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::eventstore::event::signed;
use crate::eventstore::{Aggregate, Loaded};

/// When an append also saves its aggregate's state, so that a load need not read every event.
#[must_use]
pub struct Snapshots<A> {
    format: i64,
    every: u64,
    age: Duration,
    write: fn(&A) -> serde_json::Result<String>,
    read: fn(&str) -> serde_json::Result<A>,
}

impl<A: Aggregate + Serialize + DeserializeOwned> Snapshots<A> {
    /// Raise the version whenever `apply` or the state changes. Snapshots of any other are ignored.
    pub fn version(version: u32) -> Self {
        Self {
            format: version.into(),
            every: 100,
            age: Duration::MAX,
            write: serde_json::to_string,
            read: |json| serde_json::from_str(json),
        }
    }
}

impl<A: Aggregate> Snapshots<A> {
    /// Takes one when this many events have followed the last. The default is 100.
    pub fn every(self, events: u64) -> Self {
        Self { every: events, ..self }
    }

    /// Also takes one when the last is this old, or with none, the stream.
    pub fn max_age(self, age: Duration) -> Self {
        Self { age, ..self }
    }

    fn statement(&self, sql: &'static str, id: &str) -> Statement {
        Statement::new(sql).text(A::NAME).text(id).number(self.format)
    }

    pub(crate) async fn find<DB: Database>(
        &self,
        connection: &mut DB::Connection,
        id: &str,
        until: u64,
    ) -> Result<Loaded<A>> {
        let sql = "SELECT version, state FROM ferrybus_snapshots
                   WHERE aggregate = $1 AND aggregate_id = $2 AND format = $3 AND version <= $4";
        let finding = self.statement(sql, id).number(signed(until));
        if let Some(row) = finding.on::<DB>(connection).await?.pop() {
            match (self.read)(&row.string(1)?) {
                Ok(state) => return Ok(Loaded { state, version: row.number(0)? as u64 }),
                Err(error) => {
                    tracing::warn!(%error, aggregate = A::NAME, id, "a snapshot is unreadable")
                }
            }
        }
        Ok(Loaded::default())
    }

    pub(crate) async fn is_due<DB: Database>(
        &self,
        connection: &mut DB::Connection,
        id: &str,
        version: u64,
    ) -> Result<bool> {
        let sql = "SELECT coalesce(snapshot.version, 0), {now} - coalesce(taken_at, recorded_at)
            FROM ferrybus_events AS event LEFT JOIN ferrybus_snapshots AS snapshot
                ON snapshot.aggregate = $1 AND snapshot.aggregate_id = $2 AND format = $3
            WHERE event.aggregate = $1 AND event.aggregate_id = $2 AND event.version = 1";
        let Some(row) = self.statement(sql, id).on::<DB>(connection).await?.pop() else {
            return Ok(false);
        };
        let behind = version.saturating_sub(row.number(0)? as u64);
        Ok(behind >= self.every || row.number(1)? >= millis(self.age))
    }

    pub(crate) async fn save<DB: Database>(
        &self,
        connection: &mut DB::Connection,
        id: &str,
        loaded: &Loaded<A>,
    ) -> Result<()> {
        let sql = "INSERT INTO ferrybus_snapshots VALUES ($1, $2, $3, $4, {now}, $5)
            ON CONFLICT (aggregate, aggregate_id, format) DO UPDATE
            SET version = excluded.version, taken_at = excluded.taken_at, state = excluded.state";
        match (self.write)(&loaded.state) {
            Ok(state) => {
                let saving = self.statement(sql, id).number(signed(loaded.version)).text(&*state);
                saving.on::<DB>(connection).await?;
            }
            // It is only a cache, and must not refuse the events.
            Err(error) => tracing::warn!(%error, aggregate = A::NAME, id, "cannot take a snapshot"),
        }
        Ok(())
    }
}

impl<A> Clone for Snapshots<A> {
    fn clone(&self) -> Self {
        Self { ..*self }
    }
}

impl<A> fmt::Debug for Snapshots<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { format, every, .. } = self;
        f.debug_struct("Snapshots")
            .field("version", format)
            .field("every", every)
            .finish_non_exhaustive()
    }
}
