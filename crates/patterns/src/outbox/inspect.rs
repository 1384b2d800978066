//! What an operator sees of an outbox, and can do about it.

use std::time::Duration;

use ferrybus_core::{Error, ErrorKind, Headers, Message, Result};
use ferrybus_database::{Database, Row, Statement};
use metrics::gauge;

use super::Outbox;
use super::queries::Queries;

/// How many rows an outbox has in each state.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// Those that should have been published by now. It includes the failing and the held.
    pub backlog: u64,
    /// How long the oldest of the backlog has waited.
    pub oldest_age: Option<Duration>,
    /// Those whose time has not come.
    pub scheduled: u64,
    /// Those that the broker has refused, and that are tried again with backoff.
    pub failing: u64,
    /// Those that wait behind a failing one of their key.
    pub held: u64,
    /// Those that an operator has given up on.
    pub dead: u64,
    /// Whether a relay has the lease.
    pub has_relay: bool,
}

/// A row that the broker has refused.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stuck {
    /// The row's id.
    pub id: i64,
    /// Its topic.
    pub topic: String,
    /// Its message, with no payload.
    pub message: Message,
    /// The size of the whole message.
    pub size: u64,
    /// How often it was refused.
    pub attempts: u64,
    /// The latest refusal.
    pub error: String,
    /// Whether it has been dead-lettered.
    pub is_dead: bool,
}

impl Stuck {
    fn read(row: &Row) -> Result<Self> {
        let headers = Headers::from_packed(row.bytes(7)?.unwrap_or_default()).unwrap_or_default();
        Ok(Self {
            id: row.number(0)?,
            topic: row.text(1)?.unwrap_or_default(),
            size: row.number(2)? as u64,
            attempts: row.number(3)? as u64,
            error: row.text(4)?.unwrap_or_default(),
            is_dead: row.number(5)? == 4,
            message: Message::from_parts(row.bytes(6)?.map(Into::into), headers, None),
        })
    }
}

impl<DB: Database> Outbox<DB> {
    /// Counts its rows, which reads them all, and sets the gauges of the outbox.
    pub async fn status(&self) -> Result<Status> {
        let sql = "SELECT count(*) FILTER (WHERE is_late), max(age) FILTER (WHERE is_late),
                count(*) FILTER (WHERE state = 1 AND NOT is_late), count(*) FILTER (WHERE is_late AND attempts > 0),
                count(*) FILTER (WHERE state = 3), count(*) FILTER (WHERE state = 4),
                (SELECT count(*) FROM ferrybus_outbox_relay WHERE expires_at >= {now})
            FROM (SELECT state, attempts, {now} - publish_at AS age, state IN (0, 2, 3) OR (state = 1 AND due_at <= {now}) AS is_late
                  FROM ferrybus_outbox) AS aged";
        let rows = self.connections.run(Statement::new(sql)).await?;
        let Some(row) = rows.first() else { return Ok(Status::default()) };
        let count = |column| row.number(column).map(|count| count as u64);
        let status = Status {
            backlog: count(0)?,
            oldest_age: row.optional_number(1)?.map(|age| Duration::from_millis(age.max(0) as u64)),
            scheduled: count(2)?,
            failing: count(3)?,
            held: count(4)?,
            dead: count(5)?,
            has_relay: count(6)? > 0,
        };
        gauge!("ferrybus.outbox.backlog").set(status.backlog as f64);
        gauge!("ferrybus.outbox.age").set(status.oldest_age.unwrap_or_default());
        gauge!("ferrybus.outbox.dead").set(status.dead as f64);
        Ok(status)
    }

    /// Up to 1,000 of the failing and the dead, with ids above `after`, oldest first.
    pub async fn stuck(&self, after: i64) -> Result<Vec<Stuck>> {
        let sql =
            "SELECT id, topic, size, attempts, error, state, key, headers FROM ferrybus_outbox
                   WHERE attempts > 0 AND id > $1 ORDER BY id LIMIT 1000";
        self.connections
            .run(Statement::new(sql).number(after))
            .await?
            .iter()
            .map(Stuck::read)
            .collect()
    }

    /// Has a failing or dead row tried again at once. A dead one may follow later messages of its key.
    pub async fn retry(&self, id: i64) -> Result<()> {
        let sql = "UPDATE ferrybus_outbox SET state = 0, due_at = NULL WHERE id = $1 AND attempts > 0 RETURNING lane";
        self.change(sql, id, "failing or dead").await.map(drop)
    }

    /// Gives up on a failing row, so that the rest of its key go on without it. It stays in the table.
    pub async fn dead_letter(&self, id: i64) -> Result<()> {
        let sql = "UPDATE ferrybus_outbox SET state = 4, due_at = NULL WHERE id = $1 AND attempts > 0 RETURNING lane";
        if let Some(key_hash) = self.change(sql, id, "failing").await? {
            Queries(&self.connections).delete_and_release(Vec::new(), vec![key_hash]).await?;
        }
        Ok(())
    }

    /// Deletes a dead row for good.
    pub async fn discard(&self, id: i64) -> Result<()> {
        self.change(
            "DELETE FROM ferrybus_outbox WHERE id = $1 AND state = 4 RETURNING lane",
            id,
            "dead",
        )
        .await
        .map(drop)
    }

    async fn change(&self, sql: &'static str, id: i64, wanted: &str) -> Result<Option<i64>> {
        let rows = self.connections.run(Statement::new(sql).number(id)).await?;
        let unknown = || {
            Error::new(
                ErrorKind::NotFound,
                format!("the outbox has no {wanted} row with the id {id}"),
            )
        };
        rows.first().ok_or_else(unknown)?.optional_number(0)
    }
}
