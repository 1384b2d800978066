//! Connecting to PostgreSQL.

mod queries;

use std::sync::atomic::AtomicI64;
use std::time::Duration;

use ferrybus_core::Result;
use ferrybus_core::adapter::BrokerUrl;
use ferrybus_database::{Connections, PostgresUrl};
use sqlx::postgres::PgPoolOptions;

use crate::schema;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// A gateway on the way may have forgotten an older connection without a word.
const LONGEST_IDLE: Duration = Duration::from_secs(50);

pub(crate) struct Postgres {
    connections: Connections<sqlx::Postgres>,
    /// Ids rise, since released claims come back in their order. They start at random, since a
    /// sequence may repeat its last numbers after a crash or a failover.
    next_claim: AtomicI64,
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
        Ok(Self { connections, next_claim: fastrand::i64(1 << 61..1 << 62).into() })
    }
}
