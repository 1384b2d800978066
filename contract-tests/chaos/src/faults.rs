//! What is done to a run.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use fastrand::Rng;
use rustix::process::Signal;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::cast::Actor;
use crate::roles::{GROUP, TOPICS};
use crate::stage::{Stage, brokers};
use crate::switches::Switches;

const LONGEST_CRASH_LOOP: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
#[value(rename_all = "snake_case")]
pub enum Fault {
    KilledConsumer,
    FrozenConsumer,
    RollingRestart,
    KilledBroker,
    CutConnections,
    SilentNetwork,
    AddedDelay,
    RefusedDeadLetters,
    LostNode,
    RollingUpgrade,
    DependencyOutage,
    CrashLoop,
}

/// What a fault can reach.
pub struct Scene<'a> {
    pub stage: &'a Stage,
    pub namespace: &'a str,
    pub switches: Switches,
    pub consumers: &'a mut [Actor],
    pub luck: &'a mut Rng,
    /// Whether outages are cut to a fifth.
    pub is_short: bool,
}

impl Fault {
    pub fn applies_to(self, stage: &Stage) -> bool {
        let broker = &*stage.name;
        match self {
            Self::KilledConsumer | Self::FrozenConsumer | Self::RollingRestart => true,
            Self::RollingUpgrade | Self::DependencyOutage | Self::CrashLoop => true,
            Self::CutConnections | Self::SilentNetwork | Self::AddedDelay => stage.has_proxy(),
            // The emulators keep their data in memory, and have no setting that refuses a write.
            Self::KilledBroker => {
                matches!(broker, "kafka" | "rabbitmq" | "postgres" | "amqp1" | "nats")
            }
            Self::RefusedDeadLetters => broker == "sqlite" || Self::KilledBroker.applies_to(stage),
            Self::LostNode => matches!(broker, "kafka" | "rabbitmq" | "nats"),
        }
    }

    /// Whether it stops the consumers for minutes, so that a full load could not be worked off in time.
    pub fn is_long(self) -> bool {
        matches!(self, Self::DependencyOutage | Self::CrashLoop)
    }

    /// What some consumer's health must say, or else the fault did not bite.
    pub fn symptom(self) -> Option<&'static str> {
        match self {
            Self::KilledBroker | Self::SilentNetwork | Self::CutConnections => Some(""),
            Self::RefusedDeadLetters => Some("dead letters"),
            Self::DependencyOutage => Some("is paused"),
            Self::CrashLoop => Some("is isolating"),
            _ => None,
        }
    }

    /// Returns at the fault's end.
    pub fn inflict(self, scene: &mut Scene) -> Result<()> {
        match self {
            Self::KilledConsumer => (0..3).try_for_each(|_| {
                scene.wait(0, 3);
                let victim = scene.victim();
                scene.consumers[victim].signal(Signal::KILL)?;
                scene.wait(1, 3);
                scene.consumers[victim].replace()
            }),
            Self::FrozenConsumer => {
                let victim = scene.victim();
                scene.consumers[victim].signal(Signal::STOP)?;
                // Longer than any default lease.
                scene.wait(22, 26);
                scene.consumers[victim].signal(Signal::CONT)
            }
            Self::RollingRestart => (0..2 * scene.consumers.len()).try_for_each(|turn| {
                scene.wait(1, 3);
                let consumer = &mut scene.consumers[turn % scene.consumers.len()];
                consumer.stop().and_then(|()| consumer.replace())
            }),
            // These waits are never cut short, since a new instance takes 3 s to announce its types.
            Self::RollingUpgrade => (0..scene.consumers.len()).try_for_each(|turn| {
                sleep(Duration::from_millis(turn.min(1) as u64 * scene.luck.u64(6000..9000)));
                scene.consumers[turn].upgrade()
            }),
            Self::KilledBroker => {
                scene.stage.nodes[0].kill()?;
                scene.wait(2, 6);
                scene.stage.nodes[0].restart()
            }
            // The last one outlasts a health check, which may wait 3 s for the broker.
            Self::CutConnections => [1, 1, 1, 5].into_iter().try_for_each(|least_secs| {
                scene.wait(1, 4);
                scene.stage.control_proxy("toggle")?;
                scene.wait(least_secs, least_secs + 2);
                scene.stage.control_proxy("toggle")
            }),
            Self::SilentNetwork => scene.poison("--type timeout --attribute timeout=0", 32, 36),
            Self::AddedDelay => scene.poison(
                "--type latency --attribute latency=150 --attribute jitter=100",
                12,
                16,
            ),
            Self::RefusedDeadLetters => {
                scene.refuse_dead_letters(true)?;
                scene.wait(12, 16);
                scene.refuse_dead_letters(false)
            }
            Self::DependencyOutage => {
                scene.switches.set_outage(true)?;
                scene.wait(60, 65);
                scene.switches.set_outage(false)
            }
            Self::CrashLoop => scene.crash_loop(),
            // It stays down. RabbitMQ's clients begin on the first node, which then leads their queues.
            Self::LostNode if scene.stage.name == "rabbitmq" => scene.stage.nodes[0].kill(),
            Self::LostNode => scene.stage.nodes[scene.luck.usize(..3)].kill(),
        }
    }
}

impl Scene<'_> {
    pub fn wait(&mut self, least_secs: u64, most_secs: u64) {
        let time = Duration::from_millis(self.luck.u64(least_secs * 1000..most_secs * 1000));
        sleep(if self.is_short { time / 5 } else { time });
    }

    fn victim(&mut self) -> usize {
        self.luck.usize(..self.consumers.len())
    }

    /// First one message kills every consumer that runs it, until it is dead-lettered. Then one
    /// consumer is killed from outside, again and again, as by a bad deploy.
    fn crash_loop(&mut self) -> Result<()> {
        let began = Instant::now();
        self.switches.arm_killer()?;
        while !self.switches.is_killer_blamed() {
            ensure!(
                began.elapsed() < LONGEST_CRASH_LOOP,
                "the message that kills was never blamed"
            );
            for consumer in self.consumers.iter_mut() {
                consumer.check().or_else(|_| consumer.replace())?;
            }
            sleep(Duration::from_millis(200));
        }
        // A log takes a moment to commit the verdict.
        sleep(Duration::from_secs(3));
        for consumer in self.consumers.iter_mut() {
            consumer.check().or_else(|_| consumer.replace())?;
        }
        let victim = self.victim();
        (0..30).try_for_each(|_| {
            self.wait(0, 3);
            self.consumers[victim].replace()
        })
    }

    fn poison(&mut self, toxic: &str, least_secs: u64, most_secs: u64) -> Result<()> {
        let ways = ["upstream", "downstream"];
        for way in ways {
            self.stage.control_proxy(&format!("toxic add --toxicName {way} --{way} {toxic}"))?;
        }
        self.wait(least_secs, most_secs);
        ways.iter().try_for_each(|way| {
            self.stage.control_proxy(&format!("toxic remove --toxicName {way}"))
        })
    }

    fn refuse_dead_letters(&self, refuses: bool) -> Result<()> {
        let mut destinations =
            TOPICS.into_iter().map(|topic| format!("{}--{topic}--{GROUP}--dead", self.namespace));
        let script = match (&*self.stage.name, refuses) {
            ("kafka", _) => {
                let limit =
                    if refuses { "max.message.bytes=100" } else { "max.message.bytes=1000000" };
                return destinations.try_for_each(|topic| {
                    brokers(&[
                        "control",
                        "kafka",
                        "org.apache.kafka.tools.ConfigCommand",
                        "--topic",
                        &topic,
                        "--alter",
                        "--add-config",
                        limit,
                    ])
                });
            }
            ("rabbitmq", true) => {
                let (queues, full) = (
                    format!("^{}--.*--dead$", self.namespace),
                    r#"{"max-length":0,"overflow":"reject-publish"}"#,
                );
                return brokers(&[
                    "control",
                    "rabbitmq",
                    "set_policy",
                    self.namespace,
                    &queues,
                    full,
                ]);
            }
            ("rabbitmq", false) => {
                return brokers(&["control", "rabbitmq", "clear_policy", self.namespace]);
            }
            ("amqp1", _) => {
                let (limit, policy) = if refuses { (1, "FAIL") } else { (-1, "PAGE") };
                let settings =
                    json!({"maxSizeMessages": limit, "addressFullMessagePolicy": policy});
                return destinations.try_for_each(|address| {
                    let arguments = json!([address, settings.to_string()]).to_string();
                    brokers(&["control", "amqp1", "addAddressSettings", &arguments])
                });
            }
            ("nats", _) => {
                return destinations.try_for_each(|name| {
                    let limit = if refuses { 1 } else { -1 };
                    let config = json!({"name": name, "retention": "workqueue", "discard": "new", "max_msg_size": limit});
                    brokers(&["control", "nats", &format!("STREAM.UPDATE.{name}"), &config.to_string()])
                });
            }
            ("postgres", true) => {
                "ALTER TABLE ferrybus_dead_letters ADD CONSTRAINT chaos CHECK (false) NOT VALID"
            }
            ("postgres", false) => "ALTER TABLE ferrybus_dead_letters DROP CONSTRAINT chaos",
            (_, true) => {
                "CREATE TRIGGER chaos BEFORE INSERT ON ferrybus_dead_letters BEGIN SELECT RAISE(ABORT, 'refused'); END"
            }
            (_, false) => "DROP TRIGGER chaos",
        };
        run_sql(&self.stage.direct_url, script)
    }
}

#[cfg(feature = "built-in")]
fn run_sql(url: &str, script: &'static str) -> Result<()> {
    tokio::runtime::Runtime::new()?.block_on(async {
        let pool = ferrybus::database::connect(url).await?;
        Ok(ferrybus::sqlx::raw_sql(script).execute(&pool).await.map(drop)?)
    })
}

#[cfg(not(feature = "built-in"))]
fn run_sql(_: &str, _: &str) -> Result<()> {
    anyhow::bail!("the SQL brokers need the `built-in` feature")
}
