//! Runs the suite on this repository's adapters. `FERRYBUS_BROKERS` is `all`, or some of their names
//! with commas between them. Without it, only `memory` runs, and no server is started.

mod amqp_peer;
mod artemis;
mod behaviour;
mod control;
mod foreign;
mod held_back;
mod kafka;
mod kinesis;
mod nats;
mod postgres;
mod pubsub;
mod pubsub_scripted;
mod rabbitmq;
mod release_1;
mod scripted;
mod servicebus;
mod sns_scripted;
mod sqs;
mod sqs_leases;
mod sqs_scripted;

use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use ferrybus::{Amqp1, Kafka, Kinesis, Memory, Nats, PubSub, RabbitMq, Sql, Sqs};
use ferrybus_contract_tests::{Suite, Target};
use ferrybus_test_servers::TestBroker;
use libtest_mimic::Arguments;

const ALL: &str = "memory,sqlite,postgres,pgbouncer,kafka,rabbitmq,sqs,kinesis,pubsub,amqp1,nats";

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
        "nats" => (Target::new(name, url, async |url| Nats::connect(&url).await), "lease=5s"),
        _ => bail!("no broker is named `{name}`; the names are {ALL},servicebus"),
    };
    let is_fast = matches!(name, "sqlite" | "postgres" | "kafka" | "rabbitmq");
    // NATS confirms one message of a key at a time, so a longer backlog would take too long to publish.
    let backlog = if is_fast {
        50_000
    } else if name == "nats" {
        2_000
    } else {
        200
    };
    // Microsoft's emulator allows ten connections.
    let target = if name == "servicebus" { target.cases_at_once(2) } else { target };
    let target = target
        .tells_age(!matches!(name, "rabbitmq" | "sqs" | "pubsub" | "amqp1" | "servicebus"))
        .tells_instances(!matches!(name, "memory" | "sqs" | "pubsub" | "servicebus" | "nats"));
    Ok(target.backlog(backlog).hasty_options(hasty))
}

fn embedded(name: &str, url: &str, server: &str) -> Result<Target> {
    Ok(target(name, url)?.server(server, "embedded").embedded())
}

fn on_server(broker: Arc<TestBroker>) -> Result<Target> {
    let target = target(&broker.name, &broker.url)?.server(&broker.server, broker.launcher);
    if !broker.is_ours() {
        // SQS takes a minute to allow a deleted queue's name again.
        return Ok(target.patience(Duration::from_secs(150)));
    }
    let (listen, upstream, url) = broker.proxy()?;
    let target = with_own_cases(
        &broker.name,
        target.proxy(listen, upstream, &url),
        broker.launcher == "native",
    );
    let same = broker.clone();
    Ok(target.restart(move || broker.kill(), move || same.restart()))
}

fn with_own_cases(name: &str, target: Target, is_native: bool) -> Target {
    let forgetful = |target: Target| {
        target.unsupported(
            "work_resumes_after_a_broker_restart",
            "the emulator keeps its data in memory",
        )
    };
    let target = match name {
        "sqs" => {
            let target = sqs_scripted::add_cases(sqs::add_cases(target));
            forgetful(sqs_leases::add_cases(sns_scripted::add_cases(target)))
        }
        "pubsub" => forgetful(pubsub_scripted::add_cases(pubsub::add_cases(target))).unsupported(
            "a_hundred_killed_instances_leave_nothing_behind",
            "Google deletes an idle subscription after a day at the soonest, and the emulator never",
        ),
        // The container has ministack's streams, which split wrongly.
        "kinesis" if !is_native => forgetful(target),
        "kinesis" => forgetful(kinesis::add_cases(target)),
        "amqp1" => servicebus::add_cases(artemis::add_cases(target)),
        "servicebus" => forgetful(target),
        "postgres" => postgres::add_cases(target),
        "pgbouncer" => postgres::add_pooler_cases(target),
        "kafka" => kafka::add_all(target, is_native),
        "nats" => nats::add_cases(target),
        "rabbitmq" => rabbitmq::add_all(target, is_native),
        _ => target,
    };
    foreign::add_cases(name, target)
}

fn main() -> Result<ExitCode> {
    if let Some(name) = Suite::child_target() {
        return Ok(Suite::new().target(target(&name, "")?).run());
    }
    let names = std::env::var("FERRYBUS_BROKERS").ok().filter(|names| !names.is_empty());
    let is_quick = names.is_none();
    let names = names.map_or("memory".to_owned(), |names| names.replace("all", ALL));
    let arguments = Arguments::from_args();
    let mut is_whole =
        names == ALL && arguments.filter.is_none() && arguments.skip.is_empty() && !arguments.list;
    // Every name and argument is checked before anything starts.
    let mut plan = Vec::new();
    for name in names.split(',') {
        let unstarted = with_own_cases(name, target(name, "")?, true);
        plan.push((name, Suite::needs(&unstarted), unstarted));
    }
    if plan.iter().any(|(name, is_needed, _)| *is_needed && !["memory", "sqlite"].contains(name)) {
        ferrybus_test_servers::find_engine();
    }
    let root = Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/.."));
    let (folder, report) = (tempfile::tempdir()?, root.join("target/reports/contract.json"));
    let mut suite = if is_quick { Suite::new() } else { Suite::new().report(&report) };
    let (mut servers, mut absent) = (Vec::new(), Vec::new());
    let archive = format!("sqlite://{}/archive.db", folder.path().display());
    for (name, is_needed, unstarted) in plan {
        suite = match name {
            "memory" => {
                suite.target(embedded(name, "memory://contract", "in-process")?.archive(&archive))
            }
            "sqlite" => {
                let url = format!("sqlite://{}/bus.db", folder.path().display());
                suite.target(embedded(name, &url, "SQLite (bundled)")?.archive(&archive))
            }
            _ if !is_needed => suite.target(unstarted),
            _ => match TestBroker::start(name).map(Arc::new) {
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
                    eprintln!("{name} could not start: {error:#}");
                    absent.push(name);
                    suite
                }
            },
        };
    }
    let code = suite.run();
    kafka::cluster::stop();
    if is_quick && !arguments.list {
        println!(
            "SKIPPED the contract suite on every broker but memory; `scripts/test contract` runs it."
        );
    } else if !absent.is_empty() {
        println!("SKIPPED every case of {}, which could not start.", absent.join(", "));
    } else if is_whole && code == ExitCode::SUCCESS {
        behaviour::publish(&report, &root.join("docs/behaviour.md"))?;
    }
    Ok(code)
}
