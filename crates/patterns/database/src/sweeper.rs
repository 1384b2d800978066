use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use sqlx::Pool;
use tokio::task::JoinSet;
use tokio::time::Instant;

use crate::Database;
use crate::statement::Statement;

const PERIOD: Duration = Duration::from_secs(60);

/// Deletes expired rows in the background while their table is in use. Dropping the last clone stops it.
#[derive(Clone, Debug)]
pub struct Sweeper {
    /// Deletes some, and gives a row for each.
    sql: &'static str,
    /// When to sweep next, and the sweep that may be running.
    state: Arc<Mutex<(Instant, JoinSet<()>)>>,
}

impl Sweeper {
    /// Its first sweep is due at once.
    pub fn new(sql: &'static str) -> Self {
        Self { sql, state: Arc::new(Mutex::new((Instant::now(), JoinSet::new()))) }
    }

    /// Starts a sweep if one is due.
    pub fn nudge<DB: Database>(&self, pool: &Pool<DB>) {
        let (due, running) = &mut *self.state.lock().unwrap_or_else(PoisonError::into_inner);
        running.try_join_next();
        if Instant::now() < *due || !running.is_empty() {
            return;
        }
        *due = Instant::now() + PERIOD;
        let (pool, sql) = (pool.clone(), self.sql);
        running.spawn(async move {
            loop {
                match Statement::new(sql).run(&pool).await {
                    Ok(deleted) if deleted.is_empty() => return,
                    Ok(_) => {}
                    Err(error) => return tracing::warn!(%error, "cannot delete expired rows"),
                }
            }
        });
    }
}
