use ferrybus_core::{Error, ErrorKind, Result};
use sqlx::Pool;

use crate::driver::{begin, dialect_of, failed};
use crate::statement::Statement;
use crate::{Database, Dialect};

/// The broker's own migrations take the same lock, whose number is `ferrybus` in ASCII.
const TAKE_TURN: &str = "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; SELECT pg_advisory_xact_lock(7378429400504759667)";

/// The tables of one pattern. Their names start with `ferrybus_`, and their version is a row of
/// `ferrybus_schema`. So they live beside an application's own migrations.
#[derive(Clone, Copy, Debug)]
pub struct Schema {
    part: &'static str,
    /// Each for PostgreSQL and for SQLite. A released one never changes.
    migrations: &'static [[&'static str; 2]],
}

impl Schema {
    #[doc(hidden)]
    pub const fn new(part: &'static str, migrations: &'static [[&'static str; 2]]) -> Self {
        Self { part, migrations }
    }

    /// Its name in `ferrybus_schema`.
    pub fn name(&self) -> &'static str {
        self.part
    }

    /// The SQL that takes it from version `after` to the newest, for a migration tool of your own.
    /// An empty database is at version 0.
    pub fn sql(&self, dialect: Dialect, after: usize) -> String {
        let (Self { part, migrations }, place) = (self, usize::from(dialect == Dialect::Sqlite));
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
        Ok(self.version::<DB>(&mut *pool.acquire().await.map_err(failed)?).await?
            == self.migrations.len())
    }

    /// Creates or upgrades the tables, and refuses a schema that is newer than this release. If
    /// they are up to date, it only reads.
    pub async fn migrate<DB: Database>(&self, pool: &Pool<DB>) -> Result<()> {
        let migrating = async {
            let dialect = dialect_of(pool).await?;
            if self.is_current(pool).await? {
                return Ok(());
            }
            let mut tx = begin(pool, dialect).await?;
            if dialect == Dialect::Postgres {
                DB::script(&mut tx, TAKE_TURN.to_owned()).await.map_err(failed)?;
            }
            let sql = self.sql(dialect, self.version::<DB>(&mut tx).await?);
            DB::script(&mut tx, sql).await.map_err(failed)?;
            tx.commit().await.map_err(failed)
        };
        migrating
            .await
            .map_err(|error| error.context(format_args!("cannot prepare the {} tables", self.part)))
    }

    async fn version<DB: Database>(&self, connection: &mut DB::Connection) -> Result<usize> {
        let table = Statement::new(match DB::dialect(connection) {
            // A lookup by name could be answered from before another process's migration.
            Dialect::Postgres => {
                "SELECT 1 FROM pg_tables WHERE tablename = 'ferrybus_schema' AND schemaname = ANY (current_schemas(false))"
            }
            Dialect::Sqlite => "SELECT 1 FROM sqlite_schema WHERE name = 'ferrybus_schema'",
        });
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
                "their schema is version {version}, and this ferrybus knows {known}; upgrade it"
            );
            return Err(Error::new(ErrorKind::Format, text));
        }
        Ok(version)
    }
}
