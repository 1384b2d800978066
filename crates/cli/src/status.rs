//! `ferrybus status`

use std::io::{self, Write};

use anyhow::{Context, Result, ensure};
use clap::Args;
use ferrybus::{Bus, Filter, GroupStatus};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};

use crate::details::time;
use crate::session::GROUPS_AT_ONCE;
use crate::stderr::say;
use crate::terminal::{age, counted, json_line, printable, roughly};

#[derive(Args)]
pub struct Options {
    /// These groups, in place of all that can be discovered
    #[arg(value_name = "TOPIC/GROUP")]
    queues: Vec<String>,
    /// Print JSON Lines
    #[arg(long)]
    json: bool,
}

pub fn split_label(label: &str) -> Result<(&str, &str)> {
    label.split_once('/').context("write it as TOPIC/GROUP")
}

pub async fn all_labels(bus: &Bus) -> Result<Vec<String>> {
    let groups =
        bus.groups().await.context("cannot discover the groups; name them as TOPIC/GROUP")?;
    Ok(groups.iter().map(|(topic, group)| format!("{topic}/{group}")).collect())
}

/// Dead letters that the broker does not count are read.
pub async fn read(bus: &Bus, topic: &str, group: &str) -> Result<GroupStatus> {
    let mut status = bus.group_status(topic, group).await?;
    if status.counts.dead_letters.is_none() {
        let all = bus.dead_letters(topic, group).select(&Filter::all()).await?;
        status.counts.dead_letters = Some(all.summary().count() as u64);
    }
    Ok(status)
}

/// What the broker cannot tell is null.
pub fn fields(label: &str, status: &GroupStatus) -> Value {
    let GroupStatus { counts, oldest, instances, is_paused, .. } = *status;
    let mut fields = json!({
        "queue": label, "backlog": counts.backlog, "dead_letters": counts.dead_letters,
        "oldest": oldest.map(time), "oldest_age_secs": oldest.map(|it| age(it).as_secs()),
        "instances": instances, "paused": is_paused,
    });
    if counts.lost > 0 {
        fields["lost"] = counts.lost.into();
    }
    fields
}

fn columns([label, backlog, dead, oldest, instances, notes]: [&str; 6], width: usize) -> String {
    let row =
        format!("{label:width$}  {backlog:>10}  {dead:>12}  {oldest:>8}  {instances:>9}  {notes}");
    printable(row.trim_end().as_bytes())
}

fn row(label: &str, status: &GroupStatus, width: usize) -> String {
    let GroupStatus { counts, oldest, instances, is_paused, .. } = *status;
    let number = |count: Option<u64>| count.map_or("unknown".into(), |count| count.to_string());
    let oldest = match oldest {
        Some(time) => roughly(age(time)),
        None => if counts.backlog == Some(0) { "-" } else { "unknown" }.to_owned(),
    };
    let paused = (is_paused == Some(true)).then(|| "paused".to_owned());
    let lost =
        (counts.lost > 0).then(|| format!("{} lost: deleted before they were read", counts.lost));
    let notes = Vec::from_iter(paused.into_iter().chain(lost)).join("; ");
    let [backlog, dead, instances] = [counts.backlog, counts.dead_letters, instances].map(number);
    columns([label, &backlog, &dead, &oldest, &instances, &notes], width)
}

/// Prints a row for each, and fails at the end if one could not be read.
pub async fn write_table(
    bus: &Bus,
    labels: &[String],
    json: bool,
    mut output: impl Write,
) -> Result<()> {
    let titles = ["TOPIC/GROUP", "BACKLOG", "DEAD LETTERS", "OLDEST", "INSTANCES", ""];
    let width = labels.iter().map(|label| label.len().min(200)).fold(titles[0].len(), usize::max);
    if !json && !labels.is_empty() {
        writeln!(output, "{}", columns(titles, width))?;
    }
    let all = stream::iter(labels).map(async |label| {
        let reading = async { split_label(label).map(|it| read(bus, it.0, it.1))?.await };
        (label, reading.await)
    });
    let (mut all, mut failed) = (all.buffered(GROUPS_AT_ONCE), 0);
    while let Some((label, status)) = all.next().await {
        match status {
            Ok(status) if json => writeln!(output, "{}", json_line(&fields(label, &status)))?,
            Ok(status) => writeln!(output, "{}", row(label, &status, width))?,
            Err(error) => {
                let text = format!("{label}: {}", ferrybus::Error::describe(&*error));
                say!("{}", printable(text.as_bytes()));
                failed += 1;
            }
        }
    }
    ensure!(failed == 0, "{} could not be counted", counted(failed, "group"));
    Ok(())
}

pub async fn run(bus: &Bus, Options { queues, json }: Options) -> Result<()> {
    let labels = if queues.is_empty() { all_labels(bus).await? } else { queues };
    if labels.is_empty() {
        say!("there is no group; check the URL and its `namespace`");
    }
    write_table(bus, &labels, json, io::stdout()).await
}
