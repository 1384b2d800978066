//! Bytes stay bytes.

use ferrybus::{Bytes, Headers};

use super::handlers::{Placed, note};
use super::prelude::*;

cases!("bytes":
    binary_keys_payloads_and_header_values_are_unchanged,
    empty_and_absent_stay_distinct,
    headers_keep_their_order_repeats_and_absent_values,
    many_and_unusual_headers_are_unchanged,
    the_largest_message_can_be_retried_and_dead_lettered,
    a_message_with_no_envelope_is_accepted,
    a_structured_cloud_event_is_read,
);

fn without_envelope(message: &Message) -> Message {
    let headers = message.headers().iter().filter(|(name, _)| !name.starts_with("ce_")).collect();
    Message::from_parts(message.key().cloned(), headers, message.payload().cloned())
}

/// Checks each message at its first attempt, its retry, its dead letter and its replay.
async fn check_every_hop(t: &Fixture, topic: &Topic, messages: &[Message]) -> Result<()> {
    let (failing, fixed, count) = (t.probe(), t.probe(), messages.len());
    let consumer = t.group(topic, GROUP).await?.retry(QUICK.attempts(2));
    let running = consumer
        .on_raw(topic, failing.deciding(|_| Err("x".repeat(10_000).into())))
        .start()
        .await?;
    let sent: Vec<_> = messages
        .iter()
        .enumerate()
        .map(|(id, message)| message.clone().with_id(&id.to_string()))
        .collect();
    t.publish(topic, &sent).await?;
    failing.count(2 * count).await?;
    running.stop().await?;
    let letters = t.dead_letters(topic, GROUP, count).await?;
    t.bus.dead_letters(topic.name(), GROUP).replay(&Filter::all()).await?;
    let running = t.bus.consumer(GROUP).on_raw(topic, fixed.accepting()).start().await?;
    let calls = [failing.seen(), fixed.count(count).await?].concat();
    for arrived in
        calls.iter().map(|call| &call.message).chain(letters.iter().map(|letter| letter.message()))
    {
        let id: usize = arrived.id().context("no id")?.parse()?;
        ensure!(
            without_envelope(arrived) == messages[id],
            "message {id} changed; its headers are {:?}",
            arrived.headers()
        );
    }
    Ok(running.stop().await?)
}

async fn binary_keys_payloads_and_header_values_are_unchanged(t: Fixture) -> Result<()> {
    let every_byte: Vec<u8> = (0..=255).collect();
    let messages = [
        Message::new(every_byte.clone())
            .with_key(every_byte.clone())
            .with_header("binary", &every_byte),
        Message::new("\u{feff}ünï\r\n\0\u{ffff}<&>")
            .with_key("ключ with spaces")
            .with_header("text", " é\r\n"),
        // It looks encoded, but nothing says that it is.
        Message::new("aGVsbG8=").with_key("aGVsbG8=").with_header("text", "aGVsbG8="),
    ];
    check_every_hop(&t, &JOBS, &messages).await?;
    check_every_hop(&t, &ORDERS, &messages).await
}

async fn empty_and_absent_stay_distinct(t: Fixture) -> Result<()> {
    let forms = || [None, Some(Bytes::new())];
    let messages = forms().into_iter().flat_map(|key| {
        forms().map(|payload| Message::from_parts(key.clone(), Headers::new(), payload))
    });
    let messages: Vec<_> = messages.collect();
    check_every_hop(&t, &JOBS, &messages).await?;
    check_every_hop(&t, &ORDERS, &messages[2..]).await
}

async fn headers_keep_their_order_repeats_and_absent_values(t: Fixture) -> Result<()> {
    let headers = Headers::from_iter([
        ("z", Some(&b"1"[..])),
        ("a", None),
        ("z", Some(b"2")),
        ("m", Some(b"")),
        ("z", Some(b"1")),
    ]);
    let plain = Headers::from_iter([("absent", None), ("empty", Some(&b""[..]))]);
    check_every_hop(
        &t,
        &JOBS,
        &[headers, plain].map(|headers| Message::from_parts(None, headers, Some("x".into()))),
    )
    .await
}

async fn many_and_unusual_headers_are_unchanged(t: Fixture) -> Result<()> {
    let with = |names: Vec<String>| {
        names.iter().fold(Message::new("x"), |message, name| message.with_header(name, "v"))
    };
    let unusual = [
        "CC",
        "x-death",
        "x-delivery-count",
        "ce-id",
        "AWS.Thing",
        "googclient",
        "a..b",
        "näme",
        "with space",
        "content-type",
    ];
    let messages = [
        with((0..10).map(|n| format!("h{n}")).collect()),
        with((0..150).map(|n| format!("h{n}")).collect()),
        with(unusual.map(String::from).into()),
        with(vec!["n".repeat(255)]).with_header("long", "v".repeat(5000)),
    ];
    check_every_hop(&t, &JOBS, &messages).await
}

async fn the_largest_message_can_be_retried_and_dead_lettered(t: Fixture) -> Result<()> {
    const ENVELOPE: usize = 200;
    let limits = t.bus.capabilities();
    let noise = |length| {
        let mut bytes = vec![0; length];
        fastrand::fill(&mut bytes);
        bytes
    };
    let headers = Message::default()
        .with_header("z", noise(limits.max_header_bytes - ENVELOPE - 20))
        .with_header("a", "");
    let message =
        headers.clone().with_payload(noise(limits.max_message_bytes - ENVELOPE - headers.size()));
    check_every_hop(&t, &JOBS, &[message]).await
}

/// Sends as another client would: nothing is added.
async fn send_bare(t: &Fixture, topic: &Topic, messages: &[Message]) -> Result<()> {
    let adapter = t.adapter().await?;
    for message in messages {
        adapter
            .sender(topic)
            .await?
            .send(std::slice::from_ref(message))
            .await
            .into_iter()
            .collect::<ferrybus::Result<()>>()?;
    }
    Ok(())
}

async fn a_message_with_no_envelope_is_accepted(t: Fixture) -> Result<()> {
    let probe = t.probe();
    let consumer = t.group(&JOBS, GROUP).await?;
    let _running =
        consumer.on_raw(&JOBS, probe.deciding(|call| fail_if(call.attempt == 1))).start().await?;
    let bare = [
        Message::new("bare"),
        Message::new("odd").with_header("ce_id", [0xff]).with_header("ce_time", "never"),
    ];
    send_bare(&t, &JOBS, &bare).await?;
    for call in probe.count(4).await? {
        ensure!(
            bare.contains(&call.message)
                && call.message.id().is_none()
                && call.message.time().is_none(),
            "{call:?}"
        );
    }
    Ok(())
}

async fn a_structured_cloud_event_is_read(t: Fixture) -> Result<()> {
    let probe = t.probe();
    let _running =
        t.group(&ORDERS, GROUP).await?.state(probe.clone()).on(note::<Placed>).start().await?;
    let event = r#"{"specversion":"1.0","id":"theirs","source":"/other","type":"order.placed","data":{"id":5}}"#;
    let structured = ["{broken", event]
        .map(|json| keyed("5", json).with_header("content-type", "application/cloudevents+json"));
    send_bare(&t, &ORDERS, &structured).await?;
    ensure_eq!(probe.text(r#"{"id":5}"#).await?.message.id(), Some("theirs"));
    ensure_eq!(*t.dead_letters(&ORDERS, GROUP, 1).await?[0].message(), structured[0]);
    Ok(())
}
