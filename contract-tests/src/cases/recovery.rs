//! It comes back by itself.

use ferrybus::adapter::{Adapter, Delivery, Demand, Subscribe, Subscription, async_trait};
use ferrybus::{Bus, Error};
use futures_util::future::try_join_all;
use tokio::sync::watch;

use super::prelude::*;
use crate::child::{Child, RETRY_DELAY, Reports, Script};
use crate::intercept::Interceptor;
use crate::proxy::Network;

cases!("recovery":
    a_killed_consumers_work_moves_on_within_30_seconds,
    a_kill_during_a_retry_delay_loses_nothing,
    a_kill_during_an_ordered_retry_delay_loses_nothing,
    a_frozen_consumer_loses_its_messages_and_cancels_their_handlers,
    a_deleted_group_is_made_again,
    a_consumer_that_has_been_ready_outlasts_a_refusal,
    work_resumes_after_a_broker_restart => OtherBrokers,
    work_resumes_after_a_cut_connection => OtherBrokers,
    work_resumes_after_a_silent_network => OtherBrokers,
);

/// A consumer in this process that adds to the children's reports.
async fn take_over(
    t: &Fixture,
    topic: &Topic,
    reports: &Reports,
) -> Result<ferrybus::RunningConsumer> {
    Ok(t.connect_hasty()
        .await?
        .consumer(GROUP)
        .handler_timeout(millis(1000))
        .on_raw(topic, reports.done.accepting())
        .start()
        .await?)
}

/// The first message never finishes, so much that comes after it is done before it.
async fn a_killed_consumers_work_moves_on_within_30_seconds(t: Fixture) -> Result<()> {
    let (reports, messages) = (Reports::new(&t), numbered(10, 40));
    drop(t.group(&ORDERS, GROUP).await?);
    t.publish(&ORDERS, &messages).await?;
    let script =
        Script { ordered: true, work_ms: 50, hangs: Some("k0:0".to_owned()), ..Script::default() };
    let child = Child::start(&t, "", script, &reports).await?;
    reports.started.text("k0:0").await?;
    reports.done.count(150).await?;
    child.kill().await?;
    let killed = Instant::now();
    let _running = t.bus.consumer(GROUP).on_raw(&ORDERS, reports.done.accepting()).start().await?;
    let waited = reports.done.text("k0:0").await?.at - killed;
    ensure!(waited < Duration::from_secs(30), "it took {waited:?}");
    reports.done.distinct(messages.len()).await?;
    reports.done.check_key_order()
}

/// Kills the consumer once `k0:0` has failed, and a later message shows that it went on.
async fn kill_during_a_delay(t: &Fixture, topic: &Topic) -> Result<Reports> {
    let reports = Reports::new(t);
    drop(t.group(topic, GROUP).await?);
    t.publish(topic, &numbered(2, 2)).await?;
    let script =
        Script { ordered: topic.is_ordered(), fails: Some("k0:0".to_owned()), ..Script::default() };
    let child = Child::start(t, "", script, &reports).await?;
    let failed = reports.started.text("k0:0").await?;
    tokio::time::sleep_until((failed.at + RETRY_DELAY / 3).into()).await;
    t.publish(topic, &[keyed("k2", "k2:0")]).await?;
    reports.done.text("k2:0").await?;
    child.kill().await?;
    let _running = take_over(t, topic, &reports).await?;
    reports.done.distinct(5).await?;
    Ok(reports)
}

async fn a_kill_during_a_retry_delay_loses_nothing(t: Fixture) -> Result<()> {
    let reports = kill_during_a_delay(&t, &JOBS).await?;
    let has_history =
        |seen: &[Sighting]| seen.iter().any(|call| call.text == "k0:0" && call.attempt > 1);
    reports.done.until("the retry, with its history", has_history).await.map(drop)
}

async fn a_kill_during_an_ordered_retry_delay_loses_nothing(t: Fixture) -> Result<()> {
    kill_during_a_delay(&t, &ORDERS).await?.done.check_key_order()
}

async fn a_frozen_consumer_loses_its_messages_and_cancels_their_handlers(t: Fixture) -> Result<()> {
    ensure!(
        t.bus.capabilities().durable,
        Unsupported("the broker lives in the consumer's process")
    );
    let reports = Reports::new(&t);
    drop(t.group(&ORDERS, GROUP).await?);
    t.publish(&ORDERS, &numbered(1, 3)).await?;
    let script = Script { ordered: true, hangs: Some("k0:0".to_owned()), ..Script::default() };
    let child = Child::start(&t, "", script, &reports).await?;
    reports.started.text("k0:0").await?;
    // A process that is frozen while it holds an embedded database's lock stops everyone.
    let frozen_without_a_lock = async || {
        child.signal("STOP").await?;
        if t.bus.clone().with_timeout(millis(3000)).provision(&ORDERS, GROUP).await.is_ok() {
            return Ok(Some(()));
        }
        child.signal("CONT").await.map(|()| None)
    };
    t.eventually("a freeze", frozen_without_a_lock).await?;
    let successor = take_over(&t, &ORDERS, &reports).await?;
    reports.done.distinct(3).await?;
    successor.stop().await?;
    child.signal("CONT").await?;
    reports.cancelled.text("k0:0").await?;
    t.publish(&ORDERS, &[keyed("k0", "k0:3")]).await?;
    reports.done.text("k0:3").await?;
    reports.done.check_key_order()
}

async fn a_deleted_group_is_made_again(t: Fixture) -> Result<()> {
    let probe = t.probe();
    let running = t
        .group(&JOBS, GROUP)
        .await?
        .on_raw(&JOBS, probe.deciding(|call| fail_if(call.attempt == 1)))
        .start()
        .await?;
    t.within("the consumer to join", running.ready()).await?;
    t.connect("").await?.delete_group(&JOBS, GROUP).await?;
    let retried = async || {
        // It is refused until the group is back.
        drop(t.bus.publish_message(&JOBS, Message::new("job")).await);
        sleep(millis(200)).await;
        Ok(probe.seen().iter().any(|call| call.attempt == 2).then_some(()))
    };
    t.eventually("a message and its retry", retried).await
}

/// Refuses logins while it holds `true`.
pub(super) struct Doorman(pub watch::Sender<bool>);

impl Doorman {
    async fn unless_refused<T>(
        &self,
        call: impl Future<Output = ferrybus::Result<T>>,
    ) -> ferrybus::Result<T> {
        let mut changes = self.0.subscribe();
        tokio::select! {
            biased;
            () = async { drop(changes.wait_for(|refuses| *refuses).await) } => {
                Err(Error::new(ErrorKind::Denied, "the login was refused"))
            }
            result = call => result,
        }
    }
}

#[async_trait]
impl Interceptor for Doorman {
    async fn subscribe(
        &self,
        inner: &dyn Adapter,
        request: Subscribe,
    ) -> ferrybus::Result<Box<dyn Subscription>> {
        self.unless_refused(inner.subscribe(request)).await
    }

    async fn receive(
        &self,
        inner: &dyn Subscription,
        demand: Demand,
    ) -> ferrybus::Result<Vec<Delivery>> {
        self.unless_refused(inner.receive(demand)).await
    }
}

async fn a_consumer_that_has_been_ready_outlasts_a_refusal(t: Fixture) -> Result<()> {
    let (refuses, probe) = (watch::Sender::new(true), t.probe());
    let bus = t.intercepted(Arc::new(Doorman(refuses.clone()))).await?;
    drop(t.group(&JOBS, GROUP).await?);
    let start = || bus.consumer(GROUP).on_raw(&JOBS, probe.accepting()).start();
    ensure_eq!(kind_of(start().await), Some(ErrorKind::Denied));
    refuses.send_replace(false);
    let running = start().await?;
    t.within("the consumer to join", running.ready()).await?;
    refuses.send_replace(true);
    t.complaint(&bus, "the login was refused").await?;
    sleep(millis(1000)).await;
    refuses.send_replace(false);
    t.publish(&JOBS, &[Message::new("job")]).await?;
    probe.text("job").await?;
    Ok(running.stop().await?)
}

/// Runs a busy consumer, an idle one and a publisher through an outage, in which a third consumer stops.
async fn ride_out(
    t: &Fixture,
    bus: Bus,
    fail: impl AsyncFnOnce() -> Result<()>,
    repair: impl AsyncFnOnce() -> Result<()>,
) -> Result<()> {
    let (busy, idle, messages) = (t.probe(), t.probe(), numbered(8, 30));
    drop((t.group(&ORDERS, GROUP).await?, t.group(&JOBS, "idle").await?));
    let slowly = busy.completing(async |_| {
        sleep(millis(50)).await;
        Ok(())
    });
    let _busy = bus.consumer(GROUP).on_raw(&ORDERS, slowly).start().await?;
    let _idle = bus.consumer("idle").on_raw(&JOBS, idle.accepting()).start().await?;
    let leaving = bus.consumer("idle").on_raw(&JOBS, idle.accepting()).start().await?;
    let patient = bus.clone().with_timeout(NEVER);
    let publish = |part: &[Message]| {
        try_join_all(Vec::from_iter(
            part.iter().map(|message| patient.publish_message(&ORDERS, message.clone())),
        ))
    };
    let health_is = async |wanted| {
        t.eventually("a change of health", async || {
            Ok((bus.health().await.is_healthy() == wanted).then_some(()))
        })
        .await
    };
    health_is(true).await?;
    publish(&messages[..120]).await?;
    busy.count(20).await?;

    fail().await?;
    let during = publish(&messages[120..]);
    let noticed = health_is(false).await;
    let stopped = t.within("a stop with no broker", leaving.stop()).await;
    // The publishes must meet the fault, and not only the connection that it ended.
    sleep(millis(1000)).await;
    repair().await?;
    noticed.and(stopped)??;
    t.within("the publishes of the outage", during).await??;
    patient.publish_message(&JOBS, Message::new("after")).await?;
    idle.text("after").await?;
    busy.distinct(messages.len()).await?;
    health_is(true).await?;
    ensure_eq!(t.dead_letters(&ORDERS, GROUP, 0).await?.len(), 0);
    busy.check_key_order()
}

async fn work_resumes_after_a_broker_restart(t: Fixture) -> Result<()> {
    t.target.has_server()?;
    let (kill, start) = t
        .target
        .restart
        .clone()
        .ok_or(Needs("Target::restart", "there is no server that the suite can restart"))?;
    // RabbitMQ 4.2 loses a quorum queue if it is killed within a second of creating it.
    drop((t.group(&ORDERS, GROUP).await?, t.group(&JOBS, "idle").await?));
    // No consumer holds this message, so only the broker can keep it.
    let (probe, absent) = (t.probe(), t.group(&JOBS, "absent").await?);
    t.publish(&JOBS, &[Message::new("before")]).await?;
    sleep(Duration::from_secs(3)).await;
    let run =
        async |action: crate::target::Action| tokio::task::spawn_blocking(move || action()).await?;
    ride_out(&t, t.bus.clone(), async || run(kill).await, async || run(start).await).await?;
    let _running = absent.on_raw(&JOBS, probe.accepting()).start().await?;
    probe.text("before").await.map(drop)
}

async fn through_a_proxy(t: &Fixture, fault: Network) -> Result<()> {
    let (proxy, url) = t.proxy("").await?;
    let bus = Bus::new(t.open(&url).await?);
    let set = |network| {
        proxy.set(network);
        Ok(())
    };
    ride_out(t, bus, async || set(fault), async || set(Network::Open)).await
}

async fn work_resumes_after_a_cut_connection(t: Fixture) -> Result<()> {
    through_a_proxy(&t, Network::Cut).await
}

async fn work_resumes_after_a_silent_network(t: Fixture) -> Result<()> {
    through_a_proxy(&t, Network::Silent).await
}
