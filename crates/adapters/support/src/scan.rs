//! Reading the dead letters in a [`Queue`], and taking them out.
//!
//! Such a queue cannot be browsed, and has no order. So a scan borrows them all, which is also its
//! claim, and sorts them by their ids, which rise with time. What is left goes back when it ends.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use ferrybus_core::adapter::{DeadLetterScan, Resolution, async_trait, errors};
use ferrybus_core::{DeadLetter, Error, ErrorKind, FailureRecord, Result};
use futures_util::future::join_all;
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::TaskTracker;

use crate::{Fetched, Parcel, Queue, Spool, lock};

/// How long a scan that was killed keeps its dead letters hidden.
const LOAN: Duration = Duration::from_secs(60);
const FETCH_WAIT: Duration = Duration::from_secs(1);
const MOST_FETCHES: usize = 16;
/// SQS lends about 120,000 at a time.
const MOST_LETTERS: usize = 100_000;
/// How far the broker's clock may be ahead of ours.
const CLOCK_SKEW: Duration = Duration::from_secs(5);

/// By the broker's id: the handle, and when the loan was last renewed.
type Loans = Arc<Mutex<HashMap<String, (String, Instant)>>>;

/// A scan of one group's dead letters.
pub struct Scan {
    topic: String,
    group: String,
    dead: Arc<dyn Queue>,
    replays: Result<Arc<dyn Queue>>,
    is_ordered: bool,
    loans: Loans,
    spool: Spool,
    /// By id: the place in the spool, and the broker's ids. A write that was repeated leaves two.
    unread: BTreeMap<String, (Range<u64>, Vec<String>)>,
    page: HashMap<String, Vec<String>>,
    keeper: TaskTracker,
    open: Option<DropGuard>,
}

impl Scan {
    /// `replays` leads to this group alone, or says why nothing does.
    pub async fn begin(
        topic: &str,
        group: &str,
        dead: Arc<dyn Queue>,
        replays: Result<Arc<dyn Queue>>,
        is_ordered: bool,
    ) -> Result<Self> {
        let (loans, keeper, closing) =
            (Loans::default(), TaskTracker::new(), CancellationToken::new());
        keeper.spawn(keep(dead.clone(), loans.clone(), closing.clone()));
        keeper.close();
        let mut scan = Self {
            topic: topic.to_owned(),
            group: group.to_owned(),
            open: Some(closing.drop_guard()),
            spool: Spool::new()?,
            unread: BTreeMap::new(),
            page: HashMap::new(),
            dead,
            replays,
            is_ordered,
            loans,
            keeper,
        };
        if let Err(error) = scan.take_all().await {
            scan.close().await;
            return Err(match error.kind() {
                ErrorKind::NotFound => errors::missing_group(topic, group),
                _ => error,
            });
        }
        Ok(scan)
    }

    async fn take_all(&mut self) -> Result<()> {
        let (newest, most) = (SystemTime::now() + CLOCK_SKEW, self.dead.fetch_limit());
        let (mut width, mut misses) = (1, 0);
        while self.unread.len() < MOST_LETTERS {
            let round = join_all((0..width).map(|_| self.dead.fetch(most, LOAN, FETCH_WAIT))).await;
            let (mut found, mut outcome) = (Vec::new(), Ok(()));
            for fetch in round {
                match fetch {
                    Ok(fetched) => found.extend(fetched),
                    Err(error) => outcome = Err(error),
                }
            }
            found.retain(|one| {
                let loan = (one.handle.clone(), Instant::now());
                lock(&self.loans).insert(one.id.clone(), loan).is_none()
            });
            outcome?;
            // Newer ones may never stop coming.
            misses = if found.iter().all(|one| one.stored_at > newest) { misses + 1 } else { 0 };
            width = (2 * found.len() / most).clamp(1, MOST_FETCHES);
            for Fetched { parcel, id, .. } in found {
                let failure = parcel.failure.unwrap_or_default();
                let place = self.spool.push(&parcel.message, failure.as_bytes()).await?;
                let letter = parcel.dead_letter.unwrap_or_else(|| id.clone());
                self.unread.entry(letter).or_insert((place, Vec::new())).1.push(id);
            }
            if misses == self.dead.misses_when_empty() {
                return Ok(());
            }
        }
        tracing::warn!("there may be more dead letters: a scan ends at {MOST_LETTERS}");
        Ok(())
    }

    /// The handles of a dead letter of this page, if its loan still holds.
    fn claim(&mut self, letter: &str) -> Result<Vec<(String, String)>> {
        let loans = lock(&self.loans);
        let held = |id: String| {
            let (handle, _) = loans.get(&id).filter(|(_, renewed)| renewed.elapsed() < LOAN)?;
            Some((id, handle.clone()))
        };
        let claim = self.page.remove(letter).and_then(|ids| ids.into_iter().map(held).collect());
        claim.ok_or_else(|| errors::taken(letter))
    }

    /// Sends in waves that have one message of each key, and gives up a key that fails.
    async fn replay(&self, mut pending: Vec<(usize, Parcel)>) -> Vec<(usize, Error)> {
        let (mut failures, mut failed_keys) = (Vec::new(), HashSet::new());
        while !pending.is_empty() {
            let mut keys = HashSet::new();
            let key_of =
                |parcel: &Parcel| parcel.message.key().filter(|_| self.is_ordered).cloned();
            let wave =
                pending.extract_if(.., |(_, one)| key_of(one).is_none_or(|key| keys.insert(key)));
            let (mut places, mut parcels) = (Vec::new(), Vec::new());
            for (place, parcel) in wave {
                if key_of(&parcel).is_some_and(|key| failed_keys.contains(&key)) {
                    let text = "not replayed, because an earlier one of its key failed";
                    failures.push((place, Error::new(ErrorKind::EarlierSendFailed, text)));
                } else {
                    places.push(place);
                    parcels.push(parcel);
                }
            }
            let results = match &self.replays {
                Ok(queue) => queue.put(&parcels).await,
                Err(error) => vec![Err(error.clone()); parcels.len()],
            };
            for ((place, parcel), result) in places.into_iter().zip(&parcels).zip(results) {
                if let Err(error) = result {
                    failed_keys.extend(key_of(parcel));
                    failures.push((place, error));
                }
            }
        }
        failures
    }
}

/// Renews the loans until the scan ends, and then gives them back.
async fn keep(dead: Arc<dyn Queue>, loans: Loans, closing: CancellationToken) {
    loop {
        let is_open = closing.run_until_cancelled(tokio::time::sleep(LOAN / 4)).await.is_some();
        let asked = Instant::now();
        let (ids, handles): (Vec<String>, Vec<String>) = lock(&loans)
            .iter()
            .filter(|(_, (_, renewed))| renewed.elapsed() < LOAN)
            .map(|(id, (handle, _))| (id.clone(), handle.clone()))
            .unzip();
        let results = dead.set_lease(&handles, if is_open { LOAN } else { Duration::ZERO }).await;
        if !is_open {
            return;
        }
        for (id, _) in ids.iter().zip(results).filter(|(_, result)| result.is_ok()) {
            if let Some((_, renewed)) = lock(&loans).get_mut(id) {
                *renewed = asked;
            }
        }
    }
}

#[async_trait]
impl DeadLetterScan for Scan {
    async fn next_page(&mut self, max: usize) -> Result<Vec<DeadLetter>> {
        let page = std::iter::from_fn(|| self.unread.pop_first()).take(max);
        let (letters, (places, ids)): (Vec<_>, (Vec<_>, Vec<_>)) = page.unzip();
        self.page = letters.iter().cloned().zip(ids).collect();
        let restore = |(id, (message, failure)): (String, (_, Vec<u8>))| {
            let failure = FailureRecord::decode(&failure);
            DeadLetter::restore(id, message, failure, &self.topic, &self.group)
        };
        Ok(letters.into_iter().zip(self.spool.read(places).await?).map(restore).collect())
    }

    async fn resolve(&mut self, batch: &[Resolution]) -> Vec<Result<()>> {
        let mut claims = Vec::from_iter(batch.iter().map(|entry| self.claim(&entry.id)));
        let replay = |(place, entry): (usize, &Resolution)| {
            Some((place, entry.replay.clone().filter(|_| claims[place].is_ok())?.into()))
        };
        let replays = batch.iter().enumerate().filter_map(replay).collect();
        for (place, error) in self.replay(replays).await {
            claims[place] = Err(error);
        }
        let handles = Vec::from_iter(claims.iter().flatten().flatten().map(|loan| loan.1.clone()));
        let mut deleted = self.dead.delete(&handles).await.into_iter();
        let mut loans = lock(&self.loans);
        let mut remove = |claim: Vec<(String, String)>| {
            let results = claim.into_iter().zip(&mut deleted);
            let results = results.map(|((id, _), result)| result.map(|()| drop(loans.remove(&id))));
            Vec::from_iter(results).into_iter().collect()
        };
        claims.into_iter().map(|claim| remove(claim?)).collect()
    }

    async fn close(&mut self) {
        self.open = None;
        self.keeper.wait().await;
    }
}
