//! ferrybus, as its README shows it.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use ferrybus::{Bus, Context};

use crate::workload::{Finish, GROUP, Reading, Workload};

/// How many publishes the caller leaves unawaited.
const IN_FLIGHT: usize = 16_384;

pub async fn publish(bus: &Bus, workload: Workload) -> Result<Duration> {
    let mut reading = workload.reading();
    let mut send = async |numbers: Range<u64>| {
        let mut window = VecDeque::new();
        for number in numbers {
            reading.number = number;
            window.push_back(bus.publish(&reading));
            if window.len() == IN_FLIGHT
                && let Some(oldest) = window.pop_front()
            {
                oldest.await?;
            }
        }
        for publish in window {
            publish.await?;
        }
        anyhow::Ok(())
    };
    send(0..workload.warm_up()).await?;
    let start = Instant::now();
    send(workload.warm_up()..workload.total()).await?;
    Ok(start.elapsed())
}

pub async fn consume(bus: &Bus, workload: Workload) -> Result<Duration> {
    let finish = Arc::new(Finish::new(workload));
    let handler = async |reading: Reading, cx: Context<Arc<Finish>>| {
        cx.state().add(&reading);
        Ok(())
    };
    bus.consumer(GROUP).state(finish.clone()).on(handler).run_until(finish.reached()).await?;
    finish.elapsed()
}
