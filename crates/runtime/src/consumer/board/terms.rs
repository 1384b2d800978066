//! What a consumer's tasks ask of the board, and what they tell it.

use std::sync::Arc;
use std::time::Duration;

use ferrybus_core::adapter::Receipt;
use ferrybus_core::{FailureKind, FailureRecord};
use tokio::time::Instant;

use crate::Incoming;
use crate::consumer::Slot;
use crate::consumer::routes::Destination;
use crate::handler::Received;

/// Something that a task waits for.
#[derive(Clone, Copy)]
pub(in crate::consumer) enum Need {
    Job,
    Room,
    Acks,
    ManyAcks,
    Retries,
    Burials,
    Releases,
    EarlierAlarm,
    NoneRunning,
    AllReported,
    QuotaReached,
    Verdicts,
    HandOver,
}

impl Need {
    pub const ALL: [Self; 13] = {
        use Need::*;
        [
            Job,
            Room,
            Acks,
            ManyAcks,
            Retries,
            Burials,
            Releases,
            EarlierAlarm,
            NoneRunning,
            AllReported,
            QuotaReached,
            Verdicts,
            HandOver,
        ]
    };
}

pub(in crate::consumer) struct Arrival {
    pub receipt: Receipt,
    pub received: Arc<Received>,
    pub destination: Destination,
    pub failure: Option<Box<FailureRecord>>,
    pub redeliveries: u32,
    pub since: Instant,
}

/// One call to a handler. A worker uses the same one again and again, to keep its buffers.
#[derive(Default)]
pub(in crate::consumer) struct Job {
    pub route: usize,
    pub(super) slots: Vec<Slot>,
    pub messages: Vec<Incoming>,
    /// Set if the message is a suspect, and so runs alone.
    pub trial: Option<Receipt>,
}

pub(in crate::consumer) enum Outcome {
    Done,
    /// It uses no attempt.
    Interrupted,
    /// With no `retry_in`, the message is dead-lettered.
    Failed {
        kind: FailureKind,
        reason: String,
        ran_for: Duration,
        retry_in: Option<Duration>,
    },
}
