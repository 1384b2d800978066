//! Shares the shards among instances.
//!
//! A free shard goes to the consumer with the highest priority, and each instance deals out its
//! priorities at random. A shard then stays until its consumer leaves. So an instance that sees a
//! newcomer finishes what it holds, and attaches anew.

use std::sync::{Arc, Weak};
use std::time::Duration;

use fe2o3_amqp::types::definitions::Fields;
use fe2o3_amqp::types::messaging::Source;
use ferrybus_core::{ErrorKind, Result};
use futures_util::future::join_all;
use tokio::time::{Instant, sleep};

use crate::link_receiver::LinkReceiver;
use crate::queue::{AmqpQueue, lost};

const LOOK_EVERY: Duration = Duration::from_secs(3);
/// How long a shard gives nothing new, before the instance gives up on it for a while.
const MOST_PAUSE: Duration = Duration::from_secs(2);
const AFTER_GIVING_UP: Duration = Duration::from_secs(60);
/// How long a link takes nothing after its first message. While Artemis closes a broken connection,
/// that connection's unfinished writes can go to the shard's next link, ahead of earlier messages.
const SETTLING: Duration = Duration::from_millis(300);

struct Shard {
    address: String,
    priority: i32,
    link: Arc<LinkReceiver>,
}

impl Shard {
    async fn attach(queue: &AmqpQueue, address: String, priority: i32) -> Result<Self> {
        let properties = Fields::from_iter([("priority".into(), priority.into())]);
        let source = Source::builder().address(&address).build();
        let link = queue.add(queue.sender.peer.receiver(source, properties).await?, Some(SETTLING));
        Ok(Self { address, priority, link })
    }

    /// The new link asks for a message before the old one closes, so that it can win the shard back.
    async fn offer(&mut self, queue: &AmqpQueue) -> Result<()> {
        let new = Self::attach(queue, self.address.clone(), self.priority).await?;
        new.link.take(0, 1, None);
        queue.remove(&std::mem::replace(self, new).link).await;
        Ok(())
    }
}

pub(crate) async fn begin(queue: &Arc<AmqpQueue>) -> Result<()> {
    let addresses = queue.admin.shards(&queue.entity);
    let mut priorities = Vec::from_iter(0..addresses.len() as i32);
    fastrand::shuffle(&mut priorities);
    let attach = |(address, priority)| Shard::attach(queue, address, priority);
    let shards = join_all(addresses.into_iter().zip(priorities).map(attach)).await;
    let watching = watch(Arc::downgrade(queue), shards.into_iter().collect::<Result<_>>()?);
    tokio::spawn(queue.closing.clone().run_until_cancelled_owned(watching));
    Ok(())
}

async fn watch(queue: Weak<AmqpQueue>, mut shards: Vec<Shard>) -> Option<()> {
    // Instances that start together are newcomers to each other.
    let (mut known, mut pause) = (1, LOOK_EVERY);
    loop {
        sleep(std::mem::replace(&mut pause, LOOK_EVERY)).await;
        let queue = queue.upgrade()?;
        let consumers = match queue.admin.describe(&queue.entity).await {
            Ok(facts) => facts?.subscribers,
            Err(error) if error.kind() == ErrorKind::Denied => return None,
            Err(_) => continue,
        };
        match if consumers > known { offer_all(&queue, &mut shards).await } else { Ok(true) } {
            Ok(true) => known = consumers,
            Ok(false) => pause = AFTER_GIVING_UP,
            Err(error) => {
                queue.set_trouble(Some(lost(error)));
                return None;
            }
        }
    }
}

/// Says whether every shard emptied in time. They go one by one, so that the count of consumers on
/// the others stays true.
async fn offer_all(queue: &AmqpQueue, shards: &mut [Shard]) -> Result<bool> {
    let (deadline, mut left) = (Instant::now() + MOST_PAUSE, Vec::from_iter(shards));
    left.iter().for_each(|shard| shard.link.set_paused(true));
    loop {
        match left.iter().position(|shard| shard.link.in_flight() == 0) {
            Some(place) => left.swap_remove(place).offer(queue).await?,
            None if left.is_empty() || Instant::now() > deadline => break,
            None => sleep(Duration::from_millis(10)).await,
        }
    }
    left.iter().for_each(|shard| shard.link.set_paused(false));
    queue.wake();
    Ok(left.is_empty())
}
