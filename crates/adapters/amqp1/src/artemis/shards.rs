//! The queues of a group on an ordered topic.
//!
//! Artemis hands a message group to another consumer before the last one's messages are back in the
//! queue, which reorders them. For an exclusive queue it waits. So the keys are spread over several of those.

use ferrybus_adapter_kit::{Envelope, QueueSender};
use ferrybus_core::Result;
use ferrybus_core::adapter::async_trait;
use futures_util::future::join_all;

use crate::link_sender::LinkSender;
use crate::wire::{BUCKET, BUCKETS, bucket};

pub(super) const SHARDS: usize = 16;

/// The first shard also takes the messages of other clients, which have no bucket.
pub(super) fn filter(shard: usize) -> String {
    let (from, until) = (shard * BUCKETS / SHARDS, (shard + 1) * BUCKETS / SHARDS);
    match shard {
        0 => format!("{BUCKET} IS NULL OR NOT ({BUCKET} >= {until} AND {BUCKET} < {BUCKETS})"),
        _ => format!("{BUCKET} >= {from} AND {BUCKET} < {until}"),
    }
}

/// Sends to one group. A shard drops what its filter does not match, so each message must go to its own.
pub(crate) struct ShardedSender(pub Vec<LinkSender>);

#[async_trait]
impl QueueSender for ShardedSender {
    async fn put(&self, envelopes: &[Envelope]) -> Vec<Result<()>> {
        let mut places = vec![Vec::new(); self.0.len()];
        for (place, envelope) in envelopes.iter().enumerate() {
            places[usize::from(bucket(&envelope.message)) * self.0.len() / BUCKETS].push(place);
        }
        let used = self.0.iter().zip(places).filter(|(_, places)| !places.is_empty());
        let sends = used.map(|(shard, places)| async move {
            let own = Vec::from_iter(places.iter().map(|place| envelopes[*place].clone()));
            places.into_iter().zip(shard.put(&own).await)
        });
        let mut results = Vec::from_iter(join_all(sends).await.into_iter().flatten());
        results.sort_by_key(|(place, _)| *place);
        results.into_iter().map(|(_, result)| result).collect()
    }
}
