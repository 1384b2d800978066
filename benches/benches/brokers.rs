//! Publishing and consuming 1 KiB messages on Kafka and RabbitMQ, against the raw clients.

use std::time::Duration;

use anyhow::Result;
use criterion::{Criterion, SamplingMode, Throughput};
use ferrybus_benches::{Scenario, Subject, Workload, measure};
use ferrybus_contract_tests::brokers::TestBroker;

fn main() -> Result<()> {
    // `cargo test --all-targets` runs this too, and has no time for it.
    if !std::env::args().any(|argument| argument == "--bench") {
        return Ok(());
    }
    let runtime = tokio::runtime::Runtime::new()?;
    let mut criterion = Criterion::default().configure_from_args();
    let mut summary = Vec::new();
    for (name, messages) in [("kafka", 300_000), ("rabbitmq", 30_000)] {
        let (broker, workload) =
            (TestBroker::start(name)?, Workload { messages, payload_bytes: 1024 });
        for scenario in [Scenario::Publish, Scenario::Consume] {
            let mut group =
                criterion.benchmark_group(format!("{name}/{scenario:?}").to_lowercase());
            group
                .sampling_mode(SamplingMode::Flat)
                .sample_size(10)
                .throughput(Throughput::Elements(messages));
            group.warm_up_time(Duration::from_secs(3)).measurement_time(Duration::from_secs(5));
            let run = |subject| {
                runtime
                    .block_on(measure(&broker.url, scenario, subject, workload))
                    .expect("the run failed")
            };
            // The machine's speed drifts, so each run has one of the raw client beside it.
            let mut pairs = Vec::new();
            let mut run_pair = || {
                let raw_first = pairs.len().is_multiple_of(2).then(|| run(Subject::Raw));
                let ferrybus = run(Subject::Ferrybus);
                let times = [raw_first.unwrap_or_else(|| run(Subject::Raw)), ferrybus];
                pairs.push(times.map(|time| messages as f64 / time.as_secs_f64()));
                ferrybus
            };
            group.bench_function("ferrybus", |bencher| {
                bencher.iter_custom(|runs| (0..runs).map(|_| run_pair()).sum())
            });
            group.finish();
            summary.extend(
                summarise(&pairs)
                    .map(|line| format!("{name:9} {:8} {line}", format!("{scenario:?}"))),
            );
        }
    }
    println!("\n{:18} {:>9} {:>9} {:>6}  range", "medians", "raw/s", "ferrybus", "ratio");
    println!("{}", summary.join("\n"));
    Ok(())
}

/// Each pair is the raw client's rate, and that of ferrybus.
fn summarise(pairs: &[[f64; 2]]) -> Option<String> {
    let sorted = |figure: fn(&[f64; 2]) -> f64| {
        let mut figures = Vec::from_iter(pairs.iter().map(figure));
        figures.sort_by(f64::total_cmp);
        figures
    };
    let ratios = sorted(|pair| pair[1] / pair[0]);
    let (least, most, middle) = (ratios.first()?, ratios.last()?, pairs.len() / 2);
    let [raw, ferrybus] = [sorted(|pair| pair[0])[middle], sorted(|pair| pair[1])[middle]];
    Some(format!(
        "{raw:9.0} {ferrybus:9.0} {:6.2}  {least:.2} to {most:.2} in {} pairs",
        ratios[middle],
        pairs.len()
    ))
}
