//! One timed run.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use crate::Backend;
use crate::ferry::{Ferry, SLOW_CONCURRENCY, SLOW_HANDLER};
use crate::job::{Client, GROUP, Job, Scenario, Subject};
use crate::pace::{Numbers, Pace};
use crate::tally::{Mark, Measured, Tally};

/// A run that has lost a message would wait for ever.
const PATIENCE: Duration = Duration::from_secs(600);

pub async fn client(backend: &Backend, job: &Job) -> Result<Box<dyn Client>> {
    match (job.subject, backend.raw) {
        (Subject::Raw | Subject::Naive, Some(connect)) => connect(job.clone()).await,
        _ => Ok(Box::new(Ferry((backend.open)(job.bus_url()).await?, job.clone()))),
    }
}

/// The topic and the backlog are there already, unless the broker lives in this process.
pub async fn measure(backend: &Backend, job: &Job) -> Result<Measured> {
    let tally = Arc::new(Tally::new(job));
    if job.subject == Subject::Ideal {
        return ideal(job, tally).await;
    }
    let (client, timed) = (client(backend, job).await?, job.warm_up()..job.total());
    let bus = if backend.is_in_process { Some((backend.open)(job.bus_url()).await?) } else { None };
    if let Some(bus) = &bus {
        bus.provision(job.topic(), GROUP).await?;
        if !matches!(job.scenario, Scenario::Publish | Scenario::Latency) {
            client.publish(Numbers::at_once(0..job.total())).await?;
        }
    }
    let running = async {
        match job.scenario {
            Scenario::Publish => {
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
            _ => client.consume(tally.clone()).await?,
        }
        tally.measured()
    };
    tokio::time::timeout(PATIENCE, running).await.context("the run did not end")?
}

async fn ideal(job: &Job, tally: Arc<Tally>) -> Result<Measured> {
    for worker in 0..SLOW_CONCURRENCY as u64 {
        let (tally, numbers) = (tally.clone(), (worker..job.total()).step_by(SLOW_CONCURRENCY));
        tokio::spawn(async move {
            for number in numbers {
                tokio::time::sleep(SLOW_HANDLER).await;
                tally.add(number);
            }
        });
    }
    tally.complete().await;
    tally.measured()
}
