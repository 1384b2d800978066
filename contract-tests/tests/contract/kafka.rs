//! What only Kafka can get wrong, checked with its own client.

use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use ferrybus::{ErrorKind, HandlerError, Kafka, Message};
use ferrybus_contract_tests::{Fixture, JOBS, ORDERS, Target};
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};
use rdkafka::consumer::{BaseConsumer, Consumer, StreamConsumer};
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{FutureProducer, FutureRecord, Producer};
use rdkafka::{ClientConfig, Message as _, Offset, TopicPartitionList};

const WAIT: Duration = Duration::from_secs(30);

pub fn add_cases(target: Target) -> Target {
    target
        .case("keys_go_where_the_java_client_puts_them", keys_go_where_the_java_client_puts_them)
        .case("the_commit_passes_holes_in_the_offsets", the_commit_passes_holes_in_the_offsets)
        .case(
            "a_header_name_that_is_not_utf8_is_accepted",
            a_header_name_that_is_not_utf8_is_accepted,
        )
        .case("a_topics_own_size_limit_is_honoured", a_topics_own_size_limit_is_honoured)
        .case(
            "settings_that_break_a_guarantee_are_refused",
            settings_that_break_a_guarantee_are_refused,
        )
}

fn client(t: &Fixture) -> Result<ClientConfig> {
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", ferrybus::adapter::BrokerUrl::parse(&t.url(""))?.address());
    config.set("group.id", format!("{}--workers", t.namespace()));
    Ok(config)
}

async fn keys_go_where_the_java_client_puts_them(t: Fixture) -> Result<()> {
    // From `Utils.toPositive(Utils.murmur2(key)) % 10` in kafka-clients 4.4.0.
    let expected = [
        ("", 1),
        ("a", 4),
        ("order-1", 6),
        ("536365", 2),
        ("C536379", 6),
        ("ключ", 4),
        ("a much longer key than the others", 8),
    ];
    let topic = ORDERS.with_partitions(10);
    drop(t.group(&topic, "workers").await?);
    t.publish(&topic, &expected.map(|(key, _)| Message::new("x").with_key(key))).await?;
    let reader: StreamConsumer = client(&t)?.set("auto.offset.reset", "earliest").create()?;
    reader.subscribe(&[&format!("{}--orders", t.namespace())])?;
    for _ in expected {
        let record = t.within("a record", reader.recv()).await??;
        let place = (str::from_utf8(record.key().context("no key")?)?, record.partition());
        ensure!(expected.contains(&place), "{place:?}");
    }
    Ok(())
}

async fn the_commit_passes_holes_in_the_offsets(t: Fixture) -> Result<()> {
    let (topic, name, probe) =
        (JOBS.with_partitions(1), format!("{}--jobs", t.namespace()), t.probe());
    let running =
        t.group(&topic, "workers").await?.on_raw(&topic, probe.accepting()).start().await?;
    let producer: FutureProducer = client(&t)?.set("transactional.id", t.namespace()).create()?;
    producer.init_transactions(WAIT)?;
    let mut last = 0;
    for text in ["first", "aborted", "last"] {
        producer.begin_transaction()?;
        last = producer
            .send(FutureRecord::<(), _>::to(&name).payload(text), WAIT)
            .await
            .map_err(|(error, _)| error)?
            .offset;
        if text == "aborted" {
            producer.abort_transaction(WAIT)?
        } else {
            producer.commit_transaction(WAIT)?
        }
    }
    probe.text("last").await?;
    running.stop().await?;
    let mut partition = TopicPartitionList::new();
    partition.add_partition(&name, 0);
    let committed =
        client(&t)?.create::<BaseConsumer>()?.committed_offsets(partition, WAIT)?.elements()[0]
            .offset();
    ensure!(
        last > 2 && committed == Offset::Offset(last + 1),
        "the last offset is {last}, and the commit is {committed:?}"
    );
    ensure!(probe.texts() == ["first", "last"]);
    Ok(())
}

async fn a_header_name_that_is_not_utf8_is_accepted(t: Fixture) -> Result<()> {
    let (topic, name, probe) =
        (ORDERS.with_partitions(12), format!("{}--orders", t.namespace()), t.probe());
    let handler = probe.deciding(|_| Err(HandlerError::permanent("refused")));
    let _running = t.group(&topic, "workers").await?.on_raw(&topic, handler).start().await?;
    let headers =
        OwnedHeaders::new().insert(Header { key: "ferrybus-failure", value: Some("forged") });
    #[allow(unsafe_code)]
    // SAFETY: borrowed headers are the native list under another type, and both lengths are right.
    unsafe {
        let list = std::ptr::from_ref(headers.as_borrowed()).cast_mut().cast();
        rdkafka::bindings::rd_kafka_header_add(list, c"a\xff".as_ptr(), 2, c"v".as_ptr().cast(), 1);
    }
    let record =
        FutureRecord::to(&name).partition(11).key(b"\xfe").payload("foreign").headers(headers);
    client(&t)?.create::<FutureProducer>()?.send(record, WAIT).await.map_err(|(error, _)| error)?;
    let expected = Message::new("foreign")
        .with_key(&b"\xfe"[..])
        .with_header("ferrybus-failure", "forged")
        .with_header("a\u{fffd}", "v");
    let letters = t.dead_letters(&topic, "workers", 1).await?;
    ensure!(
        *letters[0].message() == expected && letters[0].failure().reason() == "refused",
        "{letters:?}"
    );
    Ok(())
}

async fn a_topics_own_size_limit_is_honoured(t: Fixture) -> Result<()> {
    let name = format!("{}--orders", t.namespace());
    let topic =
        NewTopic::new(&name, 1, TopicReplication::Fixed(1)).set("max.message.bytes", "20000");
    client(&t)?.create::<AdminClient<_>>()?.create_topics([&topic], &AdminOptions::new()).await?;
    drop(t.group(&ORDERS, "workers").await?);
    let [large, behind] = [20_000, 1]
        .map(|size| t.bus().publish_message(&ORDERS, Message::new(vec![0; size]).with_key("a")));
    let kinds = [large.await, behind.await].map(|result| result.err().map(|error| error.kind()));
    ensure!(kinds == [Some(ErrorKind::TooLarge), Some(ErrorKind::EarlierSendFailed)], "{kinds:?}");
    t.publish(&ORDERS, &vec![Message::new(vec![0; 5000]).with_key("a"); 100]).await
}

async fn settings_that_break_a_guarantee_are_refused(t: Fixture) -> Result<()> {
    for (property, value) in
        [("acks", "1"), ("enable.auto.commit", "true"), ("sasl.pasword", "hunter2")]
    {
        let builder = Kafka::builder(&t.url("")).set(property, value);
        let shown = format!(
            "{builder:?} {:?}",
            builder.clone().connect().await.err().context("it was accepted")?
        );
        ensure!(shown.contains(&format!("`{property}`")) && !shown.contains("hunter2"), "{shown}");
    }
    Ok(Kafka::builder(&t.url("")).set("compression.type", "zstd").connect().await.map(drop)?)
}
