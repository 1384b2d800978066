//! Bringing events to the instances that wait for them.

use std::collections::{BTreeSet, HashSet};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use ferrybus_core::Result;
use ferrybus_database::{Connections, Database, Statement, commit, in_time};
use ferrybus_runtime::{Bus, Consumer, Context, HandlerError, HandlerResult};
use sqlx::Transaction;
use tokio::time::Instant;

use crate::id::check_id;
use crate::inbox::Inbox;
use crate::saga::instance::{BY_UID, IF_FREE, Locked, begin_turn};
use crate::saga::plan::{EventSink, EventType, Plan};
use crate::saga::{waits, wire};

const SWEEP_PERIOD: Duration = Duration::from_secs(60);
const FAILURE_PAUSE: Duration = Duration::from_secs(10);

/// It stores each event that some version waits for. `None` if none waits for any.
pub(super) fn consumer<DB: Database>(
    bus: &Bus,
    inbox: &Inbox<DB>,
    plans: &[Arc<Plan>],
) -> Option<Consumer<EventSink>> {
    let mut types = HashSet::new();
    let awaited = plans.iter().flat_map(|plan| plan.awaited());
    let awaited =
        Vec::from_iter(awaited.filter(|it| types.insert((it.topic.name(), it.name, it.version))));
    let shared = Arc::<[_]>::from(plans);
    let handler = inbox.handler(keep::<DB>);
    let sink = EventSink(Arc::new(move |kind, cx| handler((kind, shared.clone()), cx)));
    let consumer = bus.consumer(&wire::event_group_of(plans[0].name)).state(sink);
    (!awaited.is_empty()).then(|| awaited.iter().fold(consumer, |all, it| (it.subscribe)(all)))
}

async fn keep<DB: Database>(
    (kind, plans): (EventType, Arc<[Arc<Plan>]>),
    tx: &mut Transaction<'static, DB>,
    cx: Context<EventSink>,
) -> HandlerResult {
    let (saga, payload, mut found) = (plans[0].name, cx.message().body(), BTreeSet::new());
    for awaited in
        plans.iter().flat_map(|it| it.awaited()).filter(|it| (it.name, it.version) == kind)
    {
        let key = catch_unwind(AssertUnwindSafe(|| (awaited.key_of_event)(payload)));
        let key =
            key.map_err(|_| HandlerError::permanent("a wait's function for its key panicked"))?;
        found.insert((awaited.stored_type(), key.map_err(HandlerError::permanent)?));
    }
    let (Some((event, key)), true) = (found.pop_first(), found.is_empty()) else {
        return Err(HandlerError::permanent("the saga's waits find different keys in this event"));
    };
    // An event with no key is for no instance, as one about something else on a shared topic is.
    if key.is_empty() {
        return Ok(());
    } else if check_id("an event", &key).is_err() {
        return Err(HandlerError::permanent("the event's key has over 512 bytes, or a NUL"));
    }
    if let Some(uid) = waits::keep::<DB>(tx, saga, &event, &key, payload).await?
        && let Some(instance) = Locked::find(tx, BY_UID, |it| it.text(saga).text(&*uid)).await?
    {
        tracing::warn!(saga, uid, event, "an event came after its wait had ended");
        instance.remark(tx, "late", &format!("`{}`, after its wait had ended", kind.0)).await?;
    }
    Ok(())
}

/// Gives stored events to their waits.
pub(super) struct Matcher<'a, DB: Database> {
    connections: &'a Connections<DB>,
    plans: &'a [Arc<Plan>],
    next_sweep: Instant,
    /// The instances that have failed to move since `failing_since`.
    failing: HashSet<String>,
    failing_since: Instant,
}

impl<'a, DB: Database> Matcher<'a, DB> {
    pub fn new(connections: &'a Connections<DB>, plans: &'a [Arc<Plan>]) -> Self {
        let now = Instant::now();
        Self { connections, plans, next_sweep: now, failing: HashSet::new(), failing_since: now }
    }

    /// Returns whether any instance moved.
    pub async fn deliver(&mut self) -> Result<bool> {
        let (saga, mut has_moved) = (self.plans[0].name, false);
        if Instant::now() >= self.next_sweep {
            self.next_sweep = Instant::now() + SWEEP_PERIOD;
            if waits::sweep(self.connections, saga).await? {
                self.next_sweep = Instant::now();
            }
        }
        if self.failing_since.elapsed() > FAILURE_PAUSE {
            (self.failing, self.failing_since) = (HashSet::new(), Instant::now());
        }
        if !waits::settle(self.connections, saga).await? {
            return Ok(false);
        }
        for plan in self.plans {
            for uid in waits::matched(self.connections, plan).await? {
                if self.failing.contains(&uid) {
                    continue;
                }
                match in_time(self.deliver_to(plan, &uid)).await {
                    Ok(moved) => has_moved |= moved,
                    Err(error) => {
                        tracing::warn!(%error, saga, uid, "a saga cannot take its event yet");
                        self.failing.insert(uid);
                    }
                }
            }
        }
        Ok(has_moved)
    }

    async fn deliver_to(&self, plan: &Plan, uid: &str) -> Result<bool> {
        let mut session = self.connections.session().await?;
        let mut tx = begin_turn(&mut session).await?;
        let of_uid = |statement: Statement| statement.text(plan.name).text(uid);
        let Some(mut instance) = Locked::find(&mut tx, IF_FREE, of_uid).await? else {
            return Ok(false);
        };
        let has_moved = instance.take_event(&mut tx, plan).await?;
        commit(tx).await.map(|()| has_moved)
    }
}
