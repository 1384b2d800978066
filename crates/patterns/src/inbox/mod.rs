//! Receives a message twice, and acts on it once.

mod identity;

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use ferrybus_core::adapter::unix_millis;
use ferrybus_core::{Message, Result};
use ferrybus_database::{Connections, Database, Row, Schema, Statement, failed, millis};
use ferrybus_runtime::internal::edited_at;
use ferrybus_runtime::{Context, Handler, HandlerError, HandlerResult};
use futures_util::future::BoxFuture;
use sqlx::{Pool, Transaction};

use self::identity::{Identify, Identity};
use crate::PUBLISH_TIME;
use crate::gate::TransactionGate;
use crate::sweeper::Sweeper;

/// The inbox's tables.
pub const SCHEMA: Schema = Schema::new(
    "inbox",
    &[
        [include_str!("postgres-1.sql"), include_str!("sqlite-1.sql")],
        [include_str!("postgres-2.sql"), include_str!("sqlite-2.sql")],
    ],
);

/// A second delivery waits here for the first one's transaction, and goes on only if that rolls back.
/// An expired record gives way only to a message that was sent after it expired.
const RECORD: &str = "INSERT INTO ferrybus_inbox (group_name, identity, expires_at, sent_at, digest)
    VALUES ($1, $2, CASE WHEN $4 > {now} THEN $4 ELSE {now} END + $3, $4, $5) ON CONFLICT (group_name, identity)
    DO UPDATE SET expires_at = excluded.expires_at, sent_at = excluded.sent_at, digest = excluded.digest
    WHERE ferrybus_inbox.expires_at < {now} AND coalesce(excluded.sent_at, {now}) > ferrybus_inbox.expires_at
    RETURNING {now}, (SELECT forgotten_until FROM ferrybus_inbox_horizons AS horizon WHERE horizon.group_name = $1)";
/// A record is deleted only once its group's horizon has passed it. One of schema 1 has no time,
/// and is taken to have been kept for the default 31 days.
const SWEEP: &[&str] = &[
    "INSERT INTO ferrybus_inbox_horizons SELECT group_name, max(coalesce(sent_at, expires_at - 2678400000))
    FROM (SELECT * FROM ferrybus_inbox WHERE expires_at < {now} ORDER BY expires_at LIMIT 1000) AS expired
    WHERE true GROUP BY group_name ORDER BY group_name
    ON CONFLICT (group_name) DO UPDATE SET forgotten_until = excluded.forgotten_until
    WHERE ferrybus_inbox_horizons.forgotten_until < excluded.forgotten_until",
    "DELETE FROM ferrybus_inbox WHERE expires_at < {now} AND (group_name, identity) IN
    (SELECT group_name, identity FROM ferrybus_inbox WHERE expires_at < {now} ORDER BY expires_at LIMIT 1000)
    AND coalesce(sent_at, expires_at - 2678400000) <= (SELECT forgotten_until FROM ferrybus_inbox_horizons AS horizon
        WHERE horizon.group_name = ferrybus_inbox.group_name) RETURNING expires_at",
];

/// An `async fn(Event, &mut Transaction<'static, DB>, Context<S>) -> Result<T, R>`, or an async closure
/// that names the types of its arguments. You never implement it.
#[diagnostic::on_unimplemented(
    message = "this function cannot be a transactional handler",
    note = "write `async fn handle(event: E, tx: &mut Transaction<'static, {DB}>, cx: Context<S>) -> Result<_, HandlerError>`",
    note = "a closure must be `async move |event: E, tx: &mut Transaction<'static, {DB}>, cx: Context<S>| {{ .. }}`, with all three types"
)]
pub trait TransactionalHandler<'a, E, DB: Database, S, T = (), R = HandlerError>:
    FnOnce(E, &'a mut Transaction<'static, DB>, Context<S>) -> Self::Future
{
    /// The function's future, which may borrow the transaction.
    type Future: Future<Output = Result<T, R>> + Send + 'a;
}

impl<'a, E, DB: Database, S, T, R, F, Fut> TransactionalHandler<'a, E, DB, S, T, R> for F
where
    F: FnOnce(E, &'a mut Transaction<'static, DB>, Context<S>) -> Fut,
    Fut: Future<Output = Result<T, R>> + Send + 'a,
{
    type Future = Fut;
}

/// What a [`TransactionalHandler`] takes.
pub(crate) type Arguments<E, DB, S> = (E, &'static mut Transaction<'static, DB>, Context<S>);

/// When a message with this id can first have reached a handler, if it says.
pub(crate) fn sent_at(message: &Message) -> Option<SystemTime> {
    let released = message.headers().get_str(PUBLISH_TIME);
    let released = released.and_then(|time| humantime::parse_rfc3339(time).ok());
    // An edit gives it a new id.
    message
        .time()
        .map(|made| [released, edited_at(message)].into_iter().flatten().fold(made, Ord::max))
}

/// Remembers which messages each group has handled, in the database that the handlers write to.
///
/// ```
/// use ferrybus::inbox::Inbox;
/// use ferrybus::sqlx::{self, Any, AnyPool, Transaction};
/// use ferrybus::{Bus, Consumer, Context, HandlerResult, Message, Topic};
///
/// async fn count(_: Message, tx: &mut Transaction<'static, Any>, _: Context) -> HandlerResult {
///     sqlx::query("UPDATE totals SET visits = visits + 1").execute(&mut **tx).await?;
///     Ok(())
/// }
///
/// async fn counter(bus: &Bus, pool: AnyPool) -> ferrybus::Result<Consumer> {
///     let inbox = Inbox::open(pool).await?;
///     Ok(bus.consumer("counter").on_raw(&Topic::unordered("visits"), inbox.handler(count)))
/// }
/// ```
pub struct Inbox<DB: Database> {
    gate: TransactionGate<DB>,
    retention: Duration,
    applies_old_messages: bool,
    /// In place of the handler's timeout, for a handler of ferrybus's own.
    pub(crate) time_limit: Option<Duration>,
    identify: Option<Arc<Identify>>,
    sweeper: Sweeper,
}

impl<DB: Database> Inbox<DB> {
    /// Creates or upgrades its tables, as [`Schema::migrate`] does.
    ///
    /// # Errors
    /// `Denied` without the right to create missing tables, `Format` if a newer release has upgraded
    /// them, and `Unavailable` if the database cannot be reached.
    pub async fn open(pool: Pool<DB>) -> Result<Self> {
        Self::on(Connections::open(pool).await?).await
    }

    pub(crate) async fn on(connections: Connections<DB>) -> Result<Self> {
        connections.migrate(&SCHEMA).await?;
        Ok(Self {
            gate: TransactionGate::new(connections),
            retention: Duration::from_secs(31 * 86_400),
            applies_old_messages: false,
            time_limit: None,
            identify: None,
            sweeper: Sweeper::new(SWEEP),
        })
    }

    /// How long a message is remembered. The default is 31 days, and `Duration::MAX` is for ever.
    ///
    /// A message that is older may be a duplicate whose record is gone, so it is dead-lettered. One
    /// that does not say its time is remembered for ever.
    #[must_use]
    pub fn retention(self, retention: Duration) -> Self {
        Self { retention, ..self }
    }

    /// Runs the handler even for a message that is older than the [retention](Self::retention),
    /// and forgets messages that have no time. A late duplicate then takes effect twice.
    #[must_use]
    pub fn apply_old_messages(self) -> Self {
        Self { applies_old_messages: true, ..self }
    }

    /// Finds an id for a message that is no CloudEvent, as in a header or the payload of another
    /// client's. It comes before AMQP's `message_id`, which need not be unique. If it returns
    /// `None`, that is used, or else the message's position in the broker.
    #[must_use]
    pub fn identify_by(
        self,
        identify: impl Fn(&Message) -> Option<String> + Send + Sync + 'static,
    ) -> Self {
        Self { identify: Some(Arc::new(identify)), ..self }
    }

    /// Makes a handler for [`Consumer::on`](ferrybus_runtime::Consumer::on) or `on_raw`.
    ///
    /// `handler` gets a transaction. What it writes, what it publishes through the outbox, and the
    /// record of the message all commit together, or not at all. It is not called for a message
    /// that its group has handled. Anything outside the transaction, such as `cx.publish`, may
    /// happen more than once.
    pub fn handler<E, S, H, R>(
        &self,
        handler: H,
    ) -> impl Fn(E, Context<S>) -> BoxFuture<'static, HandlerResult>
    + Clone
    + Send
    + Sync
    + use<DB, E, S, H, R>
    where
        E: Send + 'static,
        S: Send + Sync + 'static,
        H: for<'a> TransactionalHandler<'a, E, DB, S, (), R> + Handler<Arguments<E, DB, S>, R>,
        R: Into<HandlerError>,
    {
        let shared = Arc::new((self.clone(), handler));
        move |event, cx| {
            let shared = shared.clone();
            Box::pin(async move {
                let (inbox, handler) = &*shared;
                let identity = Identity::of(&cx, inbox.identify.as_deref())?;
                let sent = sent_at(cx.message()).map(|time| unix_millis(time) as i64);
                inbox.sweeper.nudge(&inbox.gate.connections);
                let time_limit = inbox.time_limit.unwrap_or(cx.handler_timeout());
                let record = inbox.record(cx.group(), &identity, sent);
                let mut admitted = inbox.gate.admit(record, time_limit).await?;
                let Some(recorded) = admitted.rows.first() else {
                    identity.check_duplicate::<DB>(&mut admitted.tx, cx.group()).await?;
                    return Ok(admitted.tx.rollback().await.map_err(failed)?);
                };
                inbox.check_age(sent, recorded)?;
                handler.clone()(event, &mut admitted.tx, cx).await.map_err(R::into)?;
                admitted.commit().await
            })
        }
    }

    fn record(&self, group: &str, identity: &Identity, sent: Option<i64>) -> Statement {
        let may_forget = sent.is_some() || self.applies_old_messages;
        let retention = if may_forget { self.retention } else { Duration::MAX };
        let record = Statement::new(RECORD).text(group).bytes(&identity.hash[..]);
        record.number(millis(retention)).number(sent).number(identity.digest)
    }

    /// The horizon matters once the retention has been raised.
    fn check_age(&self, sent: Option<i64>, recorded: &Row) -> HandlerResult {
        let Some(sent) = sent.filter(|_| !self.applies_old_messages) else { return Ok(()) };
        let (now, horizon) = (recorded.number(0)?, recorded.optional_number(1)?);
        if sent >= now - millis(self.retention) && Some(sent) > horizon {
            return Ok(());
        }
        let age =
            humantime::format_duration(Duration::from_secs((now - sent).max(0) as u64 / 1000));
        Err(HandlerError::permanent(format!(
            "the message is older than the inbox's memory, so it may have been handled already; \
             if not, edit and replay it, or see `Inbox::retention` (its age is {age})"
        )))
    }
}

impl<DB: Database> Clone for Inbox<DB> {
    fn clone(&self) -> Self {
        let Self { gate, identify, sweeper, .. } = self;
        Self { gate: gate.clone(), identify: identify.clone(), sweeper: sweeper.clone(), ..*self }
    }
}

impl<DB: Database> fmt::Debug for Inbox<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Inbox").field("retention", &self.retention).finish_non_exhaustive()
    }
}
