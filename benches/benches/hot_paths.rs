//! What every message passes through.

use std::hint::black_box;

use criterion::{Criterion, Throughput};
use ferrybus::adapter::{Capabilities, OffsetTracker};
use ferrybus::{Message, Topic};
use ferrybus_core::envelope;

// These two are private to the runtime, and need nothing else of it.
#[allow(dead_code, unused_imports)]
#[path = "../../crates/runtime/src/consumer/state/keys.rs"]
mod keys;
#[allow(dead_code, unused_imports)]
#[path = "../../crates/runtime/src/publish/queue.rs"]
mod queue;

type Slot = usize;

const COUNT: usize = 1000;

fn schedule() {
    let mut scheduler = keys::KeyScheduler::new();
    (0..COUNT).for_each(|slot| _ = black_box(scheduler.admit(slot % 100, slot)));
    (0..COUNT).for_each(|slot| _ = black_box(scheduler.remove(slot % 100, slot)));
}

fn track_offsets() -> Option<u64> {
    let mut tracker = OffsetTracker::default();
    (0..COUNT as u64).for_each(|offset| _ = tracker.deliver(offset));
    (0..COUNT as u64).for_each(|offset| _ = tracker.finish(offset ^ 7));
    tracker.watermark()
}

fn batch(messages: &[Message]) {
    let mut queue = queue::SendQueue::new(true, Capabilities::new("bench"));
    messages.iter().for_each(|message| queue.push(message.clone(), ()));
    while let Some(batch) = queue.next_batch(|_, _| Ok(()), |_, _| true, |_, _, _| ()) {
        queue.finish(&batch, &vec![Ok(()); batch.messages.len()]);
    }
}

async fn round_trip(messages: &[Message]) -> ferrybus::Result<()> {
    let (bus, topic) = (ferrybus::connect("memory://").await?, Topic::ordered("t"));
    let consumer = bus.consumer("g").on_raw(&topic, async |_, _| Ok(())).max_messages(COUNT);
    let running = consumer.start().await?;
    messages.iter().for_each(|message| drop(bus.publish_message(&topic, message.clone())));
    running.stopped().await;
    running.stop().await
}

fn main() -> std::io::Result<()> {
    let (runtime, mut criterion) =
        (tokio::runtime::Runtime::new()?, Criterion::default().configure_from_args());
    let message =
        |n: usize| Message::new(vec![b'x'; 1024]).with_key((n % 100).to_string()).with_type("t");
    let messages = Vec::from_iter((0..COUNT).map(message));
    let stamp = |message: &Message| envelope::stamp(black_box(&mut message.clone()), "/bench");
    let mut group = criterion.benchmark_group("hot_paths");
    group.throughput(Throughput::Elements(COUNT as u64));
    group.bench_function("envelope", |bencher| bencher.iter(|| messages.iter().for_each(stamp)));
    group.bench_function("scheduler", |bencher| bencher.iter(schedule));
    group.bench_function("offset_tracker", |bencher| bencher.iter(track_offsets));
    group.bench_function("batcher", |bencher| bencher.iter(|| batch(&messages)));
    group.bench_function("memory_round_trip", |bencher| {
        bencher.iter(|| runtime.block_on(round_trip(&messages)).expect("the trip failed"))
    });
    group.finish();
    Ok(())
}
