use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use ferrybus::adapter::{BrokerUrl, async_trait};
use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt};
use google_cloud_auth::credentials::{self, anonymous};
use google_cloud_pubsub::client::{Publisher, Subscriber};
use google_cloud_pubsub::model::Message;

use super::{Stamp, batch_size, handle};
use crate::job::{Client, Job, Scenario, TOPIC};
use crate::pace::Numbers;
use crate::tally::Tally;

const IN_FLIGHT: u64 = 4096;
const STREAMS: usize = 16;

struct Google {
    job: Job,
    publisher: Publisher,
    subscriber: Subscriber,
    subscription: String,
}

pub async fn connect(job: Job) -> Result<Box<dyn Client>> {
    let mut url = BrokerUrl::parse(&job.url)?;
    let endpoint =
        url.take("endpoint")?.unwrap_or_else(|| "https://pubsub.googleapis.com".to_owned());
    let credentials = match endpoint.starts_with("http://") {
        true => anonymous::Builder::new().build(),
        false => credentials::Builder::default().build()?,
    };
    let mut publisher =
        Publisher::builder(format!("projects/{}/topics/{}", url.address(), job.name(TOPIC.name())));
    if !job.is_naive() {
        let delay = if job.scenario == Scenario::Latency { 0 } else { 2 };
        publisher = publisher
            .set_message_count_threshold(1000)
            .set_delay_threshold(Duration::from_millis(delay));
    }
    Ok(Box::new(Google {
        publisher: publisher
            .with_endpoint(&endpoint)
            .with_credentials(credentials.clone())
            .build()
            .await?,
        subscriber: Subscriber::builder()
            .with_endpoint(endpoint)
            .with_credentials(credentials)
            .build()
            .await?,
        subscription: format!("projects/{}/subscriptions/{}", url.address(), job.queue()),
        job,
    }))
}

#[async_trait(?Send)]
impl Client for Google {
    async fn publish(&self, numbers: Numbers) -> Result<()> {
        let mut reading = self.job.reading();
        let publishes = numbers.each().map(|number| {
            reading.number = number;
            let message =
                |data| Message::new().set_data(data).set_attributes(Stamp::new().headers());
            let sending =
                serde_json::to_vec(&reading).map(|data| self.publisher.publish(message(data)));
            async { Ok(sending?.await.map(drop)?) }
        });
        publishes
            .buffer_unordered(batch_size(&self.job, IN_FLIGHT, 32 << 20) as usize)
            .try_collect()
            .await
    }

    async fn consume(&self, tally: Arc<Tally>) -> Result<()> {
        let drain = async |_| {
            let mut stream = self.subscriber.subscribe(&self.subscription).build();
            while !tally.is_complete() {
                let (message, receipt) = tokio::select! {
                    next = stream.next() => next.context("the stream ended")??,
                    () = tally.complete() => break,
                };
                handle(
                    &tally,
                    message.attributes.get("ce-type").map(String::as_bytes),
                    &message.data,
                )?;
                receipt.ack();
            }
            anyhow::Ok(())
        };
        try_join_all((0..if self.job.is_naive() { 1 } else { STREAMS }).map(drain)).await.map(drop)
    }
}
