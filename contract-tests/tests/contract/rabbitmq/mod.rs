//! What only RabbitMQ can get wrong, checked with its own client.

mod bindings;
mod policies;
mod properties;
mod release_1;
mod sharing;
mod tampering;

use anyhow::{Context as _, Result, ensure};
use ferrybus::adapter::Adapter;
use ferrybus::{
    Bus, ErrorKind, Filter, HandlerError, Message, RabbitMq, RetryPolicy, RunningConsumer,
};
use ferrybus_contract_tests::{Fixture, JOBS, Target};
use futures_util::future::{join, join_all};
use lapin::options::QueueDeclareOptions;
use lapin::types::{AMQPValue, FieldTable};
use lapin::{BasicProperties, Channel, Connection, ExchangeKind};

crate::native_cases!(
    a_deleted_dead_letter_queue_is_made_again,
    a_missing_dead_letter_queue_is_reported_where_provisioning_is_off,
    typed_and_large_headers_of_other_clients_are_accepted,
    other_clients_see_plain_headers,
    a_wrong_password_is_named_and_not_shown,
    a_user_with_no_admin_rights_can_use_someone_elses_queue,
    custom_bindings_select_by_routing_key,
    a_group_is_deleted_whole_while_its_records_are_being_read,
);

/// `is_native` says whether `rabbitmqctl` can reach the server.
pub fn add_all(target: Target, is_native: bool) -> Target {
    let anywhere = [
        add_cases,
        bindings::add_cases,
        properties::add_cases,
        release_1::add_cases,
        sharing::add_cases,
    ];
    let target = anywhere.iter().fold(target, |target, add| add(target));
    if is_native { policies::add_cases(target) } else { target }
}

/// Declares a quorum queue with RabbitMQ's defaults, beside these arguments.
pub async fn quorum_queue(
    channel: &Channel,
    name: &str,
    arguments: &[(&str, AMQPValue)],
) -> Result<()> {
    let mut table = FieldTable::default();
    table.insert("x-queue-type".into(), AMQPValue::LongString("quorum".into()));
    for (name, value) in arguments {
        table.insert((*name).into(), value.clone());
    }
    let durable = QueueDeclareOptions { durable: true, ..Default::default() };
    Ok(channel.queue_declare(name.into(), durable, table).await.map(drop)?)
}

/// How many of a queue's messages no consumer holds.
pub async fn ready_count(channel: &Channel, queue: &str) -> Result<u32> {
    let passive = QueueDeclareOptions { passive: true, ..Default::default() };
    Ok(channel.queue_declare(queue.into(), passive, Default::default()).await?.message_count())
}

pub async fn send(
    channel: &Channel,
    exchange: &str,
    key: &str,
    body: &str,
    properties: BasicProperties,
) -> Result<()> {
    channel.confirm_select(Default::default()).await?;
    let (exchange, key, options) = (exchange.into(), key.into(), Default::default());
    channel.basic_publish(exchange, key, options, body.as_bytes(), properties).await?.await?;
    Ok(())
}

pub async fn channel(t: &Fixture) -> Result<Channel> {
    let url = t.url("");
    Ok(Connection::connect(url.split('?').next().unwrap_or_default(), Default::default())
        .await?
        .create_channel()
        .await?)
}

/// Deletes the dead letters' queue under a consumer, and has it refuse a message.
async fn refuse_without_a_queue(t: &Fixture, bus: &Bus) -> Result<RunningConsumer> {
    drop(t.group(&JOBS, "workers").await?);
    let refuse = async |_, _| Err(HandlerError::permanent("refused"));
    let running = bus.consumer("workers").on_raw(&JOBS, refuse).start().await?;
    let dead = format!("{}--jobs--workers--dead", t.namespace());
    channel(t).await?.queue_delete(dead.into(), Default::default()).await?;
    t.publish(&JOBS, &[Message::new("job")]).await.map(|()| running)
}

async fn a_deleted_dead_letter_queue_is_made_again(t: Fixture) -> Result<()> {
    let _running = refuse_without_a_queue(&t, t.bus()).await?;
    t.dead_letters(&JOBS, "workers", 1).await.map(drop)
}

async fn a_missing_dead_letter_queue_is_reported_where_provisioning_is_off(
    t: Fixture,
) -> Result<()> {
    let bus = t.connect("provision=false").await?;
    let _running = refuse_without_a_queue(&t, &bus).await?;
    t.complaint(&bus, "dead letters").await?;
    t.bus().provision(&JOBS, "workers").await?;
    ensure!(t.dead_letters(&JOBS, "workers", 1).await?[0].message().body() == b"job");
    Ok(())
}

async fn typed_and_large_headers_of_other_clients_are_accepted(t: Fixture) -> Result<()> {
    let probe = t.probe();
    let handler = probe.deciding(|_| Err("x".repeat(100_000).into()));
    let _running = t.group(&JOBS, "workers").await?.on_raw(&JOBS, handler).start().await?;
    let mut table = FieldTable::default();
    table.insert("count".into(), AMQPValue::LongInt(7));
    table.insert("large".into(), AMQPValue::LongString(vec![0xff; 126_000].into()));
    let properties =
        BasicProperties::default().with_message_id("theirs".into()).with_headers(table);
    let (channel, exchange) = (channel(&t).await?, format!("{}--jobs", t.namespace()));
    channel
        .basic_publish(exchange.into(), "".into(), Default::default(), b"foreign", properties)
        .await?
        .await?;
    let expected = Message::new("foreign")
        .with_id("theirs")
        .with_header("amqp_typed_headers", &b"\x05countI\0\0\0\x07"[..])
        .with_header("count", "7")
        .with_header("large", vec![0xff; 126_000]);
    let letters = t.dead_letters(&JOBS, "workers", 1).await?;
    ensure!(
        *letters[0].message() == expected && letters[0].failure().attempts() == 3,
        "{letters:?}"
    );
    Ok(())
}

async fn other_clients_see_plain_headers(t: Fixture) -> Result<()> {
    drop(t.group(&JOBS, "workers").await?);
    t.publish(
        &JOBS,
        &[Message::new("x")
            .with_type("job.queued")
            .with_header("z", "1")
            .with_header("content-type", "text/plain")],
    )
    .await?;
    let queue = format!("{}--jobs--workers--main", t.namespace());
    let found = channel(&t)
        .await?
        .basic_get(queue.into(), Default::default())
        .await?
        .context("no message")?;
    let table = found.properties.headers().as_ref().context("no headers")?.inner();
    let text = |value: &str| AMQPValue::LongString(value.into());
    ensure!(table["ce-type"] == text("job.queued") && table["z"] == text("1"), "{table:?}");
    ensure!(
        *found.properties.content_type() == Some("text/plain".into())
            && *found.properties.delivery_mode() == Some(2)
    );
    Ok(())
}

async fn a_wrong_password_is_named_and_not_shown(t: Fixture) -> Result<()> {
    let url = format!("amqp://nobody:hunter2@{}", t.url("").rsplit('@').next().unwrap_or_default());
    let error = ferrybus::connect(&url).await.err().context("it was accepted")?;
    ensure!(
        error.kind() == ErrorKind::Denied && !format!("{error:?}").contains("hunter2"),
        "{error:?}"
    );
    Ok(())
}

/// Someone else's topic exchange.
async fn their_exchange(t: &Fixture) -> Result<(Channel, String)> {
    let (channel, name) = (channel(t).await?, format!("{} their-exchange", t.namespace()));
    let (options, arguments) = Default::default();
    channel.exchange_declare(name.as_str().into(), ExchangeKind::Topic, options, arguments).await?;
    Ok((channel, name))
}

async fn a_user_with_no_admin_rights_can_use_someone_elses_queue(t: Fixture) -> Result<()> {
    let ((channel, exchange), queue) =
        (their_exchange(&t).await?, format!("{} their-queue", t.namespace()));
    let durable = QueueDeclareOptions { durable: true, ..Default::default() };
    channel.queue_declare(queue.as_str().into(), durable, Default::default()).await?;
    let (options, arguments) = Default::default();
    channel
        .queue_bind(
            queue.as_str().into(),
            exchange.as_str().into(),
            "eu.*".into(),
            options,
            arguments,
        )
        .await?;
    let names = format!(
        "alias=jobs:{exchange}&alias=jobs--workers--main:{queue}&routing_key=jobs:{{key}}.x"
    );
    let admin = t.connect(&names).await?;
    admin.provision(&JOBS, "workers").await?;

    let url = t.url(&format!("{names}&provision=false")).replace("guest:guest", "limited:limited");
    let (bus, probe) = (ferrybus::connect(&url).await?, t.probe());
    let consumer = bus.consumer("workers").retry(RetryPolicy::new().attempts(2));
    let running = consumer.on_raw(&JOBS, probe.deciding(|_| Err("no".into()))).start().await?;
    let [eu, us] = ["eu", "us"].map(|key| Message::new("job").with_key(key));
    bus.publish_message(&JOBS, eu).await?;
    // Provisioning added no binding to their queue.
    ensure!(
        bus.publish_message(&JOBS, us).await.is_err_and(|error| error.kind() == ErrorKind::NoGroup)
    );
    let dead = bus.dead_letters("jobs", "workers");
    t.eventually("a replay", async || Ok((dead.replay(&Filter::all()).await? > 0).then_some(())))
        .await?;
    probe.count(3).await?;
    running.stop().await?;
    ensure!(
        bus.provision(&JOBS, "other").await.is_err_and(|error| error.kind() == ErrorKind::Denied)
    );
    admin.delete_group(&JOBS, "workers").await?;
    admin.delete_topic(&JOBS).await?;
    // Their exchange and their queue are still there.
    let before = ready_count(&channel, &queue).await?;
    send(&channel, &exchange, "eu.x", "job", Default::default()).await?;
    ensure!(ready_count(&channel, &queue).await? == before + 1);
    channel.queue_delete(queue.into(), Default::default()).await?;
    Ok(channel.exchange_delete(exchange.into(), Default::default()).await?)
}

async fn custom_bindings_select_by_routing_key(t: Fixture) -> Result<()> {
    let (channel, exchange) = their_exchange(&t).await?;
    let bus = t
        .connect(&format!("alias=jobs:{exchange}&binding=jobs:order.*&binding=jobs:refund.%23"))
        .await?;
    let probe = t.probe();
    let running = bus.consumer("workers").on_raw(&JOBS, probe.accepting()).start().await?;
    for key in ["order.placed", "stock.counted", "refund.eu.made"] {
        let (options, properties) = Default::default();
        channel
            .basic_publish(
                exchange.as_str().into(),
                key.into(),
                options,
                key.as_bytes(),
                properties,
            )
            .await?;
    }
    probe.count(2).await?;
    t.finish(running).await?;
    let mut texts = probe.texts();
    texts.sort();
    ensure!(texts == ["order.placed", "refund.eu.made"], "{texts:?}");
    bus.delete_group(&JOBS, "workers").await?;
    Ok(channel.exchange_delete(exchange.into(), Default::default()).await?)
}

async fn a_group_is_deleted_whole_while_its_records_are_being_read(t: Fixture) -> Result<()> {
    let adapter = RabbitMq::connect(&t.url("")).await?;
    let records = adapter.records("jobs", "workers").context("no records")?;
    // The reads must meet a gap of a few milliseconds.
    for _ in 0..10 {
        drop(t.group(&JOBS, "workers").await?);
        let reading = join_all((0..8).map(async |_| while records.read().await.is_ok() {}));
        join(adapter.delete_group(&JOBS, "workers"), reading).await.0?;
        let dead = format!("{}--jobs--workers--dead", t.namespace());
        ensure!(ready_count(&channel(&t).await?, &dead).await.is_err(), "a queue is left");
    }
    Ok(())
}
