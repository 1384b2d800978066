//! Reading a group's dead letters, and taking them out.
//!
//! A queue cannot be browsed. A scan takes each dead letter without acknowledging it, which is also
//! its claim, and the ones that are left go back to their places when the scan ends.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use ferrybus_core::adapter::{DeadLetterScan, Resolution, async_trait, errors, fingerprint};
use ferrybus_core::{DeadLetter, FailureRecord, Order, Result, Topic};
use futures_util::future::try_join_all;
use lapin::Channel;
use lapin::options::{BasicAckOptions, BasicGetOptions, BasicNackOptions};

use crate::RabbitMq;
use crate::link::{Link, Publication, failed};
use crate::topology::{self, GroupQueues};
use crate::wire::{self, DEAD_LETTER, FAILURE};

pub(crate) struct Scan {
    link: Arc<Link>,
    topic: String,
    group: String,
    queues: GroupQueues,
    channel: Channel,
    unread: u32,
    /// How many have been read and not removed.
    held: u32,
    /// The delivery tags of the latest page. A write that was repeated leaves one id twice.
    page: HashMap<String, Vec<u64>>,
}

impl Scan {
    pub async fn begin(rabbit: &RabbitMq, topic: &str, group: &str) -> Result<Self> {
        let missing = || errors::missing_group(topic, group);
        let layout = topology::find_layout(rabbit, &Topic::new(topic, Order::PerKey))
            .await?
            .ok_or_else(missing)?;
        let queues = GroupQueues::new(&rabbit.names, topic, group, layout);
        let channel = rabbit.link.channel().await?;
        let unread = topology::depth(&channel, &queues.dead).await?.ok_or_else(missing)?;
        let (link, topic, group) = (rabbit.link.clone(), topic.to_owned(), group.to_owned());
        Ok(Self { link, topic, group, queues, channel, unread, held: 0, page: HashMap::new() })
    }

    async fn give_back(&self) -> Result<()> {
        if self.held > 0 {
            self.channel
                .basic_nack(0, BasicNackOptions { multiple: true, requeue: true })
                .await
                .map_err(failed)?;
        }
        // Nothing confirms that, but the next scan must not count the queue before they are back.
        for _ in 0..100 {
            if topology::depth(&self.channel, &self.queues.dead)
                .await?
                .is_none_or(|depth| depth >= self.held + self.unread)
            {
                break;
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        self.channel.close(200, "scanned".into()).await.map_err(failed)
    }
}

#[async_trait]
impl DeadLetterScan for Scan {
    async fn next_page(&mut self, max: usize) -> Result<Vec<DeadLetter>> {
        let mut letters = Vec::new();
        self.page.clear();
        while self.unread > 0 && letters.len() < max {
            let getting = self
                .channel
                .basic_get(self.queues.dead.as_str().into(), BasicGetOptions::default());
            let Some(found) = getting.await.map_err(failed)? else {
                self.unread = 0;
                break;
            };
            (self.unread, self.held) = (self.unread - 1, self.held + 1);
            let lapin::message::Delivery { delivery_tag, properties, data, .. } = found.delivery;
            let message = wire::read(&properties, data);
            let id = wire::own_text(&properties, DEAD_LETTER)
                .map_or_else(|| format!("{:016x}", fingerprint(&message)), str::to_owned);
            let tags = self.page.entry(id.clone()).or_default();
            tags.push(delivery_tag);
            if tags.len() == 1 {
                let failure =
                    FailureRecord::decode(wire::own(&properties, FAILURE).unwrap_or_default());
                letters.push(DeadLetter::restore(id, message, failure, &self.topic, &self.group));
            }
        }
        Ok(letters)
    }

    async fn resolve(&mut self, batch: &[Resolution]) -> Vec<Result<()>> {
        let claim = |entry: &Resolution| {
            self.page.remove(&entry.id).ok_or_else(|| errors::taken(&entry.id))
        };
        let mut claims: Vec<Result<Vec<u64>>> = batch.iter().map(claim).collect();
        let replays = batch
            .iter()
            .enumerate()
            .filter(|(index, _)| claims[*index].is_ok())
            .filter_map(|(index, entry)| {
                let message = entry.replay.as_ref()?;
                let queue = &self.queues.shards[self.queues.layout.shard(message)];
                Some((
                    index,
                    Publication::to_queue(queue, message.body(), wire::write(message, Vec::new())),
                ))
            });
        let (places, publications): (Vec<usize>, Vec<_>) = replays.unzip();
        for (index, result) in places.into_iter().zip(self.link.enqueue(publications).await) {
            if let Err(error) = result {
                claims[index] = Err(error);
            }
        }
        let removals = claims
            .iter()
            .flatten()
            .flatten()
            .map(|tag| self.channel.basic_ack(*tag, BasicAckOptions::default()));
        let removed = try_join_all(removals).await.map_err(failed);
        self.held -= removed.as_ref().map_or(0, Vec::len) as u32;
        claims
            .into_iter()
            .map(|claim| claim.and(removed.as_ref().map(drop).map_err(Clone::clone)))
            .collect()
    }

    async fn close(&mut self) {
        if let Err(error) = self.give_back().await {
            tracing::debug!(%error, "the dead letters go back with the channel");
        }
    }
}
