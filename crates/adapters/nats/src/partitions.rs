//! The partitions of an ordered topic, each a pull consumer whose order is checked.
//!
//! The server redelivers in any order, and goes on past a delivery that was lost on its way. So a new
//! owner first puts what is unfinished in order, and gives the partition up at any surprise after that.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use ferrybus_adapter_kit::{
    Envelope, Partitions, Queue, QueueSender, ReceivedMessage, VersionedStore,
};
use ferrybus_core::adapter::async_trait;
use ferrybus_core::{ErrorKind, Result};
use tokio::sync::Mutex;

use crate::connection::failed;
use crate::queue::{Consumer, Position};
use crate::records::State;

pub(crate) struct GroupPartitions(pub Vec<Consumer>, pub State);

/// What must come next.
struct Cursor {
    last_delivery: u64,
    redeliveries: VecDeque<u64>,
    newest: u64,
}

impl Cursor {
    fn admit(&mut self, position: &Position) -> bool {
        let is_next = self
            .redeliveries
            .pop_front()
            .map_or(position.in_stream > self.newest, |next| position.in_stream == next);
        (self.last_delivery, self.newest) =
            (self.last_delivery + 1, self.newest.max(position.in_stream));
        is_next && position.in_consumer == self.last_delivery
    }
}

#[async_trait]
impl Partitions for GroupPartitions {
    fn count(&self) -> u16 {
        self.0.len() as u16
    }

    fn store(&self) -> &dyn VersionedStore {
        &self.1
    }

    /// Takes every unfinished message, and gives them back in order. Only their handles stay in memory.
    async fn open(&self, partition: u16) -> Result<Option<Arc<dyn Queue>>> {
        let consumer = self.0[usize::from(partition)].clone();
        let info = consumer.info().await?;
        let [unfinished, mut last_delivery, newest] = [
            &info["num_ack_pending"],
            &info["delivered"]["consumer_seq"],
            &info["delivered"]["stream_seq"],
        ]
        .map(|it| it.as_u64().unwrap_or(0));
        let (mut taken, mut is_whole) = (BTreeMap::new(), true);
        while is_whole && let missing @ 1.. = (unfinished as usize).saturating_sub(taken.len()) {
            // A new message, or none, means that an earlier owner's timeout has yet to end.
            let received = consumer.pull(missing.min(2 * taken.len() + 1), Duration::ZERO).await?;
            is_whole = !received.is_empty();
            for one in received {
                let position = Position::of(&one.handle);
                last_delivery += 1;
                is_whole &= position.in_stream <= newest && position.in_consumer == last_delivery;
                taken.insert(position.in_stream, one.handle);
            }
        }
        let (redeliveries, handles): (_, Vec<_>) = taken.into_iter().unzip();
        consumer
            .set_visibility(&handles, Duration::ZERO)
            .await
            .into_iter()
            .collect::<Result<()>>()?;
        let cursor = Mutex::new(Cursor { last_delivery, redeliveries, newest });
        Ok(is_whole.then(|| Arc::new(Partition(consumer, cursor)) as _))
    }
}

struct Partition(Consumer, Mutex<Cursor>);

#[async_trait]
impl QueueSender for Partition {
    async fn put(&self, envelopes: &[Envelope]) -> Vec<Result<()>> {
        self.0.put(envelopes).await
    }
}

#[async_trait]
impl Queue for Partition {
    fn fetch_limit(&self) -> usize {
        self.0.fetch_limit()
    }

    fn most_fetches(&self) -> usize {
        1
    }

    async fn fetch(
        &self,
        max: usize,
        timeout: Duration,
        wait: Duration,
    ) -> Result<Vec<ReceivedMessage>> {
        let (mut cursor, received) = (self.1.lock().await, self.0.fetch(max, timeout, wait).await?);
        if received.iter().all(|one| cursor.admit(&Position::of(&one.handle))) {
            return Ok(received);
        }
        self.set_visibility(
            &Vec::from_iter(received.into_iter().map(|one| one.handle)),
            Duration::ZERO,
        )
        .await;
        Err(failed(ErrorKind::Conflict, "a delivery was lost, or came out of turn"))
    }

    async fn set_visibility(&self, handles: &[String], timeout: Duration) -> Vec<Result<()>> {
        self.0.set_visibility(handles, timeout).await
    }

    async fn delete(&self, handles: &[String]) -> Vec<Result<()>> {
        self.0.delete(handles).await
    }
}
