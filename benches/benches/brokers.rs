//! Publishing and then consuming 1 KiB messages on Kafka and RabbitMQ, against the raw clients.

use std::time::Duration;

use anyhow::Result;
use criterion::{Criterion, SamplingMode};
use ferrybus_benches::{Backend, Subject};

fn main() -> Result<()> {
    // `cargo test --all-targets` runs this too, and has no time for it.
    if !std::env::args().any(|argument| argument == "--bench") {
        return Ok(());
    }
    let mut criterion = Criterion::default().configure_from_args();
    for backend in Backend::all().iter().filter(|it| ["kafka", "rabbitmq"].contains(&it.name())) {
        let (server, mut ratios) = (backend.start()?, [Vec::new(), Vec::new()]);
        let run = |subject| server.publish_and_consume(subject).expect("the run failed");
        // The machine's speed drifts, so each run has one of the raw client beside it.
        let mut run_pair = || {
            let raw_first = ratios[0].len().is_multiple_of(2).then(|| run(Subject::Raw));
            let (messages, ours) = run(Subject::Ferrybus);
            let (_, raw) = raw_first.unwrap_or_else(|| run(Subject::Raw));
            (0..2).for_each(|step| ratios[step].push(ours[step] / raw[step]));
            Duration::from_secs_f64(ours.iter().map(|rate| messages as f64 / rate).sum())
        };
        let mut group = criterion.benchmark_group(backend.name());
        group.sampling_mode(SamplingMode::Flat).sample_size(10);
        group.bench_function("publish_and_consume", |bencher| {
            bencher.iter_custom(|runs| (0..runs).map(|_| run_pair()).sum())
        });
        group.finish();
        for (scenario, mut ratios) in ["publish", "consume"].into_iter().zip(ratios) {
            ratios.sort_by(f64::total_cmp);
            if let [least, .., most] = ratios[..] {
                let (name, median) = (backend.name(), ratios[ratios.len() / 2]);
                println!(
                    "{name} {scenario}: {median:.2} of raw ({least:.2} to {most:.2} in {} pairs)",
                    ratios.len()
                );
            }
        }
    }
    Ok(())
}
