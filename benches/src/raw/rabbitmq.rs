use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use ferrybus::adapter::{BrokerUrl, async_trait};
use futures_util::{StreamExt, TryStreamExt};
use lapin::options::{BasicAckOptions, BasicPublishOptions};
use lapin::types::{AMQPValue, FieldTable};
use lapin::{BasicProperties, Channel, Confirmation, Connection};

use super::{Stamp, batch_size, handle};
use crate::job::{Client, Job, TOPIC};
use crate::pace::Numbers;
use crate::tally::Tally;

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

#[async_trait(?Send)]
impl Client for Lapin {
    async fn publish(&self, numbers: Numbers) -> Result<()> {
        let (exchange, mut reading) = (self.job.name(TOPIC.name()), self.job.reading());
        let publishes = numbers.each().map(|number| {
            reading.number = number;
            let (payload, stamp, mut table) =
                (serde_json::to_vec(&reading), Stamp::new(), FieldTable::default());
            for (name, value) in stamp.headers().filter(|(name, _)| name.starts_with("ce-")) {
                table.insert(name.into(), AMQPValue::LongString(value.into()));
            }
            let properties = BasicProperties::default()
                .with_delivery_mode(2)
                .with_content_type("application/json".into());
            let properties = properties.with_message_id(stamp.0.into()).with_headers(table);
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
            let table = delivery.properties.headers().as_ref();
            let event_type = table.and_then(|table| table.inner().get("ce-type")?.as_long_string());
            let is_last = handle(&tally, event_type.map(|name| name.as_bytes()), &delivery.data)?;
            if is_naive || is_last || delivery.delivery_tag % ACK_EVERY == 0 {
                channel
                    .basic_ack(delivery.delivery_tag, BasicAckOptions { multiple: !is_naive })
                    .await?;
            }
        }
        Ok(connection.close(200, "done".into()).await?)
    }
}
