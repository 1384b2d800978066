use std::sync::Arc;

use anyhow::{Context as _, Result, anyhow, bail};
use async_nats::jetstream::consumer::PullConsumer;
use async_nats::jetstream::{self, Context};
use async_nats::{ConnectOptions, HeaderMap, ServerAddr};
use ferrybus::adapter::{BrokerUrl, async_trait};
use futures_util::{StreamExt, TryStreamExt};

use super::{Stamp, batch_size, echo, handle};
use crate::job::{Client, Job, Reading, TOPIC};
use crate::pace::Numbers;
use crate::round_trips;
use crate::tally::{Measured, Tally};

const IN_FLIGHT: u64 = 4096;
const PULL: u64 = 1024;

struct JetStream(Context, Job);

async fn open(job: &Job) -> Result<async_nats::Client> {
    let server: ServerAddr = BrokerUrl::parse(&job.url)?.without_options()?.parse()?;
    let [user, password] =
        [server.username(), server.password()].map(|it| it.unwrap_or_default().to_owned());
    Ok(ConnectOptions::with_user_and_password(user, password).connect(server).await?)
}

pub async fn connect(job: Job) -> Result<Box<dyn Client>> {
    Ok(Box::new(JetStream(jetstream::new(open(&job).await?), job)))
}

fn new_headers() -> HeaderMap {
    let mut headers = HeaderMap::new();
    Stamp::new().headers().for_each(|(name, value)| headers.insert(name, value));
    headers
}

fn header<'a>(message: &'a async_nats::Message, name: &str) -> Option<&'a str> {
    Some(message.headers.as_ref()?.get(name)?.as_str())
}

async fn respond(job: Job) -> Result<()> {
    let (client, stream) = (open(&job).await?, job.name(TOPIC.name()));
    let consumer: PullConsumer =
        jetstream::new(client.clone()).get_consumer_from_stream(job.queue(), stream).await?;
    let mut requests = consumer.stream().max_messages_per_batch(PULL as usize).messages().await?;
    while let Some(request) = requests.try_next().await? {
        let reply = echo(header(&request, "ce-type").map(str::as_bytes), &request.payload)?;
        let address = header(&request, "ce-replyto").context("it is no request")?.to_owned();
        client.publish_with_headers(address, new_headers(), reply.into()).await?;
        request.ack().await.map_err(|cause| anyhow!(cause))?;
    }
    Ok(())
}

#[async_trait(?Send)]
impl Client for JetStream {
    async fn publish(&self, numbers: Numbers) -> Result<()> {
        let Self(context, job) = self;
        let (subject, mut reading) =
            (async_nats::Subject::from(job.name(TOPIC.name())), job.reading());
        let publishes = numbers.each().map(|number| {
            reading.number = number;
            let (payload, subject, headers) =
                (serde_json::to_vec(&reading), subject.clone(), new_headers());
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
            let event_type = header(&message, "ce-type").map(str::as_bytes);
            let is_last = handle(&tally, event_type, &message.payload)?;
            let acknowledged = if is_last || job.is_naive() {
                message.double_ack().await
            } else {
                message.ack().await
            };
            acknowledged.map_err(|cause| anyhow!(cause))?;
        }
        Ok(())
    }

    async fn round_trips(&self) -> Result<Measured> {
        let Self(context, job) = self;
        let (subject, inbox) = (job.name(TOPIC.name()), context.client().new_inbox());
        let mut replies = context.client().subscribe(inbox.clone()).await?;
        let call = async |reading: &Reading| {
            let (mut headers, payload) = (new_headers(), serde_json::to_vec(reading)?);
            headers.insert("ce-replyto", inbox.as_str());
            let stored = context.publish_with_headers(subject.clone(), headers, payload.into());
            let (stored, reply) = tokio::join!(stored.await?.into_future(), replies.next());
            stored?;
            Ok(serde_json::from_slice(&reply.context("the client has closed")?.payload)?)
        };
        tokio::select! {
            measured = round_trips::time(job, call) => measured,
            ended = tokio::spawn(respond(job.clone())) => bail!("the responder has ended: {ended:?}"),
        }
    }
}
