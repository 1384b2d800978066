//! Every running instance gets each message, and leaves nothing behind.

use ferrybus::{Bus, Consumer, Gap};
use futures_util::future::try_join_all;

use super::prelude::*;
use crate::child::{Child, Reports, Script};
use crate::proxy::Network;

cases!("broadcast":
    every_instance_gets_each_message_from_its_start_on,
    a_broadcast_does_not_see_the_replay_of_a_group,
    a_stopped_instance_leaves_nothing_behind,
    a_hundred_killed_instances_leave_nothing_behind => Patient,
    what_an_outage_hides_is_told_as_a_gap => OtherBrokers,
);

/// A broadcast consumer that notes its messages, and each gap as the text `gap`.
fn watcher(bus: &Bus, topic: &Topic, probe: &Probe) -> Consumer {
    let gaps = probe.clone();
    let note = async move |_: Gap| {
        gaps.push(Sighting::new(&Message::new("gap"), 0));
        Ok(())
    };
    bus.consumer("cache").broadcast().on_raw(topic, probe.accepting()).on_gap(note)
}

async fn every_instance_gets_each_message_from_its_start_on(t: Fixture) -> Result<()> {
    t.has_listeners()?;
    for topic in [&ORDERS, &JOBS] {
        let (grouped, probes, messages) = (t.probe(), [t.probe(), t.probe()], numbered(5, 6));
        // The group starts last, so that the broker still has the early message.
        let group = t.group(topic, GROUP).await?.on_raw(topic, grouped.accepting());
        t.publish(topic, &[keyed("early", "early:0")]).await?;
        let other = t.connect("").await?;
        let first = watcher(t.bus(), topic, &probes[0]).start().await?;
        let second = watcher(&other, topic, &probes[1]).start().await?;
        let group = group.start().await?;
        t.publish(topic, &messages).await?;
        try_join_all(probes.iter().map(|probe| probe.count(messages.len()))).await?;
        grouped.count(1 + messages.len()).await?;
        tokio::try_join!(t.finish(first), t.finish(second), t.finish(group))?;
        for probe in &probes {
            probe.check_once_each(&messages)?;
            if topic.is_ordered() {
                probe.check_key_order()?;
            }
        }
        other.close().await;
    }
    Ok(())
}

async fn a_broadcast_does_not_see_the_replay_of_a_group(t: Fixture) -> Result<()> {
    t.has_listeners()?;
    let (grouped, probe) = (t.probe(), t.probe());
    let calls = grouped.clone();
    let once =
        grouped.deciding(move |it| if calls.seen().len() == 1 { refuse(it) } else { Ok(()) });
    let group = t.group(&ORDERS, GROUP).await?.on_raw(&ORDERS, once).start().await?;
    let watching = watcher(t.bus(), &ORDERS, &probe).start().await?;
    let messages = numbered(1, 2);
    t.publish(&ORDERS, &messages[..1]).await?;
    t.dead_letters(&ORDERS, GROUP, 1).await?;
    t.bus().dead_letters(ORDERS.name(), GROUP).replay(&Filter::all()).await?;
    grouped.count(2).await?;
    t.publish(&ORDERS, &messages[1..]).await?;
    probe.text("k0:1").await?;
    tokio::try_join!(t.finish(watching), t.finish(group))?;
    probe.check_once_each(&messages)
}

/// Whether a message would now go nowhere. A log cannot show that, and its listeners make nothing.
async fn is_deserted(t: &Fixture) -> Result<bool> {
    // A bus remembers for a while that a topic has a group.
    let bus = t.connect("").await?;
    let refusal = kind_of(bus.publish_message(&JOBS, Message::new("anyone?")).await);
    let groups = bus.groups().await?;
    bus.close().await;
    ensure!(groups.is_empty(), "a temporary subscription is listed as a group: {groups:?}");
    Ok(refusal == Some(ErrorKind::NoGroup) || bus.capabilities().retains_history)
}

async fn a_stopped_instance_leaves_nothing_behind(t: Fixture) -> Result<()> {
    t.has_listeners()?;
    t.adopt_topic(&JOBS);
    let probe = t.probe();
    let watching = watcher(t.bus(), &JOBS, &probe).start().await?;
    t.publish(&JOBS, &[Message::new("heard")]).await?;
    probe.text("heard").await?;
    ensure!(t.bus().groups().await?.is_empty(), "it is listed as a group");
    watching.stop().await?;
    ensure!(is_deserted(&t).await?, "the topic still has a subscriber");
    Ok(())
}

async fn a_hundred_killed_instances_leave_nothing_behind(t: Fixture) -> Result<()> {
    const WAVE: usize = 10;
    t.has_listeners()?;
    t.adopt_topic(&JOBS);
    t.bus().provision_topic(&JOBS).await?;
    let (reports, script) = (Reports::new(&t), Script { broadcast: true, ..Script::default() });
    for started in (WAVE..=100).step_by(WAVE) {
        let start = |_| Child::start(&t, &t.target.hasty_options, script.clone(), &reports);
        let children = try_join_all((0..WAVE).map(start)).await?;
        reports.ready.count(started).await?;
        if started == 100 {
            t.publish(&JOBS, &[Message::new("heard")]).await?;
            reports.done.count(WAVE).await?;
        }
        try_join_all(children.into_iter().map(Child::kill)).await?;
    }
    t.eventually("the last subscription to go", async || {
        sleep(millis(500)).await;
        Ok(is_deserted(&t).await?.then_some(()))
    })
    .await
}

async fn what_an_outage_hides_is_told_as_a_gap(t: Fixture) -> Result<()> {
    t.has_listeners()?;
    let ((proxy, url), probe) = (t.proxy("").await?, t.probe());
    let (bus, topic) = (Bus::new(t.open(&url).await?), JOBS.allow_no_group());
    t.adopt_topic(&topic);
    let watching = watcher(&bus, &topic, &probe).start().await?;
    t.publish(&topic, &[Message::new("before")]).await?;
    probe.text("before").await?;
    proxy.set(Network::Cut);
    sleep(millis(200)).await;
    t.publish(&topic, &[Message::new("during")]).await?;
    proxy.set(Network::Open);
    probe.until("the message, or word of a gap", |seen| seen.len() > 1).await?;
    // Whoever hears of a gap reloads, and must miss nothing from then on.
    t.publish(&topic, &[Message::new("after")]).await?;
    probe.text("after").await?;
    let is_told = |it: &Sighting| it.text == "during" || it.text == "gap";
    probe.until("the message, or word of a gap", |seen| seen.iter().any(is_told)).await?;
    Ok(watching.stop().await?)
}
