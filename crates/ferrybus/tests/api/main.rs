//! What does not depend on the broker, on the in-memory one.

mod broadcasts;
mod extension;
mod formats;
mod handlers;
mod paused_clock;
mod pausing;
mod payload_codecs;
mod publishing;
mod requests;
mod service;
#[cfg(feature = "sqlite")]
mod sqlite_file;
mod telemetry;
#[cfg(feature = "testkit")]
mod test_bus;

use ferrybus::{IntegrationEvent, Topic};
use serde::{Deserialize, Serialize};

const JOBS: Topic = Topic::unordered("jobs");

#[derive(Serialize, Deserialize, IntegrationEvent)]
#[event(name = "job.queued", topic = JOBS)]
struct Queued(u32);

#[derive(Serialize, Deserialize, IntegrationEvent)]
#[event(name = "job.cancelled", topic = JOBS)]
struct Cancelled(u32);

/// Records that the group handles `Cancelled`, as a release that was rolled back did.
async fn roll_back(bus: &ferrybus::Bus, group: &str) -> ferrybus::Result<()> {
    let consumer = bus.consumer(group).on(async |_: Cancelled, _| Ok(()));
    consumer.start().await?.stop().await
}

#[test]
fn the_readme_shows_the_example_that_is_compiled() {
    let (_, code) = include_str!("../../examples/quickstart.rs").split_once("\n\n").unwrap();
    assert!(include_str!("../../../../README.md").contains(code));
}

#[test]
fn the_adapter_guide_shows_the_programs_that_are_run() {
    for program in [
        include_str!("../../../../examples/adapter/tests/minimal.rs"),
        include_str!("../../../../examples/adapter/tests/suite.rs"),
        include_str!("../../../../examples/adapter/src/bin/my-ferrybus.rs"),
    ] {
        assert!(include_str!("../../../../docs/adapters.md").contains(program), "{program}");
    }
}
