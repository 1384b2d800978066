//! The command line, and the interleaving of runs.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use clap::builder::ArgPredicate;

use crate::backend::{Server, serve, start_broker};
use crate::report::{self, Row, Runs, name_of};
use crate::{Backend, Scenario, Subject, dead_letters, peers};

const KIB: usize = 1024;

/// Compares brokers, and ferrybus with their raw clients.
#[derive(Parser)]
struct Options {
    /// One broker, or `all`
    #[arg(default_value = "all")]
    broker: String,
    /// One scenario; without it, `publish` and `consume`
    scenario: Option<Scenario>,
    /// Every scenario, and payloads of 100 B and 64 KiB beside 1 KiB
    #[arg(long)]
    full: bool,
    /// List, filter and replay 10,000 and 100,000 dead letters instead
    #[arg(long, conflicts_with_all = ["scenario", "full", "peers"])]
    dead_letters: bool,
    /// How many runs each figure is the median of
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    runs: u16,
    /// The messages in a run, as a percentage of the usual number
    #[arg(long, default_value_t = 100)]
    percent: u16,
    /// Where bench.json, bench.html and bench.svg go
    #[arg(long, default_value = "target/reports")]
    #[arg(default_value_if("peers", ArgPredicate::IsPresent, "target/reports/peers"))]
    out: PathBuf,
    /// Compare with other toolkits instead; `just bench-peers` builds this folder
    #[arg(long, value_name = "FOLDER")]
    peers: Option<PathBuf>,
}

impl Options {
    /// A trip that publishes also consumes.
    fn trips(&self) -> Vec<(Scenario, usize)> {
        use Scenario::*;
        let scenarios = match self.scenario {
            Some(Consume) => vec![Publish],
            Some(one) => vec![one],
            None if self.peers.is_some() => {
                vec![Publish, ConsumeBatch, Latency, SlowOrdered, RetryMix, EventAppend]
            }
            None if self.full => vec![
                Publish,
                ConsumeBatch,
                Latency,
                SlowOrdered,
                RetryMix,
                Fanout,
                RequestReply,
                HeldSnapshot,
                OutboxRelay,
                OutboxLatency,
                EventAppend,
                EventLoad,
            ],
            None => vec![Publish],
        };
        let sizes = |scenario| {
            if self.full && scenario == Publish { vec![100, KIB, 64 * KIB] } else { vec![KIB] }
        };
        scenarios
            .into_iter()
            .flat_map(|one| sizes(one).into_iter().map(move |size| (one, size)))
            .collect()
    }
}

/// ferrybus comes first.
fn subjects(server: &Server, scenario: Scenario) -> Vec<Subject> {
    use Subject::*;
    let others: &[Subject] = match scenario {
        _ if server.peers.is_some() => peers::on(&server.backend.name, scenario),
        Scenario::Publish | Scenario::Consume => &[Raw, Naive],
        Scenario::ConsumeBatch | Scenario::Latency | Scenario::RequestReply => &[Raw],
        Scenario::SlowOrdered => &[Ideal, Raw],
        Scenario::RetryMix => &[NoFailures],
        Scenario::Fanout => &[OneGroup],
        Scenario::HeldSnapshot => &[NoSnapshot],
        Scenario::OutboxRelay => &[Naive, TenfoldBacklog],
        Scenario::OutboxLatency => &[Poller],
        Scenario::EventAppend => &[Raw],
        Scenario::EventLoad => &[ShortStream],
    };
    let has_client = server.backend.raw.is_some();
    let can_run = |subject: &Subject| has_client || !matches!(subject, Raw | Naive);
    [Ferrybus].iter().chain(others).copied().filter(can_run).collect()
}

fn tenth_of_peak(server: &Server) -> Result<f64> {
    let results = server.trip_apart(&server.job(Scenario::Publish, Subject::Ferrybus, KIB, 0.0))?;
    Ok(results.iter().map(|(_, run)| run.msgs_per_sec).fold(f64::MAX, f64::min) / 10.0)
}

fn interleave(
    server: &Server,
    scenario: Scenario,
    payload_bytes: usize,
    rounds: u16,
) -> Result<Vec<Row>> {
    let rate = if scenario == Scenario::Latency { tenth_of_peak(server)? } else { 0.0 };
    let (mut subjects, mut all) = (subjects(server, scenario), Vec::<Runs>::new());
    for round in 1..=rounds {
        eprintln!(
            "{} {} {payload_bytes} B: round {round} of {rounds}",
            server.backend.name,
            name_of(scenario)
        );
        for &subject in &subjects {
            for (scenario, measured) in
                server.trip_apart(&server.job(scenario, subject, payload_bytes, rate))?
            {
                match all
                    .iter_mut()
                    .find(|runs| (runs.scenario, runs.subject) == (scenario, subject))
                {
                    Some(runs) => runs.measured.push(measured),
                    None => all.push(Runs { scenario, subject, measured: vec![measured] }),
                }
            }
        }
        // The machine's speed drifts, so no subject always has the same place.
        subjects.rotate_left(1);
    }
    all.sort_by_key(|runs| runs.scenario as u8);
    Ok(all.iter().map(|runs| Row::new(server, payload_bytes, runs, &all)).collect())
}

/// Runs what the command line selects, prints a table, and writes the reports.
///
/// It starts this program again for each run, so `main` must reach it with the same backends.
pub fn compare(mut backends: Vec<Backend>) -> Result<()> {
    if serve(&backends)? {
        return Ok(());
    }
    let (options, mut rows, mut dead_letter_rows) = (Options::parse(), Vec::new(), Vec::new());
    if options.dead_letters {
        let is_usual =
            |name: &str| options.broker != "all" || dead_letters::BROKERS.contains(&name);
        backends.retain(|backend| !backend.is_in_process && is_usual(backend.name()));
    } else if options.peers.is_some() {
        backends.retain(|backend| {
            options.trips().iter().any(|trip| !peers::on(backend.name(), trip.0).is_empty())
        });
    }
    let names = Vec::from_iter(backends.iter().map(Backend::name));
    let is_known = options.broker == "all" || names.contains(&&*options.broker);
    ensure!(
        is_known,
        "no broker is named {:?}; the names are all, {}",
        options.broker,
        names.join(", ")
    );
    if options.broker == "all" {
        // This may restart the program, so it comes before the first measurement.
        #[cfg(feature = "built-in")]
        ferrybus_test_servers::find_engine();
    }
    for backend in
        backends.iter().filter(|backend| ["all", backend.name()].contains(&&*options.broker))
    {
        let mut server = match backend.start() {
            Err(error) if options.broker == "all" => {
                println!("SKIPPED {}, which could not start: {error:#}", backend.name);
                continue;
            }
            started => started?,
        };
        server.peers = options.peers.clone();
        server.scale = f64::from(options.percent) / 100.0;
        if options.dead_letters {
            dead_letter_rows.extend(dead_letters::compare(&server, options.runs)?);
            continue;
        }
        for (scenario, payload_bytes) in options.trips() {
            let needs_postgres = scenario.uses_event_store() || scenario == Scenario::HeldSnapshot;
            if (scenario.uses_outbox() && backend.name != "kafka")
                || (scenario == Scenario::RequestReply
                    && !matches!(backend.name(), "rabbitmq" | "nats"))
                || (needs_postgres && backend.name != "postgres")
                || (options.peers.is_some() && peers::on(&backend.name, scenario).is_empty())
            {
                continue;
            } else if scenario.uses_outbox() && server.database.is_none() {
                server.database = Some(start_broker("postgres")?);
            }
            rows.extend(
                interleave(&server, scenario, payload_bytes, options.runs)
                    .context(backend.name.clone())?,
            );
            report::write(&options.out, &rows)?;
        }
    }
    if options.dead_letters {
        return dead_letters::report(&options.out, &dead_letter_rows);
    }
    println!(
        "\n{}\nwrote bench.json, bench.html and bench.svg in {}",
        report::table(&rows),
        options.out.display()
    );
    Ok(())
}
