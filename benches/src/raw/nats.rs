use std::sync::Arc;

use anyhow::{Context as _, Result, anyhow};
use async_nats::jetstream::consumer::PullConsumer;
use async_nats::jetstream::{self, Context};
use async_nats::{ConnectOptions, HeaderMap, ServerAddr};
use ferrybus::adapter::{BrokerUrl, async_trait};
use futures_util::{StreamExt, TryStreamExt};

use super::{Stamp, batch_size, handle};
use crate::job::{Client, Job, TOPIC};
use crate::pace::Numbers;
use crate::tally::Tally;

const IN_FLIGHT: u64 = 4096;
const PULL: u64 = 1024;

struct JetStream(Context, Job);

pub async fn connect(job: Job) -> Result<Box<dyn Client>> {
    let server: ServerAddr = BrokerUrl::parse(&job.url)?.without_options()?.parse()?;
    let [user, password] =
        [server.username(), server.password()].map(|it| it.unwrap_or_default().to_owned());
    let client = ConnectOptions::with_user_and_password(user, password).connect(server).await?;
    Ok(Box::new(JetStream(jetstream::new(client), job)))
}

#[async_trait(?Send)]
impl Client for JetStream {
    async fn publish(&self, numbers: Numbers) -> Result<()> {
        let Self(context, job) = self;
        let (subject, mut reading) =
            (async_nats::Subject::from(job.name(TOPIC.name())), job.reading());
        let publishes = numbers.each().map(|number| {
            reading.number = number;
            let (payload, subject, mut headers) =
                (serde_json::to_vec(&reading), subject.clone(), HeaderMap::new());
            Stamp::new().headers().for_each(|(name, value)| headers.insert(name, value));
            async move {
                context.publish_with_headers(subject, headers, payload?.into()).await?.await?;
                Ok(())
            }
        });
        publishes
            .buffer_unordered(batch_size(job, IN_FLIGHT, 32 << 20) as usize)
            .try_collect()
            .await
    }

    async fn consume(&self, tally: Arc<Tally>) -> Result<()> {
        let Self(context, job) = self;
        let consumer: PullConsumer =
            context.get_consumer_from_stream(job.queue(), job.name(TOPIC.name())).await?;
        let pull = batch_size(job, PULL, 8 << 20) as usize;
        let mut messages = consumer.stream().max_messages_per_batch(pull).messages().await?;
        while !tally.is_complete() {
            let message = messages.next().await.context("the consumer has ended")??;
            let event_type = message.headers.as_ref().and_then(|headers| headers.get("ce-type"));
            let is_last = handle(&tally, event_type.map(AsRef::as_ref), &message.payload)?;
            let acknowledged = if is_last || job.is_naive() {
                message.double_ack().await
            } else {
                message.ack().await
            };
            acknowledged.map_err(|cause| anyhow!(cause))?;
        }
        Ok(())
    }
}
