//! pgmq, with its SQL installed from the crate. A consumer reads a batch, handles it, and deletes it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use ferrybus::adapter::async_trait;
use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt};
use pgmq::PGMQueueExt;

use crate::job::{BATCH, Client, Reading, Scenario};
use crate::pace::Numbers;
use crate::tally::Tally;
use crate::work::{RETRY_DELAY, Work};
use crate::{JOB, TYPE, address, headers};

const CONNECTIONS: usize = 2;
const MESSAGES_AT_ONCE: usize = 1000;
const VISIBILITY_TIMEOUT: Duration = Duration::from_secs(30);

type Headers = BTreeMap<String, String>;

struct Pgmq(PGMQueueExt);

pub async fn connect() -> Result<Box<dyn Client>> {
    let queues = PGMQueueExt::new(address()?, 2 * CONNECTIONS as u32).await?;
    queues.install_sql_from_embedded().await?;
    queues.create(&JOB.namespace).await?;
    Ok(Box::new(Pgmq(queues)))
}

impl Pgmq {
    async fn drain(&self, work: &Work) -> Result<()> {
        let (Self(queues), name) = (self, &JOB.namespace);
        let size = if JOB.scenario == Scenario::ConsumeBatch { BATCH } else { MESSAGES_AT_ONCE };
        while !work.tally.is_complete() {
            let batch =
                queues.read_batch::<Reading, Headers>(name, VISIBILITY_TIMEOUT, size as i32);
            let mut handled = Vec::new();
            for message in batch.await? {
                let event_type = message.headers.as_ref().and_then(|all| all.get(TYPE));
                if work.route(event_type.map(String::as_str), message.message.number).await {
                    handled.push(message.msg_id);
                } else {
                    queues.set_vt::<Reading, Headers>(name, message.msg_id, RETRY_DELAY).await?;
                }
            }
            match handled.is_empty() {
                true => tokio::time::sleep(Duration::from_millis(1)).await,
                false => drop(queues.delete_batch(name, &handled).await?),
            }
        }
        Ok(())
    }
}

#[async_trait(?Send)]
impl Client for Pgmq {
    async fn publish(&self, numbers: Numbers) -> Result<()> {
        let text = JOB.reading().text;
        let send = async |batch: std::ops::Range<u64>| {
            let (readings, headers): (Vec<_>, Vec<_>) = batch
                .map(|number| (Reading { number, text: text.clone() }, BTreeMap::from(headers())))
                .unzip();
            let (name, delay) = (&JOB.namespace, Duration::ZERO);
            let sending =
                self.0.send_batch_with_delay_with_headers(name, &readings, Some(&headers), delay);
            sending.await.map(drop)
        };
        let batches = numbers.batches(MESSAGES_AT_ONCE as u64);
        Ok(batches.map(send).buffer_unordered(CONNECTIONS).try_collect().await?)
    }

    async fn consume(&self, tally: Arc<Tally>) -> Result<()> {
        let work = Work::new(tally);
        try_join_all((0..CONNECTIONS).map(|_| self.drain(&work))).await?;
        Ok(self.0.drop_queue(&JOB.namespace).await?)
    }
}
