//! Firing what is due. One transaction adds a run to the outbox and moves its schedule on, so a run
//! fires once however many schedulers there are, and a cancel either precedes it or finds it gone.

use std::fmt;
use std::pin::pin;
use std::time::Duration;

use ferrybus_core::{ErrorKind, Headers, Message, Order, Result, Topic};
use ferrybus_database::{Connections, Database, Row, Statement, commit, in_time};
use ferrybus_runtime::internal::{HealthReporter, Part, Stage};
use ferrybus_runtime::{Bus, Component};
use tokio::time::{Instant, sleep};

use super::cron::{Cron, Missed};
use super::occurrence::{dated, identified, system_time};
use crate::outbox::{expect_commit, insert_or_refuse};

const POLL: Duration = Duration::from_millis(200);
const ERROR_PAUSE: Duration = Duration::from_secs(1);
/// A cancel may have to wait for a round, and on SQLite every writer does.
const ROUND_TIME: Duration = Duration::from_millis(100);

macro_rules! due {
    () => {
        "SELECT name FROM ferrybus_schedules WHERE check_at <= {now} ORDER BY check_at LIMIT 100"
    };
}

const READ: &str = "SELECT due_at, {now}, (SELECT outbox_id FROM ferrybus_outbox_limits), cron, zone, missed, topic,
        is_ordered, partitions, retention_ms, allows_no_group, key, headers, payload, moved_from
    FROM ferrybus_schedules WHERE name = $1";
/// One that is behind goes to the back of the line, so that it holds up no other.
const MOVE_ON: &str = "UPDATE ferrybus_schedules SET due_at = $2, moved_from = NULL, error = NULL,
    check_at = CASE WHEN $2 > {now} THEN $2 ELSE {now} END WHERE name = $1";
const PUT_OFF: &str =
    "UPDATE ferrybus_schedules SET error = $2, check_at = {now} + 60000 WHERE name = $1";
const DELETE: &str = "DELETE FROM ferrybus_schedules WHERE name = $1";

/// Puts each scheduled message into the outbox when it is due, from where a relay publishes it.
///
/// Run one in each instance of a service. They share the work.
#[must_use]
pub struct Scheduler<DB: Database> {
    connections: Connections<DB>,
    bus: Bus,
}

/// What a due schedule does now.
struct Firing {
    /// With its due time.
    run: Option<(Topic, Message, i64)>,
    next: Option<i64>,
}

impl Firing {
    fn read(key: &str, row: &Row) -> Result<Self> {
        let (due, now) = (row.number(0)?, row.number(1)?);
        let order = if row.number(7)? == 0 { Order::None } else { Order::PerKey };
        let topic = Topic::new(row.string(6)?, order)
            .with_partitions(row.number(8)? as u16)
            .with_retention(Duration::from_millis(row.number(9)? as u64));
        let topic = if row.number(10)? == 0 { topic } else { topic.allow_no_group() };
        let headers = Headers::from_packed(row.bytes(12)?.unwrap_or_default())?;
        let message = Message::from_parts(
            row.bytes(11)?.map(Into::into),
            headers,
            row.bytes(13)?.map(Into::into),
        );
        let Some(expression) = row.text(3)? else {
            return Ok(Self { run: Some((topic, dated(message, due, now), due)), next: None });
        };
        let cron = Cron::new(&expression, &row.string(4)?)?.missed(Missed::parse(&row.string(5)?)?);
        let (time, mut next) = cron.step(due, now);
        // A run that was moved to an earlier time does not fire again at its old one.
        if let Some(old) = row.optional_number(14)?.filter(|old| next <= Some(*old)) {
            next = cron.next_after(old);
        }
        if time != Some(due) {
            tracing::warn!(key, since = ?system_time(due), "a schedule's missed runs are skipped");
        }
        let Some(time) = time else { return Ok(Self { run: None, next }) };
        let message = dated(identified(&message, row.number(2)?, key, time)?, time, now);
        Ok(Self { run: Some((topic, message, time)), next })
    }
}

/// What is wrong with one schedule is kept in its row, and the others go on.
async fn fire<DB: Database>(tx: &mut DB::Connection, key: &str) -> Result<()> {
    let Some(row) = Statement::new(READ).text(key).on::<DB>(tx).await?.pop() else { return Ok(()) };
    let outcome = match Firing::read(key, &row) {
        Ok(Firing { run: Some((topic, message, due)), next }) => {
            // A row that has a time waits for no other writer of its key.
            insert_or_refuse::<DB>(tx, &topic, &message, Some(system_time(due)))
                .await?
                .map(|()| next)
        }
        firing => firing.map(|firing| firing.next),
    };
    let change = match outcome {
        Ok(Some(next)) => Statement::new(MOVE_ON).text(key).number(next),
        Ok(None) => Statement::new(DELETE).text(key),
        Err(error) => {
            tracing::warn!(key, %error, "a schedule cannot fire, and is tried again in a minute");
            Statement::new(PUT_OFF).text(key).text(&*error.to_string())
        }
    };
    change.on::<DB>(tx).await.map(drop)
}

impl<DB: Database> Scheduler<DB> {
    pub(super) fn new(connections: Connections<DB>, bus: &Bus) -> Self {
        Self { connections, bus: bus.clone() }
    }

    /// Fires schedules until `stop` ends. It waits out any trouble with the database.
    ///
    /// # Errors
    /// `Closed` if the pool has been closed.
    pub async fn run_until(self, stop: impl Future) -> Result<()> {
        let (mut stop, health) = (pin!(stop), HealthReporter::new(&self.bus));
        loop {
            let looking = async { Ok((self.fire_due().await?, self.describe_failing().await?)) };
            let (pause, problem) = match in_time(looking).await {
                Ok((has_fired, problem)) => {
                    (if has_fired { Duration::ZERO } else { POLL }, problem)
                }
                Err(error) if error.kind() == ErrorKind::Closed => return Err(error),
                Err(error) => {
                    self.connections.observe(&error);
                    tracing::warn!(%error, "the scheduler will try again");
                    (ERROR_PAUSE, Some(format!("the scheduler cannot use its database: {error}")))
                }
            };
            health.report(problem);
            tokio::select! {
                biased;
                _ = &mut stop => return Ok(()),
                () = sleep(pause) => {}
            }
        }
    }

    /// Returns whether it found any.
    async fn fire_due(&self) -> Result<bool> {
        self.connections.require_primary().await?;
        // On SQLite, a look must not take the write lock.
        if self.connections.run(Statement::new(due!())).await?.is_empty() {
            return Ok(false);
        }
        let mut session = self.connections.session().await?;
        let mut tx = session.begin_read_committed().await?;
        let sql =
            self.connections.dialect().pick(concat!(due!(), " FOR UPDATE SKIP LOCKED"), due!());
        let (rows, began) = (Statement::new(sql).on::<DB>(&mut tx).await?, Instant::now());
        for row in &rows {
            fire::<DB>(&mut tx, &row.string(0)?).await?;
            if began.elapsed() > ROUND_TIME {
                break;
            }
        }
        commit(tx).await?;
        expect_commit();
        Ok(!rows.is_empty())
    }

    async fn describe_failing(&self) -> Result<Option<String>> {
        let sql = "SELECT name, error FROM ferrybus_schedules WHERE error IS NOT NULL ORDER BY name LIMIT 1";
        let Some(row) = self.connections.run(Statement::new(sql)).await?.pop() else {
            return Ok(None);
        };
        Ok(Some(format!("the schedule {:?} cannot fire: {}", row.string(0)?, row.string(1)?)))
    }
}

impl<DB: Database> Component for Scheduler<DB> {
    fn into_part(self, _: &Bus) -> Part {
        Part::new(Stage::Handlers, "the scheduler".to_owned(), |stop| async {
            Ok(self.run_until(stop))
        })
    }
}

impl<DB: Database> fmt::Debug for Scheduler<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scheduler").finish_non_exhaustive()
    }
}
