//! The services of the saga in `trip.rs`, and what tests do to them.

use std::collections::HashSet;
use std::future::pending;
use std::sync::{Arc, Mutex};

use ferrybus::outbox::Outbox;
use ferrybus::saga::{Command, Orchestrator, Participant, Reply, Sagas, Status};
use ferrybus::sqlx::{self, Any, AnyPool};
use ferrybus::{Bus, Context, HandlerError, Message, Order, RunningConsumer, Topic};

use crate::common::eventually;
use crate::trip::*;
use crate::{Background, Tx, count, run};

/// The commands to refuse, each as `TRIP TYPE`.
pub type Refusals = Arc<Mutex<HashSet<&'static str>>>;

/// An agency whose services are not running yet.
pub struct Agency {
    pub pool: AnyPool,
    pub bus: Bus,
    pub trips: Orchestrator<Any, Trip>,
    pub sagas: Sagas<Any>,
    pub refusals: Refusals,
    pub is_database_only: bool,
    pub _relay: Background,
}

pub async fn serve<C: Command<Done = Option<String>, Refusal = ()>>(
    _: C,
    tx: &mut Tx,
    cx: Context<Refusals>,
) -> Result<Reply<C>, HandlerError> {
    let body: serde_json::Value = serde_json::from_slice(cx.message().body())?;
    let trip = body["trip"].as_str().ok_or("no trip")?;
    if cx.state().lock().expect("a lock").contains(&*format!("{trip} {}", C::NAME)) {
        return Ok(Reply::Refused(()));
    }
    let note = sqlx::query("INSERT INTO done SELECT $1, $2, count(*) FROM done WHERE trip = $1");
    note.bind(trip).bind(C::NAME).execute(&mut **tx).await?;
    Ok(Reply::Done(Some("12A".into())))
}

impl Agency {
    pub async fn open(pool: &AnyPool, refusals: &[&'static str]) -> ferrybus::Result<Self> {
        Self::on(pool, "memory://", refusals).await
    }

    pub async fn on(
        pool: &AnyPool,
        broker: &str,
        refusals: &[&'static str],
    ) -> ferrybus::Result<Self> {
        run(pool, "CREATE TABLE done (trip text, command text, place bigint)").await;
        let (pool, bus) = (pool.clone(), ferrybus::connect(broker).await?);
        bus.provision(&FLIGHTS, "flights").await?;
        bus.provision(&OTHERS, "others").await?;
        bus.provision(&Topic::new("saga.trip.replies", Order::PerKey), "saga.trip").await?;
        let relay = Outbox::open(pool.clone()).await?.relay(&bus);
        Ok(Self {
            trips: Orchestrator::open(pool.clone(), trip()).await?,
            sagas: Sagas::open(pool.clone()).await?,
            refusals: Arc::new(Mutex::new(refusals.iter().copied().collect())),
            _relay: Background::new(async move { relay.run_until(pending::<()>()).await }),
            is_database_only: false,
            pool,
            bus,
        })
    }

    pub fn orchestrate(&self, trips: &Orchestrator<Any, Trip>) -> Background {
        Background::new(trips.run_until(&self.bus, pending::<()>()))
    }

    pub async fn service(&self, group: &str) -> RunningConsumer {
        let side = Participant::open(self.pool.clone()).await.expect("a participant");
        let side = if self.is_database_only { side.database_only() } else { side };
        let service = self.bus.consumer(group).state(self.refusals.clone());
        let service = match group {
            "flights" => service.on(side.handler(serve::<Fly>)).on(side.handler(serve::<Unfly>)),
            _ => (service.on(side.handler(serve::<Stay>)).on(side.handler(serve::<Unstay>)))
                .on(side.handler(serve::<Pay>))
                .on(side.handler(serve::<Mail>))
                .on(side.handler(serve::<Phone>)),
        };
        service.start().await.expect("a service")
    }

    pub async fn services(&self) -> [RunningConsumer; 2] {
        [self.service("flights").await, self.service("others").await]
    }

    pub async fn start(&self, trips: &Orchestrator<Any, Trip>, id: &str) -> bool {
        let mut tx = self.pool.begin().await.expect("a transaction");
        let is_new = trips.start(&mut tx, id, &Trip { id: id.into(), seat: None }).await;
        tx.commit().await.map(|()| is_new.expect("a start")).expect("a commit")
    }

    /// Returns the commands that took effect.
    pub async fn reaches(&self, id: &str, status: Status) -> String {
        let is_there = async || self.sagas.get("trip", id).await.expect("a trip").status == status;
        eventually(&format!("{id} to be {status:?}"), is_there).await;
        let done = sqlx::query_scalar("SELECT command FROM done WHERE trip = $1 ORDER BY place");
        let done: Vec<String> = done.bind(id).fetch_all(&self.pool).await.expect("rows");
        done.join(" ")
    }

    pub async fn notes(&self, what: &str, times: i64) {
        let entries = format!("ferrybus_saga_history WHERE what = '{what}'");
        eventually(&entries, async || count(&self.pool, &entries).await == times).await;
    }

    pub async fn pass_three_days(&self) {
        run(&self.pool, "UPDATE ferrybus_sagas SET due_at = due_at - 3 * 86400000 - 1").await;
    }

    /// Takes the next command off a topic, as a network that delays it would.
    pub async fn intercept(&self, topic: &Topic) -> Vec<Message> {
        let (sender, receiver) = std::sync::mpsc::channel();
        let keep = move |message: Message, _: Context| {
            let sent = sender.send(message);
            async move { Ok(sent?) }
        };
        let consumer = self.bus.consumer(topic.name()).on_raw(topic, keep).max_messages(1);
        let consumer = consumer.start().await.expect("a consumer");
        consumer.stopped().await;
        receiver.try_iter().collect()
    }
}
