//! shove. Its `publish_batch` takes no headers, so each message is published by itself.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use ferrybus::adapter::async_trait;
use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt};
use shove::kafka::KafkaConfig;
use shove::rabbitmq::RabbitMqConfig;
use shove::{
    Backend, BatchConsumerOptions, BatchMessageHandler, Broker, ConsumerOptions,
    HasBatchConsumption, Kafka, MessageHandler, MessageMetadata, Outcome, Publisher, RabbitMq,
    SequenceFailure, SequencedTopic, Topic, TopologyBuilder,
};

use crate::job::{BATCH, BATCH_WAIT, Client, KEYS, Reading, SLOW_CONCURRENCY, Scenario, TOPIC};
use crate::pace::Numbers;
use crate::tally::Tally;
use crate::work::{RETRY_DELAY, Work};
use crate::{JOB, TYPE, address, headers, is_kafka};

const PATIENCE: Duration = Duration::from_secs(30);
const SHARDS: u16 = 6;

fn topology() -> TopologyBuilder {
    TopologyBuilder::new(JOB.name(TOPIC.name())).hold_queue(RETRY_DELAY).dlq()
}

shove::define_topic!(Readings, Reading, topology().build());
shove::define_sequenced_topic!(
    Steps,
    Reading,
    |reading: &Reading| (reading.number % KEYS).to_string(),
    topology().sequenced(SequenceFailure::Skip).routing_shards(SHARDS).build()
);

fn type_of(about: &MessageMetadata) -> Option<&str> {
    about.headers.get(TYPE).map(String::as_str)
}

struct Handler;

impl<T: Topic<Message = Reading>> MessageHandler<T> for Handler {
    type Context = Arc<Work>;

    async fn handle(&self, reading: Reading, about: MessageMetadata, work: &Arc<Work>) -> Outcome {
        if work.route(type_of(&about), reading.number).await {
            Outcome::Ack
        } else {
            Outcome::Retry
        }
    }
}

impl BatchMessageHandler<Readings> for Handler {
    type Context = Arc<Work>;

    async fn handle_batch(
        &self,
        all: Vec<(Reading, MessageMetadata)>,
        work: &Arc<Work>,
    ) -> Outcome {
        for (reading, about) in all {
            work.route(type_of(&about), reading.number).await;
        }
        Outcome::Ack
    }
}

struct Shove<B: Backend> {
    broker: Broker<B>,
    publisher: Publisher<B>,
    consumers: usize,
    prefetch: u16,
}

async fn open<B: HasBatchConsumption>(
    broker: Broker<B>,
    consumers: usize,
    prefetch: u16,
) -> Result<Box<dyn Client>> {
    match JOB.scenario {
        Scenario::SlowOrdered => broker.topology().declare::<Steps>().await?,
        _ => broker.topology().declare::<Readings>().await?,
    }
    Ok(Box::new(Shove { publisher: broker.publisher().await?, broker, consumers, prefetch }))
}

pub async fn connect() -> Result<Box<dyn Client>> {
    if is_kafka() {
        let linger = if JOB.scenario == Scenario::Latency { 0 } else { 5 };
        let config = KafkaConfig::new(address()?).with_producer_linger_ms(linger);
        // An ordered consumer handles one message at a time, so each partition gets its own.
        return open(Broker::<Kafka>::new(config).await?, SHARDS.into(), 1024).await;
    }
    let (consumers, prefetch) = match JOB.scenario {
        // The prefetch of each shard is its concurrency.
        Scenario::SlowOrdered => (1, (SLOW_CONCURRENCY as u16).div_ceil(SHARDS)),
        Scenario::ConsumeBatch => (8, 100),
        _ => (32, 100),
    };
    open(Broker::<RabbitMq>::new(RabbitMqConfig::new(address()?)).await?, consumers, prefetch).await
}

impl<B: HasBatchConsumption> Shove<B> {
    async fn serve(&self, work: &Arc<Work>) -> Result<()> {
        if JOB.scenario == Scenario::ConsumeBatch {
            let options = BatchConsumerOptions::new()
                .with_max_batch_size(BATCH)
                .with_max_batch_age(BATCH_WAIT);
            let (consumer, for_task) = (self.broker.batch_consumer(), work.clone());
            let serving = tokio::spawn(async move {
                consumer.run::<Readings, _>(Handler, for_task, options).await
            });
            return tokio::select! {
                ended = serving => Ok(ended??),
                () = work.tally.complete() => Ok(()),
            };
        }
        let mut supervisor = self.broker.consumer_supervisor().with_context(work.clone());
        let options = ConsumerOptions::preset(self.prefetch).with_concurrent_processing(true);
        match JOB.scenario {
            Scenario::SlowOrdered => supervisor.register_fifo::<Steps, _>(Handler, options).await?,
            _ => supervisor.register::<Readings, _>(Handler, options)?,
        }
        let work = work.clone();
        let complete = async move { work.tally.complete().await };
        let outcome = supervisor.run_until_timeout(complete, PATIENCE).await;
        ensure!(outcome.is_clean(), "{outcome:?}");
        Ok(())
    }
}

#[async_trait(?Send)]
impl<B: HasBatchConsumption> Client for Shove<B> {
    async fn publish(&self, numbers: Numbers) -> Result<()> {
        let (is_ordered, text) = (JOB.scenario == Scenario::SlowOrdered, JOB.reading().text);
        let send = async |number| {
            let all = headers().into_iter().map(|(name, value)| (name.to_owned(), value)).collect();
            let reading = Reading { number, text: text.clone() };
            match is_ordered {
                true => self.publisher.publish_with_headers::<Steps>(&reading, all).await,
                false => self.publisher.publish_with_headers::<Readings>(&reading, all).await,
            }
        };
        let sends = numbers.each().map(send);
        Ok(match is_ordered {
            // A key's next message waits for the confirm of the one before.
            true => sends.buffered(KEYS as usize).try_collect().await?,
            false => {
                sends.buffer_unordered(if is_kafka() { 16_384 } else { 1024 }).try_collect().await?
            }
        })
    }

    async fn consume(&self, tally: Arc<Tally>) -> Result<()> {
        let work = Work::new(tally);
        try_join_all((0..self.consumers).map(|_| self.serve(&work))).await?;
        work.check_order()
    }
}
