//! How ferrybus uses a pool, whether the application's or its own.

mod pooler;
mod release;
mod timeouts;

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use ferrybus_core::{Error, ErrorKind, Result};
use sqlx::{AssertSqlSafe, Connection, Pool, Transaction};
use tokio::sync::{Mutex, Semaphore};
use tokio::time::Instant;

use self::pooler::ServerSettings;
use self::release::{Borrowed, Releaser};
use self::timeouts::Timeouts;
use crate::driver::{Database, Dialect, NativeQuery, script};
use crate::error::{SERIALIZATION_FAILURE, code_of, discredits_connection, failed};
use crate::statement::{Row, Statement};

/// How long PostgreSQL waits for a silent client before it ends a transaction of ferrybus's own,
/// and so frees its locks.
pub const IDLE_LIMIT: Duration = Duration::from_secs(20);
/// Only a lock that is held for long, or a database that has gone silent, takes so long.
const DEADLINE: Duration = Duration::from_secs(60);
const PRIMARY_CHECK_PERIOD: Duration = Duration::from_secs(1);
const READ_COMMITTED: &str = " ISOLATION LEVEL READ COMMITTED";
/// It takes the write lock at once: a transaction that upgrades to it can fail without waiting.
const BEGIN_ON_SQLITE: &str = "BEGIN IMMEDIATE";

/// Gives up on work that the database has not done within a minute.
pub async fn in_time<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let silence =
        |_| Error::new(ErrorKind::Timeout, format!("database: no answer within {DEADLINE:?}"));
    tokio::time::timeout(DEADLINE, work).await.map_err(silence)?
}

/// Commits, with a deadline.
pub async fn commit<DB: Database>(tx: Transaction<'_, DB>) -> Result<()> {
    in_time(async { tx.commit().await.map_err(failed) }).await
}

/// A pool, with the rules that make it safe in production. Clones are cheap, and share it.
///
/// - A connection whose statement was abandoned keeps its place for as long as the server works on
///   it, so blocked backends stay within the pool's size.
/// - When a connection breaks or finds a standby, the others are replaced too.
/// - A transaction tells PostgreSQL how long to wait for a client that has frozen.
pub struct Connections<DB: Database>(Arc<Shared<DB>>);

struct Shared<DB: Database> {
    pool: Pool<DB>,
    dialect: Dialect,
    /// Waiting here does not count against the pool's `acquire_timeout`, which then bounds connecting.
    places: Arc<Semaphore>,
    releaser: Arc<Releaser<DB>>,
    needs_transactions: AtomicBool,
    next_primary_check: Mutex<Instant>,
    timeouts: Timeouts,
}

impl<DB: Database> Connections<DB> {
    /// Learns what it must of the server, and refuses a pooler that would mix statements up.
    pub async fn open(pool: Pool<DB>) -> Result<Self> {
        let ServerSettings { dialect, needs_transactions, timeouts } =
            in_time(pooler::inspect(&pool)).await?;
        let size = (pool.options().get_max_connections() as usize).min(Semaphore::MAX_PERMITS);
        Ok(Self(Arc::new(Shared {
            dialect,
            places: Arc::new(Semaphore::new(size)),
            releaser: Arc::new(Releaser::new(pool.clone())),
            needs_transactions: needs_transactions.into(),
            next_primary_check: Mutex::new(Instant::now()),
            timeouts,
            pool,
        })))
    }

    /// The pool itself.
    pub fn pool(&self) -> &Pool<DB> {
        &self.0.pool
    }

    /// The dialect of its database.
    pub fn dialect(&self) -> Dialect {
        self.0.dialect
    }

    /// Whether even one statement needs a transaction: to be `READ COMMITTED` where the default is
    /// higher, or to stay on one server connection where the pool does not name its statements.
    pub fn needs_transactions(&self) -> bool {
        self.0.needs_transactions.load(Ordering::Relaxed)
    }

    /// Notes that the server's default isolation has been raised.
    pub fn require_transactions(&self) {
        self.0.needs_transactions.store(true, Ordering::Relaxed);
    }

    /// Replaces the pool's connections if this error shows that they lead to the wrong server or to
    /// none. Errors of [`run`](Self::run) and [`query`](Self::query) have been observed already.
    pub fn observe(&self, error: &Error) {
        if self.dialect() == Dialect::Postgres && discredits_connection(error) {
            self.0.releaser.replace_connections();
        }
    }

    /// Waits until the statements whose futures have been dropped have ended on the server.
    pub async fn until_abandoned_work_ends(&self) {
        self.0.releaser.until_returned().await;
    }

    /// For a loop that only reads while it is idle, and so would never notice that its server has
    /// stopped being the primary. It asks once a second at most, and then replaces the connections.
    pub async fn require_primary(&self) -> Result<()> {
        if self.dialect() != Dialect::Postgres {
            return Ok(());
        }
        let mut next_check = self.0.next_primary_check.lock().await;
        if Instant::now() >= *next_check {
            let read_only = "SELECT 1 WHERE current_setting('transaction_read_only') = 'on'";
            if !self.run(Statement::new(read_only)).await?.is_empty() {
                self.0.releaser.replace_connections();
                return Err(Error::new(
                    ErrorKind::Unavailable,
                    "PostgreSQL: the server is read-only",
                ));
            }
            *next_check = Instant::now() + PRIMARY_CHECK_PERIOD;
        }
        Ok(())
    }

    /// Takes a connection, to [begin](Session::begin) a transaction on.
    pub async fn session(&self) -> Result<Session<DB>> {
        let Shared { pool, places, releaser, .. } = &*self.0;
        let acquiring = async {
            let place = places.clone().acquire_owned().await;
            let place = place.map_err(|_| failed(sqlx::Error::PoolClosed))?;
            let epoch = releaser.before_acquire();
            let connection = pool.acquire().await.map_err(failed)?;
            Ok(Borrowed { connection, epoch, must_roll_back: false, _place: place })
        };
        Ok(Session { borrowed: Some(in_time(acquiring).await?), connections: self.clone() })
    }

    /// Takes a connection for several statements that only read.
    pub async fn reader(&self) -> Result<Session<DB>> {
        let mut session = self.session().await?;
        if self.needs_transactions() {
            session.borrowed().must_roll_back = true;
            in_time(script::<DB>(&mut session, self.begin_sql(READ_COMMITTED, IDLE_LIMIT))).await?;
        }
        Ok(session)
    }

    /// Runs a statement by itself at `READ COMMITTED`, with a deadline. If the future is dropped,
    /// the statement may still take effect.
    pub async fn run(&self, statement: Statement) -> Result<Vec<Row>> {
        self.query(statement.into_query::<DB>(self.dialect())).await.map(Row::all::<DB>)
    }

    /// As [`run`](Self::run), for a query that needs the types of one driver.
    pub async fn query(&self, query: NativeQuery<'_, DB>) -> Result<Vec<DB::Row>> {
        let mut session = self.session().await?;
        let running = async {
            if !self.needs_transactions() {
                return DB::fetch(&mut session, query).await.map_err(failed);
            }
            let mut tx = session.begin_read_committed().await?;
            let rows = DB::fetch(&mut tx, query).await.map_err(failed)?;
            tx.commit().await.map_err(failed).map(|()| rows)
        };
        in_time(running).await.inspect_err(|error| {
            self.observe(error);
            if code_of(error).as_deref() == Some(SERIALIZATION_FAILURE) {
                self.require_transactions();
            }
        })
    }

    /// Begins a transaction for the application's code, at the database's own isolation. With a
    /// `limit`, PostgreSQL ends it after so long, even if this process freezes.
    pub async fn begin(&self, limit: Option<Duration>) -> Result<Transaction<'static, DB>> {
        self.0.releaser.before_acquire();
        let sql = match (self.dialect(), limit) {
            (Dialect::Sqlite, _) => BEGIN_ON_SQLITE.to_owned(),
            (_, Some(limit)) => format!("BEGIN; {}", self.0.timeouts.on_age(limit)),
            (_, None) => "BEGIN".to_owned(),
        };
        let begun = self.0.pool.begin_with(AssertSqlSafe(sql)).await;
        begun.map_err(failed).inspect_err(|error| self.observe(error))
    }

    /// SQL that gives the current transaction on PostgreSQL an idle limit.
    pub fn idle_limit_sql(&self, limit: Duration) -> String {
        self.0.timeouts.on_silence(limit)
    }

    fn begin_sql(&self, isolation: &str, idle_limit: Duration) -> String {
        match self.dialect() {
            Dialect::Postgres => format!("BEGIN{isolation}; {}", self.idle_limit_sql(idle_limit)),
            Dialect::Sqlite => BEGIN_ON_SQLITE.to_owned(),
        }
    }

    /// Closes the pool, and waits for its connections to come back.
    pub async fn close(&self) {
        self.0.places.close();
        self.0.pool.close().await;
    }
}

/// A connection in use. It goes back to the pool when this is dropped.
pub struct Session<DB: Database> {
    /// `None` only while it is dropped.
    borrowed: Option<Borrowed<DB>>,
    connections: Connections<DB>,
}

const IS_HELD: &str = "a session holds its connection until it is dropped";

impl<DB: Database> Session<DB> {
    fn borrowed(&mut self) -> &mut Borrowed<DB> {
        self.borrowed.as_mut().expect(IS_HELD)
    }

    /// Begins a transaction at the database's own isolation, which PostgreSQL ends once the client
    /// has been silent for `idle_limit`.
    pub async fn begin(&mut self, idle_limit: Duration) -> Result<Transaction<'_, DB>> {
        self.begin_with(self.connections.begin_sql("", idle_limit)).await
    }

    /// Begins a transaction in which each statement sees all that was committed before it.
    pub async fn begin_read_committed(&mut self) -> Result<Transaction<'_, DB>> {
        self.begin_with(self.connections.begin_sql(READ_COMMITTED, IDLE_LIMIT)).await
    }

    async fn begin_with(&mut self, sql: String) -> Result<Transaction<'_, DB>> {
        let connection = &mut *self.borrowed().connection;
        in_time(async { connection.begin_with(AssertSqlSafe(sql)).await.map_err(failed) }).await
    }
}

impl<DB: Database> Deref for Session<DB> {
    type Target = DB::Connection;

    fn deref(&self) -> &DB::Connection {
        &self.borrowed.as_ref().expect(IS_HELD).connection
    }
}

impl<DB: Database> DerefMut for Session<DB> {
    fn deref_mut(&mut self) -> &mut DB::Connection {
        &mut self.borrowed().connection
    }
}

impl<DB: Database> Drop for Session<DB> {
    fn drop(&mut self) {
        // SQLite has no network to go silent, so sqlx's own way back to the pool will do.
        if self.connections.dialect() == Dialect::Postgres
            && let Some(borrowed) = self.borrowed.take()
        {
            self.connections.0.releaser.release(borrowed);
        }
    }
}

impl<DB: Database> Clone for Connections<DB> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<DB: Database> fmt::Debug for Connections<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Connections").field(&self.dialect()).finish()
    }
}
