//! Listing, replaying and discarding dead letters.

use ferrybus::DeadLetter;
use tokio::sync::Semaphore;

use super::prelude::*;

cases!("replay":
    listing_changes_nothing,
    a_replay_reaches_only_the_failed_group,
    a_replay_keeps_the_order_of_a_key,
    a_replay_never_runs_beside_its_key,
    a_replay_ends_even_if_its_messages_fail_again,
    an_edited_replay_carries_the_new_payload,
    discarding_removes_only_what_was_selected,
    two_operators_never_both_replay_one_dead_letter,
);

/// Dead-letters these messages, and leaves no consumer running.
async fn bury(t: &Fixture, topic: &Topic, messages: &[Message]) -> Result<Vec<DeadLetter>> {
    let probe = t.probe();
    let running =
        t.group(topic, GROUP).await?.on_raw(topic, probe.deciding(refuse)).start().await?;
    t.publish(topic, messages).await?;
    probe.distinct(messages.len()).await?;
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
        let (healthy, mended) = (t.probe(), t.probe());
        let bystander =
            t.group(topic, "healthy").await?.on_raw(topic, healthy.accepting()).start().await?;
        bury(&t, topic, &[keyed("a", "job").with_id("one")]).await?;
        let queue = t.bus.dead_letters(topic.name(), GROUP);
        ensure_eq!(queue.replay(|_| true).await?, 1);
        let running = t.bus.consumer(GROUP).on_raw(topic, mended.accepting()).start().await?;
        let replayed = mended.text("job").await?;
        ensure_eq!((replayed.attempt, replayed.message.id()), (1, Some("one")));
        healthy.count(1).await?;
        tokio::try_join!(t.finish(running), t.finish(bystander))?;
        ensure_eq!(
            (healthy.seen().len(), mended.seen().len(), queue.list().await?.len()),
            (1, 1, 0)
        );
    }
    Ok(())
}

async fn a_replay_keeps_the_order_of_a_key(t: Fixture) -> Result<()> {
    let (probe, messages) = (t.probe(), numbered(30, 10));
    bury(&t, &ORDERS, &messages).await?;
    ensure_eq!(t.bus.dead_letters("orders", GROUP).replay(|_| true).await?, messages.len());
    let _running = t.bus.consumer(GROUP).on_raw(&ORDERS, probe.accepting()).start().await?;
    probe.distinct(messages.len()).await?;
    probe.check_key_order()
}

async fn a_replay_never_runs_beside_its_key(t: Fixture) -> Result<()> {
    bury(&t, &ORDERS, &[keyed("a", "old"), keyed("b", "other")]).await?;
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
    t.publish(&ORDERS, &[keyed("a", "new")]).await?;
    started.text("new").await?;
    t.bus.dead_letters("orders", GROUP).replay(|_| true).await?;
    done.text("other").await?;
    // Once a later message of the other key is through, the replay has had its chance to start.
    t.publish(&ORDERS, &[keyed("b", "last")]).await?;
    done.text("last").await?;
    ensure_eq!(started.texts(), ["new", "other", "last"]);
    gate.add_permits(1);
    done.text("old").await.map(drop)
}

async fn a_replay_ends_even_if_its_messages_fail_again(t: Fixture) -> Result<()> {
    let (before, probe) = (bury(&t, &JOBS, &numbered(20, 1)).await?, t.probe());
    let running = t.bus.consumer(GROUP).on_raw(&JOBS, probe.deciding(refuse)).start().await?;
    t.within("the consumer to join", running.ready()).await?;
    ensure_eq!(t.bus.dead_letters("jobs", GROUP).replay(|_| true).await?, 20);
    probe.distinct(20).await?;
    t.finish(running).await?;
    let after = t.dead_letters(&JOBS, GROUP, 20).await?;
    ensure!(
        after.len() == 20 && after.iter().all(|new| before.iter().all(|old| old.id() != new.id())),
        "{after:?}"
    );
    Ok(())
}

async fn an_edited_replay_carries_the_new_payload(t: Fixture) -> Result<()> {
    let (letters, probe) =
        (bury(&t, &JOBS, &[Message::new("tpyo").with_header("kept", "yes")]).await?, t.probe());
    let (queue, id) = (t.bus.dead_letters("jobs", GROUP), letters[0].id());
    let too_much = vec![0; t.bus.capabilities().max_message_bytes];
    ensure_eq!(
        kind_of(queue.replay_edited(id, |message| message.with_payload(too_much.clone())).await),
        Some(ErrorKind::TooLarge)
    );
    ensure_eq!(
        kind_of(queue.replay_edited("unknown", |message| message).await),
        Some(ErrorKind::NotFound)
    );
    queue.replay_edited(id, |message| message.with_payload("typo")).await?;
    let _running = t.bus.consumer(GROUP).on_raw(&JOBS, probe.accepting()).start().await?;
    ensure_eq!(probe.text("typo").await?.message.headers().get_str("kept"), Some("yes"));
    Ok(())
}

async fn discarding_removes_only_what_was_selected(t: Fixture) -> Result<()> {
    let mut letters = bury(&t, &JOBS, &numbered(5, 1)).await?;
    let (queue, unwanted) = (t.bus.dead_letters("jobs", GROUP), letters.remove(2));
    ensure_eq!(queue.discard(|letter| letter.id() == unwanted.id()).await?, 1);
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
    let (first, second) = tokio::join!(queues[0].replay(|_| true), queues[1].replay(|_| true));
    ensure!(
        [first, second]
            .map(kind_of)
            .iter()
            .all(|kind| matches!(kind, None | Some(ErrorKind::Conflict)))
    );
    queues[0].replay(|_| true).await?;
    let running = t.bus.consumer(GROUP).on_raw(&JOBS, probe.accepting()).start().await?;
    probe.distinct(messages.len()).await?;
    t.finish(running).await?;
    probe.check_once_each(&messages)
}
