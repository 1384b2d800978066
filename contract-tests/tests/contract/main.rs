//! Runs the suite on this repository's adapters. `FERRYBUS_BROKERS` picks some, with commas between them.

mod kafka;
mod rabbitmq;

use std::net::{SocketAddr, TcpListener};
use std::process::ExitCode;

use anyhow::{Result, bail};
use ferrybus::{Kafka, Memory, RabbitMq, Sql};
use ferrybus_contract_tests::brokers::{TestBroker, script};
use ferrybus_contract_tests::{Suite, Target, mutant_trials};

const ALL: &str = "memory,sqlite,kafka,rabbitmq";

fn target(name: &str, url: &str) -> Result<Target> {
    Ok(match name {
        "memory" => Target::new(name, url, async |url| Memory::open(&url)),
        "sqlite" => {
            Target::new(name, url, async |url| Sql::connect(&url).await).hasty_options("lease=4s")
        }
        "kafka" => kafka::add_cases(Target::new(name, url, async |url| Kafka::connect(&url).await))
            .hasty_options("session_timeout=6s"),
        "rabbitmq" => {
            rabbitmq::add_cases(Target::new(name, url, async |url| RabbitMq::connect(&url).await))
                .hasty_options("consumer_timeout=6s")
        }
        _ => bail!("no broker is named `{name}`; the names are {ALL}"),
    })
}

fn on_server(broker: &TestBroker) -> Result<Target> {
    let loopback = |port| SocketAddr::from(([127, 0, 0, 1], port));
    let (listen, upstream, direct) = match broker.name.as_str() {
        "kafka" => (loopback(19095), loopback(19094), "127.0.0.1:19092"),
        _ => (TcpListener::bind(loopback(0))?.local_addr()?, loopback(15673), "127.0.0.1:15673"),
    };
    let (to_kill, to_start) = (broker.name.clone(), broker.name.clone());
    Ok(target(&broker.name, &broker.url)?
        .server(&broker.server, "native")
        .proxy(listen, upstream, &broker.url.replace(direct, &listen.to_string()))
        .restart(
            move || script("kill", &to_kill).map(drop),
            move || script("up", &to_start).map(drop),
        ))
}

fn main() -> Result<ExitCode> {
    if let Some(name) = Suite::child_target() {
        return Ok(Suite::new().target(target(&name, "")?).run());
    }
    let folder = tempfile::tempdir()?;
    let report = concat!(env!("CARGO_MANIFEST_DIR"), "/../target/reports/contract.json");
    let (mut suite, mut servers) = (Suite::new().report(report), Vec::new());
    for name in std::env::var("FERRYBUS_BROKERS")
        .ok()
        .filter(|names| !names.is_empty())
        .as_deref()
        .unwrap_or(ALL)
        .split(',')
    {
        suite = match name {
            "memory" => suite
                .trials(mutant_trials())
                .target(target(name, "memory://contract")?.server("in-process", "embedded")),
            "sqlite" => suite.target(
                target(name, &format!("sqlite://{}/bus.db", folder.path().display()))?
                    .server("SQLite (bundled)", "embedded"),
            ),
            _ => match target(name, "").map(|_| TestBroker::start(name))? {
                Ok(broker) => {
                    let target = on_server(&broker)?;
                    servers.push(broker);
                    suite.target(target)
                }
                Err(error) if std::env::var_os("CI").is_some() => return Err(error),
                Err(error) => {
                    println!("SKIPPED {name}, which could not start: {error}");
                    suite
                }
            },
        };
    }
    Ok(suite.run())
}
