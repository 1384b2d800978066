//! An instance's row, locked in a transaction.

use std::time::{Duration, UNIX_EPOCH};

use ferrybus_core::{Error, ErrorKind, Headers, Message, Result};
use ferrybus_database::{Database, Dialect, IDLE_LIMIT, Session, Statement, millis, script};
use ferrybus_runtime::internal::{caused_by_current, prepare};
use serde::Serialize;
use serde::de::DeserializeOwned;
use sqlx::Transaction;

use crate::outbox::OutboxExt;
use crate::saga::machine::{Cancel, Input, Machine, Note, Outgoing};
use crate::saga::plan::{Due, Plan};
use crate::saga::{waits, wire};

const MOST_DETAIL_BYTES: usize = 2000;
/// A timeout that has not come back by then may have been dead-lettered.
const REQUEUE_AFTER: Duration = Duration::from_secs(120);

macro_rules! select {
    ($rest:literal, $lock:literal) => {
        [
            concat!("SELECT uid, name, version, entries, progress, data, signal, origin, updated_at FROM ferrybus_sagas WHERE ", $rest, $lock),
            concat!("SELECT uid, name, version, entries, progress, data, signal, origin, updated_at FROM ferrybus_sagas WHERE ", $rest),
        ]
    };
}

/// Each for PostgreSQL and for SQLite.
pub(crate) const BY_UID: [&str; 2] = select!("name = $1 AND uid = $2", " FOR UPDATE");
pub(crate) const BY_ID: [&str; 2] = select!("name = $1 AND id = $2", " FOR UPDATE");
pub(crate) const IF_FREE: [&str; 2] = select!("name = $1 AND uid = $2", " FOR UPDATE SKIP LOCKED");
/// `$3` says whether timers may fire, and `$4` by how long a wait for an event is held back.
pub(crate) const NEXT_DUE: [&str; 2] = select!(
    "name = $1 AND version = $2 AND due_at <= {now} AND (signal IS NOT NULL OR $3 = 1 AND (due_at <= {now} - $4
        OR NOT EXISTS (SELECT 1 FROM ferrybus_saga_waits AS w WHERE w.uid = ferrybus_sagas.uid AND is_live = 1)))
     ORDER BY due_at LIMIT 1",
    " FOR UPDATE SKIP LOCKED"
);

/// Begins a transaction in which an orchestrator moves an instance on by itself.
pub(crate) async fn begin_turn<DB: Database>(
    session: &mut Session<DB>,
) -> Result<Transaction<'_, DB>> {
    let mut tx = session.begin(IDLE_LIMIT).await?;
    if DB::dialect(&tx) == Dialect::Postgres {
        // An open transaction elsewhere may hold its command's key in the outbox.
        script::<DB>(&mut tx, "SET LOCAL lock_timeout = '2s'").await?;
    }
    Ok(tx)
}

pub(crate) fn to_json(value: &impl Serialize) -> Result<String> {
    serde_json::to_string(value)
        .map_err(|cause| Error::new(ErrorKind::InvalidMessage, cause.to_string()))
}

pub(crate) fn from_json<T: DeserializeOwned>(json: &str) -> Result<T> {
    serde_json::from_str(json)
        .map_err(|cause| Error::new(ErrorKind::Format, format!("cannot read a saga: {cause}")))
}

/// Format 2 is `[2, {...}]`. A running process of the first release cannot read that, and so leaves
/// the instance whole.
fn write_progress(machine: &Machine) -> Result<String> {
    if machine.needs_format_2() { to_json(&(2, machine)) } else { to_json(machine) }
}

fn read_progress(json: &str) -> Result<Machine> {
    if json.starts_with("[2,") {
        from_json::<(u8, _)>(json).map(|it| it.1)
    } else {
        from_json(json)
    }
}

pub(crate) struct Locked {
    pub uid: String,
    pub name: String,
    pub version: u32,
    pub machine: Machine,
    pub signal: Option<Input>,
    pub origin: Message,
    pub entries: i64,
    pub updated_at: i64,
}

impl Locked {
    pub async fn find<DB: Database>(
        tx: &mut Transaction<'_, DB>,
        sql: [&'static str; 2],
        values: impl FnOnce(Statement) -> Statement,
    ) -> Result<Option<Self>> {
        let statement = values(Statement::new(DB::dialect(tx).pick(sql[0], sql[1])));
        let Some(row) = statement.on::<DB>(tx).await?.pop() else { return Ok(None) };
        let mut machine = read_progress(&row.string(4)?)?;
        machine.data = row.string(5)?;
        Ok(Some(Self {
            uid: row.string(0)?,
            name: row.string(1)?,
            version: row.number(2)? as u32,
            machine,
            signal: row.text(6)?.as_deref().map(from_json).transpose()?,
            origin: Message::from_parts(
                None,
                Headers::from_packed(row.bytes(7)?.unwrap_or_default())?,
                None,
            ),
            entries: row.number(3)?,
            updated_at: row.number(8)?,
        }))
    }

    async fn write_history<DB: Database>(
        &mut self,
        tx: &mut Transaction<'_, DB>,
        step: &str,
        what: &str,
        detail: &str,
    ) -> Result<()> {
        self.entries += 1;
        Statement::new("INSERT INTO ferrybus_saga_history VALUES ($1, $2, {now}, $3, $4, $5)")
            .text(&*self.uid)
            .number(self.entries)
            .text(step)
            .text(what)
            .text(&detail[..detail.floor_char_boundary(MOST_DETAIL_BYTES)])
            .on::<DB>(tx)
            .await
            .map(drop)
    }

    /// Adds to the history, and leaves any signal for an orchestrator that knows the definition.
    pub async fn remark<DB: Database>(
        mut self,
        tx: &mut Transaction<'_, DB>,
        what: &str,
        detail: &str,
    ) -> Result<()> {
        self.write_history(tx, "", what, detail).await?;
        let sql = "UPDATE ferrybus_sagas SET entries = $2, signal = $3, status = $4, progress = $5,
                   due_at = CASE WHEN $3 IS NOT NULL AND signal IS NULL THEN {now} ELSE due_at END WHERE uid = $1";
        let signal = self.signal.as_ref().map(to_json).transpose()?;
        let update =
            Statement::new(sql).text(&*self.uid).number(self.entries).text(signal.as_deref());
        let update =
            update.text(self.machine.status().as_str()).text(&*write_progress(&self.machine)?);
        update.on::<DB>(tx).await.map(drop)
    }

    /// Sends a timeout the way that replies come, so that it overtakes none of them.
    pub async fn queue_timeout<DB: Database>(self, tx: &mut Transaction<'_, DB>) -> Result<()> {
        let timeout = wire::timeout(&self.uid, self.updated_at).caused_by(&self.origin);
        tx.publish_message(&wire::replies_of(&self.name), timeout).await?;
        let postpone =
            Statement::new("UPDATE ferrybus_sagas SET due_at = {now} + $2 WHERE uid = $1");
        postpone.text(&*self.uid).number(millis(REQUEUE_AFTER)).on::<DB>(tx).await.map(drop)
    }

    /// Moves it on with a stored event, and returns whether there was one for it.
    pub async fn take_event<DB: Database>(
        &mut self,
        tx: &mut Transaction<'_, DB>,
        plan: &Plan,
    ) -> Result<bool> {
        let is_signalled = self.signal.is_some() || self.machine.cancel != Cancel::No;
        if is_signalled || self.machine.listening_place().is_none() {
            return Ok(false);
        }
        let Some((id, payload)) = waits::find_event::<DB>(tx, &self.uid).await? else {
            return Ok(false);
        };
        self.machine.held_event = Some(id);
        self.advance(tx, plan, Input::Event(payload)).await.map(|()| true)
    }

    /// Stores the new state, its history, its command or its wait, and its deadline.
    pub async fn advance<DB: Database>(
        &mut self,
        tx: &mut Transaction<'_, DB>,
        plan: &Plan,
        input: Input,
    ) -> Result<()> {
        let (is_reply, listened) =
            (matches!(input, Input::Reply(..)), self.machine.listening_place());
        let held = self.machine.held_event.clone();
        let mut effects = self.machine.advance(plan, input);
        if let Some(id) = held.as_ref().filter(|_| effects.has_taken_event) {
            waits::delete_event(id).on::<DB>(tx).await?;
        }
        let listening = self.machine.listening_place();
        if let Some(place) = listened.filter(|_| listened != listening) {
            if held.is_none() && waits::find_event::<DB>(tx, &self.uid).await?.is_some() {
                tracing::warn!(
                    saga = self.name,
                    uid = self.uid,
                    "a wait has ended without its event"
                );
                let detail = "its event had come, and was not taken".to_owned();
                effects
                    .notes
                    .insert(0, Note { step: plan.steps[place].name, what: "late", detail });
            }
            waits::close(&self.uid, place, effects.has_taken_event).on::<DB>(tx).await?;
        }
        if let Some((place, (event, key))) = listening.zip(effects.listens_for.as_ref()) {
            waits::open(&self.uid, place, event, key).on::<DB>(tx).await?;
        }
        match effects.outgoing.take().map(|outgoing| self.address(outgoing, is_reply)).transpose() {
            Ok(Some((topic, message))) => match tx.publish_message(topic, message).await {
                Err(error) if error.kind() == ErrorKind::TooLarge => {
                    self.machine.park(plan, error.to_string(), &mut effects);
                }
                added => added?,
            },
            Ok(None) => {}
            Err(error) => self.machine.park(plan, error.to_string(), &mut effects),
        }
        for Note { step, what, detail } in &effects.notes {
            if *what == "parked" {
                tracing::warn!(
                    saga = self.name,
                    uid = self.uid,
                    step,
                    reason = detail,
                    "a saga is parked"
                );
            }
            self.write_history(tx, step, what, detail).await?;
        }
        let sql = "UPDATE ferrybus_sagas SET status = $2, step = $3, failures = $4, progress = $5, data = $6,
                   entries = $7, due_at = CASE WHEN $9 > {now} THEN $9 ELSE {now} + $8 END, signal = NULL,
                   updated_at = {now} WHERE uid = $1";
        let (wait, time) = match effects.due {
            Some(Due::In(wait)) => (Some(wait), None),
            Some(Due::At(time)) => (Some(Duration::ZERO), time.duration_since(UNIX_EPOCH).ok()),
            None => (None, None),
        };
        Statement::new(sql)
            .text(&*self.uid)
            .text(self.machine.status().as_str())
            .text(self.machine.step_name(plan))
            .number(i64::from(self.machine.failures))
            .text(&*write_progress(&self.machine)?)
            .text(&*self.machine.data)
            .number(self.entries)
            // Rounded up, so that it is never early.
            .number(wait.map(|wait| millis(wait) + 1))
            .number(time.map(|time| millis(time) + 1))
            .on::<DB>(tx)
            .await
            .map(drop)
    }

    /// A resend is the same message whichever program sends it, so that an inbox knows it.
    fn address(
        &self,
        outgoing: Outgoing,
        is_reply: bool,
    ) -> Result<(&'static ferrybus_core::Topic, Message)> {
        let mut message = (outgoing.message)
            .with_id(&wire::command_id(&self.uid, outgoing.number))
            .with_correlation_id(self.origin.correlation_id().unwrap_or(&self.uid))
            .with_header("ce_source", format!("/saga/{}", self.name))
            .with_header(wire::SAGA, &self.name);
        if let Some(number) = outgoing.undoes {
            message = message.with_header(wire::UNDOES, wire::command_id(&self.uid, number));
        }
        // A timeout has no message at hand, and goes on in the trace that the saga began in.
        let message =
            if is_reply { caused_by_current(message) } else { message }.caused_by(&self.origin);
        Ok((outgoing.topic, prepare(outgoing.topic, message)?))
    }
}
