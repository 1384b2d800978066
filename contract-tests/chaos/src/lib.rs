//! Publishers and consumers under faults. `docs/faults.md` has the method.
//!
//! For an adapter from elsewhere, [register its scheme](ferrybus::register_scheme) and call [`run`]
//! from a `main` of your own. Then name the broker by its URL.

mod cast;
mod checker;
mod faults;
mod journal;
mod releases;
mod roles;
mod run;
mod stage;
mod switches;

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use clap::{Parser, ValueEnum};
use ferrybus_test_servers::TestBroker;
use serde::{Deserialize, Serialize};

use crate::checker::Verdict;
use crate::faults::Fault;
use crate::roles::Plant;
use crate::stage::Stage;
use crate::switches::Switches;

const BROKERS: [&str; 9] =
    ["kafka", "rabbitmq", "postgres", "sqlite", "amqp1", "nats", "sqs", "kinesis", "pubsub"];
const LONGEST_RECOVERY_SECS: f64 = 30.0;

/// Runs publishers and consumers under faults, and checks that nothing is lost or reordered.
#[derive(Parser)]
struct Options {
    /// A test broker's name, or the URL of a running broker; without it, all test brokers
    broker: Option<String>,
    /// Without any, all that apply
    faults: Vec<Fault>,
    /// It decides the victims, the times and which messages fail
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Few messages and brief outages, with no limit on the recovery
    #[arg(long)]
    short: bool,
    /// Put a bug in the consumers, for the checker to find
    #[arg(long)]
    plant: Option<Plant>,
    /// How many seconds to wait while no message finishes
    #[arg(long, default_value_t = 90)]
    patience: u64,
    /// Where chaos.json goes, and the journal and log of a run that fails
    #[arg(long, default_value = "target/reports")]
    out: PathBuf,
}

#[derive(Serialize, Deserialize)]
struct Row {
    broker: String,
    server: String,
    stand_in: bool,
    fault: Fault,
    seed: u64,
    /// With an error, there is none.
    #[serde(flatten)]
    verdict: Option<Verdict>,
    error: Option<String>,
}

/// Rows of other runs stay in the file.
fn record(path: &Path, row: Row) -> Result<()> {
    let mut rows: Vec<Row> =
        if path.exists() { serde_json::from_slice(&std::fs::read(path)?)? } else { Vec::new() };
    rows.retain(|old| (&old.broker, old.fault) != (&row.broker, row.fault));
    rows.push(row);
    rows.sort_by_key(|row| (BROKERS.iter().position(|name| *name == row.broker), row.fault as u8));
    Ok(std::fs::write(path, serde_json::to_string_pretty(&rows)?)?)
}

/// Says whether it passed.
fn try_fault(stage: &Stage, fault: Fault, options: &Options) -> Result<bool> {
    let label = format!("{} {}", stage.name, serde_json::json!(fault).as_str().unwrap_or_default());
    let journal = options.out.join(label.replace(' ', "-")).with_extension("journal");
    let files = [journal.clone(), journal.with_extension("log"), releases::flag(&journal)];
    let files = [files, Switches::beside(&journal).files()].concat();
    let clear = || files.iter().for_each(|file| drop(std::fs::remove_file(file)));
    clear();
    let result = run::run(stage, fault, options, &journal);
    let has_passed = result.as_ref().is_ok_and(|verdict| {
        verdict.lost + verdict.reordered + verdict.dead_by_mistake == 0
            && (options.short || verdict.recovery_secs <= LONGEST_RECOVERY_SECS)
    });
    let error = result.as_ref().err().map(|error| format!("{error:#}"));
    let words = result.as_ref().map_or(error.clone().unwrap_or_default(), |verdict| {
        let Verdict { messages, lost, reordered, duplicates, dead_by_mistake, recovery_secs, .. } = verdict;
        format!("{messages} messages, {lost} lost, {reordered} reordered, {duplicates} duplicates, {dead_by_mistake} dead by mistake; recovered in {recovery_secs} s")
    });
    println!("{label:30} {words}");
    match has_passed {
        true => clear(),
        false => println!("FAILED; see {}", journal.with_extension("log").display()),
    }
    let (broker, server, stand_in) =
        (stage.name.clone(), stage.server.clone(), stage.server.contains("emulator"));
    let row =
        Row { broker, server, stand_in, fault, seed: options.seed, verdict: result.ok(), error };
    let is_trial = options.short || options.plant.is_some();
    record(&options.out.join(if is_trial { "chaos-trials.json" } else { "chaos.json" }), row)
        .map(|()| has_passed)
}

/// Runs what the command line selects. It starts this program again for each publisher and consumer,
/// so `main` must reach it with the same schemes registered.
pub fn run() -> Result<()> {
    if let Ok(part) = std::env::var(cast::PART) {
        let quiet = "ferrybus=info,ferrybus_runtime::consumer::worker=off,ferrybus_runtime::consumer::settlement=off";
        let filter = std::env::var("RUST_LOG").unwrap_or(quiet.into());
        tracing_subscriber::fmt()
            .with_env_filter(filter)
            .with_ansi(false)
            .with_writer(std::io::stderr)
            .init();
        let runtime = tokio::runtime::Runtime::new()?;
        let result = runtime.block_on(roles::play(serde_json::from_str(&part)?));
        runtime.shutdown_background();
        return result;
    }
    let (options, mut passes) = (Options::parse(), Vec::new());
    std::fs::create_dir_all(&options.out)?;
    for broker in options.broker.as_deref().map_or(BROKERS.to_vec(), |one| vec![one]) {
        let stage = match broker {
            "sqlite" => Stage::sqlite()?,
            _ if BROKERS.contains(&broker) => Stage::behind_proxy(TestBroker::native(broker)?)?,
            _ if broker.contains("://") => Stage::at(broker)?,
            _ => {
                bail!("no broker is named {broker:?}; give a URL, or one of {}", BROKERS.join(", "))
            }
        };
        let faults =
            if options.faults.is_empty() { Fault::value_variants() } else { &options.faults };
        for &fault in faults.iter().filter(|fault| fault.applies_to(&stage)) {
            let cluster = (fault == Fault::LostNode).then(|| Stage::cluster(broker)).transpose()?;
            passes.push(try_fault(cluster.as_ref().unwrap_or(&stage), fault, &options)?);
        }
    }
    ensure!(!passes.is_empty(), "none of those faults applies to that broker");
    ensure!(!passes.contains(&false), "a run failed");
    Ok(())
}
