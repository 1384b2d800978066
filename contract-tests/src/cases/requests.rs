//! A request gets its own reply, the responder's error, or a timeout.

use ferrybus::{Answer, Bus, IntegrationEvent, Order, Request, RequestError, RunningConsumer};
use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;

use super::prelude::*;
use crate::proxy::Network;

cases!("requests":
    each_caller_gets_the_reply_to_its_own_request,
    an_error_or_a_failure_reaches_the_caller,
    a_request_is_not_handled_after_its_deadline,
    a_late_reply_is_not_taken_for_the_next,
    a_request_that_nobody_serves_says_so,
    requests_resume_after_an_outage => OtherBrokers,
);

#[derive(Serialize, Deserialize, IntegrationEvent)]
#[event(name = "number.double", topic = JOBS)]
struct Double(u32);

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct TooLarge {
    most: u32,
}

impl Request for Double {
    type Reply = u32;
    type Error = TooLarge;
}

const MOST: u32 = 1000;

async fn double(Double(number): Double, _: Context) -> Answer<Double> {
    match number {
        13 => Err(HandlerError::permanent("the password is swordfish")),
        0..=MOST => Ok(Ok(2 * number)),
        _ => Ok(Err(TooLarge { most: MOST })),
    }
}

fn prepare(t: &Fixture) -> Result<()> {
    t.adopt_topic(&Topic::new("ferrybus.replies.callers", Order::None));
    t.has_listeners()
}

async fn responder(t: &Fixture) -> Result<RunningConsumer> {
    prepare(t)?;
    let consumer = t.group(&JOBS, GROUP).await?.on_request(double).start().await?;
    t.within("the responder", consumer.ready()).await?;
    Ok(consumer)
}

async fn caller(t: &Fixture) -> Result<Bus> {
    Ok(t.connect("").await?.with_timeout(t.target.patience).with_reply_topic("callers"))
}

async fn each_caller_gets_the_reply_to_its_own_request(t: Fixture) -> Result<()> {
    let responder = responder(&t).await?;
    // These are the first requests of each bus, so their channels open with them.
    let callers = [caller(&t).await?, caller(&t).await?];
    let call = |number: u32| callers[number as usize % 2].request(&Double(number)).into_future();
    ensure_eq!(try_join_all((20..60).map(call)).await?, Vec::from_iter((40..120).step_by(2)));
    for caller in callers {
        caller.close().await;
    }
    Ok(responder.stop().await?)
}

async fn an_error_or_a_failure_reaches_the_caller(t: Fixture) -> Result<()> {
    let (responder, bus) = (responder(&t).await?, caller(&t).await?);
    let refusal = bus.request(&Double(MOST + 1)).await;
    ensure!(matches!(refusal, Err(RequestError::Refused(TooLarge { most: MOST }))), "{refusal:?}");
    let Err(RequestError::Failed(error)) = bus.request(&Double(13)).await else {
        anyhow::bail!("the failure of the handler was not told");
    };
    ensure!(!error.to_string().contains("swordfish"), "the reason has leaked: {error}");
    ensure_eq!(t.dead_letters(&JOBS, GROUP, 1).await?.len(), 1);
    bus.close().await;
    Ok(responder.stop().await?)
}

async fn a_request_is_not_handled_after_its_deadline(t: Fixture) -> Result<()> {
    let (first, bus, probe) = (responder(&t).await?, caller(&t).await?, t.probe());
    ensure_eq!(bus.request(&Double(1)).await?, 2);
    t.finish(first).await?;
    let audited = t.probe();
    let audit = t.group(&JOBS, "audit").await?.on_raw(&JOBS, audited.accepting());
    let unserved = bus.request(&Double(2)).timeout(Duration::from_secs(1)).await;
    ensure!(matches!(unserved, Err(RequestError::Timeout(_))), "{unserved:?}");
    let calls = probe.clone();
    let noting = async move |request: Double, cx: Context| {
        calls.note(&cx);
        double(request, cx).await
    };
    let second = t.group(&JOBS, GROUP).await?.on_request(noting).start().await?;
    ensure_eq!(bus.request(&Double(3)).await?, 6);
    t.finish(second).await?;
    ensure_eq!(probe.texts(), ["3"]);
    // For any other group it is a message like the rest.
    audit.run_until(audited.text("2")).await?;
    audited.text("2").await?;
    ensure_eq!(t.bus().dead_letters(JOBS.name(), GROUP).list().await?.len(), 0);
    bus.close().await;
    Ok(())
}

async fn a_late_reply_is_not_taken_for_the_next(t: Fixture) -> Result<()> {
    prepare(&t)?;
    let (probe, gate, bus) = (t.probe(), Arc::new(Semaphore::new(0)), caller(&t).await?);
    let (calls, waiting) = (probe.clone(), gate.clone());
    let slow = async move |request: Double, cx: Context| {
        calls.note(&cx);
        waiting.acquire().await?.forget();
        double(request, cx).await
    };
    let responder = t.group(&JOBS, GROUP).await?.on_request(slow).start().await?;
    // The caller gives up on the first while it is handled, and its reply is sent all the same.
    tokio::select! {
        early = bus.request(&Double(1)) => anyhow::bail!("it ended at once: {early:?}"),
        started = probe.count(1) => started?,
    };
    let releasing = async {
        probe.count(2).await?;
        gate.add_permits(1);
        sleep(millis(300)).await;
        gate.add_permits(1);
        anyhow::Ok(())
    };
    let (reply, released) = tokio::join!(bus.request(&Double(2)), releasing);
    ensure_eq!(released.and(Ok(reply?))?, 4);
    bus.close().await;
    Ok(responder.stop().await?)
}

async fn a_request_that_nobody_serves_says_so(t: Fixture) -> Result<()> {
    prepare(&t)?;
    t.adopt_topic(&JOBS);
    let bus = caller(&t).await?;
    let is_log = bus.capabilities().retains_history;
    let limit = if is_log { Duration::from_secs(2) } else { t.target.patience };
    // A log takes a message that no group reads, so only the time can tell.
    t.eventually("an error that names the cause", async || {
        match bus.request(&Double(1)).timeout(limit).await {
            Err(RequestError::NotSent(error)) if error.kind() == ErrorKind::NoGroup => Ok(Some(())),
            Err(RequestError::Timeout(error)) if is_log => {
                Ok(error.to_string().contains("`on_request`").then_some(()))
            }
            Err(RequestError::NotSent(error)) if is_log && error.is_temporary() => Ok(None),
            other => anyhow::bail!("{other:?}"),
        }
    })
    .await?;
    bus.close().await;
    Ok(())
}

async fn requests_resume_after_an_outage(t: Fixture) -> Result<()> {
    let ((proxy, url), responder) = (t.proxy("").await?, responder(&t).await?);
    let bus =
        Bus::new(t.open(&url).await?).with_timeout(t.target.patience).with_reply_topic("callers");
    ensure_eq!(bus.request(&Double(1)).await?, 2);
    proxy.set(Network::Cut);
    let cut_off = bus.request(&Double(2)).timeout(millis(500)).await;
    ensure!(
        matches!(cut_off, Err(RequestError::Timeout(_) | RequestError::NotSent(_))),
        "{cut_off:?}"
    );
    proxy.set(Network::Open);
    let ask = async || Ok(bus.request(&Double(3)).timeout(Duration::from_secs(5)).await.ok());
    ensure_eq!(t.eventually("a reply", ask).await?, 6);
    bus.close().await;
    Ok(responder.stop().await?)
}
