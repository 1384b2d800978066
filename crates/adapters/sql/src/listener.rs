//! A temporary subscription: a queue that lasts as long as the lease of its one instance.

use ferrybus_core::adapter::{Demand, Listener, Receipt, async_trait, errors};
use ferrybus_core::{Message, Result, Topic};
use tokio::time::{Instant, timeout};

use crate::client::Sql;
use crate::database::{Member, Queue, Renewal, lease_ran_out};
use crate::fetcher::{FIRST_POLL, Fetcher, SLOWEST_POLL};
use crate::{cleaner, temporary};

const BATCH_MESSAGES: usize = 256;
const BATCH_BYTES: usize = 4 << 20;

pub(crate) struct SqlListener {
    sql: Sql,
    topic: Topic,
    group: String,
    member: Member,
    queue: Queue,
    fetcher: Fetcher,
    renewed_at: Instant,
    _cleaner: cleaner::Running,
}

fn demand() -> Demand {
    Demand::new(BATCH_MESSAGES, BATCH_BYTES)
}

impl SqlListener {
    pub async fn open(sql: Sql, topic: &Topic) -> Result<Self> {
        let (group, renewed_at) = (temporary::new_group(), Instant::now());
        // The instance comes first, since a queue that has none is swept away.
        let member = sql.database.join(&group, sql.lease).await?;
        sql.database.create_queue(&sql.names.plain(topic.name()), &group).await?;
        Ok(Self {
            queue: sql.queue(topic.name(), &group).await?,
            fetcher: Fetcher::new(sql.database.clone(), member, demand()),
            _cleaner: sql.cleaner.start(&sql.database),
            topic: topic.clone(),
            sql,
            group,
            member,
            renewed_at,
        })
    }

    async fn renew_if_due(&mut self) -> Result<()> {
        let Self { sql, topic, group, member, .. } = self;
        if self.renewed_at.elapsed() < sql.lease / 4 {
            return Ok(());
        }
        self.renewed_at = Instant::now();
        if let Renewal::Expired = sql.database.renew(member.id, sql.lease).await? {
            return Err(lease_ran_out());
        }
        let queue = sql.database.find_queue(&sql.names.plain(topic.name()), group).await?;
        queue.map(drop).ok_or_else(|| errors::listener_deleted(topic.name()))
    }

    async fn take(&self) -> Result<Vec<Message>> {
        let claim = self.fetcher.fetch(self.queue, demand(), Vec::new()).await?;
        let places = 0..claim.positions.len() as u64;
        let receipts = Vec::from_iter(places.map(|place| Receipt::new(claim.id as u64, place)));
        if !receipts.is_empty() && !self.sql.database.acknowledge(self.member.id, &receipts).await?
        {
            return Err(lease_ran_out());
        }
        let messages: Option<Vec<Message>> = claim.messages.into_iter().collect();
        messages.ok_or_else(|| errors::listener_deleted(self.topic.name()))
    }
}

#[async_trait]
impl Listener for SqlListener {
    async fn receive(&mut self) -> Result<Vec<Message>> {
        let (changes, mut poll) = (self.sql.changed.clone(), FIRST_POLL);
        loop {
            self.renew_if_due().await?;
            let changed = changes.notified();
            let messages = self.take().await?;
            if !messages.is_empty() {
                return Ok(messages);
            }
            let _ = timeout(poll, changed).await;
            poll = (poll * 2).min(SLOWEST_POLL);
        }
    }

    async fn close(&mut self) {
        // If these fail, the lease runs out instead.
        let Self { sql, topic, group, member, .. } = self;
        let _ = sql.database.delete_queue(&sql.names.plain(topic.name()), group).await;
        let _ = sql.database.leave(member.id).await;
    }
}
