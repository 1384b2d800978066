//! A durable queue in a SQL database, which several processes can share.
//!
//! `sqlite://FILE` needs the `sqlite` feature, and `postgres://USER:PASSWORD@HOST:PORT/DATABASE` the
//! `postgres` feature. `docs/brokers.md` lists the options.
#![cfg(any(feature = "postgres", feature = "sqlite"))]

mod archive;
mod batch;
mod cleaner;
mod client;
mod database;
mod dead_letters;
mod fetcher;
mod listener;
#[cfg(feature = "postgres")]
mod postgres;
mod records;
mod schema;
mod sender;
#[cfg(feature = "sqlite")]
mod sqlite;
mod subscription;
mod temporary;

use std::sync::Arc;

use ferrybus_core::adapter::{
    Adapter, Archive, Capabilities, Counts, DeadLetterStore, GroupRecords, Listener, Peeked,
    Provision, Sender, Subscribe, Subscription, async_trait, errors,
};
use ferrybus_core::{Result, Topic};
use ferrybus_database::{Dialect, Statement};

pub use crate::client::Sql;

#[async_trait]
impl Adapter for Sql {
    fn capabilities(&self) -> Capabilities {
        let mut capabilities = Capabilities::new(self.system());
        capabilities.max_message_bytes = 16 << 20;
        capabilities.max_batch_messages = batch::MAX_MESSAGES;
        capabilities.max_batch_bytes = 4 << 20;
        capabilities.sends_in_flight = self.database.writers();
        capabilities.counts_deliveries = true;
        capabilities.lease = Some(self.lease);
        capabilities
    }

    fn provision(&self) -> Provision {
        self.provision
    }

    fn broker_name(&self) -> Option<&str> {
        Some(&self.broker_name)
    }

    /// A role may have a search path of its own.
    async fn broker_detail(&self) -> Result<Option<String>> {
        if self.database.dialect() != Dialect::Postgres {
            return Ok(None);
        }
        let sql = "SELECT 'schema=' || CAST(relnamespace AS regnamespace) FROM pg_class
                   WHERE oid = to_regclass('ferrybus_queues')";
        self.database.read(Statement::new(sql)).await?.first().map(|row| row.string(0)).transpose()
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
        Ok(Box::new(sender::TopicSender::new(self.clone(), topic.clone())))
    }

    async fn subscribe(&self, request: Subscribe) -> Result<Box<dyn Subscription>> {
        Ok(Box::new(subscription::SqlSubscription::join(self.clone(), request).await?))
    }

    async fn listen(&self, topic: &Topic) -> Result<Box<dyn Listener>> {
        Ok(Box::new(listener::SqlListener::open(self.clone(), topic).await?))
    }

    fn records(&self, topic: &str, group: &str) -> Option<Box<dyn GroupRecords>> {
        let (topic, group) = (topic.to_owned(), group.to_owned());
        Some(Box::new(records::Records { sql: self.clone(), topic, group }))
    }

    async fn groups(&self) -> Result<Vec<(String, String)>> {
        let mut groups = Vec::new();
        let all = Statement::new("SELECT topic, group_name FROM ferrybus_queues");
        for row in self.database.read(all).await? {
            let group = self.names.group_on(&row.string(0)?, &row.string(1)?);
            groups.extend(group.filter(|(_, group)| !temporary::is_temporary(group)));
        }
        Ok(groups)
    }

    async fn counts(&self, topic: &str, group: &str) -> Result<Counts> {
        let queue = self.queue(topic, group).await?;
        let dead = Statement::new("SELECT count(*) FROM ferrybus_dead_letters WHERE queue = $1");
        let dead = self.database.read(dead.number(queue.id)).await?.remove(0).number(0)?;
        Ok(Counts::new(self.database.count_unfinished(queue).await? as u64, dead as u64))
    }

    async fn peek(&self, topic: &str, group: &str, max: usize) -> Result<Vec<Peeked>> {
        let queue = self.queue(topic, group).await?;
        let positions = self.database.first_unfinished(queue, max).await?;
        let messages = self.database.messages(queue, &positions).await?;
        Ok(messages.into_iter().flatten().map(|message| Peeked::new(message, None)).collect())
    }

    async fn instances(&self, _: &str, group: &str) -> Result<Option<u64>> {
        let sql = self.database.dialect().pick(
            "SELECT count(*) FROM ferrybus_instances WHERE group_name = $1 AND expires_at > now()",
            "SELECT count(*) FROM ferrybus_instances WHERE group_name = $1 AND expires_at > {now}",
        );
        let count = Statement::new(sql).text(&*self.names.plain(group));
        Ok(Some(self.database.read(count).await?.remove(0).number(0)? as u64))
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
