//! Opening a database whose kind is known only at run time.

use std::time::Duration;

use ferrybus_core::{Error, ErrorKind, Result};
use sqlx::any::AnyPoolOptions;
use sqlx::{Any, AnyPool};

use crate::driver::Driver;
use crate::error::{failed, retry_lock_conflicts};

/// Processes that open a new file together collide on the switch to WAL, which does not wait.
const WAL_PATIENCE: Duration = Duration::from_secs(5);

/// Opens `postgres://…` or `sqlite://FILE`, for a program that learns which at run time.
///
/// A PostgreSQL URL takes the options of the broker's, and an unknown one is an error. Its pool has
/// 10 connections, or `max_connections`. A SQLite file is created if it is missing, and gets one
/// connection, since it has one writer.
pub async fn connect(url: &str) -> Result<AnyPool> {
    sqlx::any::install_default_drivers();
    match url.split_once("://") {
        #[cfg(feature = "postgres")]
        Some(("postgres" | "postgresql", _)) => postgres::<Any>(url).await,
        Some(("sqlite", _)) if url.contains("mode=") => sqlite(url).await,
        Some(("sqlite", _)) if url.contains('?') => sqlite(&format!("{url}&mode=rwc")).await,
        Some(("sqlite", _)) => sqlite(&format!("{url}?mode=rwc")).await,
        _ => {
            let text = "the database must be `sqlite://FILE`, or `postgres://…` with the `postgres` feature";
            Err(Error::new(ErrorKind::Config, text))
        }
    }
}

/// As [`connect`], for a program that uses only PostgreSQL. Unlike `PgPool::connect`, it refuses an
/// unknown option, and checks certificates as psql does.
#[cfg(feature = "postgres")]
pub async fn connect_postgres(url: &str) -> Result<sqlx::PgPool> {
    postgres(url).await
}

#[cfg(feature = "postgres")]
async fn postgres<DB: crate::Database>(url: &str) -> Result<sqlx::Pool<DB>> {
    let mut url = ferrybus_core::adapter::BrokerUrl::parse_for(&["postgres", "postgresql"], url)?;
    // One URL may serve as the broker's and as the database's.
    url.take::<String>("lease")?;
    let options = sqlx::pool::PoolOptions::new().max_connections(10);
    Ok(crate::PostgresUrl::take(&mut url)?.open(options).await?.pool().clone())
}

async fn sqlite(url: &str) -> Result<AnyPool> {
    // On macOS, a plain fsync leaves the data in the drive's cache.
    let options = AnyPoolOptions::new().max_connections(1).after_connect(|connection, _| {
        Box::pin(async { Any::script(connection, "PRAGMA fullfsync = ON".into()).await.map(drop) })
    });
    let pool = options.connect(url).await.map_err(failed)?;
    let switch = || async {
        sqlx::raw_sql("PRAGMA journal_mode = WAL").execute(&pool).await.map_err(failed)
    };
    retry_lock_conflicts(WAL_PATIENCE, switch).await?;
    Ok(pool)
}
