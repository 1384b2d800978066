//! Retries, dead letters and replays of what someone else's topic accepted.

use anyhow::{Result, ensure};
use ferrybus::{Filter, Message, Topic};
use ferrybus_contract_tests::{Fixture, JOBS, ORDERS};
use rdkafka::admin::{AdminOptions, NewTopic, TopicReplication};
use rdkafka::producer::{FutureProducer, FutureRecord};

use super::{WAIT, admin, alter, client, create, setting};

crate::native_cases!(
    a_record_that_fits_only_compressed_is_retried_dead_lettered_and_replayed,
    an_ordered_record_that_fits_only_compressed_is_dead_lettered_and_replayed,
    a_copy_that_does_not_fit_raises_its_topics_limit,
    retries_and_replays_last_as_long_as_their_source,
    a_deleted_dead_letter_topic_is_made_again,
);

/// Has a foreign producer send `body`, which fails three times, and is then replayed.
async fn copy_everywhere(t: &Fixture, topic: &Topic, body: &[u8]) -> Result<()> {
    let probe = t.probe();
    let handler = probe.deciding(|_| Err("no".into()));
    let _running = t.group(topic, "workers").await?.on_raw(topic, handler).start().await?;
    let mut config = client(t)?;
    config.set("compression.type", "gzip").set("message.max.bytes", "100000000");
    let name = format!("{}--{}", t.namespace(), topic.name());
    let record = FutureRecord::to(&name).key("a").payload(body);
    config.create::<FutureProducer>()?.send(record, WAIT).await.map_err(|(error, _)| error)?;
    ensure!(t.dead_letters(topic, "workers", 1).await?[0].message().body() == body);
    ensure!(t.bus().dead_letters(topic.name(), "workers").replay(&Filter::all()).await? == 1);
    ensure!(probe.count(4).await?.iter().all(|call| call.message.body() == body));
    Ok(())
}

async fn a_record_that_fits_only_compressed_is_retried_dead_lettered_and_replayed(
    t: Fixture,
) -> Result<()> {
    copy_everywhere(&t, &JOBS, &vec![b'x'; 2_000_000]).await
}

async fn an_ordered_record_that_fits_only_compressed_is_dead_lettered_and_replayed(
    t: Fixture,
) -> Result<()> {
    copy_everywhere(&t, &ORDERS, &vec![b'x'; 2_000_000]).await
}

/// The source's limit is raised after its group was made, and the record does not compress.
async fn a_copy_that_does_not_fit_raises_its_topics_limit(t: Fixture) -> Result<()> {
    drop(t.group(&JOBS, "workers").await?);
    alter(&t, &client(&t)?, &format!("{}--jobs", t.namespace()), "max.message.bytes", "3000000")
        .await?;
    copy_everywhere(&t, &JOBS, &Vec::from_iter((0..2_000_000).map(|_| fastrand::u8(..)))).await
}

async fn retries_and_replays_last_as_long_as_their_source(t: Fixture) -> Result<()> {
    const MONTH: &str = "2592000000";
    for (topic, role) in [(&JOBS, "retry"), (&ORDERS, "replay")] {
        let source = format!("{}--{}", t.namespace(), topic.name());
        let (client, copies) = (client(&t)?, format!("{source}--workers--{role}"));
        let theirs = NewTopic::new(&source, 1, TopicReplication::Fixed(1));
        create(&t, &client, theirs.set("retention.ms", MONTH)).await?;
        drop(t.group(topic, "workers").await?);
        ensure!(setting(&client, &copies, "retention.ms").await? == MONTH);

        alter(&t, &client, &source, "retention.ms", "-1").await?;
        t.connect("").await?.provision(topic, "workers").await?;
        let is_for_ever =
            async || Ok((setting(&client, &copies, "retention.ms").await? == "-1").then_some(()));
        t.eventually("a longer retention", is_for_ever).await?;
        ensure!(setting(&client, &copies, "max.message.bytes").await?.parse::<u32>()? > 1_048_588);
    }
    Ok(())
}

async fn a_deleted_dead_letter_topic_is_made_again(t: Fixture) -> Result<()> {
    let probe = t.probe();
    let handler = probe.deciding(|_| Err("no".into()));
    let _running = t.group(&JOBS, "workers").await?.on_raw(&JOBS, handler).start().await?;
    t.publish(&JOBS, &[Message::new("before")]).await?;
    let queue = t.bus().dead_letters("jobs", "workers");
    t.dead_letters(&JOBS, "workers", 1).await?;
    ensure!(queue.discard(&Filter::all()).await? == 1);
    let dead = format!("{}--jobs--workers--dead", t.namespace());
    admin(&t)?.delete_topics(&[&dead], &AdminOptions::new()).await?;
    t.publish(&JOBS, &[Message::new("after")]).await?;
    ensure!(t.dead_letters(&JOBS, "workers", 1).await?[0].message().body() == b"after");
    Ok(())
}
