//! What is done to a run.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::lock;
use crate::scenario::{Fault, Outage};
use crate::trace::Event;
use crate::world::World;

/// Returns once the last fault has ended.
pub async fn inflict(world: &World) {
    let scenario = &world.scenario;
    let faults = async {
        for (wait, fault) in &scenario.faults {
            sleep(*wait).await;
            strike(world, *fault).await;
        }
    };
    let outages = async {
        for Outage { from, length, symptom } in &scenario.outages {
            sleep(from.saturating_sub(world.trace.elapsed())).await;
            *lock(&world.outage) = Some(*symptom);
            world.trace.add(Event::OutageBegan);
            sleep(*length).await;
            *lock(&world.outage) = None;
            world.trace.add(Event::OutageEnded);
        }
    };
    let upgrade = async {
        let Some(from) = scenario.upgrade else { return };
        sleep(from).await;
        for seat in &world.seats {
            world.trace.add(Event::Fault("an upgrade".into()));
            seat.upgrade();
            sleep(Duration::from_millis(fastrand::u64(..15_000))).await;
        }
    };
    tokio::join!(faults, outages, upgrade);
}

async fn strike(world: &World, fault: Fault) {
    let seat = &world.seats[fastrand::usize(..world.seats.len())];
    let Some(process) = seat.process() else { return };
    world.trace.add(Event::Fault(format!("{fault:?} for process {}", process.id)));
    match fault {
        Fault::Kill => world.kill(&process),
        Fault::CrashLoop => {
            let longest_life = [2000, 20_000][fastrand::usize(..2)];
            for _ in 0..10 {
                seat.process().into_iter().for_each(|process| world.kill(&process));
                sleep(Duration::from_millis(fastrand::u64(..longest_life))).await;
            }
        }
        Fault::CleanRestart => seat.restart(),
        Fault::Revocation => world.broker.change(|state| state.rebalance()),
        Fault::LostLease => world.broker.change(|state| state.disconnect(process.id)),
        Fault::Partition(length) => {
            process.cut_off_until(Instant::now() + length);
            world.broker.change(|state| state.fall_silent(process.id, Some(length)));
            sleep(length).await;
            world.broker.change(|_| ());
        }
        Fault::Duplicate => world.broker.change(|state| state.duplicate()),
        Fault::Pause(length) => {
            seat.set_paused(world, true);
            sleep(length).await;
            seat.set_paused(world, false);
        }
    }
}
