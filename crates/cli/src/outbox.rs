//! `ferrybus relay` and `ferrybus outbox`

use std::io::{self, Write};
use std::time::Duration;

use anyhow::Result;
use clap::{Args, Subcommand};
use ferrybus::Bus;
use ferrybus::outbox::{Outbox, SCHEMA, Status, Stuck};
use ferrybus::schedule::{self, Schedules};
use ferrybus::shutdown_signal;
use ferrybus::sqlx::{Any, AnyPool};
use futures_util::FutureExt;
use serde_json::json;

use crate::database::DatabaseUrl;
use crate::registry::{self, Registry};
use crate::stderr::say;
use crate::terminal::{excerpt, json_line, printable, roughly};

#[derive(Args)]
pub struct RelayOptions {
    #[command(flatten)]
    database: DatabaseUrl,
    /// How long this relay keeps the others waiting if it dies
    #[arg(long, default_value = "10s", value_parser = humantime::parse_duration)]
    lease: Duration,
    /// How often to look when idle
    #[arg(long, default_value = "100ms", value_parser = humantime::parse_duration)]
    poll: Duration,
    #[command(flatten)]
    registry: registry::Options,
}

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    database: DatabaseUrl,
    /// Print JSON Lines: the counts, and then each refused row
    #[arg(long)]
    json: bool,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Try a failing or dead row again now
    Retry { id: i64 },
    /// Give up on a failing row, so that the rest of its key go on; it stays in the table
    DeadLetter { id: i64 },
    /// Delete a dead row for good
    Discard { id: i64 },
}

/// The application may create its table of schedules later, or never.
async fn once_created(pool: &AnyPool) -> Schedules<Any> {
    loop {
        if let Ok(true) = schedule::SCHEMA.is_current(pool).await
            && let Ok(schedules) = Schedules::open(pool.clone()).await
        {
            return schedules;
        }
        tokio::time::sleep(Duration::from_secs(5)).await;
    }
}

pub async fn relay(bus: &Bus, options: RelayOptions) -> Result<()> {
    let bus = Registry::open(options.registry).await?.add_to(bus.clone());
    let pool = options.database.existing().await?;
    let relay = Outbox::open(pool.clone()).await?.relay(&bus);
    let relay = relay.lease(options.lease).poll_interval(options.poll);
    crate::stderr::never_block();
    let terminated = shutdown_signal().shared();
    say!("relaying; press Ctrl-C to stop");
    let firing = async {
        tokio::select! {
            schedules = once_created(&pool) => schedules.scheduler(&bus).run_until(terminated.clone()).await,
            _ = terminated.clone() => Ok(()),
        }
    };
    Ok(tokio::try_join!(relay.run_until(terminated.clone()), firing).map(drop)?)
}

fn counts(
    Status { backlog, oldest_age, scheduled, failing, held, dead, has_relay, .. }: Status,
    json: bool,
) -> String {
    if json {
        let oldest = oldest_age.map(|age| age.as_secs_f64());
        return json_line(&json!({
            "backlog": backlog, "oldest_age_secs": oldest, "scheduled": scheduled, "failing": failing,
            "held": held, "dead": dead, "has_relay": has_relay,
        }));
    }
    let oldest =
        oldest_age.map(|age| format!(", the oldest for {}", roughly(age))).unwrap_or_default();
    let relay = if has_relay { "a relay is running" } else { "NO RELAY IS RUNNING" };
    format!(
        "{backlog} waiting{oldest}; {failing} failing, {held} held behind them, {dead} dead, {scheduled} scheduled; {relay}"
    )
}

fn row(
    Stuck { id, topic, message, size, attempts, error, is_dead, .. }: &Stuck,
    json: bool,
) -> String {
    let (state, key) =
        (if *is_dead { "dead" } else { "failing" }, message.key().map(|key| excerpt(key, 200)));
    if json {
        return json_line(&json!({
            "id": id, "state": state, "topic": topic, "key": key, "message_id": message.id(),
            "type": message.event_type(), "size": size, "attempts": attempts, "error": error,
        }));
    }
    let key = key.map(|key| format!(", key {key}")).unwrap_or_default();
    printable(format!("{id}  {state} after {attempts} tries, on {topic}{key}: {error}").as_bytes())
}

async fn show(outbox: &Outbox<Any>, json: bool) -> Result<()> {
    writeln!(io::stdout(), "{}", counts(outbox.status().await?, json))?;
    let mut page = outbox.stuck(0).await?;
    while let Some(last) = page.last() {
        page.iter().try_for_each(|stuck| writeln!(io::stdout(), "{}", row(stuck, json)))?;
        page = outbox.stuck(last.id).await?;
    }
    Ok(())
}

pub async fn run(Options { database, json, command }: Options) -> Result<()> {
    let outbox = Outbox::open(database.having(&[SCHEMA]).await?).await?;
    let (id, outcome) = match command {
        None => return show(&outbox, json).await,
        Some(Command::Retry { id }) => {
            (id, outbox.retry(id).await.map(|()| "will be tried again")?)
        }
        Some(Command::DeadLetter { id }) => (id, outbox.dead_letter(id).await.map(|()| "is dead")?),
        Some(Command::Discard { id }) => (id, outbox.discard(id).await.map(|()| "is deleted")?),
    };
    Ok(writeln!(io::stdout(), "row {id} {outcome}")?)
}
