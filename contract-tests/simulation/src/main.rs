//! The command behind `just simulate`.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{Parser, ValueEnum};
use ferrybus_simulation::{Plant, Profile, Row, run, run_many};

/// Runs the runtime over simulated brokers under seeded faults, and checks the guarantees.
#[derive(Parser)]
struct Options {
    /// Without it, all
    profile: Option<Profile>,
    /// How many seeds to run on each profile
    #[arg(long, default_value_t = 10_000)]
    seeds: u64,
    /// Run this seed alone, and print its trace
    #[arg(long, conflicts_with = "seeds")]
    seed: Option<u64>,
    /// Put a bug in, for the checker to find
    #[arg(long)]
    plant: Option<Plant>,
    /// Where simulation.json goes. A run of one seed, or with a planted bug, writes none
    #[arg(long, default_value = "target/reports")]
    out: PathBuf,
}

fn main() -> Result<()> {
    let Options { profile, seeds, seed, plant, out } = Options::parse();
    let profiles = profile.map_or(Profile::value_variants().into(), |profile| vec![profile]);
    if let Some(seed) = seed {
        let mut violations = 0;
        for run in profiles.into_iter().map(|profile| run(profile, seed, plant)) {
            write!(std::io::stdout(), "{}", run.describe())?;
            run.violations.iter().for_each(|it| eprintln!("FAILED {:?}: {}", it.rule, it.text));
            violations += run.violations.len();
        }
        ensure!(violations == 0, "seed {seed} failed");
        return Ok(());
    }
    let mut rows = Vec::new();
    for profile in profiles {
        let row = run_many(profile, seeds, plant);
        let Row { messages, failed_seeds, .. } = &row;
        println!("{profile}: {seeds} seeds, {messages} messages, {} failed", failed_seeds.len());
        rows.push(row);
    }
    if plant.is_none() {
        std::fs::create_dir_all(&out)?;
        std::fs::write(out.join("simulation.json"), serde_json::to_string_pretty(&rows)?)?;
    }
    ensure!(rows.iter().all(|row| row.failed_seeds.is_empty()), "some seeds failed");
    Ok(())
}
