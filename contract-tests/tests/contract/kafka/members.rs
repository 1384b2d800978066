//! A member whose login is refused, and later accepted again.

use std::process::Command;

use anyhow::{Result, ensure};
use ferrybus::Message;
use ferrybus_contract_tests::{Fixture, JOBS};
use ferrybus_test_servers::TestBroker;

use crate::control::control;

crate::native_cases!(; alone: a_consumer_outlasts_a_refused_login,);

async fn set_password(user: &str, password: &str) -> Result<()> {
    let tool = ["org.apache.kafka.tools.ConfigCommand", "--alter", "--entity-type", "users"];
    let change =
        ["--entity-name", user, "--add-config", &format!("SCRAM-SHA-256=[password={password}]")];
    control("kafka", &[tool, change].concat()).await.map(drop)
}

async fn a_consumer_outlasts_a_refused_login(t: Fixture) -> Result<()> {
    let (user, probe) = (t.namespace(), t.probe());
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/brokers");
    let folder = String::from_utf8(Command::new(script).arg("certificates").output()?.stdout)?;
    let options = format!("namespace={user}&sasl=scram-sha-256&tls_ca={}/ca.pem", folder.trim());
    drop(t.group(&JOBS, "workers").await?);
    set_password(user, "secret").await?;
    let bus =
        ferrybus::connect(&format!("kafkas://{user}:secret@127.0.0.1:19097?{options}")).await?;
    let running = bus.consumer("workers").on_raw(&JOBS, probe.accepting()).start().await?;
    t.within("the consumer to join", running.ready()).await?;

    set_password(user, "changed").await?;
    // Only a new connection logs in.
    let restart = || TestBroker::native("kafka").and_then(|it| it.kill().and(it.restart()));
    tokio::task::spawn_blocking(restart).await??;
    t.complaint(&bus, "uthentication failed").await?;
    t.publish(&JOBS, &[Message::new("job")]).await?;
    ensure!(probe.texts().is_empty());
    set_password(user, "secret").await?;
    probe.text("job").await?;
    Ok(running.stop().await?)
}
