//! What the services share, and everything that runs beside them.

use std::time::Duration;

use anyhow::{Context as _, Result, bail};
use ferrybus::eventstore::{EventStore, ReadModel, Streams};
use ferrybus::inbox::Inbox;
use ferrybus::outbox::Outbox;
use ferrybus::saga::{Orchestrator, Participant, Query, Sagas, Status};
use ferrybus::sqlx::Any;
use ferrybus::{Bus, Consumer, DeadLetter, HandlerResult, Service};

use crate::events::{OrderCancelled, OrderConfirmed};
use crate::ledger::{Fact, Ledger, Tx};
use crate::orchestration::Checkout;
use crate::order::Order;
use crate::read_models::{Details, Summaries};
use crate::services::mail;
use crate::{Mode, choreography, orchestration};

pub type Context = ferrybus::Context<Shop>;

#[derive(Clone)]
pub struct Shop {
    bus: Bus,
    pub ledger: Ledger,
    pub inbox: Inbox<Any>,
    pub orders: Streams<Any, Order>,
    /// Only orchestration starts any.
    pub checkouts: Orchestrator<Any, Checkout>,
    pub cooling_off: Duration,
    summaries: ReadModel<Any>,
    details: ReadModel<Any>,
}

/// Records what a handler has done, and tells of it.
pub async fn note(tx: &mut Tx, cx: &Context, fact: Fact) -> HandlerResult {
    let ledger = &cx.state().ledger;
    let words = ledger.record(tx, cx.message(), fact).await?;
    let attempt =
        if cx.attempt() > 1 { format!(" on attempt {}", cx.attempt()) } else { String::new() };
    ledger.narrate(cx.group(), cx.message(), words + &attempt);
    Ok(())
}

async fn alert(ledger: Ledger, letter: DeadLetter) {
    let words = ledger.record_dead(&letter).await.unwrap_or_else(|error| error.to_string());
    let reason = letter.failure().reason().escape_debug();
    ledger.narrate(letter.failure().group(), letter.message(), format_args!("{words}: {reason}"));
}

impl Shop {
    pub async fn open(bus: Bus, ledger: Ledger, cooling_off: Duration) -> Result<Self> {
        let checkouts = Orchestrator::open(ledger.pool.clone(), orchestration::saga()?).await?;
        let store = EventStore::open(ledger.pool.clone()).await?;
        Ok(Self {
            inbox: Inbox::open(ledger.pool.clone()).await?,
            orders: store.streams(),
            checkouts: checkouts.also(orchestration::first_saga()?).await?,
            summaries: store.project(Summaries).await?,
            details: store.project_inline(Details).await?,
            cooling_off,
            bus,
            ledger,
        })
    }

    /// Each service is a group.
    pub fn service(&self, name: &str) -> Consumer<Self> {
        let ledger = self.ledger.clone();
        let service = self.bus.consumer(name).state(self.clone());
        service.on_dead_letter(move |letter| alert(ledger.clone(), letter))
    }

    /// Keeps the shop open for as long as `work` takes.
    pub async fn run<T>(&self, mode: Mode, work: impl Future<Output = Result<T>>) -> Result<T> {
        let pool = &self.ledger.pool;
        let services = match mode {
            Mode::Choreography => choreography::consumers(self),
            Mode::Orchestration => {
                // These services only write to the ledger, so a step that left no record did nothing.
                orchestration::consumers(
                    self,
                    &Participant::open(pool.clone()).await?.database_only(),
                )
            }
        };
        let notification = (self.service("notification"))
            .on(self.inbox.handler(mail::<OrderConfirmed>))
            .on(self.inbox.handler(mail::<OrderCancelled>));
        let relay =
            Outbox::open(pool.clone()).await?.relay(&self.bus).lease(Duration::from_secs(3));
        let all = self.bus.service().with(notification).with(relay);
        let all = all.with(self.summaries.clone()).with(self.details.clone());
        let mut all = services.into_iter().fold(all, Service::with);
        if mode == Mode::Orchestration {
            all = all.with(self.checkouts.clone());
        }
        // The work begins once they have started, so no event can be missed.
        let mut result = None;
        all.run_until(async { result = Some(work.await) }).await?;
        result.context("a service stopped before the work was done")?
    }

    /// Waits for the sagas' last replies and deliveries, and for the summaries.
    pub async fn at_rest(&self) -> Result<()> {
        let sagas = Sagas::open(self.ledger.pool.clone()).await?;
        for status in [Status::Compensating, Status::Running] {
            while !sagas.list(&Query::default().status(status)).await?.is_empty() {
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        }
        loop {
            let progress = self.summaries.progress().await?;
            match progress.error {
                _ if progress.done == progress.total => return Ok(()),
                Some(error) => bail!(error),
                None => tokio::time::sleep(Duration::from_millis(50)).await,
            }
        }
    }
}
