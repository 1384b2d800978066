//! Writing and listing schedules, on the caller's connection.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use ferrybus_core::{Error, Headers, Message, Result, Topic};
use ferrybus_database::{Database, Row, Statement, millis};
use futures_util::future::BoxFuture;

use super::cron::{Cron, Missed};
use super::occurrence::template;
use crate::id::check_id;
use crate::lock::lock_for_writing;
use crate::outbox::check_fits;

/// A recurring one that is declared again as it was keeps its due time, and so its missed runs.
const PUT: &str = "INSERT INTO ferrybus_schedules AS old (name, due_at, check_at, cron, zone, missed, topic,
        is_ordered, partitions, retention_ms, allows_no_group, key, headers, payload)
    VALUES ($1, $2, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13)
    ON CONFLICT (name) DO UPDATE SET
        due_at = CASE WHEN old.cron = $3 AND old.zone = $4 THEN old.due_at ELSE $2 END,
        check_at = CASE WHEN old.cron = $3 AND old.zone = $4 THEN old.due_at ELSE $2 END,
        moved_from = CASE WHEN old.cron = $3 AND old.zone = $4 THEN old.moved_from END,
        cron = $3, zone = $4, missed = $5, error = NULL, topic = $6, is_ordered = $7, partitions = $8,
        retention_ms = $9, allows_no_group = $10, key = $11, headers = $12, payload = $13";

/// When a message is due. It comes from a `SystemTime` or a [`Cron`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum When {
    /// Once, at this time, or at once if it has passed.
    At(SystemTime),
    /// At each time that the expression matches, from now on.
    Recurring(Cron),
}

impl From<SystemTime> for When {
    fn from(time: SystemTime) -> Self {
        Self::At(time)
    }
}

impl From<Cron> for When {
    fn from(cron: Cron) -> Self {
        Self::Recurring(cron)
    }
}

/// A schedule, as it is listed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Scheduled {
    /// The caller's key for it.
    pub key: String,
    /// When it fires next.
    pub due: SystemTime,
    /// Its cron expression, if it recurs.
    pub cron: Option<String>,
    /// Its time zone, if it recurs.
    pub zone: Option<String>,
    /// Its policy for missed runs, if it recurs.
    pub missed: Option<Missed>,
    /// Where its message goes.
    pub topic: String,
    /// Its message's type.
    pub event_type: Option<String>,
    /// Why it could not fire. It is tried again each minute.
    pub error: Option<String>,
}

impl Scheduled {
    fn read(row: &Row) -> Result<Self> {
        let headers = Headers::from_packed(row.bytes(7)?.unwrap_or_default()).unwrap_or_default();
        Ok(Self {
            key: row.string(0)?,
            due: row.time(1)?,
            cron: row.text(2)?,
            zone: row.text(3)?,
            missed: row.text(4)?.and_then(|text| Missed::parse(&text).ok()),
            topic: row.string(5)?,
            error: row.text(6)?,
            event_type: Message::from_parts(None, headers, None).event_type().map(str::to_owned),
        })
    }
}

fn check_key(key: &str) -> Result<()> {
    let text = "a schedule's key needs 1 to 512 bytes, and no NUL";
    check_id("a schedule", key).map_err(|error| Error::new(error.kind(), text))
}

/// It is rounded up, so that it is never early.
fn due_at(time: SystemTime) -> i64 {
    let since = time.duration_since(UNIX_EPOCH).unwrap_or_default();
    millis(since.saturating_add(Duration::from_nanos(999_999)))
}

/// The database's clock decides, so that instances agree.
async fn now<DB: Database>(connection: &mut DB::Connection) -> Result<i64> {
    let rows = Statement::new("SELECT {now}").on::<DB>(connection).await?;
    rows.first().map_or(Ok(0), |row| row.number(0))
}

/// The message is stamped by the call itself, which is where the handler's context is known.
pub(super) fn put<'a, DB: Database>(
    connection: &'a mut DB::Connection,
    key: &str,
    when: When,
    topic: &Topic,
    message: Result<Message>,
) -> BoxFuture<'a, Result<()>> {
    let recurs = matches!(when, When::Recurring(_));
    let message = check_key(key).and(message);
    let message = message.and_then(|message| template(topic, message, recurs));
    let (key, topic) = (key.to_owned(), topic.clone());
    let putting = async move {
        let message = message?;
        lock_for_writing::<DB>(connection, "UPDATE ferrybus_schedules SET due_at = 0 WHERE false")
            .await?;
        check_fits::<DB>(connection, &message).await?;
        let (due, columns) = match &when {
            When::At(time) => (due_at(*time), [None; 3]),
            When::Recurring(cron) => {
                (cron.first_after(now::<DB>(connection).await?)?, cron.columns().map(Some))
            }
        };
        let put =
            columns.into_iter().fold(Statement::new(PUT).text(&*key).number(due), Statement::text);
        let put = (put.text(topic.name()))
            .number(i64::from(topic.is_ordered()))
            .number(i64::from(topic.partitions()))
            .number(millis(topic.retention()))
            .number(i64::from(topic.allows_no_group()))
            .bytes(message.key().map(|key| &key[..]))
            .bytes(message.headers().as_packed())
            .bytes(message.payload().map(|payload| &payload[..]));
        put.on::<DB>(connection).await.map(drop)
    };
    Box::pin(async { putting.await.map_err(|error| error.context("cannot schedule a message")) })
}

/// Returns whether the statement, whose first value is the key, found its row.
fn change<'a, DB: Database>(
    connection: &'a mut DB::Connection,
    key: &str,
    statement: Statement,
) -> BoxFuture<'a, Result<bool>> {
    let checked = check_key(key);
    Box::pin(async move {
        checked?;
        Ok(!statement.on::<DB>(connection).await?.is_empty())
    })
}

pub(super) fn reschedule<'a, DB: Database>(
    connection: &'a mut DB::Connection,
    key: &str,
    time: SystemTime,
) -> BoxFuture<'a, Result<bool>> {
    // A recurring one that went back in time would fire its past runs again.
    let sql =
        "UPDATE ferrybus_schedules SET check_at = $2, moved_from = coalesce(moved_from, due_at),
                   due_at = CASE WHEN cron IS NOT NULL AND $2 < {now} THEN {now} ELSE $2 END
               WHERE name = $1 RETURNING 1";
    change::<DB>(connection, key, Statement::new(sql).text(key).number(due_at(time)))
}

pub(super) fn cancel<'a, DB: Database>(
    connection: &'a mut DB::Connection,
    key: &str,
) -> BoxFuture<'a, Result<bool>> {
    let sql = "DELETE FROM ferrybus_schedules WHERE name = $1 RETURNING 1";
    change::<DB>(connection, key, Statement::new(sql).text(key))
}

pub(super) fn list<'a, DB: Database>(
    connection: &'a mut DB::Connection,
    prefix: &str,
    after: &str,
) -> BoxFuture<'a, Result<Vec<Scheduled>>> {
    let sql =
        "SELECT name, due_at, cron, zone, missed, topic, error, headers FROM ferrybus_schedules
               WHERE name >= $1 AND name <> $2 ORDER BY name LIMIT 1000";
    let (page, prefix) =
        (Statement::new(sql).text(prefix.max(after)).text(after), prefix.to_owned());
    Box::pin(async move {
        let rows = page.on::<DB>(connection).await?;
        let is_wanted = |row: &&Row| row.string(0).is_ok_and(|key| key.starts_with(&prefix));
        rows.iter().take_while(is_wanted).map(Scheduled::read).collect()
    })
}
