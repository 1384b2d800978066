//! Dead letters that ferrybus did not write.

mod kafka;
mod pubsub;
mod rabbitmq;
mod sqs;

use anyhow::Result;
use ferrybus::{DeadLetter, DeadLetters};
use ferrybus_contract_tests::{Fixture, Target};

pub fn add_cases(broker: &str, target: Target) -> Target {
    match broker {
        "kafka" => kafka::add_cases(target),
        "pubsub" => pubsub::add_cases(target),
        "rabbitmq" => rabbitmq::add_cases(target),
        "sqs" => sqs::add_cases(target),
        _ => target,
    }
}

async fn wait_for(t: &Fixture, queue: &DeadLetters, count: usize) -> Result<Vec<DeadLetter>> {
    let listing = async || Ok(Some(queue.list().await?).filter(|letters| letters.len() >= count));
    t.eventually("the dead letters", listing).await
}
