//! Names and limits are checked first.

use ferrybus::Order;

use super::prelude::*;

cases!("limits":
    similar_names_stay_apart,
    the_longest_names_work,
    namespaces_stay_apart,
    an_illegal_name_is_refused,
    an_oversized_message_is_refused_with_the_limit,
    an_ordering_mismatch_is_refused,
    with_provisioning_off_nothing_is_created,
    a_dry_run_lists_what_is_missing_and_creates_nothing,
    provisioning_at_once_from_several_places_is_safe,
    provisioning_again_keeps_what_is_stored,
    deleting_removes_the_dead_letters_and_the_topic,
    a_setting_that_cannot_work_is_refused_at_the_start,
    an_unknown_url_option_is_refused,
);

/// Checks that each group gets its own topic's message, and no other.
async fn check_apart(t: &Fixture, pairs: &[(&str, &str)]) -> Result<()> {
    let mut consumers = Vec::new();
    for (name, group) in pairs {
        let (topic, probe) = (Topic::new(*name, Order::PerKey).with_partitions(1), t.probe());
        let running =
            t.group(&topic, group).await?.on_raw(&topic, probe.deciding(refuse)).start().await?;
        consumers.push((topic, group, probe, running));
    }
    for (topic, ..) in &consumers {
        t.publish(topic, &[keyed("a", topic.name())]).await?;
    }
    for (topic, group, probe, running) in consumers {
        probe.count(1).await?;
        t.finish(running).await?;
        ensure_eq!(
            (probe.texts(), t.dead_letters(&topic, group, 1).await?.len()),
            (vec![topic.name().to_owned()], 1)
        );
    }
    Ok(())
}

async fn similar_names_stay_apart(t: Fixture) -> Result<()> {
    check_apart(&t, &[("a-b", "c"), ("a", "b-c"), ("a.b", "c"), ("A", "b.c")]).await
}

async fn the_longest_names_work(t: Fixture) -> Result<()> {
    let long = |last: char| format!("{}{last}", "9".repeat(63));
    check_apart(&t, &[(&long('a'), &long('g')), (&long('b'), &long('g'))]).await
}

async fn namespaces_stay_apart(t: Fixture) -> Result<()> {
    let elsewhere = Fixture::new(t.target.clone()).await?;
    let pairs = [("orders", GROUP)];
    let (here, there) = tokio::join!(check_apart(&t, &pairs), check_apart(&elsewhere, &pairs));
    here.and(there).and(elsewhere.clean_up().await)
}

async fn an_illegal_name_is_refused(t: Fixture) -> Result<()> {
    for name in ["", "a b", "a--b", "../x", "é", &"x".repeat(300)] {
        let topic = Topic::new(name, Order::None);
        let results = [
            kind_of(t.bus.publish_message(&topic, Message::new("x")).await),
            kind_of(t.bus.provision(&JOBS, name).await),
            kind_of(t.bus.consumer(GROUP).on_raw(&topic, t.probe().accepting()).start().await),
            kind_of(t.bus.dead_letters("jobs", name).list().await),
        ];
        ensure_eq!(results, [Some(ErrorKind::Config); 4]);
    }
    for header in ["", "a\0b", "ferrybus-failure", &"x".repeat(256)] {
        let result = t.bus.publish_message(&JOBS, Message::new("x").with_header(header, "v")).await;
        ensure_eq!(kind_of(result), Some(ErrorKind::InvalidMessage));
    }
    Ok(())
}

async fn an_oversized_message_is_refused_with_the_limit(t: Fixture) -> Result<()> {
    drop(t.group(&JOBS, GROUP).await?);
    let (body, headers) =
        (t.bus.capabilities().max_message_bytes, t.bus.capabilities().max_header_bytes);
    for (message, limit) in [
        (Message::new(vec![0; body]), body),
        (Message::new("x").with_header("h", vec![0; headers]), headers),
    ] {
        let error = t.bus.publish_message(&JOBS, message).await.err().context("it was accepted")?;
        ensure!(
            error.kind() == ErrorKind::TooLarge && error.to_string().contains(&limit.to_string()),
            "{error:?}"
        );
    }
    t.publish(&JOBS, &[Message::new("the next one is fine")]).await
}

async fn an_ordering_mismatch_is_refused(t: Fixture) -> Result<()> {
    for (topic, wrong) in [(ORDERS, Topic::unordered("orders")), (JOBS, Topic::ordered("jobs"))] {
        drop(t.group(&topic, GROUP).await?);
        for bus in [t.connect("").await?, t.connect("provision=false").await?] {
            let published = bus.publish_message(&wrong, keyed("a", "x")).await;
            let started = bus.consumer(GROUP).on_raw(&wrong, t.probe().accepting()).start().await;
            ensure_eq!([kind_of(published), kind_of(started)], [Some(ErrorKind::OrderMismatch); 2]);
        }
        t.publish(&topic, &[keyed("a", "the right ordering still works")]).await?;
    }
    Ok(())
}

async fn with_provisioning_off_nothing_is_created(t: Fixture) -> Result<()> {
    let (bus, probe) = (t.connect("provision=false").await?, t.probe());
    let start = async |group| {
        bus.consumer(group)
            .retry(QUICK)
            .on_raw(&JOBS, probe.deciding(|_| fail_if(true)))
            .start()
            .await
    };
    for _ in 0..2 {
        ensure_eq!(
            kind_of(bus.publish_message(&JOBS, Message::new("x")).await),
            Some(ErrorKind::NotFound)
        );
        ensure_eq!(kind_of(start(GROUP).await), Some(ErrorKind::NotFound));
    }
    drop(t.group(&JOBS, GROUP).await?);
    ensure_eq!(
        [kind_of(start("other").await), kind_of(bus.dead_letters("jobs", "other").list().await)],
        [Some(ErrorKind::NotFound); 2]
    );
    let _running = start(GROUP).await?;
    bus.publish_message(&JOBS, Message::new("x")).await?;
    ensure_eq!(t.dead_letters(&JOBS, GROUP, 1).await?[0].failure().attempts(), 3);
    Ok(())
}

async fn a_dry_run_lists_what_is_missing_and_creates_nothing(t: Fixture) -> Result<()> {
    for topic in [&JOBS, &ORDERS] {
        let everything = t.bus.provision_plan(topic, GROUP).await?;
        ensure_eq!(t.bus.provision_plan(topic, GROUP).await?, everything);
        drop(t.group(topic, "other").await?);
        let group_alone = t.bus.provision_plan(topic, GROUP).await?;
        ensure!(
            (1..everything.len()).contains(&group_alone.len())
                && group_alone.iter().all(|resource| everything.contains(resource)),
            "{group_alone:?} is no part of {everything:?}"
        );
        drop(t.group(topic, GROUP).await?);
        ensure_eq!(t.bus.provision_plan(topic, GROUP).await?.len(), 0);
    }
    let mismatch = t.bus.provision_plan(&Topic::ordered("jobs"), GROUP).await;
    ensure_eq!(kind_of(mismatch), Some(ErrorKind::OrderMismatch));
    Ok(())
}

async fn provisioning_at_once_from_several_places_is_safe(t: Fixture) -> Result<()> {
    t.adopt(&ORDERS, GROUP);
    let buses = [t.connect("").await?, t.connect("").await?, t.connect("").await?];
    futures_util::future::try_join_all(
        buses.iter().map(async |bus| bus.provision(&ORDERS, GROUP).await),
    )
    .await?;
    // A later declaration with other settings finds the topic as it is.
    let (resized, probe, messages) = (ORDERS.with_partitions(2), t.probe(), numbered(20, 1));
    let running = buses[0].consumer(GROUP).on_raw(&resized, probe.accepting()).start().await?;
    t.publish(&ORDERS, &messages).await?;
    probe.distinct(messages.len()).await?;
    t.finish(running).await?;
    probe.check_once_each(&messages)
}

async fn a_setting_that_cannot_work_is_refused_at_the_start(t: Fixture) -> Result<()> {
    let consumer = || t.bus.consumer(GROUP).on_raw(&JOBS, t.probe().accepting());
    let mut wrong = vec![
        t.bus.consumer(GROUP),
        consumer().on_raw(&JOBS, t.probe().accepting()),
        consumer().concurrency(0),
        consumer().prefetch(0),
        consumer().retry(QUICK.attempts(0)),
        consumer().prefetch(10).on_raw_batch(&ORDERS, 11, millis(1), async |batch| batch.all_ok()),
    ];
    wrong.extend(t.bus.capabilities().max_hold.map(|ceiling| consumer().handler_timeout(ceiling)));
    for consumer in wrong {
        ensure_eq!(kind_of(consumer.start().await), Some(ErrorKind::Config));
    }
    Ok(())
}

async fn an_unknown_url_option_is_refused(t: Fixture) -> Result<()> {
    let error = t.connect("no_such_option=1").await.err().context("it was accepted")?;
    ensure!(error.to_string().contains("no_such_option"), "{error}");
    Ok(())
}

async fn provisioning_again_keeps_what_is_stored(t: Fixture) -> Result<()> {
    let probe = t.probe();
    drop(t.group(&JOBS, GROUP).await?);
    t.publish(&JOBS, &[Message::new("kept")]).await?;
    let _running =
        t.connect("").await?.consumer(GROUP).on_raw(&JOBS, probe.accepting()).start().await?;
    probe.text("kept").await.map(drop)
}

async fn deleting_removes_the_dead_letters_and_the_topic(t: Fixture) -> Result<()> {
    drop(t.group(&JOBS, GROUP).await?);
    t.put(&JOBS, &[crate::fixture::dead_letter(&JOBS, Message::new("old"))]).await?;
    for _ in 0..2 {
        t.bus.delete_group(&JOBS, GROUP).await?;
    }
    t.eventually("the group", async || Ok(t.bus.provision(&JOBS, GROUP).await.ok())).await?;
    ensure_eq!(t.dead_letters(&JOBS, GROUP, 0).await?.len(), 0);
    t.bus.delete_group(&JOBS, GROUP).await?;
    t.bus.delete_topic(&JOBS).await?;
    let is_gone = async || {
        let (adapter, verify) = (t.adapter().await?, ferrybus::adapter::Provision::Verify);
        Ok((kind_of(adapter.provision_topic(&JOBS, verify).await) == Some(ErrorKind::NotFound))
            .then_some(()))
    };
    t.eventually("the topic to be gone", is_gone).await
}
