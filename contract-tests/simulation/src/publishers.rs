//! The processes that publish. Each has keys of its own, since order holds within one bus.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering;
use std::time::Duration;

use ferrybus::{Bus, ErrorKind, Message, Publish};
use futures_util::future::join_all;
use tokio::time::{Instant, sleep};

use crate::broker::TOPICS;
use crate::consumers::{NEW_TYPE, OLD_TYPE};
use crate::scenario::HOT_KEY_WAIT;
use crate::trace::{Event, Name, Nature};
use crate::world::World;

fn name(world: &World, key: Option<u16>, nature: Nature) -> Name {
    Name { key, number: world.messages_named.fetch_add(1, Ordering::Relaxed), nature }
}

fn offer(world: &World, bus: &Bus, name: Name, is_behind_refusal: bool) -> Publish {
    let is_new = world.is_deployed.load(Ordering::Relaxed) && fastrand::u8(..4) == 0;
    let padding = if name.nature == Nature::TooLarge { 3000 } else { 0 };
    let payload = serde_json::to_string(&name).expect("JSON") + &" ".repeat(padding);
    // Publishing would take the id and the time from outside the simulation.
    let mut message = Message::new(payload)
        .with_id(&name.number.to_string())
        .with_header("ce_time", "2027-01-15T08:00:00Z")
        .with_type(if is_new { NEW_TYPE } else { OLD_TYPE });
    if let Some(key) = name.key {
        message = message.with_key(key.to_string());
    }
    world.trace.add(Event::Offered { name, is_behind_refusal });
    bus.publish_message(&TOPICS[usize::from(name.key.is_some())], message)
}

/// Makes all the calls, and only then looks at their results.
async fn burst(world: &World, bus: &Bus, names: Vec<Name>) {
    let mut refused_keys = BTreeSet::new();
    let mut offer = |name: Name| {
        let publish =
            offer(world, bus, name, name.key.is_some_and(|key| refused_keys.contains(&key)));
        refused_keys.extend(name.key.filter(|_| name.nature == Nature::TooLarge));
        async move {
            let event = match publish.await.map_err(|error| error.kind()) {
                Ok(()) => Event::Confirmed(name),
                Err(ErrorKind::TooLarge | ErrorKind::EarlierSendFailed) => {
                    Event::PublishFailed { name, is_certain: true }
                }
                Err(_) => Event::PublishFailed { name, is_certain: false },
            };
            world.trace.add(event);
        }
    };
    join_all(Vec::from_iter(names.into_iter().map(&mut offer))).await;
}

fn nature(world: &World) -> Nature {
    let workload = &world.scenario.workload;
    if world.killers.load(Ordering::Relaxed) < workload.most_killers && fastrand::u8(..20) == 0 {
        world.killers.fetch_add(1, Ordering::Relaxed);
        return Nature::KillsTheProcess;
    }
    let chosen = workload.natures.iter().find(|(_, share)| fastrand::u32(..1000) < *share);
    chosen.map_or(Nature::Healthy, |(nature, _)| *nature)
}

pub async fn publish(world: &World, publisher: u16) {
    let (workload, (process, bus)) = (&world.scenario.workload, world.new_process());
    let bus = bus.with_timeout(workload.publish_timeout);
    if let Some(count) = workload.hot_key.filter(|_| publisher == 0) {
        let natures =
            [Nature::Waits(HOT_KEY_WAIT)].into_iter().chain((0..count).map(|_| Nature::Healthy));
        burst(world, &bus, natures.map(|nature| name(world, Some(0), nature)).collect()).await;
    }
    for _ in 0..workload.bursts {
        sleep(Duration::from_millis(fastrand::u64(..=workload.longest_gap.as_millis() as u64)))
            .await;
        let failing_calls = world.broker.look(|state| state.weather.failing_calls);
        if fastrand::u32(..1000) < failing_calls {
            process.cut_off_until(Instant::now() + Duration::from_millis(fastrand::u64(..5000)));
        }
        let next = |_| {
            let key = 1 + publisher * workload.keys + fastrand::u16(..workload.keys);
            name(world, fastrand::bool().then_some(key), nature(world))
        };
        burst(world, &bus, (0..fastrand::u32(1..=workload.largest_burst)).map(next).collect())
            .await;
    }
    bus.close().await;
}

/// A healthy message for each partition, on keys that nobody else uses.
pub async fn trickle(world: &World, bus: &Bus) {
    let keys = (0..world.scenario.partitions as u16).map(|partition| Some(1000 + partition));
    let names = keys.chain([None]).map(|key| name(world, key, Nature::Healthy));
    burst(world, bus, names.collect()).await;
}
