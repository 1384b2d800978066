use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use ferrybus_core::{Message, Result};
use ferrybus_database::{Database, IDLE_LIMIT, Statement, commit, millis};
use ferrybus_runtime::internal::caused_by_current;
use sqlx::Transaction;

use crate::eventstore::append::{self, Metadata};
use crate::eventstore::event::{Encoded, PAGE, encode, page_of_stream};
use crate::eventstore::shared::Shared;
use crate::eventstore::{Aggregate, Conflict, Loaded, Snapshots, WriteError};
use crate::id::check_id;

/// What a command did.
#[derive(Debug)]
#[non_exhaustive]
pub struct Executed<A: Aggregate> {
    /// The events that were appended.
    pub events: Vec<A::Event>,
    /// The state after them.
    pub state: A,
    /// The stream's version after them, which a query can [wait for](crate::eventstore::ReadModel::wait_for).
    pub version: u64,
}

/// One read or write of a stream. If its future is dropped, a write happens whole or not at all,
/// but a transaction of your own must then be rolled back.
///
/// In a handler, its events take their causation and correlation ids from the handled message.
#[must_use]
pub struct Stream<'a, DB: Database, A> {
    streams: &'a Streams<DB, A>,
    id: &'a str,
    transaction: Option<&'a mut DB::Connection>,
    metadata: Metadata,
}

/// Runs `$work` in the caller's transaction, or else on a connection of the pool.
macro_rules! reading {
    ($stream:ident, |$connection:ident| $work:expr) => {{
        check_id("a stream", $stream.id)?;
        let mut own;
        let $connection = match $stream.transaction.as_deref_mut() {
            Some(connection) => connection,
            None => {
                own = $stream.streams.store.connections.reader().await?;
                &mut *own
            }
        };
        $work
    }};
}

impl<'a, DB: Database, A: Aggregate> Stream<'a, DB, A> {
    pub(crate) fn new(streams: &'a Streams<DB, A>, id: &'a str) -> Self {
        let cause = caused_by_current(Message::default());
        let metadata = Metadata {
            causation_id: cause.causation_id().map(str::to_owned),
            correlation_id: cause.correlation_id().map(str::to_owned),
            user_id: None,
        };
        Self { streams, id, transaction: None, metadata }
    }

    /// Works in your transaction, so that the events commit with what you publish through the outbox.
    pub fn within(self, tx: &'a mut Transaction<'_, DB>) -> Self {
        Self { transaction: Some(tx), ..self }
    }

    /// Records who asked for the events.
    pub fn user_id(mut self, id: &str) -> Self {
        self.metadata.user_id = Some(id.to_owned());
        self
    }

    /// Records the request that led to the events.
    pub fn causation_id(mut self, id: &str) -> Self {
        self.metadata.causation_id = Some(id.to_owned());
        self
    }

    /// Records the chain that the events belong to.
    pub fn correlation_id(mut self, id: &str) -> Self {
        self.metadata.correlation_id = Some(id.to_owned());
        self
    }

    /// The present state.
    pub async fn load(self) -> Result<Loaded<A>> {
        self.load_at_version(u64::MAX).await
    }

    /// The state after this many events, or after all if there are fewer.
    pub async fn load_at_version(mut self, version: u64) -> Result<Loaded<A>> {
        reading!(self, |connection| self.streams.load(connection, self.id, version).await)
    }

    /// The state after the events that were recorded up to a time.
    pub async fn load_at_time(mut self, time: SystemTime) -> Result<Loaded<A>> {
        let sql = "SELECT version FROM ferrybus_events WHERE aggregate = $1 AND aggregate_id = $2
                   AND recorded_at <= $3 ORDER BY version DESC LIMIT 1";
        let time = millis(time.duration_since(UNIX_EPOCH).unwrap_or_default());
        let last = Statement::new(sql).text(A::NAME).text(self.id).number(time);
        reading!(self, |connection| {
            let version = last.on::<DB>(connection).await?.pop().map_or(Ok(0), |row| row.number(0));
            self.streams.load(connection, self.id, version? as u64).await
        })
    }

    /// Appends events if the stream is at the `expected` version, and returns its new one.
    pub async fn append(mut self, expected: u64, events: &[A::Event]) -> Result<u64, WriteError> {
        check_id("a stream", self.id)?;
        if self.write(expected, events).await? {
            return Ok(expected + events.len() as u64);
        }
        let key = (A::NAME, self.id);
        let actual = reading!(self, |connection| append::version::<DB>(connection, key).await?);
        Err(WriteError::Conflict(Conflict { expected, actual }))
    }

    /// Loads the state, lets it decide, and appends the events. After a conflict it decides again.
    pub async fn execute(
        mut self,
        command: &A::Command,
    ) -> Result<Executed<A>, WriteError<A::Error>> {
        let (streams, id, mut conflicts) = (self.streams, self.id, 0);
        let mut loaded =
            reading!(self, |connection| streams.load(connection, id, u64::MAX).await?);
        loop {
            let (expected, events) =
                (loaded.version, loaded.state.decide(command).map_err(WriteError::Refused)?);
            if events.is_empty() || self.write(expected, &events).await? {
                events.iter().for_each(|event| loaded.state.apply(event));
                let version = expected + events.len() as u64;
                return Ok(Executed { events, state: loaded.state, version });
            }
            conflicts += 1;
            let pause = Duration::from_millis(fastrand::u64(..=u64::from(conflicts.min(20))));
            tokio::time::sleep(pause).await;
            reading!(self, |connection| fold::<DB, A>(connection, id, &mut loaded, u64::MAX)
                .await?);
            // In an isolated transaction, the winner's events stay out of sight.
            if conflicts >= streams.attempts || loaded.version == expected {
                return Err(WriteError::Conflict(Conflict { expected, actual: loaded.version }));
            }
        }
    }

    /// Returns `false` on a conflict.
    async fn write(&mut self, expected: u64, events: &[A::Event]) -> Result<bool> {
        let events: Vec<Encoded> = events.iter().map(encode::<A>).collect::<Result<_>>()?;
        let written = self.write_encoded(expected, &events).await;
        written.inspect_err(|error| self.streams.store.connections.observe(error))
    }

    async fn write_encoded(&mut self, expected: u64, events: &[Encoded]) -> Result<bool> {
        let Self { streams, id, metadata, .. } = self;
        let (store, key) = (&streams.store, (A::NAME, *id));
        let (connections, inline) = (&store.connections, store.inline_for(A::NAME));
        let is_one_statement =
            events.len() <= 1 && inline.is_empty() && streams.snapshots.is_none();
        let mut session;
        let mut own = None;
        let connection = match self.transaction.as_deref_mut() {
            Some(connection) => connection,
            None if is_one_statement && !connections.needs_transactions() => {
                let mut connection = connections.session().await?;
                let inserted =
                    append::insert::<DB>(&mut connection, key, metadata, expected, events);
                return inserted.await.inspect(|_| store.appended.send_replace(()));
            }
            None => {
                let limits = inline.iter().map(|model| model.idle_limit());
                session = connections.session().await?;
                &mut **own.insert(session.begin(limits.fold(IDLE_LIMIT, Ord::max)).await?)
            }
        };
        let is_written = append::insert::<DB>(connection, key, metadata, expected, events).await?;
        if is_written && !events.is_empty() {
            let version = expected + events.len() as u64;
            for model in inline {
                model.apply_inline(connection, key, version).await?;
            }
            if let Some(snapshots) = &streams.snapshots
                && snapshots.is_due::<DB>(connection, id, version).await?
            {
                let loaded = streams.load(connection, id, version).await?;
                snapshots.save::<DB>(connection, id, &loaded).await?;
            }
        }
        if let Some(tx) = own {
            commit(tx).await?;
        }
        store.appended.send_replace(());
        Ok(is_written)
    }
}

impl<DB: Database, A: Aggregate> Streams<DB, A> {
    async fn load(
        &self,
        connection: &mut DB::Connection,
        id: &str,
        until: u64,
    ) -> Result<Loaded<A>> {
        let mut loaded = match &self.snapshots {
            Some(snapshots) => snapshots.find::<DB>(connection, id, until).await?,
            None => Loaded::default(),
        };
        fold::<DB, A>(connection, id, &mut loaded, until).await.map(|()| loaded)
    }
}

async fn fold<DB: Database, A: Aggregate>(
    connection: &mut DB::Connection,
    id: &str,
    loaded: &mut Loaded<A>,
    until: u64,
) -> Result<()> {
    loop {
        let page = page_of_stream::<DB>(connection, (A::NAME, id), loaded.version, until).await?;
        for event in &page {
            loaded.state.apply(&event.decode::<A>()?);
            loaded.version = event.version;
        }
        if page.len() < PAGE {
            return Ok(());
        }
    }
}

impl<DB: Database, A: Aggregate> fmt::Debug for Stream<'_, DB, A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Stream").field(&A::NAME).field(&self.id).finish()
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

impl<DB: Database, A> Clone for Streams<DB, A> {
    fn clone(&self) -> Self {
        Self { store: self.store.clone(), snapshots: self.snapshots.clone(), ..*self }
    }
}

impl<DB: Database, A: Aggregate> fmt::Debug for Streams<DB, A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Streams").field("aggregate", &A::NAME).finish_non_exhaustive()
    }
}
