//! The names of spans and metrics. `docs/operations.md` lists them.

use ferrybus_core::{Error, FailureKind};
use metrics::{Counter, Histogram, Label, counter, histogram};
use tracing::level_filters::LevelFilter;
use tracing::{Span, field, info_span};

use crate::Incoming;

fn topic_labels(system: &'static str, topic: &str) -> Vec<Label> {
    vec![
        Label::new("messaging.system", system),
        Label::new("messaging.destination.name", topic.to_owned()),
    ]
}

pub(crate) struct SendMetrics {
    labels: Vec<Label>,
    pub sent: Counter,
}

impl SendMetrics {
    pub fn new(system: &'static str, topic: &str) -> Self {
        let labels = topic_labels(system, topic);
        Self { sent: counter!("messaging.client.sent.messages", labels.clone()), labels }
    }

    pub fn failed(&self, error: &Error) {
        let kind = Label::new("error.type", format!("{:?}", error.kind()));
        counter!("ferrybus.publish.failures", [&self.labels[..], &[kind]].concat()).increment(1);
    }
}

pub(crate) struct GroupMetrics {
    labels: Vec<Label>,
    pub consumed: Counter,
    pub skipped: Counter,
    pub retries: Counter,
    pub duration: Histogram,
}

impl GroupMetrics {
    pub fn new(system: &'static str, topic: &str, group: &str) -> Self {
        let mut labels = topic_labels(system, topic);
        labels.push(Label::new("messaging.consumer.group.name", group.to_owned()));
        Self {
            consumed: counter!("messaging.client.consumed.messages", labels.clone()),
            skipped: counter!("ferrybus.skipped", labels.clone()),
            retries: counter!("ferrybus.retries", labels.clone()),
            duration: histogram!("messaging.process.duration", labels.clone()),
            labels,
        }
    }

    pub fn dead_lettered(&self, kind: FailureKind) {
        let kind = Label::new("error.type", kind.as_str());
        counter!("ferrybus.dead_letters", [&self.labels[..], &[kind]].concat()).increment(1);
    }
}

pub(crate) fn send_span(system: &'static str, topic: &str, count: usize) -> Span {
    info_span!(
        parent: None,
        "send",
        otel.name = %format_args!("send {topic}"),
        otel.kind = "client",
        messaging.system = system,
        messaging.operation.name = "send",
        messaging.destination.name = topic,
        messaging.batch.message_count = count,
    )
}

pub(crate) fn process_span(system: &'static str, first: &Incoming, count: usize) -> Span {
    // With tracing's `log` feature, a span looks up its fields even when there is no subscriber.
    if LevelFilter::current() < LevelFilter::INFO {
        return Span::none();
    }
    let alone = (count == 1).then_some(first);
    info_span!(
        parent: None,
        "process",
        otel.name = %format_args!("process {}", first.topic()),
        otel.kind = "consumer",
        messaging.system = system,
        messaging.operation.name = "process",
        messaging.destination.name = first.topic().name(),
        messaging.consumer.group.name = first.group(),
        messaging.batch.message_count = (count > 1).then_some(count),
        messaging.message.id = alone.and_then(|one| one.message().id()),
        messaging.message.conversation_id = alone.and_then(|one| one.message().correlation_id()),
        traceparent = alone.and_then(|one| one.message().traceparent()),
        ferrybus.attempt = alone.map(Incoming::attempt),
        error.type = field::Empty,
    )
}
