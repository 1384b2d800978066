//! A message that kills the process is found, and no other is blamed.

use std::collections::VecDeque;

use ferrybus::Error;
use ferrybus::adapter::{Delivery, Demand, GroupRecords, Subscription, async_trait};
use tokio::sync::{Barrier, Notify};

use super::prelude::*;
use crate::child::{Child, Reports, Script};
use crate::fixture::connect;
use crate::intercept::Interceptor;
use crate::proxy::{Network, Proxy};

cases!("crashes":
    a_message_that_crashes_the_process_is_dead_lettered_alone => Patient,
    kills_from_outside_blame_no_message => Patient,
    isolating_a_slow_message_does_not_stop_other_keys => Patient,
    clean_restarts_blame_no_message => Patient,
    clean_restarts_leave_a_backlog_its_concurrency,
    records_that_are_written_very_often_stay_right,
    dropped_connections_blame_no_message => OtherBrokers,
);

/// It leaves room for the starts at which a dead process's messages have not come back yet.
const MOST_STARTS: usize = 9;

async fn a_message_that_crashes_the_process_is_dead_lettered_alone(t: Fixture) -> Result<()> {
    ensure!(
        t.bus.capabilities().durable,
        Unsupported("the broker lives in the consumer's process")
    );
    drop(t.group(&ORDERS, GROUP).await?);
    t.publish(&ORDERS, &numbered(12, 10)).await?;
    // The neighbours are slow, so they are still running or waiting at each crash.
    let crashes = Some("k2:3".to_owned());
    let (script, reports) =
        (Script { ordered: true, work_ms: 50, crashes, ..Script::default() }, Reports::new(&t));
    for start in 1..=MOST_STARTS {
        // It is blamed only if other messages finish between its crashes.
        t.publish(&ORDERS, &[keyed(&format!("new{start}"), &format!("new{start}:0"))]).await?;
        let mut child = Child::start(&t, &t.target.hasty_options, script.clone(), &reports).await?;
        tokio::select! {
            () = child.ended() => continue,
            done = reports.done.distinct(119 + start) => done?,
        };
        let letters = t.dead_letters(&ORDERS, GROUP, 1).await?;
        ensure_eq!(
            Vec::from_iter(letters.iter().map(|it| (it.message().body(), it.failure().kind()))),
            [(&b"k2:3"[..], FailureKind::Crash)]
        );
        let seen = reports.done.seen();
        ensure!(seen.iter().all(|call| call.attempt == 1), "a crash used a neighbour's attempt");
        return Ok(());
    }
    anyhow::bail!("it was still crashing after {MOST_STARTS} starts")
}

/// Starts a consumer, and kills it soon after it has begun this message, or any.
async fn kill_at_work(
    t: &Fixture,
    script: &Script,
    reports: &Reports,
    text: Option<&str>,
) -> Result<()> {
    let before = reports.started.texts().len();
    let child = Child::start(t, &t.target.hasty_options, script.clone(), reports).await?;
    let has_begun =
        |seen: &[Sighting]| seen[before..].iter().any(|it| text.is_none_or(|text| it.text == text));
    reports.started.until("a handler", has_begun).await?;
    sleep(millis(fastrand::u64(..300))).await;
    child.kill().await
}

async fn kills_from_outside_blame_no_message(t: Fixture) -> Result<()> {
    let (reports, messages) = (Reports::new(&t), numbered(20, 12));
    drop(t.group(&ORDERS, GROUP).await?);
    t.publish(&ORDERS, &messages).await?;
    let script = Script { ordered: true, work_ms: 200, ..Script::default() };
    for kill in 0..30 {
        // There is work for it, even if all else has finished or is with a dead process.
        t.publish(&ORDERS, &[keyed(&format!("new{kill}"), &format!("new{kill}:0"))]).await?;
        kill_at_work(&t, &script, &reports, None).await?;
    }
    let _child =
        Child::start(&t, &t.target.hasty_options, Script { work_ms: 0, ..script }, &reports)
            .await?;
    reports.done.distinct(messages.len() + 30).await?;
    ensure_eq!(t.dead_letters(&ORDERS, GROUP, 0).await?.len(), 0);
    reports.done.check_key_order()
}

async fn isolating_a_slow_message_does_not_stop_other_keys(t: Fixture) -> Result<()> {
    ensure!(
        t.bus.capabilities().durable,
        Unsupported("the broker lives in the consumer's process")
    );
    let reports = Reports::new(&t);
    drop(t.group(&ORDERS, GROUP).await?);
    t.publish(&ORDERS, &[keyed("slow", "slow")]).await?;
    let script = Script { ordered: true, hangs: Some("slow".to_owned()), ..Script::default() };
    let records = records_of(&t).await?;
    let has_note =
        async || anyhow::Ok(records.read().await?.keys().any(|it| it.starts_with("crash-note")));
    for kills in 0.. {
        ensure!(kills < MOST_STARTS, "the message never ran alone");
        kill_at_work(&t, &script, &reports, Some("slow")).await?;
        if has_note().await? {
            break;
        }
    }
    let (started, done) = (t.probe(), t.probe());
    let starting = started.clone();
    let handler = done.completing(move |call| {
        let time = if call.text == "slow" { NEVER } else { Duration::ZERO };
        starting.push(call);
        async move {
            sleep(time).await;
            Ok(())
        }
    });
    let consumer = t.bus.consumer(GROUP).shutdown_timeout(Duration::ZERO);
    let running = consumer.on_raw(&ORDERS, handler).start().await?;
    started.text("slow").await?;
    t.publish(&ORDERS, &numbered(8, 2)).await?;
    done.distinct(16).await?;
    Ok(running.stop().await?)
}

async fn records_of(t: &Fixture) -> Result<Box<dyn GroupRecords>> {
    let records = t.adapter().await?.records(ORDERS.name(), GROUP);
    Ok(records.ok_or(NO_RECORDS)?)
}

/// Three instances hold 60 messages that wait for a retry, and are restarted in turn.
async fn clean_restarts_blame_no_message(t: Fixture) -> Result<()> {
    let (probe, messages) = (t.probe(), numbered(60, 1));
    drop(t.group(&ORDERS, GROUP).await?);
    t.publish(&ORDERS, &messages).await?;
    let start = async || {
        let later = probe.deciding(|_| Err(HandlerError::retry_after(NEVER, "later")));
        let consumer = t.connect("").await?.consumer(GROUP).retry(QUICK.attempts(u32::MAX));
        anyhow::Ok(consumer.on_raw(&ORDERS, later).start().await?)
    };
    let mut instances = VecDeque::from([start().await?, start().await?, start().await?]);
    probe.distinct(messages.len()).await?;
    for _ in 0..30 {
        instances.pop_front().context("an instance")?.stop().await?;
        instances.push_back(start().await?);
        sleep(millis(300)).await;
    }
    for instance in instances {
        instance.stop().await?;
    }
    let done = t.probe();
    let _running = t.bus.consumer(GROUP).on_raw(&ORDERS, done.accepting()).start().await?;
    // A message that was dead-lettered would be missing.
    done.distinct(messages.len()).await.map(drop)
}

/// After the restarts every message has been delivered several times, and they must still run side by side.
async fn clean_restarts_leave_a_backlog_its_concurrency(t: Fixture) -> Result<()> {
    drop(t.group(&ORDERS, GROUP).await?);
    t.publish(&ORDERS, &numbered(32, 1)).await?;
    for _ in 0..4 {
        let probe = t.probe();
        let later = probe.deciding(|_| Err(HandlerError::retry_after(NEVER, "later")));
        let running = t.bus.consumer(GROUP).on_raw(&ORDERS, later).start().await?;
        probe.distinct(32).await?;
        running.stop().await?;
    }
    let (probe, together) = (t.probe(), Arc::new(Barrier::new(32)));
    let meet = probe.completing(move |_| {
        let together = together.clone();
        async move {
            together.wait().await;
            Ok(())
        }
    });
    let _running = t.bus.consumer(GROUP).concurrency(32).on_raw(&ORDERS, meet).start().await?;
    probe.distinct(32).await.map(drop)
}

/// An adapter that drops old writes, or skips them, must keep the records that they did not touch.
async fn records_that_are_written_very_often_stay_right(t: Fixture) -> Result<()> {
    drop(t.group(&ORDERS, GROUP).await?);
    let records = records_of(&t).await?;
    let set = |name: &str, value: Option<String>| [(name.to_owned(), value)].into();
    records.write(&set("type-first", Some("kept".into()))).await?;
    records.write(&set("crash-gone", Some("soon".into()))).await?;
    records.write(&set("crash-gone", None)).await?;
    for count in 1..=600 {
        records.write(&set("crash-often", Some(count.to_string()))).await?;
        if count % 300 != 0 {
            continue;
        }
        for reader in [&records, &records_of(&t).await?] {
            let mut found = reader.read().await?;
            found.retain(|name, _| name.starts_with("type-") || name.starts_with("crash-"));
            let expected: [(String, String); 2] =
                [("crash-often".into(), count.to_string()), ("type-first".into(), "kept".into())];
            ensure_eq!(Vec::from_iter(found), expected);
        }
    }
    Ok(())
}

/// Breaks the subscription, for a broker that has no connection to cut.
#[derive(Default)]
struct Breaking(Notify);

#[async_trait]
impl Interceptor for Breaking {
    async fn receive(
        &self,
        inner: &dyn Subscription,
        demand: Demand,
    ) -> ferrybus::Result<Vec<Delivery>> {
        tokio::select! {
            () = self.0.notified() => Err(Error::new(ErrorKind::Unavailable, "as planned")),
            received = inner.receive(demand) => received,
        }
    }
}

async fn dropped_connections_blame_no_message(t: Fixture) -> Result<()> {
    let (breaking, started, done) = (Arc::<Breaking>::default(), t.probe(), t.probe());
    let (proxy, url) = match &t.target.detour {
        Some(detour) => (Some(Proxy::start(detour).await?), t.url_through(&detour.url, "")),
        None => (None, t.url("")),
    };
    let bus = connect(&t.target, url, breaking.clone()).await?;
    drop(t.group(&JOBS, GROUP).await?);
    let (starting, go_on) = (started.clone(), Arc::new(tokio::sync::Semaphore::new(0)));
    let waiting = go_on.clone();
    let handler = done.completing(move |call| {
        starting.push(call);
        let waiting = waiting.clone();
        async move { Ok(waiting.acquire().await.map(drop)?) }
    });
    let _running = bus.consumer(GROUP).on_raw(&JOBS, handler).start().await?;
    t.publish(&JOBS, &[Message::new("slow")]).await?;
    started.count(1).await?;
    for _ in 0..6 {
        let before = started.texts().len();
        if let Some(proxy) = &proxy {
            proxy.set(Network::Cut);
            sleep(millis(300)).await;
            proxy.set(Network::Open);
        } else {
            breaking.0.notify_one();
        }
        // On some brokers the handler outlasts the cut, and does not start again.
        drop(tokio::time::timeout(millis(2000), started.count(before + 1)).await);
    }
    go_on.add_permits(1);
    ensure_eq!(done.text("slow").await?.attempt, 1);
    ensure_eq!(t.dead_letters(&JOBS, GROUP, 0).await?.len(), 0);
    Ok(())
}
