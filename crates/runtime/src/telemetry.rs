//! The names of spans and metrics. `docs/operations.md` lists them.

use std::time::Duration;

use ferrybus_core::adapter::Counts;
use ferrybus_core::{Error, FailureKind, Message, Topic, envelope};
use metrics::{Counter, Gauge, Histogram, Label, counter, gauge, histogram};
use tracing::level_filters::LevelFilter;
use tracing::{Span, field, info_span};

use crate::propagation;

const OPERATION: &str = "messaging.operation.name";

fn topic_labels(system: &'static str, topic: &str) -> Vec<Label> {
    vec![
        Label::new("messaging.system", system),
        Label::new("messaging.destination.name", topic.to_owned()),
    ]
}

fn group_labels(system: &'static str, topic: &str, group: &str) -> Vec<Label> {
    with(&topic_labels(system, topic), "messaging.consumer.group.name", group)
}

fn with(labels: &[Label], name: &'static str, value: &str) -> Vec<Label> {
    [labels, &[Label::new(name, value.to_owned())]].concat()
}

pub(crate) struct SendMetrics {
    labels: Vec<Label>,
    pub sent: Counter,
    duration: Histogram,
}

impl SendMetrics {
    pub fn new(system: &'static str, topic: &str) -> Self {
        let labels = with(&topic_labels(system, topic), OPERATION, "send");
        Self {
            sent: counter!("messaging.client.sent.messages", labels.clone()),
            duration: histogram!("messaging.client.operation.duration", labels.clone()),
            labels,
        }
    }

    fn labels_of(&self, error: &Error) -> Vec<Label> {
        with(&self.labels, "error.type", &format!("{:?}", error.kind()))
    }

    pub fn answered(&self, span: &Span, after: Duration, error: Option<&Error>) {
        let Some(error) = error else { return self.duration.record(after) };
        record_failure(span, &format!("{:?}", error.kind()));
        histogram!("messaging.client.operation.duration", self.labels_of(error)).record(after);
    }

    pub fn failed(&self, error: &Error) {
        counter!("messaging.client.sent.messages", self.labels_of(error)).increment(1);
    }
}

pub(crate) struct GroupMetrics {
    labels: Vec<Label>,
    pub consumed: Counter,
    pub skipped: Counter,
    pub deferred: Counter,
    pub retries: Counter,
    pub in_flight: Gauge,
    duration: Histogram,
}

impl GroupMetrics {
    pub fn new(system: &'static str, topic: &str, group: &str) -> Self {
        let labels = group_labels(system, topic, group);
        Self {
            consumed: counter!(
                "messaging.client.consumed.messages",
                with(&labels, OPERATION, "receive")
            ),
            skipped: counter!("ferrybus.skipped", labels.clone()),
            deferred: counter!("ferrybus.deferred", labels.clone()),
            retries: counter!("ferrybus.retries", labels.clone()),
            in_flight: gauge!("ferrybus.in_flight", labels.clone()),
            duration: histogram!("messaging.process.duration", with(&labels, OPERATION, "process")),
            labels,
        }
    }

    pub fn processed(&self, after: Duration, failure: Option<FailureKind>) {
        let Some(kind) = failure else { return self.duration.record(after) };
        let labels = with(&with(&self.labels, OPERATION, "process"), "error.type", kind.as_str());
        histogram!("messaging.process.duration", labels).record(after);
    }

    pub fn lost(&self, count: Option<u64>) {
        counter!("ferrybus.gaps", self.labels.clone()).increment(1);
        counter!("ferrybus.lost", self.labels.clone()).increment(count.unwrap_or(0));
    }

    pub fn expired(&self) {
        counter!("ferrybus.expired", self.labels.clone()).increment(1);
    }

    pub fn dead_lettered(&self, kind: FailureKind) {
        counter!("ferrybus.dead_letters", with(&self.labels, "error.type", kind.as_str()))
            .increment(1);
    }
}

/// The metrics of a consumer as a whole, which may have several topics.
pub(crate) struct ConsumerMetrics(Vec<Label>);

impl ConsumerMetrics {
    pub fn new(system: &'static str, group: &str) -> Self {
        Self(with(
            &[Label::new("messaging.system", system)],
            "messaging.consumer.group.name",
            group,
        ))
    }

    pub fn paused(&self, reason: &str) -> Level {
        Level::new(gauge!("ferrybus.paused", with(&self.0, "reason", reason)))
    }

    pub fn blocked_keys(&self) -> Level {
        Level::new(gauge!("ferrybus.blocked_keys", self.0.clone()))
    }

    pub fn spilled(&self) -> Level {
        Level::new(gauge!("ferrybus.spilled", self.0.clone()))
    }
}

/// One consumer's part of a gauge that others of its group may share. Dropping it takes the part out.
pub(crate) struct Level {
    gauge: Gauge,
    value: usize,
}

impl Level {
    fn new(gauge: Gauge) -> Self {
        Self { gauge, value: 0 }
    }

    pub fn set(&mut self, value: usize) {
        self.gauge.increment(value as f64 - std::mem::replace(&mut self.value, value) as f64);
    }
}

impl Drop for Level {
    fn drop(&mut self) {
        self.set(0);
    }
}

pub(crate) fn report_counts(system: &'static str, topic: &str, group: &str, counts: Counts) {
    for (name, count) in [
        ("ferrybus.consumer.lag", counts.backlog),
        ("ferrybus.dead_letters.waiting", counts.dead_letters),
    ] {
        if let Some(count) = count {
            gauge!(name, group_labels(system, topic, group)).set(count as f64);
        }
    }
}

/// With tracing's `log` feature, a span looks up its fields even when there is no subscriber.
pub(crate) fn is_tracing() -> bool {
    LevelFilter::current() >= LevelFilter::INFO
}

pub(crate) fn record_failure(span: &Span, kind: &str) {
    span.record("error.type", kind).record("otel.status_code", "error");
}

/// Puts a new message in the trace of the code that makes it, unless it is in one.
pub(crate) fn in_current_trace(mut message: Message) -> Message {
    if is_tracing() && message.traceparent().is_none() && !envelope::is_stamped(&message) {
        propagation::sign(&mut message, &Span::current());
    }
    message
}

/// Completes the envelope. A new message also gets the span that its consumers follow.
pub(crate) fn stamp(
    system: Option<&'static str>,
    topic: &Topic,
    message: &mut Message,
    source: &str,
) {
    if !cfg!(feature = "opentelemetry_0_33") || !is_tracing() || envelope::is_stamped(message) {
        return envelope::stamp(message, source);
    }
    let span = info_span!(
        parent: None,
        "create",
        otel.name = %format_args!("create {topic}"),
        otel.kind = "producer",
        messaging.system = system,
        messaging.operation.name = "create",
        messaging.operation.type = "create",
        messaging.destination.name = topic.name(),
        messaging.message.id = field::Empty,
    );
    propagation::follow(&span, [&*message].into_iter());
    propagation::sign(message, &span);
    envelope::stamp(message, source);
    span.record("messaging.message.id", message.id());
}

pub(crate) fn send_span(system: &'static str, topic: &str, batch: &[Message]) -> Span {
    if !is_tracing() {
        return Span::none();
    }
    let span = info_span!(
        parent: None,
        "send",
        otel.name = %format_args!("send {topic}"),
        otel.kind = "client",
        otel.status_code = field::Empty,
        messaging.system = system,
        messaging.operation.name = "send",
        messaging.operation.type = "send",
        messaging.destination.name = topic,
        messaging.batch.message_count = (batch.len() > 1).then_some(batch.len() as i64),
        error.type = field::Empty,
    );
    propagation::follow(&span, batch.iter());
    span
}
