//! What an error of sqlx means, by its type or its code.

use std::error::Error as _;
use std::time::Duration;

use ferrybus_core::{Error, ErrorKind, Result};
use tokio::time::{Instant, sleep};

pub(crate) const NO_TRANSACTION: &str = "25P01";
pub(crate) const SERIALIZATION_FAILURE: &str = "40001";
const READ_ONLY: &str = "25006";
const CONFLICT_PAUSE: Duration = Duration::from_millis(20);

pub(crate) const POOLER_ADVICE: &str = "a pooler shares this database's connections and does not track prepared statements; \
    use PgBouncer 1.21 or later with `max_prepared_statements` above 0, or its session mode";

fn postgres_kind(code: &str) -> ErrorKind {
    match (code.get(..2).unwrap_or_default(), code) {
        // Connection, deadlock, resources, lock, shutdown, I/O; a standby; a transaction that timed out.
        ("08" | "40" | "53" | "55" | "57" | "58", _) | (_, READ_ONLY | "25P03" | "25P04") => {
            ErrorKind::Unavailable
        }
        ("28", _) | (_, "42501") => ErrorKind::Denied,
        // No such database or schema.
        ("3D" | "3F", _) => ErrorKind::Config,
        _ => ErrorKind::Other,
    }
}

fn sqlite_kind(code: u32) -> ErrorKind {
    match code {
        // Busy, locked, I/O error, disk full, lock protocol.
        5 | 6 | 10 | 13 | 15 => ErrorKind::Unavailable,
        // Permission, read-only.
        3 | 8 => ErrorKind::Denied,
        // Corrupt, not a database.
        11 | 26 => ErrorKind::Format,
        _ => ErrorKind::Other,
    }
}

/// An SQLSTATE has five characters, and SQLite's extended codes have four digits at most.
fn sqlite_code(code: &str) -> Option<u32> {
    code.parse::<u32>().ok().filter(|_| code.len() < 5).map(|extended| extended & 0xff)
}

/// Gives an error of sqlx its kind, and keeps it as the source.
pub fn failed(cause: sqlx::Error) -> Error {
    let (kind, text) = match &cause {
        sqlx::Error::Database(refusal) => {
            let (code, message) = (refusal.code().unwrap_or_default(), refusal.message());
            match (sqlite_code(&code), &*code) {
                (Some(code), _) => (sqlite_kind(code), format!("SQLite: {message}")),
                // A prepared statement is missing, or is there already.
                (_, "26000" | "42P05") => {
                    (ErrorKind::Config, format!("PostgreSQL: {message}: {POOLER_ADVICE}"))
                }
                (_, code) => (postgres_kind(code), format!("PostgreSQL: {message}")),
            }
        }
        sqlx::Error::PoolTimedOut => {
            let text = "database: it cannot be reached, or all the pool's connections are in use";
            (ErrorKind::Unavailable, text.to_owned())
        }
        other => {
            let kind = match other {
                #[cfg(feature = "postgres")]
                sqlx::Error::Io(io) if crate::postgres::is_certificate_error(io) => {
                    ErrorKind::Denied
                }
                sqlx::Error::Io(_) | sqlx::Error::Protocol(_) => ErrorKind::Unavailable,
                sqlx::Error::Configuration(_) | sqlx::Error::Tls(_) => ErrorKind::Config,
                sqlx::Error::PoolClosed => ErrorKind::Closed,
                _ => ErrorKind::Other,
            };
            (kind, format!("database: {other}"))
        }
    };
    Error::new(kind, text).with_source(cause)
}

fn cause_of(error: &Error) -> Option<&sqlx::Error> {
    error.source()?.downcast_ref()
}

pub(crate) fn code_of(error: &Error) -> Option<String> {
    Some(cause_of(error)?.as_database_error()?.code()?.into_owned())
}

/// Whether the connection is broken or leads to a server that is no longer the primary.
pub(crate) fn discredits_connection(error: &Error) -> bool {
    let is_lost =
        |code: &str| code == READ_ONLY || code.starts_with("08") || code.starts_with("57P");
    matches!(cause_of(error), Some(sqlx::Error::Io(_) | sqlx::Error::Protocol(_)))
        || code_of(error).is_some_and(|code| is_lost(&code))
}

/// Whether a statement was refused for a value that it was given, such as one that is too long.
pub fn is_bad_value(error: &Error) -> bool {
    code_of(error).is_some_and(|code| match sqlite_code(&code) {
        Some(code) => code == 18,
        None => code.starts_with("22") || code.starts_with("54"),
    })
}

/// Whether the work was undone only because of someone else's lock: a deadlock, a lock timeout, or
/// a busy SQLite file.
pub fn is_lock_conflict(error: &Error) -> bool {
    code_of(error).is_some_and(|code| {
        matches!(&*code, "40P01" | "55P03") || matches!(sqlite_code(&code), Some(5 | 6 | 15))
    })
}

/// Repeats work that [met a lock](is_lock_conflict), for as long as `patience`.
pub async fn retry_lock_conflicts<T, F: Future<Output = Result<T>>>(
    patience: Duration,
    work: impl Fn() -> F,
) -> Result<T> {
    let began = Instant::now();
    loop {
        let attempt = Instant::now();
        match work().await {
            Err(error) if is_lock_conflict(&error) && began.elapsed() < patience => {}
            result => return result,
        }
        // Those who queued behind the attempt get their turn.
        sleep(CONFLICT_PAUSE + attempt.elapsed() / 2).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_sqlstate_of_digits_is_not_taken_for_a_code_of_sqlite() {
        assert_eq!(["517", "5", "40001", "40P01"].map(sqlite_code), [Some(5), Some(5), None, None]);
    }
}
