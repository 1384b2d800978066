//! One run of ferrybus or of a baseline.

use std::sync::Arc;

use anyhow::Result;

use crate::Backend;
use crate::ferry::Ferry;
use crate::job::{Client, Job, SLOW_CONCURRENCY, SLOW_HANDLER, Subject};
use crate::pace::Numbers;
use crate::run::run;
use crate::tally::{Measured, Tally};

pub async fn client(backend: &Backend, job: &Job) -> Result<Box<dyn Client>> {
    match (job.subject, backend.raw) {
        (Subject::Raw | Subject::Naive, Some(connect)) => connect(job.clone()).await,
        _ => Ok(Box::new(Ferry((backend.open)(job.bus_url()).await?, job.clone()))),
    }
}

/// The topic and the backlog are there already, unless the broker lives in this process.
pub async fn measure(backend: &Backend, job: &Job) -> Result<Measured> {
    if job.subject == Subject::Ideal {
        return ideal(job).await;
    }
    #[cfg(feature = "built-in")]
    if job.scenario.uses_event_store() {
        return crate::eventstore::measure(job).await;
    } else if job.scenario.uses_outbox() {
        return crate::outbox::measure((backend.open)(job.bus_url()).await?, job).await;
    }
    #[cfg(feature = "built-in")]
    let _snapshot = match (job.scenario, job.subject) {
        (crate::Scenario::HeldSnapshot, Subject::Ferrybus) => {
            Some(crate::raw::postgres::hold_snapshot(job).await?)
        }
        _ => None,
    };
    let client = client(backend, job).await?;
    let bus = if backend.is_in_process { Some((backend.open)(job.bus_url()).await?) } else { None };
    if let Some(bus) = &bus {
        for group in job.groups() {
            bus.provision(job.topic(), group).await?;
        }
        if !job.scenario.publishes() {
            client.publish(Numbers::at_once(0..job.total())).await?;
        }
    }
    run(&*client, job).await
}

async fn ideal(job: &Job) -> Result<Measured> {
    let tally = Arc::new(Tally::new(job));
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
