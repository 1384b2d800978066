//! Statements that read the same in SQLite and PostgreSQL.

use sqlx::query::Query;
use sqlx::{AssertSqlSafe, Encode, Type};

pub(crate) enum Value {
    Number(i64),
    Text(String),
    Bytes(Option<Vec<u8>>),
}

/// Its text comes from this crate alone. Everything else is bound.
pub(crate) struct Statement {
    text: String,
    values: Vec<Value>,
}

impl Statement {
    pub fn new(text: &'static str) -> Self {
        Self { text: text.to_owned(), values: Vec::new() }
    }

    pub fn sql(mut self, text: &'static str) -> Self {
        self.text += text;
        self
    }

    pub fn value(mut self, value: Value) -> Self {
        self.values.push(value);
        self.text += &format!("${}", self.values.len());
        self
    }

    /// Adds `(A, B, ...)`. There must be at least one.
    pub fn list(self, values: impl IntoIterator<Item = Value>) -> Self {
        let add =
            |list: Self, (place, value)| list.sql(if place == 0 { "(" } else { ", " }).value(value);
        values.into_iter().enumerate().fold(self, add).sql(")")
    }

    /// Adds `VALUES (A, B, ...), ...`. There must be at least one.
    pub fn rows<R: IntoIterator<Item = Value>>(self, rows: impl Iterator<Item = R>) -> Self {
        let add =
            |all: Self, (place, row)| all.sql(if place == 0 { " VALUES " } else { ", " }).list(row);
        rows.enumerate().fold(self, add)
    }

    #[cfg(feature = "sqlite")]
    pub fn only_reads(&self) -> bool {
        self.text.starts_with("SELECT")
    }

    /// The text varies, so it is not worth a place in the statement cache.
    pub fn prepare<D>(self) -> Query<'static, D, D::Arguments>
    where
        D: sqlx::Database + sqlx::database::HasStatementCache,
        i64: Encode<'static, D> + Type<D>,
        String: Encode<'static, D> + Type<D>,
        Option<Vec<u8>>: Encode<'static, D> + Type<D>,
    {
        let query = sqlx::query(AssertSqlSafe(self.text)).persistent(false);
        self.values.into_iter().fold(query, |query, value| match value {
            Value::Number(number) => query.bind(number),
            Value::Text(text) => query.bind(text),
            Value::Bytes(bytes) => query.bind(bytes),
        })
    }
}
