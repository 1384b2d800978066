//! One round of a relay: read the oldest ready rows, publish them, and record what happened.
//!
//! A row is published only if, in the snapshot that read it, each earlier row of its key was gone or
//! came before it in the same round. That alone keeps the order. So no step needs a transaction or
//! a lock, and any of them may be repeated or lost. There is no cursor for a late commit to fall behind.

use std::collections::HashMap;
use std::time::Duration;

use ferrybus_core::{ErrorKind, Headers, Message, Order, Result, RetryPolicy, Topic};
use ferrybus_database::{Connections, Database, Row};
use ferrybus_runtime::Bus;
use futures_util::future::join_all;
use tokio::time::Instant;

use super::queries::{Deferral, Queries, RowId};

/// A key's rows go one at a time. After this long, the rest of a busy key wait for the next round.
const ROUND_TIME: Duration = Duration::from_millis(500);
const WAKE_PERIOD: Duration = Duration::from_millis(100);
const BACKOFF: RetryPolicy =
    RetryPolicy::new().attempts(u32::MAX).max_backoff(Duration::from_secs(60));
/// A held row is released with the row before it. If that is lost to a race, it is looked at again after this.
const HOLD: Duration = Duration::from_secs(60);

pub(crate) enum Found {
    Nothing,
    Work,
}

struct Entry {
    row: RowId,
    attempts: i64,
    /// The `lane` column, which stands for the topic and ordering key.
    key_hash: Option<i64>,
    /// Or why the row makes no sense.
    content: Result<(Topic, Message)>,
}

fn row_id(row: &Row) -> Result<RowId> {
    Ok(RowId { id: row.number(0)?, nonce: row.number(1)? })
}

impl Entry {
    fn read(row: &Row) -> Result<Self> {
        let key_hash = row.optional_number(4)?;
        let content = || {
            let order = if key_hash.is_some() { Order::PerKey } else { Order::None };
            let topic = Topic::new(row.text(5)?.unwrap_or_default(), order)
                .with_partitions(row.number(6)? as u16)
                .with_retention(Duration::from_millis(row.number(7)? as u64));
            let headers = Headers::from_packed(row.bytes(10)?.unwrap_or_default())?;
            let (key, payload) = (row.bytes(9)?.map(Into::into), row.bytes(11)?.map(Into::into));
            let message = Message::from_parts(key, headers, payload);
            Ok((if row.number(8)? == 0 { topic } else { topic.allow_no_group() }, message))
        };
        Ok(Self { row: row_id(row)?, attempts: row.number(3)?, key_hash, content: content() })
    }
}

pub(crate) struct Rounds<'a, DB: Database> {
    queries: Queries<'a, DB>,
    bus: &'a Bus,
    next_wake: Instant,
}

impl<'a, DB: Database> Rounds<'a, DB> {
    pub fn new(connections: &'a Connections<DB>, bus: &'a Bus) -> Self {
        Self { queries: Queries(connections), bus, next_wake: Instant::now() }
    }

    pub async fn next(&mut self) -> Result<Found> {
        if Instant::now() >= self.next_wake {
            let pause = if self.queries.wake().await? { Duration::ZERO } else { WAKE_PERIOD };
            self.next_wake = Instant::now() + pause;
        }
        let (mut free, mut blocked) = (Vec::new(), Vec::new());
        for row in self.queries.read().await? {
            match row.number(2)? {
                0 => free.push(Entry::read(&row)?),
                _ => blocked.push(row_id(&row)?),
            }
        }
        if free.is_empty() && blocked.is_empty() {
            return Ok(Found::Nothing);
        }
        free.sort_unstable_by_key(|entry| entry.row);
        self.queries.defer(blocked, Deferral::Held, HOLD).await?;
        self.record(self.publish(&free).await).await.map(|()| Found::Work)
    }

    /// Returns a result for each row that was tried. A key stops at its first failure.
    async fn publish<'e>(&self, entries: &'e [Entry]) -> Vec<(&'e Entry, Result<()>)> {
        let (mut chains, mut places, began) =
            (Vec::<Vec<&Entry>>::new(), HashMap::new(), Instant::now());
        for entry in entries {
            match entry
                .key_hash
                .map(|key_hash| *places.entry(key_hash).or_insert(chains.len()))
                .and_then(|place| chains.get_mut(place))
            {
                Some(chain) => chain.push(entry),
                None => chains.push(vec![entry]),
            }
        }
        let send = |chain: Vec<&'e Entry>| async move {
            let mut results = Vec::with_capacity(chain.len());
            for entry in chain {
                let result = match &entry.content {
                    Ok((topic, message)) => self.bus.publish_message(topic, message.clone()).await,
                    Err(error) => Err(error.clone()),
                };
                let is_last = result.is_err() || began.elapsed() > ROUND_TIME;
                results.push((entry, result));
                if is_last {
                    break;
                }
            }
            results
        };
        join_all(Vec::from_iter(chains.into_iter().map(send))).await.into_iter().flatten().collect()
    }

    async fn record(&self, results: Vec<(&Entry, Result<()>)>) -> Result<()> {
        let (mut sent, mut key_hashes, mut failures) = (Vec::new(), Vec::new(), Vec::new());
        for (entry, result) in results {
            match result {
                Ok(()) => {
                    sent.push(entry.row);
                    key_hashes.extend(entry.key_hash);
                }
                Err(error) => failures.push((entry, error)),
            }
        }
        self.queries.delete_and_release(sent, key_hashes).await?;
        // An outage is no fault of the rows, and they must all go as soon as it ends.
        if failures
            .iter()
            .any(|(_, error)| error.is_temporary() || error.kind() == ErrorKind::Closed)
        {
            self.bus.ping().await?;
        }
        let mut alike = HashMap::<(i64, String), Vec<RowId>>::new();
        for (entry, error) in failures {
            alike.entry((entry.attempts + 1, error.to_string())).or_default().push(entry.row);
        }
        for ((attempts, error), rows) in alike {
            let wait = BACKOFF.delay_after(attempts.clamp(1, 100) as u32).unwrap_or_default();
            tracing::warn!(
                error,
                attempts,
                rows = rows.len(),
                first = rows[0].id,
                "outbox rows were refused, and hold back their keys"
            );
            self.queries.defer(rows, Deferral::Failing { attempts, error: &error }, wait).await?;
        }
        Ok(())
    }
}
