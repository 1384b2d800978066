//! A statement and its rows, in the three types that every driver has.

use std::borrow::Cow;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use ferrybus_core::{Error, ErrorKind, Result};

pub use crate::driver::Value;
use crate::driver::{Columns, Database, Dialect, NativeQuery};
use crate::error::failed;

/// SQL with its values, which are `$1`, `$2` and so on. `{now}` is the database's time, in
/// milliseconds since 1970.
///
/// It is always prepared under a name. sqlx sends an unnamed statement and its values in separate
/// round trips, between which a pooler may put another client's statement in its place. So the text
/// must not depend on the data: bind a list with [`numbers`](Self::numbers) or [`texts`](Self::texts).
#[derive(Clone)]
#[must_use]
pub struct Statement {
    sql: Cow<'static, str>,
    values: Vec<Value>,
}

/// A length of time as the tables keep it. It is cut at a thousand years, so that sums cannot overflow.
pub fn millis(time: Duration) -> i64 {
    time.as_millis().min(1000 * 365 * 86_400_000) as i64
}

/// PostgreSQL refuses a NUL in text.
fn without_nul(text: &str) -> String {
    text.replace('\0', "\u{fffd}")
}

impl Dialect {
    /// The one of two things that is meant for this dialect.
    pub fn pick<T>(self, postgres: T, sqlite: T) -> T {
        match self {
            Self::Postgres => postgres,
            Self::Sqlite => sqlite,
        }
    }

    /// SQL that follows a column, and tests it against the [numbers](Statement::numbers) at `place`.
    pub fn in_numbers(self, place: usize) -> String {
        match self {
            Self::Postgres => format!("= ANY (CAST(${place} AS bigint[]))"),
            Self::Sqlite => format!("IN (SELECT value FROM json_each(${place}))"),
        }
    }

    /// SQL that follows a column, and tests it against the [texts](Statement::texts) at `place`.
    pub fn in_texts(self, place: usize) -> String {
        match self {
            Self::Postgres => {
                format!("= ANY (ARRAY(SELECT json_array_elements_text(CAST(${place} AS json))))")
            }
            Self::Sqlite => self.in_numbers(place),
        }
    }
}

impl Statement {
    /// A statement with no values yet.
    pub fn new(sql: impl Into<Cow<'static, str>>) -> Self {
        Self { sql: sql.into(), values: Vec::new() }
    }

    /// Adds the next value.
    pub fn value(mut self, value: Value) -> Self {
        self.values.push(value);
        self
    }

    /// Adds the next value.
    pub fn number(self, number: impl Into<Option<i64>>) -> Self {
        self.value(Value::Integer(number.into()))
    }

    /// Adds the next value, with any NUL replaced.
    pub fn text<'a>(self, text: impl Into<Option<&'a str>>) -> Self {
        self.value(Value::Text(text.into().map(without_nul)))
    }

    /// Adds the next value.
    pub fn bytes<'a>(self, bytes: impl Into<Option<&'a [u8]>>) -> Self {
        self.value(Value::Bytes(bytes.into().map(Vec::from)))
    }

    /// Adds a list as the next value: an array's text on PostgreSQL, and JSON on SQLite. sqlx's
    /// `Any` driver cannot bind an array itself.
    pub fn numbers(self, dialect: Dialect, numbers: impl IntoIterator<Item = i64>) -> Self {
        let list = Vec::from_iter(numbers.into_iter().map(|number| number.to_string())).join(",");
        let (open, close) = dialect.pick(('{', '}'), ('[', ']'));
        self.value(Value::Text(Some(format!("{open}{list}{close}"))))
    }

    /// Adds a list as the next value, in JSON.
    pub fn texts<'a>(self, texts: impl IntoIterator<Item = &'a str>) -> Self {
        let list = serde_json::Value::from_iter(texts.into_iter().map(without_nul));
        self.value(Value::Text(Some(list.to_string())))
    }

    /// Its text in a dialect, and its values.
    pub fn into_parts(self, dialect: Dialect) -> (String, Vec<Value>) {
        let now = dialect.pick(
            "CAST(extract(epoch FROM statement_timestamp()) * 1000 AS bigint)",
            "CAST(unixepoch('subsec') * 1000 AS INTEGER)",
        );
        (self.sql.replace("{now}", now), self.values)
    }

    pub(crate) fn into_query<DB: Database>(self, dialect: Dialect) -> NativeQuery<'static, DB> {
        let (sql, values) = self.into_parts(dialect);
        DB::query(sql, values)
    }

    /// Runs it in a transaction or on a [reader](crate::Connections::reader), with no deadline.
    pub async fn on<DB: Database>(self, connection: &mut DB::Connection) -> Result<Vec<Row>> {
        let query = self.into_query::<DB>(DB::dialect(connection));
        DB::fetch(connection, query).await.map(Row::all::<DB>).map_err(failed)
    }
}

/// One row of an answer.
pub struct Row(Box<dyn Columns>);

impl Row {
    pub(crate) fn all<DB: Database>(rows: Vec<DB::Row>) -> Vec<Self> {
        rows.into_iter().map(|row| Self(DB::columns(row))).collect()
    }

    /// A column that may be NULL.
    pub fn optional_number(&self, column: usize) -> Result<Option<i64>> {
        self.0.number(column).map_err(failed)
    }

    /// A column that is never NULL.
    pub fn number(&self, column: usize) -> Result<i64> {
        self.optional_number(column)?
            .ok_or_else(|| Error::new(ErrorKind::Format, "a stored number is missing"))
    }

    /// A column that may be NULL.
    pub fn text(&self, column: usize) -> Result<Option<String>> {
        self.0.text(column).map_err(failed)
    }

    /// A column that is never NULL.
    pub fn string(&self, column: usize) -> Result<String> {
        self.text(column)?.ok_or_else(|| Error::new(ErrorKind::Format, "a stored text is missing"))
    }

    /// A column of milliseconds since 1970.
    pub fn time(&self, column: usize) -> Result<SystemTime> {
        Ok(UNIX_EPOCH
            + Duration::from_millis(self.number(column)?.clamp(0, millis(Duration::MAX)) as u64))
    }

    /// A column that may be NULL.
    pub fn bytes(&self, column: usize) -> Result<Option<Vec<u8>>> {
        self.0.bytes(column).map_err(failed)
    }
}
