//! What only RabbitMQ can get wrong, checked with its own client.

use anyhow::{Context as _, Result, ensure};
use ferrybus::{ErrorKind, Filter, HandlerError, Message, RetryPolicy};
use ferrybus_contract_tests::{Fixture, JOBS};
use lapin::options::QueueDeclareOptions;
use lapin::types::{AMQPValue, FieldTable};
use lapin::{BasicProperties, Channel, Connection, ExchangeKind};

crate::native_cases!(
    a_message_waits_while_its_dead_letter_queue_is_gone,
    typed_and_large_headers_of_other_clients_are_accepted,
    other_clients_see_plain_headers,
    a_wrong_password_is_named_and_not_shown,
    a_user_with_no_admin_rights_can_use_someone_elses_queue,
    custom_bindings_select_by_routing_key,
);

pub async fn channel(t: &Fixture) -> Result<Channel> {
    let url = t.url("");
    Ok(Connection::connect(url.split('?').next().unwrap_or_default(), Default::default())
        .await?
        .create_channel()
        .await?)
}

async fn a_message_waits_while_its_dead_letter_queue_is_gone(t: Fixture) -> Result<()> {
    let probe = t.probe();
    let handler = probe.deciding(|_| Err(HandlerError::permanent("refused")));
    let _running = t.group(&JOBS, "workers").await?.on_raw(&JOBS, handler).start().await?;
    channel(&t)
        .await?
        .queue_delete(format!("{}--jobs--workers--dead", t.namespace()).into(), Default::default())
        .await?;
    t.publish(&JOBS, &[Message::new("job")]).await?;
    t.eventually("a complaint", async || {
        Ok(t.bus().health().await.to_string().contains("dead letters").then_some(()))
    })
    .await?;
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
    Ok(admin.delete_topic(&JOBS).await?)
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
    Ok(bus.delete_topic(&JOBS).await?)
}
