//! `ferrybus consume`

mod exec;
mod output;
mod shell;

use std::future::pending;
use std::io::{self, IsTerminal};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use clap::Args;
use ferrybus::{
    Bus, Context, HandlerError, HandlerResult, Message, RetryPolicy, Unhandled, shutdown_signal,
};
use tokio::sync::{Mutex, RwLock};
use tokio::time::timeout;

use self::exec::Exec;
use self::output::{Broken, Output};
use crate::options::TopicOptions;
use crate::stderr::{self, say};
use crate::terminal::printable;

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

struct Worker {
    exec: Option<Exec>,
    output: Output,
    /// How long a call may wait for the reader, where the broker limits how long a message is held.
    longest_call: Duration,
    /// The messages whose lines have been written, and not yet acknowledged. One that goes back to
    /// the broker while its line waits in the pipe is not written again when it returns.
    written: Mutex<Vec<Message>>,
    /// Each call has a share, for as long as it may still succeed.
    busy: RwLock<()>,
}

impl Worker {
    async fn print(&self, message: &Message) -> Result<HandlerResult, Broken> {
        let mut written = self.written.lock().await;
        // This waits for the line of a call that ran out of time.
        if !written.is_empty() {
            self.output.deliver(Vec::new()).await?;
        }
        if !written.contains(message) {
            written.push(message.clone());
            let line = match io::stdout().is_terminal() {
                true => format!("{}\n", printable(message.body())).into(),
                false => [message.body(), b"\n"].concat(),
            };
            self.output.deliver(line).await?;
        }
        written.retain(|other| other != message);
        Ok(Ok(()))
    }

    async fn handle(&self, message: Message, cx: Context) -> HandlerResult {
        let busy = self.busy.read().await;
        let working = async {
            match &self.exec {
                _ if self.output.failure().is_some() => Err(Broken),
                Some(exec) => exec.handle(&message, &cx, &self.output).await,
                None => self.print(&message).await,
            }
        };
        match timeout(self.longest_call, working).await {
            Ok(Ok(result)) => result,
            Err(_) => Err(HandlerError::unavailable("nothing is reading the output")),
            Ok(Err(Broken)) => {
                // The stop cancels this call, so the message goes back with no attempt used.
                drop(busy);
                pending().await
            }
        }
    }
}

pub async fn run(bus: &Bus, options: Options) -> Result<()> {
    anyhow::ensure!(!options.timeout.is_zero(), "--timeout must be more than zero");
    stderr::never_block();
    let (topic, is_new) = options.topic.find(bus, Some(&options.group)).await?;
    // Only the time that a command runs counts against `--timeout`, and not its wait for the reader.
    let ceiling = bus.capabilities().max_hold.map_or(Duration::MAX, |longest| longest / 2);
    let exec = options.exec.map(|script| Exec { script, timeout: options.timeout });
    let (grace, needed) =
        exec.as_ref().map_or((PRINT_GRACE, Duration::ZERO), |it| (GRACE, it.timeout));
    let longest_call = (ceiling - ceiling / 16).max(needed.saturating_add(ceiling / 64));
    let (output, written, busy) = Default::default();
    let worker = Arc::new(Worker { exec, output, longest_call, written, busy });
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
        let Some(error) = worker.output.failure() else { return Ok(running.stop().await?) };
        running.pause();
        drop(timeout(grace, worker.busy.write()).await);
        running.stop_now().await?;
        Err(anyhow::Error::new(io::Error::new(error.kind(), error))
            .context("cannot write the output"))
    };
    tokio::select! {
        stopped = stopping => stopped,
        () = shutdown_signal() => anyhow::bail!("stopped at once; unfinished messages will come again"),
    }
}
