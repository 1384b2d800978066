//! A durable queue in a SQL database, which several processes can share.
//!
//! `sqlite://FILE` needs the `sqlite` feature, and `postgres://USER:PASSWORD@HOST:PORT/DATABASE` the
//! `postgres` feature. `docs/brokers.md` lists the options.
#![cfg(any(feature = "postgres", feature = "sqlite"))]

mod archive;
mod database;
mod dead_letters;
#[cfg(feature = "postgres")]
mod postgres;
mod records;
#[cfg(feature = "sqlite")]
mod sqlite;
mod statement;
mod subscription;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use ferrybus_core::adapter::{
    Adapter, Archive, BrokerUrl, Capabilities, Counts, DeadLetterStore, GroupRecords, Names,
    Provision, Sender, Subscribe, Subscription, async_trait, errors,
};
use ferrybus_core::{Message, Result, Topic};
use tokio::sync::Notify;

use crate::database::{Database, Queue};
use crate::statement::{Statement, Value};

/// The SQL adapter. Clones share its connections.
#[derive(Clone)]
pub struct Sql {
    database: Arc<dyn Database>,
    /// Wakes this process's consumers, which would otherwise wait for their next poll.
    changed: Arc<Notify>,
    names: Names,
    provision: Provision,
    lease: Duration,
}

impl Sql {
    /// Opens the database, and creates or upgrades its tables unless the URL says `provision=false`.
    pub async fn connect(url: &str) -> Result<Self> {
        let mut url = BrokerUrl::parse_for(&["sqlite", "postgres", "postgresql"], url)?;
        let lease =
            url.take_duration("lease", Duration::from_secs(1)..=Duration::from_secs(3600))?;
        let database: Arc<dyn Database> = match url.scheme() {
            #[cfg(feature = "sqlite")]
            "sqlite" => Arc::new(sqlite::Sqlite::open(&url).await?),
            #[cfg(feature = "postgres")]
            "postgres" | "postgresql" => Arc::new(postgres::Postgres::open(&mut url).await?),
            other => return Err(errors::bad_url(format_args!("this build lacks `{other}://`"))),
        };
        Ok(Self {
            database,
            changed: Arc::default(),
            names: url.names(),
            provision: url.provision(),
            lease: lease.unwrap_or(Duration::from_secs(10)),
        })
    }

    async fn queue(&self, topic: &str, group: &str) -> Result<Queue> {
        self.database
            .find_queue(&self.names.plain(topic), group)
            .await?
            .ok_or_else(|| errors::missing_group(topic, group))
    }
}

impl fmt::Debug for Sql {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sql").field("system", &self.database.system()).finish_non_exhaustive()
    }
}

#[async_trait]
impl Adapter for Sql {
    fn capabilities(&self) -> Capabilities {
        let mut capabilities = Capabilities::new(self.database.system());
        capabilities.max_message_bytes = 16 << 20;
        capabilities.max_batch_bytes = 4 << 20;
        capabilities.sends_in_flight = self.database.writers();
        capabilities.counts_deliveries = true;
        capabilities.lease = Some(self.lease);
        capabilities
    }

    fn provision(&self) -> Provision {
        self.provision
    }

    async fn provision_topic(&self, topic: &Topic, mode: Provision) -> Result<()> {
        let name = self.names.plain(topic.name());
        let mut ordered = self.database.is_ordered(&name).await?;
        if ordered.is_none() && mode == Provision::Create {
            self.database.create_topic(&name, topic.is_ordered()).await?;
            ordered = self.database.is_ordered(&name).await?;
        }
        match ordered {
            None => Err(errors::missing_topic(topic.name())),
            Some(ordered) if ordered != topic.is_ordered() => Err(errors::order_mismatch(topic)),
            Some(_) => Ok(()),
        }
    }

    async fn provision_group(&self, topic: &Topic, group: &str, mode: Provision) -> Result<()> {
        if mode == Provision::Create {
            self.database.create_queue(&self.names.plain(topic.name()), group).await?;
        }
        self.queue(topic.name(), group).await.map(drop)
    }

    async fn delete_group(&self, topic: &Topic, group: &str) -> Result<()> {
        self.database.delete_queue(&self.names.plain(topic.name()), group).await
    }

    async fn delete_topic(&self, topic: &Topic) -> Result<()> {
        let name = self.names.plain(topic.name());
        if self.names.is_alias(&name) { Ok(()) } else { self.database.delete_topic(&name).await }
    }

    async fn sender(&self, topic: &Topic) -> Result<Box<dyn Sender>> {
        Ok(Box::new(TopicSender { sql: self.clone(), topic: topic.clone() }))
    }

    async fn subscribe(&self, request: Subscribe) -> Result<Box<dyn Subscription>> {
        Ok(Box::new(subscription::Instance::join(self.clone(), request).await?))
    }

    fn records(&self, topic: &str, group: &str) -> Option<Box<dyn GroupRecords>> {
        let (topic, group) = (topic.to_owned(), group.to_owned());
        Some(Box::new(records::Records { sql: self.clone(), topic, group }))
    }

    async fn groups(&self) -> Result<Vec<(String, String)>> {
        let all = Statement::new("SELECT id, group_name || ' ' || topic FROM ferrybus_queues");
        let ours = |(_, both): &(i64, String)| {
            both.split_once(' ').and_then(|(group, topic)| self.names.group_on(topic, group))
        };
        Ok(self.database.pairs(all).await?.iter().filter_map(ours).collect())
    }

    async fn counts(&self, topic: &str, group: &str) -> Result<Counts> {
        let queue = self.queue(topic, group).await?.id;
        // Each half has an index of its own.
        let count = |start| Statement::new(start).value(Value::Number(queue));
        let free =
            count("SELECT count(*), '' FROM ferrybus_messages WHERE owner IS NULL AND queue = ");
        let held = count(
            "SELECT count(*), '' FROM ferrybus_messages WHERE owner IS NOT NULL AND queue = ",
        );
        let dead = count("SELECT count(*), '' FROM ferrybus_dead_letters WHERE queue = ");
        let number =
            async |statement| self.database.pairs(statement).await.map(|rows| rows[0].0 as u64);
        Ok(Counts::new(number(free).await? + number(held).await?, number(dead).await?))
    }

    async fn dead_letters(&self, topic: &str, group: &str) -> Result<Arc<dyn DeadLetterStore>> {
        let queue = self.queue(topic, group).await?;
        let (topic, group) = (topic.to_owned(), group.to_owned());
        Ok(Arc::new(dead_letters::Store { sql: self.clone(), topic, group, queue }))
    }

    fn archive(&self) -> Option<&dyn Archive> {
        Some(self)
    }

    async fn ping(&self) -> Result<()> {
        self.database.is_ordered("").await.map(drop)
    }

    async fn close(&self) {
        self.database.close().await;
    }
}

struct TopicSender {
    sql: Sql,
    topic: Topic,
}

#[async_trait]
impl Sender for TopicSender {
    async fn send(&self, batch: &[Message]) -> Vec<Result<()>> {
        let Self { sql, topic } = self;
        let result = match sql.database.publish(&sql.names.plain(topic.name()), batch).await {
            Ok(false) if !topic.allows_no_group() => Err(errors::no_group(topic.name())),
            stored => stored.map(drop),
        };
        sql.changed.notify_waiters();
        vec![result; batch.len()]
    }
}
