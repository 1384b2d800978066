//! Instances of one group that run different code, as during a rolling deploy.

use std::collections::BTreeMap;

use ferrybus::adapter::{GroupRecords, async_trait};
use ferrybus::{Bus, Consumer, Error, IntegrationEvent, Json, RunningConsumer, Unhandled};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::prelude::*;
use crate::intercept::Interceptor;

cases!("deploys":
    a_rolling_deploy_that_adds_a_handler_loses_nothing,
    a_rolling_deploy_that_adds_a_handler_keeps_order,
    a_rolling_deploy_that_adds_a_version_loses_nothing,
    after_a_rollback_a_new_type_is_dead_lettered,
    after_a_rollback_a_new_type_is_dead_lettered_in_order,
    what_a_rollback_dead_lettered_is_replayed_after_the_next_deploy,
    a_retired_type_is_skipped,
    an_instance_starts_only_once_its_types_are_recorded,
    a_new_type_whose_record_is_undone_is_announced_again,
    an_outage_of_the_records_does_not_stop_handled_types,
    an_instance_that_starts_during_an_outage_of_the_records_sees_a_pause,
    without_records_an_unknown_type_is_dead_lettered_unless_skip_was_chosen,
    records_are_shared_by_a_group_and_deleted_with_it,
);

const CHARGE: u8 = 0;
const REFUND: u8 = 1;
const CHARGE_V2: u8 = 2;
/// No instance ever handles it.
const AUDIT: u8 = 3;

/// It holds `KEY:N`.
#[derive(Serialize, Deserialize)]
struct Event<const ORDERED: bool, const KIND: u8>(String);

impl<const ORDERED: bool, const KIND: u8> IntegrationEvent for Event<ORDERED, KIND> {
    const NAME: &'static str = ["charge", "refund", "charge", "audit"][KIND as usize];
    const VERSION: u32 = if KIND == CHARGE_V2 { 2 } else { 1 };
    const TOPIC: &'static Topic = topic(ORDERED);
    type Codec = Json;

    fn key(&self) -> Option<String> {
        self.0.split(':').next().map(str::to_owned)
    }
}

const fn topic(is_ordered: bool) -> &'static Topic {
    const BOTH: [&Topic; 2] = [&JOBS, &ORDERS];
    BOTH[is_ordered as usize]
}

fn event<const ORDERED: bool, const KIND: u8>(text: &str) -> Result<Message> {
    Ok(Message::from_event(&Event::<ORDERED, KIND>(text.to_owned()))?)
}

async fn note<const ORDERED: bool, const KIND: u8>(
    event: Event<ORDERED, KIND>,
    cx: Context<Probe>,
) -> HandlerResult {
    cx.state().push(Sighting::new(&Message::new(event.0), cx.attempt()));
    Ok(())
}

async fn old_release<const ORDERED: bool>(t: &Fixture, probe: &Probe) -> Result<Consumer<Probe>> {
    let has_records = t.adapter().await?.records(topic(ORDERED).name(), GROUP).is_some();
    ensure!(has_records, NO_RECORDS);
    Ok(t.group(topic(ORDERED), GROUP).await?.state(probe.clone()).on(note::<ORDERED, CHARGE>))
}

async fn join(t: &Fixture, consumer: Consumer<Probe>) -> Result<RunningConsumer> {
    let running = consumer.start().await?;
    t.within("the instance to join", running.ready()).await?;
    Ok(running)
}

/// Both releases keep running, and only the new one handles `ADDED`.
async fn deploy<const ORDERED: bool, const ADDED: u8>(t: &Fixture) -> Result<Probe> {
    let probe = t.probe();
    let old = join(t, old_release::<ORDERED>(t, &probe).await?).await?;
    // The old instance has read the records before the new type is in them.
    let before = [event::<ORDERED, AUDIT>("k:x")?, event::<ORDERED, CHARGE>("k:0")?];
    t.publish(topic(ORDERED), &before).await?;
    probe.count(1).await?;
    let new = old_release::<ORDERED>(t, &probe).await?.on(note::<ORDERED, ADDED>);
    let new = join(t, new).await?;
    let mut messages = Vec::new();
    for (number, key) in (0..10).flat_map(|number| (0..20).map(move |key| (number, key))) {
        let build = [event::<ORDERED, CHARGE>, event::<ORDERED, ADDED>][(number + key) % 2];
        messages.push(build(&format!("k{key}:{number}"))?);
    }
    messages.push(event::<ORDERED, AUDIT>("k:x")?);
    t.publish(topic(ORDERED), &messages).await?;
    // By chance, one of 100 can go to the old instance 14 times running, and its waits then add up to a minute.
    drop(
        tokio::time::timeout(3 * t.target.patience, async {
            while probe.distinct(201).await.is_err() {}
        })
        .await,
    );
    let seen = probe.distinct(201).await?;
    ensure!(seen.iter().all(|call| call.attempt == 1), "waiting used up an attempt");
    old.stop().await?;
    t.finish(new).await?;
    ensure_eq!(t.dead_letters(topic(ORDERED), GROUP, 0).await?.len(), 0);
    Ok(probe)
}

async fn a_rolling_deploy_that_adds_a_handler_loses_nothing(t: Fixture) -> Result<()> {
    deploy::<false, REFUND>(&t).await.map(drop)
}

async fn a_rolling_deploy_that_adds_a_handler_keeps_order(t: Fixture) -> Result<()> {
    deploy::<true, REFUND>(&t).await?.check_key_order()
}

async fn a_rolling_deploy_that_adds_a_version_loses_nothing(t: Fixture) -> Result<()> {
    deploy::<true, CHARGE_V2>(&t).await?.check_key_order()
}

/// Leaves the group with a record of refunds, and no instance.
async fn roll_back<const ORDERED: bool>(t: &Fixture, probe: &Probe) -> Result<()> {
    let new = old_release::<ORDERED>(t, probe).await?.on(note::<ORDERED, REFUND>);
    Ok(join(t, new).await?.stop().await?)
}

/// Returns when the charge behind the refund was handled, counted from its publish.
async fn abandon<const ORDERED: bool>(t: &Fixture, timeout: Duration) -> Result<Duration> {
    let probe = t.probe();
    roll_back::<ORDERED>(t, &probe).await?;
    let _old = join(t, old_release::<ORDERED>(t, &probe).await?.unhandled_timeout(timeout)).await?;
    let (messages, start) =
        ([event::<ORDERED, REFUND>("k:0")?, event::<ORDERED, CHARGE>("k:1")?], Instant::now());
    t.publish(topic(ORDERED), &messages).await?;
    let letters = t.dead_letters(topic(ORDERED), GROUP, 1).await?;
    ensure!(start.elapsed() >= timeout, "it waited only {:?}", start.elapsed());
    ensure_eq!(letters[0].failure().kind(), FailureKind::Unhandled);
    ensure_eq!(letters[0].message().body(), messages[0].body());
    Ok(probe.text("k:1").await?.at - start)
}

async fn after_a_rollback_a_new_type_is_dead_lettered(t: Fixture) -> Result<()> {
    abandon::<false>(&t, millis(3000)).await.map(drop)
}

async fn after_a_rollback_a_new_type_is_dead_lettered_in_order(t: Fixture) -> Result<()> {
    let waited = abandon::<true>(&t, millis(3000)).await?;
    ensure!(waited >= millis(3000), "the next message of the key overtook it, after {waited:?}");
    Ok(())
}

async fn what_a_rollback_dead_lettered_is_replayed_after_the_next_deploy(t: Fixture) -> Result<()> {
    let (probe, timeout) = (t.probe(), millis(3000));
    roll_back::<true>(&t, &probe).await?;
    let _old = join(&t, old_release::<true>(&t, &probe).await?.unhandled_timeout(timeout)).await?;
    let refund = |key| event::<true, REFUND>(&format!("k{key}:0"));
    t.publish(&ORDERS, &(0..8).map(refund).collect::<Result<Vec<_>>>()?).await?;
    t.dead_letters(&ORDERS, GROUP, 8).await?;
    // Nobody is known to handle the type now, so this one does not wait.
    t.publish(&ORDERS, &[refund(8)?]).await?;
    let letters = t.dead_letters(&ORDERS, GROUP, 9).await?;
    let last = letters.iter().find(|it| it.message().key().is_some_and(|key| key == "k8"));
    ensure!(last.is_some_and(|it| it.failure().reason().contains("have gone")), "{letters:?}");

    let new = old_release::<true>(&t, &probe).await?.on(note::<true, REFUND>);
    let _new = join(&t, new).await?;
    ensure_eq!(t.bus.dead_letters("orders", GROUP).replay(&Filter::all()).await?, 9);
    probe.distinct(9).await.map(drop)
}

async fn a_retired_type_is_skipped(t: Fixture) -> Result<()> {
    let probe = t.probe();
    roll_back::<true>(&t, &probe).await?;
    let running = join(&t, old_release::<true>(&t, &probe).await?).await?;
    t.publish(&ORDERS, &[event::<true, REFUND>("k:0")?, event::<true, CHARGE>("k:1")?]).await?;
    sleep(millis(1000)).await;
    ensure_eq!(probe.texts().len(), 0);
    ensure!(t.bus.retire_type(&ORDERS, GROUP, "refund").await?);
    probe.text("k:1").await?;
    ensure!(!t.bus.retire_type(&ORDERS, GROUP, "refund").await?);
    t.finish(running).await?;
    ensure_eq!(t.dead_letters(&ORDERS, GROUP, 0).await?.len(), 0);
    Ok(())
}

#[derive(Clone, Copy, PartialEq)]
enum Access {
    Full,
    ReadOnly,
    /// Each write succeeds, and is undone by one that overlaps it.
    Undone,
    Forbidden,
    Down,
}

struct Guard(watch::Receiver<Access>);

struct Guarded(Option<Box<dyn GroupRecords>>, watch::Receiver<Access>);

impl Interceptor for Guard {
    fn records(&self, inner: Option<Box<dyn GroupRecords>>) -> Option<Box<dyn GroupRecords>> {
        Some(Box::new(Guarded(inner, self.0.clone())))
    }
}

impl Guarded {
    fn enter(&self, is_write: bool) -> ferrybus::Result<&dyn GroupRecords> {
        match (*self.1.borrow(), self.0.as_deref()) {
            (Access::Down, _) => Err(Error::new(ErrorKind::Unavailable, "the records are down")),
            (Access::Full | Access::Undone, Some(inner)) => Ok(inner),
            (Access::ReadOnly, Some(inner)) if !is_write => Ok(inner),
            _ => Err(Error::new(ErrorKind::Denied, "not for this user")),
        }
    }
}

#[async_trait]
impl GroupRecords for Guarded {
    async fn read(&self) -> ferrybus::Result<BTreeMap<String, String>> {
        self.enter(false)?.read().await
    }

    async fn write(&self, changes: &BTreeMap<String, Option<String>>) -> ferrybus::Result<()> {
        if matches!(*self.1.borrow(), Access::Undone) {
            return Ok(());
        }
        self.enter(true)?.write(changes).await
    }
}

async fn guarded(t: &Fixture, access: Access) -> Result<(Bus, watch::Sender<Access>)> {
    let (change, access) = watch::channel(access);
    Ok((t.intercepted(Arc::new(Guard(access))).await?, change))
}

async fn an_instance_starts_only_once_its_types_are_recorded(t: Fixture) -> Result<()> {
    let (probe, (bus, access)) = (t.probe(), guarded(&t, Access::ReadOnly).await?);
    let _old = join(&t, old_release::<true>(&t, &probe).await?).await?;
    let start = || bus.consumer(GROUP).state(probe.clone()).on(note::<true, REFUND>).start();
    let refusal = start().await.err().context("it started, and others would drop its messages")?;
    ensure_eq!(refusal.kind(), ErrorKind::Denied);

    access.send(Access::Down)?;
    let recovering = async {
        sleep(millis(1500)).await;
        access.send(Access::Full)
    };
    let (new, _) = tokio::join!(start(), recovering);
    new?.stop().await?;
    ensure!(t.bus.retire_type(&ORDERS, GROUP, "refund").await?, "it started with no record");
    Ok(())
}

async fn a_new_type_whose_record_is_undone_is_announced_again(t: Fixture) -> Result<()> {
    let (probe, (bus, access)) = (t.probe(), guarded(&t, Access::Undone).await?);
    let _old = join(&t, old_release::<true>(&t, &probe).await?).await?;
    let new = bus.consumer(GROUP).state(probe.clone()).on(note::<true, REFUND>).start();
    let recovering = async {
        sleep(millis(2000)).await;
        access.send(Access::Full).map(|()| Instant::now())
    };
    let (new, recovered) = tokio::join!(new, recovering);
    // For so long, the old instance trusts a read that lacks the type.
    ensure!(recovered?.elapsed() >= millis(3000), "it started before others could know of it");
    Ok(new?.stop().await?)
}

async fn an_instance_that_starts_during_an_outage_of_the_records_sees_a_pause(
    t: Fixture,
) -> Result<()> {
    t.adapter().await?.records(JOBS.name(), GROUP).ok_or(NO_RECORDS)?;
    let (probe, (bus, access)) = (t.probe(), guarded(&t, Access::Down).await?);
    drop(t.group(&JOBS, GROUP).await?);
    t.bus.pause_group(JOBS.name(), GROUP).await?;
    let consumer = bus.consumer(GROUP).unhandled(Unhandled::Skip).on_raw(&JOBS, probe.accepting());
    let recovering = async {
        sleep(millis(1500)).await;
        access.send(Access::Full)
    };
    let (running, _) = tokio::join!(consumer.start(), recovering);
    let health = bus.health().await.to_string();
    ensure!(health.contains("an operator paused"), "{health}");
    Ok(running?.stop().await?)
}

async fn an_outage_of_the_records_does_not_stop_handled_types(t: Fixture) -> Result<()> {
    let (probe, (bus, access)) = (t.probe(), guarded(&t, Access::Full).await?);
    drop(old_release::<true>(&t, &probe).await?);
    let consumer = bus.with_timeout(t.target.patience / 4).consumer(GROUP).state(probe.clone());
    let _running = join(&t, consumer.on(note::<true, CHARGE>)).await?;
    access.send(Access::Down)?;
    t.publish(&ORDERS, &[event::<true, AUDIT>("k:0")?, event::<true, CHARGE>("k:1")?]).await?;
    probe.text("k:1").await?;
    let letters = t.dead_letters(&ORDERS, GROUP, 1).await?;
    ensure!(letters[0].failure().reason().contains("the records are down"), "{letters:?}");
    Ok(())
}

async fn without_records_an_unknown_type_is_dead_lettered_unless_skip_was_chosen(
    t: Fixture,
) -> Result<()> {
    let ((bus, _), probe) = (guarded(&t, Access::Forbidden).await?, t.probe());
    let consumer = |group| bus.consumer(group).state(probe.clone()).on(note::<true, CHARGE>);
    drop((t.group(&ORDERS, GROUP).await?, t.group(&ORDERS, "skipping").await?));
    let _default = consumer(GROUP).start().await?;
    let _skipping = consumer("skipping").unhandled(Unhandled::Skip).start().await?;
    t.publish(&ORDERS, &[event::<true, REFUND>("k:0")?, event::<true, CHARGE>("k:1")?]).await?;
    probe.count(2).await?;
    let letters = t.dead_letters(&ORDERS, GROUP, 1).await?;
    let failure = letters[0].failure();
    ensure_eq!(failure.kind(), FailureKind::Unhandled);
    ensure!(failure.reason().contains("not for this user"), "{failure:?}");
    ensure_eq!(t.dead_letters(&ORDERS, "skipping", 0).await?.len(), 0);
    Ok(())
}

async fn records_are_shared_by_a_group_and_deleted_with_it(t: Fixture) -> Result<()> {
    drop((t.group(&JOBS, GROUP).await?, t.group(&JOBS, "other").await?));
    let (first, second) = (t.adapter().await?, t.adapter().await?);
    let none = || NO_RECORDS;
    let writer = first.records("jobs", GROUP).ok_or_else(none)?;
    let read = async |group| {
        let mut records = second.records("jobs", group).ok_or_else(none)?.read().await?;
        // An adapter may keep records of its own beside them.
        records.retain(|name, _| name.starts_with("type-"));
        anyhow::Ok(Vec::from_iter(records.iter().map(|(name, value)| format!("{name}={value}"))))
    };
    let set = |name: &str, value: &str| (name.to_owned(), Some(value.to_owned()));
    // Where each change is a message, they outgrow one page of a listing.
    for _ in 0..70 {
        writer.write(&[set("type-a", "1"), set("type-b", "1"), set("type-c", "1")].into()).await?;
    }
    writer.write(&[set("type-a", "2"), ("type-b".to_owned(), None)].into()).await?;
    ensure_eq!(read(GROUP).await?, ["type-a=2", "type-c=1"]);
    ensure_eq!(read("other").await?.len(), 0);
    t.bus.delete_group(&JOBS, GROUP).await?;
    t.eventually("the group", async || Ok(t.bus.provision(&JOBS, GROUP).await.ok())).await?;
    ensure_eq!(read(GROUP).await?.len(), 0);
    Ok(())
}
