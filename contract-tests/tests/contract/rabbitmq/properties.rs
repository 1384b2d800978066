//! What other clients put in a message's properties.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use ferrybus::{Filter, HandlerError, Message, RetryPolicy};
use ferrybus_contract_tests::{Fixture, JOBS, ORDERS};
use lapin::types::{AMQPValue, FieldArray, FieldTable};
use lapin::{BasicProperties, Connection};

use super::tampering::{Tamperer, find};
use super::{channel, ready_count, send};

crate::native_cases!(
    raw_bytes_in_a_short_string_are_delivered,
    a_message_that_cannot_be_read_stops_only_its_queue,
    foreign_properties_survive_a_retry_a_dead_letter_and_a_replay,
);

const PLACEHOLDER: &str = "sixteen raw byte";
const RAW: [u8; 16] = *b"\x00\xff\xfe\x80\xc3\x28\x01\x02\x9f\xa0\xe2\x28\xa1\xf0\x90\xbc";

async fn raw_bytes_in_a_short_string_are_delivered(t: Fixture) -> Result<()> {
    let make_raw = |frame: &mut [u8]| {
        while let Some(at) = find(frame, PLACEHOLDER) {
            frame[at..at + RAW.len()].copy_from_slice(&RAW);
        }
    };
    let (proxy, probe) = (Tamperer::start(&t.url(""), make_raw, |_| ()).await?, t.probe());
    let consumer = t.group(&JOBS, "workers").await?;
    let connection =
        Connection::connect(proxy.url.split('?').next().unwrap_or_default(), Default::default())
            .await?;
    let (theirs, exchange) =
        (connection.create_channel().await?, format!("{}--jobs", t.namespace()));
    let mut table = FieldTable::default();
    table.insert(PLACEHOLDER.into(), AMQPValue::Boolean(true));
    let raw =
        BasicProperties::default().with_correlation_id(PLACEHOLDER.into()).with_headers(table);
    send(&theirs, &exchange, "", "before", Default::default()).await?;
    send(&theirs, &exchange, PLACEHOLDER, "raw", raw).await?;
    send(&theirs, &exchange, "", "after", Default::default()).await?;
    let _running = consumer.on_raw(&JOBS, probe.deciding(|_| Err("no".into()))).start().await?;
    let letters = t.dead_letters(&JOBS, "workers", 3).await?;
    let letter =
        letters.iter().find(|letter| letter.message().body() == b"raw").context("it is gone")?;
    for message in [&probe.text("raw").await?.message, letter.message()] {
        let values =
            ["amqp_correlation_id", "amqp_routing_key"].map(|name| message.headers().get(name));
        ensure!(values == [Some(&RAW[..]); 2], "{message:?}");
    }
    ensure!(t.bus().dead_letters("jobs", "workers").replay(&Filter::all()).await? == 3);
    probe.count(12).await.map(drop)
}

async fn a_message_that_cannot_be_read_stops_only_its_queue(t: Fixture) -> Result<()> {
    static DELIVERIES: AtomicUsize = AtomicUsize::new(0);
    // The byte before a short string is its length.
    let damage = |frame: &mut [u8]| {
        if let Some(at) = find(frame, "damaged") {
            frame[at - 1] = 200;
            DELIVERIES.fetch_add(1, Ordering::SeqCst);
        }
    };
    let (proxy, probe) = (Tamperer::start(&t.url(""), |_| (), damage).await?, t.probe());
    drop((t.group(&JOBS, "workers").await?, t.group(&ORDERS, "workers").await?));
    let (channel, name) = (channel(&t).await?, format!("{}--jobs", t.namespace()));
    send(&channel, &name, "", "bad", BasicProperties::default().with_app_id("damaged".into()))
        .await?;
    let bus = ferrybus::connect(&proxy.url).await?;
    let consumer = bus.consumer("workers").on_raw(&JOBS, probe.accepting());
    let _running = consumer.on_raw(&ORDERS, probe.accepting()).start().await?;
    let queue = format!("{name}--workers--main");
    t.complaint(&bus, &queue).await?;
    t.publish(&ORDERS, &[Message::new("other").with_key("k")]).await?;
    probe.text("other").await?;
    tokio::time::sleep(Duration::from_secs(3)).await;
    t.complaint(&bus, &queue).await?;
    ensure!(DELIVERIES.load(Ordering::SeqCst) == 1 && ready_count(&channel, &queue).await? == 1);
    Ok(())
}

async fn foreign_properties_survive_a_retry_a_dead_letter_and_a_replay(t: Fixture) -> Result<()> {
    let mut table = FieldTable::default();
    table.insert("count".into(), AMQPValue::LongLongInt(-7));
    table.insert("flag".into(), AMQPValue::Boolean(true));
    table.insert(
        "list".into(),
        AMQPValue::FieldArray(FieldArray::from(vec![AMQPValue::Double(0.5)])),
    );
    let theirs = BasicProperties::default()
        .with_content_encoding("gzip".into())
        .with_correlation_id("request-1".into())
        .with_reply_to("answers".into())
        .with_type("Order".into())
        .with_priority(7)
        .with_app_id("shop".into())
        .with_timestamp(1_700_000_000);
    let (channel, name, probe) =
        (channel(&t).await?, format!("{}--jobs", t.namespace()), t.probe());
    let policy = RetryPolicy::new().attempts(2).backoff(Duration::from_millis(20));
    let consumer = t.group(&JOBS, "workers").await?.retry(policy);
    let running =
        consumer.on_raw(&JOBS, probe.deciding(|_| Err(HandlerError::from("no")))).start().await?;
    send(&channel, &name, "eu.placed", "job", theirs.clone().with_headers(table.clone())).await?;
    let letter = t.dead_letters(&JOBS, "workers", 1).await?.remove(0);
    running.stop().await?;
    let seen = probe.count(2).await?;
    let expected = [
        ("amqp_app_id", "shop"),
        ("amqp_content_encoding", "gzip"),
        ("amqp_correlation_id", "request-1"),
        ("amqp_priority", "7"),
        ("amqp_reply_to", "answers"),
        ("amqp_routing_key", "eu.placed"),
        ("amqp_timestamp", "1700000000"),
        ("amqp_type", "Order"),
        ("count", "-7"),
    ];
    let first = &seen[0].message;
    ensure!(
        expected.iter().all(|(name, value)| first.headers().get_str(name) == Some(value)),
        "{first:?}"
    );
    ensure!(seen[1].message == *first && letter.message() == first, "{seen:?} {letter:?}");

    t.bus().dead_letters("jobs", "workers").replay(&Filter::all()).await?;
    let queue = format!("{name}--workers--main");
    let replay = channel.basic_get(queue.into(), Default::default()).await?.context("no replay")?;
    let headers = replay.properties.headers().clone().unwrap_or_default();
    ensure!(
        table.inner().iter().all(|(name, value)| headers.inner().get(name) == Some(value)),
        "{headers:?}"
    );
    ensure!(headers.inner()["amqp_routing_key"] == AMQPValue::LongString("eu.placed".into()));
    ensure!(replay.properties == theirs.with_delivery_mode(2).with_headers(headers), "{replay:?}");
    Ok(())
}
