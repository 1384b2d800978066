//! The application's database, where the patterns keep their tables.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use clap::Args;
use ferrybus::database::Schema;
use ferrybus::sqlx::AnyPool;
use percent_encoding::percent_decode_str;

use crate::connect::check_feature;

/// Connecting would create it, and a mistyped name would look like an empty database.
fn is_missing_file(url: &str) -> bool {
    let path = url.strip_prefix("sqlite://").and_then(|rest| rest.split('?').next());
    path.is_some_and(|path| !Path::new(&*percent_decode_str(path).decode_utf8_lossy()).exists())
}

#[derive(Args)]
pub struct DatabaseUrl {
    /// The application's database: postgres://... or sqlite://FILE
    #[arg(long, global = true, value_name = "URL")]
    #[arg(env = "FERRYBUS_DATABASE", hide_env_values = true)]
    database: Option<String>,
}

impl DatabaseUrl {
    pub fn is_given(&self) -> bool {
        self.database.is_some()
    }

    pub fn get(&self) -> Result<&str> {
        let url = self.database.as_deref();
        let url = url.context("name the database with --database or FERRYBUS_DATABASE")?;
        check_feature(url).map(|()| url)
    }

    pub async fn existing(&self) -> Result<AnyPool> {
        let url = self.get()?;
        ensure!(
            !is_missing_file(url),
            "there is no database at {url}; `ferrybus migrate` makes one"
        );
        Ok(ferrybus::database::connect(url).await?)
    }

    /// A look must not create or upgrade tables.
    pub async fn having(&self, schemas: &[Schema]) -> Result<AnyPool> {
        let pool = self.existing().await?;
        for schema in schemas {
            ensure!(
                schema.is_current(&pool).await?,
                "that database has no {} tables, or older ones; see `ferrybus migrate`",
                schema.name()
            );
        }
        Ok(pool)
    }
}
