//! Tables that are derived from events.
//!
//! Each build of a projection is a generation, with its own tables and checkpoint. Views with the
//! plain names point at the live one.

mod catch_up;
mod generation;
mod read_model;

use std::fmt;
use std::time::Duration;

use ferrybus_core::{BoxError, Error, ErrorKind, Result};
use ferrybus_database::Database;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
pub use read_model::{Progress, ReadModel};
use sqlx::AssertSqlSafe;
use sqlx::query::Query;

use crate::eventstore::StoredEvent;

/// Turns events into rows that are easy to query.
pub trait Projection<DB: Database>: Send + Sync + 'static {
    /// What its checkpoint is stored under.
    const NAME: &'static str;
    /// Raise it when the tables or `apply` change. The new version is built while the old one serves.
    const VERSION: u32 = 1;
    /// The [names](crate::eventstore::Aggregate::NAME) of the aggregates whose events it gets.
    const AGGREGATES: &'static [&'static str];
    /// Its tables, by the names that queries use: up to 40 lower-case letters, digits and `_`.
    const TABLES: &'static [&'static str];
    /// The SQL that creates them. Write each name in braces, also as the start of an index's name.
    const CREATE: &'static str;
    /// How long `apply` may take for one event in the background. If a process freezes while it
    /// applies events, another takes over 5 s after this.
    const TIMEOUT: Duration = Duration::from_secs(20);

    /// Takes in one event, in the transaction that moves the checkpoint. It gets each event once,
    /// and each stream's in order. After an error it gets the same event again, and no later one.
    fn apply(
        &self,
        event: &StoredEvent,
        tables: &mut Tables<'_, DB>,
    ) -> impl Future<Output = Result<(), BoxError>> + Send;
}

/// The tables that a projection is writing, which during a rebuild are not those that serve.
pub struct Tables<'a, DB: Database> {
    connection: &'a mut DB::Connection,
    names: &'static [&'static str],
    generation: i64,
}

impl<DB: Database> Tables<'_, DB> {
    /// A query in which each `{name}` stands for one of the tables.
    pub fn query<'q>(&self, sql: &'static str) -> Query<'q, DB, DB::Arguments> {
        sqlx::query(AssertSqlSafe(spell(sql, self.names, self.generation)))
    }

    /// What to run it on.
    pub fn connection(&mut self) -> &mut DB::Connection {
        self.connection
    }
}

impl<DB: Database> fmt::Debug for Tables<'_, DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Tables").field(&self.names).finish()
    }
}

fn table_of(name: &str, generation: i64) -> String {
    format!("{name}_g{generation}")
}

fn spell(sql: &str, names: &[&str], generation: i64) -> String {
    let put =
        |sql: String, name: &&str| sql.replace(&format!("{{{name}}}"), &table_of(name, generation));
    names.iter().fold(sql.to_owned(), put)
}

trait Apply<DB: Database>: Send + Sync {
    fn apply<'a>(
        &'a self,
        event: &'a StoredEvent,
        tables: Tables<'a, DB>,
    ) -> BoxFuture<'a, Result<(), BoxError>>;
}

impl<DB: Database, P: Projection<DB>> Apply<DB> for P {
    fn apply<'a>(
        &'a self,
        event: &'a StoredEvent,
        mut tables: Tables<'a, DB>,
    ) -> BoxFuture<'a, Result<(), BoxError>> {
        Box::pin(async move { Projection::apply(self, event, &mut tables).await })
    }
}

/// A projection, with its type forgotten.
pub(crate) struct Model<DB: Database> {
    pub name: &'static str,
    version: i64,
    is_inline: bool,
    aggregates: &'static [&'static str],
    tables: &'static [&'static str],
    create: &'static str,
    timeout: Duration,
    projection: Box<dyn Apply<DB>>,
}

impl<DB: Database> Model<DB> {
    pub fn new<P: Projection<DB>>(projection: P, is_inline: bool) -> Result<Self> {
        let is_plain = |name: &str| {
            (1..=40).contains(&name.len())
                && name.bytes().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == b'_')
        };
        for table in P::TABLES {
            let problem = match is_plain(table) {
                false => "needs up to 40 lower-case letters, digits and `_`",
                true if !P::CREATE.contains(&format!("{{{table}}}")) => {
                    "must be in braces in its CREATE"
                }
                true => continue,
            };
            let text = format!("the table `{table}` of projection `{}` {problem}", P::NAME);
            return Err(Error::new(ErrorKind::Config, text));
        }
        Ok(Self {
            name: P::NAME,
            version: P::VERSION.into(),
            is_inline,
            aggregates: P::AGGREGATES,
            tables: P::TABLES,
            create: P::CREATE,
            timeout: P::TIMEOUT,
            projection: Box::new(projection),
        })
    }

    /// How long a transaction that applies events may be silent.
    pub fn idle_limit(&self) -> Duration {
        self.timeout.saturating_add(Duration::from_secs(5))
    }

    pub fn reads(&self, aggregate: &str) -> bool {
        self.aggregates.contains(&aggregate)
    }

    async fn apply(
        &self,
        connection: &mut DB::Connection,
        generation: i64,
        event: &StoredEvent,
    ) -> Result<()> {
        let applying =
            self.projection.apply(event, Tables { connection, names: self.tables, generation });
        let applied = std::panic::AssertUnwindSafe(applying).catch_unwind().await;
        applied
            .unwrap_or_else(|_| Err("it panicked".into()))
            .map_err(|cause| self.failed_on(event, cause))
    }

    fn failed_on(&self, event: &StoredEvent, cause: BoxError) -> Error {
        let StoredEvent { aggregate, aggregate_id, version, .. } = event;
        let event = format!("event {version} of {aggregate} {aggregate_id:?}");
        let text = format!("projection `{}` failed on {event}: {cause}", self.name);
        Error::new(ErrorKind::Other, text).with_source(cause)
    }
}
