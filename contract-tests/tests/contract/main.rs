//! Runs the suite on this repository's adapters. `FERRYBUS_BROKERS` picks some, with commas between them.

mod amqp_peer;
mod artemis;
mod behaviour;
mod control;
mod foreign;
mod kafka;
mod kinesis;
mod postgres;
mod pubsub;
mod rabbitmq;
mod release_1;
mod scripted;
mod servicebus;
mod sqs;
mod sqs_scripted;

use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use ferrybus::{Amqp1, Kafka, Kinesis, Memory, PubSub, RabbitMq, Sql, Sqs};
use ferrybus_contract_tests::{Suite, Target, mutant_trials};
use ferrybus_test_servers::TestBroker;

const ALL: &str = "memory,sqlite,postgres,pgbouncer,kafka,rabbitmq,sqs,kinesis,pubsub,amqp1";

/// Names each function as a case for one broker alone.
macro_rules! native_cases {
    ($($case:ident,)* $(; alone: $($exclusive:ident,)+)?) => {
        pub fn add_cases(target: ferrybus_contract_tests::Target) -> ferrybus_contract_tests::Target {
            target$(.case(stringify!($case), $case))*
                $($(.exclusive_case(stringify!($exclusive), $exclusive))+)?
        }
    };
}
use native_cases;

fn target(name: &str, url: &str) -> Result<Target> {
    let (target, hasty) = match name {
        "memory" => (Target::new(name, url, async |url| Memory::open(&url)), ""),
        "sqlite" | "postgres" | "pgbouncer" => {
            (Target::new(name, url, async |url| Sql::connect(&url).await), "lease=4s")
        }
        "kafka" => {
            (Target::new(name, url, async |url| Kafka::connect(&url).await), "session_timeout=6s")
        }
        "rabbitmq" => (
            Target::new(name, url, async |url| RabbitMq::connect(&url).await),
            "consumer_timeout=6s",
        ),
        "sqs" => (Target::new(name, url, async |url| Sqs::connect(&url).await), "lease=6s"),
        "pubsub" => (Target::new(name, url, async |url| PubSub::connect(&url).await), "lease=6s"),
        "kinesis" => (Target::new(name, url, async |url| Kinesis::connect(&url).await), "lease=6s"),
        "amqp1" | "servicebus" => {
            (Target::new(name, url, async |url| Amqp1::connect(&url).await), "lease=6s")
        }
        _ => bail!("no broker is named `{name}`; the names are {ALL},servicebus"),
    };
    let is_fast = matches!(name, "sqlite" | "postgres" | "kafka" | "rabbitmq");
    Ok(if is_fast { target.backlog(50_000) } else { target }.hasty_options(hasty))
}

fn embedded(name: &str, url: &str, server: &str) -> Result<Target> {
    let faults = ["a_broker_restart", "a_cut_connection", "a_silent_network"];
    Ok(faults.iter().fold(target(name, url)?.server(server, "embedded"), |target, fault| {
        let reason = "the broker is embedded, with no server and no network";
        target.unsupported(&format!("work_resumes_after_{fault}"), reason)
    }))
}

fn on_server(broker: Arc<TestBroker>) -> Result<Target> {
    let target = target(&broker.name, &broker.url)?.server(&broker.server, broker.launcher);
    if !broker.is_ours() {
        // SQS takes a minute to allow a deleted queue's name again.
        return Ok(target.patience(Duration::from_secs(150)));
    }
    let (listen, upstream, url) = broker.proxy()?;
    let target = target.proxy(listen, upstream, &url);
    let forgetful = |target: Target| {
        target.unsupported(
            "work_resumes_after_a_broker_restart",
            "the stand-in keeps its data in memory",
        )
    };
    let target = match broker.name.as_str() {
        "sqs" => forgetful(sqs_scripted::add_cases(sqs::add_cases(target))),
        "pubsub" => forgetful(pubsub::add_cases(target)),
        // The container has ministack's streams, which split wrongly.
        "kinesis" if broker.launcher != "native" => forgetful(target),
        "kinesis" => forgetful(kinesis::add_cases(target)),
        "amqp1" => servicebus::add_cases(artemis::add_cases(target)),
        "servicebus" => forgetful(target),
        "postgres" => postgres::add_cases(target),
        "pgbouncer" => postgres::add_pooler_cases(target),
        "kafka" => kafka::add_all(target, broker.launcher == "native"),
        _ => rabbitmq::add_all(target, broker.launcher == "native"),
    };
    let (target, same) = (foreign::add_cases(&broker.name, target), broker.clone());
    Ok(target.restart(move || broker.kill(), move || same.restart()))
}

fn main() -> Result<ExitCode> {
    if let Some(name) = Suite::child_target() {
        return Ok(Suite::new().target(target(&name, "")?).run());
    }
    let root = Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/.."));
    let (folder, report) = (tempfile::tempdir()?, root.join("target/reports/contract.json"));
    let (mut suite, mut servers) = (Suite::new().report(&report), Vec::new());
    let names = std::env::var("FERRYBUS_BROKERS").ok().filter(|names| !names.is_empty());
    let mut is_whole = names.is_none() && std::env::args().len() == 1;
    let archive = format!("sqlite://{}/archive.db", folder.path().display());
    for name in names.as_deref().unwrap_or(ALL).split(',') {
        suite = match name {
            "memory" => suite
                .trials(mutant_trials())
                .target(embedded(name, "memory://contract", "in-process")?.archive(&archive)),
            "sqlite" => {
                let url = format!("sqlite://{}/bus.db", folder.path().display());
                suite.target(embedded(name, &url, "SQLite (bundled)")?.archive(&archive))
            }
            _ => match target(name, "").map(|_| TestBroker::start(name))?.map(Arc::new) {
                Ok(broker) => {
                    is_whole &= broker.launcher == "native";
                    servers.push(broker.clone());
                    let archive = if matches!(name, "postgres" | "pgbouncer") && broker.is_ours() {
                        broker.url.clone()
                    } else {
                        archive.clone()
                    };
                    suite.target(on_server(broker)?.archive(&archive))
                }
                Err(error) if std::env::var_os("CI").is_some() => return Err(error),
                Err(error) => {
                    println!("SKIPPED {name}, which could not start: {error:#}");
                    is_whole = false;
                    suite
                }
            },
        };
    }
    let code = suite.run();
    kafka::cluster::stop();
    if is_whole && code == ExitCode::SUCCESS {
        behaviour::publish(&report, &root.join("docs/behaviour.md"))?;
    }
    Ok(code)
}
