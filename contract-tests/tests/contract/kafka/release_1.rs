use anyhow::{Context as _, Result};
use ferrybus_contract_tests::Fixture;
use rdkafka::admin::{NewTopic, TopicReplication};
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{FutureProducer, FutureRecord};
use serde_json::Value;

use super::{WAIT, client, commit, create};
use crate::release_1::{check, lines, text};

crate::native_cases!(what_release_1_stored_still_works,);

async fn what_release_1_stored_still_works(t: Fixture) -> Result<()> {
    let producer: FutureProducer = client(&t)?.create()?;
    let name = |value: &Value| format!("{}--{}", t.namespace(), text(value));
    for line in lines(include_str!("../../fixtures/kafka-1.jsonl"))? {
        let number = |field| line[field].as_i64().context("not a number");
        if let Some(topic) = line.get("topic").map(name) {
            let mut new =
                NewTopic::new(&topic, number("partitions")? as i32, TopicReplication::Fixed(1));
            for (setting, value) in line["settings"].as_object().into_iter().flatten() {
                new = new.set(setting, value.as_str().unwrap_or_default());
            }
            create(&t, &client(&t)?, new).await?;
        } else if let Some(topic) = line.get("commit").map(name) {
            let partition = number("partition")? as i32;
            commit(&t, &topic, partition, number("offset")?, &text(&line["metadata"]))?;
        } else {
            let (topic, mut headers) = (name(&line["record"]), OwnedHeaders::new());
            for pair in line["headers"].as_array().into_iter().flatten() {
                headers = headers.insert(Header { key: &text(&pair[0]), value: pair[1].as_str() });
            }
            let mut record =
                FutureRecord::to(&topic).partition(number("partition")? as i32).headers(headers);
            (record.key, record.payload) = (line["key"].as_str(), line["value"].as_str());
            producer.send(record, WAIT).await.map_err(|(error, _)| error)?;
        }
    }
    check(&t).await
}
