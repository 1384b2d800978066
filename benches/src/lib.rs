//! ferrybus beside hand-tuned raw clients, doing the same work with the same durability.

mod ferry;
mod raw;
mod workload;

use std::time::Duration;

use anyhow::Result;
use ferrybus::Bus;

pub use crate::workload::{Arena, Workload};
use crate::workload::{GROUP, TOPIC};

/// Who does the work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Subject {
    /// ferrybus on its default settings, through its public API.
    Ferrybus,
    /// The broker's own client, tuned by hand.
    Raw,
}

/// What is timed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scenario {
    /// Encoding and publishing, until the last confirmation.
    Publish,
    /// Draining a backlog and decoding each message.
    Consume,
}

/// Times one run on a fresh topic, and checks its count.
pub async fn measure(
    url: &str,
    scenario: Scenario,
    subject: Subject,
    workload: Workload,
) -> Result<Duration> {
    let arena = Arena::new(url);
    let bus: Bus = ferrybus::connect(&arena.url()).await?;
    bus.provision(&TOPIC, GROUP).await?;
    let running = async {
        if scenario == Scenario::Consume {
            ferry::publish(&bus, workload).await?;
        }
        match (scenario, subject) {
            (Scenario::Publish, Subject::Ferrybus) => ferry::publish(&bus, workload).await,
            (Scenario::Consume, Subject::Ferrybus) => ferry::consume(&bus, workload).await,
            (Scenario::Publish, Subject::Raw) => raw::publish(&arena, workload).await,
            (Scenario::Consume, Subject::Raw) => raw::consume(&arena, workload).await,
        }
    };
    let elapsed = running.await;
    bus.delete_group(&TOPIC, GROUP).await?;
    bus.delete_topic(&TOPIC).await?;
    bus.close().await;
    elapsed
}
