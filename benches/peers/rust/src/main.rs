//! Runs one job with a Rust peer, timed by the same code as ferrybus.

#[path = "../../../src/appends.rs"]
mod appends;
#[allow(dead_code)]
#[path = "../../../src/job.rs"]
mod job;
#[path = "../../../src/pace.rs"]
mod pace;
#[path = "../../../src/run.rs"]
mod run;
#[allow(dead_code)]
#[path = "../../../src/tally.rs"]
mod tally;
mod with_cqrs_es;
mod with_pgmq;
mod with_ruststream;
mod with_shove;
mod work;

use std::sync::LazyLock;

use anyhow::Result;
use ferrybus::IntegrationEvent;
use ferrybus::adapter::BrokerUrl;

use crate::job::{Job, Reading, Subject};
use crate::pace::Numbers;
use crate::tally::Measured;

const TYPE: &str = "ce-type";

/// shove's topics are statics, and their names come from the job.
static JOB: LazyLock<Job> = LazyLock::new(|| {
    serde_json::from_str(&std::env::var(job::JOB).expect("a job")).expect("a job in JSON")
});

fn is_kafka() -> bool {
    JOB.backend == "kafka"
}

fn address() -> Result<String> {
    let url = BrokerUrl::parse(&JOB.url)?;
    Ok(if is_kafka() { url.address().to_owned() } else { url.without_options()? })
}

fn headers() -> [(&'static str, String); 7] {
    [
        ("ce-dataversion", "1".into()),
        ("ce-id", uuid::Uuid::now_v7().to_string()),
        ("ce-source", "/bench".into()),
        ("ce-specversion", "1.0".into()),
        ("ce-time", format!("{:.3}", jiff::Timestamp::now())),
        (TYPE, Reading::NAME.into()),
        ("content-type", "application/json".into()),
    ]
}

async fn measure() -> Result<Measured> {
    let client = match JOB.subject {
        Subject::CqrsEs => return with_cqrs_es::measure().await,
        Subject::Pgmq => with_pgmq::connect().await?,
        Subject::Shove => with_shove::connect().await?,
        _ => with_ruststream::connect().await?,
    };
    if JOB.fills {
        client.publish(Numbers::at_once(0..JOB.total())).await?;
        return Ok(Measured::default());
    }
    run::run(&*client, &JOB).await
}

fn main() -> Result<()> {
    let runtime = tokio::runtime::Runtime::new()?;
    println!("{}", serde_json::to_string(&runtime.block_on(measure())?)?);
    runtime.shutdown_background();
    Ok(())
}
