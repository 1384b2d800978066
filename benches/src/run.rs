//! The timed part of a run, the same for every client.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use crate::job::{Client, Job, Scenario};
use crate::pace::{Numbers, Pace};
use crate::tally::{Mark, Measured, Tally};

/// A run that has lost a message would wait for ever.
const PATIENCE: Duration = Duration::from_secs(600);

/// In a steady flow, the publisher sends so many at a time, and stays at most twice as far ahead.
const FLOW_STEP: u64 = 5000;

async fn flow(client: &dyn Client, tally: &Tally, total: u64) -> Result<()> {
    for first in (0..total).step_by(FLOW_STEP as usize) {
        while tally.count() + FLOW_STEP < first {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        client.publish(Numbers::at_once(first..total.min(first + FLOW_STEP))).await?;
    }
    Ok(())
}

pub async fn run(client: &dyn Client, job: &Job) -> Result<Measured> {
    let (tally, timed) = (Arc::new(Tally::new(job)), job.warm_up()..job.total());
    let running = async {
        match job.scenario {
            Scenario::Publish | Scenario::Fanout => {
                client.publish(Numbers::at_once(0..job.warm_up())).await?;
                let start = Mark::now();
                client.publish(Numbers::at_once(timed)).await?;
                return Ok(start.until(&Mark::now(), job.messages));
            }
            Scenario::Latency => {
                let offer = async {
                    client.publish(Numbers::at_once(0..job.warm_up())).await?;
                    tally.warmed_up().await;
                    let pace = Pace { start: Instant::now(), first: timed.start, rate: job.rate };
                    client
                        .publish(Numbers {
                            range: timed,
                            pace: Some(*tally.pace.get_or_init(|| pace)),
                        })
                        .await
                };
                tokio::try_join!(client.consume(tally.clone()), offer)?;
            }
            Scenario::RequestReply => return client.round_trips().await,
            Scenario::HeldSnapshot => {
                tokio::try_join!(client.consume(tally.clone()), flow(client, &tally, job.total()))?;
            }
            _ => client.consume(tally.clone()).await?,
        }
        tally.measured()
    };
    tokio::time::timeout(PATIENCE, running).await.context("the run did not end")?
}
