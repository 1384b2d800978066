//! Requests, each sent once the last has its reply.

use std::time::Instant;

use anyhow::{Result, ensure};

use crate::job::{Job, Reading};
use crate::tally::{Mark, Measured};

/// `call` must return the reading that it is given, by way of the broker and a responder.
pub async fn time(
    job: &Job,
    mut call: impl AsyncFnMut(&Reading) -> Result<Reading>,
) -> Result<Measured> {
    let (mut reading, mut start, mut latencies) = (job.reading(), Mark::now(), Vec::new());
    for number in 0..job.total() {
        if number == job.warm_up() {
            start = Mark::now();
            latencies.clear();
        }
        reading.number = number;
        let sent = Instant::now();
        ensure!(call(&reading).await?.number == number, "the reply is another request's");
        latencies.push(sent.elapsed());
    }
    Ok(start.until(&Mark::now(), job.messages).with_latencies(&mut latencies))
}
