//! Looking at a group from outside, and moving its checkpoints back.

use std::time::{Duration, SystemTime};

use aws_sdk_kinesis::types::Record;
use ferrybus_core::adapter::{OffsetTracker, Peeked, errors};
use ferrybus_core::{Error, ErrorKind, Result};
use futures_util::future::try_join_all;
use tokio::time::sleep;

use crate::client::Kinesis;
use crate::cursor::{Checkpoint, Cursor, Found};
use crate::reader::SHORTEST_PAUSE;
use crate::stream::{Shard, Stream};
use crate::table::Leases;
use crate::topology::DEAD;
use crate::wire::{self, Decoded};

/// A live instance shows a beat about once a second.
const BEAT_WAIT: Duration = Duration::from_millis(500);
const BEAT_LOOKS: usize = 6;
const PAGE_RECORDS: usize = 100;

impl Kinesis {
    pub(crate) async fn leases(&self, topic: &str, group: &str) -> Result<Leases> {
        self.queue(topic, group, DEAD).await?;
        Ok(Leases { table: self.table(topic), group: group.to_owned() })
    }
}

/// An instance that was killed stays in the table until another expels it, so only a beat counts.
pub(crate) async fn live_instances(leases: &Leases) -> Result<u64> {
    let (before, mut beating) = (leases.roster().await?.members, 0);
    for _ in 0..BEAT_LOOKS {
        if beating >= before.len() {
            break;
        }
        sleep(BEAT_WAIT).await;
        let now = leases.roster().await?.members.into_iter();
        beating =
            now.filter(|(id, it)| before.get(id).is_none_or(|was| was.count != it.count)).count();
    }
    Ok(beating as u64)
}

/// Shows `visit` each record from the iterator on, until it returns `false` or there is no more.
async fn walk(
    stream: &Stream,
    mut iterator: Option<String>,
    mut visit: impl FnMut(Record) -> bool,
) -> Result<()> {
    while let Some(current) = &iterator {
        match stream.read(current, PAGE_RECORDS).await {
            // The groups that run share the shard's reads. The runtime's deadline ends this.
            Err(error) if error.is_temporary() => {}
            page => {
                let expired = || Error::new(ErrorKind::Unavailable, "a shard iterator expired");
                let page = page?.ok_or_else(expired)?;
                let is_at_tip =
                    page.records.is_empty() && page.millis_behind_latest.unwrap_or(0) == 0;
                if !page.records.into_iter().all(&mut visit) || is_at_tip {
                    break;
                }
                iterator = page.next_shard_iterator;
            }
        }
        sleep(SHORTEST_PAUSE).await;
    }
    Ok(())
}

/// Retries wait in SQS, which cannot be browsed, so they are left out.
pub(crate) async fn peek(
    kinesis: &Kinesis,
    topic: &str,
    group: &str,
    max: usize,
) -> Result<Vec<Peeked>> {
    let (stream, roster) =
        (kinesis.stream(topic), kinesis.leases(topic, group).await?.roster().await?);
    let in_shard = async |Shard { id, .. }| {
        let (claim, mut found) = (roster.claims.get(&id).cloned().unwrap_or_default(), Vec::new());
        if claim.is_ended {
            return Ok(found);
        }
        let mut cursor = Cursor::resume(claim.checkpoint);
        let iterator = stream.iterator(&id, cursor.restart()).await?;
        let keep = |record: Record| {
            let stored_at = record.approximate_arrival_timestamp.and_then(|it| it.try_into().ok());
            let Decoded { message, target } =
                wire::decode(record.partition_key.as_deref(), record.data.into_inner().into());
            if cursor.read(&record.sequence_number) != Found::Known
                && target.is_none_or(|target| target == group)
            {
                found.push(Peeked::new(message, stored_at));
            }
            found.len() < max
        };
        walk(&stream, iterator, keep).await?;
        Ok::<_, Error>(found)
    };
    let found =
        try_join_all(Vec::from_iter(stream.shards().await?.into_iter().map(in_shard))).await?;
    Ok(Peeked::oldest(found.concat(), max))
}

pub(crate) async fn rewind(
    kinesis: &Kinesis,
    topic: &str,
    group: &str,
    time: SystemTime,
) -> Result<()> {
    let (stream, leases) = (kinesis.stream(topic), kinesis.leases(topic, group).await?);
    if live_instances(&leases).await? > 0 {
        return Err(errors::group_running(group));
    }
    let roster = leases.roster().await?;
    let in_shard = async |Shard { id, .. }| {
        // A shard with no checkpoint is read from its start.
        let Some(now) = roster.claims.get(&id).and_then(|claim| claim.checkpoint.clone()) else {
            return Ok(());
        };
        let mut first = None;
        let keep = |record: Record| {
            first = Some(record.sequence_number);
            false
        };
        walk(&stream, stream.iterator_at(&id, time).await?, keep).await?;
        let Some(first) = first else { return Ok(()) };
        // Sequence numbers are decimal, and of any length.
        let is_earlier = |sequence: &str| (sequence.len(), sequence) < (first.len(), &*first);
        let mut kept = None;
        if is_earlier(&now.anchor) {
            // Checkpoints count records from the anchor, so those before the time must be counted.
            let mut cursor = Cursor::resume(Some(now));
            let iterator = stream.iterator(&id, cursor.restart()).await?;
            let count = |Record { sequence_number, .. }| {
                is_earlier(&sequence_number) && {
                    cursor.read(&sequence_number);
                    cursor.knows_unread()
                }
            };
            walk(&stream, iterator, count).await?;
            if !cursor.knows_unread() {
                return Ok(());
            }
            cursor.forget_unread();
            kept = cursor.checkpoint();
        }
        let runs = OffsetTracker::resume(0, "").checkpoint(usize::MAX);
        leases.reset(&id, kept.unwrap_or(Checkpoint { anchor: first, skip: 0, runs })).await
    };
    try_join_all(Vec::from_iter(stream.shards().await?.into_iter().map(in_shard))).await.map(drop)
}
