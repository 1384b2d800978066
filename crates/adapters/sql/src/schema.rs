//! The broker's tables.

use ferrybus_core::adapter::Provision;
use ferrybus_core::{Error, ErrorKind, Result};
use ferrybus_database::{Connections, Database, Schema};

/// The broker's tables, and those of the archive.
const SCHEMA: Schema = Schema::new(
    "broker",
    &[
        [include_str!("postgres/schema-1.sql"), include_str!("sqlite/schema-1.sql")],
        [
            concat!(
                include_str!("postgres/schema-2/tables.sql"),
                include_str!("postgres/schema-2/log.sql"),
                include_str!("postgres/schema-2/claims.sql"),
                include_str!("postgres/schema-2/segments.sql"),
                include_str!("postgres/schema-2/upgrade.sql"),
            ),
            include_str!("sqlite/schema-2.sql"),
        ],
    ],
);

pub(crate) fn missing_tables() -> Error {
    let advice = "run `ferrybus provision`, or connect once without `provision=false`";
    Error::new(
        ErrorKind::NotFound,
        format!("the ferrybus tables are missing or out of date; {advice}"),
    )
}

/// Creates or upgrades the tables, or only checks them.
pub(crate) async fn prepare<DB: Database>(
    connections: &Connections<DB>,
    mode: Provision,
) -> Result<()> {
    match mode {
        Provision::Create => connections.migrate(&SCHEMA).await,
        _ => connections.has(&SCHEMA).await?.then_some(()).ok_or_else(missing_tables),
    }
}
