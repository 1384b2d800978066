//! What the extension traits work on. No other crate can name this trait, so it also seals them.

use ferrybus_database::Database;
use sqlx::Transaction;
use sqlx::pool::PoolConnection;

pub trait AsConnection {
    type DB: Database;

    fn as_connection(&mut self) -> &mut <Self::DB as sqlx::Database>::Connection;
}

macro_rules! as_connection {
    ([$($generics:tt)*] $type:ty, $database:ty) => {
        impl<$($generics)*> AsConnection for $type {
            type DB = $database;

            fn as_connection(&mut self) -> &mut <$database as sqlx::Database>::Connection {
                self
            }
        }
    };
}

as_connection!([DB: Database] Transaction<'_, DB>, DB);
as_connection!([DB: Database] PoolConnection<DB>, DB);
as_connection!([] sqlx::AnyConnection, sqlx::Any);
#[cfg(feature = "postgres")]
as_connection!([] sqlx::PgConnection, sqlx::Postgres);
#[cfg(feature = "sqlite")]
as_connection!([] sqlx::SqliteConnection, sqlx::Sqlite);
