//! Which groups there are. AMQP cannot list queues, so provisioning leaves a note for each in a queue.
//!
//! A note has the form of a dead letter, so that a scan can read it. The queue is a classic one,
//! since only those can be deleted on condition that they are empty.

use ferrybus_adapter_kit::found;
use ferrybus_core::adapter::{DeadLetterScan, Resolution};
use ferrybus_core::{DeadLetter, ErrorKind, FailureRecord, Message, Result};
use lapin::options::{QueueDeclareOptions, QueueDeleteOptions};
use lapin::types::{AMQPValue, FieldTable};

use super::scan::Scan;
use super::store::{Owner, Store, publication};
use crate::client::RabbitMq;
use crate::topology::Layout;

fn name(rabbit: &RabbitMq) -> String {
    rabbit.names.marker("ferrybus", "catalogue")
}

fn store(rabbit: &RabbitMq) -> Store {
    let (topic, group, shards) = Default::default();
    let owner = Owner::Group { topic, group, layout: Layout::Unordered, shards };
    Store { link: rabbit.link.clone(), queue: name(rabbit), owner, is_theirs: false }
}

fn note(topic: &str, group: &str) -> DeadLetter {
    DeadLetter::from_parts(
        format!("{topic}/{group}"),
        Message::default(),
        FailureRecord::new(topic, group),
    )
}

/// Runs `work` on a scan that has read every note. With no catalogue it gives the default.
async fn with_notes<T: Default>(
    rabbit: &RabbitMq,
    work: impl AsyncFnOnce(&mut Scan, Vec<DeadLetter>) -> T,
) -> Result<T> {
    let Some(mut scan) = found(Scan::begin(&store(rabbit)).await)? else { return Ok(T::default()) };
    let notes = scan.next_page(usize::MAX).await?;
    let result = work(&mut scan, notes).await;
    scan.close().await;
    Ok(result)
}

pub(crate) async fn add(rabbit: &RabbitMq, topic: &str, group: &str) -> Result<()> {
    let mut arguments = FieldTable::default();
    arguments.insert("x-queue-type".into(), AMQPValue::LongString("classic".into()));
    let durable = QueueDeclareOptions { durable: true, ..Default::default() };
    loop {
        let channel = rabbit.link.channel().await?;
        channel.ask(channel.queue_declare(name(rabbit).into(), durable, arguments.clone())).await?;
        let note = note(topic, group);
        match rabbit
            .link
            .enqueue_promptly(vec![publication(&name(rabbit), &note)])
            .await
            .into_iter()
            .collect::<Result<()>>()
        {
            // The last group before this one was deleted just now.
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            result => return result,
        }
    }
}

pub(crate) async fn remove(rabbit: &RabbitMq, topic: &str, group: &str) -> Result<()> {
    let gone = [note(topic, group)];
    let discard = async |scan: &mut Scan, notes: Vec<DeadLetter>| {
        scan.resolve(&gone, Resolution::Discard).await;
        notes.iter().all(|note| note.id() == gone[0].id())
    };
    if with_notes(rabbit, discard).await? {
        let if_idle = QueueDeleteOptions { if_unused: true, if_empty: true, nowait: false };
        // It is refused if a group has been added meanwhile.
        let channel = rabbit.link.channel().await?;
        let _ = channel.ask(channel.queue_delete(name(rabbit).into(), if_idle)).await;
    }
    Ok(())
}

pub(crate) async fn groups(rabbit: &RabbitMq) -> Result<Vec<(String, String)>> {
    let mut groups = Vec::new();
    for note in with_notes(rabbit, async |_, notes| notes).await? {
        let Some((topic, group)) = note.id().split_once('/') else { continue };
        let dead = rabbit.names.of_group(topic, group, "dead");
        if rabbit.link.channel().await?.look(&dead).await?.is_some() {
            groups.push((topic.to_owned(), group.to_owned()));
        }
    }
    Ok(groups)
}
