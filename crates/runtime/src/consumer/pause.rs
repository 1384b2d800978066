//! Who wants a consumer paused, and how that shows in health, the metrics and the log.

use crate::health::{Condition, ConsumerStatus};
use crate::telemetry::{ConsumerMetrics, Level};

#[derive(Clone, Copy)]
pub(super) enum Pauser {
    /// The program, through its handle.
    Caller,
    /// Someone who has paused the whole group.
    Operator,
}

/// For each pauser: whether it wants a pause, and its gauge. There are none once the consumer has stopped.
pub(super) struct Pauses(Vec<(bool, Level)>);

impl Pauses {
    pub fn new(metrics: &ConsumerMetrics) -> Self {
        Self(["caller", "operator"].map(|reason| (false, metrics.paused(reason))).into())
    }

    /// Returns whether anyone wants a pause, if this was a change.
    pub fn set(
        &mut self,
        pauser: Pauser,
        is_paused: bool,
        group: &str,
        status: &ConsumerStatus,
    ) -> Option<bool> {
        let (wants, gauge) = self.0.get_mut(pauser as usize).filter(|it| it.0 != is_paused)?;
        *wants = is_paused;
        gauge.set(is_paused.into());
        let (condition, why) = match pauser {
            Pauser::Caller => (Condition::PausedByCaller, "the program called `pause`"),
            Pauser::Operator => (
                Condition::PausedByOperator,
                "an operator paused the whole group; `ferrybus resume` ends that",
            ),
        };
        status
            .show(condition, Vec::from_iter(is_paused.then(|| format!("is paused, since {why}"))));
        match (pauser, is_paused) {
            (Pauser::Caller, true) => tracing::info!(group, "paused, since {why}"),
            (Pauser::Operator, true) => tracing::warn!(group, "paused, since {why}"),
            (_, false) => tracing::info!(group, "resumed"),
        }
        Some(self.0.iter().any(|(wants, _)| *wants))
    }

    pub fn end(&mut self) {
        self.0.clear();
    }
}
