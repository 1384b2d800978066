//! Asking about topics, and creating and deleting them.

use std::sync::Arc;
use std::time::Duration;

use ferrybus_core::{Error, ErrorKind, Result};
use futures_util::future::try_join_all;
use rdkafka::ClientConfig;
use rdkafka::admin::{
    AdminClient, AdminOptions, NewPartitions, NewTopic, ResourceSpecifier, TopicReplication,
    TopicResult,
};
use rdkafka::error::RDKafkaErrorCode as Code;
use rdkafka::metadata::Metadata;

use crate::client::{Detached, Logging, REQUEST_TIMEOUT, blocking, failed, refused};

/// Metadata comes for one topic or for all, and all can be a lot.
const NO_SUCH_TOPIC: &str = "ferrybus--_is--absent";

pub(crate) struct Spec {
    pub name: String,
    pub partitions: usize,
    pub settings: Vec<(&'static str, String)>,
}

#[derive(Clone)]
pub(crate) struct Admin(Arc<Detached<AdminClient<Logging>>>);

fn options() -> AdminOptions {
    AdminOptions::new()
        .request_timeout(Some(4 * REQUEST_TIMEOUT))
        .operation_timeout(Some(3 * REQUEST_TIMEOUT))
}

fn check(results: Vec<TopicResult>, doing: &str, harmless: &[Code]) -> Result<()> {
    match results
        .into_iter()
        .filter_map(|result| result.err())
        .find(|(_, code)| !harmless.contains(code))
    {
        Some((name, Code::InvalidTopic)) => {
            let text = format!(
                "cannot {doing} `{name}`: Kafka refuses a name that differs from another only in `.` and `_`"
            );
            Err(Error::new(ErrorKind::Config, text))
        }
        Some((name, code)) => Err(refused(code).context(format_args!("cannot {doing} `{name}`"))),
        None => Ok(()),
    }
}

impl Admin {
    pub fn new(config: &ClientConfig) -> Result<Self> {
        Ok(Self(Detached::new(config.create_with_context(Logging::default()).map_err(failed)?)))
    }

    async fn metadata(&self, topic: Option<&str>) -> Result<Metadata> {
        let (client, topic) = (self.0.clone(), topic.map(str::to_owned));
        blocking(move || {
            client.inner().fetch_metadata(topic.as_deref(), REQUEST_TIMEOUT).map_err(failed)
        })
        .await
    }

    pub async fn broker_count(&self) -> Result<usize> {
        Ok(self.metadata(Some(NO_SUCH_TOPIC)).await?.brokers().len())
    }

    pub async fn all_topics(&self) -> Result<Vec<String>> {
        Ok(self
            .metadata(None)
            .await?
            .topics()
            .iter()
            .map(|topic| topic.name().to_owned())
            .collect())
    }

    /// `None` if there is no such topic.
    pub async fn partitions(&self, name: &str) -> Result<Option<usize>> {
        let metadata = self.metadata(Some(name)).await?;
        let Some(topic) = metadata.topics().first() else { return Ok(None) };
        match topic.error().map(Code::from) {
            None => Ok(Some(topic.partitions().len())),
            Some(Code::UnknownTopicOrPartition) => Ok(None),
            Some(code) => Err(refused(code).context(format_args!("cannot look up `{name}`"))),
        }
    }

    pub async fn max_message_bytes(&self, name: &str) -> Result<Option<usize>> {
        self.setting(name, "max.message.bytes").await
    }

    /// `None` also stands for ever.
    pub async fn retention(&self, name: &str) -> Result<Option<Duration>> {
        Ok(self.setting(name, "retention.ms").await?.map(Duration::from_millis))
    }

    /// `None` if this user may not read the topic's settings.
    async fn setting<T: std::str::FromStr>(&self, name: &str, setting: &str) -> Result<Option<T>> {
        let described = self
            .0
            .describe_configs(&[ResourceSpecifier::Topic(name)], &options())
            .await
            .map_err(failed)?;
        Ok(described
            .into_iter()
            .flatten()
            .find_map(|topic| topic.get(setting)?.value.as_ref()?.parse().ok()))
    }

    /// Creates topics, and waits until they can be seen. One that exists already is no error.
    pub async fn create(&self, specs: &[Spec], replication: usize) -> Result<()> {
        let in_sync = replication.saturating_sub(1).clamp(1, 2).to_string();
        let topics = Vec::from_iter(specs.iter().map(|spec| {
            let topic = NewTopic::new(
                &spec.name,
                spec.partitions as i32,
                TopicReplication::Fixed(replication as i32),
            );
            spec.settings
                .iter()
                .fold(topic.set("min.insync.replicas", &in_sync), |topic, (key, value)| {
                    topic.set(key, value)
                })
        }));
        check(
            self.0.create_topics(&topics, &options()).await.map_err(failed)?,
            "create",
            &[Code::TopicAlreadyExists],
        )?;
        for spec in specs {
            self.wait_until(&spec.name, |partitions| partitions.is_some()).await?;
        }
        Ok(())
    }

    pub async fn grow(&self, name: &str, partitions: usize) -> Result<()> {
        let results = self
            .0
            .create_partitions(&[NewPartitions::new(name, partitions)], &options())
            .await
            .map_err(failed)?;
        // That error means that someone else was quicker.
        check(results, "add partitions to", &[Code::InvalidPartitions])?;
        self.wait_until(name, |now| now >= Some(partitions)).await
    }

    pub async fn delete(&self, names: &[String]) -> Result<()> {
        let results = self
            .0
            .delete_topics(&Vec::from_iter(names.iter().map(String::as_str)), &options())
            .await;
        check(results.map_err(failed)?, "delete", &[Code::UnknownTopicOrPartition])?;
        // Brokers hear of it after the controller. A running consumer may make a topic anew, so this is bounded.
        let vanishing =
            names.iter().map(|name| self.wait_until(name, |partitions| partitions.is_none()));
        tokio::time::timeout(Duration::from_secs(2), try_join_all(vanishing))
            .await
            .unwrap_or(Ok(Vec::new()))
            .map(drop)
    }

    /// The runtime's deadline ends the wait.
    async fn wait_until(&self, name: &str, done: impl Fn(Option<usize>) -> bool) -> Result<()> {
        while !done(self.partitions(name).await?) {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        Ok(())
    }
}
