//! A shop's checkout, as five services that react to each other's events. They share a process
//! here, but talk only through the broker.

mod events;
mod ledger;
mod orders;
mod services;

use std::io::IsTerminal;
use std::path::PathBuf;

use anyhow::Result;
use clap::Parser;
use ferrybus::{Bus, IntegrationEvent, Message};
use futures_util::future::try_join_all;

use crate::events::OrderSubmitted;
use crate::ledger::{Ledger, Summary};

/// Runs orders through the order, inventory, payment, notification and shipping services.
#[derive(Parser)]
struct Options {
    /// The broker's URL
    #[arg(long, value_name = "URL", env = "FERRYBUS_URL", hide_env_values = true, default_value = DEFAULT_BROKER)]
    broker: String,
    /// Orders as JSON Lines; without it, a few are made up
    #[arg(long, value_name = "FILE")]
    orders: Option<PathBuf>,
    /// Print the totals as one JSON object
    #[arg(long)]
    json: bool,
}

/// The `ferrybus` command has the same default.
const DEFAULT_BROKER: &str = "sqlite://ferrybus.db";

async fn check_out(bus: &Bus, orders: &[OrderSubmitted], ledger: Ledger) -> Result<Summary> {
    let services = services::start(bus, &ledger).await?;
    for chunk in orders.chunks(1000) {
        let submit = |order: &OrderSubmitted| {
            let message = Message::from_event(order)?.with_correlation_id(ledger.run());
            Ok(bus.publish_message(OrderSubmitted::TOPIC, message))
        };
        try_join_all(chunk.iter().map(submit).collect::<Result<Vec<_>>>()?).await?;
    }
    let summary = ledger.settled(orders.len()).await;
    try_join_all(services.into_iter().map(|service| service.stop())).await?;
    summary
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

async fn run(options: Options) -> Result<()> {
    let orders = match &options.orders {
        Some(path) => orders::read(path)?,
        None => orders::made_up(),
    };
    let bus = ferrybus::connect(&options.broker).await?.with_source("/checkout");
    let summary =
        check_out(&bus, &orders, Ledger::new(options.orders.is_none() && !options.json)).await;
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
    let quiet = "ferrybus=warn,ferrybus_runtime::consumer::worker=off,ferrybus_runtime::consumer::courier=off";
    let filter =
        tracing_subscriber::EnvFilter::try_from_default_env().unwrap_or_else(|_| quiet.into());
    let log = tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr);
    log.with_ansi(std::io::stderr().is_terminal()).init();
    if let Err(error) = run(Options::parse()).await {
        eprintln!("error: {error:#}");
        return std::process::ExitCode::FAILURE;
    }
    std::process::ExitCode::SUCCESS
}
