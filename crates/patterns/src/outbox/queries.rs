//! The relay's statements. A row is ready (0), scheduled (1), failing (2), held (3) or dead (4).
//!
//! On PostgreSQL they are functions, whose settings keep a cached plan on the right index. On SQLite,
//! `state + 0` does that.

use std::time::Duration;

use ferrybus_core::Result;
use ferrybus_database::{Connections, Database, Dialect, Row, Statement, millis};

const ROUND_BYTES: i64 = 8 << 20;

/// Failing rows may be slow to fail, so they get only a part of a round.
const DUE: &str = "SELECT * FROM (SELECT id FROM ferrybus_outbox WHERE due_at <= {now} AND state IN (1, 3) ORDER BY due_at LIMIT 1000) AS waiting
    UNION ALL SELECT * FROM (SELECT id FROM ferrybus_outbox WHERE due_at <= {now} AND state = 2 ORDER BY due_at LIMIT 100) AS failing";
const READ_ON_SQLITE: &str = "SELECT id, 0, is_blocked, attempts, lane, topic, partitions, retention_ms, allows_no_group,
        iif(is_blocked, NULL, key), iif(is_blocked, NULL, headers), iif(is_blocked, NULL, payload)
    FROM (SELECT id, is_blocked, sum(size * (1 - is_blocked)) OVER (ORDER BY id) - size AS bytes_before FROM ferrybus_outbox_next)
    CROSS JOIN ferrybus_outbox USING (id) WHERE is_blocked OR bytes_before < $1";

/// Names a row. A replica that takes over may give an id to a new row, but not with the same nonce.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct RowId {
    pub id: i64,
    pub nonce: i64,
}

pub(super) enum Deferral<'a> {
    /// The rows wait behind a failing one of their key.
    Held,
    Failing {
        attempts: i64,
        error: &'a str,
    },
}

pub(super) struct Queries<'a, DB: Database>(pub &'a Connections<DB>);

impl<DB: Database> Queries<'_, DB> {
    /// Makes rows ready whose time has come, and returns whether there were any.
    pub async fn wake(&self) -> Result<bool> {
        // On SQLite, a look must not take the write lock.
        let due = self.0.run(Statement::new(DUE)).await?;
        let ids = due.iter().map(|row| row.number(0)).collect::<Result<Vec<_>>>()?;
        if !ids.is_empty() {
            let wake = Statement::new(self.0.dialect().pick(
                "SELECT 1 FROM ferrybus_outbox_wake(CAST($1 AS bigint[]), {now})",
                "UPDATE ferrybus_outbox SET state = 0, due_at = NULL
                 WHERE id IN (SELECT value FROM json_each($1)) AND state + 0 IN (1, 2, 3) AND due_at + 0 <= {now}",
            ));
            self.0.run(wake.numbers(self.0.dialect(), ids)).await?;
        }
        Ok(!due.is_empty())
    }

    /// The oldest ready rows, in any order. Those behind a stuck row of their key have no content.
    pub async fn read(&self) -> Result<Vec<Row>> {
        let sql = self.0.dialect().pick("SELECT * FROM ferrybus_outbox_read($1)", READ_ON_SQLITE);
        self.0.run(Statement::new(sql).number(ROUND_BYTES)).await
    }

    /// Binds the ids as `$1` and the nonces as `$2`. The functions search the ids, so they are sorted.
    fn on_rows(
        &self,
        postgres: &'static str,
        sqlite: &'static str,
        mut rows: Vec<RowId>,
    ) -> Statement {
        let dialect = self.0.dialect();
        rows.sort_unstable();
        let statement = Statement::new(dialect.pick(postgres, sqlite));
        let statement = statement.numbers(dialect, rows.iter().map(|row| row.id));
        statement.numbers(dialect, rows.iter().map(|row| row.nonce))
    }

    /// Takes ready rows out of the way of other keys for a while.
    pub async fn defer(
        &self,
        rows: Vec<RowId>,
        deferral: Deferral<'_>,
        wait: Duration,
    ) -> Result<()> {
        if rows.is_empty() {
            return Ok(());
        }
        let defer = self.on_rows(
            "SELECT 1 FROM ferrybus_outbox_defer(CAST($1 AS bigint[]), CAST($2 AS bigint[]), $3, $4, $5, {now} + $6)",
            "UPDATE ferrybus_outbox SET state = $3, attempts = coalesce($4, attempts), error = coalesce($5, error), due_at = {now} + $6
             WHERE id IN (SELECT value FROM json_each($1)) AND state + 0 = 0",
            rows,
        );
        let defer = match deferral {
            Deferral::Held => defer.number(3).number(None).text(None),
            Deferral::Failing { attempts, error } => defer.number(2).number(attempts).text(error),
        };
        self.0.run(defer.number(millis(wait))).await.map(drop)
    }

    /// Deletes rows, and makes those ready that were held behind these ordering keys.
    pub async fn delete_and_release(
        &self,
        rows: Vec<RowId>,
        mut key_hashes: Vec<i64>,
    ) -> Result<()> {
        let dialect = self.0.dialect();
        key_hashes.sort_unstable();
        key_hashes.dedup();
        if dialect == Dialect::Sqlite && !key_hashes.is_empty() {
            let release = "UPDATE ferrybus_outbox SET state = 0, due_at = NULL
                WHERE state IN (2, 3) AND state = 3 AND lane IN (SELECT value FROM json_each($1))";
            self.0.run(Statement::new(release).numbers(dialect, key_hashes.drain(..))).await?;
        }
        if rows.is_empty() && key_hashes.is_empty() {
            return Ok(());
        }
        let delete = self.on_rows(
            "SELECT 1 FROM ferrybus_outbox_delete(CAST($1 AS bigint[]), CAST($2 AS bigint[]), CAST($3 AS bigint[]))",
            "DELETE FROM ferrybus_outbox WHERE id IN (SELECT value FROM json_each($1))",
            rows,
        );
        self.0.run(delete.numbers(dialect, key_hashes)).await.map(drop)
    }
}
