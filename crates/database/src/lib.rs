//! The SQL layer that the SQL broker and the patterns share: connections, statements, errors and
//! migrations, on PostgreSQL and SQLite. Applications depend on the `ferrybus` crate.
//!
//! Every statement has a fixed text and no statement changes a setting of the session, so all of
//! it works through a pooler in transaction mode.

mod connect;
mod connections;
mod driver;
mod error;
#[cfg(feature = "postgres")]
mod postgres;
mod schema;
mod statement;

pub use connect::connect;
#[cfg(feature = "postgres")]
pub use connect::connect_postgres;
pub use connections::{Connections, IDLE_LIMIT, Session, commit, in_time};
pub use driver::{Database, Dialect, is_in_transaction, script};
pub use error::{failed, is_bad_value, is_lock_conflict, retry_lock_conflicts};
#[cfg(feature = "postgres")]
pub use postgres::PostgresUrl;
pub use schema::Schema;
pub use statement::{Row, Statement, Value, millis};
