//! Each broker's own client, tuned by hand. It sends the same headers, checks the type, and decodes
//! the same JSON. It has no retries, dead letters, timeouts or parallel handlers.

mod kafka;
mod rabbitmq;

use std::time::Duration;

use anyhow::{Result, bail};
use ferrybus::IntegrationEvent;

use crate::workload::{Arena, Reading, Workload};

/// The CloudEvents attributes of a new message, without their prefix.
fn attributes<'a>(id: &'a str, time: &'a str) -> [(&'static str, &'a str); 6] {
    [
        ("dataversion", "1"),
        ("id", id),
        ("source", "/bench"),
        ("specversion", "1.0"),
        ("time", time),
        ("type", Reading::NAME),
    ]
}

fn id_and_time() -> (String, String) {
    (uuid::Uuid::now_v7().to_string(), format!("{:.3}", jiff::Timestamp::now()))
}

pub async fn publish(arena: &Arena, workload: Workload) -> Result<Duration> {
    match arena.broker_url.split(':').next() {
        Some("kafka") => tokio::task::block_in_place(|| kafka::publish(arena, workload)),
        Some("amqp") => rabbitmq::publish(arena, workload).await,
        _ => bail!("there is no raw client for this broker"),
    }
}

pub async fn consume(arena: &Arena, workload: Workload) -> Result<Duration> {
    match arena.broker_url.split(':').next() {
        Some("kafka") => tokio::task::block_in_place(|| kafka::consume(arena, workload)),
        Some("amqp") => rabbitmq::consume(arena, workload).await,
        _ => bail!("there is no raw client for this broker"),
    }
}
