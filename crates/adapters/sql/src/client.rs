//! The adapter's handle, which everything that talks to the broker holds.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

use ferrybus_core::Result;
use ferrybus_core::adapter::{BrokerUrl, Names, Provision, errors};
use tokio::sync::Notify;

use crate::cleaner::Cleaner;
use crate::database::{Database, Queue};

/// The SQL adapter. Clones share its connections.
#[derive(Clone)]
pub struct Sql {
    pub(crate) database: Arc<dyn Database>,
    /// Wakes this process's consumers, which would otherwise wait for their next poll.
    pub(crate) changed: Arc<Notify>,
    /// How many ordered sends were dropped, and may still be running on the server.
    pub(crate) abandoned_sends: Arc<AtomicUsize>,
    pub(crate) cleaner: Arc<Cleaner>,
    pub(crate) broker_name: Arc<str>,
    pub(crate) names: Names,
    pub(crate) provision: Provision,
    pub(crate) lease: Duration,
}

impl Sql {
    /// Opens the database, and creates or upgrades its tables unless the URL says `provision=false`.
    pub async fn connect(url: &str) -> Result<Self> {
        let mut url = BrokerUrl::parse_for(&["sqlite", "postgres", "postgresql"], url)?;
        let lease =
            url.take_duration("lease", Duration::from_secs(1)..=Duration::from_secs(3600))?;
        let database: Arc<dyn Database> = match url.scheme() {
            #[cfg(feature = "sqlite")]
            "sqlite" => Arc::new(crate::sqlite::Sqlite::open(&url).await?),
            #[cfg(feature = "postgres")]
            "postgres" | "postgresql" => Arc::new(crate::postgres::Postgres::open(&mut url).await?),
            other => return Err(errors::bad_url(format_args!("this build lacks `{other}://`"))),
        };
        Ok(Self {
            database,
            changed: Arc::default(),
            abandoned_sends: Arc::default(),
            cleaner: Arc::default(),
            broker_name: url.broker_name().into(),
            names: url.names(),
            provision: url.provision(),
            lease: lease.unwrap_or(Duration::from_secs(10)),
        })
    }

    pub(crate) fn system(&self) -> &'static str {
        self.database.dialect().pick("postgresql", "sqlite")
    }

    pub(crate) async fn queue(&self, topic: &str, group: &str) -> Result<Queue> {
        self.database
            .find_queue(&self.names.plain(topic), group)
            .await?
            .ok_or_else(|| errors::missing_group(topic, group))
    }
}

impl fmt::Debug for Sql {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sql").field("system", &self.system()).finish_non_exhaustive()
    }
}
