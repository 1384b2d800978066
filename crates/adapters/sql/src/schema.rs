//! The broker's tables.

use ferrybus_core::adapter::Provision;
use ferrybus_core::{Error, ErrorKind, Result};
use ferrybus_database::{Connections, Database, Schema};

const BROKER: Schema = Schema::new(
    "broker",
    &[[include_str!("postgres/schema-1.sql"), include_str!("sqlite/schema-1.sql")]],
);
const RECORDS: Schema = Schema::new(
    "records",
    &[[include_str!("postgres/records-1.sql"), include_str!("sqlite/records-1.sql")]],
);

pub(crate) fn missing_tables() -> Error {
    let advice = "connect once without `provision=false`";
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
    prepare_part(connections, &BROKER, mode).await?;
    // The broker works without the records' table. Consumers say what they then do.
    prepare_optional(connections, &RECORDS, mode).await.map(drop)
}

/// Returns whether the part is there. It has a version of its own, so an instance of an earlier
/// release can still connect.
pub(crate) async fn prepare_optional<DB: Database>(
    connections: &Connections<DB>,
    part: &'static Schema,
    mode: Provision,
) -> Result<bool> {
    match prepare_part(connections, part, mode).await {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Denied) => Ok(false),
        prepared => prepared.map(|()| true),
    }
}

async fn prepare_part<DB: Database>(
    connections: &Connections<DB>,
    part: &'static Schema,
    mode: Provision,
) -> Result<()> {
    match mode {
        Provision::Create => connections.migrate(part).await,
        _ => connections.has(part).await?.then_some(()).ok_or_else(missing_tables),
    }
}
