//! A bulk action, which goes on if its page is closed.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::ops::ControlFlow;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use ferrybus::{DeadLetters, Filter};
use serde::Deserialize;
use tokio::task::block_in_place;

use super::search::Search;
use super::snapshot::Snapshot;
use super::state::{Action, Console, Job};

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Target {
    /// Each a queue and an id.
    Chosen(Vec<(String, String)>),
    /// With the snapshot and the count that the operator agreed to.
    Matching { search: Box<Search>, version: u64, count: usize },
}

#[derive(Deserialize)]
pub struct Order {
    action: Action,
    target: Target,
    rate: Option<NonZeroU32>,
    visitor: Option<String>,
}

impl Target {
    /// The ids in each queue.
    fn resolve(self, snapshot: &Snapshot) -> Result<BTreeMap<String, Vec<String>>> {
        let mut ids = BTreeMap::<_, Vec<_>>::new();
        match self {
            Self::Chosen(chosen) => {
                for (queue, id) in chosen {
                    snapshot.letter(&queue, &id)?;
                    ids.entry(queue).or_default().push(id);
                }
            }
            Self::Matching { search, version, count } => {
                search.each(snapshot, |copy, _, _, letter| {
                    ids.entry(copy.label.clone()).or_default().push(letter.id().to_owned())
                })?;
                let is_as_shown = version == snapshot.version
                    && count == ids.values().map(Vec::len).sum::<usize>();
                ensure!(is_as_shown, "the list has changed since it was shown; look again");
            }
        }
        Ok(ids)
    }
}

impl Console {
    /// A visitor's name is their own word, so the console's operator stands beside it.
    pub fn operator(&self, visitor: Option<&str>) -> String {
        let own = format!("the console of {}", self.session.operator);
        let visitor = visitor.map(|name| &name[..name.floor_char_boundary(100)]);
        visitor.map_or(own.clone(), |name| format!("{name}, at {own}"))
    }

    pub fn acting_as(&self, queue: &DeadLetters, visitor: Option<&str>) -> DeadLetters {
        queue.clone().with_operator(&self.operator(visitor))
    }

    pub fn start_job(
        self: Arc<Self>,
        Order { action, target, rate, visitor }: Order,
    ) -> Result<()> {
        let turn = self
            .turn
            .clone()
            .try_lock_owned()
            .context("the console is busy; try again when it is done")?;
        let (snapshot, mut steps, mut total) = (self.snapshot(), Vec::new(), 0);
        for (label, ids) in block_in_place(|| target.resolve(&snapshot))? {
            let queue = self.acting_as(&snapshot.queue(&label)?.queue, visitor.as_deref());
            total += ids.len();
            steps.push((
                rate.into_iter().fold(queue, DeadLetters::with_rate),
                Filter::all().ids(ids),
            ));
        }
        self.job.send_replace(Some(Job {
            action,
            total,
            done: 0,
            is_running: true,
            is_stopping: false,
            error: None,
        }));
        tokio::spawn(async move {
            let error = self.work(action, &steps).await.err().map(|error| error.to_string());
            self.read_again(steps.into_iter().map(|(queue, _)| queue).collect()).await;
            self.update_job(|job| (job.is_running, job.error) = (false, error));
            drop(turn);
        });
        Ok(())
    }

    async fn work(
        self: &Arc<Self>,
        action: Action,
        steps: &[(DeadLetters, Filter)],
    ) -> ferrybus::Result<()> {
        let mut before = 0;
        for (queue, filter) in steps {
            if self.report(before).is_break() {
                break;
            }
            let console = Arc::downgrade(self);
            let hear = move |done| {
                console
                    .upgrade()
                    .map_or(ControlFlow::Break(()), |console| console.report(before + done))
            };
            let queue = queue.clone().with_progress(hear);
            before += match action {
                Action::Replay => queue.replay(filter).await?,
                Action::Discard => queue.discard(filter).await?,
            };
        }
        Ok(())
    }

    fn report(&self, done: usize) -> ControlFlow<()> {
        let mut is_stopping = false;
        self.update_job(|job| (job.done, is_stopping) = (done, job.is_stopping));
        if is_stopping { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }

    pub fn stop_job(&self) {
        self.update_job(|job| job.is_stopping = job.is_running);
    }

    fn update_job(&self, change: impl FnOnce(&mut Job)) {
        self.job.send_modify(|job| _ = job.as_mut().map(change));
    }
}
