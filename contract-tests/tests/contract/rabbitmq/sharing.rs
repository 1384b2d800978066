//! How much an instance takes from its queues, and what it gives back.

use std::future::pending;
use std::time::Duration;

use anyhow::{Result, ensure};
use ferrybus::{ErrorKind, HandlerError, Message, Topic};
use ferrybus_contract_tests::{Fixture, JOBS};
use futures_util::future::try_join_all;
use tokio::time::sleep;

use super::{channel, quorum_queue, ready_count, send};

crate::native_cases!(
    clean_stops_never_reach_the_delivery_limit_of_someone_elses_queue,
    instances_share_a_backlog_of_slow_jobs,
    a_backlog_of_large_messages_stays_in_the_broker,
    healthy_keys_go_on_when_an_instance_joins_during_a_retry,
);

pub fn jobs(count: usize) -> Vec<Message> {
    (0..count).map(|number| Message::new(number.to_string())).collect()
}

async fn clean_stops_never_reach_the_delivery_limit_of_someone_elses_queue(
    t: Fixture,
) -> Result<()> {
    let (channel, queue, probe) =
        (channel(&t).await?, format!("{} theirs", t.namespace()), t.probe());
    quorum_queue(&channel, &queue, &[]).await?;
    try_join_all(
        (0..500)
            .map(async |n| send(&channel, "", &queue, &n.to_string(), Default::default()).await),
    )
    .await?;
    let bus = t.connect(&format!("alias=jobs--workers--main:{queue}")).await?;
    t.adopt(&JOBS, "workers");
    let consumer = || bus.consumer("workers").on_raw(&JOBS, probe.accepting());
    for _ in 0..25 {
        let running = consumer().max_messages(1).start().await?;
        t.within("one message", running.stopped()).await?;
        running.stop().await?;
    }
    // Some of them are in the group's own queues by now.
    let deleted = bus.delete_group(&JOBS, "workers").await;
    ensure!(deleted.is_err_and(|error| error.kind() == ErrorKind::Conflict));
    let running = consumer().start().await?;
    probe.distinct(500).await?;
    running.stop().await?;
    channel.queue_delete(queue.into(), Default::default()).await?;
    Ok(())
}

async fn instances_share_a_backlog_of_slow_jobs(t: Fixture) -> Result<()> {
    let (probes, mut instances) = ([(); 8].map(|()| t.probe()), Vec::new());
    drop(t.group(&JOBS, "workers").await?);
    t.publish(&JOBS, &jobs(400)).await?;
    // No job ends until all have started, however slowly they do.
    let (open, gate) = tokio::sync::watch::channel(false);
    for probe in &probes {
        let gate = gate.clone();
        let handler = probe.completing(move |_| {
            let mut gate = gate.clone();
            async move {
                gate.wait_for(|is_open| *is_open).await?;
                sleep(Duration::from_millis(500)).await;
                Ok(())
            }
        });
        instances.push(t.bus().consumer("workers").on_raw(&JOBS, handler).start().await?);
    }
    open.send(true)?;
    let shares = || probes.each_ref().map(|probe| probe.seen().len());
    t.eventually("every job", async || Ok((shares().iter().sum::<usize>() >= 400).then_some(())))
        .await?;
    ensure!(shares().iter().all(|share| (10..=150).contains(share)), "{:?}", shares());
    Ok(())
}

async fn a_backlog_of_large_messages_stays_in_the_broker(t: Fixture) -> Result<()> {
    let consumer = t.group(&JOBS, "workers").await?.prefetch_bytes(1 << 20).concurrency(4);
    t.publish(&JOBS, &vec![Message::new(vec![0; 100_000]); 200]).await?;
    let _running =
        consumer.on_raw(&JOBS, |_, _| pending()).shutdown_timeout(Duration::ZERO).start().await?;
    sleep(Duration::from_secs(3)).await;
    let left = ready_count(&channel(&t).await?, &format!("{}--jobs--workers--main", t.namespace()))
        .await?;
    ensure!((170..200).contains(&left), "{left} are left");
    Ok(())
}

async fn healthy_keys_go_on_when_an_instance_joins_during_a_retry(t: Fixture) -> Result<()> {
    // One of each pair of queues goes to the second instance, whatever their priorities are.
    let (topic, probe) = (Topic::ordered("orders").with_partitions(2), t.probe());
    let start = async || {
        let handler = probe.deciding(|call| match call.text.starts_with("stuck") {
            true => Err(HandlerError::retry_after(Duration::from_secs(600), "later")),
            false => Ok(()),
        });
        anyhow::Ok(t.group(&topic, "workers").await?.on_raw(&topic, handler).start().await?)
    };
    let keyed = |kind: &str| {
        Vec::from_iter(
            (0..12).map(|n| Message::new(format!("{kind}{n}")).with_key(format!("{kind}{n}"))),
        )
    };
    let _first = start().await?;
    t.publish(&topic, &keyed("stuck")).await?;
    probe.distinct(12).await?;
    let _second = start().await?;
    t.publish(&topic, &keyed("healthy")).await?;
    probe.distinct(24).await.map(drop)
}
