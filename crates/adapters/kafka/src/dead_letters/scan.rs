//! One pass over a topic of dead letters, a partition at a time.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use ferrybus_adapter_kit::replay_claimed;
use ferrybus_core::adapter::{DeadLetterScan, Resolution, async_trait, errors};
use ferrybus_core::{DeadLetter, Result};

use super::claims::Claims;
use super::record::Stored;
use super::store::Store;
use crate::reader::Reader;
use crate::topology;

pub(super) struct Scan {
    store: Store,
    letters: Reader,
    partition: i32,
    /// The partitions after the reader's, as they were when the scan began.
    waiting: std::vec::IntoIter<(i32, Range<i64>)>,
    /// A foreign topic has none until its first replay or discard.
    claims: Option<Claims>,
    /// A write that was repeated leaves the same dead letter twice.
    seen: HashSet<String>,
    /// The offset of each dead letter in the latest page.
    page: HashMap<String, i64>,
}

impl Scan {
    pub async fn begin(store: Store) -> Result<Self> {
        let Store { kafka, group, dead, claims, .. } = &store;
        let (mut letters, mut waiting) = (Reader::new(&kafka.config, group, dead)?, Vec::new());
        for partition in 0..store.partitions as i32 {
            waiting.push((partition, letters.offsets(partition).await?));
        }
        let claims = match kafka.admin.partitions(claims).await? {
            Some(_) => Some(Claims::read(kafka, group, claims).await?),
            None => None,
        };
        let (seen, page) = Default::default();
        Ok(Self { store, letters, partition: 0, waiting: waiting.into_iter(), claims, seen, page })
    }

    async fn try_resolve(
        &mut self,
        batch: &[DeadLetter],
        resolution: Resolution,
    ) -> Result<Vec<Result<()>>> {
        let Store { kafka, group, claims: topic, .. } = &self.store;
        let claims = match &mut self.claims {
            Some(claims) => claims,
            none => {
                topology::create(kafka, &[topology::claims_spec(topic.clone())]).await?;
                none.insert(Claims::read(kafka, group, topic).await?)
            }
        };
        let mut offsets = Vec::new();
        for id in batch.iter().map(DeadLetter::id) {
            offsets.push((id, *self.page.get(id).ok_or_else(|| errors::taken(id))?));
        }
        let results = replay_claimed(
            &self.store,
            batch,
            claims.claim(self.partition, &offsets).await?,
            resolution,
        )
        .await;
        claims.settle(self.partition, &offsets, &results, self.letters.unread.end).await?;
        Ok(results)
    }
}

#[async_trait]
impl DeadLetterScan for Scan {
    async fn next_page(&mut self, max: usize) -> Result<Vec<DeadLetter>> {
        let mut page = Vec::new();
        self.page.clear();
        while page.is_empty() {
            if self.letters.unread.is_empty() {
                let Some((partition, offsets)) = self.waiting.find(|next| !next.1.is_empty())
                else {
                    break;
                };
                self.letters.turn_to(partition, offsets)?;
                self.partition = partition;
            }
            for stored in self.letters.read(max, Stored::new).await? {
                let (offset, letter) = (stored.offset, self.store.restore(stored));
                let is_done = self
                    .claims
                    .as_ref()
                    .is_some_and(|claims| claims.is_done(self.partition, letter.id(), offset));
                if !is_done && self.seen.insert(letter.id().to_owned()) {
                    self.page.insert(letter.id().to_owned(), offset);
                    page.push(letter);
                }
            }
        }
        Ok(page)
    }

    async fn resolve(&mut self, batch: &[DeadLetter], resolution: Resolution) -> Vec<Result<()>> {
        self.try_resolve(batch, resolution)
            .await
            .unwrap_or_else(|error| vec![Err(error); batch.len()])
    }
}
