//! A batch handler with shared state, inside a `tower` layer.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use ferrybus::middleware::Request;
use ferrybus::{Batch, BatchResult, IntegrationEvent, Topic};
use serde::{Deserialize, Serialize};
use tower::util::MapRequestLayer;

const CLICKS: Topic = Topic::unordered("clicks");

#[derive(Serialize, Deserialize, IntegrationEvent)]
#[event(name = "page.clicked", topic = CLICKS)]
struct Clicked {
    times: u64,
}

async fn count(batch: Batch<Clicked, AtomicU64>) -> BatchResult {
    let times = batch.events().map(|click| click.times).sum();
    println!("{} clicks so far", batch.state().fetch_add(times, Ordering::Relaxed) + times);
    batch.all_ok()
}

fn announce(request: Request) -> Request {
    println!("a call with {} messages", request.messages().len());
    request
}

#[tokio::main]
async fn main() -> ferrybus::Result<()> {
    let bus = ferrybus::connect("memory://").await?;
    bus.provision(&CLICKS, "analytics").await?;
    // Each call queues its event at once, so these go out together.
    let publishes: Vec<_> = (0..250).map(|_| bus.publish(&Clicked { times: 2 })).collect();
    for publish in publishes {
        publish.await?;
    }
    bus.consumer("analytics")
        .state(AtomicU64::new(0))
        .on_batch(100, Duration::from_millis(50), count)
        .layer(MapRequestLayer::new(announce))
        .max_messages(250)
        .run_until(ferrybus::shutdown_signal())
        .await
}
