//! Returning a PostgreSQL connection to its pool, or closing it.
//!
//! A backend that waits for a lock does not notice that its socket was closed. So a connection that
//! does not answer is kept, with its place in the pool, until the server says that it has no such work.

use std::collections::BTreeSet;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use sqlx::pool::PoolConnection;
use sqlx::{Connection, Pool};
use tokio::sync::{Mutex, OwnedSemaphorePermit, watch};
use tokio::time::{sleep, timeout};

use crate::driver::{Database, script};

/// A connection that takes longer to come back is blocked or lost.
const SUSPICIOUS: Duration = Duration::from_secs(2);
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);
const SHORT_PAUSE: Duration = Duration::from_millis(500);
const LONG_PAUSE: Duration = Duration::from_secs(5);

/// Finds a statement that may be an abandoned one. A pooler hides which backend is whose.
const UNFINISHED: &str = "SELECT 1 FROM pg_stat_activity
    WHERE usename = session_user AND datname = current_database() AND state = 'active'
    AND query_start < now() - interval '400 ms' AND wait_event_type IS DISTINCT FROM 'Client'
    AND (wait_event_type = 'Lock' OR query LIKE '%ferrybus%') LIMIT 1";

pub(super) struct Borrowed<DB: Database> {
    pub connection: PoolConnection<DB>,
    /// The releaser's, when the connection was taken.
    pub epoch: u64,
    /// It is in a transaction that sqlx does not know of.
    pub must_roll_back: bool,
    pub _place: OwnedSemaphorePermit,
}

pub(super) struct Releaser<DB: Database> {
    pool: Pool<DB>,
    /// Rises whenever the pool's connections are to be replaced.
    epoch: AtomicU64,
    /// A transaction's connection comes back to the pool by itself, a moment after its error.
    must_close_idle: AtomicBool,
    /// At most one connection is open beyond the pool's.
    probing: Mutex<()>,
    releases: AtomicU64,
    /// The numbers of the releases that have not ended.
    pending: watch::Sender<BTreeSet<u64>>,
}

impl<DB: Database> Releaser<DB> {
    pub fn new(pool: Pool<DB>) -> Self {
        let (epoch, must_close_idle, probing, releases, pending) = Default::default();
        Self { pool, epoch, must_close_idle, probing, releases, pending }
    }

    /// Closes the idle connections now, and those in use when they come back.
    pub fn replace_connections(&self) {
        self.epoch.fetch_add(1, Ordering::Relaxed);
        self.must_close_idle.store(true, Ordering::Relaxed);
        self.close_idle();
    }

    /// Returns the epoch.
    pub fn before_acquire(&self) -> u64 {
        if self.must_close_idle.swap(false, Ordering::Relaxed) {
            self.close_idle();
        }
        self.epoch.load(Ordering::Relaxed)
    }

    fn close_idle(&self) {
        let idle = std::iter::from_fn(|| self.pool.try_acquire()).take(self.pool.num_idle());
        idle.map(PoolConnection::detach).for_each(drop);
    }

    /// Takes the place of the task that sqlx would spawn, which waits for an answer with no limit.
    pub fn release(self: &Arc<Self>, borrowed: Borrowed<DB>) {
        let Ok(runtime) = tokio::runtime::Handle::try_current() else {
            return drop(borrowed.connection.detach());
        };
        let (this, number) = (self.clone(), self.releases.fetch_add(1, Ordering::SeqCst));
        self.pending.send_modify(|pending| _ = pending.insert(number));
        runtime.spawn(async move {
            this.give_back(borrowed).await;
            this.pending.send_modify(|pending| _ = pending.remove(&number));
        });
    }

    /// Waits for the connections that have been released so far.
    pub async fn until_returned(&self) {
        let (next, mut pending) = (self.releases.load(Ordering::SeqCst), self.pending.subscribe());
        drop(pending.wait_for(|pending| pending.first().is_none_or(|first| *first >= next)).await);
    }

    async fn give_back(&self, borrowed: Borrowed<DB>) {
        let Borrowed { mut connection, epoch, must_roll_back, _place } = borrowed;
        let mut lost = pin!(self.until_lost());
        let is_replaced = epoch != self.epoch.load(Ordering::Relaxed);
        if is_replaced || must_roll_back {
            let finishing = async {
                match must_roll_back {
                    true => script::<DB>(&mut connection, "ROLLBACK").await.is_ok(),
                    false => connection.ping().await.is_ok(),
                }
            };
            let is_sound = tokio::select! {
                is_sound = finishing => is_sound,
                () = &mut lost => false,
            };
            if is_replaced || !is_sound {
                return drop(connection.detach());
            }
        }
        // Dropping this future closes the connection, and frees its place.
        tokio::select! {
            biased;
            () = connection.return_to_pool() => {}
            () = lost => {}
        }
    }

    /// Ends once closing an unresponsive connection would leave no backend behind.
    async fn until_lost(&self) {
        sleep(SUSPICIOUS).await;
        self.replace_connections();
        // A statement that has only just left a pooler's queue shows in the second look.
        let mut clear_looks = 0;
        while !self.pool.is_closed() {
            let found = self.has_unfinished_work().await;
            clear_looks = if found == Some(false) { clear_looks + 1 } else { 0 };
            if clear_looks == 2 {
                return;
            }
            sleep(if found == Some(true) { LONG_PAUSE } else { SHORT_PAUSE }).await;
        }
    }

    /// `None` if the server cannot be asked. A new connection would then be of no use either.
    async fn has_unfinished_work(&self) -> Option<bool> {
        let _alone = self.probing.lock().await;
        let asking = async {
            let mut probe = DB::Connection::connect_with(&self.pool.connect_options()).await?;
            let rows = DB::script(&mut probe, UNFINISHED.to_owned()).await?;
            probe.close().await.map(|()| !rows.is_empty())
        };
        timeout(PROBE_TIMEOUT, asking).await.ok()?.ok()
    }
}
