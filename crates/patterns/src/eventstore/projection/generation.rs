//! Making, promoting and dropping the generations of a projection.

use ferrybus_core::adapter::stable_hash;
use ferrybus_core::{Error, ErrorKind, Result};
use ferrybus_database::{Database, Dialect, Statement, in_time, script};

use super::{Model, spell, table_of};

pub(super) struct Generation {
    pub number: i64,
    pub version: i64,
    pub is_inline: bool,
    pub is_live: bool,
    pub position: i64,
    tables: String,
    pub error: Option<String>,
}

#[derive(Clone, Copy)]
pub(super) enum Lock {
    /// For an append that writes to the live tables.
    Shared,
    /// For a change of generations.
    Sole,
}

impl<DB: Database> Model<DB> {
    /// Holds until the transaction ends. On SQLite, being the writer is enough.
    pub(super) async fn lock(&self, connection: &mut DB::Connection, lock: Lock) -> Result<()> {
        if DB::dialect(connection) == Dialect::Sqlite {
            return Ok(());
        }
        let sql = match lock {
            Lock::Shared => "SELECT 1 FROM pg_advisory_xact_lock_shared($1)",
            Lock::Sole => {
                // Appends and queries queue behind this transaction, so it must not wait long itself. It
                // also gives up before PostgreSQL would end a query for a deadlock with it.
                script::<DB>(connection, "SET LOCAL lock_timeout = '250ms'").await?;
                "SELECT 1 FROM pg_advisory_xact_lock($1)"
            }
        };
        let key = stable_hash(b"ferrybus projection ".iter().chain(self.name.as_bytes()));
        Statement::new(sql).number(key as i64).on::<DB>(connection).await.map(drop)
    }

    /// The live one comes first.
    pub(super) async fn generations(
        &self,
        connection: &mut DB::Connection,
    ) -> Result<Vec<Generation>> {
        let sql = "SELECT generation, version, is_inline, is_live, position, tables, error
                   FROM ferrybus_projections WHERE name = $1 ORDER BY is_live DESC";
        let rows = in_time(Statement::new(sql).text(self.name).on::<DB>(connection)).await?;
        rows.iter()
            .map(|row| {
                Ok(Generation {
                    number: row.number(0)?,
                    version: row.number(1)?,
                    is_inline: row.number(2)? != 0,
                    is_live: row.number(3)? != 0,
                    position: row.number(4)?,
                    tables: row.string(5)?,
                    error: row.text(6)?,
                })
            })
            .collect()
    }

    /// Whether this version has yet to be built. An older one never displaces a newer by itself.
    pub(super) fn is_new(&self, generations: &[Generation]) -> Result<bool> {
        let differs = |known: &Generation| {
            known.is_inline != self.is_inline || known.tables != self.tables.join(",")
        };
        if generations.iter().any(|known| known.version == self.version && differs(known)) {
            let text = "its tables have changed, or whether it is inline; raise its VERSION";
            return Err(Error::new(ErrorKind::Config, text));
        }
        Ok(generations.iter().all(|known| known.version < self.version))
    }

    /// Makes empty tables in place of an unfinished build. The first ever serve at once.
    pub(super) async fn create(
        &self,
        connection: &mut DB::Connection,
        known: &[Generation],
    ) -> Result<i64> {
        for unfinished in known.iter().filter(|known| !known.is_live) {
            unfinished.remove::<DB>(connection).await?;
        }
        let sql =
            "INSERT INTO ferrybus_projections (name, version, is_inline, is_live, position, tables)
                   VALUES ($1, $2, $3, 0, 0, $4) RETURNING generation";
        let adding = Statement::new(sql).text(self.name).number(self.version);
        let adding = adding.number(i64::from(self.is_inline)).text(&*self.tables.join(","));
        let number = adding.on::<DB>(connection).await?[0].number(0)?;
        script::<DB>(connection, spell(self.create, self.tables, number)).await?;
        if known.is_empty() {
            self.promote(connection, number).await?;
        }
        Ok(number)
    }

    pub(super) async fn promote(&self, connection: &mut DB::Connection, number: i64) -> Result<()> {
        for table in self.tables {
            let view =
                format!(r#"CREATE VIEW "{table}" AS SELECT * FROM {}"#, table_of(table, number));
            script::<DB>(connection, view).await?;
        }
        let sql = "UPDATE ferrybus_projections SET is_live = 1 WHERE generation = $1";
        Statement::new(sql).number(number).on::<DB>(connection).await.map(drop)
    }
}

impl Generation {
    pub async fn remove<DB: Database>(&self, connection: &mut DB::Connection) -> Result<()> {
        let sql = "DELETE FROM ferrybus_projections WHERE generation = $1";
        Statement::new(sql).number(self.number).on::<DB>(connection).await?;
        let tables = self.tables.split(',').filter(|table| !table.is_empty());
        for view in tables.clone().filter(|_| self.is_live) {
            script::<DB>(connection, format!(r#"DROP VIEW IF EXISTS "{view}""#)).await?;
        }
        // A table may refer to those before it.
        for table in tables.rev() {
            let table = table_of(table, self.number);
            script::<DB>(connection, format!(r#"DROP TABLE IF EXISTS "{table}""#)).await?;
        }
        Ok(())
    }
}
