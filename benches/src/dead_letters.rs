//! How the time and memory of work on dead letters grow with their number.

use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use anyhow::{Result, ensure};
use ferrybus::{AuditFile, Bus, Context, Filter, HandlerError};
use serde::{Deserialize, Serialize};

use crate::backend::{Server, run_apart};
use crate::ferry::Ferry;
use crate::job::{Client, GROUP, Job, Reading, TOPIC};
use crate::pace::Numbers;
use crate::report::{median, name_of};
use crate::tally::{Mark, Measured};
use crate::{Scenario, Subject};

/// The variable that holds a process's step, beside its job.
pub const STEP: &str = "FERRYBUS_BENCH_STEP";
pub const BROKERS: [&str; 3] = ["sqlite", "kafka", "rabbitmq"];
const COUNTS: [f64; 2] = [10_000.0, 100_000.0];
/// One in so many has the reason that the filter looks for.
const RARITY: u64 = 10;

/// Each does what the command of that name does.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Step {
    List,
    Filter,
    Replay,
}

const STEPS: [Step; 3] = [Step::List, Step::Filter, Step::Replay];

#[derive(Serialize)]
pub struct Row {
    broker: String,
    step: Step,
    dead_letters: [u64; 2],
    secs: [f64; 2],
    /// The larger time over the smaller, in the same round.
    growth: f64,
    /// The highest of all runs.
    peak_memory_bytes: f64,
    runs: u16,
}

pub async fn measure(bus: Bus, job: &Job, step: Step) -> Result<Measured> {
    let folder = tempfile::tempdir()?;
    let audit = Arc::new(AuditFile::new(folder.path().join("audit.jsonl")));
    let (queue, start) = (bus.dead_letters(TOPIC.name(), GROUP).with_audit(audit), Mark::now());
    let (count, expected) = match step {
        Step::List => (queue.export(&Filter::all(), std::io::sink()).await?.0, job.messages),
        Step::Filter => {
            let declined = Filter::all().contains("declined");
            (queue.export(&declined, std::io::sink()).await?.0, job.messages.div_ceil(RARITY))
        }
        Step::Replay => {
            (queue.replay(queue.select(&Filter::all()).await?.filter()).await?, job.messages)
        }
    };
    ensure!(count as u64 == expected, "{count} dead letters, and not {expected}");
    Ok(start.until(&Mark::now(), job.messages))
}

async fn bury(bus: &Bus, job: &Job) -> Result<()> {
    Ferry(bus.clone(), job.clone()).publish(Numbers::at_once(0..job.messages)).await?;
    let refuse = async |Reading { number, .. }, _: Context| {
        let trouble = if number.is_multiple_of(RARITY) { "was declined" } else { "is unknown" };
        Err(HandlerError::permanent(format!("order {number} {trouble}")))
    };
    let consumer = bus.consumer(GROUP).on(refuse).max_messages(job.messages as usize);
    Ok(consumer.run_until(std::future::pending::<()>()).await?)
}

fn round(server: &Server, messages: u64) -> Result<Vec<Measured>> {
    let job = Job { messages, ..server.job(Scenario::Consume, Subject::Ferrybus, 1024, 0.0) };
    server.on_fresh_topic(&job, |bus| {
        server.runtime.block_on(bury(bus, &job))?;
        let apart = |step: &Step| {
            run_apart(
                Command::new(std::env::current_exe()?).env(STEP, serde_json::to_string(step)?),
                &job,
            )
        };
        STEPS.iter().map(apart).collect()
    })
}

pub fn compare(server: &Server, runs: u16) -> Result<Vec<Row>> {
    let (counts, mut rounds) =
        (COUNTS.map(|count| (count * server.scale).ceil() as u64), Vec::new());
    for number in 1..=runs {
        eprintln!("{} dead letters: round {number} of {runs}", server.backend.name);
        rounds.push([round(server, counts[0])?, round(server, counts[1])?]);
    }
    let row = |(place, step): (usize, Step)| {
        let secs = |round: &[Vec<Measured>; 2], size: usize| {
            counts[size] as f64 / round[size][place].msgs_per_sec
        };
        let peaks = rounds.iter().flatten().filter_map(|steps| steps[place].peak_memory_bytes);
        Row {
            broker: server.backend.name.clone(),
            step,
            dead_letters: counts,
            secs: [0, 1].map(|size| {
                median(rounds.iter().map(|round| secs(round, size))).unwrap_or_default()
            }),
            growth: median(rounds.iter().map(|round| secs(round, 1) / secs(round, 0)))
                .unwrap_or_default(),
            peak_memory_bytes: peaks.fold(0.0, f64::max),
            runs,
        }
    };
    Ok(STEPS.into_iter().enumerate().map(row).collect())
}

pub fn report(folder: &Path, rows: &[Row]) -> Result<()> {
    println!("\nBroker    Step    Seconds for each number of dead letters  Growth  Peak MB");
    for Row {
        broker,
        step,
        dead_letters: [few, many],
        secs: [short, long],
        growth,
        peak_memory_bytes,
        ..
    } in rows
    {
        let times = format!("{short:.2} for {few}, {long:.2} for {many}");
        println!(
            "{broker:8}  {:6}  {times:39}  {growth:6.1}  {:7.0}",
            name_of(step),
            peak_memory_bytes / 1e6
        );
    }
    std::fs::create_dir_all(folder)?;
    std::fs::write(folder.join("dead-letters.json"), serde_json::to_string_pretty(rows)?)?;
    println!("\nwrote dead-letters.json in {}", folder.display());
    Ok(())
}
