//! One way to run a statement on each of sqlx's drivers, so that nothing else needs their bounds.

use ferrybus_core::Result;
use futures_util::future::BoxFuture;
use sqlx::query::Query;
use sqlx::{AssertSqlSafe, Connection};

use crate::error::{NO_TRANSACTION, code_of, failed};

/// A kind of SQL.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Dialect {
    /// PostgreSQL 12 or later.
    Postgres,
    /// SQLite 3.42 or later.
    Sqlite,
}

/// `sqlx::Postgres`, `sqlx::Sqlite`, or `sqlx::Any` on one of those. No other type can implement it.
pub trait Database: sqlx::Database + Driver {}

impl<DB: Driver> Database for DB {}

pub(crate) type NativeQuery<'q, DB> = Query<'q, DB, <DB as sqlx::Database>::Arguments>;

/// A value of a statement, in the three types that every driver has. `None` is NULL.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Value {
    /// A `bigint`.
    Integer(Option<i64>),
    /// A `text`.
    Text(Option<String>),
    /// A `bytea`, or a blob on SQLite.
    Bytes(Option<Vec<u8>>),
}

pub trait Columns: Send + Sync {
    fn number(&self, column: usize) -> sqlx::Result<Option<i64>>;
    fn text(&self, column: usize) -> sqlx::Result<Option<String>>;
    fn bytes(&self, column: usize) -> sqlx::Result<Option<Vec<u8>>>;
}

/// It is public only as the seal of [`Database`].
pub trait Driver: sqlx::Database {
    fn dialect(connection: &Self::Connection) -> Dialect;
    fn query(sql: String, values: Vec<Value>) -> NativeQuery<'static, Self>;
    fn fetch<'a>(
        connection: &'a mut Self::Connection,
        query: NativeQuery<'a, Self>,
    ) -> BoxFuture<'a, sqlx::Result<Vec<Self::Row>>>;
    /// Uses the simple protocol, which prepares nothing.
    fn script(
        connection: &mut Self::Connection,
        sql: String,
    ) -> BoxFuture<'_, sqlx::Result<Vec<Self::Row>>>;
    fn columns(row: Self::Row) -> Box<dyn Columns>;
}

macro_rules! driver {
    ($database:ty, $row:ty, $dialect:expr) => {
        impl Driver for $database {
            fn dialect(connection: &Self::Connection) -> Dialect {
                $dialect(connection)
            }

            fn query(sql: String, values: Vec<Value>) -> NativeQuery<'static, Self> {
                let query = sqlx::query(AssertSqlSafe(sql));
                values.into_iter().fold(query, |query, value| match value {
                    Value::Integer(number) => query.bind(number),
                    Value::Text(text) => query.bind(text),
                    Value::Bytes(bytes) => query.bind(bytes),
                })
            }

            fn fetch<'a>(
                connection: &'a mut Self::Connection,
                query: NativeQuery<'a, Self>,
            ) -> BoxFuture<'a, sqlx::Result<Vec<$row>>> {
                sqlx::Executor::fetch_all(connection, query)
            }

            fn script(
                connection: &mut Self::Connection,
                sql: String,
            ) -> BoxFuture<'_, sqlx::Result<Vec<$row>>> {
                sqlx::Executor::fetch_all(connection, AssertSqlSafe(sql))
            }

            fn columns(row: $row) -> Box<dyn Columns> {
                Box::new(row)
            }
        }

        impl Columns for $row {
            fn number(&self, column: usize) -> sqlx::Result<Option<i64>> {
                sqlx::Row::try_get(self, column)
            }

            fn text(&self, column: usize) -> sqlx::Result<Option<String>> {
                sqlx::Row::try_get(self, column)
            }

            fn bytes(&self, column: usize) -> sqlx::Result<Option<Vec<u8>>> {
                sqlx::Row::try_get(self, column)
            }
        }
    };
}

#[cfg(feature = "postgres")]
driver!(sqlx::Postgres, sqlx::postgres::PgRow, |_| Dialect::Postgres);
#[cfg(feature = "sqlite")]
driver!(sqlx::Sqlite, sqlx::sqlite::SqliteRow, |_| Dialect::Sqlite);
driver!(sqlx::Any, sqlx::any::AnyRow, |connection: &sqlx::AnyConnection| {
    if connection.backend_name() == "SQLite" { Dialect::Sqlite } else { Dialect::Postgres }
});

/// Runs statements that have no values, and prepares none of them.
pub async fn script<DB: Database>(
    connection: &mut DB::Connection,
    sql: impl Into<String>,
) -> Result<()> {
    DB::script(connection, sql.into()).await.map(drop).map_err(failed)
}

/// Whether a transaction is open, even one that was begun with plain SQL.
pub async fn is_in_transaction<DB: Database>(connection: &mut DB::Connection) -> Result<bool> {
    if connection.is_in_transaction() {
        return Ok(true);
    }
    match DB::dialect(connection) {
        Dialect::Postgres => {
            match script::<DB>(connection, "SAVEPOINT ferrybus; RELEASE ferrybus").await {
                Err(error) if code_of(&error).as_deref() == Some(NO_TRANSACTION) => Ok(false),
                result => result.map(|()| true),
            }
        }
        // A deferred BEGIN takes no lock, so it fails only inside a transaction.
        Dialect::Sqlite => Ok(script::<DB>(connection, "BEGIN; ROLLBACK").await.is_err()),
    }
}
