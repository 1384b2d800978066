//! Opening a SQLite file, and its schema.

mod queries;

use std::time::Duration;

use ferrybus_core::adapter::{BrokerUrl, Provision, errors};
use ferrybus_core::{Error, ErrorKind, Result};
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous};
use sqlx::{ConnectOptions, SqliteConnection, SqlitePool, Transaction};
use tokio::time::{Instant, sleep};

use crate::database::{Part, if_possible, missing_tables, pending};

const BROKER: Part = Part { name: "broker", migrations: &[include_str!("schema-1.sql")] };
const RECORDS: Part = Part { name: "records", migrations: &[include_str!("records-1.sql")] };
const BUSY_TIMEOUT: Duration = Duration::from_secs(4);

pub(crate) struct Sqlite {
    /// One connection, since SQLite has one writer and a fair queue beats its busy loop.
    writer: SqlitePool,
    readers: SqlitePool,
}

impl Sqlite {
    pub async fn open(url: &BrokerUrl) -> Result<Self> {
        url.finish()?;
        let path = percent_encoding::percent_decode_str(url.address())
            .decode_utf8()
            .map_err(errors::bad_url)?;
        if path.is_empty() || path == ":memory:" {
            return Err(errors::bad_url(
                "name a file, as in `sqlite://bus.db`, or use `memory://`",
            ));
        }
        if url.provision() != Provision::Create && !std::path::Path::new(&*path).exists() {
            return Err(missing_tables().context(format_args!("there is no file {path:?}")));
        }
        let options = SqliteConnectOptions::new()
            .filename(&*path)
            .create_if_missing(url.provision() == Provision::Create)
            .journal_mode(SqliteJournalMode::Wal)
            .synchronous(SqliteSynchronous::Full)
            .busy_timeout(BUSY_TIMEOUT)
            .disable_statement_logging();
        let pool = |size| SqlitePoolOptions::new().max_connections(size).test_before_acquire(false);
        let sqlite = Self {
            writer: pool(1).connect_lazy_with(options.clone()),
            readers: pool(4).connect_lazy_with(options),
        };
        // Processes that open a new file together collide on the switch to WAL, which does not wait.
        let deadline = Instant::now() + BUSY_TIMEOUT;
        loop {
            match sqlite.upgrade(url.provision()).await {
                Ok(()) => return Ok(sqlite),
                Err(error) if error.is_temporary() && Instant::now() < deadline => {
                    sleep(Duration::from_millis(20)).await
                }
                Err(error) => return Err(error.context(format_args!("cannot open {path:?}"))),
            }
        }
    }

    async fn upgrade(&self, mode: Provision) -> Result<()> {
        self.migrate(BROKER, mode).await?;
        if_possible(self.migrate(RECORDS, mode).await)
    }

    async fn migrate(&self, part: Part, mode: Provision) -> Result<()> {
        let version =
            schema_version(&mut *self.readers.acquire().await.map_err(failed)?, part.name).await?;
        if pending(part.migrations, version, mode)?.is_empty() {
            return Ok(());
        }
        let mut tx = self.begin().await?;
        let versions = "CREATE TABLE IF NOT EXISTS ferrybus_schema (part TEXT PRIMARY KEY, version INTEGER NOT NULL) STRICT";
        let migrations = pending(part.migrations, schema_version(&mut tx, part.name).await?, mode)?;
        for migration in [versions].iter().chain(migrations) {
            sqlx::raw_sql(*migration).execute(&mut *tx).await.map_err(failed)?;
        }
        let record = sqlx::query("REPLACE INTO ferrybus_schema VALUES (?, ?)")
            .bind(part.name)
            .bind(part.migrations.len() as i64);
        record.execute(&mut *tx).await.map_err(failed)?;
        tx.commit().await.map_err(failed)
    }

    /// Takes the write lock at once: a transaction that upgrades to it can fail without waiting.
    async fn begin(&self) -> Result<Transaction<'static, sqlx::Sqlite>> {
        self.writer.begin_with("BEGIN IMMEDIATE").await.map_err(failed)
    }
}

async fn schema_version(connection: &mut SqliteConnection, part: &str) -> Result<usize> {
    let table = sqlx::query("SELECT 1 FROM sqlite_schema WHERE name = 'ferrybus_schema'");
    if table.fetch_optional(&mut *connection).await.map_err(failed)?.is_none() {
        return Ok(0);
    }
    let version =
        sqlx::query_scalar::<_, u32>("SELECT version FROM ferrybus_schema WHERE part = ?")
            .bind(part);
    Ok(version.fetch_optional(connection).await.map_err(failed)?.unwrap_or(0) as usize)
}

fn failed(cause: sqlx::Error) -> Error {
    let code = cause.as_database_error().and_then(|error| error.code()?.parse::<u32>().ok());
    let kind = match (&cause, code.map(|extended| extended & 0xff)) {
        // Busy, locked, I/O error, disk full, lock protocol.
        (sqlx::Error::PoolTimedOut | sqlx::Error::Io(_), _) | (_, Some(5 | 6 | 10 | 13 | 15)) => {
            ErrorKind::Unavailable
        }
        (sqlx::Error::PoolClosed, _) => ErrorKind::Closed,
        // Permission, read-only.
        (_, Some(3 | 8)) => ErrorKind::Denied,
        // Corrupt, not a database.
        (_, Some(11 | 26)) => ErrorKind::Format,
        _ => ErrorKind::Other,
    };
    let text = cause
        .as_database_error()
        .map_or_else(|| cause.to_string(), |error| error.message().to_owned());
    Error::new(kind, format!("SQLite: {text}"))
}
