//! The `ferrybus` command. Results go to standard output; progress and logs go to standard error.

mod consume;
mod dlq;
mod exec;
mod lines;
mod provision;
mod publish;
mod terminal;

use std::io::IsTerminal;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, Parser, Subcommand};
use ferrybus::{Order, Topic};
use tracing_subscriber::EnvFilter;

/// Publish, consume, and manage dead letters, on any broker.
#[derive(Parser)]
#[command(name = "ferrybus", version)]
struct Cli {
    /// The broker, such as sqlite://FILE, kafka://HOST:PORT, amqp://USER:PASSWORD@HOST or sqs://REGION
    #[arg(long, global = true, value_name = "URL", env = "FERRYBUS_URL", hide_env_values = true)]
    #[arg(default_value = "sqlite://ferrybus.db")]
    broker: String,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Create a topic and a group, so that the group gets what is published from now on
    Provision(provision::Options),
    /// Send one message for each non-blank line of a file or of standard input
    Publish(publish::Options),
    /// Print each message, or hand it to a shell command
    Consume(consume::Options),
    /// List, replay or discard a group's dead letters
    #[command(subcommand)]
    Dlq(dlq::Command),
}

#[derive(Args)]
struct TopicOptions {
    /// The topic's name
    topic: String,
    /// The topic keeps order per key
    #[arg(long)]
    ordered: bool,
}

impl TopicOptions {
    fn topic(&self) -> Topic {
        Topic::new(&self.topic, if self.ordered { Order::PerKey } else { Order::None })
    }
}

async fn run(cli: Cli) -> Result<()> {
    let command = match cli.command {
        Command::Provision(options) if options.dry_run => {
            return provision::dry_run(&cli.broker, options).await;
        }
        command => command,
    };
    let bus = ferrybus::connect(&cli.broker).await?.with_source("/ferrybus-cli");
    let result = match command {
        Command::Provision(options) => provision::run(&bus, options).await,
        Command::Publish(options) => publish::run(&bus, options).await,
        Command::Consume(options) => consume::run(&bus, options).await,
        Command::Dlq(command) => dlq::run(&bus, command).await,
    };
    bus.close().await;
    result
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| "ferrybus=warn".into());
    let log = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_target(false)
        .with_writer(std::io::stderr);
    log.with_ansi(std::io::stderr().is_terminal()).init();
    let result = tokio::runtime::Runtime::new().map_err(Into::into).and_then(|runtime| {
        let result = runtime.block_on(run(cli));
        // A read of standard input cannot be cancelled, and must not hold up the exit.
        runtime.shutdown_background();
        result
    });
    match result {
        Ok(()) => ExitCode::SUCCESS,
        // The reader has had enough, as `head` does.
        Err(error) if error.downcast_ref().is_some_and(terminal::is_closed_pipe) => {
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("error: {}", terminal::printable(format!("{error:#}").as_bytes()));
            ExitCode::FAILURE
        }
    }
}
