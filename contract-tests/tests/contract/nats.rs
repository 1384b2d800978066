//! NATS with streams, consumers and messages that ferrybus did not make.

use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use async_nats::{Client, ConnectOptions, HeaderMap, ServerAddr};
use ferrybus::adapter::BrokerUrl;
use ferrybus::{Bus, ErrorKind, Filter, HandlerError, Message, Topic};
use ferrybus_contract_tests::{Fixture, JOBS, Unsupported};
use ferrybus_test_servers::TestBroker;
use futures_util::StreamExt;
use futures_util::future::try_join_all;
use serde_json::{Value, json};
use tokio::task::spawn_blocking;

crate::native_cases!(
    headers_follow_the_cloud_events_binding,
    a_foreign_message_keeps_its_headers_through_a_retry_and_a_replay,
    a_foreign_stream_is_read_in_order_and_published_to_by_its_subject,
    a_consumer_that_would_drop_messages_is_refused,
    messages_that_a_stream_dropped_unread_are_reported,
    a_full_stream_refuses_a_publish,
    a_foreign_message_that_leaves_little_room_is_dead_lettered,
    a_subject_that_no_consumer_takes_is_refused,
    a_consumer_with_small_limits_is_drained,
    a_handover_of_many_megabytes_keeps_order,
    what_format_1_stored_still_opens,
    ; alone: a_cluster_of_three_hands_a_partition_over_in_order,
);

const GROUP: &str = "workers";

async fn client(t: &Fixture) -> Result<Client> {
    let server: ServerAddr = BrokerUrl::parse(&t.url(""))?.without_options()?.parse()?;
    Ok(ConnectOptions::with_user_and_password("nats".into(), "nats".into()).connect(server).await?)
}

async fn ask(
    client: &Client,
    subject: String,
    headers: &[(&str, &str)],
    body: String,
) -> Result<()> {
    let mut map = HeaderMap::new();
    headers.iter().for_each(|(name, value)| map.append(*name, *value));
    let answer = client.request_with_headers(subject, map, body.into()).await?;
    let answer: Value = serde_json::from_slice(&answer.payload)?;
    ensure!(answer["error"].is_null(), "{answer}");
    Ok(())
}

/// Creates `jobs` as its owner might, with no word of ferrybus in it.
async fn their_stream(t: &Fixture, client: &Client, mut config: Value) -> Result<String> {
    let name = format!("{}--jobs", t.namespace());
    config["name"] = name.clone().into();
    t.adopt(&JOBS, GROUP);
    ask(client, format!("$JS.API.STREAM.CREATE.{name}"), &[], config.to_string())
        .await
        .map(|()| name)
}

async fn headers_follow_the_cloud_events_binding(t: Fixture) -> Result<()> {
    drop(t.group(&JOBS, GROUP).await?);
    let client = client(&t).await?;
    let mut listening = client.subscribe(format!("{}--jobs", t.namespace())).await?;
    client.request("$JS.API.INFO", "".into()).await?;
    let event = Message::new("")
        .with_id("50% \"€\"")
        .with_type("paid")
        .with_header("content-type", "text/plain");
    t.publish(&JOBS, &[event]).await?;
    let seen = t.within("the message", listening.next()).await?.context("no message")?;
    let headers = seen.headers.context("no headers")?;
    let found = ["ce-id", "ce-type", "ce-specversion", "ce-datacontenttype"]
        .map(|name| headers.get(name).map(|it| it.as_str()));
    ensure!(
        found == ["50%25%20%22%E2%82%AC%22", "paid", "1.0", "text/plain"].map(Some),
        "{found:?}"
    );
    ensure!(seen.payload.is_empty() && headers.len() == 6, "{headers:?}");
    Ok(())
}

/// The server would take each copy for a duplicate if it kept its `Nats-Msg-Id`.
async fn a_foreign_message_keeps_its_headers_through_a_retry_and_a_replay(
    t: Fixture,
) -> Result<()> {
    let (probe, client) = (t.probe(), client(&t).await?);
    let _running = t
        .group(&JOBS, GROUP)
        .await?
        .on_raw(&JOBS, probe.deciding(|_| Err("no".into())))
        .start()
        .await?;
    let headers = [
        ("Nats-Msg-Id", "1"),
        ("tag", "b"),
        ("tag", "a"),
        ("ce-id", "a%20b"),
        ("ce-datacontenttype", "text/csv"),
    ];
    ask(&client, format!("{}--jobs", t.namespace()), &headers, "theirs".into()).await?;
    t.dead_letters(&JOBS, GROUP, 1).await?;
    t.bus().dead_letters(JOBS.name(), GROUP).replay(&Filter::all()).await?;
    let expected = [("Nats-Msg-Id", "1"), ("content-type", "text/csv"), ("tag", "b"), ("tag", "a")];
    let expected =
        expected.iter().fold(Message::new("theirs").with_id("a b"), |it, (name, value)| {
            it.with_header(name, value)
        });
    let seen = probe.count(6).await?;
    ensure!(seen.iter().all(|call| call.message == expected), "{seen:?}");
    Ok(())
}

async fn a_foreign_stream_is_read_in_order_and_published_to_by_its_subject(
    t: Fixture,
) -> Result<()> {
    let (client, probe, root, topic) =
        (client(&t).await?, t.probe(), t.namespace(), Topic::ordered("jobs"));
    their_stream(&t, &client, json!({"subjects": [format!("{root}.>")]})).await?;
    let later_ones_are_quicker = probe.completing(async |call| {
        let number: u64 = call.text[2..].parse()?;
        tokio::time::sleep(Duration::from_millis(40 - 2 * number)).await;
        Ok(())
    });
    let consumer = t.group(&topic, GROUP).await?.on_raw(&topic, later_ones_are_quicker);
    for n in 0..20 {
        ask(&client, format!("{root}.eu"), &[], format!("k:{n}")).await?;
    }
    let _running = consumer.start().await?;
    let ours = Message::new("k:20").with_key("k");
    let refusal =
        t.bus().publish_message(&topic, ours.clone()).await.err().context("it went somewhere")?;
    ensure!(
        refusal.kind() == ErrorKind::Config && refusal.to_string().contains("`subject`"),
        "{refusal}"
    );
    for wrong in [format!("{root}.*.us"), "elsewhere".to_owned()] {
        let bus = t.connect(&format!("subject=jobs:{wrong}")).await?;
        let refusal =
            bus.publish_message(&topic, ours.clone()).await.err().context("it was sent")?;
        ensure!(refusal.kind() == ErrorKind::Config, "{refusal}");
    }
    let theirs = probe.count(20).await?.remove(0).message;
    let subject = format!("{root}.eu");
    ensure!(
        theirs
            == Message::new("k:0").with_key(subject.clone()).with_header("nats-subject", subject),
        "{theirs:?}"
    );
    t.connect(&format!("subject=jobs:{root}.us")).await?.publish_message(&topic, ours).await?;
    probe.count(21).await?;
    probe.check_key_order()
}

async fn a_consumer_that_would_drop_messages_is_refused(t: Fixture) -> Result<()> {
    let client = client(&t).await?;
    let stream = their_stream(&t, &client, json!({})).await?;
    for (name, policy, most, setting) in
        [("few", "explicit", 5, "max_deliver=5"), ("careless", "none", -1, "ack_policy")]
    {
        let config = json!({"durable_name": name, "ack_policy": policy, "max_deliver": most});
        let request = json!({"stream_name": stream, "config": config}).to_string();
        ask(&client, format!("$JS.API.CONSUMER.CREATE.{stream}.{name}"), &[], request).await?;
        let bus = t.connect(&format!("alias=jobs--{GROUP}--main:{name}")).await?;
        let refusal = bus
            .consumer(GROUP)
            .on_raw(&JOBS, t.probe().accepting())
            .start()
            .await
            .err()
            .context("it started")?;
        ensure!(
            refusal.kind() == ErrorKind::Config
                && [name, setting].iter().all(|it| refusal.to_string().contains(it)),
            "{refusal}"
        );
    }
    Ok(())
}

async fn messages_that_a_stream_dropped_unread_are_reported(t: Fixture) -> Result<()> {
    their_stream(&t, &client(&t).await?, json!({"max_msgs": 2})).await?;
    let consumer = t.group(&JOBS, GROUP).await?.on_raw(&JOBS, t.probe().accepting());
    t.publish(&JOBS, &vec![Message::new("job"); 5]).await?;
    let counts = t.bus().counts(JOBS.name(), GROUP).await?;
    ensure!((counts.lost, counts.backlog) == (3, Some(2)), "{counts:?}");
    let _running = consumer.start().await?;
    t.complaint(t.bus(), "dropped them unread").await.map(drop)
}

async fn a_full_stream_refuses_a_publish(t: Fixture) -> Result<()> {
    their_stream(&t, &client(&t).await?, json!({"max_msgs": 1, "discard": "new"})).await?;
    drop(t.group(&JOBS, GROUP).await?);
    t.publish(&JOBS, &[Message::new("fits")]).await?;
    let refusal =
        t.bus().publish_message(&JOBS, Message::new("over")).await.err().context("it fitted")?;
    ensure!(refusal.kind() == ErrorKind::Overloaded, "{refusal:?}");
    Ok(())
}

async fn a_foreign_message_that_leaves_little_room_is_dead_lettered(t: Fixture) -> Result<()> {
    let (client, refuse) = (client(&t).await?, |_: &_| Err("no".repeat(1000).into()));
    let _running =
        t.group(&JOBS, GROUP).await?.on_raw(&JOBS, t.probe().deciding(refuse)).start().await?;
    let body = "x".repeat(client.max_payload() - 1000);
    ask(&client, format!("{}--jobs", t.namespace()), &[], body.clone()).await?;
    let dead = t.dead_letters(&JOBS, GROUP, 1).await?.remove(0);
    ensure!(dead.message().body() == body.as_bytes() && dead.failure().attempts() == 3);
    Ok(())
}

async fn their_consumer(client: &Client, stream: &str, mut config: Value) -> Result<()> {
    (config["durable_name"], config["ack_policy"]) = ("theirs".into(), "explicit".into());
    let request = json!({"stream_name": stream, "config": config}).to_string();
    ask(client, format!("$JS.API.CONSUMER.CREATE.{stream}.theirs"), &[], request).await
}

async fn a_subject_that_no_consumer_takes_is_refused(t: Fixture) -> Result<()> {
    let (client, root) = (client(&t).await?, t.namespace());
    let config = json!({"subjects": [format!("{root}.>")], "retention": "interest"});
    let stream = their_stream(&t, &client, config).await?;
    their_consumer(&client, &stream, json!({"filter_subject": format!("{root}.*.paid")})).await?;
    for (subject, refusal) in [
        ("eu.paid", None),
        ("eu.made", Some(ErrorKind::NoGroup)),
        ("eu.paid.x", Some(ErrorKind::NoGroup)),
    ] {
        let bus = t.connect(&format!("subject=jobs:{root}.{subject}")).await?;
        let result = bus.publish_message(&JOBS, Message::new("job")).await;
        ensure!(result.as_ref().err().map(|it| it.kind()) == refusal, "{subject}: {result:?}");
    }
    Ok(())
}

async fn a_consumer_with_small_limits_is_drained(t: Fixture) -> Result<()> {
    let (client, probe) = (client(&t).await?, t.probe());
    let stream = their_stream(&t, &client, json!({})).await?;
    their_consumer(&client, &stream, json!({"max_batch": 7, "max_ack_pending": 10})).await?;
    let messages = Vec::from_iter((0..100).map(|n| Message::new(n.to_string())));
    t.publish(&JOBS, &messages).await?;
    let bus = t.connect(&format!("alias=jobs--{GROUP}--main:theirs")).await?;
    bus.consumer(GROUP).on_raw(&JOBS, probe.accepting()).run_until(probe.count(100)).await?;
    probe.check_once_each(&messages)
}

/// The first instance leaves 10 MB of one partition unfinished, and the second must not start afresh.
async fn hand_over(t: &Fixture, bus: &Bus) -> Result<()> {
    let (topic, probe) = (Topic::ordered("large").with_partitions(1), t.probe());
    bus.provision(&topic, GROUP).await?;
    let message = |n| {
        Message::new(format!("k{}:{}{}", n % 50, n / 50, " ".repeat(100_000)))
            .with_key(format!("k{}", n % 50))
    };
    try_join_all((0..100).map(|n| bus.publish_message(&topic, message(n)))).await?;
    let stalling =
        probe.deciding(|_| Err(HandlerError::retry_after(Duration::from_secs(600), "later")));
    let first = bus.consumer(GROUP).circuit_breaker(false).on_raw(&topic, stalling);
    first.run_until(probe.count(50)).await?;
    let (started, done) = (t.probe(), t.probe());
    let starting = started.clone();
    let slowly = done.completing(move |call| {
        starting.push(call);
        async {
            tokio::time::sleep(Duration::from_millis(500)).await;
            Ok(())
        }
    });
    bus.consumer(GROUP).on_raw(&topic, slowly).run_until(done.count(100)).await?;
    bus.delete_group(&topic, GROUP).await.and(bus.delete_topic(&topic).await)?;
    started.check_once_each(&Vec::from_iter((0..100).map(message))).and(done.check_key_order())
}

async fn a_handover_of_many_megabytes_keeps_order(t: Fixture) -> Result<()> {
    hand_over(&t, t.bus()).await
}

/// A cluster delivers only once a majority has noted that, so its answers come in another order.
async fn a_cluster_of_three_hands_a_partition_over_in_order(t: Fixture) -> Result<()> {
    let is_native = t.url("").contains(":14222?");
    ensure!(is_native, Unsupported("the cluster runs only beside the native server"));
    let start = |node| spawn_blocking(move || TestBroker::native(&format!("nats-{node}")));
    let nodes =
        try_join_all([1, 2, 3].map(start)).await?.into_iter().collect::<Result<Vec<_>>>()?;
    let bus = ferrybus::connect(&format!("{}?namespace={}", nodes[0].url, t.namespace())).await?;
    // The nodes have a leader a moment before they can all take a stream.
    t.eventually("the cluster", async || Ok(bus.provision(&JOBS, GROUP).await.ok())).await?;
    hand_over(&t, &bus).await
}

async fn what_format_1_stored_still_opens(t: Fixture) -> Result<()> {
    let (client, probe) = (client(&t).await?, t.probe());
    let consumer = t.group(&JOBS, GROUP).await?;
    for line in include_str!("../fixtures/nats-1.jsonl").lines() {
        let (subject, headers, body): (String, Vec<(String, String)>, String) =
            serde_json::from_str(line)?;
        let headers = Vec::from_iter(headers.iter().map(|(name, value)| (&**name, &**value)));
        ask(&client, format!("{}--{subject}", t.namespace()), &headers, body).await?;
    }
    let adapter = ferrybus::Nats::connect(&t.url("")).await?;
    let records =
        ferrybus::adapter::Adapter::records(&adapter, "jobs", GROUP).context("no records")?;
    ensure!(records.read().await?["kept"] == "yes");
    let dead = t.dead_letters(&JOBS, GROUP, 1).await?.remove(0);
    ensure!(
        (dead.id(), dead.failure().reason(), dead.message().body()) == ("d1", "refused", b"dead"),
        "{dead:?}"
    );
    let refusing = probe.deciding(|_| Err(HandlerError::permanent("again")));
    consumer.on_raw(&JOBS, refusing).run_until(probe.count(2)).await?;
    let (new, retry) = (probe.text("new").await?, probe.text("retry").await?);
    ensure!(
        (new.message.key().map(|key| &key[..]), new.message.id(), retry.attempt)
            == (Some(&b"k"[..]), Some("n 1"), 2)
    );
    Ok(())
}
