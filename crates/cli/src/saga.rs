//! `ferrybus saga`

use std::io::{self, Write};

use anyhow::{Result, ensure};
use clap::{Args, Subcommand, ValueEnum};
use ferrybus::saga::{Entry, Instance, Query, Resume, SCHEMA, Sagas, Status};
use ferrybus::sqlx::Any;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::database::DatabaseUrl;
use crate::details::time;
use crate::session::login;
use crate::stderr::say;
use crate::terminal::{confirm, json_line, json_line_with, printable, printable_lines};

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    database: DatabaseUrl,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// List instances, the oldest first
    List {
        /// One saga's name; without it, all
        saga: Option<String>,
        /// running, compensating, parked, completed or aborted
        #[arg(long)]
        status: Option<Status>,
        /// Only those that are parked, are repeating a command, or are overdue
        #[arg(long)]
        stuck: bool,
        /// Print JSON Lines
        #[arg(long)]
        json: bool,
    },
    /// Print an instance with its data and its history
    Show {
        saga: String,
        id: String,
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Let a parked instance go on
    Resume {
        saga: String,
        id: String,
        /// What to make of the command or the event that it waits for
        #[arg(long = "as", default_value = "retry")]
        verdict: Verdict,
        /// Do not ask before `--as done` or `--as refused`
        #[arg(long)]
        yes: bool,
        /// Who acts, for its history [default: USER@HOST]
        #[arg(long, value_name = "NAME", env = "FERRYBUS_OPERATOR")]
        operator: Option<String>,
    },
    /// Undo an instance that has not reached its pivot
    Cancel {
        saga: String,
        id: String,
        /// Do not ask first
        #[arg(long)]
        yes: bool,
        /// Who acts, for its history [default: USER@HOST]
        #[arg(long, value_name = "NAME", env = "FERRYBUS_OPERATOR")]
        operator: Option<String>,
    },
    /// Print a definition as a Mermaid flowchart
    Diagram {
        saga: String,
        /// Without it, the newest
        #[arg(value_name = "VERSION")]
        number: Option<u32>,
    },
}

#[derive(Clone, Copy, Deserialize, ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    /// Send it again with fresh attempts, or wait for it anew
    Retry,
    /// It has been done by other means
    Done,
    /// It has not been done and never will be
    Refused,
}

impl From<Verdict> for Resume {
    fn from(verdict: Verdict) -> Self {
        match verdict {
            Verdict::Retry => Self::Retry,
            Verdict::Done => Self::AsDone,
            Verdict::Refused => Self::AsRefused,
        }
    }
}

pub fn fields(instance: &Instance) -> Value {
    let Instance { saga, id, version, status, step, failures, is_overdue, .. } = instance;
    json!({
        "saga": saga, "id": id, "version": version, "status": status.as_str(), "step": step,
        "failures": failures, "is_overdue": is_overdue, "started": time(instance.started_at),
        "updated": time(instance.updated_at), "due": instance.due_at.map(time),
    })
}

pub fn fields_with_history(instance: &Instance, history: &[Entry]) -> Value {
    let entry = |entry: &Entry| json!({"time": time(entry.time), "step": entry.step, "what": entry.what, "detail": entry.detail});
    let mut fields = fields(instance);
    fields["history"] = history.iter().map(entry).collect();
    fields
}

fn line(instance: &Instance) -> String {
    let Instance { saga, id, version, status, step, failures, .. } = instance;
    let mut text =
        format!("{}  {saga} v{version}  {id}  {}", time(instance.updated_at), status.as_str());
    if !step.is_empty() {
        text += &format!(" at `{step}`");
    }
    if *failures > 0 {
        text += &format!(", failures: {failures}");
    }
    if instance.is_overdue {
        text += "; OVERDUE, so no orchestrator of this version seems to run";
    }
    printable(text.as_bytes())
}

async fn list(sagas: &Sagas<Any>, query: Query, json: bool) -> Result<()> {
    let mut page = sagas.list(&query).await?;
    while let Some(last) = page.last() {
        for instance in &page {
            writeln!(
                io::stdout(),
                "{}",
                if json { json_line(&fields(instance)) } else { line(instance) }
            )?;
        }
        page = sagas.list(&query.clone().after(last)).await?;
    }
    Ok(())
}

async fn show(sagas: &Sagas<Any>, instance: Instance, json: bool) -> Result<()> {
    let (data, history) = (sagas.data(&instance).await?, sagas.history(&instance).await?);
    if json {
        return Ok(writeln!(
            io::stdout(),
            "{}",
            json_line_with(&fields_with_history(&instance, &history), &data)?
        )?);
    }
    let due = instance.due_at.map(|due| format!("\ndue: {}", time(due))).unwrap_or_default();
    writeln!(io::stdout(), "{}{due}\ndata: {}\n", line(&instance), printable(data.as_bytes()))?;
    let width = history.iter().map(|entry| entry.step.chars().count().min(40)).max().unwrap_or(0);
    for entry @ Entry { step, what, detail, .. } in &history {
        let text = format!("{}  {step:width$}  {what:12}  {detail}", time(entry.time));
        writeln!(io::stdout(), "{}", printable(text.trim_end().as_bytes()))?;
    }
    Ok(())
}

pub async fn cancel(sagas: &Sagas<Any>, saga: &str, id: &str, operator: &str) -> Result<()> {
    let ends_undone = sagas.cancel(saga, id, operator).await?;
    ensure!(ends_undone, "it is too late: the saga has reached its pivot, or has completed");
    Ok(())
}

pub async fn run(Options { database, command }: Options) -> Result<()> {
    let sagas = Sagas::open(database.having(&[SCHEMA]).await?).await?;
    match command {
        Command::List { saga, status, stuck, json } => {
            let query = if stuck { Query::default().stuck() } else { Query::default() };
            let query = saga.iter().fold(query, |query, name| query.saga(name));
            list(&sagas, status.into_iter().fold(query, Query::status), json).await
        }
        Command::Show { saga, id, json } => show(&sagas, sagas.get(&saga, &id).await?, json).await,
        Command::Resume { saga, id, verdict, yes, operator } => {
            let instance = sagas.get(&saga, &id).await?;
            if !yes && !matches!(verdict, Verdict::Retry) && instance.status == Status::Parked {
                say!(
                    "{}\nThis does not stop a command or an event that is on its way.",
                    line(&instance)
                );
                confirm("answer in the service's place")?;
            }
            sagas.resume(&instance, verdict.into(), &operator.unwrap_or_else(login)).await?;
            Ok(writeln!(io::stdout(), "resumed; an orchestrator takes it from here")?)
        }
        Command::Cancel { saga, id, yes, operator } => {
            let instance = sagas.get(&saga, &id).await?;
            if !yes && matches!(instance.status, Status::Running | Status::Parked) {
                say!("{}", line(&instance));
                confirm("cancel it, and undo its steps")?;
            }
            cancel(&sagas, &saga, &id, &operator.unwrap_or_else(login)).await?;
            Ok(writeln!(io::stdout(), "it ends undone; an orchestrator takes it from here")?)
        }
        Command::Diagram { saga, number } => {
            let diagram = sagas.mermaid(&saga, number).await?;
            Ok(write!(io::stdout(), "{}", printable_lines(diagram.as_bytes()))?)
        }
    }
}
