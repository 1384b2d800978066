use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use ferrybus_core::{Error, ErrorKind, Message, Result};
use ferrybus_database::{Connections, Database, Statement, millis};
use ferrybus_runtime::internal::caused_by_current;
use ferrybus_runtime::{Context, Handler, HandlerError, HandlerResult, ResultExt};
use futures_util::future::BoxFuture;
use serde::{Deserialize, Serialize};
use sqlx::{Pool, Transaction};

use crate::gate::TransactionGate;
use crate::id::check_id;
use crate::inbox::{Arguments, TransactionalHandler, sent_at};
use crate::outbox::OutboxExt;
use crate::saga::instance::{from_json, to_json};
use crate::saga::wire::{self, Outcome};
use crate::saga::{Command, Reply, SCHEMA};
use crate::sweeper::Sweeper;

/// Returns what is on record for a command, which is `$2` if nothing was. It waits for a handler that is at it.
const RECORD: &str = "INSERT INTO ferrybus_saga_answers VALUES ($1, $2, NULL, {now} + $3)
    ON CONFLICT (command_id) DO UPDATE SET expires_at = excluded.expires_at RETURNING outcome, reply";
const SWEEP: &str = "DELETE FROM ferrybus_saga_answers WHERE expires_at < {now} AND command_id IN
    (SELECT command_id FROM ferrybus_saga_answers WHERE expires_at < {now} LIMIT 1000) RETURNING expires_at";
const RUNNING: &str = "running";
const FORBIDDEN: &str = "forbidden";
/// Its `reply` is a `DeferredReply`.
const LATER: &str = "later";
/// Its compensation came while it was `later`.
const WITHDRAWN: &str = "withdrawn";

/// What an answer that comes later needs of its command.
#[derive(Serialize, Deserialize)]
struct DeferredReply {
    saga: String,
    command: String,
    correlation_id: Option<String>,
}

impl DeferredReply {
    fn of<C: Command>(saga: &str, command: &Message) -> Result<String> {
        let correlation_id = command.correlation_id().map(str::to_owned);
        to_json(&Self { saga: saga.to_owned(), command: C::NAME.to_owned(), correlation_id })
    }
}

fn encode<C: Command>(reply: Reply<C>) -> Result<Option<(Outcome, String)>> {
    Ok(match reply {
        Reply::Done(done) => Some((Outcome::Done, to_json(&done)?)),
        Reply::Refused(why) => Some((Outcome::Refused, to_json(&why)?)),
        Reply::Later => None,
    })
}

fn keep(id: &str, outcome: &str, json: &str) -> Statement {
    let sql = "UPDATE ferrybus_saga_answers SET outcome = $2, reply = $3 WHERE command_id = $1";
    Statement::new(sql).text(id).text(outcome).text(json)
}

/// A service's side of sagas: an inbox for commands, which also answers them. Its replies go through
/// the outbox, so the database also needs a [relay](crate::outbox::Relay). Clones are cheap.
///
/// ```
/// # use ferrybus::saga::Command;
/// # use ferrybus::{IntegrationEvent, Topic};
/// # const STOCK: Topic = Topic::unordered("to-stock");
/// # #[derive(serde::Serialize, serde::Deserialize, IntegrationEvent)]
/// # #[event(name = "stock.reserve", topic = STOCK)]
/// # struct Reserve(String);
/// # impl Command for Reserve { type Done = (); type Refusal = (); }
/// use ferrybus::saga::{Participant, Reply};
/// use ferrybus::sqlx::{self, Any, AnyPool, Transaction};
/// use ferrybus::{Bus, Consumer, Context, HandlerError};
///
/// async fn reserve(
///     Reserve(sku): Reserve,
///     tx: &mut Transaction<'static, Any>,
///     _: Context,
/// ) -> Result<Reply<Reserve>, HandlerError> {
///     let take = sqlx::query("UPDATE stock SET free = free - 1 WHERE sku = $1 AND free > 0");
///     let taken = take.bind(sku).execute(&mut **tx).await?.rows_affected();
///     Ok(if taken == 1 { Reply::Done(()) } else { Reply::Refused(()) })
/// }
///
/// async fn stock(bus: &Bus, pool: AnyPool) -> ferrybus::Result<Consumer> {
///     let participant = Participant::open(pool).await?.database_only();
///     Ok(bus.consumer("stock").on(participant.handler(reserve)))
/// }
/// ```
pub struct Participant<DB: Database> {
    gate: TransactionGate<DB>,
    retention: Duration,
    acts_outside: bool,
    sweeper: Sweeper,
}

impl<DB: Database> Participant<DB> {
    /// Creates or upgrades the tables of sagas and the outbox.
    ///
    /// # Errors
    /// `Denied` without the right to create missing tables, `Format` if a newer release has upgraded
    /// them, and `Unavailable` if the database cannot be reached.
    pub async fn open(pool: Pool<DB>) -> Result<Self> {
        let connections = Connections::open(pool).await?;
        connections.migrate(&SCHEMA).await?;
        connections.migrate(&crate::outbox::SCHEMA).await?;
        let (gate, retention) =
            (TransactionGate::new(connections), Duration::from_secs(400 * 86_400));
        Ok(Self { gate, retention, acts_outside: true, sweeper: Sweeper::new(&[SWEEP]) })
    }

    /// How long an answer is remembered. It must outlast a step's timeout and the time that a saga
    /// may stay parked. The default is 400 days. A command that is older, and has no answer on
    /// record, is dead-lettered.
    #[must_use]
    pub fn retention(self, retention: Duration) -> Self {
        Self { retention, ..self }
    }

    /// Says that its handlers have no effect outside their transaction. A command that left no
    /// record then did nothing, so its compensation is skipped.
    #[must_use]
    pub fn database_only(self) -> Self {
        Self { acts_outside: false, ..self }
    }

    /// Says that its handlers may act outside their transaction, as by calling a bank. This is the
    /// default. A command that left no record may then have had an effect, so its compensation's
    /// handler is called, and must do no harm if there is nothing to undo.
    #[must_use]
    pub fn acts_outside(self) -> Self {
        Self { acts_outside: true, ..self }
    }

    /// Makes a handler for [`Consumer::on`](ferrybus_runtime::Consumer::on), whose writes commit
    /// together with its reply.
    ///
    /// `handler` is not called for a repeat, which gets the stored reply. Nor is it for the
    /// compensation of a command that is known not to have been done, or for a command that comes
    /// after its compensation.
    pub fn handler<C, S, H, R>(
        &self,
        handler: H,
    ) -> impl Fn(C, Context<S>) -> BoxFuture<'static, HandlerResult>
    + Clone
    + Send
    + Sync
    + use<DB, C, S, H, R>
    where
        C: Command,
        S: Send + Sync + 'static,
        H: for<'a> TransactionalHandler<'a, C, DB, S, Reply<C>, R>
            + Handler<Arguments<C, DB, S>, R>,
        R: Into<HandlerError>,
    {
        let shared = Arc::new((self.clone(), handler));
        move |command, cx| {
            let shared = shared.clone();
            Box::pin(async move {
                let ((this, handler), message) = (&*shared, cx.message());
                let id = message.id().unwrap_or_default();
                let Some(((uid, _), saga)) =
                    wire::split_id(id).zip(message.headers().get_str(wire::SAGA))
                else {
                    return Err(HandlerError::permanent(
                        "the command came from no saga, so it cannot be answered",
                    ));
                };
                check_id("a command", id).and(wire::replies_of(saga).validate()).permanent()?;
                this.sweeper.nudge(&this.gate.connections);
                let mut admitted =
                    this.gate.admit(this.record(id, RUNNING), cx.handler_timeout()).await?;
                let (tx, known) = (&mut admitted.tx, &admitted.rows[0]);
                let (state, stored) = (known.string(0)?, known.text(1)?);
                let (outcome, json) = match (Outcome::named(&state), stored) {
                    (Some(outcome), Some(json)) => (outcome, json),
                    _ if [FORBIDDEN, LATER, WITHDRAWN].contains(&&*state) => {
                        return admitted.commit().await;
                    }
                    _ if sent_at(message).and_then(|time| time.elapsed().ok())
                        > Some(this.retention) =>
                    {
                        return Err(HandlerError::permanent(
                            "the command is older than the participant's memory, so it may have been done already",
                        ));
                    }
                    _ => {
                        let answer = match this.has_nothing_to_undo(tx, &cx).await? {
                            true => Some((Outcome::Skipped, "null".to_owned())),
                            false => {
                                let reply = handler.clone()(command, tx, cx.clone()).await;
                                encode(reply.map_err(R::into)?).permanent()?
                            }
                        };
                        let Some((outcome, json)) = answer else {
                            let deferred = DeferredReply::of::<C>(saga, message).permanent()?;
                            keep(id, LATER, &deferred).on::<DB>(tx).await?;
                            return admitted.commit().await;
                        };
                        keep(id, outcome.name(), &json).on::<DB>(tx).await?;
                        (outcome, json)
                    }
                };
                tx.publish_message(
                    &wire::replies_of(saga),
                    caused_by_current(wire::reply(uid, outcome, json)).caused_by(message),
                )
                .await?;
                admitted.commit().await
            })
        }
    }

    /// Answers, in your transaction, a command whose handler returned [`Reply::Later`].
    /// `command_id` is what `cx.message().id()` was in that handler.
    ///
    /// It returns `false`, and does nothing, if the command has been answered or compensated
    /// meanwhile. The command must then not take effect, so roll back.
    ///
    /// # Errors
    /// `NotFound` if no such command is on record, and `Config` if it is no `C`.
    pub async fn answer<C: Command>(
        &self,
        tx: &mut Transaction<'_, DB>,
        command_id: &str,
        reply: Reply<C>,
    ) -> Result<bool> {
        let refuse = |kind, problem: &str| {
            Error::new(kind, format!("cannot answer command {command_id:?}: {problem}"))
        };
        check_id("a command", command_id)?;
        let (outcome, json) =
            encode(reply)?.ok_or_else(|| refuse(ErrorKind::Config, "`Later` is no answer"))?;
        // It takes the row's lock, and so waits for a compensation that is under way.
        let sql = "UPDATE ferrybus_saga_answers SET expires_at = {now} + $2 WHERE command_id = $1 RETURNING outcome, reply";
        let find = Statement::new(sql).text(command_id).number(millis(self.retention));
        let (Some(known), Some((uid, _))) =
            (find.on::<DB>(tx).await?.pop(), wire::split_id(command_id))
        else {
            return Err(refuse(ErrorKind::NotFound, "it is not on record"));
        };
        if known.string(0)? != LATER {
            return Ok(false);
        }
        let DeferredReply { saga, command, correlation_id } = from_json(&known.string(1)?)?;
        if command != C::NAME {
            return Err(refuse(
                ErrorKind::Config,
                &format!("it is a `{command}`, and not a `{}`", C::NAME),
            ));
        }
        keep(command_id, outcome.name(), &json).on::<DB>(tx).await?;
        let cause = Message::default().with_id(command_id);
        let cause = correlation_id.iter().fold(cause, |cause, id| cause.with_correlation_id(id));
        let reply = wire::reply(uid, outcome, json).caused_by(&cause);
        tx.publish_message(&wire::replies_of(&saga), reply).await.map(|()| true)
    }

    fn record(&self, id: &str, outcome: &str) -> Statement {
        Statement::new(RECORD).text(id).text(outcome).number(millis(self.retention))
    }

    /// If the command to undo has not come yet, this leaves a record that forbids it.
    async fn has_nothing_to_undo<S>(
        &self,
        tx: &mut Transaction<'static, DB>,
        cx: &Context<S>,
    ) -> Result<bool> {
        let Some(id) = cx.message().headers().get_str(wire::UNDOES) else { return Ok(false) };
        check_id("a command", id)?;
        let outcome = self.record(id, FORBIDDEN).on::<DB>(tx).await?[0].string(0)?;
        Ok(match &*outcome {
            FORBIDDEN => !self.acts_outside,
            LATER | WITHDRAWN => keep(id, WITHDRAWN, "null").on::<DB>(tx).await.map(|_| false)?,
            outcome => outcome != Outcome::Done.name(),
        })
    }
}

impl<DB: Database> Clone for Participant<DB> {
    fn clone(&self) -> Self {
        Self { gate: self.gate.clone(), sweeper: self.sweeper.clone(), ..*self }
    }
}

impl<DB: Database> fmt::Debug for Participant<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Participant").field("retention", &self.retention).finish_non_exhaustive()
    }
}
