//! `ferrybus consume`

use std::future::pending;
use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use anyhow::Result;
use clap::Args;
use ferrybus::{Bus, Context, HandlerResult, Message, RetryPolicy, Unhandled};
use tokio::sync::mpsc;

use crate::exec;
use crate::options::TopicOptions;
use crate::terminal::{printable, termination};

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
    /// How long one attempt may take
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

fn write_line(payload: &[u8]) -> io::Result<()> {
    let mut output = io::stdout().lock();
    if output.is_terminal() {
        writeln!(output, "{}", printable(payload))?;
    } else {
        output.write_all(&[payload, b"\n"].concat())?;
    }
    output.flush()
}

async fn print(message: Message, cx: Context<mpsc::Sender<io::Error>>) -> HandlerResult {
    // A slow reader blocks the write, and leases must be renewed meanwhile.
    if let Err(error) = tokio::task::spawn_blocking(move || write_line(message.body())).await? {
        // It is not the message's fault, so it must go back with no attempt used.
        drop(cx.state().try_send(error));
        pending::<()>().await;
    }
    Ok(())
}

pub async fn run(bus: &Bus, options: Options) -> Result<()> {
    let topic = options.topic.topic();
    let consumer = bus
        .consumer(&options.group)
        // One look at a service's group must not make its instances wait for every unknown type.
        .unhandled(Unhandled::Skip)
        .concurrency(options.concurrency)
        .retry(RetryPolicy::new().attempts(options.attempts).backoff(options.backoff))
        .handler_timeout(options.timeout)
        .circuit_breaker(!options.no_circuit_breaker)
        .max_pause(options.max_pause)
        .max_messages(options.max.unwrap_or(usize::MAX));
    let (report, mut output_errors) = mpsc::channel(1);
    let terminated = termination()?;
    let running = match options.exec {
        Some(command) => consumer.state(command).on_raw(&topic, exec::handle).start().await?,
        None => {
            consumer
                .shutdown_timeout(Duration::from_secs(1))
                .state(report)
                .on_raw(&topic, print)
                .start()
                .await?
        }
    };
    let mut result = Ok(());
    tokio::select! {
        () = running.stopped() => {}
        () = running.idle_for(options.idle_exit.unwrap_or_default()), if options.idle_exit.is_some() => {}
        () = terminated => eprintln!("stopping once the running handlers have finished; press Ctrl-C to stop now"),
        Some(error) = output_errors.recv() => result = Err(error),
    }
    tokio::select! {
        stopped = running.stop() => stopped?,
        () = termination()? => anyhow::bail!("stopped at once; unfinished messages will come again"),
    }
    Ok(result?)
}
