//! Reads a partition outside any group, and commits nothing.

use std::convert::identity;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ferrybus_core::{Error, ErrorKind, Result};
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::KafkaError;
use rdkafka::message::BorrowedMessage;
use rdkafka::{Message as _, Offset, TopicPartitionList};

use crate::config::Config;
use crate::connection::{FAILOVER, Logging, REQUEST_TIMEOUT, create, retrying};
use crate::errors::{failed, is_refused_login, is_unreadable};
use crate::threads::{Detached, blocking};

const POLL: Duration = Duration::from_secs(1);

/// Its methods block. Clones share one client, which reads one partition at a time.
#[derive(Clone)]
pub(crate) struct StandaloneConsumer(Arc<Detached<BaseConsumer<Logging>>>);

impl StandaloneConsumer {
    /// `group` only names it to the broker's access control.
    pub fn new(settings: &Config, group: &str) -> Result<Self> {
        let mut config = settings.consumer(group);
        config.set("enable.partition.eof", "true").set("fetch.wait.max.ms", "10");
        // A new client waits half of this between one connection and the next.
        if config.get("reconnect.backoff.ms").is_none() {
            config.set("reconnect.backoff.ms", "20");
        }
        Ok(Self(create(&config, &settings.credentials, identity, Detached::new)?))
    }

    /// One that waits at the end of its partitions, and fails where records are gone unread.
    pub fn following(settings: &Config) -> Result<Self> {
        let mut config = settings.consumer("ferrybus.listener");
        config.set("auto.offset.reset", "error");
        Ok(Self(create(&config, &settings.credentials, identity, Detached::new)?))
    }

    /// Whether its owner is to replace it, with one that has newer certificates.
    pub fn is_outdated(&self) -> bool {
        self.0.context().certificates.is_outdated()
    }

    pub fn consumer(&self) -> &BaseConsumer<Logging> {
        &self.0
    }

    /// What the partition holds now.
    pub fn offsets(&self, topic: &str, partition: i32) -> Result<Range<i64>> {
        let ask = || match self.0.fetch_watermarks(topic, partition, REQUEST_TIMEOUT) {
            // The inner error ends the repeats, which are of no use with these certificates.
            Err(cause) if self.0.context().is_outdated_after(&cause) => Ok(Err(cause)),
            answer => answer.map(Ok),
        };
        retrying(FAILOVER, ask).flatten().map(|(start, end)| start..end).map_err(failed)
    }

    pub fn turn_to(&self, topic: &str, partition: i32, offset: Offset) -> Result<()> {
        let mut list = TopicPartitionList::new();
        list.add_partition_offset(topic, partition, offset).map_err(failed)?;
        self.0.assign(&list).map_err(failed)
    }

    /// Takes up to `max` records off the start of `unread`.
    pub fn read<T>(
        &self,
        unread: &mut Range<i64>,
        max: usize,
        convert: impl Fn(&BorrowedMessage<'_>) -> T,
    ) -> Result<Vec<T>> {
        let (mut records, mut last_progress) = (Vec::new(), Instant::now());
        let mut trouble = Error::new(ErrorKind::Timeout, "Kafka stopped sending records");
        while !unread.is_empty() && records.len() < max {
            match self.0.poll(POLL) {
                Some(Ok(record)) => {
                    (unread.start, last_progress) = (record.offset() + 1, Instant::now());
                    records.extend((record.offset() < unread.end).then(|| convert(&record)));
                }
                // It may mark an earlier end, and the position says nothing until a record is read.
                Some(Err(KafkaError::PartitionEOF(_))) => {
                    let positions = self.0.position().map_err(failed)?;
                    let position = positions.elements().first().and_then(|it| it.offset().to_raw());
                    unread.start = unread.start.max(position.unwrap_or(0));
                }
                Some(Err(cause)) if is_unreadable(&cause) => return Err(failed(cause)),
                // The event may be hours old, from a login that was cut short and then repeated.
                Some(Err(cause)) if is_refused_login(&cause) => {
                    trouble =
                        Error::new(ErrorKind::Unavailable, cause.to_string()).with_source(cause);
                }
                // Any broker that is down causes such events, and librdkafka goes on with the others.
                Some(Err(cause)) => match failed(cause) {
                    error if error.is_temporary() => trouble = error,
                    error => return Err(error),
                },
                None => {}
            }
            let silence = last_progress.elapsed();
            if silence > FAILOVER || silence >= POLL && self.is_outdated() {
                return Err(trouble);
            }
        }
        Ok(records)
    }
}

/// Reads one topic from async code.
pub(crate) struct Reader {
    config: Arc<Config>,
    group: String,
    standalone: StandaloneConsumer,
    topic: String,
    partition: Option<i32>,
    pub unread: Range<i64>,
}

impl Reader {
    pub fn new(config: &Arc<Config>, group: &str, topic: &str) -> Result<Self> {
        Ok(Self {
            config: config.clone(),
            group: group.to_owned(),
            standalone: StandaloneConsumer::new(config, group)?,
            topic: topic.to_owned(),
            partition: None,
            unread: 0..0,
        })
    }

    pub async fn offsets(&mut self, partition: i32) -> Result<Range<i64>> {
        let topic = self.topic.clone();
        self.call(move |standalone| standalone.offsets(&topic, partition)).await
    }

    pub fn turn_to(&mut self, partition: i32, offsets: Range<i64>) -> Result<()> {
        (self.partition, self.unread) = (Some(partition), offsets);
        self.standalone.turn_to(&self.topic, partition, Offset::Beginning)
    }

    /// Returns nothing only at the end.
    pub async fn read<T: Send + 'static>(
        &mut self,
        max: usize,
        convert: fn(&BorrowedMessage<'_>) -> T,
    ) -> Result<Vec<T>> {
        let mut unread = self.unread.clone();
        let reading =
            self.call(move |standalone| Ok((standalone.read(&mut unread, max, convert)?, unread)));
        let (records, unread) = reading.await?;
        self.unread = unread;
        Ok(records)
    }

    /// Makes a blocking call. An outdated client is replaced, and the new one goes on at `unread`.
    async fn call<T: Send + 'static>(
        &mut self,
        call: impl FnOnce(&StandaloneConsumer) -> Result<T> + Clone + Send + 'static,
    ) -> Result<T> {
        loop {
            if self.standalone.is_outdated() {
                let standalone = StandaloneConsumer::new(&self.config, &self.group)?;
                if let Some(partition) = self.partition {
                    standalone.turn_to(
                        &self.topic,
                        partition,
                        Offset::Offset(self.unread.start),
                    )?;
                }
                self.standalone = standalone;
            }
            let (standalone, call) = (self.standalone.clone(), call.clone());
            match blocking(move || call(&standalone)).await {
                Err(error) if error.is_temporary() && self.standalone.is_outdated() => {}
                result => return result,
            }
        }
    }
}
