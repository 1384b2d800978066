//! Retries back off.

use super::order::stall;
use super::prelude::*;

cases!("retries":
    a_transient_failure_is_retried_until_it_succeeds,
    retries_back_off_and_come_on_time => Quiet,
    ordered_retries_back_off_and_come_on_time => Quiet,
    a_short_delay_never_waits_behind_a_long_one => Quiet,
    a_waiting_retry_takes_no_handler_slot,
    only_the_failing_group_sees_a_retry,
    an_unordered_retry_keeps_its_history_in_the_broker,
    a_consumer_is_not_idle_while_its_retry_is_pending,
);

async fn a_transient_failure_is_retried_until_it_succeeds(t: Fixture) -> Result<()> {
    let probe = t.probe();
    let running = t
        .group(&JOBS, GROUP)
        .await?
        .on_raw(&JOBS, probe.deciding(|call| fail_if(call.attempt < 3)))
        .start()
        .await?;
    t.publish(&JOBS, &[Message::new("flaky").with_id("one")]).await?;
    probe.count(3).await?;
    t.finish(running).await?;
    let seen = probe.seen();
    ensure_eq!(
        Vec::from_iter(seen.iter().map(|call| (call.attempt, call.message.id()))),
        [1, 2, 3].map(|n| (n, Some("one")))
    );
    ensure_eq!(t.dead_letters(&JOBS, GROUP, 0).await?.len(), 0);
    Ok(())
}

fn check_wait(from: &Sighting, to: &Sighting, delay: Duration) -> Result<()> {
    let waited = to.at - from.at;
    ensure!(
        (delay..delay + Duration::from_secs(1)).contains(&waited),
        "a retry for {delay:?} came after {waited:?}"
    );
    Ok(())
}

async fn check_backoff(t: &Fixture, topic: &Topic) -> Result<()> {
    let (probe, retry) = (t.probe(), QUICK.attempts(4).backoff(millis(600)).jitter(0.0));
    let consumer = t.group(topic, GROUP).await?.retry(retry);
    let _running =
        consumer.on_raw(topic, probe.deciding(|call| fail_if(call.attempt < 4))).start().await?;
    t.publish(topic, &[keyed("a", "flaky")]).await?;
    let seen = probe.count(4).await?;
    seen.windows(2)
        .zip([600, 1200, 2400])
        .try_for_each(|(pair, delay)| check_wait(&pair[0], &pair[1], millis(delay)))
}

async fn retries_back_off_and_come_on_time(t: Fixture) -> Result<()> {
    check_backoff(&t, &JOBS).await
}

async fn ordered_retries_back_off_and_come_on_time(t: Fixture) -> Result<()> {
    check_backoff(&t, &ORDERS).await
}

/// Asks once for the delay that the text gives in milliseconds.
fn ask_for_delay(call: &Sighting) -> HandlerResult {
    if call.attempt > 1 {
        Ok(())
    } else {
        Err(HandlerError::retry_after(millis(call.text.parse()?), "later"))
    }
}

async fn a_short_delay_never_waits_behind_a_long_one(t: Fixture) -> Result<()> {
    let probe = t.probe();
    let _running =
        t.group(&JOBS, GROUP).await?.on_raw(&JOBS, probe.deciding(ask_for_delay)).start().await?;
    for delay in ["3600000", "15000", "3500", "1100", "100"] {
        t.publish(&JOBS, &[Message::new(delay)]).await?;
        probe.text(delay).await?;
    }
    let seen = probe.count(8).await?;
    for retry in seen.iter().filter(|call| call.attempt == 2) {
        check_wait(&probe.text(&retry.text).await?, retry, millis(retry.text.parse()?))?;
    }
    Ok(())
}

async fn a_waiting_retry_takes_no_handler_slot(t: Fixture) -> Result<()> {
    let probe = t.probe();
    let _running = t
        .group(&JOBS, GROUP)
        .await?
        .concurrency(1)
        .prefetch(2)
        .on_raw(&JOBS, probe.deciding(stall))
        .start()
        .await?;
    t.publish(&JOBS, &vec![Message::new("stuck"); 5]).await?;
    probe.count(5).await?;
    t.publish(&JOBS, &[Message::new("free")]).await?;
    probe.text("free").await.map(drop)
}

async fn only_the_failing_group_sees_a_retry(t: Fixture) -> Result<()> {
    let (failing, healthy) = (t.probe(), t.probe());
    let _failing = t
        .group(&JOBS, "failing")
        .await?
        .on_raw(&JOBS, failing.deciding(|_| fail_if(true)))
        .start()
        .await?;
    let running =
        t.group(&JOBS, "healthy").await?.on_raw(&JOBS, healthy.accepting()).start().await?;
    t.publish(&JOBS, &[Message::new("once")]).await?;
    t.dead_letters(&JOBS, "failing", 1).await?;
    healthy.count(1).await?;
    t.finish(running).await?;
    ensure_eq!((failing.seen().len(), healthy.seen().len()), (3, 1));
    ensure_eq!(t.dead_letters(&JOBS, "healthy", 0).await?.len(), 0);
    Ok(())
}

async fn an_unordered_retry_keeps_its_history_in_the_broker(t: Fixture) -> Result<()> {
    let (before, after) = (t.probe(), t.probe());
    let consumer = t.group(&JOBS, GROUP).await?;
    let running = consumer
        .on_raw(&JOBS, before.deciding(|_| Err(HandlerError::retry_after(millis(3000), "later"))))
        .start()
        .await?;
    t.publish(&JOBS, &[Message::new("job")]).await?;
    let first = before.text("job").await?;
    running.stop().await?;
    let _running =
        t.connect("").await?.consumer(GROUP).on_raw(&JOBS, after.deciding(refuse)).start().await?;
    let second = after.text("job").await?;
    ensure!(
        second.attempt == 2 && second.at - first.at >= millis(3000),
        "{second:?} after {first:?}"
    );
    let letters = t.dead_letters(&JOBS, GROUP, 1).await?;
    ensure_eq!(
        Vec::from_iter(letters[0].failure().history().iter().map(|attempt| attempt.reason())),
        ["later", "refused"]
    );
    Ok(())
}

async fn a_consumer_is_not_idle_while_its_retry_is_pending(t: Fixture) -> Result<()> {
    let probe = t.probe();
    let running =
        t.group(&JOBS, GROUP).await?.on_raw(&JOBS, probe.deciding(ask_for_delay)).start().await?;
    t.publish(&JOBS, &[Message::new("2500")]).await?;
    probe.count(1).await?;
    t.finish(running).await?;
    ensure_eq!(probe.seen().len(), 2);
    Ok(())
}
