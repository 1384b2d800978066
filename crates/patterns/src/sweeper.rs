use std::sync::Arc;
use std::time::Duration;

use ferrybus_core::Result;
use ferrybus_database::{Connections, Database, Statement};
use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio::time::Instant;

const PERIOD: Duration = Duration::from_secs(60);

/// Deletes expired rows in the background while their table is in use. Dropping the last clone stops it.
#[derive(Clone, Debug)]
pub(crate) struct Sweeper {
    /// They run in turn, again and again, until none returns a row. Each works on a limited number.
    steps: &'static [&'static str],
    /// When to sweep next, and the sweep that may be running.
    state: Arc<Mutex<(Instant, JoinSet<()>)>>,
}

impl Sweeper {
    /// Its first sweep is due at once.
    pub fn new(steps: &'static [&'static str]) -> Self {
        Self { steps, state: Arc::new(Mutex::new((Instant::now(), JoinSet::new()))) }
    }

    /// Starts a sweep if one is due.
    pub fn nudge<DB: Database>(&self, connections: &Connections<DB>) {
        let (due, running) = &mut *self.state.lock();
        running.try_join_next();
        if Instant::now() < *due || !running.is_empty() {
            return;
        }
        *due = Instant::now() + PERIOD;
        let (connections, steps) = (connections.clone(), self.steps);
        running.spawn(async move {
            if let Err(error) = sweep(&connections, steps).await {
                tracing::warn!(%error, "cannot delete expired rows");
            }
        });
    }
}

async fn sweep<DB: Database>(connections: &Connections<DB>, steps: &[&'static str]) -> Result<()> {
    let mut has_more = true;
    while std::mem::take(&mut has_more) {
        for sql in steps {
            has_more |= !connections.run(Statement::new(*sql)).await?.is_empty();
        }
    }
    Ok(())
}
