//! Taking dead letters out: to replay, discard or archive them.

use std::ops::ControlFlow;
use std::time::{Duration, SystemTime};

use ferrybus_core::adapter::{CONTENT_ID, DeadLetterStore, Resolution};
use ferrybus_core::{DeadLetter, Error, ErrorKind, Filter, Message, Result};
use tokio::time::{Instant, sleep, sleep_until};

use super::scan::MOST_AT_ONCE;
use super::{DeadLetters, Purpose, Scan, partial_note};
use crate::Bus;
use crate::support::each_within;

/// A rate is kept by small batches, so many a second.
const BATCHES_A_SECOND: usize = 10;
/// How often in a row a pass may get nothing done because another operator is in the way.
const MOST_COLLISIONS: u32 = 4;
/// After this long with no progress, a collision is final too.
const LONGEST_COLLIDING: Duration = Duration::from_secs(20);
/// The longest wait after the first collision. It doubles with each further one.
const COLLISION_WAIT: Duration = Duration::from_millis(600);

#[derive(Clone, Copy)]
pub(super) enum Action<'a> {
    Replay,
    /// Replays this message in place of the dead letter's.
    Edit(&'a Message),
    Discard,
    Archive(&'a dyn DeadLetterStore),
}

impl Action<'_> {
    fn name(self) -> &'static str {
        match self {
            Self::Replay => "replay",
            Self::Edit(_) => "edit",
            Self::Discard => "discard",
            Self::Archive(_) => "archive",
        }
    }

    fn resolution(self) -> Resolution {
        match self {
            Self::Replay | Self::Edit(_) => Resolution::Replay,
            Self::Discard | Self::Archive(_) => Resolution::Discard,
        }
    }
}

/// Why a pass over the dead letters ended.
#[derive(PartialEq, Eq)]
enum End {
    Whole,
    /// It must give the rest back, and begin again.
    Overdue,
    Stopped,
}

impl DeadLetters {
    /// Delivers those that the filter picks again, to the failed group alone, with fresh attempts.
    /// Each is removed once its replay is stored. Returns how many there were.
    ///
    /// If another operator works on the same dead letters, it takes turns with that one.
    ///
    /// # Errors
    /// It stops at the first dead letter that fails, and the error says how many were done. The error
    /// is a `Conflict` if someone else keeps holding some, or an id of the filter is no longer there.
    pub async fn replay(&self, filter: &Filter) -> Result<usize> {
        self.act(filter, Action::Replay).await
    }

    /// Removes those that the filter picks, for good. It ends as [`replay`](Self::replay) does.
    pub async fn discard(&self, filter: &Filter) -> Result<usize> {
        self.act(filter, Action::Discard).await
    }

    /// Moves those that the filter picks to a SQLite or PostgreSQL database, where
    /// [`in_archive`](Self::in_archive) finds them. It ends as [`replay`](Self::replay) does.
    pub async fn archive(&self, filter: &Filter, archive: &Bus) -> Result<usize> {
        if self.archive.is_some() {
            // If both were one database, each would be stored over itself and then removed.
            return Err(Error::new(
                ErrorKind::Config,
                "these are in an archive already; export them to move them on",
            ));
        }
        let store = self.clone().in_archive(archive).store(Purpose::Add).await?;
        self.act(filter, Action::Archive(&*store)).await
    }

    pub(super) async fn act(&self, filter: &Filter, action: Action<'_>) -> Result<usize> {
        let is_replay = action.resolution() == Resolution::Replay;
        let store = self.store(if is_replay { Purpose::Replay } else { Purpose::Discard }).await?;
        let (began, ids, mut done) = (SystemTime::now(), &filter.narrowing().ids, 0);
        let (mut passing, mut collisions, mut progressed) = (filter.clone(), 0, Instant::now());
        loop {
            let mut scan = Scan::begin(&*store, &passing, self.bus.timeout).await?;
            let (before, partial) = (done, scan.partial());
            let end = self.pass(&mut scan, action, &mut done).await;
            scan.close().await;
            // Without this, those that fail again would keep it going.
            passing = if ids.is_some() { passing } else { passing.until(began) };
            let has_collided = match (&end, ids) {
                (Err(error), _) => error.kind() == ErrorKind::Conflict,
                // The other's scan may be hiding the rest.
                (Ok(End::Whole), Some(ids)) => {
                    partial.is_some() && done == before && done < ids.len()
                }
                _ => false,
            };
            if done > before {
                (collisions, progressed) = (0, Instant::now());
            }
            let has_patience =
                collisions < MOST_COLLISIONS && progressed.elapsed() < LONGEST_COLLIDING;
            let takes_turns = matches!(action, Action::Replay | Action::Discard);
            if has_collided && takes_turns && has_patience {
                // If both gave up, the rest would stay. A random wait lets one of them get ahead.
                sleep(COLLISION_WAIT.mul_f64(fastrand::f64()) * 2_u32.pow(collisions)).await;
                collisions += 1;
                match self.report(done) {
                    ControlFlow::Continue(()) => continue,
                    ControlFlow::Break(()) => return Ok(done),
                }
            }
            let end = end.map_err(|error| {
                error.context(format_args!("stopped after {done} dead letters"))
            })?;
            let missing = ids.as_ref().map(|ids| ids.len().saturating_sub(done));
            if end == End::Stopped || missing == Some(0) {
                return Ok(done);
            } else if done > before && (end == End::Overdue || partial.is_some()) {
                continue;
            } else if let Some(missing) = missing {
                let partial_note = partial_note(partial.as_deref());
                let text = format!(
                    "someone else took {missing} of the dead letters first, and {done} were done here{partial_note}"
                );
                return Err(Error::new(ErrorKind::Conflict, text));
            } else {
                partial.inspect(|why| tracing::warn!("there may be more dead letters: {why}"));
                return Ok(done);
            }
        }
    }

    async fn pass(&self, scan: &mut Scan, action: Action<'_>, done: &mut usize) -> Result<End> {
        let rate = self.rate.map(|rate| rate.get() as usize);
        let most = rate.map_or(MOST_AT_ONCE, |rate| rate.div_ceil(BATCHES_A_SECOND));
        let (began, mut next_batch) = (Instant::now(), Instant::now());
        // A slow replay must not hold the rest past the broker's ceiling.
        let longest = self.bus.capabilities().max_hold.map_or(Duration::MAX, |ceiling| ceiling / 2);
        while let Some(page) = scan.next_page().await? {
            for batch in page.chunks(most) {
                if let Some(rate) = rate {
                    sleep_until(next_batch).await;
                    next_batch =
                        Instant::now() + Duration::from_secs_f64(batch.len() as f64 / rate as f64);
                }
                let applied = self.apply(scan, batch, action, done).await;
                // A batch that failed may have been done in part.
                let next = self.report(*done);
                applied?;
                if next.is_break() {
                    return Ok(End::Stopped);
                } else if began.elapsed() > longest {
                    return Ok(End::Overdue);
                }
            }
        }
        Ok(End::Whole)
    }

    async fn apply(
        &self,
        scan: &mut Scan,
        batch: &[DeadLetter],
        action: Action<'_>,
        done: &mut usize,
    ) -> Result<()> {
        let edit = if let Action::Edit(message) = action { Some(message) } else { None };
        let edited = edit.map(|message| [batch[0].clone().with_message(message.clone())]);
        let change = async {
            match action {
                Action::Archive(archive) => self.move_to(archive, scan, batch).await,
                _ => {
                    scan.resolve(edited.as_ref().map_or(batch, |one| one), action.resolution())
                        .await
                }
            }
        };
        self.audited(action.name(), batch, edit, done, change).await
    }

    async fn move_to(
        &self,
        archive: &dyn DeadLetterStore,
        scan: &mut Scan,
        batch: &[DeadLetter],
    ) -> Vec<Result<()>> {
        let copy = |letter: DeadLetter| {
            if letter.id().starts_with(CONTENT_ID) { letter.with_new_id() } else { letter }
        };
        let copies = Vec::from_iter(batch.iter().cloned().map(copy));
        let stored = each_within(self.bus.timeout, batch.len(), archive.put(&copies)).await;
        if let Some(error) = stored.into_iter().find_map(Result::err) {
            return vec![Err(error.context("cannot write the archive")); batch.len()];
        }
        // The copy stays, since whoever took the original may have relied on the same one.
        let warn = |error: Error| {
            error.context("some are in the archive although they were not removed here")
        };
        let removed = scan.resolve(batch, Resolution::Discard).await;
        removed.into_iter().map(|result| result.map_err(warn)).collect()
    }

    pub(super) fn report(&self, done: usize) -> ControlFlow<()> {
        self.progress.as_ref().map_or(ControlFlow::Continue(()), |hear| hear(done))
    }
}
