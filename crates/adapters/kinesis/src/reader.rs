//! Reads one shard, within its limits: five reads and 2 MiB a second, which all groups share.

use std::sync::Arc;
use std::time::{Duration, Instant};

use aws_sdk_kinesis::operation::get_records::GetRecordsOutput;
use ferrybus_core::Result;
use tokio::sync::Notify;
use tokio::time::sleep;

use crate::cursor::Found;
use crate::shards::{Held, Waiting};
use crate::shared::Shared;
use crate::stream::Stream;
use crate::wire::{self, Decoded};

pub(crate) const SHORTEST_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// A page is also asked to be about this large.
const BYTES_A_SECOND: usize = 2 << 20;
/// Twice what a shard takes in a second.
const MOST_RECORDS: usize = 2000;
const FIRST_RECORDS: usize = 1000;

pub(crate) struct Reader {
    pub shared: Arc<Shared>,
    pub stream: Stream,
    pub shard: String,
    pub source: u64,
    pub emptied: Arc<Notify>,
}

impl Reader {
    fn with_shard<T>(&self, change: impl FnOnce(&mut Held) -> T) -> Option<T> {
        self.shared.shards.lock().held.get_mut(&self.source).map(change)
    }

    pub async fn run(self) {
        let (mut iterator, mut backoff, mut limit) = (None, SHORTEST_PAUSE, FIRST_RECORDS);
        // Kinesis allows a burst, so the rate of bytes is kept to only once it has refused a read.
        let mut was_refused = false;
        loop {
            while self.with_shard(|shard| !shard.waiting.is_empty()) == Some(true) {
                self.emptied.notified().await;
            }
            let asked = Instant::now();
            let pause = match self.read(&mut iterator, &mut limit, was_refused).await {
                Ok(None) => return,
                Ok(Some(pause)) => {
                    backoff = SHORTEST_PAUSE;
                    pause.saturating_sub(asked.elapsed())
                }
                Err(error) if error.is_temporary() => {
                    // A refusal that passes is how groups share a shard's reads, and no outage.
                    if backoff == LONGEST_PAUSE {
                        self.shared.hear(self.source, Some(error));
                    }
                    was_refused = true;
                    // The page may have been too large to come in time.
                    limit = 2.max(limit / 2);
                    backoff = LONGEST_PAUSE.min(2 * backoff);
                    backoff.mul_f64(0.5 + fastrand::f64() / 2.0)
                }
                Err(error) => return self.shared.fail(error),
            };
            sleep(pause).await;
        }
    }

    /// Returns the time from this read to the next, or `None` at the end of a closed shard.
    async fn read(
        &self,
        iterator: &mut Option<String>,
        limit: &mut usize,
        paces_bytes: bool,
    ) -> Result<Option<Duration>> {
        if iterator.is_none() {
            let first = self.with_shard(|shard| shard.cursor.restart()).flatten();
            *iterator = self.stream.iterator(&self.shard, first).await?;
        }
        let page = match iterator {
            Some(iterator) => self.stream.read(iterator, *limit).await?,
            None => GetRecordsOutput::builder().set_records(Some(Vec::new())).build().ok(),
        };
        let Some(GetRecordsOutput { records, next_shard_iterator, millis_behind_latest, .. }) =
            page
        else {
            *iterator = None;
            return Ok(Some(SHORTEST_PAUSE));
        };
        *iterator = next_shard_iterator;
        let bytes: usize = records.iter().map(|record| record.data.as_ref().len()).sum();
        let is_at_tip = records.len() < *limit && millis_behind_latest.unwrap_or(0) == 0;
        if let Some(fitting) = (BYTES_A_SECOND * records.len()).checked_div(bytes) {
            *limit = fitting.clamp(2, MOST_RECORDS);
        }
        let decode = |record: aws_sdk_kinesis::types::Record| {
            (
                record.sequence_number,
                wire::decode(record.partition_key.as_deref(), record.data.into_inner().into()),
            )
        };
        let records = Vec::from_iter(records.into_iter().map(decode));
        self.with_shard(|shard| {
            records.into_iter().for_each(|(sequence, record)| self.admit(shard, sequence, record));
            shard.is_read = iterator.is_none();
            shard.is_flowing |= is_at_tip || shard.is_read || !shard.waiting.is_empty();
        });
        self.shared.hear(self.source, None);
        self.shared.arrived.notify_one();
        if iterator.is_none() {
            self.shared.nudge();
            return Ok(None);
        }
        let floor = if is_at_tip { self.shared.poll } else { SHORTEST_PAUSE };
        let paced = if paces_bytes { bytes as f64 / BYTES_A_SECOND as f64 } else { 0.0 };
        Ok(Some(floor.max(Duration::from_secs_f64(paced))))
    }

    fn admit(&self, shard: &mut Held, sequence: String, Decoded { message, target }: Decoded) {
        let group = &self.shared.request.group;
        if shard.cursor.shows_loss(&sequence) {
            let (stream, shard) = (&self.stream.name, &self.shard);
            tracing::error!(%stream, %shard, %group, "records expired before they were handled");
        }
        match shard.cursor.read(&sequence) {
            Found::Known => {}
            Found::Unfinished(offset) if target.is_some_and(|target| target != *group) => {
                shard.cursor.finish(offset);
            }
            Found::Unfinished(offset) => {
                shard.waiting.push_back(Waiting {
                    offset,
                    sequence,
                    message,
                    read_at: Instant::now(),
                });
            }
        }
    }
}
