//! At least once, for each group.

use super::prelude::*;

cases!("delivery":
    every_group_gets_every_message,
    instances_share_an_unordered_topic,
    instances_share_an_ordered_topic,
    handled_messages_do_not_come_again,
    max_messages_leaves_the_rest_for_the_next_run,
    a_position_tells_equal_messages_apart_and_survives_a_return,
    counts_follow_the_backlog_and_the_dead_letters,
);

async fn every_group_gets_every_message(t: Fixture) -> Result<()> {
    let (probes, messages) = ([t.probe(), t.probe()], numbered(5, 10));
    let first =
        t.group(&ORDERS, "first").await?.on_raw(&ORDERS, probes[0].accepting()).start().await?;
    let second =
        t.group(&ORDERS, "second").await?.on_raw(&ORDERS, probes[1].accepting()).start().await?;
    t.publish(&ORDERS, &messages).await?;
    for (probe, running) in probes.iter().zip([first, second]) {
        probe.distinct(messages.len()).await?;
        t.finish(running).await?;
        probe.check_once_each(&messages)?;
    }
    Ok(())
}

/// Publishes rounds of fresh keys until each of two instances has had its part of one round.
async fn share(t: &Fixture, topic: &Topic) -> Result<Probe> {
    let (all, each) = (t.probe(), [t.probe(), t.probe()]);
    let mut instances = Vec::new();
    for probe in each.clone() {
        let work = move |sighting| {
            probe.push(sighting);
            async {
                sleep(millis(5)).await;
                Ok(())
            }
        };
        instances.push(
            t.group(topic, GROUP)
                .await?
                .concurrency(2)
                .prefetch(8)
                .on_raw(topic, all.completing(work))
                .start()
                .await?,
        );
    }
    let mut rounds = 0;
    let round = async || {
        let start = format!("r{rounds}k");
        let messages = (0..3).flat_map(|n| (0..20).map(move |key| (key, n)));
        let messages: Vec<_> = messages
            .map(|(key, n)| keyed(&format!("{start}{key}"), &format!("{start}{key}:{n}")))
            .collect();
        t.publish(topic, &messages).await?;
        rounds += 1;
        all.distinct(rounds * messages.len()).await?;
        Ok(each
            .iter()
            .all(|probe| probe.texts().iter().any(|text| text.starts_with(&start)))
            .then_some(()))
    };
    t.eventually("both instances to work", round).await?;
    Ok(all)
}

async fn instances_share_an_unordered_topic(t: Fixture) -> Result<()> {
    share(&t, &JOBS).await.map(drop)
}

async fn instances_share_an_ordered_topic(t: Fixture) -> Result<()> {
    share(&t, &ORDERS).await?.check_key_order()
}

async fn handled_messages_do_not_come_again(t: Fixture) -> Result<()> {
    let (probe, messages) = (t.probe(), numbered(4, 10));
    for (round, part) in messages.chunks(20).enumerate() {
        let running = t.group(&JOBS, GROUP).await?.on_raw(&JOBS, probe.accepting()).start().await?;
        t.publish(&JOBS, part).await?;
        probe.distinct(20 * (round + 1)).await?;
        if round == 0 { running.stop().await? } else { t.finish(running).await? }
    }
    probe.check_once_each(&messages)
}

async fn max_messages_leaves_the_rest_for_the_next_run(t: Fixture) -> Result<()> {
    let (consumer, probe, messages) = (t.group(&ORDERS, GROUP).await?, t.probe(), numbered(4, 10));
    t.publish(&ORDERS, &messages).await?;
    let limited =
        consumer.max_messages(7).on_raw(&ORDERS, probe.accepting()).run_until(sleep(NEVER));
    t.within("the consumer to stop", limited).await??;
    ensure_eq!(probe.seen().len(), 7);
    let running = t.bus.consumer(GROUP).on_raw(&ORDERS, probe.accepting()).start().await?;
    probe.distinct(messages.len()).await?;
    t.finish(running).await?;
    probe.check_key_order()?;
    probe.check_once_each(&messages)
}

async fn a_position_tells_equal_messages_apart_and_survives_a_return(t: Fixture) -> Result<()> {
    drop(t.group(&JOBS, GROUP).await?);
    t.publish(&JOBS, &vec![Message::new("twin").with_id("same"); 2]).await?;
    let mut rounds = Vec::new();
    for _ in 0..2 {
        let probe = t.probe();
        let hold = async |_: Message, cx: Context<Probe>| {
            cx.state().push(Sighting::new(&Message::new(format!("{:?}", cx.position())), 0));
            sleep(NEVER).await;
            Ok(())
        };
        let consumer = t.bus.consumer(GROUP).state(probe.clone()).shutdown_timeout(millis(1));
        consumer.on_raw(&JOBS, hold).run_until(probe.count(2)).await?;
        rounds.push(std::collections::BTreeSet::from_iter(probe.texts()));
    }
    if rounds[0].contains("None") {
        return Err(
            Needs("Delivery::position", "the broker gives a message no lasting position").into()
        );
    }
    ensure_eq!((rounds[0].len(), &rounds[0]), (2, &rounds[1]));
    Ok(())
}

async fn counts_follow_the_backlog_and_the_dead_letters(t: Fixture) -> Result<()> {
    let service = t.group(&JOBS, GROUP).await?.on_raw(&JOBS, t.probe().deciding(refuse));
    if t.bus().counts(JOBS.name(), GROUP).await?.backlog.is_none() {
        return Err(Needs("Adapter::counts", "the broker does not count a group's messages").into());
    }
    let reaches = async |backlog, dead| {
        let counts = async || {
            let counts = t.bus().counts(JOBS.name(), GROUP).await?;
            Ok((counts == ferrybus::Counts::new(backlog, dead)).then_some(()))
        };
        t.eventually(&format!("a backlog of {backlog}, and {dead} dead letters"), counts).await
    };
    t.publish(&JOBS, &numbered(1, 5)).await?;
    reaches(5, 0).await?;
    let running = service.start().await?;
    t.dead_letters(&JOBS, GROUP, 5).await?;
    t.finish(running).await?;
    reaches(0, 5).await?;
    ensure_eq!(kind_of(t.bus().counts(JOBS.name(), "nobody").await), Some(ErrorKind::NotFound));
    Ok(())
}
