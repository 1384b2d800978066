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

mod connect;
mod console;
mod consume;
mod database;
mod delete;
mod details;
mod dlq;
mod lines;
mod migrate;
mod options;
mod outbox;
mod pause;
mod payload;
mod peek;
mod provision;
mod publish;
mod query;
mod registry;
mod retire;
mod rewind;
mod saga;
mod schedule;
mod session;
mod status;
mod stderr;
mod stream;
mod terminal;
mod text_search;

use std::io::{IsTerminal, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};
use ferrybus::{Bus, Error, ErrorKind};
use tracing_subscriber::EnvFilter;

use crate::connect::DEFAULT_BROKER;
use crate::stderr::say;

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
    /// Show the messages that wait for a group, and take none
    Peek(peek::Options),
    /// Show each group's backlog, dead letters, oldest message, instances and pause
    Status(status::Options),
    /// Make every instance of a group stop handling messages, until `resume`
    Pause(pause::Options),
    /// End a group's pause
    Resume(pause::Options),
    /// Make a stopped group read Kafka or Kinesis again from an earlier time
    Rewind(rewind::Options),
    /// Delete a group, or a topic with all its groups
    Delete(delete::Options),
    /// Tell a group that it no longer handles an event type
    Retire(retire::Options),
    /// Find, inspect, fix and replay dead letters
    Dlq(dlq::Options),
    /// Serve web pages for dead letters, groups and sagas
    Console(console::Options),
    /// Publish what is committed to an outbox, and fire its schedules, until stopped
    Relay(outbox::RelayOptions),
    /// See an outbox's backlog, and deal with the rows that the broker refuses
    Outbox(outbox::Options),
    /// List, move and cancel scheduled messages
    Schedule(schedule::Options),
    /// See sagas, cancel them, and resume those that are parked
    Saga(saga::Options),
    /// See the events of an aggregate
    Stream(stream::Options),
    /// Create or upgrade the tables of the outbox, the inbox, sagas and the other patterns
    Migrate(migrate::Options),
    /// Print the script that completes this command in a shell
    Completions { shell: clap_complete::Shell },
}

async fn with_bus(
    opening: impl Future<Output = Result<Bus>>,
    work: impl AsyncFnOnce(&Bus) -> Result<()>,
) -> Result<()> {
    let bus = opening.await?;
    let result = work(&bus).await;
    bus.close().await;
    result
}

async fn dispatch(Cli { broker: given, command }: Cli) -> Result<()> {
    let url = given.as_deref().unwrap_or(DEFAULT_BROKER);
    let (any, existing) = (connect::open(url), connect::existing(url));
    match command {
        Command::Provision(it) if it.dry_run => provision::dry_run(url, it).await,
        Command::Provision(it) => {
            with_bus(connect::to_provision(url), async |bus| provision::run(bus, it).await).await
        }
        Command::Publish(it) => with_bus(any, async |bus| publish::run(bus, it).await).await,
        Command::Consume(it) => with_bus(any, async |bus| consume::run(bus, it).await).await,
        Command::Relay(it) => with_bus(any, async |bus| outbox::relay(bus, it).await).await,
        Command::Peek(it) => with_bus(existing, async |bus| peek::run(bus, url, it).await).await,
        Command::Status(it) => with_bus(existing, async |bus| status::run(bus, it).await).await,
        Command::Pause(it) => with_bus(existing, async |bus| pause::run(bus, it, true).await).await,
        Command::Resume(it) => {
            with_bus(existing, async |bus| pause::run(bus, it, false).await).await
        }
        Command::Rewind(it) => with_bus(existing, async |bus| rewind::run(bus, it).await).await,
        Command::Delete(it) => {
            with_bus(existing, async |bus| delete::run(bus, url, it).await).await
        }
        Command::Retire(it) => with_bus(existing, async |bus| retire::run(bus, it).await).await,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "ferrybus", &mut script);
            Ok(std::io::stdout().write_all(&script)?)
        }
        Command::Outbox(options) => outbox::run(options).await,
        Command::Schedule(options) => schedule::run(options).await,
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
        .with_writer(|| stderr::Log);
    // The program that calls this may have set its own.
    let _ = log.with_ansi(std::io::stderr().is_terminal()).try_init();
    let result = tokio::runtime::Runtime::new().map_err(Into::into).and_then(|runtime| {
        let result = runtime.block_on(dispatch(cli));
        // A read of standard input cannot be cancelled, and must not hold up the exit.
        runtime.shutdown_background();
        result
    });
    stderr::flush();
    let code = match result {
        Ok(()) => ExitCode::SUCCESS,
        // The reader has had enough, as `head` does.
        Err(error) if error.downcast_ref().is_some_and(terminal::is_closed_pipe) => {
            ExitCode::SUCCESS
        }
        Err(error) => {
            say!("error: {}", terminal::printable(Error::describe(&*error).as_bytes()));
            match error.downcast_ref().map(Error::kind) {
                Some(ErrorKind::NoGroup) => say!("{PROVISION_HINT}"),
                Some(ErrorKind::NotFound) if needs_a_group => say!("{PROVISION_HINT}"),
                Some(ErrorKind::Config) if is_foreign_replay => say!("{DESTINATION_HINT}"),
                _ => {}
            }
            ExitCode::FAILURE
        }
    };
    stderr::flush();
    code
}
