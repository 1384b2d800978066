//! The names and arguments of a group's queues.

use ferrybus_adapter_kit::permitted;
use ferrybus_core::Result;
use ferrybus_core::adapter::{Names, Resource, ladder};
use lapin::options::QueueDeclareOptions;
use lapin::types::{AMQPValue, FieldTable};

use super::Layout;
use crate::client::RabbitMq;
use crate::link::Link;
use crate::records::Records;

#[derive(Clone, Copy)]
enum Argument {
    Text(&'static str),
    Number(i64),
    Yes,
}

/// The names of one group's queues.
#[derive(Clone)]
pub(crate) struct GroupQueues {
    pub shards: Vec<String>,
    /// For an ordered topic, one for each shard. The group works without them.
    pub held: Vec<String>,
    /// For an unordered topic, one for each rung of the ladder.
    pub rungs: Vec<String>,
    pub dead: String,
    /// The group works without this stream too.
    pub records: String,
}

impl GroupQueues {
    pub fn new(names: &Names, topic: &str, group: &str, layout: Layout) -> Self {
        let name = |role: &str| names.of_group(topic, group, role);
        let (shards, held, rungs) = match layout {
            Layout::Unordered => {
                let rungs = ladder::RUNGS.map(|wait| name(&format!("retry-{wait:?}")));
                (vec![name("main")], Vec::new(), rungs.into())
            }
            Layout::Ordered(count) => {
                let each =
                    |end| (0..count).map(|shard| name(&format!("part-{shard}{end}"))).collect();
                (each(""), each("-held"), Vec::new())
            }
        };
        Self { shards, held, rungs, dead: name("dead"), records: name("records") }
    }

    pub(super) fn records(&self, rabbit: &RabbitMq) -> Records {
        Records::new(rabbit.link.clone(), self.records.clone())
    }

    /// The shards come last, so that a group gets no message before it has all its queues.
    pub(super) fn required(&self) -> impl Iterator<Item = &String> {
        [&self.dead].into_iter().chain(&self.rungs).chain(&self.shards)
    }

    pub(super) fn all(&self) -> impl Iterator<Item = &String> {
        [&self.records].into_iter().chain(&self.held).chain(self.required())
    }

    fn arguments(&self, queue: &String) -> Vec<(&'static str, Argument)> {
        if *queue == self.records {
            return vec![("x-queue-type", Argument::Text("stream"))];
        }
        let mut arguments = vec![
            ("x-queue-type", Argument::Text("quorum")),
            // The default drops a message after 20 deliveries. With no limit at all, a message that
            // comes back goes to the end of the queue.
            ("x-delivery-limit", Argument::Number(i32::MAX.into())),
            // Under a policy that limits its length, the default drops the oldest messages.
            ("x-overflow", Argument::Text("reject-publish")),
        ];
        if !self.held.is_empty() && self.shards.contains(queue) {
            arguments.push(("x-single-active-consumer", Argument::Yes));
        }
        arguments
    }

    pub(super) fn resource(&self, queue: &String) -> Resource {
        let shown = self.arguments(queue).into_iter().map(|(name, value)| match value {
            Argument::Text(text) => (name, text.to_owned()),
            Argument::Number(number) => (name, number.to_string()),
            Argument::Yes => (name, true.to_string()),
        });
        Resource::new("queue", queue).with_settings(shown)
    }

    pub(super) async fn declare(&self, rabbit: &RabbitMq, queue: &String) -> Result<()> {
        let mut table = FieldTable::default();
        for (name, value) in self.arguments(queue) {
            let value = match value {
                Argument::Text(text) => AMQPValue::LongString(text.into()),
                Argument::Number(number) => AMQPValue::LongLongInt(number),
                Argument::Yes => AMQPValue::Boolean(true),
            };
            table.insert(name.into(), value);
        }
        let channel = rabbit.link.channel().await?;
        let durable = QueueDeclareOptions { durable: true, ..Default::default() };
        channel.ask(channel.queue_declare(queue.as_str().into(), durable, table)).await.map(drop)
    }
}

/// `None` if this user may not ask.
pub(crate) async fn has_queue(link: &Link, queue: &str) -> Result<Option<bool>> {
    Ok(permitted(link.channel().await?.look(queue).await)?.map(|found| found.is_some()))
}

/// A queue that exists is used as it is, whatever its arguments.
pub(super) async fn absent<'a>(
    rabbit: &RabbitMq,
    queues: impl Iterator<Item = &'a String>,
) -> Result<Vec<&'a String>> {
    let mut absent = Vec::new();
    for queue in queues {
        if has_queue(&rabbit.link, queue).await? == Some(false) {
            absent.push(queue);
        }
    }
    Ok(absent)
}
