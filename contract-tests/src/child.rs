//! A consumer or an operator in a process of its own, which a case can kill or freeze.
//!
//! The test binary starts itself again with a script in its environment. The child prints a line
//! when it is ready, when a handler starts and when one ends.

use std::num::NonZeroU32;
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use ferrybus::adapter::async_trait;
use ferrybus::{Audit, AuditRecord, Bus, Context, Filter, HandlerError, Message};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::process::Command;
use tokio::task::JoinHandle;

use crate::fixture::{GROUP, connect};
use crate::intercept::Passive;
use crate::{Fixture, JOBS, ORDERS, Probe, Sighting, Target};

const SCRIPT: &str = "FERRYBUS_CONTRACT_CHILD";

/// What the child's handler does. The texts name messages.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Script {
    pub ordered: bool,
    /// It is a broadcast consumer, and joins no group.
    pub broadcast: bool,
    pub work_ms: u64,
    /// Its handler never ends.
    pub hangs: Option<String>,
    /// It fails, and asks for a retry after `RETRY_DELAY`.
    pub fails: Option<String>,
    /// It fails, and asks for a retry after longer than any case runs.
    pub stalls: Option<String>,
    /// How many messages the consumer may hold, if not the default.
    pub prefetch: Option<usize>,
    /// Its handler kills the process.
    pub crashes: Option<String>,
    /// It is no consumer. It replays this many dead letters, and hangs within the next batch.
    pub replays_until: Option<usize>,
}

pub(crate) const RETRY_DELAY: Duration = Duration::from_secs(5);

pub(crate) const REPLAY_BATCH: usize = 20;

/// Reports the start of the batch that follows `until` dead letters, and never lets that batch end.
struct Tripwire<R>(R, usize, AtomicUsize);

#[async_trait]
impl<R: Fn(&str, u32, &str) + Send + Sync> Audit for Tripwire<R> {
    async fn record(&self, record: &AuditRecord) -> ferrybus::Result<()> {
        let (Self(report, until, done), json) = (self, record.as_json());
        match (done.load(Ordering::SeqCst) >= *until, json.contains(r#""stage":"begun""#)) {
            (true, true) => report("started", 0, ""),
            (true, false) => std::future::pending().await,
            (false, false) => {
                _ = done.fetch_add(json.matches("message_id").count(), Ordering::SeqCst)
            }
            (false, true) => {}
        }
        Ok(())
    }
}

async fn replay(bus: Bus, audit: impl Audit + 'static) -> Result<()> {
    // A batch is a tenth of the rate.
    let rate = NonZeroU32::try_from(10 * REPLAY_BATCH as u32)?;
    let queue = bus.dead_letters(ORDERS.name(), GROUP).with_rate(rate).with_audit(Arc::new(audit));
    Ok(queue.replay(&Filter::all()).await.map(drop)?)
}

/// Says so if it is dropped before the handler ends.
struct Running<R: Fn(&str, u32, &str)>(R, u32, Option<String>);

impl<R: Fn(&str, u32, &str)> Drop for Running<R> {
    fn drop(&mut self) {
        if let Some(text) = &self.2 {
            (self.0)("cancelled", self.1, text);
        }
    }
}

async fn follow(
    bus: Bus,
    script: Script,
    report: impl Fn(&str, u32, &str) + Clone + Send + Sync + 'static,
) -> Result<()> {
    if let Some(until) = script.replays_until {
        return replay(bus, Tripwire(report, until, AtomicUsize::new(0))).await;
    }
    let topic = if script.ordered { ORDERS } else { JOBS };
    let (say, prefetch) = (report.clone(), script.prefetch.unwrap_or(1024));
    let consumer = bus.consumer(GROUP);
    let consumer = if script.broadcast { consumer.broadcast() } else { consumer };
    let handler = move |message: Message, cx: Context| {
        let (script, say, text) =
            (script.clone(), say.clone(), Some(Sighting::new(&message, 0).text));
        async move {
            let name = text.as_deref().unwrap_or_default();
            say("started", cx.attempt(), name);
            let mut running = Running(say.clone(), cx.attempt(), text.clone());
            if text == script.crashes {
                std::process::exit(70);
            } else if text == script.hangs {
                std::future::pending::<()>().await;
            }
            tokio::time::sleep(Duration::from_millis(script.work_ms)).await;
            running.2 = None;
            if text == script.fails {
                return Err(HandlerError::retry_after(RETRY_DELAY, "as scripted"));
            } else if text == script.stalls {
                return Err(HandlerError::retry_after(Duration::from_secs(3600), "as scripted"));
            }
            say("done", cx.attempt(), name);
            Ok(())
        }
    };
    let timeout =
        bus.capabilities().max_hold.map_or(Duration::from_secs(300), |ceiling| ceiling / 4);
    let consumer = consumer
        .prefetch(prefetch)
        .handler_timeout(timeout)
        .on_raw(&topic, handler)
        .start()
        .await?;
    consumer.ready().await;
    report("ready", 0, "");
    consumer.stopped().await;
    Ok(consumer.stop().await?)
}

/// If this process is a child, returns the name of its target.
pub(crate) fn role() -> Option<(String, String, Script)> {
    serde_json::from_str(&std::env::var(SCRIPT).ok()?).ok()
}

pub(crate) async fn serve(target: &Target, url: String, script: Script) -> Result<()> {
    let bus = connect(target, url, Arc::new(Passive)).await?;
    tokio::select! {
        result = follow(bus, script, |event, attempt, text| println!("{event} {attempt} {text}")) => result,
        // The parent is gone.
        _ = async { tokio::io::stdin().read_u8().await } => std::process::exit(1),
    }
}

/// What children have reported.
#[derive(Clone)]
pub(crate) struct Reports {
    pub ready: Probe,
    pub started: Probe,
    pub done: Probe,
    pub cancelled: Probe,
}

impl Reports {
    pub fn new(t: &Fixture) -> Self {
        Self { ready: t.probe(), started: t.probe(), done: t.probe(), cancelled: t.probe() }
    }

    fn add(&self, event: &str, attempt: u32, text: &str) {
        let probe = match event {
            "ready" => &self.ready,
            "started" => &self.started,
            "done" => &self.done,
            _ => &self.cancelled,
        };
        probe.push(Sighting::new(&Message::new(text.to_owned()), attempt));
    }
}

pub(crate) enum Child {
    Process(tokio::process::Child, JoinHandle<()>),
    /// A broker that lives in this process outlives only a runtime that is dropped under its consumer.
    Runtime(Option<tokio::runtime::Runtime>),
}

impl Child {
    pub async fn start(
        t: &Fixture,
        options: &str,
        script: Script,
        reports: &Reports,
    ) -> Result<Self> {
        let reports = reports.clone();
        if !t.bus.capabilities().durable {
            let runtime = tokio::runtime::Builder::new_multi_thread()
                .worker_threads(1)
                .enable_all()
                .build()?;
            runtime.spawn(follow(
                t.connect(options).await?,
                script,
                move |event, attempt, text| reports.add(event, attempt, text),
            ));
            return Ok(Self::Runtime(Some(runtime)));
        }
        let mut process = Command::new(std::env::current_exe()?)
            .env(SCRIPT, serde_json::to_string(&(&t.target.name, t.url(options), script))?)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()?;
        let mut lines = BufReader::new(process.stdout.take().context("no output")?).lines();
        let reading = tokio::spawn(async move {
            while let Ok(Some(line)) = lines.next_line().await {
                if let [event, attempt, text] = line.splitn(3, ' ').collect::<Vec<_>>()[..] {
                    reports.add(event, attempt.parse().unwrap_or(0), text);
                }
            }
        });
        Ok(Self::Process(process, reading))
    }

    pub async fn signal(&self, name: &str) -> Result<()> {
        let Self::Process(process, _) = self else { anyhow::bail!("it is no process") };
        let id = process.id().context("it has ended")?.to_string();
        ensure!(
            Command::new("kill").args(["-s", name, &id]).status().await?.success(),
            "cannot send {name}"
        );
        Ok(())
    }

    /// The most memory that the process has had, where the system tells.
    pub fn peak_bytes(&self) -> Option<u64> {
        let Self::Process(process, _) = self else { return None };
        let status = std::fs::read_to_string(format!("/proc/{}/status", process.id()?)).ok()?;
        let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
        Some(1024 * line.trim().strip_suffix(" kB")?.parse::<u64>().ok()?)
    }

    /// Waits until the process has ended by itself, and everything it printed has been read.
    pub async fn ended(&mut self) {
        if let Self::Process(_, reading) = self
            && !reading.is_finished()
        {
            let _ = reading.await;
        }
    }

    /// SIGKILL.
    pub async fn kill(mut self) -> Result<()> {
        match &mut self {
            Self::Process(process, _) => process.kill().await?,
            Self::Runtime(runtime) => {
                let runtime = runtime.take();
                tokio::task::spawn_blocking(move || drop(runtime)).await?;
            }
        }
        self.ended().await;
        Ok(())
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        if let Self::Runtime(runtime) = self
            && let Some(runtime) = runtime.take()
        {
            runtime.shutdown_background();
        }
    }
}
