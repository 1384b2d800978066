//! One instance's part in sharing one stream. Once a second it shows that it is alive, saves its
//! checkpoints, and takes or gives up shards.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ferrybus_adapter_kit::FailureDetector;
use ferrybus_core::{Error, ErrorKind, Result};
use futures_util::future::join_all;
use tokio::sync::Notify;

use crate::assignment::{Plan, plan};
use crate::cursor::Cursor;
use crate::reader::Reader;
use crate::shards::Held;
use crate::shared::Shared;
use crate::stream::{RECREATED, Shard, Stream};
use crate::table::{Leases, Roster};

const ROUND: Duration = Duration::from_secs(1);
/// Shards are also listed whenever one ends.
const LISTING_LIFE: Duration = Duration::from_secs(30);

pub(crate) struct Member {
    shared: Arc<Shared>,
    topic: usize,
    stream: Stream,
    leases: Leases,
    shards: Vec<Shard>,
    /// When they were listed, and how many had ended.
    listed: Option<(Instant, usize)>,
    others: FailureDetector,
}

impl Member {
    pub fn new(shared: Arc<Shared>, topic: usize, stream: Stream) -> Self {
        let leases = shared.leases[topic].clone();
        Self {
            shared,
            topic,
            stream,
            leases,
            shards: vec![],
            listed: None,
            others: FailureDetector::default(),
        }
    }

    pub async fn run(mut self) {
        let shared = self.shared.clone();
        // A round is never cut short: its write could land after the last one.
        while !shared.closing.is_cancelled() {
            match self.round().await {
                Ok(is_settled) => {
                    if is_settled {
                        shared.settle(self.topic);
                    }
                    shared.hear(self.topic as u64, None);
                }
                Err(error) if error.is_temporary() => shared.hear(self.topic as u64, Some(error)),
                Err(error) => shared.fail(error),
            }
            let nudged = tokio::time::timeout(ROUND, shared.nudges[self.topic].notified());
            shared.closing.run_until_cancelled(nudged).await;
        }
        // If this fails, the others take over when the lease ends.
        if let Err(error) = self.save().await.and(self.leases.leave(&shared.id).await) {
            tracing::debug!(%error, "could not leave the group");
        }
    }

    /// Returns whether we have our share, and the rest is in live hands.
    async fn round(&mut self) -> Result<bool> {
        if !self.leases.beat(&self.shared.id).await? {
            return Err(self.shared.lose());
        }
        self.save().await?;
        let mut roster = self.leases.roster().await?;
        self.expel_the_dead(&mut roster).await?;
        self.list_shards(&roster).await?;
        self.resume_forgotten(&roster).await?;
        let Plan { mut free, share } =
            plan(&self.shared.id, &self.stream.name, &self.shards, &roster);
        let count = {
            let shards = self.shared.shards.lock();
            let mut kept =
                Vec::from_iter(shards.of_topic(self.topic).filter(|it| !it.1.is_revoked()));
            kept.sort_by_key(|shard| std::cmp::Reverse(shard.1.in_flight.len()));
            kept.iter().skip(share).for_each(|shard| shard.1.lease.revoke());
            if kept.len() > share {
                self.shared.nudges[self.topic].notify_one();
            }
            shards.of_topic(self.topic).count()
        };
        fastrand::shuffle(&mut free);
        let claims =
            free.iter().take(share.saturating_sub(count)).map(|id| self.claim(id, &roster));
        join_all(claims).await.into_iter().collect::<Result<()>>()?;
        let has_share = self.shared.shards.lock().of_topic(self.topic).count() >= share;
        Ok(has_share && self.others.are_all_alive())
    }

    async fn save(&self) -> Result<()> {
        let changes = {
            let shards = self.shared.shards.lock();
            let change = |(source, shard): (u64, &Held)| {
                Some((source, shard.id.clone(), shard.token.clone(), shard.change()?))
            };
            Vec::from_iter(shards.of_topic(self.topic).filter_map(change))
        };
        let saves = changes.into_iter().map(|(source, shard, token, change)| async move {
            let is_ours = self.leases.save(&shard, &token, &change).await?;
            let mut shards = self.shared.shards.lock();
            if change.frees {
                shards.held.remove(&source);
                self.shared.forget(source);
            } else if let Some(shard) = shards.held.get_mut(&source).filter(|_| is_ours) {
                shard.saved = change.checkpoint;
            } else {
                drop(shards);
                return Err(self.shared.lose());
            }
            Ok(())
        });
        join_all(saves).await.into_iter().collect()
    }

    /// Leaves only live members in the roster.
    async fn expel_the_dead(&mut self, roster: &mut Roster) -> Result<()> {
        for id in self.others.observe(&self.shared.id, &roster.members, Instant::now()) {
            if self.leases.expel(&id, Some(roster.members[&id].count)).await? {
                roster.members.remove(&id);
            }
        }
        Ok(())
    }

    async fn list_shards(&mut self, roster: &Roster) -> Result<()> {
        let ended = Vec::from_iter(roster.claims.iter().filter(|claim| claim.1.is_ended));
        if self
            .listed
            .is_some_and(|(at, count)| at.elapsed() < LISTING_LIFE && count == ended.len())
        {
            return Ok(());
        }
        self.shards = self.stream.shards().await?;
        self.listed = Some((Instant::now(), ended.len()));
        // A shard's children may be listed a moment after it has closed.
        let has_child = |id| self.shards.iter().any(|shard| shard.parents.contains(id));
        for (id, _) in ended {
            match self.shards.iter().find(|shard| shard.id == *id) {
                None => self.leases.remove(id).await?,
                Some(shard) if shard.is_open => {
                    self.listed = None;
                    return Err(Error::new(ErrorKind::Unavailable, RECREATED));
                }
                Some(_) if !has_child(id) => self.listed = None,
                Some(_) => {}
            }
        }
        Ok(())
    }

    /// Takes up a claim that was stored, although its answer never came.
    async fn resume_forgotten(&self, roster: &Roster) -> Result<()> {
        for (id, claim) in &roster.claims {
            let is_held = self.shared.shards.lock().of_topic(self.topic).any(|it| it.1.id == *id);
            if claim.owner.as_ref() == Some(&self.shared.id) && !is_held {
                self.claim(id, roster).await?;
            }
        }
        Ok(())
    }

    async fn claim(&self, id: &str, roster: &Roster) -> Result<()> {
        let (shared, emptied) = (&self.shared, Arc::new(Notify::new()));
        let holder = roster.claims.get(id).and_then(|claim| claim.owner.as_deref());
        // A query is no snapshot, so a holder that it lacks may only just have joined.
        if let Some(other) = holder.filter(|holder| *holder != shared.id)
            && !self.leases.expel(other, None).await?
        {
            return Ok(());
        }
        let token = uuid::Uuid::now_v7().to_string();
        let Some(saved) = self.leases.claim(id, &shared.id, &token, holder).await? else {
            return Ok(());
        };
        let reading = shared.closing.child_token();
        let source = shared.shards.lock().add(Held {
            id: id.to_owned(),
            token,
            topic: self.topic,
            lease: shared.request.monitor.lease(),
            cursor: Cursor::resume(saved.clone()),
            saved,
            waiting: Default::default(),
            in_flight: Default::default(),
            is_flowing: false,
            is_read: false,
            emptied: emptied.clone(),
            _reader: reading.clone().drop_guard(),
        });
        let (shared, stream, shard) = (shared.clone(), self.stream.clone(), id.to_owned());
        let reader = Reader { shared, stream, shard, source, emptied };
        tokio::spawn(reading.run_until_cancelled_owned(reader.run()));
        Ok(())
    }
}
