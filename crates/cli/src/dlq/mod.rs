//! `ferrybus dlq`

mod filter;
mod show;

use std::collections::HashSet;
use std::fs::File;
use std::io::{BufReader, BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, Subcommand};
use ferrybus::{Bus, DeadLetter, DeadLetters, Message};
use serde_json::value::RawValue;

use self::filter::Filter;
use crate::lines::{BYTE_ORDER_MARK, Lines};
use crate::terminal::{confirm, counted};

#[derive(Subcommand)]
pub enum Command {
    /// Show dead letters, oldest first; this changes nothing
    List {
        #[command(flatten)]
        queue: Queue,
        /// Print JSON Lines, with the payload, the headers and each attempt
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        filter: Filter,
    },
    /// Deliver dead letters again, to the group that failed and no other
    Replay {
        /// Replace the payload of the one dead letter that --id names
        #[arg(long, value_name = "FILE", requires = "ids")]
        payload: Option<PathBuf>,
        #[command(flatten)]
        selection: Selection,
    },
    /// Remove dead letters for good
    Discard(Selection),
}

#[derive(Args)]
pub struct Queue {
    /// The topic's name
    topic: String,
    /// The group that failed
    #[arg(long)]
    group: String,
    /// Accepted so that every command can take the same flags; the topic's ordering is looked up
    #[arg(long, hide = true)]
    ordered: bool,
}

#[derive(Args)]
pub struct Selection {
    #[command(flatten)]
    queue: Queue,
    /// Every dead letter that passes the filters
    #[arg(long, conflicts_with = "ids")]
    all: bool,
    /// This dead letter; may be repeated
    #[arg(long = "id", value_name = "ID")]
    ids: Vec<String>,
    /// Do not ask first
    #[arg(long, short)]
    yes: bool,
    #[command(flatten)]
    filter: Filter,
}

impl Queue {
    fn open(&self, bus: &Bus) -> DeadLetters {
        bus.dead_letters(&self.topic, &self.group)
    }
}

async fn for_each(
    queue: &DeadLetters,
    mut visit: impl FnMut(DeadLetter) -> Result<()>,
) -> Result<()> {
    let mut scan = queue.scan().await?;
    let visiting = async {
        while let Some(page) = scan.next_page().await? {
            page.into_iter().try_for_each(&mut visit)?;
        }
        Ok(())
    };
    let result = visiting.await;
    scan.close().await;
    result
}

async fn list(queue: &DeadLetters, filter: &Filter, json: bool) -> Result<()> {
    let (mut output, mut count) = (BufWriter::new(std::io::stdout()), 0);
    let print = |letter: DeadLetter| {
        if filter.accepts(&letter) {
            if count == 0 && !json {
                writeln!(output, "{}", show::heading())?;
            }
            count += 1;
            writeln!(
                output,
                "{}",
                if json { show::json_line(&letter) } else { show::row(&letter) }
            )?;
        }
        Ok(())
    };
    for_each(queue, print).await?;
    output.flush()?;
    eprintln!("{}", counted(count, "dead letter"));
    Ok(())
}

impl Selection {
    /// Finds the ids to act on, before anything changes. `inspect` may object to a dead letter.
    async fn choose(
        &self,
        queue: &DeadLetters,
        verb: &str,
        inspect: impl Fn(&DeadLetter) -> Result<()>,
    ) -> Result<HashSet<String>> {
        let is_filtered = self.filter != Filter::default();
        ensure!(
            self.all || is_filtered || !self.ids.is_empty(),
            "say what to {verb}: --all, --id or a filter"
        );
        let mut chosen = HashSet::new();
        let choose = |letter: DeadLetter| {
            if (self.ids.is_empty() || self.ids.iter().any(|id| id == letter.id()))
                && self.filter.accepts(&letter)
            {
                inspect(&letter)?;
                chosen.insert(letter.id().to_owned());
            }
            Ok(())
        };
        for_each(queue, choose).await?;
        if let Some(id) = self.ids.iter().find(|id| !chosen.contains(*id)) {
            bail!("no dead letter has the id {id:?}; nothing was changed");
        }
        ensure!(
            !is_filtered || !chosen.is_empty(),
            "no dead letter matches the filters; nothing was changed"
        );
        if !self.yes && self.ids.is_empty() && !chosen.is_empty() {
            confirm(&format!("{verb} {}", counted(chosen.len(), "dead letter")))?;
        }
        Ok(chosen)
    }
}

fn check_json(bytes: &[u8]) -> serde_json::Result<()> {
    serde_json::from_slice::<&RawValue>(bytes).map(drop)
}

fn is_json(message: &Message) -> bool {
    let is_declared =
        message.headers().get_str("content-type").is_some_and(|media| media.contains("json"));
    is_declared
        || (matches!(message.body().trim_ascii_start(), [b'{' | b'[', ..])
            && check_json(message.body()).is_ok())
}

async fn replay_edited(bus: &Bus, selection: &Selection, path: &Path) -> Result<()> {
    let [id] = &selection.ids[..] else { bail!("--payload needs exactly one --id") };
    let reading = || {
        Lines::new(BufReader::new(File::open(path)?), bus.capabilities().max_message_bytes).whole()
    };
    let file = reading().with_context(|| format!("cannot read {}", path.display()))?;
    // What an editor puts around JSON is no part of it.
    let bare = file.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&file).trim_ascii();
    let payload = if check_json(bare).is_ok() { bare } else { &file };
    let stays_json = |letter: &DeadLetter| match check_json(bare) {
        Err(cause) if is_json(letter.message()) => {
            bail!("{} is not valid JSON: {cause}; nothing was changed", path.display())
        }
        _ => Ok(()),
    };
    let queue = selection.queue.open(bus);
    selection.choose(&queue, "replay", stays_json).await?;
    queue.replay_edited(id, |message| message.with_payload(payload.to_vec())).await?;
    report("replayed", 1, 1)
}

fn report(verb: &str, done: usize, chosen: usize) -> Result<()> {
    writeln!(std::io::stdout(), "{verb} {}", counted(done, "dead letter"))?;
    ensure!(done >= chosen, "someone else took {} first", chosen - done);
    Ok(())
}

pub async fn run(bus: &Bus, command: Command) -> Result<()> {
    match command {
        Command::List { queue, json, filter } => list(&queue.open(bus), &filter, json).await,
        Command::Replay { payload: Some(path), selection } => {
            replay_edited(bus, &selection, &path).await
        }
        Command::Replay { payload: None, selection } => {
            let queue = selection.queue.open(bus);
            let chosen = selection.choose(&queue, "replay", |_| Ok(())).await?;
            report(
                "replayed",
                queue.replay(|letter| chosen.contains(letter.id())).await?,
                chosen.len(),
            )
        }
        Command::Discard(selection) => {
            let queue = selection.queue.open(bus);
            let chosen = selection.choose(&queue, "discard", |_| Ok(())).await?;
            report(
                "discarded",
                queue.discard(|letter| chosen.contains(letter.id())).await?,
                chosen.len(),
            )
        }
    }
}
