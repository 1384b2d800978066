//! What only Kafka can get wrong, checked with its own client.

pub mod cluster;
mod copies;
mod first_sends;
mod members;
mod offsets;
mod release_1;
mod reply_gate;

use std::time::{Duration, SystemTime};

use anyhow::{Context as _, Result, ensure};
use ferrybus::{Bus, ErrorKind, HandlerError, Kafka, Message};
use ferrybus_contract_tests::{Fixture, JOBS, ORDERS, Target};
use rdkafka::admin::{
    AdminClient, AdminOptions, AlterConfig, NewTopic, ResourceSpecifier, TopicReplication,
};
use rdkafka::client::DefaultClientContext;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer, StreamConsumer};
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{FutureProducer, FutureRecord};
use rdkafka::{ClientConfig, Message as _, Offset, TopicPartitionList};

const WAIT: Duration = Duration::from_secs(30);

crate::native_cases!(
    keys_go_where_the_java_client_puts_them,
    a_header_name_that_is_not_utf8_is_accepted,
    a_topics_own_size_limit_is_honoured,
    settings_that_break_a_guarantee_are_refused,
    a_new_group_starts_at_the_end_or_at_a_time_and_only_once,
    a_topic_and_a_group_that_someone_else_named_can_be_used,
    a_full_rung_resumes_where_it_paused,
    a_full_rung_resumes_after_a_rebalance,
    a_rebalance_waits_for_a_handler_until_the_shutdown_timeout,
);

/// `is_native` says whether the tests may run Kafka's tools, and start more servers.
pub fn add_all(target: Target, is_native: bool) -> Target {
    let anywhere = [add_cases, copies::add_cases, offsets::add_cases, release_1::add_cases];
    let target = anywhere.iter().fold(target, |target, add| add(target));
    let native = [members::add_cases, cluster::add_cases, first_sends::add_cases];
    if is_native { native.iter().fold(target, |target, add| add(target)) } else { target }
}

pub fn client(t: &Fixture) -> Result<ClientConfig> {
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", ferrybus::adapter::BrokerUrl::parse(&t.url(""))?.address());
    config.set("group.id", format!("{}--workers", t.namespace()));
    Ok(config)
}

fn admin(t: &Fixture) -> Result<AdminClient<DefaultClientContext>> {
    Ok(client(t)?.create()?)
}

/// Creates a topic as another team would, and waits until it can be written.
async fn create(t: &Fixture, client: &ClientConfig, topic: NewTopic<'_>) -> Result<()> {
    let admin: AdminClient<_> = client.create()?;
    let created = admin.create_topics([&topic], &AdminOptions::new()).await?;
    ensure!(created[0].is_ok(), "{created:?}");
    let reader: BaseConsumer = client.create()?;
    let is_led = async || Ok(reader.fetch_watermarks(topic.name, 0, WAIT).ok().map(drop));
    t.eventually("the topic", is_led).await
}

async fn setting(client: &ClientConfig, topic: &str, name: &str) -> Result<String> {
    let admin: AdminClient<_> = client.create()?;
    let mut found =
        admin.describe_configs([&ResourceSpecifier::Topic(topic)], &AdminOptions::new()).await?;
    found.remove(0)?.get(name).and_then(|entry| entry.value.clone()).context("it is not set")
}

async fn alter(
    t: &Fixture,
    client: &ClientConfig,
    topic: &str,
    name: &str,
    value: &str,
) -> Result<()> {
    let admin: AdminClient<_> = client.create()?;
    let change = AlterConfig::new(ResourceSpecifier::Topic(topic)).set(name, value);
    let changed = admin.alter_configs([&change], &AdminOptions::new()).await?;
    ensure!(changed[0].is_ok(), "{changed:?}");
    let has_changed = async || Ok((setting(client, topic, name).await? == value).then_some(()));
    t.eventually("the setting", has_changed).await
}

/// The offset and metadata of the group's commit in a topic's first partition.
fn committed(t: &Fixture, topic: &str) -> Result<(Offset, String)> {
    let mut partition = TopicPartitionList::new();
    partition.add_partition(topic, 0);
    let commits = client(t)?.create::<BaseConsumer>()?.committed_offsets(partition, WAIT)?;
    let commit = &commits.elements()[0];
    Ok((commit.offset(), commit.metadata().to_owned()))
}

/// Commits from outside the group, as an operator's tool does.
fn commit(t: &Fixture, topic: &str, partition: i32, offset: i64, metadata: &str) -> Result<()> {
    let mut list = TopicPartitionList::new();
    let mut entry = list.add_partition(topic, partition);
    entry.set_offset(Offset::Offset(offset))?;
    entry.set_metadata(metadata);
    Ok(client(t)?.create::<BaseConsumer>()?.commit(&list, CommitMode::Sync)?)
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
    for (property, value) in [
        ("acks", "1"),
        ("enable.auto.commit", "true"),
        ("max.in.flight", "5"),
        ("max.in.flight.requests.per.connection", "5"),
        ("retries", "1"),
        ("message.send.max.retries", "1"),
        ("topic.message.timeout.ms", "1000"),
        ("topic.delivery.timeout.ms", "1000"),
        ("topic.auto.offset.reset", "latest"),
        ("sasl.pasword", "hunter2"),
    ] {
        let builder = Kafka::builder(&t.url("")).set(property, value);
        let shown = format!(
            "{builder:?} {:?}",
            builder.clone().connect().await.err().context("it was accepted")?
        );
        ensure!(shown.contains(&format!("`{property}`")) && !shown.contains("hunter2"), "{shown}");
    }
    Ok(Kafka::builder(&t.url("")).set("compression.type", "zstd").connect().await.map(drop)?)
}

async fn a_new_group_starts_at_the_end_or_at_a_time_and_only_once(t: Fixture) -> Result<()> {
    let messages = |text: &'static str| {
        vec![Message::new(text).with_key("a"), Message::new(text).with_key("c")]
    };
    let drain = async |bus: &Bus, group: &str, expected: &[&str]| {
        let probe = t.probe();
        t.adopt(&ORDERS, group);
        let running = bus.consumer(group).on_raw(&ORDERS, probe.accepting()).start().await?;
        probe.count(expected.len()).await?;
        t.finish(running).await?;
        let mut texts = probe.texts();
        texts.sort();
        ensure!(texts == expected, "group {group} saw {texts:?}");
        Ok(())
    };
    t.publish(&ORDERS, &messages("1")).await?;
    tokio::time::sleep(Duration::from_millis(5)).await;
    let between = humantime::format_rfc3339_millis(SystemTime::now());
    t.publish(&ORDERS, &messages("2")).await?;
    drain(&t.connect(&format!("start={between}")).await?, "timed", &["2", "2"]).await?;
    let at_end = t.connect("start=end").await?;
    at_end.provision(&ORDERS, "late").await?;
    t.publish(&ORDERS, &messages("3")).await?;
    drain(&at_end, "late", &["3", "3"]).await?;
    t.publish(&ORDERS, &messages("4")).await?;
    drain(&at_end, "late", &["4", "4"]).await?;

    // A group that is running already takes the start from one of its members.
    let probe = t.probe();
    let member = t.group(&JOBS, "busy").await?.on_raw(&JOBS, probe.accepting()).start().await?;
    t.within("the member to join", member.ready()).await?;
    drain(&at_end, "busy", &[]).await?;
    t.publish(&ORDERS, &messages("5")).await?;
    drain(&at_end, "busy", &["5", "5"]).await
}

async fn a_topic_and_a_group_that_someone_else_named_can_be_used(t: Fixture) -> Result<()> {
    let name = format!("_Their--{}", t.namespace());
    let topic = NewTopic::new(&name, 1, TopicReplication::Fixed(1));
    client(&t)?.create::<AdminClient<_>>()?.create_topics([&topic], &AdminOptions::new()).await?;
    let bus = t.connect(&format!("provision=false&alias=jobs:{name}&alias=workers:{name}")).await?;
    t.eventually("the topic", async || {
        Ok(bus.publish_message(&JOBS, Message::new("job")).await.ok())
    })
    .await?;
    let probe = t.probe();
    let consumer = || bus.consumer("workers").on_raw(&JOBS, probe.accepting());
    let refusal = consumer().start().await.err().context("it started with nowhere to retry")?;
    ensure!(refusal.to_string().contains("--jobs--workers--retry"), "{refusal}");
    bus.provision(&JOBS, "workers").await?;
    consumer().run_until(probe.text("job")).await?;
    let mut partition = TopicPartitionList::new();
    partition.add_partition(&name, 0);
    let reader: BaseConsumer = client(&t)?.set("group.id", &name).create()?;
    bus.delete_group(&JOBS, "workers").await?;
    bus.delete_topic(&JOBS).await?;
    // Their topic and their group's commit are still there.
    ensure!(reader.fetch_watermarks(&name, 0, WAIT)? == (0, 1));
    ensure!(reader.committed_offsets(partition, WAIT)?.elements()[0].offset() == Offset::Offset(1));
    Ok(admin(&t)?.delete_topics(&[&name], &AdminOptions::new()).await.map(drop)?)
}

/// Puts 3 MiB of retries on one rung, and maybe has an instance come and go while they wait.
async fn fill_a_rung(t: &Fixture, rebalance: bool) -> Result<()> {
    const COUNT: usize = 96;
    let probe = t.probe();
    let start = async || {
        let handler = probe.deciding(|call| match call.attempt {
            1 => Err(HandlerError::retry_after(Duration::from_secs(8), "later")),
            _ => Ok(()),
        });
        anyhow::Ok(t.group(&JOBS, "workers").await?.on_raw(&JOBS, handler).start().await?)
    };
    let running = start().await?;
    let message = |number| Message::new(format!("{number:<32768}"));
    t.publish(&JOBS, &Vec::from_iter((0..COUNT).map(message))).await?;
    probe.count(COUNT).await?;
    if rebalance {
        start().await?.stop().await?;
    }
    probe.count(2 * COUNT).await?;
    t.finish(running).await?;
    let mut calls = [0; COUNT];
    for text in probe.texts() {
        calls[text.trim().parse::<usize>()?] += 1;
    }
    ensure!(calls == [2; COUNT], "{calls:?}");
    Ok(())
}

async fn a_full_rung_resumes_where_it_paused(t: Fixture) -> Result<()> {
    fill_a_rung(&t, false).await
}

async fn a_full_rung_resumes_after_a_rebalance(t: Fixture) -> Result<()> {
    fill_a_rung(&t, true).await
}

async fn a_rebalance_waits_for_a_handler_until_the_shutdown_timeout(t: Fixture) -> Result<()> {
    let (started, done) = (t.probe(), t.probe());
    let start = async || {
        let started = started.clone();
        let handler = done.completing(move |call| {
            started.push(call);
            async {
                tokio::time::sleep(Duration::from_secs(16)).await;
                Ok(())
            }
        });
        let consumer = t.group(&JOBS, "workers").await?.shutdown_timeout(WAIT);
        anyhow::Ok(consumer.handler_timeout(WAIT).on_raw(&JOBS, handler).start().await?)
    };
    let first = start().await?;
    t.publish(&JOBS, &[Message::new("slow")]).await?;
    started.count(1).await?;
    let second = start().await?;
    done.count(1).await?;
    t.finish(second).await?;
    t.finish(first).await?;
    ensure!(started.texts() == ["slow"], "it was cancelled and repeated");
    Ok(())
}
