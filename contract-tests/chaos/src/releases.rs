//! Two releases of the consumer, for a rolling upgrade. Only the new one handles refunds.

use std::path::{Path, PathBuf};

use anyhow::Result;
use ferrybus::{Consumer, IntegrationEvent, Json, RunningConsumer, Topic};
use serde::{Deserialize, Serialize};

use crate::journal::Name;
use crate::roles::{State, TOPICS, handle};

const TYPES: [&str; 2] = ["charge", "refund"];

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Release {
    Old,
    New,
}

#[derive(Serialize, Deserialize)]
struct Event<const TOPIC: usize, const TYPE: usize>(Name);

impl<const TOPIC: usize, const TYPE: usize> IntegrationEvent for Event<TOPIC, TYPE> {
    const NAME: &'static str = TYPES[TYPE];
    const TOPIC: &'static Topic = if TOPIC == 0 { &TOPICS[0] } else { &TOPICS[1] };
    type Codec = Json;
}

/// The file that tells the publishers that the first new instance has started.
pub fn flag(journal: &Path) -> PathBuf {
    journal.with_extension("deployed")
}

pub fn is_deployed(journal: &Path) -> bool {
    flag(journal).exists()
}

/// Once the new release is deployed, every tenth message of a key is a refund.
pub fn event_type(Name(_, key, place): &Name, is_deployed: bool) -> &'static str {
    TYPES[usize::from(is_deployed && (key + place) % 10 == 0)]
}

pub async fn start(
    release: Release,
    consumer: Consumer<State>,
    journal: &Path,
) -> Result<RunningConsumer> {
    let consumer = consumer.on(handle::<Event<0, 0>>).on(handle::<Event<1, 0>>);
    if release == Release::Old {
        return Ok(consumer.start().await?);
    }
    let running = consumer.on(handle::<Event<0, 1>>).on(handle::<Event<1, 1>>).start().await?;
    std::fs::write(flag(journal), "")?;
    Ok(running)
}
