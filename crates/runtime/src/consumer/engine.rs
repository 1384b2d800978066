//! What a consumer's tasks share, and how they wake each other.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use ferrybus_core::adapter::{Capabilities, Delivery, GroupRecords, Provision};
use ferrybus_core::{Message, PayloadCodec, Result};
use futures_util::TryFutureExt;
use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore};
use tokio::time::Instant;

use super::gaps::Gaps;
use super::pause::{Pauser, Pauses};
use super::plan::{Hook, Plan};
use super::routes::{Destination, Routes};
use super::settings::Settings;
use super::state::{Arrival, Clock, ConsumerState, Decoded, Need};
use super::topic_records::TopicRecords;
use crate::handler::{Origin, Received};
use crate::health::ConsumerStatus;
use crate::middleware::Next;
use crate::telemetry::{ConsumerMetrics, GroupMetrics};
use crate::{Bus, HandlerError, Unhandled, codecs};

pub(super) struct Engine {
    pub bus: Bus,
    pub group: String,
    pub origins: Vec<Arc<Origin>>,
    /// For each topic.
    pub records: Vec<TopicRecords>,
    pub routes: Arc<Routes>,
    /// The routes inside their layers, if there are any.
    pub layered: Option<Next>,
    pub hooks: Vec<Hook>,
    pub gaps: Gaps,
    pub capabilities: Capabilities,
    pub settings: Settings,
    pub status: Arc<ConsumerStatus>,
    pub metrics: ConsumerMetrics,
    /// Tells workers to look at their leases, and at these three flags.
    pub interruption: Notify,
    pub paused: AtomicBool,
    pub draining: AtomicBool,
    pub cancelling: AtomicBool,
    /// Whether the latest handler call took long enough to be worth another worker.
    pub wants_help: AtomicBool,
    /// Its lock also keeps calls that overlap from leaving health and the state at odds.
    pub pauses: Mutex<Pauses>,
    /// The state, and how many tasks wait for each need.
    state: Mutex<(ConsumerState, [usize; Need::ALL.len()])>,
    wakeups: [Semaphore; Need::ALL.len()],
}

impl Engine {
    pub fn new(plan: Plan) -> Arc<Self> {
        let capabilities = plan.capabilities();
        let Plan { bus, group, routes, settings, layers, hooks, gap_hooks, .. } = plan;
        let routes = Arc::new(routes);
        let layered = (!layers.is_empty()).then(|| {
            let routes = routes.clone();
            let handlers = tower::service_fn(move |request| {
                routes.call(request).map_err(HandlerError::into_boxed)
            });
            layers.into_iter().rev().fold(Next::new(handlers), |next, wrap| wrap(next))
        });
        let origins = routes.topics.iter().enumerate().map(|(index, topic)| {
            let metrics = GroupMetrics::new(bus.capabilities().system, topic.name(), &group);
            Arc::new(Origin {
                bus: bus.clone(),
                group: group.clone(),
                topic: topic.clone(),
                index,
                metrics,
                handler_timeout: settings.handler_timeout,
            })
        });
        let status = Arc::new(ConsumerStatus::new(&group));
        let mut consumers = bus.shared.consumers.lock();
        consumers.retain(|status| status.strong_count() > 0);
        consumers.push(Arc::downgrade(&status));
        drop(consumers);
        let clock = Clock { instant: Instant::now(), wall: bus.shared.adapter.now() };
        let jitter = Duration::from_millis(fastrand::u64(..1000));
        let state = ConsumerState::new(&settings, &capabilities, &routes, clock, jitter);
        let with_raw = settings.unhandled != Some(Unhandled::Skip);
        let records = routes.topics.iter().enumerate().map(|(index, topic)| {
            if settings.is_broadcast {
                return TopicRecords::none(&bus);
            }
            TopicRecords::new(&bus, topic.name(), &group, routes.handled_types(index, with_raw))
        });
        let metrics = ConsumerMetrics::new(bus.capabilities().system, &group);
        Arc::new(Self {
            origins: origins.collect(),
            records: records.collect(),
            interruption: Notify::new(),
            pauses: Pauses::new(&metrics).into(),
            metrics,
            paused: AtomicBool::new(false),
            draining: AtomicBool::new(false),
            cancelling: AtomicBool::new(false),
            wants_help: AtomicBool::new(true),
            state: Mutex::new((state, Default::default())),
            wakeups: Need::ALL.map(|_| Semaphore::new(0)),
            bus,
            group,
            routes,
            layered,
            hooks,
            gaps: Gaps::new(gap_hooks),
            capabilities,
            settings,
            status,
        })
    }

    /// Changes the state, and wakes one task for each need that it now meets.
    pub fn update<T>(&self, change: impl FnOnce(&mut ConsumerState) -> T) -> T {
        self.update_and_wake(true, change)
    }

    /// As `update`, but another worker is woken only if `wants_help`.
    pub fn update_and_wake<T>(
        &self,
        wants_help: bool,
        change: impl FnOnce(&mut ConsumerState) -> T,
    ) -> T {
        let mut guard = self.state.lock();
        let (state, parked) = &mut *guard;
        let result = change(state);
        let mut woken = 0_u32;
        for need in Need::ALL {
            let is_wanted = wants_help || !matches!(need, Need::Job);
            if is_wanted && parked[need as usize] > 0 && state.meets(need) {
                parked[need as usize] -= 1;
                woken |= 1 << need as u32;
            }
        }
        drop(guard);
        while woken != 0 {
            self.wakeups[woken.trailing_zeros() as usize].add_permits(1);
            woken &= woken - 1;
        }
        result
    }

    /// Waits until the state meets a need. If the future is dropped, a later wait wakes once for nothing.
    pub async fn until(&self, need: Need) {
        loop {
            {
                let mut state = self.state.lock();
                if state.0.meets(need) {
                    return;
                }
                state.1[need as usize] += 1;
            }
            if let Ok(permit) = self.wakeups[need as usize].acquire().await {
                permit.forget();
            }
        }
    }

    /// Creates what the group lacks, or checks for it where provisioning is off.
    pub async fn provision(&self) -> Result<()> {
        let mode = self.bus.shared.adapter.provision();
        // A topic that has been deleted under a broadcast may be someone else's to create again.
        let is_reconnecting = self.gaps.interruption.lock().is_some();
        for topic in &self.routes.topics {
            match self.settings.is_broadcast {
                true if is_reconnecting => self.bus.prepare_topic(topic, Provision::Verify).await?,
                true => self.bus.prepare_topic(topic, mode).await?,
                false => self.bus.prepare(topic, &self.group, mode).await?,
            }
        }
        Ok(())
    }

    /// A broadcast consumer is in no group, and so has none.
    pub fn group_records(&self, topic: &str) -> Option<Box<dyn GroupRecords>> {
        self.bus.shared.adapter.records(topic, &self.group).filter(|_| !self.settings.is_broadcast)
    }

    pub fn wall_clock(&self) -> SystemTime {
        self.bus.shared.adapter.now()
    }

    /// Finds a delivery's handler.
    pub fn route(&self, delivery: Delivery, now: Instant) -> Arrival {
        let Delivery { receipt, lease, topic, message, failure, position, .. } = delivery;
        let origin = self.origins[topic].clone();
        let (destination, unwrapped) = match self.codecs_for(topic, &message).next() {
            Some(_) => (Destination::Encoded, None),
            None => self.routes.find(topic, &message),
        };
        origin.metrics.in_flight.increment(1);
        let received =
            Received { origin, lease, original: message, position, decoded: None, unwrapped };
        Arrival {
            receipt,
            received: Arc::new(received),
            destination,
            failure,
            is_redelivered: delivery.redeliveries > 0,
            since: delivery.received_at.map_or(now, Into::into),
        }
    }

    /// The codecs that one of the message's possible handlers needs.
    pub fn codecs_for(
        &self,
        topic: usize,
        message: &Message,
    ) -> impl Iterator<Item = &Arc<dyn PayloadCodec>> {
        self.bus.codecs.iter().filter(move |codec| {
            self.routes.content_types(topic, message).any(|it| codec.applies_to(it))
        })
    }

    /// Finds the handler of a message that the codecs have decoded.
    pub fn route_decoded(&self, encoded: &Received, message: Message) -> Decoded {
        let (destination, unwrapped) = self.routes.find(encoded.origin.index, &message);
        encoded.origin.metrics.in_flight.increment(1);
        let is_foreign = encoded.original.event_type() != message.event_type();
        let (destination, message) = (destination.foreign_if(is_foreign), Box::new(message));
        let is_unfinished = codecs::is_unfinished(&message);
        // A raw handler gets the original, so its context must show that too.
        let shows_original = is_unfinished && self.routes.is_raw(&destination);
        let received = Received {
            origin: encoded.origin.clone(),
            lease: encoded.lease.clone(),
            original: encoded.original.clone(),
            position: encoded.position,
            decoded: (!is_unfinished).then(|| message.clone()),
            unwrapped: unwrapped.or(Some(message)).filter(|_| !shows_original),
        };
        Decoded::To(destination, Arc::new(received))
    }

    /// Starts no more handlers.
    pub fn drain(&self) {
        self.update(|state| state.drain(Instant::now()));
        self.draining.store(true, Ordering::SeqCst);
        self.interruption.notify_waiters();
    }

    pub fn set_paused(&self, pauser: Pauser, wants_pause: bool) {
        let mut pauses = self.pauses.lock();
        let Some(is_paused) = pauses.set(pauser, wants_pause, &self.group, &self.status) else {
            return;
        };
        self.update(|state| {
            self.paused.store(is_paused, Ordering::SeqCst);
            state.set_paused(is_paused, Instant::now());
        });
        self.interruption.notify_waiters();
    }

    pub fn cancel_handlers(&self) {
        self.cancelling.store(true, Ordering::SeqCst);
        self.interruption.notify_waiters();
    }
}
