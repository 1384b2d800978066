//! What only RabbitMQ can get wrong, checked with its own client.

use anyhow::{Context as _, Result, ensure};
use ferrybus::{ErrorKind, HandlerError, Message};
use ferrybus_contract_tests::{Fixture, JOBS, Target};
use lapin::types::{AMQPValue, FieldTable};
use lapin::{BasicProperties, Channel, Connection};

pub fn add_cases(target: Target) -> Target {
    target
        .case(
            "a_message_waits_while_its_dead_letter_queue_is_gone",
            a_message_waits_while_its_dead_letter_queue_is_gone,
        )
        .case(
            "typed_and_large_headers_of_other_clients_are_accepted",
            typed_and_large_headers_of_other_clients_are_accepted,
        )
        .case("other_clients_see_plain_headers", other_clients_see_plain_headers)
        .case("a_wrong_password_is_named_and_not_shown", a_wrong_password_is_named_and_not_shown)
}

async fn channel(t: &Fixture) -> Result<Channel> {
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
