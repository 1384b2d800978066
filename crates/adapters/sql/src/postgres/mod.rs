//! Connecting to PostgreSQL.

mod queries;

use std::time::Duration;

use ferrybus_core::Result;
use ferrybus_core::adapter::BrokerUrl;
use ferrybus_database::{Connections, PostgresUrl, Schema};
use sqlx::postgres::PgPoolOptions;

use crate::schema;

const CLAIMS: Schema = Schema::new("claims", &[[include_str!("claims-1.sql"), ""]]);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// A gateway on the way may have forgotten an older connection without a word.
const LONGEST_IDLE: Duration = Duration::from_secs(50);

pub(crate) struct Postgres {
    connections: Connections<sqlx::Postgres>,
    /// Whether the database has the function for that. Without it, the runtime sets their messages aside.
    leaves_blocked_keys: bool,
}

impl Postgres {
    pub async fn open(url: &mut BrokerUrl) -> Result<Self> {
        let options = PgPoolOptions::new()
            .max_connections(8)
            .acquire_timeout(CONNECT_TIMEOUT)
            .idle_timeout(LONGEST_IDLE)
            .test_before_acquire(false)
            .before_acquire(|_, age| Box::pin(async move { Ok(age.idle_for < LONGEST_IDLE) }));
        let connections = PostgresUrl::take(url)?.open(options).await?;
        schema::prepare(&connections, url.provision()).await?;
        let leaves_blocked_keys =
            schema::prepare_optional(&connections, &CLAIMS, url.provision()).await?;
        Ok(Self { connections, leaves_blocked_keys })
    }
}
