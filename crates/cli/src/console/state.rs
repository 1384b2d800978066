//! What the console's requests share.

use std::sync::Arc;
use std::time::SystemTime;

use anyhow::Result;
use ferrybus::DeadLetters;
use ferrybus::saga::Sagas;
use ferrybus::sqlx::Any;
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use tokio::sync::{Mutex, Semaphore, watch};

use super::snapshot::{Content, QueueCopy, Snapshot};
use crate::session::{OperatorSession, QUEUES_AT_ONCE, Scope};

pub struct Console {
    pub session: OperatorSession,
    pub sagas: Option<Sagas<Any>>,
    pub scope: Scope,
    pub read_only: bool,
    /// Most brokers show dead letters only by receiving them all, so the page searches a copy.
    pub snapshot: watch::Sender<Arc<Snapshot>>,
    /// Held while the broker's dead letters are in use, since two scans would get in each other's way.
    pub turn: Arc<Mutex<()>>,
    /// The latest bulk action.
    pub job: watch::Sender<Option<Job>>,
}

#[derive(Clone, Copy, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    Replay,
    Discard,
}

#[derive(Clone, Serialize)]
pub struct Job {
    /// The page chooses it, so that it can find its job after an answer was lost.
    pub id: String,
    /// In milliseconds since 1970.
    pub started_at: u64,
    pub action: Action,
    pub total: usize,
    pub done: usize,
    pub is_running: bool,
    pub is_stopping: bool,
    /// One for each queue that failed.
    pub errors: Vec<String>,
}

impl Console {
    pub fn snapshot(&self) -> Arc<Snapshot> {
        self.snapshot.borrow().clone()
    }

    pub fn is_job_running(&self) -> bool {
        self.job.borrow().as_ref().is_some_and(|job| job.is_running)
    }

    /// Discovers the queues and reads them all, unless someone else does so first.
    pub async fn read_all(self: &Arc<Self>) -> Result<()> {
        let (console, version) = (self.clone(), self.snapshot().version);
        let reading = async move {
            let _turn = console.turn.lock().await;
            if version == console.snapshot().version {
                let queues = console.session.queues(&console.scope).await?;
                console.publish(console.copy(queues).await);
            }
            Ok(())
        };
        // A scan that was dropped with its request would hide dead letters for a while.
        tokio::spawn(reading).await?
    }

    /// The snapshot, which is taken first if there is none. A page may outlive a console.
    pub async fn taken_snapshot(self: &Arc<Self>) -> Result<Arc<Snapshot>> {
        if self.snapshot().version == 0 {
            self.read_all().await?;
        }
        Ok(self.snapshot())
    }

    /// Reads queues that have changed. The caller has the turn.
    pub async fn read_again(&self, queues: Vec<DeadLetters>) {
        let fresh = self.copy(queues).await;
        let newest = |old: &Arc<QueueCopy>| {
            fresh.iter().find(|new| new.label == old.label).unwrap_or(old).clone()
        };
        self.publish(self.snapshot().queues.iter().map(newest).collect());
    }

    async fn copy(&self, queues: Vec<DeadLetters>) -> Vec<Arc<QueueCopy>> {
        let places = &Semaphore::new(QUEUES_AT_ONCE);
        let copy = |queue: DeadLetters| async move {
            let (_place, taken_at) = (places.acquire().await, SystemTime::now());
            let content = Content::read(&queue, !self.read_only).await;
            Arc::new(QueueCopy { label: queue.to_string(), queue, taken_at, content })
        };
        join_all(queues.into_iter().map(copy)).await
    }

    fn publish(&self, queues: Vec<Arc<QueueCopy>>) {
        self.snapshot
            .send_modify(|old| *old = Arc::new(Snapshot { version: old.version + 1, queues }));
    }
}
