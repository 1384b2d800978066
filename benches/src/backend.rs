//! The brokers that are compared, and a trip of messages through one.

use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use ferrybus::Bus;
use ferrybus_test_servers::TestBroker;
use futures_util::future::LocalBoxFuture;
use tokio::runtime::Runtime;

use crate::job::{Client, JOB, Job, Scenario, Subject};
use crate::measure::{client, measure};
use crate::pace::Numbers;
use crate::report::name_of;
use crate::tally::Measured;
use crate::{dead_letters, peers};

type Open = dyn Fn(String) -> LocalBoxFuture<'static, ferrybus::Result<Bus>>;
pub(crate) type Connect = fn(Job) -> LocalBoxFuture<'static, Result<Box<dyn Client>>>;

/// A broker to compare.
#[derive(Clone)]
pub struct Backend {
    pub(crate) name: String,
    /// With none, it is one of the test brokers.
    url: Option<String>,
    pub(crate) open: Rc<Open>,
    pub(crate) raw: Option<Connect>,
    pub(crate) is_in_process: bool,
    /// How many messages of 1 KiB take a second or two: usually, and for `naive` to publish and to consume.
    messages: [u64; 3],
}

impl Backend {
    /// A durable broker that is running already. `open` makes a bus from `url` with a `namespace`
    /// option added. Each run times about `messages` of 1 KiB.
    pub fn new<F>(
        name: &str,
        url: &str,
        messages: u64,
        open: impl Fn(String) -> F + 'static,
    ) -> Self
    where
        F: Future<Output = ferrybus::Result<Bus>> + 'static,
    {
        Self {
            name: name.to_owned(),
            url: Some(url.to_owned()),
            open: Rc::new(move |url| Box::pin(open(url))),
            raw: None,
            is_in_process: false,
            messages: [messages; 3],
        }
    }

    /// As [`new`](Self::new), for a URL whose scheme is [registered](ferrybus::register_scheme).
    pub fn at(name: &str, url: &str, messages: u64) -> Self {
        Self::new(name, url, messages, async |url| ferrybus::connect(&url).await)
    }

    /// Those of this repository.
    #[cfg(feature = "built-in")]
    pub fn all() -> Vec<Self> {
        use crate::raw;

        let ours = |name, messages| Self::at(name, "", messages);
        let with_client = |name, messages, raw: Connect| Self {
            url: None,
            raw: Some(raw),
            messages,
            ..ours(name, 0)
        };
        vec![
            Self {
                url: Some("memory://bench".into()),
                is_in_process: true,
                ..ours("memory", 200_000)
            },
            with_client("sqlite", [300_000, 500, 500], |job| Box::pin(raw::sqlite::connect(job))),
            with_client("postgres", [300_000, 500, 500], |job| {
                Box::pin(raw::postgres::connect(job))
            }),
            with_client("kafka", [300_000, 100, 50_000], |job| Box::pin(raw::kafka::connect(job))),
            with_client("rabbitmq", [30_000, 500, 5_000], |job| {
                Box::pin(raw::rabbitmq::connect(job))
            }),
            with_client("sqs", [2_000, 200, 200], |job| Box::pin(raw::sqs::connect(job))),
            with_client("kinesis", [20_000, 200, 5_000], |job| {
                Box::pin(raw::kinesis::connect(job))
            }),
            with_client("pubsub", [20_000, 50, 500], |job| Box::pin(raw::pubsub::connect(job))),
            with_client("amqp1", [30_000, 300, 5_000], |job| Box::pin(raw::amqp1::connect(job))),
            with_client("nats", [100_000, 5_000, 5_000], |job| Box::pin(raw::nats::connect(job))),
        ]
    }

    /// Its name on the command line.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Starts the broker if need be.
    #[doc(hidden)]
    pub fn start(&self) -> Result<Server> {
        let (url, server, _running): (_, _, Box<dyn std::any::Any>) = match &self.url {
            Some(url) => (url.clone(), self.name.clone(), Box::new(())),
            None if self.name == "sqlite" => {
                let folder = tempfile::tempdir()?;
                (
                    format!("sqlite://{}/bus.db", folder.path().display()),
                    "SQLite (bundled)".into(),
                    Box::new(folder),
                )
            }
            None => {
                let broker = start_broker(&self.name)?;
                (broker.url.clone(), broker.server.clone(), Box::new(broker))
            }
        };
        Ok(Server {
            backend: self.clone(),
            url,
            server,
            scale: 1.0,
            peers: None,
            database: None,
            runtime: Runtime::new()?,
            _running,
        })
    }
}

#[cfg(feature = "built-in")]
pub(crate) fn start_broker(name: &str) -> Result<TestBroker> {
    TestBroker::start(name)
}

#[cfg(not(feature = "built-in"))]
pub(crate) fn start_broker(name: &str) -> Result<TestBroker> {
    anyhow::bail!("{name} needs the `built-in` feature")
}

/// If this process was started for one run, makes that run and returns `true`.
pub(crate) fn serve(backends: &[Backend]) -> Result<bool> {
    let Ok(json) = std::env::var(JOB) else { return Ok(false) };
    let job: Job = serde_json::from_str(&json)?;
    for backend in backends.iter().filter(|backend| backend.name == job.backend) {
        let runtime = Runtime::new()?;
        let measured = runtime.block_on(async {
            let Ok(step) = std::env::var(dead_letters::STEP) else {
                return measure(backend, &job).await;
            };
            dead_letters::measure(
                (backend.open)(job.bus_url()).await?,
                &job,
                serde_json::from_str(&step)?,
            )
            .await
        })?;
        println!("{}", serde_json::to_string(&measured)?);
        runtime.shutdown_background();
    }
    Ok(true)
}

/// A process of its own gives each run its own CPU time and peak memory.
pub(crate) fn run_apart(command: &mut Command, job: &Job) -> Result<Measured> {
    let output = command.env(JOB, serde_json::to_string(job)?).stderr(Stdio::inherit()).output();
    let output = output.with_context(|| format!("cannot run {:?}", command.get_program()))?;
    ensure!(output.status.success(), "{:?} by {:?} failed", job.scenario, job.subject);
    Ok(serde_json::from_slice(&output.stdout)?)
}

/// A running [`Backend`].
pub struct Server {
    pub(crate) backend: Backend,
    url: String,
    pub(crate) server: String,
    pub(crate) scale: f64,
    /// The folder with the peers' programs.
    pub(crate) peers: Option<PathBuf>,
    /// PostgreSQL, for the outbox.
    pub(crate) database: Option<TestBroker>,
    pub(crate) runtime: Runtime,
    _running: Box<dyn std::any::Any>,
}

impl Server {
    pub(crate) fn job(
        &self,
        scenario: Scenario,
        subject: Subject,
        payload_bytes: usize,
        rate: f64,
    ) -> Job {
        let [usual, naive_publish, naive_consume] = self.backend.messages.map(|count| count as f64);
        let messages = match (scenario, subject) {
            (Scenario::Latency, _) => rate * 4.0,
            (Scenario::RequestReply, _) => 5_000.0,
            (Scenario::HeldSnapshot, _) => 500_000.0,
            (Scenario::OutboxLatency, _) => 300.0,
            (Scenario::EventAppend, _) => 20_000.0,
            (Scenario::EventLoad, _) => 2_000.0,
            (Scenario::OutboxRelay, Subject::Naive) => 300.0,
            (Scenario::OutboxRelay, Subject::TenfoldBacklog) => 300_000.0,
            (Scenario::OutboxRelay, _) => 30_000.0,
            (Scenario::SlowOrdered, _) if subject != Subject::Raw => usual.min(50_000.0),
            (Scenario::Publish, Subject::Naive) => naive_publish,
            (_, Subject::Naive) => naive_consume,
            _ => usual,
        } * peers::scale(&self.backend.name, scenario, subject);
        Job {
            backend: self.backend.name.clone(),
            url: self.url.clone(),
            namespace: format!("b{}", uuid::Uuid::now_v7().simple()),
            messages: ((messages * self.scale * 2048.0 / (1024 + payload_bytes) as f64) as u64)
                .max(30),
            scenario,
            subject,
            payload_bytes,
            rate,
            fills: false,
            database: self.database.as_ref().map(|database| database.url.clone()),
        }
    }

    /// Runs a job on a fresh topic. `publish` and `fanout` are followed by `consume`, which checks what was stored.
    pub(crate) fn trip(
        &self,
        job: &Job,
        measure: &dyn Fn(&Job) -> Result<Measured>,
    ) -> Result<Vec<(Scenario, Measured)>> {
        if job.scenario.uses_event_store() {
            return Ok(vec![(job.scenario, measure(job)?)]);
        }
        self.on_fresh_topic(job, |_| {
            let (mut results, mut job, mut stored) = (Vec::new(), job.clone(), 0);
            if job.scenario == Scenario::Fanout {
                results.push((job.scenario, measure(&job)?));
                return measure(&Job { scenario: Scenario::Consume, ..job }).map(|_| results);
            } else if job.scenario == Scenario::Publish {
                results.push((job.scenario, measure(&job)?));
                stored = job.total();
                job.messages =
                    self.job(Scenario::Consume, job.subject, job.payload_bytes, 0.0).messages;
                job.scenario = Scenario::Consume;
            }
            let needs_backlog = !job.scenario.publishes()
                && !job.scenario.uses_outbox()
                && job.subject != Subject::Ideal;
            let lacks_backlog = needs_backlog && stored < job.total();
            if lacks_backlog && peers::is_peer(job.subject) {
                measure(&Job { fills: true, ..job.clone() })?;
            } else if lacks_backlog && !self.backend.is_in_process {
                let subject = if job.is_naive() { Subject::Raw } else { job.subject };
                let (filler, rest) =
                    (Job { subject, ..job.clone() }, Numbers::at_once(stored..job.total()));
                self.runtime.block_on(async {
                    client(&self.backend, &filler).await?.publish(rest).await
                })?;
            }
            results.push((job.scenario, measure(&job)?));
            Ok(results)
        })
    }

    pub(crate) fn on_fresh_topic<T>(
        &self,
        job: &Job,
        work: impl FnOnce(&Bus) -> Result<T>,
    ) -> Result<T> {
        let bus = self.runtime.block_on((self.backend.open)(job.bus_url()))?;
        for group in job.groups() {
            self.runtime.block_on(bus.provision(job.topic(), group))?;
        }
        let results = work(&bus);
        self.runtime.block_on(async {
            for group in job.groups() {
                bus.delete_group(job.topic(), group).await?;
            }
            bus.delete_topic(job.topic()).await?;
            bus.close().await;
            results
        })
    }

    fn measure_apart(&self, job: &Job) -> Result<Measured> {
        let mut command = Command::new(match &self.peers {
            Some(folder) if peers::is_peer(job.subject) => folder.join(name_of(job.subject)),
            _ => std::env::current_exe()?,
        });
        run_apart(&mut command, job)
    }

    pub(crate) fn trip_apart(&self, job: &Job) -> Result<Vec<(Scenario, Measured)>> {
        self.trip(job, &|job| self.measure_apart(job))
    }

    /// Publishes and then consumes messages of 1 KiB in this process. Returns how many there were, and
    /// the two rates.
    pub fn publish_and_consume(&self, subject: Subject) -> Result<(u64, [f64; 2])> {
        let job = self.job(Scenario::Publish, subject, 1024, 0.0);
        let results = self.trip(&job, &|job| self.runtime.block_on(measure(&self.backend, job)))?;
        Ok((job.messages, [0, 1].map(|step| results[step].1.msgs_per_sec)))
    }
}
