//! Bindings, and the rights that using them takes.

use std::time::Duration;

use anyhow::{Result, ensure};
use ferrybus::{Filter, Message, RetryPolicy};
use ferrybus_contract_tests::{Fixture, JOBS, ORDERS};
use lapin::ExchangeKind;

use super::tampering::{Tamperer, find};
use super::{channel, ready_count, send};

crate::native_cases!(
    a_consumer_never_widens_the_bindings_that_were_provisioned,
    a_group_binds_again_when_its_exchange_is_recreated,
    a_broadcast_waits_for_the_owner_of_a_deleted_exchange,
    a_lost_binding_is_reported_where_provisioning_is_off,
    the_least_rights_suffice_where_a_passive_declare_needs_one,
);

async fn a_consumer_never_widens_the_bindings_that_were_provisioned(t: Fixture) -> Result<()> {
    t.adopt(&JOBS, "workers");
    t.connect("binding=jobs:eu.*").await?.provision(&JOBS, "workers").await?;
    let (channel, name) = (channel(&t).await?, format!("{}--jobs", t.namespace()));
    for options in ["provision=false", "provision=false&binding=jobs:us.*", ""] {
        let consumer = t.connect(options).await?.consumer("workers");
        t.finish(consumer.on_raw(&JOBS, t.probe().accepting()).start().await?).await?;
    }
    for key in ["eu.placed", "us.placed"] {
        send(&channel, &name, key, key, Default::default()).await?;
    }
    ensure!(ready_count(&channel, &format!("{name}--workers--main")).await? == 1);
    Ok(())
}

async fn a_broadcast_waits_for_the_owner_of_a_deleted_exchange(t: Fixture) -> Result<()> {
    let (channel, name, probe) = (channel(&t).await?, format!("logs.{}", t.namespace()), t.probe());
    let declare = || {
        let (options, arguments) = Default::default();
        channel.exchange_declare(name.as_str().into(), ExchangeKind::Topic, options, arguments)
    };
    declare().await?;
    let bus = t.connect(&format!("alias=jobs:{name}")).await?;
    let running =
        bus.consumer("cache").broadcast().on_raw(&JOBS, probe.accepting()).start().await?;
    channel.exchange_delete(name.as_str().into(), Default::default()).await?;
    t.complaint(&bus, "provision it").await?;
    // This would fail if the exchange had been made again as a fanout.
    declare().await?;
    t.complaint(&bus, "may have missed").await?;
    send(&channel, &name, "info", "later", Default::default()).await?;
    probe.text("later").await?;
    running.stop().await?;
    Ok(channel.exchange_delete(name.as_str().into(), Default::default()).await?)
}

/// Deletes the exchange under a running group, and has another group create it again.
async fn recreate_exchange(t: &Fixture, options: &str) -> Result<()> {
    drop(t.group(&JOBS, "workers").await?);
    let (bus, probe) = (t.connect(options).await?, t.probe());
    let start = || bus.consumer("workers").on_raw(&JOBS, probe.accepting()).start();
    let mut running = start().await?;
    t.within("the consumer to join", running.ready()).await?;
    let name = format!("{}--jobs", t.namespace());
    channel(t).await?.exchange_delete(name.into(), Default::default()).await?;
    drop(t.group(&JOBS, "other").await?);
    if !options.is_empty() {
        t.complaint(&bus, "ferrybus provision").await?;
        // A restart must not hide it.
        running.stop().await?;
        running = start().await?;
        t.complaint(&bus, "ferrybus provision").await?;
        t.bus().provision(&JOBS, "workers").await?;
    }
    t.complaint(&bus, "the group missed").await?;
    t.publish(&JOBS, &[Message::new("later")]).await?;
    probe.text("later").await?;
    Ok(running.stop().await?)
}

async fn a_group_binds_again_when_its_exchange_is_recreated(t: Fixture) -> Result<()> {
    recreate_exchange(&t, "").await
}

async fn a_lost_binding_is_reported_where_provisioning_is_off(t: Fixture) -> Result<()> {
    recreate_exchange(&t, "provision=false").await
}

/// From 4.2.7 on, a passive declare is refused unless the user has some right to that name. The
/// proxy makes those of this user active, which this server refuses in the same way.
async fn the_least_rights_suffice_where_a_passive_declare_needs_one(t: Fixture) -> Result<()> {
    let demand_a_right = |frame: &mut [u8]| {
        let is_declare = frame[0] == 1 && matches!(frame[7..11], [0, 40 | 50, 0, 10]);
        if is_declare && !["--workers--", "-exchange"].iter().any(|part| has_right(frame, part)) {
            let mut at = 14 + usize::from(frame[13]);
            if frame[8] == 40 {
                at += 1 + usize::from(frame[at]);
            }
            frame[at] &= !1;
        }
    };
    fn has_right(frame: &[u8], part: &str) -> bool {
        let name = &frame[14..14 + usize::from(frame[13])];
        find(name, part).is_some_and(|_| part.ends_with('-') || name.ends_with(part.as_bytes()))
    }
    let proxy = Tamperer::start(&t.url("provision=false"), demand_a_right, |_| ()).await?;
    let bus = ferrybus::connect(&proxy.url.replace("guest:guest", "limited:limited")).await?;
    for topic in [JOBS, ORDERS] {
        drop(t.group(&topic, "workers").await?);
        let (probe, policy) =
            (t.probe(), RetryPolicy::new().attempts(2).backoff(Duration::from_millis(20)));
        let consumer = bus.consumer("workers").retry(policy);
        let running = consumer.on_raw(&topic, probe.deciding(|_| Err("no".into()))).start().await?;
        t.publish(&topic, &[Message::new("job").with_key("k")]).await?;
        t.dead_letters(&topic, "workers", 1).await?;
        ensure!(bus.dead_letters(topic.name(), "workers").replay(&Filter::all()).await? == 1);
        probe.count(4).await?;
        let health = bus.health().await;
        ensure!(health.is_healthy(), "{health}");
        running.stop().await?;
    }
    Ok(())
}
