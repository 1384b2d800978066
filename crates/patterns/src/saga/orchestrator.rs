use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use ferrybus_core::{Error, ErrorKind, Message, Result};
use ferrybus_database::{Connections, Database, IDLE_LIMIT, Statement};
use ferrybus_runtime::internal::{Part, Stage, caused_by_current};
use ferrybus_runtime::{
    Bus, Component, Consumer, Context, HandlerError, HandlerResult, ResultExt, RunningConsumer,
};
use futures_util::FutureExt;
use serde::Serialize;
use serde::de::DeserializeOwned;
use sqlx::{Pool, Transaction};

use crate::id::check_id;
use crate::inbox::Inbox;
use crate::saga::definition::Plan;
use crate::saga::instance::{BY_UID, Locked, from_json, to_json};
use crate::saga::machine::{Input, Machine};
use crate::saga::timers::Timers;
use crate::saga::wire::{self, Outcome};
use crate::saga::{SCHEMA, Saga, diagram};

const POLL: Duration = Duration::from_millis(100);
const ERROR_PAUSE: Duration = Duration::from_secs(1);
const CAUGHT_UP_AFTER: Duration = Duration::from_secs(1);
const LONGEST_CATCHING_UP: Duration = Duration::from_secs(30);
const MOST_DATA_BYTES: usize = 1 << 20;

/// The first is the one that new instances get.
type Plans = Vec<Arc<Plan>>;

/// Starts the instances of one saga, and moves them on. Its commands go through the outbox, so the
/// database also needs a [relay](crate::outbox::Relay). Clones are cheap.
pub struct Orchestrator<DB: Database, D> {
    connections: Connections<DB>,
    inbox: Inbox<DB>,
    plans: Plans,
    data: PhantomData<fn(D)>,
}

impl<DB: Database, D: Serialize + DeserializeOwned> Orchestrator<DB, D> {
    /// Creates or upgrades the tables of sagas, the outbox and the inbox.
    ///
    /// # Errors
    /// Those of [`Outbox::open`](crate::outbox::Outbox::open), and `Config` for a definition
    /// whose steps differ from those that its version was first opened with.
    pub async fn open(pool: Pool<DB>, saga: Saga<D>) -> Result<Self> {
        let connections = Connections::open(pool).await?;
        connections.migrate(&SCHEMA).await?;
        connections.migrate(&crate::outbox::SCHEMA).await?;
        register(&connections, &saga.0).await?;
        // An instance ignores a reply that it has had, however late the repeat comes.
        let mut inbox = Inbox::on(connections.clone()).await?.apply_old_messages();
        inbox.time_limit = Some(IDLE_LIMIT);
        Ok(Self { connections, inbox, plans: vec![saga.0], data: PhantomData })
    }

    /// Also moves on the instances of another version, which finish as they began.
    pub async fn also<T>(mut self, other: Saga<T>) -> Result<Self> {
        let Plan { name, version, .. } = &*other.0;
        if self.plans.iter().any(|known| known.name != *name || known.version == *version) {
            let text = format!(
                "`{name}` version {version} is not another version of `{}`",
                self.plans[0].name
            );
            return Err(Error::new(ErrorKind::Config, text));
        }
        register(&self.connections, &other.0).await?;
        self.plans.push(other.0);
        Ok(self)
    }

    /// Starts an instance in your transaction. It returns `false`, and does nothing, if this saga has
    /// ever had one with this id.
    ///
    /// # Errors
    /// `TooLarge` if the data has over 1 MiB of JSON. After any error, roll the transaction back.
    pub fn start<'a>(
        &'a self,
        tx: &'a mut Transaction<'_, DB>,
        id: &'a str,
        data: &D,
    ) -> impl Future<Output = Result<bool>> + Send {
        let (plan, data) = (&*self.plans[0], storable(data));
        async move {
            check_id("a saga", id)?;
            let data =
                data.map_err(|error| error.context(format_args!("cannot start `{}`", plan.name)))?;
            let (uid, origin) =
                (uuid::Uuid::now_v7().to_string(), caused_by_current(Message::default()));
            let sql = "INSERT INTO ferrybus_sagas VALUES ($1, $2, $3, $4, 'running', '', 0, '', '', NULL, $5, 0, {now}, {now}, NULL)
                       ON CONFLICT DO NOTHING RETURNING uid";
            let insert = Statement::new(sql)
                .text(&*uid)
                .text(plan.name)
                .text(id)
                .number(i64::from(plan.version));
            if insert.bytes(origin.headers().as_packed()).on::<DB>(tx).await?.is_empty() {
                return Ok(false);
            }
            let (name, version, machine) = (plan.name.to_owned(), plan.version, Machine::new(data));
            let instance = Locked {
                uid,
                name,
                version,
                machine,
                signal: None,
                origin,
                entries: 0,
                updated_at: 0,
            };
            instance.advance(tx, plan, Input::Due).await.map(|()| true)
        }
    }

    /// Takes replies and fires timeouts until `stop` ends. Any number of instances may run it. It
    /// is the group `saga.NAME` on the topic `saga.NAME.replies`.
    ///
    /// A timeout never overtakes a reply that has reached the broker, and none fires while the
    /// broker or the relay is down.
    pub fn run_until<F: Future>(
        &self,
        bus: &Bus,
        stop: F,
    ) -> impl Future<Output = Result<()>> + use<DB, D, F> {
        let (this, bus) = (self.clone(), bus.clone());
        async move {
            let replies = this.replies(&bus).start().await?;
            this.follow(bus, replies, stop).await
        }
    }
}

impl<DB: Database, D: 'static> Component for Orchestrator<DB, D> {
    fn into_part(self, bus: &Bus) -> Part {
        let bus = bus.clone();
        Part::new(Stage::Handlers, format!("saga `{}`", self.plans[0].name), |stop| async {
            let replies = self.replies(&bus).start().await?;
            Ok(self.follow(bus, replies, stop))
        })
    }
}

impl<DB: Database, D> Orchestrator<DB, D> {
    fn replies(&self, bus: &Bus) -> Consumer<Plans> {
        let name = self.plans[0].name;
        let replies = bus.consumer(&wire::group_of(name)).state(self.plans.clone());
        replies.on_raw(&wire::replies_of(name), self.inbox.handler(take_reply::<DB>))
    }

    async fn follow(self, bus: Bus, replies: RunningConsumer, stop: impl Future) -> Result<()> {
        let (name, mut stop) = (self.plans[0].name, std::pin::pin!(stop));
        // If the services were down too, they are now answering the commands that waited.
        tokio::select! {
            _ = &mut stop => return replies.stop().await,
            _ = tokio::time::timeout(LONGEST_CATCHING_UP, replies.idle_for(CAUGHT_UP_AFTER)) => {}
        }
        let mut timers = Timers::new(&self.connections, &bus, &self.plans);
        loop {
            let pause = match timers.fire_due(replies.ready().now_or_never().is_some()).await {
                Ok(true) => Duration::ZERO,
                Ok(false) => POLL,
                Err(error) if error.kind() == ErrorKind::Closed => {
                    return replies.stop().await.and(Err(error));
                }
                Err(error) => {
                    tracing::warn!(%error, saga = name, "cannot fire timeouts");
                    ERROR_PAUSE
                }
            };
            tokio::select! {
                biased;
                _ = &mut stop => break,
                () = replies.stopped() => break,
                () = async { if !pause.is_zero() { tokio::time::sleep(pause).await } } => {}
            }
        }
        replies.stop().await
    }
}

fn storable<D: Serialize + DeserializeOwned>(data: &D) -> Result<String> {
    let json = to_json(data)?;
    if json.len() > MOST_DATA_BYTES {
        let text = format!("its data has {} bytes, and the limit is 1 MiB", json.len());
        return Err(Error::new(ErrorKind::TooLarge, text));
    }
    from_json::<D>(&json).map(|_| json)
}

async fn register<DB: Database>(connections: &Connections<DB>, plan: &Plan) -> Result<()> {
    let sql = "INSERT INTO ferrybus_saga_definitions VALUES ($1, $2, $3, $4) ON CONFLICT (name, version)
               DO UPDATE SET mermaid = excluded.mermaid WHERE ferrybus_saga_definitions.shape = excluded.shape RETURNING name";
    let insert = Statement::new(sql).text(plan.name).number(i64::from(plan.version));
    let insert =
        insert.text(&*plan.shape()).text(&*diagram::mermaid(&plan.steps, &plan.if_aborted));
    if connections.run(insert).await?.is_empty() {
        let Plan { name, version, .. } = plan;
        let text = format!(
            "saga `{name}` version {version} had other steps; raise its version, and keep the old one with `also`"
        );
        return Err(Error::new(ErrorKind::Config, text));
    }
    Ok(())
}

async fn take_timeout<DB: Database>(
    timeout: &Message,
    tx: &mut Transaction<'static, DB>,
    plans: &Plans,
) -> HandlerResult {
    let uid = str::from_utf8(timeout.key().map_or(&[], |key| key)).permanent()?;
    let updated_at: i64 = serde_json::from_slice(timeout.body()).permanent()?;
    let found =
        Locked::find(tx, BY_UID, |statement| statement.text(plans[0].name).text(uid)).await?;
    // Otherwise a reply came first, or this timeout was sent twice.
    let is_current =
        |instance: &Locked| instance.updated_at == updated_at && instance.signal.is_none();
    let Some(mut instance) = found.filter(is_current) else { return Ok(()) };
    Ok(match plans.iter().find(|plan| plan.version == instance.version) {
        Some(plan) => instance.advance(tx, plan, Input::Due).await,
        None => {
            instance.signal = Some(Input::Due);
            instance.remark(tx, "received", "a timeout, for an orchestrator of this version").await
        }
    }?)
}

async fn take_reply<DB: Database>(
    _: Message,
    tx: &mut Transaction<'static, DB>,
    cx: Context<Plans>,
) -> HandlerResult {
    let (reply, plans) = (cx.message(), cx.state());
    if reply.event_type() == Some(wire::TIMEOUT_TYPE) {
        return take_timeout(reply, tx, plans).await;
    }
    let Some((outcome, (uid, command))) =
        Outcome::of(reply).zip(reply.causation_id().and_then(wire::split_id))
    else {
        return Err(HandlerError::permanent(
            "a reply needs a `ferrybus.saga` type, and its command's id as its causation id",
        ));
    };
    let json = std::str::from_utf8(reply.body()).permanent()?;
    let found =
        Locked::find(tx, BY_UID, |statement| statement.text(plans[0].name).text(uid)).await?;
    let mut instance =
        found.ok_or("the reply is for a saga that is not in this database").permanent()?;
    let (input, words) = (
        Input::Reply(command, outcome, if json.is_empty() { "null" } else { json }.to_owned()),
        format!("`{}` to command {command}", outcome.name()),
    );
    if outcome == Outcome::Done && instance.machine.is_contradicted_by(command) {
        tracing::error!(
            saga = instance.name,
            uid,
            command,
            "a command was done after an operator answered for it"
        );
        let words = format!("{words}, which an operator had answered; it ends parked, for a check");
        return Ok(instance.remark(tx, "contradicted", &words).await?);
    }
    Ok(match plans.iter().find(|plan| plan.version == instance.version) {
        _ if !instance.machine.awaits(command) => {
            instance.remark(tx, "ignored", &format!("a late or repeated {words}")).await
        }
        Some(plan) => instance.advance(tx, plan, input).await,
        None => {
            instance.signal = Some(input);
            instance
                .remark(tx, "received", &format!("{words}, for an orchestrator of this version"))
                .await
        }
    }?)
}

impl<DB: Database, D> Clone for Orchestrator<DB, D> {
    fn clone(&self) -> Self {
        Self {
            connections: self.connections.clone(),
            inbox: self.inbox.clone(),
            plans: self.plans.clone(),
            ..*self
        }
    }
}

impl<DB: Database, D> fmt::Debug for Orchestrator<DB, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Orchestrator").field(&self.plans[0].name).finish()
    }
}
