use std::fmt;
use std::marker::PhantomData;
use std::time::Duration;

use ferrybus_core::{Error, ErrorKind, Message, Result};
use ferrybus_database::{Connections, Database, IDLE_LIMIT, Statement};
use ferrybus_runtime::internal::{Part, Stage, caused_by_current};
use ferrybus_runtime::{Bus, Component, RunningConsumer};
use futures_util::FutureExt;
use futures_util::future::{join_all, select_all};
use serde::Serialize;
use serde::de::DeserializeOwned;
use sqlx::{Pool, Transaction};
use tokio::time::timeout;

use crate::id::check_id;
use crate::inbox::Inbox;
use crate::saga::cancel::cancel;
use crate::saga::events::{self, Matcher};
use crate::saga::instance::{Locked, from_json, to_json};
use crate::saga::machine::{Input, Machine};
use crate::saga::plan::Plan;
use crate::saga::replies::{Plans, take_reply};
use crate::saga::timers::Timers;
use crate::saga::{SCHEMA, Saga, diagram, shape, wire};

const POLL: Duration = Duration::from_millis(100);
const ERROR_PAUSE: Duration = Duration::from_secs(1);
const CAUGHT_UP_AFTER: Duration = Duration::from_secs(1);
const LONGEST_CATCHING_UP: Duration = Duration::from_secs(30);
const MOST_DATA_BYTES: usize = 1 << 20;

/// Starts the instances of one saga, and moves them on. Its commands go through the outbox, so the
/// database also needs a [relay](crate::outbox::Relay). Clones are cheap.
pub struct Orchestrator<DB: Database, D> {
    connections: Connections<DB>,
    reply_inbox: Inbox<DB>,
    event_inbox: Inbox<DB>,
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
        let mut inbox = Inbox::on(connections.clone()).await?;
        inbox.time_limit = Some(IDLE_LIMIT);
        // An instance ignores a reply that it has had, however late the repeat comes.
        let (reply_inbox, event_inbox) = (inbox.clone().apply_old_messages(), inbox);
        Ok(Self { connections, reply_inbox, event_inbox, plans: vec![saga.0], data: PhantomData })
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

    /// Finds an id for an awaited event that is no CloudEvent, as
    /// [`Inbox::identify_by`](crate::inbox::Inbox::identify_by) does.
    #[must_use]
    pub fn identify_by(
        self,
        identify: impl Fn(&Message) -> Option<String> + Send + Sync + 'static,
    ) -> Self {
        Self { event_inbox: self.event_inbox.identify_by(identify), ..self }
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
            let mut instance = Locked {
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

    /// Cancels an instance in your transaction. It takes no further step, and an orchestrator sends
    /// its compensations and its `if_aborted`.
    ///
    /// It returns whether the instance ends undone, which one that had aborted already does too.
    /// With `false`, it has reached its pivot or completed, and nothing has changed.
    ///
    /// # Errors
    /// `NotFound` if there is no such instance.
    pub fn cancel<'a>(
        &'a self,
        tx: &'a mut Transaction<'_, DB>,
        id: &'a str,
    ) -> impl Future<Output = Result<bool>> + Send {
        cancel(tx, self.plans[0].name, id, "the application")
    }

    /// Takes replies and events, and fires timeouts, until `stop` ends. Any number of instances may
    /// run it. It is the group `saga.NAME` on the topic `saga.NAME.replies`, and the group
    /// `saga.NAME.events` on the topics of the events that it waits for.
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
            let consumers = this.consume(&bus).await?;
            this.follow(bus, consumers, stop).await
        }
    }
}

impl<DB: Database, D: 'static> Component for Orchestrator<DB, D> {
    fn into_part(self, bus: &Bus) -> Part {
        let bus = bus.clone();
        Part::new(Stage::Handlers, format!("saga `{}`", self.plans[0].name), |stop| async {
            let consumers = self.consume(&bus).await?;
            Ok(self.follow(bus, consumers, stop))
        })
    }
}

/// The consumer of events, if a step waits for one, and that of replies.
type Consumers = Vec<RunningConsumer>;

async fn stop_all(consumers: Consumers) -> Result<()> {
    join_all(consumers.into_iter().map(RunningConsumer::stop)).await.into_iter().collect()
}

impl<DB: Database, D> Orchestrator<DB, D> {
    async fn consume(&self, bus: &Bus) -> Result<Consumers> {
        let name = self.plans[0].name;
        let take = self.reply_inbox.handler(take_reply::<DB>);
        let replies = bus.consumer(&wire::group_of(name)).state(self.plans.clone());
        let mut all = Vec::new();
        // Its group must be there before a reply moves an instance on to what causes an event.
        if let Some(events) = events::consumer(bus, &self.event_inbox, &self.plans) {
            all.push(events.start().await?);
        }
        match replies.on_raw(&wire::replies_of(name), take).start().await {
            Ok(replies) => all.push(replies),
            Err(error) => return stop_all(all).await.and(Err(error)),
        }
        Ok(all)
    }

    async fn follow(self, bus: Bus, consumers: Consumers, stop: impl Future) -> Result<()> {
        let (name, mut stop) = (self.plans[0].name, std::pin::pin!(stop));
        // If the services were down too, they are now answering the commands that waited.
        let caught_up = join_all(consumers.iter().map(|it| it.idle_for(CAUGHT_UP_AFTER)));
        let is_stopped = tokio::select! {
            _ = &mut stop => true,
            _ = timeout(LONGEST_CATCHING_UP, caught_up) => false,
        };
        if is_stopped {
            return stop_all(consumers).await;
        }
        let mut timers = Timers::new(&self.connections, &bus, &self.plans);
        let mut matcher =
            (consumers.len() > 1).then(|| Matcher::new(&self.connections, &self.plans));
        loop {
            let is_receiving = consumers.iter().all(|it| it.ready().now_or_never().is_some());
            let moving = async {
                let idle = consumers[0].idle_for(Duration::ZERO);
                let has_fired = timers.fire_due(is_receiving, idle).await?;
                let Some(matcher) = &mut matcher else { return Ok::<_, Error>(has_fired) };
                Ok(matcher.deliver().await? || has_fired)
            };
            let pause = match moving.await {
                Ok(true) => Duration::ZERO,
                Ok(false) => POLL,
                Err(error) if error.kind() == ErrorKind::Closed => {
                    return stop_all(consumers).await.and(Err(error));
                }
                Err(error) => {
                    tracing::warn!(%error, saga = name, "cannot fire timeouts or deliver events");
                    ERROR_PAUSE
                }
            };
            tokio::select! {
                biased;
                _ = &mut stop => break,
                _ = select_all(consumers.iter().map(|it| Box::pin(it.stopped()))) => break,
                () = async { if !pause.is_zero() { tokio::time::sleep(pause).await } } => {}
            }
        }
        stop_all(consumers).await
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
    let insert = insert.text(&*shape::stored(plan)).text(&*diagram::mermaid(plan));
    if connections.run(insert).await?.is_empty() {
        let Plan { name, version, .. } = plan;
        let text = format!(
            "saga `{name}` version {version} had other steps; raise its version, and keep the old one with `also`"
        );
        return Err(Error::new(ErrorKind::Config, text));
    }
    Ok(())
}

impl<DB: Database, D> Clone for Orchestrator<DB, D> {
    fn clone(&self) -> Self {
        Self {
            connections: self.connections.clone(),
            reply_inbox: self.reply_inbox.clone(),
            event_inbox: self.event_inbox.clone(),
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
