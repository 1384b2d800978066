//! The statement that adds a row, for sqlx and for any other client.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use ferrybus_core::adapter::stable_hash;
use ferrybus_core::{IntegrationEvent, Message, Result, Topic};
use ferrybus_database::{Dialect, Statement, Value, millis};
use ferrybus_runtime::internal::prepare;

use super::limits::{header_bytes, signed};
use crate::PUBLISH_TIME;

macro_rules! insert {
    () => {
        "INSERT INTO ferrybus_outbox
            (lane, state, due_at, publish_at, size, partitions, retention_ms, allows_no_group, topic, key, headers, payload)
         SELECT $1, $2, $3, coalesce($3, {now}), $4, $5, $6, $7, $8, $9, $10, $11"
    };
}

/// Over a limit it returns no row. An error would end the caller's transaction.
macro_rules! if_it_fits {
    () => {
        " WHERE NOT EXISTS (SELECT 1 FROM ferrybus_outbox_limits
            WHERE $4 > given_bytes OR $4 > broker_bytes OR $12 > broker_header_bytes) RETURNING 1"
    };
}

/// Writers of one key take turns until they commit. So its ids are in the order of commits.
const INSERT_IN_TURN: &str = concat!(
    "WITH turn AS MATERIALIZED (SELECT pg_advisory_xact_lock($1)) ",
    insert!(),
    " FROM turn",
    if_it_fits!()
);

/// A statement that adds one message to the outbox, for a database client other than
/// `ferrybus::sqlx`. Run it in your own transaction, with its values in their order.
///
/// It keeps what [`OutboxExt`](super::OutboxExt) promises, order per key included. A message over
/// the [stored limit](super::Outbox::set_max_message_bytes) makes the statement fail.
///
/// ```
/// use ferrybus_core::{Message, Topic};
/// use ferrybus_database::Dialect;
/// use ferrybus_patterns::outbox::Insert;
///
/// let order = Message::new("{}").with_key("1001");
/// let insert = Insert::message(Dialect::Postgres, &Topic::ordered("orders"), order)?;
/// assert_eq!(insert.sql().matches('$').count(), insert.values().len());
/// # Ok::<(), ferrybus_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Insert {
    sql: String,
    values: Vec<Value>,
}

impl Insert {
    /// As [`publish`](super::OutboxExt::publish).
    pub fn event<E: IntegrationEvent>(dialect: Dialect, event: &E) -> Result<Self> {
        Self::new(dialect, E::TOPIC, Message::from_event(event)?, None)
    }

    /// As [`publish_at`](super::OutboxExt::publish_at).
    pub fn event_at<E: IntegrationEvent>(
        dialect: Dialect,
        time: SystemTime,
        event: &E,
    ) -> Result<Self> {
        Self::new(dialect, E::TOPIC, Message::from_event(event)?, Some(time))
    }

    /// As [`publish_message`](super::OutboxExt::publish_message).
    pub fn message(dialect: Dialect, topic: &Topic, message: Message) -> Result<Self> {
        Self::new(dialect, topic, message, None)
    }

    /// As [`publish_message_at`](super::OutboxExt::publish_message_at).
    pub fn message_at(
        dialect: Dialect,
        time: SystemTime,
        topic: &Topic,
        message: Message,
    ) -> Result<Self> {
        Self::new(dialect, topic, message, Some(time))
    }

    fn new(
        dialect: Dialect,
        topic: &Topic,
        message: Message,
        time: Option<SystemTime>,
    ) -> Result<Self> {
        let sql = dialect.pick(
            "SELECT ferrybus_outbox_insert($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11)",
            insert!(),
        );
        let (sql, values) =
            bind(sql, topic, &prepare_row(topic, message, time)?, time).into_parts(dialect);
        Ok(Self { sql, values })
    }

    /// The SQL, with `$1`, `$2` and so on. It is the same for every message.
    pub fn sql(&self) -> &str {
        &self.sql
    }

    /// What to bind. Each place always has the same type.
    pub fn values(&self) -> &[Value] {
        &self.values
    }
}

/// Stamps and checks a message. A scheduled one says when it is due, or an inbox might find it too old.
pub(super) fn prepare_row(
    topic: &Topic,
    mut message: Message,
    time: Option<SystemTime>,
) -> Result<Message> {
    if let Some(time) = time {
        let due = UNIX_EPOCH + Duration::from_millis(due_at(time) as u64);
        let due = humantime::format_rfc3339_millis(due).to_string();
        message.headers_mut().set(PUBLISH_TIME, Some(due.as_bytes()));
    }
    prepare(topic, message)
}

/// It is rounded up, so that it is never early.
fn due_at(time: SystemTime) -> i64 {
    millis(time.duration_since(UNIX_EPOCH).unwrap_or_default()) + 1
}

/// For a message that has been prepared. It returns a row unless the message is over a limit.
pub(super) fn insert_if_it_fits(
    dialect: Dialect,
    topic: &Topic,
    message: &Message,
    time: Option<SystemTime>,
) -> Statement {
    let takes_turns = dialect == Dialect::Postgres && topic.is_ordered() && time.is_none();
    let sql = if takes_turns { INSERT_IN_TURN } else { concat!(insert!(), if_it_fits!()) };
    bind(sql, topic, message, time).number(header_bytes(message))
}

fn bind(
    sql: &'static str,
    topic: &Topic,
    message: &Message,
    time: Option<SystemTime>,
) -> Statement {
    let key = message.key().map(|key| &key[..]);
    let key_hash = key
        .filter(|_| topic.is_ordered())
        .map(|key| stable_hash(topic.name().as_bytes().iter().chain(b"/").chain(key)) as i64);
    Statement::new(sql)
        .number(key_hash)
        .number(i64::from(time.is_some()))
        .number(time.map(due_at))
        .number(signed(message.size()))
        .number(i64::from(topic.partitions()))
        .number(millis(topic.retention()))
        .number(i64::from(topic.allows_no_group()))
        .text(topic.name())
        .bytes(key)
        .bytes(message.headers().as_packed())
        .bytes(message.payload().map(|payload| &payload[..]))
}
