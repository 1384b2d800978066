//! `ferrybus migrate`

use std::io::{self, Write};

use anyhow::Result;
use clap::Args;
use clap::builder::PossibleValuesParser;
use ferrybus::database::{Dialect, Schema};
use ferrybus::{eventstore, idempotency, inbox, outbox, saga, schedule};

use crate::database::DatabaseUrl;

const SCHEMAS: [Schema; 7] = [
    outbox::SCHEMA,
    inbox::SCHEMA,
    idempotency::SCHEMA,
    schedule::SCHEMA,
    saga::SCHEMA,
    eventstore::SCHEMA,
    eventstore::KEYS_SCHEMA,
];

#[derive(Args)]
pub struct Options {
    /// Which tables; without it, all
    #[arg(value_parser = PossibleValuesParser::new(SCHEMAS.map(|schema| schema.name())))]
    parts: Vec<String>,
    #[command(flatten)]
    database: DatabaseUrl,
    /// Print the SQL, and change nothing
    #[arg(long, value_name = "DIALECT", value_parser = ["postgres", "sqlite"])]
    print: Option<String>,
    /// With --print: the version that the tables are at
    #[arg(long, value_name = "VERSION", default_value_t = 0, requires = "print")]
    after: usize,
}

pub async fn run(Options { parts, database, print, after }: Options) -> Result<()> {
    let chosen = SCHEMAS
        .iter()
        .filter(|schema| parts.is_empty() || parts.iter().any(|part| part == schema.name()));
    if let Some(name) = print {
        let dialect = if name == "sqlite" { Dialect::Sqlite } else { Dialect::Postgres };
        return Ok(write!(
            io::stdout(),
            "{}",
            Vec::from_iter(chosen.map(|schema| schema.sql(dialect, after))).join("\n")
        )?);
    }
    let pool = ferrybus::database::connect(database.get()?).await?;
    for schema in chosen.clone() {
        schema.migrate(&pool).await?;
    }
    pool.close().await;
    // A reader that stops early, as `head` does, must not stop the migration.
    for schema in chosen {
        writeln!(io::stdout(), "the {} tables are up to date", schema.name())?;
    }
    Ok(())
}
