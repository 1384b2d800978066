//! What an operator sees of sagas, and can do to them. None of it needs their definitions.

use std::fmt;
use std::str::FromStr;
use std::time::SystemTime;

use ferrybus_core::adapter::unix_millis;
use ferrybus_core::{Error, ErrorKind, Result};
use ferrybus_database::{Connections, Database, IDLE_LIMIT, Row, Statement, commit, in_time};
use sqlx::Pool;

use crate::id::check_id;
use crate::saga::cancel::{cancel, missing};
use crate::saga::instance::{BY_ID, Locked};
use crate::saga::machine::Input;
use crate::saga::{Resume, SCHEMA, Status};

macro_rules! select {
    ($rest:literal) => {
        concat!(
            "SELECT name, id, version, status, step, failures, started_at, updated_at, due_at,
                CAST(CASE WHEN due_at < {now} - 60000 THEN 1 ELSE 0 END AS bigint), uid FROM ferrybus_sagas WHERE ",
            $rest
        )
    };
}

const ALL: &str = select!(
    "uid > $1 AND ($2 IS NULL OR name = $2) AND ($3 IS NULL OR status = $3) ORDER BY uid LIMIT 100"
);
const UNFINISHED: &str = select!(
    "uid > $1 AND ($2 IS NULL OR name = $2) AND status = $3 AND status IN ('running', 'compensating', 'parked') ORDER BY uid LIMIT 100"
);
const STUCK: &str = select!(
    "uid > $1 AND ($2 IS NULL OR name = $2) AND ($3 IS NULL OR status = $3) AND status IN ('running', 'compensating', 'parked')
     AND (status = 'parked' OR failures > 0 OR due_at < {now} - 60000) ORDER BY uid LIMIT 100"
);

impl Status {
    const ALL: [Self; 5] =
        [Self::Running, Self::Compensating, Self::Parked, Self::Completed, Self::Aborted];

    /// Its name in lower case.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Compensating => "compensating",
            Self::Parked => "parked",
            Self::Completed => "completed",
            Self::Aborted => "aborted",
        }
    }
}

impl FromStr for Status {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::ALL.into_iter().find(|status| status.as_str() == name).ok_or_else(|| {
            let names = Self::ALL.map(Self::as_str).join(", ");
            Error::new(ErrorKind::Config, format!("{name:?} is none of {names}"))
        })
    }
}

/// One instance of a saga.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Instance {
    /// The saga's name.
    pub saga: String,
    /// The id that it was started with.
    pub id: String,
    /// The version of its definition.
    pub version: u32,
    /// Where it stands.
    pub status: Status,
    /// The step that it is at, or else empty.
    pub step: String,
    /// How often its present command has been refused or has timed out.
    pub failures: u32,
    /// When it began.
    pub started_at: SystemTime,
    /// When it last moved.
    pub updated_at: SystemTime,
    /// When it times out, tries again or ends its wait.
    pub due_at: Option<SystemTime>,
    /// That was over a minute ago, so no orchestrator of its version seems to be running.
    pub is_overdue: bool,
    uid: String,
}

impl Instance {
    fn read(row: &Row) -> Result<Self> {
        Ok(Self {
            saga: row.string(0)?,
            id: row.string(1)?,
            version: row.number(2)? as u32,
            status: row.string(3)?.parse()?,
            step: row.string(4)?,
            failures: row.number(5)? as u32,
            started_at: row.time(6)?,
            updated_at: row.time(7)?,
            due_at: row.optional_number(8)?.map(|_| row.time(8)).transpose()?,
            is_overdue: row.number(9)? != 0,
            uid: row.string(10)?,
        })
    }
}

/// One line of an instance's history.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Entry {
    /// By the database's clock.
    pub time: SystemTime,
    /// Its step, or empty.
    pub step: String,
    /// A word or two, such as `sent`, `refused`, `timed out` or `parked`.
    pub what: String,
    /// A command's type, a reply or a reason, cut to 2,000 bytes.
    pub detail: String,
}

/// Which instances to list. The default is all.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Query {
    saga: Option<String>,
    status: Option<Status>,
    is_stuck: bool,
    after: String,
}

impl Query {
    /// Those of one saga.
    pub fn saga(self, name: &str) -> Self {
        Self { saga: Some(name.to_owned()), ..self }
    }

    /// Those with one status.
    pub fn status(self, status: Status) -> Self {
        Self { status: Some(status), ..self }
    }

    /// Those that are parked, are repeating a command, or are overdue.
    pub fn stuck(self) -> Self {
        Self { is_stuck: true, ..self }
    }

    /// The page that follows this instance.
    pub fn after(self, last: &Instance) -> Self {
        Self { after: last.uid.clone(), ..self }
    }
}

/// The instances of every saga in one database.
pub struct Sagas<DB: Database> {
    connections: Connections<DB>,
}

impl<DB: Database> Sagas<DB> {
    /// Creates or upgrades the tables, as [`Schema::migrate`](ferrybus_database::Schema::migrate) does.
    pub async fn open(pool: Pool<DB>) -> Result<Self> {
        let connections = Connections::open(pool).await?;
        connections.migrate(&SCHEMA).await.map(|()| Self { connections })
    }

    /// Up to 100, the oldest first.
    pub async fn list(&self, query: &Query) -> Result<Vec<Instance>> {
        let sql = match query.status {
            _ if query.is_stuck => STUCK,
            Some(Status::Running | Status::Compensating | Status::Parked) => UNFINISHED,
            _ => ALL,
        };
        let page = Statement::new(sql).text(&*query.after);
        let page = page.text(query.saga.as_deref()).text(query.status.map(Status::as_str));
        self.connections.run(page).await?.iter().map(Instance::read).collect()
    }

    /// One instance, or [`ErrorKind::NotFound`].
    pub async fn get(&self, saga: &str, id: &str) -> Result<Instance> {
        check_id("a saga", id)?;
        let one = Statement::new(select!("name = $1 AND id = $2")).text(saga).text(id);
        let rows = self.connections.run(one).await?;
        Instance::read(rows.first().ok_or_else(|| missing(saga, id))?)
    }

    /// Its data, as JSON.
    pub async fn data(&self, instance: &Instance) -> Result<String> {
        let data =
            Statement::new("SELECT data FROM ferrybus_sagas WHERE uid = $1").text(&*instance.uid);
        let rows = self.connections.run(data).await?;
        rows.first().ok_or_else(|| missing(&instance.saga, &instance.id))?.string(0)
    }

    /// What has happened to it, in order.
    pub async fn history(&self, instance: &Instance) -> Result<Vec<Entry>> {
        let sql = "SELECT at, step, what, detail FROM ferrybus_saga_history WHERE uid = $1 ORDER BY number";
        let read = |row: &Row| {
            Ok(Entry {
                time: row.time(0)?,
                step: row.string(1)?,
                what: row.string(2)?,
                detail: row.string(3)?,
            })
        };
        self.connections
            .run(Statement::new(sql).text(&*instance.uid))
            .await?
            .iter()
            .map(read)
            .collect()
    }

    /// A definition that an orchestrator has opened, as a Mermaid flowchart. With no version, the newest.
    pub async fn mermaid(&self, saga: &str, version: Option<u32>) -> Result<String> {
        let sql = "SELECT mermaid FROM ferrybus_saga_definitions WHERE name = $1 AND ($2 IS NULL OR version = $2)
                   ORDER BY version DESC LIMIT 1";
        let rows = self
            .connections
            .run(Statement::new(sql).text(saga).number(version.map(i64::from)))
            .await?;
        let unknown = || {
            Error::new(
                ErrorKind::NotFound,
                format!("no such definition of saga {saga:?} is on record"),
            )
        };
        rows.first().ok_or_else(unknown)?.string(0)
    }

    /// Tells a parked instance how to go on, and notes who said so. An orchestrator then does it.
    ///
    /// It is refused with [`ErrorKind::Conflict`] if the instance has moved since it was read.
    pub async fn resume(&self, instance: &Instance, how: Resume, operator: &str) -> Result<()> {
        let resumed = in_time(self.signal(instance, how, operator)).await;
        resumed.inspect_err(|error| self.connections.observe(error))
    }

    /// As [`Orchestrator::cancel`](crate::saga::Orchestrator::cancel), in a transaction of its own.
    /// It notes who said so.
    pub async fn cancel(&self, saga: &str, id: &str, operator: &str) -> Result<bool> {
        let cancelling = async {
            let mut session = self.connections.session().await?;
            let mut tx = session.begin_read_committed().await?;
            let ends_undone = cancel(&mut tx, saga, id, operator).await?;
            commit(tx).await.map(|()| ends_undone)
        };
        in_time(cancelling).await.inspect_err(|error| self.connections.observe(error))
    }

    async fn signal(&self, instance: &Instance, how: Resume, operator: &str) -> Result<()> {
        let Instance { saga, id, .. } = instance;
        let mut session = self.connections.session().await?;
        let mut tx = session.begin(IDLE_LIMIT).await?;
        let found =
            Locked::find(&mut tx, BY_ID, |statement| statement.text(&**saga).text(&**id)).await?;
        let mut locked = found.ok_or_else(|| missing(saga, id))?;
        let problem = match locked.machine.status() {
            Status::Parked if locked.signal.is_some() => {
                "is waiting for an orchestrator to take it on".to_owned()
            }
            Status::Parked if locked.updated_at != unix_millis(instance.updated_at) as i64 => {
                "has moved on and been parked again".to_owned()
            }
            Status::Parked => {
                let words = match how {
                    Resume::Retry => "to try again",
                    Resume::AsDone => "as done",
                    Resume::AsRefused => "as refused",
                };
                locked.signal = Some(Input::Resume(how));
                locked.remark(&mut tx, "resumed", &format!("{words}, by {operator}")).await?;
                return commit(tx).await;
            }
            status => format!("is {}, and not parked", status.as_str()),
        };
        Err(Error::new(ErrorKind::Conflict, format!("saga {saga:?} {id:?} {problem}")))
    }
}

impl<DB: Database> Clone for Sagas<DB> {
    fn clone(&self) -> Self {
        Self { connections: self.connections.clone() }
    }
}

impl<DB: Database> fmt::Debug for Sagas<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sagas").finish_non_exhaustive()
    }
}
