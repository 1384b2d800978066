//! A partition accepts any sequence number from a producer that it has not seen yet. If it refuses
//! the first request and stores the second, librdkafka reports both as stored.

use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use ferrybus::{Bus, ErrorKind, Kafka, Message, Topic};
use ferrybus_contract_tests::{Fixture, JOBS};
use rdkafka::admin::{NewTopic, TopicReplication};
use rdkafka::consumer::{Consumer, StreamConsumer};
use rdkafka::{Message as _, Offset, TopicPartitionList};

use super::cluster::{client, connect, run_nodes};
use super::reply_gate::ReplyGate;
use super::{WAIT, alter, create};

crate::native_cases!(
    ; alone:
    a_refused_first_send_is_not_overtaken_by_the_next,
    a_refused_first_send_is_not_lost_when_another_topic_fails,
);

/// It refuses a message that has no key.
const COMPACTED: Topic = Topic::unordered("compacted");

/// Has node 1 refuse `first`, and holds that reply until the partition is writable again, `second`
/// is queued, and `meanwhile` has run. Returns what the partition then stores.
async fn refuse_the_first(
    t: &Fixture,
    meanwhile: impl AsyncFnOnce(&Bus) -> Result<()>,
) -> Result<Vec<String>> {
    run_nodes(t, 2).await?;
    let [name, compacted] = ["jobs", "compacted"].map(|it| format!("{}--{it}", t.namespace()));
    let jobs = NewTopic::new(&name, 1, TopicReplication::Variable(&[&[1, 2, 3]]));
    create(t, &client(), jobs.set("min.insync.replicas", "3")).await?;
    let compacted = NewTopic::new(&compacted, 1, TopicReplication::Variable(&[&[2]]));
    create(t, &client(), compacted.set("cleanup.policy", "compact")).await?;
    let (gate, _node_2) =
        tokio::try_join!(ReplyGate::forward(19195, 19194), ReplyGate::forward(19295, 19294))?;
    let url = format!("kafka://127.0.0.1:19195?namespace={}", t.namespace());
    // The connection must outlast the held reply.
    let kafka = Kafka::builder(&url).set("socket.timeout.ms", "120000").connect().await?;
    let bus = Bus::new(kafka).with_timeout(2 * WAIT);
    bus.publish_message(&COMPACTED, Message::new("known").with_key("a")).await?;

    let closed = gate.close().await;
    let first = bus.publish_message(&JOBS, Message::new("first"));
    t.within("the refusal", gate.holds_a_reply()).await?;
    alter(t, &client(), &name, "min.insync.replicas", "2").await?;
    connect(t).await?.publish_message(&JOBS, Message::new("writable")).await?;
    let second = bus.publish_message(&JOBS, Message::new("second"));
    // Nothing outside librdkafka shows that it has built a request and is keeping it.
    tokio::time::sleep(Duration::from_secs(1)).await;
    meanwhile(&bus).await?;
    drop(closed);
    tokio::try_join!(first, second)?;
    stored(t, &name).await
}

async fn stored(t: &Fixture, topic: &str) -> Result<Vec<String>> {
    // Reading fails if the client first asks the node that is down.
    let reader: StreamConsumer = client().set("bootstrap.servers", "127.0.0.1:19192").create()?;
    let mut partition = TopicPartitionList::new();
    partition.add_partition_offset(topic, 0, Offset::Beginning)?;
    reader.assign(&partition)?;
    let mut texts = Vec::new();
    for _ in 0..reader.fetch_watermarks(topic, 0, WAIT)?.1 {
        let record = t.within("a record", reader.recv()).await??;
        texts.push(record.payload_view::<str>().context("no payload")??.to_owned());
    }
    Ok(texts)
}

async fn a_refused_first_send_is_not_overtaken_by_the_next(t: Fixture) -> Result<()> {
    let stored = refuse_the_first(&t, async |_| Ok(())).await?;
    ensure!(stored == ["writable", "first", "second"], "{stored:?}");
    Ok(())
}

/// After a permanent failure, librdkafka sends the requests that it has built, whatever was refused.
async fn a_refused_first_send_is_not_lost_when_another_topic_fails(t: Fixture) -> Result<()> {
    let fail = async |bus: &Bus| {
        let result = bus.publish_message(&COMPACTED, Message::new("no key")).await;
        ensure!(
            result.as_ref().is_err_and(|it| it.kind() == ErrorKind::InvalidMessage),
            "{result:?}"
        );
        Ok(())
    };
    let mut stored = refuse_the_first(&t, fail).await?;
    stored.sort();
    ensure!(stored == ["first", "second", "writable"], "{stored:?}");
    Ok(())
}
