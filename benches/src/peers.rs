//! Which other toolkits take part. Each is a program, built from `benches/peers`.

use crate::Scenario::{self, ConsumeBatch, EventAppend, Fanout, HeldSnapshot, SlowOrdered};
use crate::Subject::{self, CqrsEs, Pgmq, Ruststream, Shove, SpringKafka, Watermill};

pub fn on(broker: &str, scenario: Scenario) -> &'static [Subject] {
    match (broker, scenario) {
        ("postgres", EventAppend) => &[CqrsEs],
        _ if scenario.uses_event_store() => &[],
        (_, Fanout | HeldSnapshot) | ("postgres", SlowOrdered) => &[],
        ("postgres", _) => &[Pgmq],
        ("kafka", _) => &[Shove, Ruststream, SpringKafka],
        // Watermill has no batch handler, and no order per key within a queue.
        ("rabbitmq", ConsumeBatch | SlowOrdered) => &[Shove, Ruststream],
        ("rabbitmq", _) => &[Shove, Ruststream, Watermill],
        _ => &[],
    }
}

pub fn is_peer(subject: Subject) -> bool {
    matches!(subject, CqrsEs | Pgmq | Shove | Ruststream | Watermill | SpringKafka)
}

/// How many messages a peer needs, as a multiple of the usual number.
pub fn scale(broker: &str, scenario: Scenario, subject: Subject) -> f64 {
    match (broker, scenario, subject) {
        // These handle one message of a partition at a time.
        ("kafka", SlowOrdered, Shove | SpringKafka) => 0.05,
        // The JVM needs a longer warm-up to compile its code.
        (.., SpringKafka) => 3.0,
        _ => 1.0,
    }
}
