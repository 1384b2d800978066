//! Claims messages and reads them, ahead of a quick consumer.

use std::sync::Arc;
use std::time::Duration;

use ferrybus_core::adapter::Demand;
use ferrybus_core::{Error, ErrorKind, Result};
use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;

use crate::database::{Claim, Database, Member, Queue};

/// The pause after a claim that found nothing doubles from the first to the second.
pub(crate) const FIRST_POLL: Duration = Duration::from_millis(5);
pub(crate) const SLOWEST_POLL: Duration = Duration::from_millis(100);
/// A claim's row is read whole whenever a part of it is settled.
const LARGEST_CLAIM: usize = 2048;
/// An answer is in memory three times while it is read.
const LARGEST_CLAIM_BYTES: usize = 4 << 20;
/// A consumer asks for so many only if it handles thousands a second.
const QUICK: usize = 512;

type Ahead = (i64, AbortOnDropHandle<Result<Claim>>);

pub(crate) struct Fetcher {
    database: Arc<dyn Database>,
    member: Member,
    /// What one claim ahead may take.
    room: Demand,
    /// That claim, with its queue's id.
    ahead: Mutex<Option<Ahead>>,
}

impl Fetcher {
    pub fn new(database: Arc<dyn Database>, member: Member, prefetch: Demand) -> Self {
        // The last claim may still be waiting for the consumer when the next one comes.
        let room = Demand::new(prefetch.messages, prefetch.bytes.div_ceil(2));
        Self { database, member, room, ahead: Mutex::default() }
    }

    /// Returns a claim with its messages. One that was made ahead may exceed the demand.
    pub async fn fetch(&self, queue: Queue, demand: Demand, blocked: Vec<i64>) -> Result<Claim> {
        let ahead = self.ahead.lock().take_if(|ahead| ahead.0 == queue.id);
        let claim = match ahead {
            Some((_, task)) => {
                task.await.map_err(|it| Error::new(ErrorKind::Other, it.to_string()))?
            }
            None => self.claim(queue, demand, blocked).await,
        }?;
        // The database then works while the handlers do. On an ordered queue, a key could become blocked meanwhile.
        if !queue.ordered && demand.messages.min(claim.positions.len()) >= QUICK {
            let next = || tokio::spawn(self.claim(queue, self.room, Vec::new()));
            self.ahead.lock().get_or_insert_with(|| (queue.id, AbortOnDropHandle::new(next())));
        }
        Ok(claim)
    }

    fn claim(
        &self,
        queue: Queue,
        demand: Demand,
        blocked: Vec<i64>,
    ) -> impl Future<Output = Result<Claim>> + use<> {
        let (database, member) = (self.database.clone(), self.member);
        let demand =
            Demand::new(demand.messages.min(LARGEST_CLAIM), demand.bytes.min(LARGEST_CLAIM_BYTES));
        async move {
            let mut claim = database.claim(member, queue, demand, &blocked).await?;
            if claim.messages.len() < claim.positions.len() {
                claim.messages = database.messages(queue, &claim.positions).await?;
            }
            Ok(claim)
        }
    }
}
