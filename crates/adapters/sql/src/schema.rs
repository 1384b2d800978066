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

const ADVICE: &str =
    "run `ferrybus provision TOPIC --group GROUP`, or connect once without `provision=false`";

pub(crate) fn missing_tables() -> Error {
    Error::new(ErrorKind::NotFound, format!("the ferrybus tables are missing; {ADVICE}"))
}

/// Creates or upgrades the tables, or only checks them.
pub(crate) async fn prepare<DB: Database>(
    connections: &Connections<DB>,
    mode: Provision,
) -> Result<()> {
    if mode == Provision::Create {
        return connections.migrate(&SCHEMA).await;
    }
    let version = match connections.version_of(&SCHEMA).await? {
        0 => return Err(missing_tables()),
        version if version == SCHEMA.latest_version() => return Ok(()),
        version => version,
    };
    let text = format!(
        "the ferrybus tables are at version {version}, and must be upgraded; stop the older instances, then {ADVICE}"
    );
    Err(Error::new(ErrorKind::Config, text))
}
