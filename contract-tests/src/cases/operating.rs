//! What an operator sees of a group, and does to it.

use std::time::SystemTime;

use ferrybus::Peeked;

use super::prelude::*;

cases!("operating":
    a_topic_is_found_with_its_ordering,
    a_peek_shows_what_waits_and_takes_nothing,
    the_status_has_true_figures_or_none => Patient,
    a_paused_group_handles_nothing_until_it_is_resumed => Patient,
    a_log_is_rewound_and_a_queue_refuses => Patient,
);

async fn a_topic_is_found_with_its_ordering(t: Fixture) -> Result<()> {
    for topic in [&JOBS, &ORDERS] {
        ensure_eq!(kind_of(t.bus.find_topic(topic.name(), None).await), Some(ErrorKind::NotFound));
        drop(t.group(topic, GROUP).await?);
        for group in [None, Some(GROUP)] {
            ensure_eq!(
                t.bus.find_topic(topic.name(), group).await?.is_ordered(),
                topic.is_ordered()
            );
        }
        let unknown = t.bus.find_topic(topic.name(), Some("nobody")).await;
        ensure_eq!(kind_of(unknown), Some(ErrorKind::NotFound));
    }
    Ok(())
}

/// Publishes these, and has the usual group handle them.
async fn handle(t: &Fixture, topic: &Topic, messages: &[Message]) -> Result<()> {
    let probe = t.probe();
    let running = t.group(topic, GROUP).await?.on_raw(topic, probe.accepting()).start().await?;
    t.publish(topic, messages).await?;
    probe.count(messages.len()).await?;
    Ok(running.stop().await?)
}

async fn a_peek_shows_what_waits_and_takes_nothing(t: Fixture) -> Result<()> {
    for topic in [&JOBS, &ORDERS] {
        // The broker keeps the finished message, for this other group.
        drop(t.group(topic, "slow").await?);
        handle(&t, topic, &[keyed("k0", "finished")]).await?;
        let (messages, probe) = (numbered(1, 3), t.probe());
        t.publish(topic, &messages).await?;
        let (peeked, is_received) = match t.bus.peek(topic.name(), GROUP, 5).await {
            Err(error) if error.kind() == ErrorKind::Unsupported => {
                (t.bus.peek_by_receiving(topic, GROUP, 5).await?, true)
            }
            all => {
                ensure_eq!(t.bus.peek(topic.name(), GROUP, 2).await?.len(), 2);
                (all?, false)
            }
        };
        let shown = t.probe();
        peeked.iter().map(Peeked::message).for_each(|it| shown.push(Sighting::new(it, 0)));
        // A broker that lends messages may keep a key's later ones back until the first are done.
        let is_front = is_received && topic.is_ordered() && t.bus.capabilities().lease.is_some();
        shown.check_once_each(&messages[..if is_front { peeked.len().clamp(1, 3) } else { 3 }])?;
        ensure!(peeked.iter().all(|it| it.message().key().is_some_and(|key| key == "k0")));

        let running = t.bus.consumer(GROUP).on_raw(topic, probe.accepting()).start().await?;
        ensure!(probe.count(messages.len()).await?.iter().all(|call| call.attempt == 1));
        t.finish(running).await?;
        probe.check_once_each(&messages)?;
        if topic.is_ordered() {
            probe.check_key_order()?;
        }
    }
    Ok(())
}

async fn the_status_has_true_figures_or_none(t: Fixture) -> Result<()> {
    for topic in [&JOBS, &ORDERS] {
        let (consumer, probe) = (t.group(topic, topic.name()).await?, t.probe());
        let status = async || t.bus.group_status(topic.name(), topic.name()).await;
        let (before, slack) = (SystemTime::now(), Duration::from_secs(1));
        t.publish(topic, &[keyed("k", "oldest")]).await?;
        let between = SystemTime::now();
        sleep(2 * slack).await;
        t.publish(topic, &[keyed("other", "newer")]).await?;
        let waiting = status().await?;
        let is_true = |time| (before - slack..between + slack).contains(&time);
        ensure!(waiting.oldest.is_none_or(is_true), "{waiting:?} after {before:?}");
        ensure!(matches!(waiting.instances, None | Some(0)), "{waiting:?}");
        ensure!(waiting.oldest.is_some() || !t.target.tells_age, "{waiting:?}");
        ensure!(waiting.instances.is_some() || !t.target.tells_instances, "{waiting:?}");

        let second = t.connect("").await?.consumer(topic.name());
        let first = consumer.on_raw(topic, probe.accepting()).start().await?;
        let second = second.on_raw(topic, probe.accepting()).start().await?;
        let shows = async |instances| {
            let now = status().await?;
            // RabbitMQ does not count the instances that stand by for an ordered queue.
            let may_not_tell = !t.target.tells_instances || topic.is_ordered();
            let is_right = now.instances.map_or(may_not_tell, |it| it == instances);
            Ok((now.oldest.is_none() && is_right).then_some(()))
        };
        t.eventually("two instances and no oldest message", async || shows(2).await).await?;
        tokio::try_join!(first.stop(), second.stop())?;
        t.eventually("no instance", async || shows(0).await).await?;
    }
    Ok(())
}

async fn a_paused_group_handles_nothing_until_it_is_resumed(t: Fixture) -> Result<()> {
    t.adapter().await?.records(JOBS.name(), GROUP).ok_or(NO_RECORDS)?;
    let (probe, other, operator) = (t.probe(), t.probe(), t.connect("").await?);
    drop(t.group(&ORDERS, GROUP).await?);
    let start = async |consumer: ferrybus::Consumer| {
        consumer.on_raw(&JOBS, probe.accepting()).on_raw(&ORDERS, probe.accepting()).start().await
    };
    let first = start(t.group(&JOBS, GROUP).await?).await?;
    let bystander = t.group(&JOBS, "other").await?.on_raw(&JOBS, other.accepting()).start().await?;
    ensure!(
        operator.pause_group("jobs", GROUP).await? && !operator.pause_group("jobs", GROUP).await?
    );
    ensure_eq!(operator.group_status("jobs", GROUP).await?.is_paused, Some(true));
    t.complaint(&t.bus, "an operator paused").await?;

    let messages = [keyed("k", "job"), keyed("k", "order")];
    t.publish(&JOBS, &messages[..1]).await?;
    t.publish(&ORDERS, &messages[1..]).await?;
    let second = start(operator.consumer(GROUP)).await?;
    // The program's own `resume` does not end an operator's pause.
    first.pause();
    first.resume();
    other.count(1).await?;
    sleep(millis(1500)).await;
    ensure_eq!(probe.texts(), [""; 0]);

    ensure!(operator.resume_group("jobs", GROUP).await?);
    probe.distinct(2).await?;
    tokio::try_join!(first.stop(), second.stop(), bystander.stop())?;
    Ok(())
}

async fn a_log_is_rewound_and_a_queue_refuses(t: Fixture) -> Result<()> {
    let rewind = async |time| t.bus.rewind("orders", GROUP, time).await;
    if !t.bus.capabilities().retains_history {
        drop(t.group(&ORDERS, GROUP).await?);
        ensure_eq!(kind_of(rewind(SystemTime::now()).await), Some(ErrorKind::Unsupported));
        return Ok(());
    }
    // Some brokers keep times only to the second.
    let a_moment = async || {
        sleep(millis(1100)).await;
        let now = SystemTime::now();
        sleep(millis(1100)).await;
        now
    };
    handle(&t, &ORDERS, &[keyed("k0", "early"), keyed("k1", "early too")]).await?;
    // What had finished before the time stays finished.
    let (time, waiting, probe) = (a_moment().await, [keyed("k0", "waiting")], t.probe());
    t.publish(&ORDERS, &waiting).await?;
    rewind(time).await?;
    let running = t.bus.consumer(GROUP).on_raw(&ORDERS, probe.accepting()).start().await?;
    probe.text("waiting").await?;
    running.stop().await?;
    probe.check_once_each(&waiting)?;

    let (time, mut messages) = (a_moment().await, numbered(3, 2));
    handle(&t, &ORDERS, &messages).await?;
    rewind(time).await?;
    let later = a_moment().await;
    messages.push(keyed("k0", "k0:2"));
    t.publish(&ORDERS, &messages[6..]).await?;
    rewind(later).await?;

    let probe = t.probe();
    let running = t.bus.consumer(GROUP).on_raw(&ORDERS, probe.accepting()).start().await?;
    probe.distinct(messages.len()).await?;
    ensure_eq!(kind_of(rewind(time).await), Some(ErrorKind::Conflict));
    t.finish(running).await?;
    probe.check_once_each(&messages).and(probe.check_key_order())
}
