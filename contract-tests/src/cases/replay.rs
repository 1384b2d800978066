//! Listing, replaying and discarding dead letters.

use std::num::NonZeroU32;
use std::ops::ControlFlow;

use ferrybus::DeadLetter;
use tokio::sync::Semaphore;

use super::prelude::*;
use crate::child::{Child, Reports, Script};

cases!("replay":
    a_replay_starts_afresh_in_an_instance_that_had_given_the_message_back,
    listing_changes_nothing,
    a_replay_reaches_only_the_failed_group,
    a_replay_keeps_the_order_of_a_key,
    a_replay_never_runs_beside_its_key,
    a_replay_ends_even_if_its_messages_fail_again,
    a_replay_keeps_to_its_rate_and_can_be_stopped,
    a_replay_that_is_killed_halfway_loses_nothing,
    discarding_removes_only_what_was_selected,
    two_operators_never_both_replay_one_dead_letter,
    two_operators_who_replay_at_once_leave_nothing_behind => Patient,
);

/// Dead-letters these messages, and leaves no consumer running.
pub(super) async fn bury(
    t: &Fixture,
    topic: &Topic,
    messages: &[Message],
) -> Result<Vec<DeadLetter>> {
    let probe = t.probe();
    let running =
        t.group(topic, GROUP).await?.on_raw(topic, probe.deciding(refuse)).start().await?;
    t.publish(topic, messages).await?;
    probe.count(messages.len()).await?;
    running.stop().await?;
    t.dead_letters(topic, GROUP, messages.len()).await
}

async fn listing_changes_nothing(t: Fixture) -> Result<()> {
    let letters = bury(&t, &JOBS, &numbered(4, 1)).await?;
    // RabbitMQ drops a message after 20 deliveries, unless it is told otherwise.
    for _ in 0..23 {
        ensure_eq!(t.bus.dead_letters("jobs", GROUP).list().await?, letters);
    }
    Ok(())
}

async fn a_replay_reaches_only_the_failed_group(t: Fixture) -> Result<()> {
    for topic in [&JOBS, &ORDERS] {
        let (healthy, fixed) = (t.probe(), t.probe());
        let bystander =
            t.group(topic, "healthy").await?.on_raw(topic, healthy.accepting()).start().await?;
        bury(&t, topic, &[keyed("a", "job").with_id("one")]).await?;
        let queue = t.bus.dead_letters(topic.name(), GROUP);
        ensure_eq!(queue.replay(&Filter::all()).await?, 1);
        let running = t.bus.consumer(GROUP).on_raw(topic, fixed.accepting()).start().await?;
        let replayed = fixed.text("job").await?;
        ensure_eq!((replayed.attempt, replayed.message.id()), (1, Some("one")));
        healthy.count(1).await?;
        tokio::try_join!(t.finish(running), t.finish(bystander))?;
        ensure_eq!(
            (healthy.seen().len(), fixed.seen().len(), queue.list().await?.len()),
            (1, 1, 0)
        );
    }
    Ok(())
}

async fn a_replay_keeps_the_order_of_a_key(t: Fixture) -> Result<()> {
    let (probe, messages) = (t.probe(), numbered(30, 10));
    bury(&t, &ORDERS, &messages).await?;
    ensure_eq!(t.bus.dead_letters("orders", GROUP).replay(&Filter::all()).await?, messages.len());
    let _running = t.bus.consumer(GROUP).on_raw(&ORDERS, probe.accepting()).start().await?;
    probe.distinct(messages.len()).await?;
    probe.check_key_order()
}

async fn a_replay_never_runs_beside_its_key(t: Fixture) -> Result<()> {
    // With so many keys, a replay that goes to any instance would go to the wrong one for some.
    let each_key = |text| Vec::from_iter((0..12).map(|key| keyed(&format!("a{key}"), text)));
    bury(&t, &ORDERS, &[each_key("old"), vec![keyed("b", "other")]].concat()).await?;
    let (started, done, gate) = (t.probe(), t.probe(), Arc::new(Semaphore::new(0)));
    let mut instances = Vec::new();
    for _ in 0..2 {
        let (started, gate) = (started.clone(), gate.clone());
        let work = move |call: Sighting| {
            let gate = (call.text == "new").then(|| gate.clone());
            started.push(call);
            async move {
                if let Some(gate) = gate {
                    drop(gate.acquire().await?);
                }
                Ok(())
            }
        };
        let instance = t.bus.consumer(GROUP).on_raw(&ORDERS, done.completing(work)).start().await?;
        t.within("the instance to join", instance.ready()).await?;
        instances.push(instance);
    }
    t.publish(&ORDERS, &each_key("new")).await?;
    started.count(12).await?;
    t.bus.dead_letters("orders", GROUP).replay(&Filter::all()).await?;
    done.text("other").await?;
    // Once a later message of the other key is through, the replay has had its chance to start.
    t.publish(&ORDERS, &[keyed("b", "last")]).await?;
    done.text("last").await?;
    ensure_eq!(started.texts()[12..], ["other", "last"]);
    gate.add_permits(1);
    done.text("old").await.map(drop)
}

async fn a_replay_ends_even_if_its_messages_fail_again(t: Fixture) -> Result<()> {
    let (before, probe) = (bury(&t, &JOBS, &numbered(20, 1)).await?, t.probe());
    let running = t.bus.consumer(GROUP).on_raw(&JOBS, probe.deciding(refuse)).start().await?;
    t.within("the consumer to join", running.ready()).await?;
    ensure_eq!(t.bus.dead_letters("jobs", GROUP).replay(&Filter::all()).await?, 20);
    probe.distinct(20).await?;
    t.finish(running).await?;
    let after = t.dead_letters(&JOBS, GROUP, 20).await?;
    ensure!(
        after.len() == 20 && after.iter().all(|new| before.iter().all(|old| old.id() != new.id())),
        "{after:?}"
    );
    Ok(())
}

async fn discarding_removes_only_what_was_selected(t: Fixture) -> Result<()> {
    let mut letters = bury(&t, &JOBS, &numbered(5, 1)).await?;
    let (queue, unwanted) = (t.bus.dead_letters("jobs", GROUP), letters.remove(2));
    ensure_eq!(queue.discard(&Filter::all().ids([unwanted.id()])).await?, 1);
    ensure_eq!(queue.list().await?, letters);
    let probe = t.probe();
    t.finish(t.bus.consumer(GROUP).on_raw(&JOBS, probe.accepting()).start().await?).await?;
    probe.check_once_each(&[])
}

async fn two_operators_never_both_replay_one_dead_letter(t: Fixture) -> Result<()> {
    let (messages, probe) = (numbered(30, 1), t.probe());
    bury(&t, &JOBS, &messages).await?;
    let queues =
        [t.connect("").await?, t.connect("").await?].map(|bus| bus.dead_letters("jobs", GROUP));
    let all = Filter::all();
    let (first, second) = tokio::join!(queues[0].replay(&all), queues[1].replay(&all));
    ensure!(
        [first, second]
            .map(kind_of)
            .iter()
            .all(|kind| matches!(kind, None | Some(ErrorKind::Conflict)))
    );
    queues[0].replay(&Filter::all()).await?;
    let running = t.bus.consumer(GROUP).on_raw(&JOBS, probe.accepting()).start().await?;
    probe.distinct(messages.len()).await?;
    t.finish(running).await?;
    probe.check_once_each(&messages)
}

/// The second wants more than the first, so it must go on after they have collided.
async fn two_operators_who_replay_at_once_leave_nothing_behind(t: Fixture) -> Result<()> {
    let (messages, probe) = (numbered(4, 10), t.probe());
    let letters = bury(&t, &ORDERS, &messages).await?;
    let queues =
        [t.connect("").await?, t.connect("").await?].map(|bus| bus.dead_letters("orders", GROUP));
    let ids = |count| Filter::all().ids(letters.iter().take(count).map(DeadLetter::id));
    ensure_eq!(letters.len(), 40);
    let (some, all) = (ids(20), ids(40));
    let (first, second) = tokio::join!(queues[0].replay(&some), queues[1].replay(&all));
    for result in [&first, &second] {
        ensure!(matches!(kind_of(result.clone()), None | Some(ErrorKind::Conflict)), "{result:?}");
    }
    let left = queues[0].list().await?.len();
    ensure!(left == 0, "{left} were left, after {first:?} and {second:?}");
    let running = t.bus.consumer(GROUP).on_raw(&ORDERS, probe.accepting()).start().await?;
    probe.distinct(messages.len()).await?;
    t.finish(running).await?;
    probe.check_once_each(&messages).and(probe.check_key_order())
}

async fn a_replay_keeps_to_its_rate_and_can_be_stopped(t: Fixture) -> Result<()> {
    let letters = bury(&t, &JOBS, &numbered(12, 1)).await?;
    let (heard, queue) = (t.probe(), t.bus.dead_letters("jobs", GROUP));
    let hear = heard.clone();
    let paced = queue.clone().with_rate(NonZeroU32::new(10).context("no rate")?).with_progress(
        move |done| {
            hear.push(Sighting::new(&Message::default(), done as u32));
            if done == 7 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        },
    );
    let began = Instant::now();
    ensure_eq!(paced.replay(&Filter::all()).await?, 7);
    ensure!(began.elapsed() >= millis(600), "seven took {:?}", began.elapsed());
    ensure_eq!(Vec::from_iter(heard.seen().iter().map(|call| call.attempt)), [1, 2, 3, 4, 5, 6, 7]);
    ensure_eq!(queue.list().await?, letters[7..]);
    Ok(())
}

async fn a_replay_that_is_killed_halfway_loses_nothing(t: Fixture) -> Result<()> {
    let (messages, reports, probe) = (numbered(10, 20), Reports::new(&t), t.probe());
    bury(&t, &ORDERS, &messages).await?;
    let script = Script { replays_until: Some(messages.len() / 2), ..Script::default() };
    let child = Child::start(&t, &t.target.hasty_options, script, &reports).await?;
    // By then a batch is under way, whose replays may be stored and not yet removed.
    reports.started.count(1).await?;
    sleep(Duration::from_micros(fastrand::u64(..5000))).await;
    child.kill().await?;
    let (queue, mut rest) = (t.bus.dead_letters("orders", GROUP), 0);
    let running = t.bus.consumer(GROUP).on_raw(&ORDERS, probe.accepting()).start().await?;
    let finishing = async || {
        match queue.replay(&Filter::all()).await {
            // The claims of the dead last a while.
            Err(error) if error.kind() == ErrorKind::Conflict => sleep(millis(1000)).await,
            replayed => rest += replayed?,
        }
        let texts = std::collections::HashSet::<String>::from_iter(probe.texts());
        Ok((texts.len() == messages.len() && queue.list().await?.is_empty()).then_some(()))
    };
    t.eventually("the rest to be replayed", finishing).await?;
    t.finish(running).await?;
    ensure!(rest > 0, "the replay had ended before it was killed");
    ensure!(
        probe.seen().len() <= messages.len() + crate::child::REPLAY_BATCH,
        "{} came",
        probe.seen().len()
    );
    probe.check_key_order()
}

/// The first instance has lost its subscription while a second one dead-letters the message.
async fn a_replay_starts_afresh_in_an_instance_that_had_given_the_message_back(
    t: Fixture,
) -> Result<()> {
    let (probe, doorman) =
        (t.probe(), Arc::new(super::recovery::Doorman(tokio::sync::watch::Sender::new(false))));
    let second = t.group(&ORDERS, GROUP).await?.on_raw(&ORDERS, t.probe().deciding(refuse));
    let first = t.intercepted(doorman.clone()).await?.consumer(GROUP);
    let first = first.on_raw(&ORDERS, probe.deciding(super::order::stall)).start().await?;
    // A refusal stops a consumer that has never been ready.
    t.within("the consumer to join", first.ready()).await?;
    t.publish(&ORDERS, &[keyed("a", "stuck")]).await?;
    probe.count(1).await?;
    doorman.0.send_replace(true);
    let second = second.start().await?;
    t.dead_letters(&ORDERS, GROUP, 1).await?;
    second.stop().await?;
    t.bus.dead_letters(ORDERS.name(), GROUP).replay(&Filter::all()).await?;
    doorman.0.send_replace(false);
    ensure_eq!(probe.count(2).await?[1].attempt, 1);
    Ok(())
}
