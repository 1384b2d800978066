//! `ferrybus retire`

use anyhow::{Result, ensure};
use clap::Args;
use ferrybus::{Bus, Order, Topic};

use crate::stderr::say;

#[derive(Args)]
pub struct Options {
    /// The topic's name
    topic: String,
    /// The group's name
    #[arg(long)]
    group: String,
    /// The event type, or `*` for a raw handler
    #[arg(long = "type", value_name = "T")]
    event_type: String,
}

pub async fn run(bus: &Bus, Options { topic, group, event_type }: Options) -> Result<()> {
    // Records are the same under either ordering.
    let topic = Topic::new(topic, Order::None);
    let was_recorded = bus.retire_type(&topic, &group, &event_type).await?;
    ensure!(
        was_recorded,
        "group `{group}` has not recorded the type {event_type:?} on topic `{topic}`"
    );
    say!("group `{group}` no longer waits for a handler of {event_type:?}");
    Ok(())
}
