//! One stream.

use std::time::Duration;

use aws_sdk_kinesis::config::retry::RetryConfig;
use aws_sdk_kinesis::error::{ProvideErrorMetadata, SdkError};
use aws_sdk_kinesis::operation::get_records::GetRecordsOutput;
use aws_sdk_kinesis::types::{
    PutRecordsRequestEntry, PutRecordsResultEntry, ShardIteratorType, StreamDescriptionSummary,
    StreamStatus,
};
use aws_sdk_kinesis::{Client, Config};
use ferrybus_adapter_kit::{Envelope, QueueSender, found, in_chunks, unless};
use ferrybus_aws::{failed, refused, unbuilt};
use ferrybus_core::adapter::{Sender, async_trait};
use ferrybus_core::{Error, ErrorKind, Message, Result, Topic};

use crate::wire::{self, Record};

pub(crate) const BATCH_RECORDS: usize = 500;
/// Half of what a request may hold.
const BATCH_BYTES: usize = 5 << 20;
const STATUS_PAUSE: Duration = Duration::from_millis(400);
pub(crate) const RECREATED: &str =
    "the checkpoints do not fit the stream; if it was made anew, delete its table of leases";
const TURNS: usize = 8;
const DEFAULT_HOURS: u64 = 24;
const MOST_HOURS: u64 = 8760;

#[derive(Clone)]
pub(crate) struct Stream {
    pub client: Client,
    pub name: String,
}

#[derive(Clone, Debug)]
pub(crate) struct Shard {
    pub id: String,
    /// The shards that were split or merged to make it.
    pub parents: Vec<String>,
    pub is_open: bool,
}

/// A stream that is being created or deleted is "in use".
fn in_transition(error: Error) -> Error {
    match error.kind() {
        ErrorKind::Conflict => error.with_kind(ErrorKind::Unavailable),
        _ => error,
    }
}

/// An account may describe 20 streams a second, and create five at once. A fleet that starts asks for more.
async fn in_turn<T, E, F>(send: impl Fn() -> F) -> Result<T>
where
    E: ProvideErrorMetadata + std::error::Error + Send + Sync + 'static,
    F: Future<Output = Result<T, SdkError<E>>>,
{
    for _ in 0..TURNS {
        match send().await {
            Err(cause) if cause.code() == Some("LimitExceededException") => {}
            answer => return answer.map_err(failed),
        }
        tokio::time::sleep(Duration::from_millis(fastrand::u64(500..3000))).await;
    }
    send().await.map_err(failed)
}

impl Stream {
    /// `None` if there is no such stream.
    pub async fn summary(&self) -> Result<Option<StreamDescriptionSummary>> {
        let answer =
            in_turn(|| self.client.describe_stream_summary().stream_name(&self.name).send()).await;
        Ok(found(answer)?.and_then(|all| all.stream_description_summary))
    }

    /// The runtime's deadline ends the wait.
    pub async fn until_usable(&self) -> Result<()> {
        loop {
            match self.summary().await?.map(|summary| summary.stream_status) {
                Some(StreamStatus::Active | StreamStatus::Updating) => return Ok(()),
                Some(StreamStatus::Deleting) => {
                    let text = format!("stream `{}` is being deleted", self.name);
                    return Err(Error::new(ErrorKind::Unavailable, text));
                }
                _ => tokio::time::sleep(STATUS_PAUSE).await,
            }
        }
    }

    pub async fn create(&self, topic: &Topic) -> Result<()> {
        let request = self.client.create_stream().stream_name(&self.name);
        let created =
            in_turn(|| request.clone().shard_count(topic.partitions().into()).send()).await;
        unless(ErrorKind::Conflict, created)
            .map(drop)
            .map_err(|error| error.context(format_args!("cannot create stream `{}`", self.name)))
    }

    /// Raises the retention to the topic's, unless someone has chosen one.
    pub async fn retain(&self, topic: &Topic) -> Result<()> {
        let hours = topic.retention().as_secs().div_ceil(3600).clamp(DEFAULT_HOURS, MOST_HOURS);
        let summary = self.summary().await?;
        if hours > DEFAULT_HOURS
            && summary.is_some_and(|now| now.retention_period_hours == DEFAULT_HOURS as i32)
        {
            let request = self.client.increase_stream_retention_period().stream_name(&self.name);
            let raised = request.retention_period_hours(hours as i32).send().await.map_err(failed);
            // Another process is raising it.
            unless(ErrorKind::Conflict, raised)?;
        }
        Ok(())
    }

    pub async fn delete(&self) -> Result<()> {
        let deleted = self.client.delete_stream().stream_name(&self.name).send().await;
        found(deleted.map_err(failed)).map(drop).map_err(in_transition)
    }

    pub async fn ping(&self) -> Result<()> {
        ferrybus_aws::answered(self.client.list_shards().stream_name(&self.name).send().await)
    }

    /// The open ones, and the closed ones that still have records.
    pub async fn shards(&self) -> Result<Vec<Shard>> {
        let (mut request, mut shards) = (self.client.list_shards().stream_name(&self.name), vec![]);
        loop {
            let page = request.send().await.map_err(failed).map_err(in_transition)?;
            shards.extend(page.shards.into_iter().flatten().map(|shard| {
                let parents = [shard.parent_shard_id, shard.adjacent_parent_shard_id];
                let is_open = shard
                    .sequence_number_range
                    .is_none_or(|range| range.ending_sequence_number.is_none());
                Shard {
                    id: shard.shard_id,
                    is_open,
                    parents: parents.into_iter().flatten().collect(),
                }
            }));
            let Some(token) = page.next_token else { return Ok(shards) };
            request = self.client.list_shards().next_token(token);
        }
    }

    /// An iterator that starts with this record, or else with the oldest.
    pub async fn iterator(&self, shard: &str, first: Option<String>) -> Result<Option<String>> {
        let kind = match first {
            Some(_) => ShardIteratorType::AtSequenceNumber,
            None => ShardIteratorType::TrimHorizon,
        };
        let request = self.client.get_shard_iterator().stream_name(&self.name).shard_id(shard);
        let request = request.shard_iterator_type(kind).set_starting_sequence_number(first);
        let answer = request.send().await.map_err(failed).map_err(in_transition);
        let answer = answer.map_err(|error| match error.kind() {
            ErrorKind::Other => error.context(RECREATED),
            _ => error,
        });
        Ok(answer?.shard_iterator)
    }

    /// An iterator that starts with the first record from this time on.
    pub async fn iterator_at(
        &self,
        shard: &str,
        time: std::time::SystemTime,
    ) -> Result<Option<String>> {
        let request = self.client.get_shard_iterator().stream_name(&self.name).shard_id(shard);
        let request =
            request.shard_iterator_type(ShardIteratorType::AtTimestamp).timestamp(time.into());
        Ok(request.send().await.map_err(failed).map_err(in_transition)?.shard_iterator)
    }

    /// An iterator that starts with the next record to be stored.
    pub async fn iterator_at_tip(&self, shard: &str) -> Result<Option<String>> {
        let request = self.client.get_shard_iterator().stream_name(&self.name).shard_id(shard);
        let request = request.shard_iterator_type(ShardIteratorType::Latest);
        Ok(request.send().await.map_err(failed).map_err(in_transition)?.shard_iterator)
    }

    /// `None` if the iterator has expired.
    pub async fn read(&self, iterator: &str, limit: usize) -> Result<Option<GetRecordsOutput>> {
        // The SDK would repeat a throttled read sooner than the shard allows.
        let once = Config::builder().retry_config(RetryConfig::disabled());
        let request = self.client.get_records().shard_iterator(iterator).limit(limit as i32);
        match request.customize().config_override(once).send().await {
            Err(cause)
                if cause
                    .as_service_error()
                    .is_some_and(|it| it.is_expired_iterator_exception()) =>
            {
                Ok(None)
            }
            answer => answer.map(Some).map_err(failed),
        }
    }

    async fn put_all(&self, records: Vec<Record>) -> Vec<Result<()>> {
        let size = |record: &Record| record.data.len() + record.partition_key.len();
        let chunks = ferrybus_aws::requests(&records, BATCH_RECORDS, BATCH_BYTES, size);
        in_chunks(chunks, |chunk| Box::pin(self.put(chunk))).await
    }

    async fn put(&self, records: &[Record]) -> Result<Vec<Result<()>>> {
        let mut request = self.client.put_records().stream_name(&self.name);
        for record in records {
            let entry = PutRecordsRequestEntry::builder().partition_key(&record.partition_key);
            let entry = entry.data(record.data.clone().into()).build();
            request = request.records(entry.map_err(unbuilt)?);
        }
        let results = request.send().await.map_err(failed)?.records;
        if results.len() != records.len() {
            return Err(Error::new(ErrorKind::Unavailable, "AWS gave no result for it"));
        }
        // A record is refused only for its shard's limit or a fault in AWS, and so is sent again.
        let result = |entry: &PutRecordsResultEntry| match entry.error_code() {
            Some(code) => Err(refused(code, entry.error_message(), false)),
            None => Ok(()),
        };
        Ok(results.iter().map(result).collect())
    }
}

#[async_trait]
impl Sender for Stream {
    async fn send(&self, batch: &[Message]) -> Vec<Result<()>> {
        self.put_all(batch.iter().map(|message| wire::encode(message, None)).collect()).await
    }
}

#[async_trait]
impl QueueSender for Stream {
    async fn put(&self, envelopes: &[Envelope]) -> Vec<Result<()>> {
        let record =
            |envelope: &Envelope| wire::encode(&envelope.message, envelope.target.as_deref());
        self.put_all(envelopes.iter().map(record).collect()).await
    }
}
