//! The `ferrybus` command. Results go to standard output; progress and logs go to standard error.
//!
//! As a library, it makes the command and its console for an adapter of your own:
//!
//! ```no_run
//! # use ferrybus::Memory as Toy;
//! fn main() -> ferrybus::Result<std::process::ExitCode> {
//!     ferrybus::register_scheme("toy", async |url| Toy::open(&url))?;
//!     Ok(ferrybus_cli::run())
//! }
//! ```

mod console;
mod consume;
mod database;
mod details;
mod dlq;
mod exec;
mod lines;
mod migrate;
mod options;
mod outbox;
mod payload;
mod provision;
mod publish;
mod query;
mod retire;
mod saga;
mod session;
mod status;
mod stream;
mod terminal;

use std::io::{IsTerminal, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};
use ferrybus::{Bus, Error, ErrorKind};
use tracing_subscriber::EnvFilter;

use crate::options::DEFAULT_BROKER;

const PROVISION_HINT: &str = "`ferrybus provision TOPIC --group GROUP` creates a topic and a group";
const DESTINATION_HINT: &str = "`--to NAME` says where the replays of a foreign queue go";

/// Publish, consume, and manage dead letters, on any broker.
#[derive(Parser)]
#[command(name = "ferrybus", version)]
struct Cli {
    /// The broker, such as sqlite://FILE, kafka://HOST:PORT, amqp://USER:PASSWORD@HOST or sqs://REGION
    /// [default: sqlite://ferrybus.db]
    #[arg(long, global = true, value_name = "URL", env = "FERRYBUS_URL", hide_env_values = true)]
    broker: Option<String>,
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
    /// Show each group's backlog and number of dead letters
    Status(status::Options),
    /// Tell a group that it no longer handles an event type
    Retire(retire::Options),
    /// Find, inspect, fix and replay dead letters
    Dlq(dlq::Options),
    /// Do the same in a browser
    Console(console::Options),
    /// Publish what is committed to an outbox, until stopped
    Relay(outbox::RelayOptions),
    /// See an outbox's backlog, and deal with the rows that the broker refuses
    Outbox(outbox::Options),
    /// See sagas, and resume those that are parked
    Saga(saga::Options),
    /// See the events of an aggregate
    Stream(stream::Options),
    /// Create or upgrade the tables of the outbox, the inbox, sagas and the other patterns
    Migrate(migrate::Options),
    /// Print the script that completes this command in a shell
    Completions { shell: clap_complete::Shell },
}

async fn with_bus(url: &str, work: impl AsyncFnOnce(&Bus) -> Result<()>) -> Result<()> {
    let bus = ferrybus::connect(url).await?.with_source("/ferrybus-cli");
    let result = work(&bus).await;
    bus.close().await;
    result
}

async fn dispatch(Cli { broker: given, command }: Cli) -> Result<()> {
    let broker = given.as_deref().unwrap_or(DEFAULT_BROKER);
    match command {
        Command::Provision(options) if options.dry_run => provision::dry_run(broker, options).await,
        Command::Provision(options) => {
            with_bus(broker, async |bus| provision::run(bus, options).await).await
        }
        Command::Publish(options) => {
            with_bus(broker, async |bus| publish::run(bus, options).await).await
        }
        Command::Consume(options) => {
            with_bus(broker, async |bus| consume::run(bus, options).await).await
        }
        Command::Relay(options) => {
            with_bus(broker, async |bus| outbox::relay(bus, options).await).await
        }
        Command::Status(options) => {
            with_bus(broker, async |bus| status::run(bus, options).await).await
        }
        Command::Retire(options) => {
            with_bus(broker, async |bus| retire::run(bus, options).await).await
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "ferrybus", &mut script);
            Ok(std::io::stdout().write_all(&script)?)
        }
        Command::Outbox(options) => outbox::run(options).await,
        Command::Saga(options) => saga::run(options).await,
        Command::Stream(options) => stream::run(options).await,
        Command::Migrate(options) => migrate::run(options).await,
        Command::Dlq(options) => dlq::run(given.as_deref(), options).await,
        Command::Console(options) => console::run(given.as_deref(), options).await,
    }
}

/// Runs what the command line says. It starts a tokio runtime and a logger of its own.
pub fn run() -> ExitCode {
    let cli = Cli::parse();
    let needs_a_group = matches!(cli.command, Command::Publish(_) | Command::Consume(_));
    let is_foreign_replay = matches!(&cli.command, Command::Dlq(it) if it.is_foreign_replay());
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| "ferrybus=warn".into());
    let log = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_target(false)
        .with_writer(std::io::stderr);
    // The program that calls this may have set its own.
    let _ = log.with_ansi(std::io::stderr().is_terminal()).try_init();
    let result = tokio::runtime::Runtime::new().map_err(Into::into).and_then(|runtime| {
        let result = runtime.block_on(dispatch(cli));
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
            eprintln!("error: {}", terminal::printable(Error::describe(&*error).as_bytes()));
            match error.downcast_ref().map(Error::kind) {
                Some(ErrorKind::NoGroup) => eprintln!("{PROVISION_HINT}"),
                Some(ErrorKind::NotFound) if needs_a_group => eprintln!("{PROVISION_HINT}"),
                Some(ErrorKind::Config) if is_foreign_replay => eprintln!("{DESTINATION_HINT}"),
                _ => {}
            }
            ExitCode::FAILURE
        }
    }
}
