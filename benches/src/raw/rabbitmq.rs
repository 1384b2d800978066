use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use ferrybus::IntegrationEvent;
use futures_util::{StreamExt, TryStreamExt, stream};
use lapin::options::{BasicAckOptions, BasicPublishOptions};
use lapin::types::{AMQPValue, FieldTable};
use lapin::{BasicProperties, Channel, Confirmation, Connection};

use super::{attributes, id_and_time};
use crate::workload::{Arena, Finish, GROUP, Reading, TOPIC, Workload};

const NAMES: [&str; 6] =
    ["ce-dataversion", "ce-id", "ce-source", "ce-specversion", "ce-time", "ce-type"];
const IN_FLIGHT: usize = 2048;
const PREFETCH: u16 = 2000;
const ACK_EVERY: u64 = 250;

async fn open(arena: &Arena) -> Result<(Connection, Channel)> {
    let connection = Connection::connect(
        arena.broker_url.split('?').next().unwrap_or_default(),
        Default::default(),
    )
    .await?;
    let channel = connection.create_channel().await?;
    Ok((connection, channel))
}

pub async fn publish(arena: &Arena, workload: Workload) -> Result<Duration> {
    let (connection, channel) = open(arena).await?;
    channel.confirm_select(Default::default()).await?;
    let (exchange, mut reading) = (arena.name(TOPIC.name()), workload.reading());
    let mut send = async |numbers: Range<u64>| {
        let publishes = stream::iter(numbers).map(|number| {
            reading.number = number;
            let (payload, (id, time)) = (serde_json::to_vec(&reading), id_and_time());
            let mut table = FieldTable::default();
            for (name, (_, value)) in NAMES.into_iter().zip(attributes(&id, &time)) {
                table.insert(name.into(), AMQPValue::LongString(value.into()));
            }
            let properties = BasicProperties::default()
                .with_delivery_mode(2)
                .with_content_type("application/json".into());
            let properties = properties.with_message_id(id.into()).with_headers(table);
            let (channel, exchange) = (&channel, exchange.as_str().into());
            async move {
                let options = BasicPublishOptions { mandatory: true, immediate: false };
                let confirm = channel
                    .basic_publish(exchange, "".into(), options, &payload?, properties)
                    .await?;
                ensure!(confirm.await? == Confirmation::Ack(None), "not stored");
                Ok(())
            }
        });
        publishes.buffer_unordered(IN_FLIGHT).try_collect::<()>().await
    };
    send(0..workload.warm_up()).await?;
    let start = Instant::now();
    send(workload.warm_up()..workload.total()).await?;
    let elapsed = start.elapsed();
    connection.close(200, "done".into()).await?;
    Ok(elapsed)
}

pub async fn consume(arena: &Arena, workload: Workload) -> Result<Duration> {
    let (connection, channel) = open(arena).await?;
    channel.basic_qos(PREFETCH, Default::default()).await?;
    let (queue, finish) = (arena.name(&format!("{TOPIC}--{GROUP}--main")), Finish::new(workload));
    let mut deliveries = channel
        .basic_consume(queue.into(), "".into(), Default::default(), Default::default())
        .await?;
    loop {
        let delivery = deliveries.next().await.context("cancelled")??;
        let event_type = delivery
            .properties
            .headers()
            .as_ref()
            .and_then(|table| table.inner().get("ce-type")?.as_long_string());
        ensure!(
            event_type.is_some_and(|name| name.as_bytes() == Reading::NAME.as_bytes()),
            "another type"
        );
        let is_last = finish.add(&serde_json::from_slice(&delivery.data)?);
        if is_last || delivery.delivery_tag % ACK_EVERY == 0 {
            channel.basic_ack(delivery.delivery_tag, BasicAckOptions { multiple: true }).await?;
        }
        if is_last {
            connection.close(200, "done".into()).await?;
            return finish.elapsed();
        }
    }
}
