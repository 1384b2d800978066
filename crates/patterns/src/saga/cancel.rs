//! Cancelling an instance, which needs no definition.

use ferrybus_core::{Error, ErrorKind, Result};
use ferrybus_database::{Database, Statement};
use sqlx::Transaction;

use crate::id::check_id;
use crate::lock::lock_for_writing;
use crate::saga::instance::{BY_ID, Locked, from_json};
use crate::saga::machine::{Cancel, Input};
use crate::saga::shape;

pub(super) fn missing(saga: &str, id: &str) -> Error {
    Error::new(ErrorKind::NotFound, format!("saga {saga:?} has no instance {id:?}"))
}

/// Returns whether the instance ends undone. Once it is marked, it takes no step forward.
pub(super) async fn cancel<DB: Database>(
    tx: &mut Transaction<'_, DB>,
    saga: &str,
    id: &str,
    by: &str,
) -> Result<bool> {
    check_id("a saga", id)?;
    lock_for_writing::<DB>(tx, "UPDATE ferrybus_sagas SET entries = 0 WHERE false").await?;
    let found = Locked::find(tx, BY_ID, |statement| statement.text(saga).text(id)).await?;
    let mut instance = found.ok_or_else(|| missing(saga, id))?;
    if instance.machine.ends_undone() {
        return Ok(true);
    }
    let sql = "SELECT shape FROM ferrybus_saga_definitions WHERE name = $1 AND version = $2";
    let definition = Statement::new(sql).text(saga).number(i64::from(instance.version));
    let Some(row) = definition.on::<DB>(tx).await?.pop() else {
        return Err(Error::new(ErrorKind::Format, "the saga's definition is not on record"));
    };
    let stored = from_json(&row.string(0)?)?;
    if !instance.machine.forward_place().is_some_and(|place| shape::is_reversible(&stored, place)) {
        return Ok(false);
    }
    instance.machine.cancel = Cancel::Asked;
    instance.signal.get_or_insert(Input::Cancel);
    instance.remark(tx, "cancelled", &format!("by {by}")).await.map(|()| true)
}
