//! The span of one handler call. `docs/operations.md` lists its fields.

use tracing::{Span, field, info_span};

use crate::telemetry::is_tracing;
use crate::{Incoming, propagation};

pub(super) fn process_span(system: &'static str, batch: &[Incoming]) -> Span {
    if !is_tracing() {
        return Span::none();
    }
    let (first, count) = (&batch[0], batch.len() as i64);
    let alone = (count == 1).then_some(first);
    let span = info_span!(
        parent: None,
        "process",
        otel.name = %format_args!("process {}", first.topic()),
        otel.kind = "consumer",
        messaging.system = system,
        otel.status_code = field::Empty,
        messaging.operation.name = "process",
        messaging.operation.type = "process",
        messaging.destination.name = first.topic().name(),
        messaging.consumer.group.name = first.group(),
        messaging.batch.message_count = (count > 1).then_some(count),
        messaging.message.id = alone.and_then(|one| one.message().id()),
        messaging.message.conversation_id = alone.and_then(|one| one.message().correlation_id()),
        traceparent = alone.and_then(|one| one.message().traceparent()),
        ferrybus.attempt = alone.map(|one| i64::from(one.attempt())),
        error.type = field::Empty,
    );
    propagation::follow(&span, batch.iter().map(Incoming::message));
    span
}
