use std::fmt;
use std::sync::Arc;

use ferrybus_core::Result;
use ferrybus_database::{Connections, Database, in_time};
use sqlx::{Pool, Transaction};

use crate::eventstore::event::page_of_stream;
use crate::eventstore::projection::Model;
use crate::eventstore::shared::Shared;
use crate::eventstore::stream::Streams;
use crate::eventstore::{Aggregate, KEYS_SCHEMA, Projection, ReadModel, SCHEMA, StoredEvent};
use crate::id::check_id;

/// The events in one database. Clones are cheap, and share their inline projections.
///
/// ```
/// use ferrybus::eventstore::{Aggregate, EventStore};
/// use ferrybus::sqlx::AnyPool;
/// use serde::{Deserialize, Serialize};
///
/// #[derive(Default)]
/// struct Counter(u32);
///
/// #[derive(Serialize, Deserialize)]
/// enum Event {
///     Added { amount: u32 },
/// }
///
/// impl Aggregate for Counter {
///     const NAME: &'static str = "counter";
///     type Command = u32;
///     type Event = Event;
///     type Error = &'static str;
///
///     fn decide(&self, &amount: &u32) -> Result<Vec<Event>, Self::Error> {
///         self.0.checked_add(amount).ok_or("too much")?;
///         Ok(vec![Event::Added { amount }])
///     }
///
///     fn apply(&mut self, Event::Added { amount }: &Event) {
///         self.0 += amount;
///     }
/// }
///
/// async fn count_a_visit(pool: AnyPool) -> Result<u64, ferrybus::BoxError> {
///     let counters = EventStore::open(pool).await?.streams::<Counter>();
///     Ok(counters.stream("visits").execute(&1).await?.version)
/// }
/// ```
pub struct EventStore<DB: Database>(pub(crate) Arc<Shared<DB>>);

impl<DB: Database> EventStore<DB> {
    /// Creates or upgrades its tables and that of the keys, as [`Schema::migrate`](ferrybus_database::Schema::migrate) does.
    ///
    /// # Errors
    /// `Denied` without the right to create missing tables, `Format` if a newer release has upgraded
    /// them, and `Unavailable` if the database cannot be reached.
    pub async fn open(pool: Pool<DB>) -> Result<Self> {
        let connections = Connections::open(pool).await?;
        connections.migrate(&SCHEMA).await?;
        connections.migrate(&KEYS_SCHEMA).await?;
        let (inline, appended) = Default::default();
        Ok(Self(Arc::new(Shared { connections, inline, appended })))
    }

    /// Begins a transaction for [`Stream::within`](crate::eventstore::Stream::within). On SQLite it is the writer from the start, where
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
        let mut inline = self.0.inline.write();
        match inline.binary_search_by_key(&model.name, |known| known.name) {
            Ok(place) => inline[place] = model,
            Err(place) => inline.insert(place, model),
        }
        Ok(read_model)
    }
}

impl<DB: Database> Clone for EventStore<DB> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<DB: Database> fmt::Debug for EventStore<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EventStore").finish_non_exhaustive()
    }
}
