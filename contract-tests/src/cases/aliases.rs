//! Resources that someone else made, under names of their own.

use super::prelude::*;

cases!("aliases":
    an_aliased_topic_is_shared_with_its_owner,
    dead_letters_follow_an_alias_where_they_have_a_queue,
    deleting_leaves_aliased_resources_alone,
);

const THEIRS: Topic = Topic::unordered("theirs").with_partitions(1);
const OWNERS: &str = "owners";

/// A bus on which `JOBS` is their topic, and, if asked, our dead letters are theirs.
async fn guest(t: &Fixture, shares_dead_letters: bool) -> Result<ferrybus::Bus> {
    let name = format!("{}--theirs", t.namespace());
    let dead = |role| format!("&alias=jobs--{GROUP}--{role}:{name}--{OWNERS}--{role}");
    let dead =
        if shares_dead_letters { dead("dead") + &dead("kinesis-dead") } else { String::new() };
    let bus = t.connect(&format!("alias=jobs:{name}{dead}")).await?;
    bus.provision(&JOBS, GROUP).await?;
    Ok(bus)
}

async fn an_aliased_topic_is_shared_with_its_owner(t: Fixture) -> Result<()> {
    let (theirs, ours) = (t.probe(), t.probe());
    let _owners =
        t.group(&THEIRS, OWNERS).await?.on_raw(&THEIRS, theirs.accepting()).start().await?;
    let bus = guest(&t, false).await?;
    let running = bus.consumer(GROUP).on_raw(&JOBS, ours.accepting()).start().await?;
    bus.publish_message(&JOBS, Message::new("from us")).await?;
    t.publish(&THEIRS, &[Message::new("from them")]).await?;
    tokio::try_join!(theirs.distinct(2), ours.distinct(2))?;
    running.stop().await?;
    Ok(bus.delete_group(&JOBS, GROUP).await?)
}

async fn dead_letters_follow_an_alias_where_they_have_a_queue(t: Fixture) -> Result<()> {
    let plan = t.bus.provision_plan(&THEIRS, OWNERS).await?;
    let has_queue = plan.iter().any(|resource| resource.name().ends_with("dead"));
    drop(t.group(&THEIRS, OWNERS).await?);
    let (bus, probe) = (guest(&t, true).await?, t.probe());
    let running = bus.consumer(GROUP).on_raw(&JOBS, probe.deciding(refuse)).start().await?;
    bus.publish_message(&JOBS, Message::new("refused")).await?;
    let letters = t.dead_letters(&THEIRS, if has_queue { OWNERS } else { GROUP }, 1).await?;
    ensure_eq!(letters[0].failure().group(), GROUP);
    running.stop().await?;
    Ok(bus.delete_group(&JOBS, GROUP).await?)
}

async fn deleting_leaves_aliased_resources_alone(t: Fixture) -> Result<()> {
    let owners = t.group(&THEIRS, OWNERS).await?.on_raw(&THEIRS, t.probe().deciding(refuse));
    t.publish(&THEIRS, &[Message::new("before")]).await?;
    owners.run_until(t.dead_letters(&THEIRS, OWNERS, 1)).await?;

    let ours = guest(&t, true).await?;
    ours.delete_group(&JOBS, GROUP).await?;
    ours.delete_topic(&JOBS).await?;

    let owners = t.connect("provision=false").await?;
    owners.publish_message(&THEIRS, Message::new("after")).await?;
    ensure_eq!(owners.dead_letters(THEIRS.name(), OWNERS).list().await?.len(), 1);
    Ok(())
}
