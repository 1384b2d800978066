//! What an operator can set, with `rabbitmqctl`: policies, limits and alarms.

use std::time::Duration;

use anyhow::{Result, ensure};
use ferrybus::{Bus, ErrorKind, HandlerError, Message, Topic};
use ferrybus_contract_tests::{Fixture, JOBS, Probe};
use futures_util::future::join_all;

use super::sharing::jobs;
use super::{channel, ready_count, send};
use crate::control::control;

crate::native_cases!(
    a_delivery_limit_policy_deletes_nothing,
    a_delivery_limit_policy_deletes_and_reorders_nothing,
    a_length_policy_refuses_the_publish_and_others_get_one_copy,
    a_consumer_outlasts_a_connection_limit,
    a_listing_that_could_not_renew_is_refused,
    a_consumer_with_no_right_to_the_exchange_widens_no_binding,
    ; alone:
    a_consumer_drains_its_queue_during_a_memory_alarm,
);

async fn rabbitmqctl(words: &[&str]) -> Result<()> {
    control("rabbitmq", words).await.map(drop)
}

/// Runs `case` while a policy covers the queues whose names end like `pattern`.
async fn with_policy(
    t: &Fixture,
    pattern: &str,
    policy: &str,
    case: impl Future<Output = Result<()>>,
) -> Result<()> {
    let pattern = format!("^{}--.*{pattern}$", t.namespace());
    rabbitmqctl(&["set_policy", t.namespace(), &pattern, policy, "--apply-to", "queues"]).await?;
    let result = case.await;
    result.and(rabbitmqctl(&["clear_policy", t.namespace()]).await)
}

/// Restarts a consumer, and lists the dead letters, far more often than the limit allows.
async fn outlast_a_delivery_limit(t: &Fixture, topic: &Topic, probe: &Probe) -> Result<()> {
    let consumer = async || {
        let handler = probe.deciding(|call| match call.text.starts_with("bad") {
            true => Err(HandlerError::permanent("refused")),
            false => Ok(()),
        });
        anyhow::Ok(t.group(topic, "workers").await?.on_raw(topic, handler))
    };
    let numbered = |key: &str, n| Message::new(format!("{key}:{n}")).with_key(key.to_owned());
    let running = consumer().await?.start().await?;
    t.publish(topic, &Vec::from_iter((0..5).map(|n| numbered("bad", n)))).await?;
    let letters = t.dead_letters(topic, "workers", 5).await?;
    running.stop().await?;
    let messages = (0..50).flat_map(|n| ["a", "b", "c", "d"].map(|key| numbered(key, n)));
    t.publish(topic, &Vec::from_iter(messages)).await?;
    // A wide instance has them all counted once.
    let wide = consumer().await?.concurrency(256).max_messages(1).start().await?;
    t.within("one message", wide.stopped()).await?;
    for round in 0..25 {
        let running = consumer().await?.max_messages(1).start().await?;
        t.within("one message", running.stopped()).await?;
        running.stop().await?;
        let now = t.bus().dead_letters(topic.name(), "workers").list().await?;
        ensure!(now == letters, "listing {round} has {now:?}");
    }
    let running = consumer().await?.start().await?;
    probe.distinct(205).await?;
    t.finish(running).await?;
    ensure!(t.dead_letters(topic, "workers", 5).await?.len() == 5);
    ensure!(t.bus().counts(topic.name(), "workers").await?.backlog == Some(0));
    Ok(())
}

async fn a_delivery_limit_policy_deletes_nothing(t: Fixture) -> Result<()> {
    with_policy(&t, "", r#"{"delivery-limit":2}"#, outlast_a_delivery_limit(&t, &JOBS, &t.probe()))
        .await
}

async fn a_delivery_limit_policy_deletes_and_reorders_nothing(t: Fixture) -> Result<()> {
    let (topic, probe) = (Topic::ordered("orders").with_partitions(2), t.probe());
    with_policy(&t, "", r#"{"delivery-limit":2}"#, outlast_a_delivery_limit(&t, &topic, &probe))
        .await?;
    probe.check_key_order()
}

async fn a_length_policy_refuses_the_publish_and_others_get_one_copy(t: Fixture) -> Result<()> {
    with_policy(&t, "--full--main", r#"{"max-length":100}"#, async {
        drop((t.group(&JOBS, "full").await?, t.group(&JOBS, "healthy").await?));
        let mut results = Vec::new();
        // A quorum queue tells a publisher that it is full only a little later.
        for batch in jobs(300).chunks(10) {
            results.extend(
                join_all(batch.iter().map(|job| t.bus().publish_message(&JOBS, job.clone()))).await,
            );
        }
        let refusals = Vec::from_iter(results.into_iter().filter_map(Result::err));
        ensure!(
            refusals.len() > 150 && refusals.iter().all(|it| it.kind() == ErrorKind::Overloaded),
            "{refusals:?}"
        );
        let channel = channel(&t).await?;
        let count = async |group| {
            ready_count(&channel, &format!("{}--jobs--{group}--main", t.namespace())).await
        };
        let counts = [count("full").await? as usize, count("healthy").await? as usize];
        ensure!(counts == [300 - refusals.len(), 300], "{counts:?}");
        Ok(())
    })
    .await
}

/// Connects as a new user, who is named like the namespace and may write to these names.
async fn user_writing_to(t: &Fixture, pattern: &str) -> Result<Bus> {
    let user = t.namespace();
    rabbitmqctl(&["add_user", user, "guest"]).await?;
    rabbitmqctl(&["set_permissions", user, ".*", pattern, ".*"]).await?;
    Ok(ferrybus::connect(&t.url("").replace("guest:", &format!("{user}:"))).await?)
}

async fn a_listing_that_could_not_renew_is_refused(t: Fixture) -> Result<()> {
    drop(t.group(&JOBS, "workers").await?);
    let listed = user_writing_to(&t, "^$").await?.dead_letters("jobs", "workers").list().await;
    ensure!(listed.as_ref().is_err_and(|it| it.kind() == ErrorKind::Denied), "{listed:?}");
    rabbitmqctl(&["delete_user", t.namespace()]).await
}

async fn a_consumer_with_no_right_to_the_exchange_widens_no_binding(t: Fixture) -> Result<()> {
    t.adopt(&JOBS, "workers");
    t.connect("binding=jobs:eu.*").await?.provision(&JOBS, "workers").await?;
    let (bus, probe) = (user_writing_to(&t, "^amq.default$|--workers--").await?, t.probe());
    t.finish(bus.consumer("workers").on_raw(&JOBS, probe.accepting()).start().await?).await?;
    let (channel, name) = (channel(&t).await?, format!("{}--jobs", t.namespace()));
    for key in ["eu.placed", "us.placed"] {
        send(&channel, &name, key, key, Default::default()).await?;
    }
    ensure!(ready_count(&channel, &format!("{name}--workers--main")).await? == 1);
    rabbitmqctl(&["delete_user", t.namespace()]).await
}

async fn a_consumer_outlasts_a_connection_limit(t: Fixture) -> Result<()> {
    let (user, probe) = (t.namespace(), t.probe());
    drop(t.group(&JOBS, "workers").await?);
    let bus = user_writing_to(&t, ".*").await?;
    let running = bus.consumer("workers").on_raw(&JOBS, probe.accepting()).start().await?;
    t.within("the consumer to join", running.ready()).await?;
    rabbitmqctl(&["set_user_limits", user, r#"{"max-connections":0}"#]).await?;
    rabbitmqctl(&["close_all_user_connections", user, "as planned"]).await?;
    t.complaint(&bus, "connection limit").await?;
    t.publish(&JOBS, &[Message::new("job")]).await?;
    rabbitmqctl(&["clear_user_limits", user, "all"]).await?;
    probe.text("job").await?;
    running.stop().await?;
    rabbitmqctl(&["delete_user", user]).await
}

async fn a_consumer_drains_its_queue_during_a_memory_alarm(t: Fixture) -> Result<()> {
    let (bus, probe) = (t.connect("").await?, t.probe());
    let consumer = || {
        let handler = probe.deciding(|call| match (&*call.text, call.attempt) {
            ("early" | "late", 1) => {
                Err(HandlerError::retry_after(Duration::from_millis(20), "once"))
            }
            _ => Ok(()),
        });
        bus.consumer("workers").on_raw(&JOBS, handler)
    };
    t.adopt(&JOBS, "workers");
    let running = consumer().start().await?;
    t.publish(&JOBS, &[Message::new("early")]).await?;
    probe.count(2).await?;
    running.stop().await?;
    t.publish(&JOBS, &[vec![Message::new("late")], jobs(500)].concat()).await?;
    rabbitmqctl(&["set_vm_memory_high_watermark", "0.0001"]).await?;
    let draining = async {
        let running = consumer().start().await?;
        probe.distinct(502).await?;
        t.complaint(&bus, "low on memory").await?;
        // It can also subscribe again, with its retry still held up.
        let (second, _) = tokio::try_join!(consumer().start(), running.stop())?;
        t.within("the consumer to join", second.ready()).await?;
        anyhow::Ok(second)
    };
    let drained = draining.await;
    rabbitmqctl(&["set_vm_memory_high_watermark", "0.6"]).await?;
    let _running = drained?;
    probe
        .until("the retry", |seen| seen.iter().any(|call| call.text == "late" && call.attempt == 2))
        .await
        .map(drop)
}
