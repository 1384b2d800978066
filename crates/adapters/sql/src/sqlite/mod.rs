//! Opening a SQLite file.

mod claim;
mod heartbeat;
mod log;
mod pending;
mod queries;
mod values;

use std::time::Duration;

use ferrybus_core::Result;
use ferrybus_core::adapter::{BrokerUrl, Provision, errors};
use ferrybus_database::{Connections, failed, retry_lock_conflicts};
use sqlx::pool::PoolConnection;
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous};
use sqlx::{ConnectOptions, Transaction};

use self::heartbeat::Heartbeats;
use crate::schema::{self, missing_tables};

const BUSY_TIMEOUT: Duration = Duration::from_secs(4);
/// Callers have deadlines of their own.
const LONGEST_WAIT: Duration = Duration::from_secs(24 * 3600);

/// When a transaction reaches the disk.
#[derive(Clone, Copy)]
enum Commit {
    Synced,
    /// With the next synced one. Only a power cut can undo it, and that ends every instance too.
    Lazy,
}

pub(crate) struct Sqlite {
    /// One connection, since SQLite has one writer and a fair queue beats its busy loop.
    writer: Connections<sqlx::Sqlite>,
    readers: Connections<sqlx::Sqlite>,
    heartbeats: Heartbeats,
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
            .synchronous(SqliteSynchronous::Full)
            // On macOS, a plain fsync leaves the data in the drive's cache.
            .pragma("fullfsync", "ON")
            .busy_timeout(BUSY_TIMEOUT)
            .disable_statement_logging();
        // The mode is stored in the file, which with `provision=false` may be someone else's.
        let options = match url.provision() {
            Provision::Create => options.journal_mode(SqliteJournalMode::Wal),
            _ => options,
        };
        let pool = |size| {
            let pool = SqlitePoolOptions::new().max_connections(size).acquire_timeout(LONGEST_WAIT);
            Connections::open(pool.test_before_acquire(false).connect_lazy_with(options.clone()))
        };
        let open = || async {
            let (writer, readers) = (pool(1).await?, pool(4).await?);
            schema::prepare(&writer, url.provision()).await?;
            // The file has turned out to be ours, and one restored from a dump lacks the mode.
            sqlx::raw_sql("PRAGMA journal_mode = WAL")
                .execute(writer.pool())
                .await
                .map_err(failed)?;
            Ok(Self { writer, readers, heartbeats: Heartbeats::beside(&path)? })
        };
        // Processes that open a new file together collide on the switch to WAL, which does not wait.
        let opened = retry_lock_conflicts(BUSY_TIMEOUT, open).await;
        opened.map_err(|error| error.context(format_args!("cannot open {path:?}")))
    }

    /// Waits for the write lock, which a handler may hold for as long as it runs. A transaction
    /// that upgrades to the lock could fail without waiting.
    async fn begin(&self, commit: Commit) -> Result<Transaction<'static, sqlx::Sqlite>> {
        let sql = match commit {
            Commit::Synced => "PRAGMA synchronous = FULL; BEGIN IMMEDIATE",
            Commit::Lazy => "PRAGMA synchronous = NORMAL; BEGIN IMMEDIATE",
        };
        let begin = || async { self.writer.pool().begin_with(sql).await.map_err(failed) };
        retry_lock_conflicts(LONGEST_WAIT, begin).await
    }

    async fn reader(&self) -> Result<PoolConnection<sqlx::Sqlite>> {
        self.readers.pool().acquire().await.map_err(failed)
    }
}
