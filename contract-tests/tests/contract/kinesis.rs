//! What only Kinesis can get wrong: resharding on the emulator, and refusals from a scripted endpoint.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use aws_sdk_kinesis::config::{BehaviorVersion, Credentials, Region};
use base64::prelude::{BASE64_STANDARD, Engine};
use ferrybus::adapter::BrokerUrl;
use ferrybus::{Bus, HandlerError, Message, RetryPolicy};
use ferrybus_contract_tests::{Fixture, JOBS, ORDERS, Sighting};
use futures_util::future::try_join_all;
use serde_json::{Value, json};

use crate::scripted::{Answer, Asked, Scripted, ending};

crate::native_cases!(
    order_holds_across_a_split_and_a_merge,
    another_clients_records_are_delivered,
    a_refused_record_is_sent_again_before_the_rest_of_its_key,
    reads_keep_to_the_limit_and_go_on_after_throttling_and_an_expired_iterator,
);

fn client(t: &Fixture) -> Result<aws_sdk_kinesis::Client> {
    let config = aws_sdk_kinesis::Config::builder()
        .behavior_version(BehaviorVersion::latest())
        .region(Region::new("us-east-1"))
        .credentials_provider(Credentials::new("test", "test", None, None, "test"))
        .set_endpoint_url(BrokerUrl::parse(&t.url(""))?.take("endpoint")?)
        .clone();
    Ok(aws_sdk_kinesis::Client::from_conf(config.build()))
}

fn round(number: usize) -> impl Iterator<Item = Message> {
    (0..12).map(move |key| Message::new(format!("k{key}:{number}")).with_key(format!("k{key}")))
}

/// A message in the first shard waits for a retry until its grandchild has records.
async fn order_holds_across_a_split_and_a_merge(t: Fixture) -> Result<()> {
    let (topic, probe, is_mended) =
        (ORDERS.with_partitions(1), t.probe(), Arc::new(AtomicBool::new(false)));
    let mut instances = Vec::new();
    for _ in 0..2 {
        let is_mended = is_mended.clone();
        let work = move |call: Sighting| {
            let waits = call.text == "k0:0" && !is_mended.load(Ordering::SeqCst);
            async move {
                if waits {
                    Err(HandlerError::retry_after(Duration::from_millis(200), "not yet"))
                } else {
                    Ok(())
                }
            }
        };
        let consumer =
            t.group(&topic, "workers").await?.retry(RetryPolicy::new().attempts(u32::MAX));
        instances.push(consumer.on_raw(&topic, probe.completing(work)).start().await?);
    }
    let (kinesis, stream) = (client(&t)?, format!("{}--orders", t.namespace()));
    let has_shards = async |count| {
        let listed = async || {
            let shards = kinesis.list_shards().stream_name(&stream).send().await?.shards;
            Ok(shards.filter(|shards| shards.len() == count))
        };
        t.eventually("the resharding", listed).await
    };
    t.publish(&topic, &Vec::from_iter(round(0))).await?;
    let split = kinesis.split_shard().stream_name(&stream).shard_to_split("shardId-000000000000");
    split.new_starting_hash_key((1_u128 << 127).to_string()).send().await?;
    let shards = has_shards(3).await?;
    t.publish(&topic, &Vec::from_iter(round(1))).await?;
    let merge = kinesis.merge_shards().stream_name(&stream).shard_to_merge(shards[1].shard_id());
    merge.adjacent_shard_to_merge(shards[2].shard_id()).send().await?;
    has_shards(4).await?;
    t.publish(&topic, &Vec::from_iter(round(2))).await?;
    probe.distinct(11).await?;
    // It lists the new shards at once, and has the time to take one too early.
    let newcomer = t.bus().consumer("workers").on_raw(&topic, probe.accepting()).start().await?;
    t.finish(newcomer).await?;
    is_mended.store(true, Ordering::SeqCst);
    probe.distinct(36).await?;
    probe.check_key_order()?;
    probe.check_once_each(&Vec::from_iter((0..3).flat_map(round)))
}

async fn another_clients_records_are_delivered(t: Fixture) -> Result<()> {
    let probe = t.probe();
    let _running =
        t.group(&JOBS, "workers").await?.on_raw(&JOBS, probe.accepting()).start().await?;
    let event = r#"{"specversion":"1.0","id":"theirs","source":"/s","type":"t","data":{"n":1}}"#;
    for data in ["plain", event] {
        let request = client(&t)?.put_record().stream_name(format!("{}--jobs", t.namespace()));
        request.partition_key("k").data(data.as_bytes().into()).send().await?;
    }
    ensure!(probe.text("plain").await?.message == Message::new("plain").with_key("k"));
    ensure!(probe.text(r#"{"n":1}"#).await?.message.id() == Some("theirs"));
    Ok(())
}

fn ok(body: Value) -> Answer {
    Answer::Http(200, body.to_string())
}

fn refusal(code: &str) -> Answer {
    Answer::Http(400, json!({"__type": code, "message": "as scripted"}).to_string())
}

fn body(asked: &Asked) -> Value {
    serde_json::from_slice(&asked.body).unwrap_or_default()
}

/// A stream of one shard, for a caller who may not describe anything. `script` answers for its records.
async fn one_shard(script: fn(&Asked, &[Asked]) -> Answer) -> Result<(Scripted, Bus)> {
    let answer = move |asked: &Asked, log: &[Asked]| match asked
        .target
        .rsplit('.')
        .next()
        .unwrap_or_default()
    {
        "PutRecords" | "GetRecords" => script(asked, log),
        "GetShardIterator" => {
            ok(json!({"ShardIterator": format!("from {}", body(asked)["StartingSequenceNumber"])}))
        }
        "ListShards" => ok(json!({"Shards": [{"ShardId": "s"}]})),
        "GetQueueUrl" => ok(json!({"QueueUrl": "http://127.0.0.1/queue"})),
        "UpdateItem" | "DeleteItem" | "Query" => ok(json!({})),
        _ => refusal("AccessDeniedException"),
    };
    let endpoint = Scripted::start(answer).await?;
    let url =
        format!("kinesis://us-east-1?provision=false&poll=200ms&endpoint={}", endpoint.endpoint);
    Ok((endpoint, ferrybus::connect(&url).await?))
}

fn records(asked: &Asked) -> Vec<Value> {
    body(asked)["Records"].as_array().cloned().unwrap_or_default()
}

/// Every other record of a request is refused, the first time that it comes.
fn is_refused(place: usize, record: &Value, before: &[Asked]) -> bool {
    place.is_multiple_of(2)
        && !ending(before, "PutRecords").iter().any(|asked| records(asked).contains(record))
}

async fn a_refused_record_is_sent_again_before_the_rest_of_its_key(t: Fixture) -> Result<()> {
    let (endpoint, bus) = one_shard(|asked, log| {
        let result = |(place, record)| match is_refused(place, &record, log) {
            true => json!({"ErrorCode": "ProvisionedThroughputExceededException"}),
            false => json!({"SequenceNumber": "1", "ShardId": "s"}),
        };
        ok(json!({"Records": Vec::from_iter(records(asked).into_iter().enumerate().map(result))}))
    })
    .await?;
    let messages = Vec::from_iter((0..4).flat_map(round));
    let publishes = Vec::from_iter(
        messages.iter().map(|message| bus.publish_message(&ORDERS, message.clone())),
    );
    t.within("the publishes", try_join_all(publishes)).await??;

    // What the script stored is read back through the emulator.
    let (log, probe, mut refusals) = (endpoint.asked("PutRecords"), t.probe(), 0);
    let consumer = t.group(&ORDERS, "workers").await?.on_raw(&ORDERS, probe.accepting());
    for (number, asked) in log.iter().enumerate() {
        let keys = HashSet::<String>::from_iter(
            records(asked).iter().map(|record| record["PartitionKey"].to_string()),
        );
        ensure!(keys.len() == records(asked).len(), "a request had two records of a key");
        for (place, record) in records(asked).iter().enumerate() {
            if is_refused(place, record, &log[..number]) {
                refusals += 1;
                continue;
            }
            let data = BASE64_STANDARD.decode(record["Data"].as_str().context("no data")?)?;
            let request =
                client(&t)?.put_record().stream_name(format!("{}--orders", t.namespace()));
            request
                .set_partition_key(record["PartitionKey"].as_str().map(String::from))
                .data(data.into())
                .send()
                .await?;
        }
    }
    ensure!(refusals >= 12, "only {refusals} were refused");
    let running = consumer.start().await?;
    probe.distinct(messages.len()).await?;
    t.finish(running).await?;
    probe.check_key_order().and(probe.check_once_each(&messages))
}

async fn reads_keep_to_the_limit_and_go_on_after_throttling_and_an_expired_iterator(
    t: Fixture,
) -> Result<()> {
    let began = Instant::now();
    let (endpoint, bus) = one_shard(|asked, log| {
        let page = |numbers: &[u8], next: &str| {
            let record = |number: &u8| json!({"SequenceNumber": number.to_string(), "PartitionKey": "k", "Data": BASE64_STANDARD.encode(format!("k:{number}"))});
            ok(json!({"Records": Vec::from_iter(numbers.iter().map(record)), "NextShardIterator": next, "MillisBehindLatest": 1}))
        };
        match body(asked)["ShardIterator"].as_str().unwrap_or_default() {
            "from null" => page(&[0, 1], "stale"),
            "stale" if ending(log, "GetRecords").len() < 4 => refusal("ProvisionedThroughputExceededException"),
            "stale" => refusal("ExpiredIteratorException"),
            "from \"1\"" => page(&[1, 2], "end"),
            _ => page(&[], "end"),
        }
    })
    .await?;
    let probe = t.probe();
    let running = bus.consumer("workers").on_raw(&ORDERS, probe.accepting()).start().await?;
    probe.text("k:2").await?;
    let has_read_on = async || Ok((endpoint.asked("GetRecords").len() >= 20).then_some(()));
    t.eventually("more reads", has_read_on).await?;
    running.stop().await?;
    ensure!(probe.texts() == ["k:0", "k:1", "k:2"], "{:?}", probe.texts());
    ensure!(began.elapsed() >= 19 * Duration::from_millis(200), "it read too often");
    let saved = endpoint
        .asked("UpdateItem")
        .iter()
        .map(body)
        .rfind(|item| item.to_string().contains(":anchor"));
    ensure!(saved.context("no checkpoint")?["ExpressionAttributeValues"][":anchor"]["S"] == "2");
    Ok(())
}
