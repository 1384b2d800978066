//! Connecting to PostgreSQL, and its schema.

mod pool;
mod queries;

use std::num::NonZeroU16;

use ferrybus_core::adapter::{BrokerUrl, Provision, errors};
use ferrybus_core::{Error, ErrorKind, Result};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use sqlx::postgres::PgConnectOptions;
use sqlx::{ConnectOptions, PgConnection, query_scalar, raw_sql};

use self::pool::{Borrowed, Pool, in_time};
use crate::database::{Part, if_possible, pending};

const BROKER: Part = Part { name: "broker", migrations: &[include_str!("schema-1.sql")] };
const RECORDS: Part = Part { name: "records", migrations: &[include_str!("records-1.sql")] };
/// The options that mean what they mean to libpq.
const NATIVE_OPTIONS: [&str; 7] =
    ["sslmode", "sslrootcert", "sslcert", "sslkey", "application_name", "options", "host"];

pub(crate) struct Postgres {
    pool: Pool,
}

impl Postgres {
    pub async fn open(url: &mut BrokerUrl) -> Result<Self> {
        let mut native = url.without_options()? + "?application_name=ferrybus";
        for name in NATIVE_OPTIONS {
            if let Some(value) = url.take::<String>(name)? {
                native += &format!("&{name}={}", utf8_percent_encode(&value, NON_ALPHANUMERIC));
            }
        }
        // libpq would verify the server then, and sqlx would not.
        if native.contains("&sslrootcert=") && !native.contains("&sslmode=verify") {
            return Err(errors::bad_url("`sslrootcert` needs `sslmode=verify-full`"));
        }
        let size = url.take::<NonZeroU16>("max_connections")?.map_or(8, NonZeroU16::get);
        url.finish()?;
        let options: PgConnectOptions = native.parse().map_err(errors::bad_url)?;
        let pool = Pool::new(options.disable_statement_logging(), size.into());
        let upgrade = async |part| {
            let Borrowed { mut connection, doubt } = pool.borrow().await?;
            migrate(&mut connection, part, url.provision()).await?;
            doubt.give_back(connection);
            Ok(())
        };
        upgrade(BROKER).await?;
        if_possible(upgrade(RECORDS).await)?;
        Ok(Self { pool })
    }
}

/// After an error the connection is dropped, which rolls back.
async fn migrate(connection: &mut PgConnection, part: Part, mode: Provision) -> Result<()> {
    let Part { name, migrations } = part;
    if pending(migrations, schema_version(connection, name).await?, mode)?.is_empty() {
        return Ok(());
    }
    // The lock's number is `ferrybus` in ASCII.
    let begin = "BEGIN; SELECT pg_advisory_xact_lock(7378429400504759667);
        CREATE TABLE IF NOT EXISTS ferrybus_schema (part text PRIMARY KEY, version integer NOT NULL)";
    in_time(raw_sql(begin).execute(&mut *connection)).await?;
    for migration in pending(migrations, schema_version(connection, name).await?, mode)? {
        in_time(raw_sql(*migration).execute(&mut *connection)).await?;
    }
    let record = "INSERT INTO ferrybus_schema VALUES ($1, $2)
                  ON CONFLICT (part) DO UPDATE SET version = excluded.version";
    in_time(sqlx::query(record).bind(name).bind(migrations.len() as i32).execute(&mut *connection))
        .await?;
    in_time(raw_sql("COMMIT").execute(connection)).await.map(drop)
}

async fn schema_version(connection: &mut PgConnection, part: &str) -> Result<usize> {
    let table = query_scalar::<_, bool>("SELECT to_regclass('ferrybus_schema') IS NOT NULL");
    if !in_time(table.fetch_one(&mut *connection)).await? {
        return Ok(0);
    }
    let version =
        query_scalar::<_, i32>("SELECT version FROM ferrybus_schema WHERE part = $1").bind(part);
    Ok(in_time(version.fetch_optional(connection)).await?.unwrap_or(0) as usize)
}

fn failed(cause: sqlx::Error) -> Error {
    let Some(refusal) = cause.as_database_error() else {
        let kind = match cause {
            sqlx::Error::Io(_)
                if ["certificate", "unknownca"]
                    .iter()
                    .any(|word| cause.to_string().to_lowercase().contains(word)) =>
            {
                ErrorKind::Denied
            }
            sqlx::Error::Io(_) | sqlx::Error::Protocol(_) => ErrorKind::Unavailable,
            sqlx::Error::Configuration(_) | sqlx::Error::Tls(_) => ErrorKind::Config,
            _ => ErrorKind::Other,
        };
        return Error::new(kind, format!("PostgreSQL: {cause}"));
    };
    let code = refusal.code().unwrap_or_default();
    let kind = match (code.get(..2).unwrap_or_default(), &*code) {
        // Connection, deadlock, resources, lock, shutdown, I/O; and a standby, as during a failover.
        ("08" | "40" | "53" | "55" | "57" | "58", _) | (_, "25006") => ErrorKind::Unavailable,
        ("28", _) | (_, "42501") => ErrorKind::Denied,
        // No such database or schema.
        ("3D" | "3F", _) => ErrorKind::Config,
        _ => ErrorKind::Other,
    };
    Error::new(kind, format!("PostgreSQL: {}", refusal.message()))
}
