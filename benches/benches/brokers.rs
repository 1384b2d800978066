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
            let rates = [Subject::Raw, Subject::Ferrybus].map(|subject| {
                let mut times = Vec::new();
                let mut run = || {
                    let elapsed = runtime
                        .block_on(measure(&broker.url, scenario, subject, workload))
                        .expect("the run failed");
                    times.push(elapsed);
                    elapsed
                };
                group.bench_function(format!("{subject:?}").to_lowercase(), |bencher| {
                    bencher.iter_custom(|runs| (0..runs).map(|_| run()).sum())
                });
                times.sort();
                times.get(times.len() / 2).map(|median| messages as f64 / median.as_secs_f64())
            });
            group.finish();
            if let [Some(raw), Some(ferrybus)] = rates {
                summary.push(format!(
                    "{name:9} {:8} {raw:9.0} {ferrybus:9.0} {:6.2}",
                    format!("{scenario:?}"),
                    ferrybus / raw
                ));
            }
        }
    }
    println!(
        "\nmedian messages a second\n{:18} {:>9} {:>9} {:>6}\n{}",
        "",
        "raw",
        "ferrybus",
        "ratio",
        summary.join("\n")
    );
    Ok(())
}
