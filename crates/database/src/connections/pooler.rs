//! What stands behind a pool: which database, with which defaults, and through what pooler.

use std::time::Duration;

use ferrybus_core::{Error, ErrorKind, Result};
use sqlx::{Connection, Pool};
use tokio::time::timeout;

use super::timeouts::Timeouts;
use crate::driver::{Database, Dialect, script};
use crate::error::{POOLER_ADVICE, failed};
use crate::statement::{Row, Statement};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(8);
/// A pooler in session mode makes the second connection wait if it has no server connection to spare.
const SHARING_TEST_TIMEOUT: Duration = Duration::from_secs(3);
/// On a busy pooler, one round can look like two connections of their own by chance.
const SHARING_TEST_ROUNDS: usize = 3;

/// Its first column is the name under which the server knows this very statement.
const SETTINGS: &str = "SELECT (SELECT min(name) FROM pg_prepared_statements WHERE statement = current_query()),
    current_setting('default_transaction_isolation'),
    (SELECT CAST(setting AS bigint) FROM pg_settings WHERE name = 'idle_in_transaction_session_timeout'),
    (SELECT CAST(setting AS bigint) FROM pg_settings WHERE name = 'lock_timeout'),
    (SELECT CAST(setting AS bigint) FROM pg_settings WHERE name = 'transaction_timeout')";

pub(super) struct ServerSettings {
    pub dialect: Dialect,
    pub needs_transactions: bool,
    pub timeouts: Timeouts,
}

async fn connect<DB: Database>(pool: &Pool<DB>) -> Result<DB::Connection> {
    let silence = |_| {
        Error::new(
            ErrorKind::Unavailable,
            format!("no database answered within {CONNECT_TIMEOUT:?}"),
        )
    };
    let options = pool.connect_options();
    let connecting = DB::Connection::connect_with(&options);
    timeout(CONNECT_TIMEOUT, connecting).await.map_err(silence)?.map_err(failed)
}

pub(super) async fn inspect<DB: Database>(pool: &Pool<DB>) -> Result<ServerSettings> {
    // A pool hides why it cannot connect until its timeout, and then only says that it timed out.
    let spare = if pool.size() == 0 { Some(connect(pool).await?) } else { None };
    let mut connection = pool.acquire().await.map_err(failed)?;
    let dialect = DB::dialect(&connection);
    let mut settings =
        ServerSettings { dialect, needs_transactions: false, timeouts: Timeouts::default() };
    if dialect == Dialect::Postgres {
        // The comment tells this statement from those of other clients on a shared backend.
        let statement = Statement::new(format!("{SETTINGS} /* {:x} */", fastrand::u64(..)));
        let mut tx = connection.begin().await.map_err(failed)?;
        let row = statement.on::<DB>(&mut tx).await?.remove(0);
        tx.rollback().await.map_err(failed)?;
        let name = row.text(0)?;
        settings.needs_transactions = name.is_none() || row.string(1)? != "read committed";
        settings.timeouts = Timeouts {
            idle: row.number(2)?,
            lock: row.number(3)?,
            transaction: row.optional_number(4)?,
        };
        // A pooler that tracks statements gives them names of its own.
        if name.is_some_and(|name| name.starts_with("sqlx_")) {
            let testing = shares_backends::<DB>(pool, &mut connection, spare);
            // Without a verdict, the first statement that goes missing gets the same advice.
            if let Ok(Ok(true)) = timeout(SHARING_TEST_TIMEOUT, testing).await {
                return Err(Error::new(ErrorKind::Config, POOLER_ADVICE));
            }
            return Ok(settings);
        }
    }
    if let Some(spare) = spare {
        spare.close().await.map_err(failed)?;
    }
    Ok(settings)
}

async fn backend<DB: Database>(connection: &mut DB::Connection) -> Result<i64> {
    let rows = DB::script(connection, "SELECT CAST(pg_backend_pid() AS bigint)".to_owned()).await;
    Row::all::<DB>(rows.map_err(failed)?).remove(0).number(0)
}

/// Whether a connection's backend changes, or serves another connection in between.
async fn shares_backends<DB: Database>(
    pool: &Pool<DB>,
    first: &mut DB::Connection,
    second: Option<DB::Connection>,
) -> Result<bool> {
    let mut second = match second {
        Some(second) => second,
        None => connect(pool).await?,
    };
    let (ours, mut is_shared) = (backend::<DB>(first).await?, false);
    for _ in 0..SHARING_TEST_ROUNDS {
        script::<DB>(&mut second, "BEGIN").await?;
        is_shared = is_shared
            || backend::<DB>(&mut second).await? == ours
            || backend::<DB>(first).await? != ours;
        script::<DB>(&mut second, "ROLLBACK").await?;
    }
    second.close().await.map_err(failed).map(|()| is_shared)
}
