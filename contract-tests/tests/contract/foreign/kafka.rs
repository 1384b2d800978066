use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use ferrybus::{FailureKind, Filter};
use ferrybus_contract_tests::{Fixture, Unsupported};
use rdkafka::Message as _;
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};
use rdkafka::consumer::{Consumer, StreamConsumer};
use rdkafka::message::{Header, Headers, OwnedHeaders};
use rdkafka::producer::{FutureProducer, FutureRecord};
use tokio::process::Command;

use super::wait_for;
use crate::kafka::client;

crate::native_cases!(what_spring_dead_lettered_is_read_and_replayed,);

const SPRING: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/spring/run.sh");
/// The script exits with this status if a tool is missing, unless `CI` is set.
const MISSING_TOOL: i32 = 69;

async fn what_spring_dead_lettered_is_read_and_replayed(t: Fixture) -> Result<()> {
    let installed = Command::new(SPRING).status().await?;
    ensure!(
        installed.code() != Some(MISSING_TOOL),
        Unsupported("Spring needs JDK 17 or later and Maven, or micromamba to install them")
    );
    ensure!(installed.success(), "Spring could not be installed");
    let names = ["plain", "retried", "plain-dlt", "retried-dlt", "retried-retry"]
        .map(|name| format!("{}-{name}", t.namespace()));
    let [plain, retried, plain_dlt, retried_dlt, _] = &names;
    let (config, options) = (client(&t)?, AdminOptions::new());
    let (admin, producer): (AdminClient<_>, FutureProducer) = (config.create()?, config.create()?);
    admin
        .create_topics(
            &names.each_ref().map(|name| NewTopic::new(name, 3, TopicReplication::Fixed(1))),
            &options,
        )
        .await?;
    let sent: [(_, _, &[u8]); 4] = [
        (plain, 2, &[0, 0, 0, 7]),
        (plain, 2, &[0, 0, 1, 0]),
        (plain, 0, b"no number"),
        (retried, 1, &[0, 0, 0, 9]),
    ];
    for (topic, partition, payload) in sent {
        let headers =
            OwnedHeaders::new().insert(Header { key: "__TypeId__", value: Some("Order") });
        let record =
            FutureRecord::to(topic).partition(partition).key("k").payload(payload).headers(headers);
        producer.send(record, Duration::from_secs(30)).await.map_err(|(error, _)| error)?;
    }
    let servers = config.get("bootstrap.servers").context("no servers")?;
    let mut spring = Command::new(SPRING)
        .args([servers, plain, retried])
        .stdin(Stdio::piped())
        .stderr(Stdio::null())
        .kill_on_drop(true)
        .spawn()?;
    let queues = [plain_dlt, retried_dlt].map(|name| t.bus().foreign_dead_letters(name));
    let (letters, last) = (wait_for(&t, &queues[0], 3).await?, wait_for(&t, &queues[1], 1).await?);
    spring.kill().await?;

    ensure!(
        letters[0].failure().kind() == FailureKind::Undecodable
            && letters[0].message().body() == b"no number",
        "{letters:?}"
    );
    for (letter, topic, order, attempts) in [(&letters[1], plain, 7, 1), (&last[0], retried, 9, 3)]
    {
        let failure = letter.failure();
        ensure!(
            failure.reason().starts_with("java.lang.IllegalStateException: ")
                && failure.reason().contains(&format!("order {order} is unknown")),
            "{failure:?}"
        );
        ensure!(
            (failure.topic(), failure.attempts(), letter.event_type())
                == (topic, attempts, Some("Order")),
            "{failure:?}"
        );
    }
    ensure!(
        letters[1].failure().group() == format!("{plain}-group")
            && queues[0].replays_to_all().await?
    );
    ensure!(queues[0].select(&Filter::all()).await?.summary().causes().len() == 2);

    let mut reader = config.clone();
    let reader: StreamConsumer = reader.set("auto.offset.reset", "earliest").create()?;
    reader.subscribe(&[plain, retried])?;
    for (queue, count) in queues.iter().zip([3, 1]) {
        ensure!(queue.replay(&Filter::all()).await? == count && queue.list().await?.is_empty());
    }
    let mut read = Vec::new();
    while read.len() < 2 * sent.len() {
        let record = t.within("a record", reader.recv()).await??;
        let headers = Vec::from_iter(
            record.headers().into_iter().flat_map(Headers::iter).map(|header| header.key),
        );
        ensure!(headers == ["__TypeId__"] && record.key() == Some(b"k"), "{headers:?}");
        read.push((
            record.topic().to_owned(),
            record.partition(),
            record.payload().unwrap_or_default().to_vec(),
        ));
    }
    let mut expected = Vec::from_iter(
        [sent, sent]
            .concat()
            .into_iter()
            .map(|(topic, partition, payload)| (topic.clone(), partition, payload.to_vec())),
    );
    for records in [&mut read, &mut expected] {
        records.sort_by_key(|(topic, partition, _)| (topic.clone(), *partition));
    }
    ensure!(read == expected, "{read:?}");
    let claims = [plain_dlt, retried_dlt].map(|name| format!("{name}--_ferrybus--claims"));
    admin
        .delete_topics(&Vec::from_iter(names.iter().chain(&claims).map(String::as_str)), &options)
        .await?;
    Ok(())
}
