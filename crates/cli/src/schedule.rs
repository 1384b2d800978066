//! `ferrybus schedule`

use std::io::{self, Write};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use clap::{Args, Subcommand};
use ferrybus::schedule::{Scheduled, Schedules};
use ferrybus::sqlx::Any;
use ferrybus::{outbox, schedule};
use serde_json::json;

use crate::database::DatabaseUrl;
use crate::stderr::say;
use crate::terminal::{age, json_line, printable, roughly};

/// A running scheduler is never so late.
const OVERDUE: Duration = Duration::from_secs(60);

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    database: DatabaseUrl,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// List the scheduled messages, by key
    List {
        /// Only the keys that start with this
        prefix: Option<String>,
        /// Print JSON Lines
        #[arg(long)]
        json: bool,
    },
    /// Delete a schedule; it fails if the message has fired already
    Cancel { key: String },
    /// Move a schedule's next run; a recurring one does not also fire at its old time
    Move {
        key: String,
        /// A time with its offset, such as 2030-01-31T09:00:00+01:00
        #[arg(value_parser = parse_time)]
        time: SystemTime,
    },
}

fn parse_time(text: &str) -> Result<SystemTime> {
    let time = text.parse::<jiff::Timestamp>().ok().and_then(|time| time.try_into().ok());
    time.context("write a time with its offset, like 2030-01-31T09:00:00+01:00")
}

fn line(scheduled: &Scheduled, json: bool) -> String {
    let Scheduled { key, due, cron, zone, missed, topic, event_type, error, .. } = scheduled;
    if json {
        return json_line(&json!({
            "key": key, "due": crate::details::time(*due), "cron": cron,
            "zone": zone, "missed": missed.map(|it| it.as_str()), "topic": topic, "type": event_type,
            "error": error,
        }));
    }
    let (time, what) = (humantime::format_rfc3339_seconds(*due), event_type.as_deref());
    let mut line = format!("{key}  {time}  {} on {topic}", what.unwrap_or("a message"));
    if let Some((cron, zone)) = cron.as_ref().zip(zone.as_ref()) {
        line += &format!(", at \"{cron}\" in {zone}");
    }
    if let Some(error) = error {
        line += &format!("; CANNOT FIRE: {error}");
    } else if age(*due) > OVERDUE {
        line += &format!("; OVERDUE by {}: is a scheduler running?", roughly(age(*due)));
    }
    printable(line.as_bytes())
}

async fn list(schedules: &Schedules<Any>, prefix: &str, json: bool) -> Result<()> {
    let mut page = schedules.list(prefix, "").await?;
    if page.is_empty() {
        say!("no schedules");
    }
    while let Some(last) = page.last() {
        page.iter().try_for_each(|it| writeln!(io::stdout(), "{}", line(it, json)))?;
        page = schedules.list(prefix, &last.key).await?;
    }
    Ok(())
}

pub async fn run(Options { database, command }: Options) -> Result<()> {
    let pool = database.having(&[schedule::SCHEMA, outbox::SCHEMA]).await?;
    let schedules = Schedules::open(pool).await?;
    let (has_won, key, outcome) = match command {
        Command::List { prefix, json } => {
            return list(&schedules, &prefix.unwrap_or_default(), json).await;
        }
        Command::Cancel { key } => (schedules.cancel(&key).await?, key, "cancelled"),
        Command::Move { key, time } => (schedules.reschedule(&key, time).await?, key, "moved"),
    };
    let key = printable(key.as_bytes());
    ensure!(has_won, "{key} is not {outcome}: it has fired already, or was never scheduled");
    Ok(writeln!(io::stdout(), "{key} is {outcome}")?)
}
