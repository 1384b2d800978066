use std::fmt;
use std::sync::{Arc, PoisonError, RwLock};

use ferrybus_core::Result;
use ferrybus_database::{Connections, Database, in_time};
use sqlx::{Pool, Transaction};
use tokio::sync::watch;

use crate::eventstore::event::page_of_stream;
use crate::eventstore::projection::Model;
use crate::eventstore::{
    Aggregate, KEYS_SCHEMA, Projection, ReadModel, SCHEMA, Snapshots, StoredEvent, Stream,
};
use crate::id::check_id;

/// The events in one database. Clones are cheap, and share their inline projections.
pub struct EventStore<DB: Database>(pub(crate) Arc<Shared<DB>>);

pub(crate) struct Shared<DB: Database> {
    pub connections: Connections<DB>,
    inline: RwLock<Vec<Arc<Model<DB>>>>,
    /// Changes when this process appends. The commit mostly follows at once.
    pub appended: watch::Sender<()>,
}

impl<DB: Database> Shared<DB> {
    /// By name, so that every writer takes their locks in the same order.
    pub fn inline_for(&self, aggregate: &str) -> Vec<Arc<Model<DB>>> {
        let all = self.inline.read().unwrap_or_else(PoisonError::into_inner);
        all.iter().filter(|model| model.reads(aggregate)).cloned().collect()
    }
}

impl<DB: Database> EventStore<DB> {
    /// Creates or upgrades its tables and that of the keys, as [`Schema::migrate`](ferrybus_database::Schema::migrate) does.
    pub async fn open(pool: Pool<DB>) -> Result<Self> {
        let connections = Connections::open(pool).await?;
        connections.migrate(&SCHEMA).await?;
        connections.migrate(&KEYS_SCHEMA).await?;
        let (inline, appended) = Default::default();
        Ok(Self(Arc::new(Shared { connections, inline, appended })))
    }

    /// Begins a transaction for [`Stream::within`]. On SQLite it is the writer from the start, where
    /// one that reads first would fail if another connection wrote meanwhile.
    pub async fn begin(&self) -> Result<Transaction<'static, DB>> {
        self.0.connections.begin(None).await
    }

    /// The streams of one kind of aggregate.
    pub fn streams<A: Aggregate>(&self) -> Streams<DB, A> {
        Streams { store: self.0.clone(), snapshots: None, attempts: 100 }
    }

    /// Up to 500 events of a stream that come after a version, as they are stored.
    pub async fn history(&self, aggregate: &str, id: &str, after: u64) -> Result<Vec<StoredEvent>> {
        check_id("a stream", id)?;
        let mut reader = self.0.connections.reader().await?;
        in_time(page_of_stream::<DB>(&mut reader, (aggregate, id), after, u64::MAX)).await
    }

    /// Sets up a projection that follows the events in the background, for as long as its
    /// [`run_until`](ReadModel::run_until) runs.
    pub async fn project(&self, projection: impl Projection<DB>) -> Result<ReadModel<DB>> {
        ReadModel::open(self.0.clone(), Arc::new(Model::new(projection, false)?)).await
    }

    /// Sets up a projection that each append through this store updates in its own transaction.
    /// [`run_until`](ReadModel::run_until) adds the events that came any other way, or earlier.
    pub async fn project_inline(&self, projection: impl Projection<DB>) -> Result<ReadModel<DB>> {
        let model = Arc::new(Model::new(projection, true)?);
        let read_model = ReadModel::open(self.0.clone(), model.clone()).await?;
        let mut inline = self.0.inline.write().unwrap_or_else(PoisonError::into_inner);
        match inline.binary_search_by_key(&model.name, |known| known.name) {
            Ok(place) => inline[place] = model,
            Err(place) => inline.insert(place, model),
        }
        Ok(read_model)
    }
}

/// The streams of one kind of aggregate. Clones are cheap.
pub struct Streams<DB: Database, A> {
    pub(crate) store: Arc<Shared<DB>>,
    pub(crate) snapshots: Option<Snapshots<A>>,
    pub(crate) attempts: u32,
}

impl<DB: Database, A: Aggregate> Streams<DB, A> {
    /// Turns snapshots on.
    #[must_use]
    pub fn snapshots(self, snapshots: Snapshots<A>) -> Self {
        Self { snapshots: Some(snapshots), ..self }
    }

    /// How many conflicts make [`Stream::execute`] give up. The default is 100.
    #[must_use]
    pub fn attempts(self, attempts: u32) -> Self {
        Self { attempts, ..self }
    }

    /// One stream, to read or write. It exists once it has an event.
    pub fn stream<'a>(&'a self, id: &'a str) -> Stream<'a, DB, A> {
        Stream::new(self, id)
    }
}

impl<DB: Database> Clone for EventStore<DB> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<DB: Database, A> Clone for Streams<DB, A> {
    fn clone(&self) -> Self {
        Self { store: self.store.clone(), snapshots: self.snapshots.clone(), ..*self }
    }
}

impl<DB: Database> fmt::Debug for EventStore<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EventStore").finish_non_exhaustive()
    }
}

impl<DB: Database, A: Aggregate> fmt::Debug for Streams<DB, A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Streams").field("aggregate", &A::NAME).finish_non_exhaustive()
    }
}
