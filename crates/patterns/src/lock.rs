use ferrybus_core::Result;
use ferrybus_database::{Database, Dialect, Statement};

/// Takes SQLite's write lock with a statement that changes no row. In a plain transaction, a write
/// that follows a read would fail at once if another connection were writing.
pub(crate) async fn lock_for_writing<DB: Database>(
    connection: &mut DB::Connection,
    empty_update: &'static str,
) -> Result<()> {
    if DB::dialect(connection) == Dialect::Sqlite {
        Statement::new(empty_update).on::<DB>(connection).await?;
    }
    Ok(())
}
