//! What the first release left on a broker. Each fixture has a line of JSON for each thing there.

use anyhow::{Result, ensure};
use ferrybus::{Filter, Topic};
use ferrybus_contract_tests::Fixture;
use serde_json::Value;

pub fn lines(fixture: &str) -> Result<Vec<Value>> {
    Ok(fixture.lines().map(serde_json::from_str).collect::<Result<_, _>>()?)
}

pub fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}

/// Checks that everything in the fixture is found, with no step but starting a consumer.
pub async fn check(t: &Fixture) -> Result<()> {
    let (jobs, orders) =
        (Topic::unordered("jobs").with_partitions(1), Topic::ordered("orders").with_partitions(2));
    let (probe, dead) = (t.probe(), t.bus().dead_letters("jobs", "workers"));
    t.adopt(&jobs, "workers");
    t.adopt(&orders, "workers");
    let letters = t.dead_letters(&jobs, "workers", 1).await?;
    ensure!(letters.len() == 1 && letters[0].failure().reason().contains("refused"), "{letters:?}");
    let consumer = t.bus().consumer("workers").on_raw(&jobs, probe.accepting());
    let running = consumer.on_raw(&orders, probe.accepting()).start().await?;
    probe.count(5).await?;
    ensure!(dead.replay(&Filter::all()).await? == 1);
    probe.count(6).await?;
    t.finish(running).await?;
    let mut calls =
        Vec::from_iter(probe.seen().iter().map(|call| format!("{}#{}", call.text, call.attempt)));
    ensure!(calls.iter().filter(|call| call.starts_with("b:")).is_sorted(), "{calls:?}");
    calls.sort();
    ensure!(
        calls == ["b:0#1", "b:1#1", "dead#1", "fresh#1", "replayed#1", "retried#2"],
        "{calls:?}"
    );
    ensure!(probe.text("fresh").await?.message.headers().get_str("h") == Some("v"));
    for topic in [&jobs, &orders] {
        let missing = t.bus().provision_plan(topic, "workers").await?;
        ensure!(missing.is_empty(), "{missing:?}");
    }
    Ok(())
}
