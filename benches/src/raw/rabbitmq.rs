use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use ferrybus::adapter::{BrokerUrl, async_trait};
use futures_util::{StreamExt, TryStreamExt};
use lapin::message::Delivery;
use lapin::options::{BasicAckOptions, BasicConsumeOptions, BasicPublishOptions};
use lapin::types::{AMQPValue, FieldTable};
use lapin::{BasicProperties, Channel, Confirmation, Connection};

use super::{Stamp, batch_size, echo, handle};
use crate::job::{Client, Job, Reading, TOPIC};
use crate::pace::Numbers;
use crate::round_trips;
use crate::tally::{Measured, Tally};

const IN_FLIGHT: u64 = 2048;
const PREFETCH: u16 = 2000;
const ACK_EVERY: u64 = 250;

struct Lapin {
    job: Job,
    url: String,
    publishing: Channel,
    _connection: Connection,
}

pub async fn connect(job: Job) -> Result<Box<dyn Client>> {
    let url = BrokerUrl::parse(&job.url)?.without_options()?;
    let connection = Connection::connect(&url, Default::default()).await?;
    let publishing = connection.create_channel().await?;
    publishing.confirm_select(Default::default()).await?;
    Ok(Box::new(Lapin { job, url, publishing, _connection: connection }))
}

fn new_properties() -> BasicProperties {
    let (stamp, mut table) = (Stamp::new(), FieldTable::default());
    for (name, value) in stamp.headers().filter(|(name, _)| name.starts_with("ce-")) {
        table.insert(name.into(), AMQPValue::LongString(value.into()));
    }
    let properties = BasicProperties::default()
        .with_delivery_mode(2)
        .with_content_type("application/json".into());
    properties.with_message_id(stamp.0.into()).with_headers(table)
}

fn event_type(delivery: &Delivery) -> Option<&[u8]> {
    let table = delivery.properties.headers().as_ref()?;
    Some(table.inner().get("ce-type")?.as_long_string()?.as_bytes())
}

async fn respond(url: String, queue: String) -> Result<()> {
    let connection = Connection::connect(&url, Default::default()).await?;
    let (channel, (options, arguments)) = (connection.create_channel().await?, Default::default());
    let mut requests = channel.basic_consume(queue.into(), "".into(), options, arguments).await?;
    while let Some(request) = requests.try_next().await? {
        let (reply, asked) = (echo(event_type(&request), &request.data)?, &request.properties);
        let (address, id) = (asked.reply_to().clone(), asked.correlation_id().clone());
        let (address, id) = address.zip(id).context("it is no request")?;
        let properties = new_properties().with_correlation_id(id);
        channel.basic_publish("".into(), address, Default::default(), &reply, properties).await?;
        request.ack(Default::default()).await?;
    }
    Ok(())
}

#[async_trait(?Send)]
impl Client for Lapin {
    async fn publish(&self, numbers: Numbers) -> Result<()> {
        let (exchange, mut reading) = (self.job.name(TOPIC.name()), self.job.reading());
        let publishes = numbers.each().map(|number| {
            reading.number = number;
            let (payload, properties) = (serde_json::to_vec(&reading), new_properties());
            let exchange = exchange.as_str().into();
            async move {
                let options = BasicPublishOptions { mandatory: true, immediate: false };
                let confirm = self
                    .publishing
                    .basic_publish(exchange, "".into(), options, &payload?, properties)
                    .await?;
                ensure!(confirm.await? == Confirmation::Ack(None), "not stored");
                Ok(())
            }
        });
        publishes
            .buffer_unordered(batch_size(&self.job, IN_FLIGHT, 32 << 20) as usize)
            .try_collect()
            .await
    }

    async fn consume(&self, tally: Arc<Tally>) -> Result<()> {
        let connection = Connection::connect(&self.url, Default::default()).await?;
        let (channel, is_naive) = (connection.create_channel().await?, self.job.is_naive());
        if !is_naive {
            channel.basic_qos(PREFETCH, Default::default()).await?;
        }
        let (options, arguments) = Default::default();
        let mut deliveries =
            channel.basic_consume(self.job.queue().into(), "".into(), options, arguments).await?;
        while !tally.is_complete() {
            let delivery = deliveries.next().await.context("cancelled")??;
            let is_last = handle(&tally, event_type(&delivery), &delivery.data)?;
            if is_naive || is_last || delivery.delivery_tag % ACK_EVERY == 0 {
                channel
                    .basic_ack(delivery.delivery_tag, BasicAckOptions { multiple: !is_naive })
                    .await?;
            }
        }
        Ok(connection.close(200, "done".into()).await?)
    }

    async fn round_trips(&self) -> Result<Measured> {
        const DIRECT: &str = "amq.rabbitmq.reply-to";
        let (channel, exchange) = (&self.publishing, self.job.name(TOPIC.name()));
        let options = BasicConsumeOptions { no_ack: true, ..Default::default() };
        let mut replies =
            channel.basic_consume(DIRECT.into(), "".into(), options, Default::default()).await?;
        let call = async |reading: &Reading| {
            let id = reading.number.to_string().into();
            let properties = new_properties().with_reply_to(DIRECT.into()).with_correlation_id(id);
            let (exchange, payload) = (exchange.as_str().into(), serde_json::to_vec(reading)?);
            let options = BasicPublishOptions { mandatory: true, immediate: false };
            // The reply shows that it was stored, so nothing waits for the confirmation.
            channel.basic_publish(exchange, "".into(), options, &payload, properties).await?;
            Ok(serde_json::from_slice(&replies.next().await.context("cancelled")??.data)?)
        };
        tokio::select! {
            measured = round_trips::time(&self.job, call) => measured,
            ended = tokio::spawn(respond(self.url.clone(), self.job.queue())) => {
                bail!("the responder has ended: {ended:?}")
            }
        }
    }
}
