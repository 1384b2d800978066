//! Order per key, kept across retries.

use std::collections::HashSet;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use tokio::sync::{Barrier, Semaphore};

use super::prelude::*;
use crate::child::{Child, Reports, Script};

cases!("order":
    order_holds_at_high_concurrency,
    order_holds_across_retries,
    a_failing_message_holds_back_only_its_own_key,
    a_blocked_keys_backlog_does_not_hold_back_other_keys => OtherBrokers,
    keys_of_one_partition_run_in_parallel,
    finished_messages_do_not_fill_the_window,
    a_dead_letter_lets_its_key_go_on,
    a_key_stays_with_its_instance_while_its_handler_runs => Patient,
    order_holds_while_instances_come_and_go,
    order_holds_between_instances_with_different_prefetch,
);

const ONE_PARTITION: Topic = ORDERS.with_partitions(1);

async fn order_holds_at_high_concurrency(t: Fixture) -> Result<()> {
    let (probe, overlapped) = (t.probe(), Arc::new(AtomicBool::new(false)));
    let (busy, flag) = (Arc::new(Mutex::new(HashSet::new())), overlapped.clone());
    let work = move |sighting: Sighting| {
        let (busy, flag, key) = (busy.clone(), flag.clone(), sighting.message.key().cloned());
        async move {
            flag.fetch_or(
                !busy.lock().is_ok_and(|mut busy| busy.insert(key.clone())),
                Ordering::SeqCst,
            );
            sleep(millis(fastrand::u64(0..3))).await;
            busy.lock().map(|mut busy| _ = busy.remove(&key)).map_err(|_| "poisoned".into())
        }
    };
    let consumer = t.group(&ORDERS, GROUP).await?;
    t.publish(&ORDERS, &numbered(20, 40)).await?;
    let _running =
        consumer.concurrency(128).on_raw(&ORDERS, probe.completing(work)).start().await?;
    probe.distinct(800).await?;
    ensure!(!overlapped.load(Ordering::SeqCst), "two messages of one key ran at once");
    probe.check_key_order()
}

async fn order_holds_across_retries(t: Fixture) -> Result<()> {
    let (probe, messages) = (t.probe(), numbered(8, 15));
    let flaky = async |sighting: Sighting| fail_if(sighting.attempt < 3 && fastrand::u8(..4) == 0);
    let running =
        t.group(&ORDERS, GROUP).await?.on_raw(&ORDERS, probe.completing(flaky)).start().await?;
    t.publish(&ORDERS, &messages).await?;
    ensure!(
        probe.distinct(messages.len()).await?.iter().any(|sighting| sighting.attempt > 1),
        "nothing was retried"
    );
    t.finish(running).await?;
    probe.check_key_order()?;
    probe.check_once_each(&messages)
}

pub(super) fn stall(sighting: &Sighting) -> HandlerResult {
    if sighting.text == "stuck" { Err(HandlerError::retry_after(NEVER, "stuck")) } else { Ok(()) }
}

async fn a_failing_message_holds_back_only_its_own_key(t: Fixture) -> Result<()> {
    let (consumer, probe) = (t.group(&ONE_PARTITION, GROUP).await?, t.probe());
    t.publish(&ONE_PARTITION, &[keyed("a", "stuck"), keyed("a", "behind"), keyed("b", "beside")])
        .await?;
    let _running =
        consumer.concurrency(1).on_raw(&ONE_PARTITION, probe.deciding(stall)).start().await?;
    probe.distinct(2).await?;
    t.publish(&ONE_PARTITION, &[keyed("b", "later")]).await?;
    probe.text("later").await?;
    probe.check_once_each(&["stuck", "beside", "later"].map(Message::new))
}

/// The consumer is then killed, with the backlog set aside, and its successor must get that in order.
async fn a_blocked_keys_backlog_does_not_hold_back_other_keys(t: Fixture) -> Result<()> {
    let (reports, backlog) = (Reports::new(&t), t.target.backlog);
    drop(t.group(&ORDERS, GROUP).await?);
    // Fifty thousand of these would not fit under the limit on memory.
    let hot = |n| keyed("hot", &format!("hot:{n}{:3000}", ""));
    t.publish(&ORDERS, &Vec::from_iter((0..=backlog).map(hot))).await?;
    // Some of them share its partition.
    let others = numbered(24, 4);
    t.publish(&ORDERS, &others[..48]).await?;
    let (stalls, prefetch) = (Some("hot:0".to_owned()), Some((backlog / 8).min(1024)));
    let script = Script { ordered: true, stalls, prefetch, ..Script::default() };
    let child = Child::start(&t, "", script, &reports).await?;
    // The whole backlog must be read first, while other brokers' heaviest cases share the cores.
    reports.done.with_patience(3 * t.target.patience).distinct(48).await?;
    t.publish(&ORDERS, &others[48..]).await?;
    reports.done.distinct(others.len()).await?;
    let peak = child.peak_bytes();
    ensure!(peak < Some(150_000_000), "the consumer took {peak:?} bytes");
    child.kill().await?;
    let _running = t.bus.consumer(GROUP).on_raw(&ORDERS, reports.done.accepting()).start().await?;
    for part in 1..=4 {
        reports.done.distinct(others.len() + 1 + backlog * part / 4).await?;
    }
    reports.done.check_key_order()
}

async fn keys_of_one_partition_run_in_parallel(t: Fixture) -> Result<()> {
    let (probe, together) = (t.probe(), Arc::new(Barrier::new(32)));
    let meet = move |_| {
        let together = together.clone();
        async move {
            together.wait().await;
            Ok(())
        }
    };
    let consumer = t.group(&ONE_PARTITION, GROUP).await?.concurrency(32);
    let _running = consumer.on_raw(&ONE_PARTITION, probe.completing(meet)).start().await?;
    t.publish(&ONE_PARTITION, &numbered(32, 1)).await?;
    probe.distinct(32).await.map(drop)
}

async fn finished_messages_do_not_fill_the_window(t: Fixture) -> Result<()> {
    let (consumer, probe) = (t.group(&ONE_PARTITION, GROUP).await?, t.probe());
    t.publish(&ONE_PARTITION, &[vec![keyed("a", "stuck")], numbered(10, 15)].concat()).await?;
    let _running =
        consumer.prefetch(8).on_raw(&ONE_PARTITION, probe.deciding(stall)).start().await?;
    probe.distinct(151).await.map(drop)
}

async fn a_dead_letter_lets_its_key_go_on(t: Fixture) -> Result<()> {
    let probe = t.probe();
    let handler = probe.deciding(|sighting| fail_if(sighting.text == "bad"));
    let _running = t.group(&ORDERS, GROUP).await?.on_raw(&ORDERS, handler).start().await?;
    t.publish(&ORDERS, &[keyed("a", "bad"), keyed("a", "good")]).await?;
    probe.text("good").await?;
    ensure_eq!(probe.texts(), ["bad", "bad", "bad", "good"]);
    ensure_eq!(t.dead_letters(&ORDERS, GROUP, 1).await?.len(), 1);
    Ok(())
}

/// A second instance joins while a handler of every key is running in the first.
async fn a_key_stays_with_its_instance_while_its_handler_runs(t: Fixture) -> Result<()> {
    const KEYS: usize = 12;
    let (started, done, overlaps) = (t.probe(), t.probe(), t.probe());
    let (turns, gate) =
        (Arc::new([const { Semaphore::const_new(1) }; KEYS]), Arc::new(Semaphore::new(0)));
    let instance = async || {
        let (started, overlaps, turns, gate) =
            (started.clone(), overlaps.clone(), turns.clone(), gate.clone());
        let work = move |call: Sighting| {
            let (started, overlaps, turns, gate) =
                (started.clone(), overlaps.clone(), turns.clone(), gate.clone());
            async move {
                let key: usize = call.text[1..].split(':').next().unwrap_or_default().parse()?;
                // A handler that is cancelled gives its turn up too.
                let _turn = turns[key].try_acquire().inspect_err(|_| overlaps.push(call.clone()));
                started.push(call);
                Ok(gate.acquire().await.map(drop)?)
            }
        };
        anyhow::Ok(
            t.group(&ORDERS, GROUP).await?.on_raw(&ORDERS, done.completing(work)).start().await?,
        )
    };
    let _first = instance().await?;
    t.publish(&ORDERS, &numbered(KEYS, 1)).await?;
    started.distinct(KEYS).await?;
    let second = instance().await?;
    // It may not be ready before the first has let go.
    drop(tokio::time::timeout(millis(3000), second.ready()).await);
    t.publish(&ORDERS, &numbered(KEYS, 2)[KEYS..]).await?;
    // A broker has this long to move the keys too early.
    drop(tokio::time::timeout(millis(5000), overlaps.count(1)).await);
    ensure!(overlaps.seen().is_empty(), "{:?} ran on two instances at once", overlaps.texts());
    gate.add_permits(1);
    done.distinct(2 * KEYS).await?;
    done.check_key_order()
}

/// Handovers come while messages wait for a retry, and while others are fetched but not started.
async fn order_holds_while_instances_come_and_go(t: Fixture) -> Result<()> {
    let (probe, messages, settled) =
        (t.probe(), numbered(16, 30), Arc::new(AtomicBool::new(false)));
    let instance = async || {
        let settled = settled.clone();
        let work = move |sighting: Sighting| {
            let blocked = ["k0:1", "k1:20"].contains(&sighting.text.as_str())
                && !settled.load(Ordering::SeqCst);
            async move {
                sleep(millis(20)).await;
                fail_if(blocked)
            }
        };
        let retry = QUICK.attempts(u32::MAX).backoff(millis(200)).multiplier(1.0);
        let consumer = t.group(&ORDERS, GROUP).await?.retry(retry).concurrency(2);
        anyhow::Ok(consumer.on_raw(&ORDERS, probe.completing(work)).start().await?)
    };
    let mut oldest = instance().await?;
    t.publish(&ORDERS, &messages).await?;
    for handover in 1..=3 {
        probe.distinct(60 * handover).await?;
        let next = instance().await?;
        t.within("the instance to join", next.ready()).await?;
        std::mem::replace(&mut oldest, next).stop().await?;
    }
    settled.store(true, Ordering::SeqCst);
    probe.distinct(messages.len()).await?;
    ensure_eq!(t.dead_letters(&ORDERS, GROUP, 0).await?.len(), 0);
    probe.check_key_order()
}

/// The second instance gives back only a few of the messages that the first one did.
async fn order_holds_between_instances_with_different_prefetch(t: Fixture) -> Result<()> {
    drop(t.group(&ONE_PARTITION, GROUP).await?);
    t.publish(&ONE_PARTITION, &numbered(1, 50)).await?;
    for prefetch in [100, 3] {
        let probe = t.probe();
        let stalling = probe.deciding(|_| Err(HandlerError::retry_after(NEVER, "stuck")));
        t.bus
            .consumer(GROUP)
            .prefetch(prefetch)
            .on_raw(&ONE_PARTITION, stalling)
            .run_until(probe.count(1))
            .await?;
    }
    let probe = t.probe();
    let _running = t.bus.consumer(GROUP).on_raw(&ONE_PARTITION, probe.accepting()).start().await?;
    probe.distinct(50).await?;
    probe.check_key_order()
}
