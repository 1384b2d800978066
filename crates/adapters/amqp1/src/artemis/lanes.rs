//! The queues of a group on an ordered topic.
//!
//! Artemis hands a message group to another consumer before the last one's messages are back in the
//! queue, which reorders them. For an exclusive queue it waits. So the keys are spread over several of those.

use ferrybus_adapter_kit::{Envelope, QueueSender};
use ferrybus_core::adapter::{async_trait, stable_hash};
use ferrybus_core::{Message, Result};
use futures_util::future::join_all;

use crate::outlet::Out;

/// The property that the lanes filter on.
pub(crate) const BUCKET: &str = "ferrybus_bucket";
const BUCKETS: usize = 1024;
pub(super) const LANES: usize = 16;

pub(crate) fn bucket(message: &Message) -> u16 {
    (stable_hash(message.key().into_iter().flatten()) % BUCKETS as u64) as u16
}

/// The first lane also takes the messages of other clients, which have no bucket.
pub(super) fn filter(lane: usize) -> String {
    let (from, until) = (lane * BUCKETS / LANES, (lane + 1) * BUCKETS / LANES);
    match lane {
        0 => format!("{BUCKET} IS NULL OR NOT ({BUCKET} >= {until} AND {BUCKET} < {BUCKETS})"),
        _ => format!("{BUCKET} >= {from} AND {BUCKET} < {until}"),
    }
}

/// Sends to one group. A lane drops what its filter does not match, so each message must go to its own.
pub(crate) struct Lanes(pub Vec<Out>);

#[async_trait]
impl QueueSender for Lanes {
    async fn put(&self, envelopes: &[Envelope]) -> Vec<Result<()>> {
        let mut places = vec![Vec::new(); self.0.len()];
        for (place, envelope) in envelopes.iter().enumerate() {
            places[usize::from(bucket(&envelope.message)) * self.0.len() / BUCKETS].push(place);
        }
        let used = self.0.iter().zip(places).filter(|(_, places)| !places.is_empty());
        let sends = used.map(|(lane, places)| async move {
            let own = Vec::from_iter(places.iter().map(|place| envelopes[*place].clone()));
            places.into_iter().zip(lane.put(&own).await)
        });
        let mut results = Vec::from_iter(join_all(sends).await.into_iter().flatten());
        results.sort_by_key(|(place, _)| *place);
        results.into_iter().map(|(_, result)| result).collect()
    }
}
