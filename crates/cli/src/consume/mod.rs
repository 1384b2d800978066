//! `ferrybus consume`

mod exec;
mod output;
mod shell;
mod worker;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use clap::Args;
use ferrybus::{Bus, RetryPolicy, Unhandled, shutdown_signal};
use tokio::sync::watch;
use tokio::time::timeout;

use self::exec::Exec;
use self::worker::Worker;
use crate::options::TopicOptions;
use crate::stderr::{self, say};

/// How long a stop waits for running commands.
const GRACE: Duration = Duration::from_secs(20);
/// How long it waits for the reader to take a line.
const PRINT_GRACE: Duration = Duration::from_secs(1);

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    topic: TopicOptions,
    /// The group's name
    #[arg(long)]
    group: String,
    /// Run this shell command for each message, in place of printing it
    ///
    /// The payload is its standard input. FERRYBUS_ID, FERRYBUS_KEY and FERRYBUS_ATTEMPT are in its
    /// environment. Exit 0 is success, 65 is a permanent failure, and anything else is retried. The
    /// end of its standard error is the failure's reason.
    #[arg(long, value_name = "CMD")]
    exec: Option<String>,
    /// How many messages are handled at once
    #[arg(long, value_name = "N", default_value_t = 1)]
    concurrency: usize,
    /// How often a message is tried in all, before it is dead-lettered
    #[arg(long, value_name = "N", default_value_t = 4)]
    attempts: u32,
    /// The wait before the first retry; each later one is twice as long
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = humantime::parse_duration)]
    backoff: Duration,
    /// How long the command may run for one message
    #[arg(long, visible_alias = "handler-timeout", value_name = "TIME", default_value = "5min", value_parser = humantime::parse_duration)]
    timeout: Duration,
    /// How long to pause while the command fails for every message, before failures use attempts again
    #[arg(long, value_name = "TIME", default_value = "1h", value_parser = humantime::parse_duration)]
    max_pause: Duration,
    /// Never pause: each failure uses an attempt, even if every message fails
    #[arg(long, conflicts_with = "max_pause")]
    no_circuit_breaker: bool,
    /// Exit once this many messages have been handled or dead-lettered
    #[arg(long, visible_alias = "max-messages", value_name = "N")]
    max: Option<usize>,
    /// Exit after this long with nothing to do and no retry pending
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    idle_exit: Option<Duration>,
}

pub async fn run(bus: &Bus, options: Options) -> Result<()> {
    anyhow::ensure!(!options.timeout.is_zero(), "--timeout must be more than zero");
    stderr::never_block();
    let (topic, is_new) = options.topic.find(bus, Some(&options.group)).await?;
    // Only the time that a command runs counts against `--timeout`, and not its wait for the reader.
    let ceiling = bus.capabilities().max_hold.map_or(Duration::MAX, |longest| longest / 2);
    let (grace, needed) = match options.exec {
        Some(_) => (GRACE, options.timeout),
        None => (PRINT_GRACE, Duration::ZERO),
    };
    // The command's time ends before the call's, and that before the runtime's, which would use an attempt.
    let (longest_run, longest_call) = (ceiling - ceiling / 32, ceiling - ceiling / 64);
    let (stop, is_stopping) = watch::channel(false);
    let exec = options.exec.map(|script| Exec {
        script,
        timeout: needed.min(longest_run),
        is_stopping: is_stopping.clone(),
    });
    let worker = Arc::new(Worker::new(exec, longest_call, is_stopping));
    let (shared, terminated) = (worker.clone(), shutdown_signal());
    let consumer = bus
        .consumer(&options.group)
        // One look at a service's group must not make its instances wait for every unknown type.
        .unhandled(Unhandled::Skip)
        .concurrency(options.concurrency)
        .retry(RetryPolicy::new().attempts(options.attempts).backoff(options.backoff))
        .handler_timeout(ceiling.max(needed))
        .shutdown_timeout(grace)
        .circuit_breaker(!options.no_circuit_breaker)
        .max_pause(options.max_pause)
        .max_messages(options.max.unwrap_or(usize::MAX))
        .on_raw(&topic, async move |message, cx| shared.handle(message, cx).await);
    let running = consumer.start().await?;
    if is_new {
        crate::provision::announce_group(&topic, &options.group);
    }
    tokio::select! {
        () = running.stopped() => {}
        () = running.idle_for(options.idle_exit.unwrap_or_default()), if options.idle_exit.is_some() => {}
        () = terminated => say!("stopping once the running handlers have finished; press Ctrl-C to stop now"),
        () = worker.output.failed() => {}
    }
    let stopping = async {
        if worker.output.failure().is_some() {
            running.pause();
            drop(timeout(grace, worker.idle()).await);
            running.stop_now().await?;
        } else {
            stop.send_replace(true);
            running.stop().await?;
        }
        let Some(error) = worker.output.failure() else { return Ok(()) };
        Err(anyhow::Error::new(io::Error::new(error.kind(), error))
            .context("cannot write the output"))
    };
    tokio::select! {
        stopped = stopping => stopped,
        () = shutdown_signal() => anyhow::bail!("stopped at once; unfinished messages will come again"),
    }
}
