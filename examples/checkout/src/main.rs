//! A shop's checkout, as five services. They share a process and a database here, but talk only
//! through the broker. Start reading at `choreography.rs` or `orchestration.rs`.

mod choreography;
mod commands;
mod events;
mod intake;
mod ledger;
mod orchestration;
mod order;
mod read_models;
mod services;
mod shop;
mod web;

use std::collections::BTreeSet;
use std::io::IsTerminal;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use clap::{Parser, ValueEnum};
use ferrybus::{Bus, IntegrationEvent};

use crate::events::OrderSubmitted;
use crate::ledger::{Ledger, Summary};
use crate::shop::Shop;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Mode {
    /// Each service reacts to the others' events
    Choreography,
    /// A saga tells each service what to do
    Orchestration,
}

/// Runs orders through the order, inventory, payment, notification and shipping services.
#[derive(Parser)]
struct Options {
    /// How the services work together
    #[arg(long, default_value = "choreography")]
    mode: Mode,
    /// The broker's URL
    #[arg(long, value_name = "URL", env = "FERRYBUS_URL", hide_env_values = true, default_value = DEFAULT_BROKER)]
    broker: String,
    /// postgres://... or sqlite://FILE, from which a killed run resumes; without it, a temporary file
    #[arg(long, value_name = "URL")]
    database: Option<String>,
    /// Take, show and withdraw orders at /orders on this address, until Ctrl-C
    #[arg(long, value_name = "IP:PORT")]
    listen: Option<SocketAddr>,
    /// In orchestration: how long each order waits before its payment, so that it can be withdrawn
    #[arg(long, value_name = "SECONDS", default_value_t = 0, value_parser = clap::value_parser!(u64).range(..=60))]
    cooling_off: u64,
    /// Orders as JSON Lines; without it, a few are made up
    #[arg(long, value_name = "FILE")]
    orders: Option<PathBuf>,
    /// Print the totals as one JSON object
    #[arg(long)]
    json: bool,
    /// Only print the AsyncAPI document of the order service
    #[arg(long)]
    asyncapi: bool,
}

/// The `ferrybus` command has the same default.
const DEFAULT_BROKER: &str = "sqlite://ferrybus.db";

async fn check_out(
    bus: &Bus,
    shop: &Shop,
    orders: &[OrderSubmitted],
    listen: Option<SocketAddr>,
) -> Result<Summary> {
    let ledger = &shop.ledger;
    if ledger.orders().await? > 0 {
        // A kill can come between a dead letter and the alert that records it.
        for letter in bus.dead_letters(OrderSubmitted::TOPIC.name(), "order").list().await? {
            ledger.record_dead(&letter).await?;
        }
    }
    for chunk in orders.chunks(100) {
        let mut tx = ledger.pool.begin().await?;
        for order in chunk {
            ledger.submit(&mut tx, order).await?;
        }
        tx.commit().await?;
    }
    if let Some(address) = listen {
        web::serve(shop, address).await?;
    }
    let summary = ledger.settled().await?;
    shop.at_rest().await.map(|()| summary)
}

fn print_next_steps(broker: &str) {
    let broker = if broker == DEFAULT_BROKER { "" } else { " --broker URL" };
    let command = "cargo run -q -p ferrybus-cli --no-default-features --";
    let command = if broker.is_empty() { command } else { "ferrybus" };
    let queue = format!("{} --group order{broker}", OrderSubmitted::TOPIC);
    println!("\nSee why the dead letters failed, and send them to the order service again:");
    println!("  {command} dlq list {queue}");
    println!("  {command} dlq replay {queue} --all");
}

/// Only SQLite is built in, so that the first run needs few crates and no system library.
fn check_features(options: &Options) -> Result<()> {
    let urls = options.database.iter().chain([&options.broker]);
    let needed = BTreeSet::from_iter(urls.filter_map(|url| ferrybus::missing_feature(url)));
    let features = Vec::from_iter(needed).join(",");
    anyhow::ensure!(
        features.is_empty(),
        "this build lacks the `{features}` feature; run `cargo run -p checkout --features {features} --` \
         with the same options"
    );
    Ok(())
}

async fn run(options: Options) -> Result<()> {
    if options.asyncapi {
        println!("{:#}", events::order_service().to_json());
        return Ok(());
    }
    check_features(&options)?;
    let can_wait = options.cooling_off == 0 || options.mode == Mode::Orchestration;
    anyhow::ensure!(can_wait, "--cooling-off needs --mode orchestration");
    let orders = match &options.orders {
        Some(path) => intake::read(path)?,
        None if options.listen.is_some() => Vec::new(),
        None => intake::made_up(),
    };
    let folder = tempfile::tempdir()?;
    let database =
        options.database.unwrap_or_else(|| format!("sqlite://{}/shop.db", folder.path().display()));
    let narrates = options.orders.is_none() && !options.json;
    let pool = ferrybus::database::connect(&database).await?;
    let ledger = Ledger::open(pool, options.mode, narrates).await?;
    let bus = ferrybus::connect(&options.broker).await?;
    let shop = Shop::open(bus.clone(), ledger, Duration::from_secs(options.cooling_off)).await?;
    let summary = shop.run(options.mode, check_out(&bus, &shop, &orders, options.listen)).await;
    bus.close().await;
    let summary = summary?;
    if options.json {
        println!("{}", serde_json::to_string(&summary)?);
        return Ok(());
    }
    println!("\n{summary}");
    if summary.dead_lettered > 0 {
        print_next_steps(&options.broker);
    }
    Ok(())
}

#[tokio::main]
async fn main() -> std::process::ExitCode {
    // Retries and dead letters are part of the story, so only trouble with the broker is logged.
    let quiet = "ferrybus=warn,ferrybus_runtime::consumer::worker=off,ferrybus_runtime::consumer::settlement=off";
    let filter =
        tracing_subscriber::EnvFilter::try_from_default_env().unwrap_or_else(|_| quiet.into());
    let log = tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr);
    log.with_ansi(std::io::stderr().is_terminal()).init();
    if let Err(error) = run(Options::parse()).await {
        eprintln!("error: {}", ferrybus::Error::describe(&*error));
        return std::process::ExitCode::FAILURE;
    }
    std::process::ExitCode::SUCCESS
}
