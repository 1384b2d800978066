//! Versioned tables, and the one migrator.

use std::time::Duration;

use ferrybus_core::{Error, ErrorKind, Result};
use sqlx::Pool;

use crate::connections::{Connections, commit, in_time};
use crate::driver::{Database, Dialect, script};
use crate::error::{is_lock_conflict, retry_lock_conflicts};
use crate::statement::Statement;

/// Migrations take turns at a lock whose number is `ferrybus` in ASCII. The application's
/// statements queue behind a migration that waits for a table, so that wait is short.
const TAKE_TURN: &str = "SET LOCAL lock_timeout = 0; SELECT pg_advisory_xact_lock(7378429400504759667); SET LOCAL lock_timeout = '500ms'";
/// An upgrade adds its tables beside the old ones, wherever those are in the search path.
const STAY_IN_SCHEMA: &str =
    "SELECT set_config('search_path', CAST(CAST(relnamespace AS regnamespace) AS text), true)
    FROM pg_class WHERE oid = to_regclass('ferrybus_schema')";
/// How long a migration is repeated while other transactions hold its tables.
const PATIENCE: Duration = Duration::from_secs(60);

/// The tables of one part of ferrybus. Their names start with `ferrybus_`, and their version is a
/// row of `ferrybus_schema`. So they live beside an application's own migrations.
#[derive(Clone, Copy, Debug)]
pub struct Schema {
    part: &'static str,
    migrations: &'static [[&'static str; 2]],
}

impl Schema {
    /// Each migration is SQL for PostgreSQL and SQL for SQLite. A released one never changes.
    pub const fn new(part: &'static str, migrations: &'static [[&'static str; 2]]) -> Self {
        Self { part, migrations }
    }

    /// Its name in `ferrybus_schema`.
    pub fn name(&self) -> &'static str {
        self.part
    }

    /// The version that its last migration leads to.
    pub fn latest_version(&self) -> usize {
        self.migrations.len()
    }

    /// The SQL that takes it from version `after` to the newest, for a migration tool of your own.
    /// An empty database is at version 0.
    pub fn sql(&self, dialect: Dialect, after: usize) -> String {
        let (Self { part, migrations }, place) = (self, dialect.pick(0, 1));
        if after >= migrations.len() {
            return String::new();
        }
        format!(
            "CREATE TABLE IF NOT EXISTS ferrybus_schema (part text PRIMARY KEY, version integer NOT NULL);\n\n{}\n\
             INSERT INTO ferrybus_schema VALUES ('{part}', {}) ON CONFLICT (part) DO UPDATE SET version = excluded.version;\n",
            String::from_iter(migrations[after..].iter().map(|migration| migration[place])),
            migrations.len(),
        )
    }

    /// Whether the tables are there and up to date. It changes nothing, and refuses a newer schema.
    pub async fn is_current<DB: Database>(&self, pool: &Pool<DB>) -> Result<bool> {
        Connections::open(pool.clone()).await?.has(self).await
    }

    /// Creates or upgrades the tables, and refuses a schema that is newer than this release. If
    /// they are up to date, it only reads.
    pub async fn migrate<DB: Database>(&self, pool: &Pool<DB>) -> Result<()> {
        Connections::open(pool.clone()).await?.migrate(self).await
    }

    async fn version<DB: Database>(&self, connection: &mut DB::Connection) -> Result<usize> {
        let table = Statement::new(DB::dialect(connection).pick(
            // A lookup by name could be answered from before another process's migration.
            "SELECT 1 FROM pg_tables WHERE tablename = 'ferrybus_schema' AND schemaname = ANY (current_schemas(false))",
            "SELECT 1 FROM sqlite_schema WHERE name = 'ferrybus_schema'",
        ));
        if table.on::<DB>(connection).await?.is_empty() {
            return Ok(0);
        }
        let version =
            Statement::new("SELECT CAST(version AS bigint) FROM ferrybus_schema WHERE part = $1");
        let rows = version.text(self.part).on::<DB>(connection).await?;
        let (version, known) =
            (rows.first().map_or(Ok(0), |row| row.number(0))? as usize, self.migrations.len());
        if version > known {
            let text = format!(
                "the schema of `{}` is version {version}, and this ferrybus knows {known}; upgrade it",
                self.part
            );
            return Err(Error::new(ErrorKind::Format, text));
        }
        Ok(version)
    }
}

impl<DB: Database> Connections<DB> {
    /// As [`Schema::is_current`].
    pub async fn has(&self, schema: &Schema) -> Result<bool> {
        Ok(self.version_of(schema).await? == schema.latest_version())
    }

    /// The version that the tables are at, which is 0 if there are none. It refuses a newer schema.
    pub async fn version_of(&self, schema: &Schema) -> Result<usize> {
        in_time(schema.version::<DB>(&mut *self.reader().await?)).await
    }

    /// As [`Schema::migrate`].
    pub async fn migrate(&self, schema: &Schema) -> Result<()> {
        let migrate = || async {
            if self.has(schema).await? {
                return Ok(());
            }
            let mut session = self.session().await?;
            let mut tx = session.begin_read_committed().await?;
            if self.dialect() == Dialect::Postgres {
                script::<DB>(&mut tx, TAKE_TURN).await?;
            }
            let version = schema.version::<DB>(&mut tx).await?;
            if self.dialect() == Dialect::Postgres && version > 0 {
                script::<DB>(&mut tx, STAY_IN_SCHEMA).await?;
            }
            script::<DB>(&mut tx, schema.sql(self.dialect(), version)).await?;
            commit(tx).await
        };
        retry_lock_conflicts(PATIENCE, migrate).await.map_err(|error| {
            let advice = match error.kind() {
                ErrorKind::Denied => ", which may need an administrator",
                _ if is_lock_conflict(&error) => ", since other transactions keep them locked",
                _ => "",
            };
            error.context(format_args!(
                "cannot create or upgrade the {} tables{advice}",
                schema.part
            ))
        })
    }
}
