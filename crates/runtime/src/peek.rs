//! Looking at the messages that wait for a group.

use std::time::Duration;

use ferrybus_core::adapter::{
    Delivery, Demand, Monitor, Peeked, Provision, Signal, Subscribe, Subscription,
};
use ferrybus_core::{Error, ErrorKind, Result, Topic};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::Bus;
use crate::groups::check_names;
use crate::support::within;

const MOST_PEEKED: usize = 1000;
/// A queue that delivers nothing for this long has no more for us.
const QUIET: Duration = Duration::from_millis(1500);
/// It is within every broker's lease, which is not renewed.
const LONGEST_HOLD: Duration = Duration::from_secs(8);

fn check_count(max: usize) -> Result<()> {
    match max {
        1..=MOST_PEEKED => Ok(()),
        _ => {
            Err(Error::new(ErrorKind::Config, format!("a peek shows 1 to {MOST_PEEKED} messages")))
        }
    }
}

impl Bus {
    /// Up to `max` of a group's unfinished messages, oldest first. It takes and hides none.
    ///
    /// # Errors
    /// - `Unsupported`: the broker cannot browse a queue. See [`peek_by_receiving`](Self::peek_by_receiving).
    /// - `NotFound`: the group does not exist on this topic.
    /// - `Config`: `max` is not from 1 to 1,000.
    pub async fn peek(&self, topic: &str, group: &str, max: usize) -> Result<Vec<Peeked>> {
        check_names(topic, group).and(check_count(max))?;
        within(self.timeout, self.shared.adapter.peek(topic, group, max)).await
    }

    /// Joins the group as an instance, receives up to `max` messages, and gives them back unhandled.
    ///
    /// That uses no attempt and keeps each key's order. But the broker counts it as a delivery, and
    /// it does not show the messages that running instances hold. On an ordered topic, SQS, Pub/Sub
    /// and Service Bus may deliver only the first messages of each key.
    ///
    /// # Errors
    /// `NotFound` if the group does not exist, and `Config` if `max` is not from 1 to 1,000.
    pub async fn peek_by_receiving(
        &self,
        topic: &Topic,
        group: &str,
        max: usize,
    ) -> Result<Vec<Peeked>> {
        check_count(max)?;
        self.prepare(topic, group, Provision::Verify).await?;
        let ready = CancellationToken::new();
        let on_ready = ready.clone();
        let monitor = Monitor::new(move |signal| {
            if matches!(signal, Signal::Ready) {
                on_ready.cancel();
            }
        });
        let mut request = Subscribe::new(group.to_owned(), vec![topic.clone()], max, monitor);
        request.concurrency = max;
        let subscription = within(self.timeout, self.shared.adapter.subscribe(request)).await?;
        let (mut peeked, mut receipts) = (Vec::new(), Vec::new());
        let receiving = async {
            while let wanted @ 1.. = max.saturating_sub(peeked.len())
                && let Some(deliveries) = next(&*subscription, wanted, &ready).await
            {
                for delivery in deliveries? {
                    receipts.push(delivery.receipt);
                    peeked.push(Peeked::new(delivery.message, None));
                }
            }
            Ok(())
        };
        let result: Result<()> = timeout(LONGEST_HOLD, receiving).await.unwrap_or(Ok(()));
        let closing = async {
            subscription.release(&receipts).await;
            subscription.close().await;
            Ok(())
        };
        within(self.timeout, closing).await.and(result)?;
        Ok(Peeked::oldest(peeked, max))
    }
}

async fn next(
    subscription: &dyn Subscription,
    wanted: usize,
    ready: &CancellationToken,
) -> Option<Result<Vec<Delivery>>> {
    tokio::select! {
        deliveries = subscription.receive(Demand::new(wanted, 32 << 20)) => Some(deliveries),
        () = async { ready.cancelled().await; sleep(QUIET).await } => None,
    }
}
