//! `ferrybus status`

use std::io::{self, Write};

use anyhow::{Context, Result, ensure};
use clap::Args;
use ferrybus::{Bus, Counts, Filter};
use futures_util::{StreamExt, stream};
use serde_json::json;

use crate::session::QUEUES_AT_ONCE;
use crate::terminal::{counted, json_line, printable};

#[derive(Args)]
pub struct Options {
    /// These groups, in place of all that can be discovered
    #[arg(value_name = "TOPIC/GROUP")]
    queues: Vec<String>,
    /// Print JSON Lines
    #[arg(long)]
    json: bool,
}

/// Dead letters that the broker does not count are read.
async fn counts(bus: &Bus, label: &str) -> Result<(Counts, u64)> {
    let (topic, group) = label.split_once('/').context("write it as TOPIC/GROUP")?;
    let counts = bus.counts(topic, group).await?;
    let dead = match counts.dead_letters {
        Some(count) => count,
        None => {
            bus.dead_letters(topic, group).select(&Filter::all()).await?.summary().count() as u64
        }
    };
    Ok((counts, dead))
}

pub async fn run(bus: &Bus, Options { mut queues, json }: Options) -> Result<()> {
    if queues.is_empty() {
        let groups =
            bus.groups().await.context("cannot discover the groups; name them as TOPIC/GROUP")?;
        queues.extend(groups.iter().map(|(topic, group)| format!("{topic}/{group}")));
    }
    let width =
        queues.iter().map(|label| label.len().min(200)).fold("TOPIC/GROUP".len(), usize::max);
    let row = |label: &str, backlog: &str, dead: &str| {
        printable(format!("{label:width$}  {backlog:>10}  {dead:>12}").as_bytes())
    };
    if queues.is_empty() {
        eprintln!("there is no group");
    } else if !json {
        writeln!(io::stdout(), "{}", row("TOPIC/GROUP", "BACKLOG", "DEAD LETTERS"))?;
    }
    let all = stream::iter(&queues).map(async |label| (label, counts(bus, label).await));
    let (mut all, mut failed) = (all.buffered(QUEUES_AT_ONCE), 0);
    while let Some((label, counts)) = all.next().await {
        let line = match counts {
            Ok((Counts { backlog, lost, .. }, dead)) if json => {
                let mut line = json!({"queue": label, "backlog": backlog, "dead_letters": dead});
                if lost > 0 {
                    line["lost"] = lost.into();
                }
                json_line(&line)
            }
            Ok((Counts { backlog, lost, .. }, dead)) => {
                let backlog = backlog.map_or("unknown".into(), |count| count.to_string());
                let lost =
                    (lost > 0).then(|| format!("  {lost} lost: deleted before they were read"));
                row(label, &backlog, &dead.to_string()) + &lost.unwrap_or_default()
            }
            Err(error) => {
                eprintln!(
                    "{}",
                    printable(
                        format!("{label}: {}", ferrybus::Error::describe(&*error)).as_bytes()
                    )
                );
                failed += 1;
                continue;
            }
        };
        writeln!(io::stdout(), "{line}")?;
    }
    ensure!(failed == 0, "{} could not be counted", counted(failed, "group"));
    Ok(())
}
