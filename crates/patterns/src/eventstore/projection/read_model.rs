use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use ferrybus_core::{Error, ErrorKind, Result};
use ferrybus_database::{Database, Dialect, IDLE_LIMIT, Statement, commit, in_time};
use ferrybus_runtime::internal::{Part, Stage};
use ferrybus_runtime::{Bus, Component};
use tokio::time::{Instant, sleep, timeout};

use super::Model;
use super::catch_up::{Halt, advance_head, lock_position, number_events};
use super::generation::{Generation, Lock};
use crate::eventstore::Aggregate;
use crate::eventstore::event::{PAGE, signed};
use crate::eventstore::shared::Shared;
use crate::id::check_id;

const FASTEST_POLL: Duration = Duration::from_millis(2);
const SLOWEST_POLL: Duration = Duration::from_millis(100);
const ERROR_PAUSE: Duration = Duration::from_secs(1);
/// How often a rebuild tries a failing step, such as a switch that a long transaction keeps waiting.
const REBUILD_TRIES: u32 = 10;
const REPORT_GAP: Duration = Duration::from_secs(1);

/// How far a projection is.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// How many of the store's events it has passed.
    pub done: u64,
    /// How many there are.
    pub total: u64,
    /// Whether these figures are of new tables, which do not serve yet.
    pub is_rebuilding: bool,
    /// Why it is held up.
    pub error: Option<String>,
}

/// A [projection](crate::eventstore::Projection) in its database. Query its tables with your own SQL. Clones are cheap.
///
/// The methods are cancel-safe.
pub struct ReadModel<DB: Database> {
    store: Arc<Shared<DB>>,
    model: Arc<Model<DB>>,
}

/// Looks again soon after a sign of work, and less often as that ages.
fn pause_since(last_sign: Instant) -> Duration {
    (last_sign.elapsed() / 4).clamp(FASTEST_POLL, SLOWEST_POLL)
}

impl<DB: Database> ReadModel<DB> {
    pub(crate) async fn open(store: Arc<Shared<DB>>, model: Arc<Model<DB>>) -> Result<Self> {
        let this = Self { store, model };
        let doing = format!("cannot set up projection `{}`", this.model.name);
        this.create_if_new().await.map_err(|error| error.context(doing)).map(|_| this)
    }

    /// Says whether this version was new.
    async fn create_if_new(&self) -> Result<bool> {
        if !self.model.is_new(&self.generations().await?)? {
            return Ok(false);
        }
        let mut session = self.store.connections.session().await?;
        let mut tx = session.begin(IDLE_LIMIT).await?;
        self.model.lock(&mut tx, Lock::Sole).await?;
        let known = self.model.generations(&mut tx).await?;
        if self.model.is_new(&known)? {
            self.model.create(&mut tx, &known).await?;
        }
        commit(tx).await.map(|()| true)
    }

    fn displaced(&self) -> Error {
        let text = format!(
            "a newer version of `{}` has taken over; to go back, raise VERSION or rebuild",
            self.model.name
        );
        Error::new(ErrorKind::Conflict, text)
    }

    /// Follows the events until `stop` ends, and builds this version if an older one serves.
    ///
    /// Any number of instances may run it. It waits out errors, which [`progress`](Self::progress)
    /// shows, and fails only if the pool is closed.
    pub async fn run_until(self, stop: impl Future) -> Result<()> {
        let (mut stop, mut appended) = (std::pin::pin!(stop), self.store.appended.subscribe());
        let mut last_sign = Instant::now();
        loop {
            let pause = match self.step().await {
                Ok(true) => Duration::ZERO,
                Ok(false) => pause_since(last_sign),
                Err(error) if error.kind() == ErrorKind::Closed => return Err(error),
                Err(error) => {
                    self.store.connections.observe(&error);
                    tracing::warn!(%error, projection = self.model.name, "a projection is held up");
                    ERROR_PAUSE
                }
            };
            let waiting = async {
                match pause {
                    Duration::ZERO => last_sign = Instant::now(),
                    ERROR_PAUSE => sleep(pause).await,
                    _ if timeout(pause, appended.changed()).await.is_ok() => {
                        sleep(FASTEST_POLL).await;
                        last_sign = Instant::now();
                    }
                    _ => {}
                }
            };
            tokio::select! {
                biased;
                _ = &mut stop => return Ok(()),
                () = waiting => {}
            }
        }
    }

    /// Builds new tables from the first event while the old ones serve, and then switches in one
    /// transaction. If it is interrupted, [`run_until`](Self::run_until) finishes it.
    pub async fn rebuild(&self, mut report: impl FnMut(&Progress)) -> Result<()> {
        let mut session = self.store.connections.session().await?;
        let mut tx = session.begin(IDLE_LIMIT).await?;
        self.model.lock(&mut tx, Lock::Sole).await?;
        let known = self.model.generations(&mut tx).await?;
        let number = self.model.create(&mut tx, &known).await?;
        commit(tx).await?;
        drop(session);
        let (mut failures, mut next_report) = (0, Instant::now());
        loop {
            let Some(new) =
                self.generations().await?.into_iter().find(|known| known.number == number)
            else {
                let text = format!("another rebuild of `{}` has taken over", self.model.name);
                return Err(Error::new(ErrorKind::Conflict, text));
            };
            // The total takes a count of the events that have no position yet.
            if new.is_live || Instant::now() >= next_report {
                report(&self.progress().await?);
                next_report = Instant::now() + REPORT_GAP;
            }
            if new.is_live {
                return Ok(());
            }
            failures = match self.advance(&new).await {
                Ok(_) => 0,
                Err(error) if failures + 1 == REBUILD_TRIES => return Err(error),
                Err(_) => failures + 1,
            };
            sleep(SLOWEST_POLL * failures).await;
        }
    }

    /// How far this version is: its rebuild if there is one, and else the tables that serve.
    pub async fn progress(&self) -> Result<Progress> {
        let mut known = self.generations().await?;
        known.retain(|known| known.version == self.model.version);
        let Generation { position, is_live, error, .. } =
            known.pop().ok_or_else(|| self.displaced())?;
        let sql = "SELECT (SELECT coalesce(max(position), 0) FROM ferrybus_events)
                        + (SELECT count(*) FROM ferrybus_events WHERE position IS NULL)";
        let total = self.store.connections.run(Statement::new(sql)).await?[0].number(0)? as u64;
        Ok(Progress { done: position as u64, total, is_rebuilding: !is_live, error })
    }

    /// Waits until the tables that serve have a stream's events up to `version`, so that a query
    /// sees that write. Call it after the commit.
    pub async fn wait_for<A: Aggregate>(
        &self,
        id: &str,
        version: u64,
        limit: Duration,
    ) -> Result<()> {
        check_id("a stream", id)?;
        if !self.model.reads(A::NAME) {
            let text = format!("projection `{}` does not read `{}`", self.model.name, A::NAME);
            return Err(Error::new(ErrorKind::Config, text));
        }
        let sql = "SELECT 1 FROM ferrybus_projections AS live WHERE name = $1 AND is_live = 1 AND ($4 = 0
            OR position >= (SELECT position FROM ferrybus_events WHERE aggregate = $2 AND aggregate_id = $3 AND version = $4)
            OR $4 <= (SELECT version FROM ferrybus_projected WHERE generation = live.generation AND aggregate = $2 AND aggregate_id = $3))";
        let reached = Statement::new(sql)
            .text(self.model.name)
            .text(A::NAME)
            .text(id)
            .number(signed(version));
        let late = format!(
            "projection `{}` has not reached version {version} of {} {id:?}",
            self.model.name,
            A::NAME
        );
        let began = Instant::now();
        while self.store.connections.run(reached.clone()).await?.is_empty() {
            if began.elapsed() >= limit {
                return Err(Error::new(ErrorKind::Timeout, format!("{late} within {limit:?}")));
            }
            sleep(pause_since(began)).await;
        }
        Ok(())
    }

    async fn generations(&self) -> Result<Vec<Generation>> {
        self.model.generations(&mut *self.store.connections.reader().await?).await
    }

    /// Says whether there was work. A generation that fails does not hold up the other.
    async fn step(&self) -> Result<bool> {
        self.store.connections.require_primary().await?;
        let (mut had_work, mut failure) = (false, None);
        let mut generations = self.generations().await?;
        generations.retain(|known| known.version == self.model.version);
        if generations.is_empty() {
            return if self.create_if_new().await? { Ok(true) } else { Err(self.displaced()) };
        }
        for own in &generations {
            match self.advance(own).await {
                Ok(advanced) => had_work |= advanced,
                Err(error) => failure = Some(error),
            }
        }
        failure.filter(|_| !had_work).map_or(Ok(had_work), Err)
    }

    async fn advance(&self, generation: &Generation) -> Result<bool> {
        let behind = advance_head(&self.store.connections).await? - generation.position;
        let mut result = match generation.is_live {
            true if behind <= 0 => return Ok(false),
            false if behind < PAGE as i64 / 5 => self.switch_to(generation.number).await,
            _ => self.batch(generation.number, PAGE).await,
        };
        if let Err(Halt { after: after @ 1.., .. }) = result {
            result = self.batch(generation.number, after).await;
        }
        if let Err(Halt { error, .. }) = &result {
            let note =
                Statement::new("UPDATE ferrybus_projections SET error = $2 WHERE generation = $1");
            self.store
                .connections
                .run(note.number(generation.number).text(&*error.to_string()))
                .await?;
        }
        result.map(|()| true).map_err(|halt| halt.error)
    }

    async fn batch(&self, generation: i64, most: usize) -> Result<(), Halt> {
        let mut session = self.store.connections.session().await?;
        let (mut tx, began) = (session.begin(self.model.idle_limit()).await?, Instant::now());
        let is_full = self.model.apply_batch(&mut tx, generation, most).await? == PAGE;
        commit(tx).await?;
        drop(session);
        // SQLite's writers form no queue, so the others need a gap.
        if is_full && self.store.connections.dialect() == Dialect::Sqlite {
            sleep(began.elapsed() / 2).await;
        }
        Ok(())
    }

    /// With the old tables held still, the new ones get the last events. So no query goes back in time.
    async fn switch_to(&self, generation: i64) -> Result<(), Halt> {
        let mut session = self.store.connections.session().await?;
        let mut tx = session.begin(self.model.idle_limit()).await?;
        in_time(self.model.lock(&mut tx, Lock::Sole)).await?;
        let [old, new] = &self.model.generations(&mut tx).await?[..] else { return Ok(()) };
        if new.number != generation {
            return Ok(());
        }
        lock_position::<DB>(&mut tx, old.number).await?;
        while number_events::<DB>(&mut tx).await? {}
        while self.model.apply_batch(&mut tx, generation, PAGE).await? == PAGE {}
        old.remove::<DB>(&mut tx).await?;
        self.model.promote(&mut tx, generation).await?;
        commit(tx).await?;
        drop(session);
        // This can take a while, so it is no part of the switch.
        let sql = "DELETE FROM ferrybus_projected WHERE generation < $1
                   AND generation NOT IN (SELECT generation FROM ferrybus_projections)";
        Ok(self.store.connections.run(Statement::new(sql).number(generation)).await.map(drop)?)
    }
}

impl<DB: Database> Component for ReadModel<DB> {
    fn into_part(self, _: &Bus) -> Part {
        let name = format!("projection `{}`", self.model.name);
        Part::new(Stage::Followers, name, |stop| async { Ok(self.run_until(stop)) })
    }
}

impl<DB: Database> Clone for ReadModel<DB> {
    fn clone(&self) -> Self {
        Self { store: self.store.clone(), model: self.model.clone() }
    }
}

impl<DB: Database> fmt::Debug for ReadModel<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ReadModel").field(&self.model.name).finish()
    }
}
