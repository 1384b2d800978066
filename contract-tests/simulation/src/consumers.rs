//! The processes that consume, their handlers, and the supervisor that starts each again.

use std::future::pending;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ferrybus::{
    Batch, Bus, Consumer, Context, HandlerError, HandlerResult, IntegrationEvent, Json,
    RetryPolicy, RunningConsumer, Topic,
};
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

use crate::broker::Process;
use crate::lock;
use crate::scenario::{Plant, Symptom};
use crate::trace::{Ending, Event, Name, Nature};
use crate::world::World;

pub const OLD_TYPE: &str = "charge";
/// Only the new release handles it.
pub const NEW_TYPE: &str = "refund";

#[derive(Serialize, Deserialize)]
struct Payment<const ORDERED: bool, const NEW: bool>(Name);

impl<const ORDERED: bool, const NEW: bool> IntegrationEvent for Payment<ORDERED, NEW> {
    const NAME: &'static str = if NEW { NEW_TYPE } else { OLD_TYPE };
    const VERSION: u32 = 1;
    const TOPIC: &'static Topic =
        if ORDERED { &Topic::ordered("ordered") } else { &Topic::unordered("loose") };
    type Codec = Json;

    fn key(&self) -> Option<String> {
        self.0.key.map(|key| key.to_string())
    }
}

struct State {
    world: Arc<World>,
    process: Arc<Process>,
}

/// Notes the end of a handler, also of one that is dropped.
struct Running<'a> {
    state: &'a State,
    name: Name,
    call: u64,
    ending: Ending,
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        let Self { state: State { world, process }, name, call, ending } = *self;
        if !process.is_dead() {
            world.trace.add(Event::Ended { process: process.id, name, call, ending });
        }
    }
}

async fn handle(name: Name, call: u64, cx: &Context<State>) -> HandlerResult {
    let state @ State { world, process } = cx.state();
    process.alive().await;
    world.trace.add(Event::Began { process: process.id, name, attempt: cx.attempt(), call });
    let mut running = Running { state, name, call, ending: Ending::Cancelled };
    // It calls its dependency somewhere in the middle of its work.
    let work = async || {
        let millis = fastrand::u64(..=world.scenario.workload.longest_work.as_millis() as u64 / 2);
        if millis > 0 {
            sleep(Duration::from_millis(millis)).await;
        }
        process.alive().await;
    };
    work().await;
    let outage = *lock(&world.outage);
    let is_first = || lock(&world.has_failed).insert(name);
    let (ending, result) = match (outage, name.nature) {
        (_, Nature::KillsTheProcess) => {
            world.kill(process);
            pending().await
        }
        (Some(Symptom::Error), _) => (Ending::Outage, Err("the dependency is down".into())),
        (Some(Symptom::Unavailable), _) => {
            (Ending::Unavailable, Err(HandlerError::unavailable("it is down")))
        }
        (Some(Symptom::Timeout), _) | (None, Nature::Hangs) => pending().await,
        (None, Nature::FailsOnce) if is_first() => (Ending::Failed, Err("once".into())),
        (None, Nature::Waits(seconds)) if is_first() => (
            Ending::Failed,
            Err(HandlerError::retry_after(Duration::from_secs(seconds.into()), "later")),
        ),
        (None, Nature::AlwaysFails) => (Ending::Failed, Err("always".into())),
        (None, Nature::Refused) => (Ending::Failed, Err(HandlerError::permanent("refused"))),
        (None, Nature::Panics) => {
            // The rest of its batch begins first.
            tokio::task::yield_now().await;
            running.ending = Ending::Failed;
            // This does not call the hook that finds the runtime's own panics.
            std::panic::resume_unwind(Box::new("as planned"))
        }
        (None, _) => {
            work().await;
            (Ending::Succeeded, Ok(()))
        }
    };
    running.ending = ending;
    result
}

fn add_handlers<const NEW: bool>(
    consumer: Consumer<State>,
    batch: Option<usize>,
) -> Consumer<State> {
    async fn one<const ORDERED: bool, const NEW: bool>(
        event: Payment<ORDERED, NEW>,
        cx: Context<State>,
    ) -> HandlerResult {
        handle(event.0, cx.state().world.calls.fetch_add(1, Ordering::Relaxed), &cx).await
    }
    let many = async |batch: Batch<Payment<false, NEW>, State>| {
        let call = batch.state().world.calls.fetch_add(1, Ordering::Relaxed);
        let items = Vec::from_iter(batch);
        Ok(join_all(items.iter().map(|(event, cx)| handle(event.0, call, cx))).await)
    };
    let consumer = match batch {
        Some(size) => consumer.on_batch(size, Duration::from_millis(100), many),
        None => consumer.on(one::<false, NEW>),
    };
    consumer.on(one::<true, NEW>)
}

fn describe(
    world: &Arc<World>,
    process: &Arc<Process>,
    bus: &Bus,
    is_new: bool,
) -> Consumer<State> {
    let settings = &world.scenario.settings;
    let mut consumer = bus
        .consumer("payments")
        .state(State { world: world.clone(), process: process.clone() })
        .concurrency(settings.concurrency)
        .prefetch(settings.prefetch)
        .retry(RetryPolicy::new().attempts(settings.attempts).backoff(settings.backoff))
        .handler_timeout(settings.handler_timeout)
        .shutdown_timeout(settings.shutdown_timeout)
        .circuit_breaker(world.scenario.plant != Some(Plant::NoBreaker))
        .max_pause(settings.max_pause);
    if let Some(messages) = settings.rate_limit {
        consumer = consumer.rate_limit(messages, Duration::from_secs(1));
    }
    let consumer = add_handlers::<false>(consumer, settings.batch);
    if is_new { add_handlers::<true>(consumer, settings.batch) } else { consumer }
}

/// A place in the deployment, which has one process at a time.
#[derive(Default)]
pub struct Seat {
    current: Mutex<Option<(Arc<Process>, Bus)>>,
    running: Mutex<Option<RunningConsumer>>,
    stop: Notify,
    is_upgraded: AtomicBool,
    is_retired: AtomicBool,
}

impl Seat {
    pub fn process(&self) -> Option<Arc<Process>> {
        lock(&self.current).as_ref().map(|(process, _)| process.clone())
    }

    pub fn bus(&self) -> Option<Bus> {
        lock(&self.current).as_ref().map(|(_, bus)| bus.clone())
    }

    pub fn restart(&self) {
        self.stop.notify_one();
    }

    pub fn upgrade(&self) {
        self.is_upgraded.store(true, Ordering::Relaxed);
        self.restart();
    }

    pub fn retire(&self) {
        self.is_retired.store(true, Ordering::Relaxed);
        self.restart();
    }

    pub fn set_paused(&self, world: &World, is_paused: bool) {
        let (Some(running), Some(process)) = (&*lock(&self.running), self.process()) else {
            return;
        };
        if is_paused {
            running.pause()
        } else {
            running.resume()
        }
        world.trace.add(if is_paused {
            Event::Paused(process.id)
        } else {
            Event::Resumed(process.id)
        });
    }

    pub async fn keep(world: Arc<World>, place: usize) {
        let seat = &world.seats[place];
        while !seat.is_retired.load(Ordering::Relaxed) {
            let (process, bus) = world.new_process();
            *lock(&seat.current) = Some((process.clone(), bus.clone()));
            tokio::select! {
                biased;
                () = process.death() => drop(lock(&seat.running).take()),
                () = seat.live(&world, &process, &bus) => {}
            }
            *lock(&seat.current) = None;
            sleep(Duration::from_millis(fastrand::u64(..1500))).await;
        }
    }

    async fn live(&self, world: &Arc<World>, process: &Arc<Process>, bus: &Bus) {
        let is_new = self.is_upgraded.load(Ordering::Relaxed);
        match describe(world, process, bus, is_new).start().await {
            Ok(running) => *lock(&self.running) = Some(running),
            Err(error) if error.is_temporary() => return,
            Err(error) => return world.trace.add(Event::Broke(error.to_string())),
        }
        world.trace.add(Event::Started(process.id));
        world.is_deployed.fetch_or(is_new, Ordering::Relaxed);
        self.stop.notified().await;
        let (Some(running), asked) = (lock(&self.running).take(), Instant::now()) else { return };
        match running.stop().await {
            Ok(()) => {
                world.trace.add(Event::Stopped { process: process.id, took: asked.elapsed() })
            }
            Err(error) => world.trace.add(Event::Broke(error.to_string())),
        }
    }
}
