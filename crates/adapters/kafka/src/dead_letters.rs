//! Reading a group's dead letters, and taking them out.
//!
//! A dead letter stays in its topic for good. The claims topic says which ones are taken: an
//! operator writes `claim/ID/OPERATOR`, reads the topic up to that record, and goes on only if no
//! live claim came first. After the replay it writes `done/ID`. A claim with no value is withdrawn.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use ferrybus_core::adapter::{DeadLetterScan, Resolution, async_trait, errors};
use ferrybus_core::{DeadLetter, Error, ErrorKind, FailureRecord, Message, Result};
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::KafkaError;
use rdkafka::message::BorrowedMessage;
use rdkafka::{Message as _, Offset, TopicPartitionList};

use crate::Kafka;
use crate::client::{Detached, Logging, REQUEST_TIMEOUT, blocking, failed, once_led};
use crate::producer::Record;
use crate::topology::GroupTopics;
use crate::wire::{self, DEAD_TRAILER, RETRY_TRAILER};

/// How long the claims of an operator that died keep others out.
const CLAIM_LIFE: Duration = Duration::from_secs(30);
const CLAIMS_PER_READ: usize = 10_000;

/// Reads a topic of one partition from its start.
struct Reader {
    consumer: Arc<Detached<BaseConsumer<Logging>>>,
    topic: String,
    next: i64,
    end: i64,
}

impl Reader {
    fn new(kafka: &Kafka, group: &str, topic: &str) -> Result<Self> {
        let mut config = kafka.config.consumer(group);
        config.set("enable.partition.eof", "true").set("fetch.wait.max.ms", "10");
        let consumer: BaseConsumer<Logging> =
            config.create_with_context(Logging::default()).map_err(failed)?;
        let mut partition = TopicPartitionList::new();
        partition.add_partition_offset(topic, 0, Offset::Beginning).map_err(failed)?;
        consumer.assign(&partition).map_err(failed)?;
        Ok(Self { consumer: Detached::new(consumer), topic: topic.to_owned(), next: 0, end: 0 })
    }

    /// Lets `read` go on to what the topic holds now.
    async fn find_end(&mut self) -> Result<()> {
        let (consumer, topic) = (self.consumer.clone(), self.topic.clone());
        let ask = move || consumer.fetch_watermarks(&topic, 0, REQUEST_TIMEOUT);
        let (start, end) = blocking(|| once_led(ask).map_err(failed)).await?;
        (self.next, self.end) = (self.next.max(start), end);
        Ok(())
    }

    /// Gives nothing only at the end.
    async fn read<T: Send + 'static>(
        &mut self,
        max: usize,
        convert: fn(&BorrowedMessage<'_>) -> T,
    ) -> Result<Vec<T>> {
        let (consumer, mut next, end) = (self.consumer.clone(), self.next, self.end);
        let read = move || {
            let (mut records, mut silences) = (Vec::new(), 0);
            while next < end && records.len() < max {
                match consumer.poll(REQUEST_TIMEOUT / 5) {
                    Some(Ok(record)) => {
                        (next, silences) = (record.offset() + 1, 0);
                        records.push((record.offset() < end).then(|| convert(&record)));
                    }
                    // It may mark an earlier end, and the position says nothing until a record is read.
                    Some(Err(KafkaError::PartitionEOF(_))) => {
                        let position = consumer
                            .position()
                            .map_err(failed)?
                            .elements()
                            .first()
                            .map(|entry| entry.offset());
                        next = next.max(position.and_then(Offset::to_raw).unwrap_or(0));
                    }
                    Some(Err(cause)) => return Err(failed(cause)),
                    None if silences < 10 => silences += 1,
                    None => {
                        return Err(Error::new(
                            ErrorKind::Timeout,
                            "Kafka stopped sending dead letters",
                        ));
                    }
                }
            }
            Ok((records, next))
        };
        let (records, next) = blocking(read).await?;
        self.next = next;
        Ok(records.into_iter().flatten().collect())
    }
}

/// What the claims topic says.
#[derive(Default)]
struct Claims {
    done: HashSet<String>,
    /// For each id: who holds it, and until when by the broker's clock.
    held: HashMap<String, (String, i64)>,
}

impl Claims {
    fn apply(&mut self, key: &str, has_value: bool, at: i64) {
        if let Some(id) = key.strip_prefix("done/") {
            self.held.remove(id);
            self.done.insert(id.to_owned());
        } else if let Some((id, operator)) =
            key.strip_prefix("claim/").and_then(|rest| rest.rsplit_once('/'))
        {
            let is_free =
                self.held.get(id).is_none_or(|(holder, until)| holder == operator || *until <= at);
            if is_free && has_value && !self.done.contains(id) {
                self.held.insert(
                    id.to_owned(),
                    (operator.to_owned(), at + CLAIM_LIFE.as_millis() as i64),
                );
            } else if is_free {
                self.held.remove(id);
            }
        }
    }
}

pub(crate) struct Scan {
    kafka: Kafka,
    topic: String,
    group: String,
    names: GroupTopics,
    /// `None` for an unordered topic.
    replay_partitions: Option<usize>,
    letters: Reader,
    claim_log: Reader,
    claims: Claims,
    operator: String,
    /// The partition that each dead letter of the latest page came from.
    origins: HashMap<String, usize>,
}

impl Scan {
    pub async fn begin(kafka: Kafka, topic: &str, group: &str) -> Result<Self> {
        let names = GroupTopics::new(&kafka.config.names, topic, group);
        kafka
            .admin
            .partitions(&names.dead)
            .await?
            .ok_or_else(|| errors::missing_group(topic, group))?;
        let mut scan = Self {
            replay_partitions: kafka.admin.partitions(&names.replay).await?,
            letters: Reader::new(&kafka, group, &names.dead)?,
            claim_log: Reader::new(&kafka, group, &names.claims)?,
            claims: Claims::default(),
            operator: uuid::Uuid::now_v7().simple().to_string(),
            origins: HashMap::new(),
            topic: topic.to_owned(),
            group: group.to_owned(),
            names,
            kafka,
        };
        scan.letters.find_end().await?;
        scan.read_claims().await?;
        Ok(scan)
    }

    async fn read_claims(&mut self) -> Result<()> {
        let convert = |record: &BorrowedMessage<'_>| {
            let key = String::from_utf8_lossy(record.key().unwrap_or_default()).into_owned();
            (key, record.payload().is_some(), record.timestamp().to_millis().unwrap_or(0))
        };
        self.claim_log.find_end().await?;
        while self.claim_log.next < self.claim_log.end {
            for (key, has_value, at) in self.claim_log.read(CLAIMS_PER_READ, convert).await? {
                self.claims.apply(&key, has_value, at);
            }
        }
        Ok(())
    }

    async fn write_claims(&self, notes: &[Message]) -> Result<()> {
        let records = notes.iter().map(|note| Record::new(&self.names.claims, Some(0), note));
        self.kafka.producer.send(records).await.into_iter().collect()
    }

    fn replay_record<'a>(&'a self, id: &str, message: &'a Message) -> Record<'a> {
        match self.replay_partitions {
            Some(count) => Record::new(
                &self.names.replay,
                self.origins.get(id).map(|origin| (origin % count) as i32),
                message,
            ),
            None => Record::new(&self.names.retry, Some(0), message)
                .with_trailer(wire::trailer(RETRY_TRAILER, [None, None])),
        }
    }

    async fn try_resolve(&mut self, batch: &[Resolution]) -> Result<Vec<Result<()>>> {
        let operator = self.operator.clone();
        let claim = |id: &str| Message::default().with_key(format!("claim/{id}/{operator}"));
        self.write_claims(&Vec::from_iter(
            batch.iter().map(|entry| claim(&entry.id).with_payload("1")),
        ))
        .await?;
        self.read_claims().await?;
        let verdict = |Resolution { id, .. }: &Resolution| match self.claims.held.get(id) {
            Some((holder, _)) if *holder == operator => Ok(()),
            Some(_) => Err(errors::taken(id)
                .context(format_args!("try again in {CLAIM_LIFE:?} if it is still listed"))),
            None => Err(errors::taken(id)),
        };
        let mut results: Vec<Result<()>> = batch.iter().map(verdict).collect();

        let replays = batch.iter().enumerate().filter(|(index, _)| results[*index].is_ok());
        let (places, records): (Vec<usize>, Vec<Record<'_>>) = replays
            .filter_map(|(index, entry)| {
                Some((index, self.replay_record(&entry.id, entry.replay.as_ref()?)))
            })
            .unzip();
        for (index, result) in
            places.into_iter().zip(self.kafka.producer.send(records.into_iter()).await)
        {
            results[index] = result;
        }
        let done = batch.iter().zip(&results).filter(|(_, result)| result.is_ok());
        let done = done.map(|(entry, _)| Message::new("1").with_key(format!("done/{}", entry.id)));
        self.write_claims(&Vec::from_iter(done.chain(batch.iter().map(|entry| claim(&entry.id)))))
            .await?;
        Ok(results)
    }
}

#[async_trait]
impl DeadLetterScan for Scan {
    async fn next_page(&mut self, max: usize) -> Result<Vec<DeadLetter>> {
        let mut page = Vec::new();
        self.origins.clear();
        while page.is_empty() && self.letters.next < self.letters.end {
            let records = self
                .letters
                .read(max, |record| {
                    (record.offset(), wire::read_with_trailer(record, DEAD_TRAILER))
                })
                .await?;
            for (offset, (message, [failure, id, origin])) in records {
                let id = wire::parse(id).unwrap_or_else(|| format!("offset-{offset}"));
                // A write that was repeated after a timeout leaves the same dead letter twice.
                if !self.claims.done.contains(&id)
                    && self.origins.insert(id.clone(), wire::parse(origin).unwrap_or(0)).is_none()
                {
                    let failure = FailureRecord::decode(&failure.unwrap_or_default());
                    page.push(DeadLetter::restore(id, message, failure, &self.topic, &self.group));
                }
            }
        }
        Ok(page)
    }

    async fn resolve(&mut self, batch: &[Resolution]) -> Vec<Result<()>> {
        self.try_resolve(batch).await.unwrap_or_else(|error| vec![Err(error); batch.len()])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn holder(log: &[(&str, bool, i64)]) -> Option<String> {
        let mut claims = Claims::default();
        log.iter().for_each(|(key, has_value, at)| claims.apply(key, *has_value, *at));
        claims.held.remove("x").map(|(holder, _)| holder)
    }

    #[test]
    fn the_first_live_claim_wins() {
        let first = ("claim/x/a", true, 0);
        assert_eq!(
            holder(&[first, ("claim/x/b", true, 29_999), ("claim/x/b", false, 29_999)]).unwrap(),
            "a"
        );
        assert_eq!(holder(&[first, ("claim/x/b", true, 30_000)]).unwrap(), "b");
        assert_eq!(holder(&[first, ("claim/x/a", false, 1), ("claim/x/b", true, 2)]).unwrap(), "b");
        assert_eq!(holder(&[first, ("done/x", true, 1), ("claim/x/b", true, 99_000)]), None);
    }
}
