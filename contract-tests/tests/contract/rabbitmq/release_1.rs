use anyhow::Result;
use ferrybus_contract_tests::Fixture;
use lapin::options::{ExchangeDeclareOptions, QueueDeclareOptions};
use lapin::types::{AMQPValue, FieldTable};
use lapin::{BasicProperties, ExchangeKind};
use serde_json::Value;

use super::{channel, send};
use crate::release_1::{check, lines, text};

crate::native_cases!(what_release_1_stored_still_works,);

fn table(object: &Value) -> FieldTable {
    let mut table = FieldTable::default();
    for (name, value) in object.as_object().into_iter().flatten() {
        let value = match value {
            Value::Bool(flag) => AMQPValue::Boolean(*flag),
            Value::Number(number) => AMQPValue::LongLongInt(number.as_i64().unwrap_or_default()),
            other => AMQPValue::LongString(text(other).into()),
        };
        table.insert(name.as_str().into(), value);
    }
    table
}

async fn what_release_1_stored_still_works(t: Fixture) -> Result<()> {
    let channel = channel(&t).await?;
    let name = |value: &Value| format!("{}--{}", t.namespace(), text(value));
    for line in lines(include_str!("../../fixtures/rabbitmq-1.jsonl"))? {
        if let Some(exchange) = line.get("exchange") {
            let internal = line["internal"] == true;
            let options = ExchangeDeclareOptions { durable: true, internal, ..Default::default() };
            let kind = ExchangeKind::Custom(text(&line["type"]));
            channel
                .exchange_declare(name(exchange).into(), kind, options, Default::default())
                .await?;
        } else if let Some(queue) = line.get("queue") {
            let durable = QueueDeclareOptions { durable: true, ..Default::default() };
            channel.queue_declare(name(queue).into(), durable, table(&line["arguments"])).await?;
        } else if let Some(queue) = line.get("binding") {
            let (source, key, (options, arguments)) =
                (name(&line["source"]), text(&line["key"]), Default::default());
            channel
                .queue_bind(name(queue).into(), source.into(), key.into(), options, arguments)
                .await?;
        } else {
            let mut properties = BasicProperties::default()
                .with_delivery_mode(2)
                .with_headers(table(&line["headers"]));
            if let Some(id) = line["message_id"].as_str() {
                properties = properties.with_message_id(id.into());
            }
            send(&channel, "", &name(&line["message"]), &text(&line["body"]), properties).await?;
        }
    }
    anyhow::ensure!(t.bus().groups().await?.len() == 2);
    check(&t).await
}
