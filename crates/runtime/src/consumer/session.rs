//! The life of a subscription: open it, fetch, wind it down, and open the next.

use std::future::pending;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use ferrybus_core::adapter::{Delivery, Monitor, Signal, Subscribe, Subscription};
use ferrybus_core::{DeadLetter, Error, ErrorKind, Result};
use futures_util::FutureExt;
use futures_util::future::{OptionFuture, maybe_done};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::sync::CancellationToken;

use super::broadcast::Broadcast;
use super::crash_tracker::CrashTracker;
use super::engine::Engine;
use super::group_pause::GroupPause;
use super::state::{Arrival, Need};
use super::{decoder, notices, settlement, spiller, type_records, worker};
use crate::health::RECEIVING;
use crate::support::{Backoff, within};

/// How long each step after the handlers may take: reporting results, closing, and calling hooks.
const WIND_DOWN_STEP: Duration = Duration::from_secs(4);
/// How long a stop waits for a handler that blocks its thread, and so cannot be cancelled.
const BLOCKED_HANDLER_WAIT: Duration = Duration::from_secs(1);
/// A subscription that lasted this long was no failed attempt to reconnect.
const SETTLED: Duration = Duration::from_secs(10);
/// Instances that have left their group return within this long of each other, and not all at once.
const RETURN_SPREAD: Duration = Duration::from_secs(4);

pub(super) struct Session {
    engine: Arc<Engine>,
    subscription: Arc<dyn Subscription>,
    failures: mpsc::Receiver<Error>,
}

/// What follows the group's records, from one session to the next.
pub(super) struct Watchers {
    crashes: Option<CrashTracker>,
    pause: GroupPause,
}

enum Ending {
    Stop,
    /// A message has been held for nearly as long as the broker allows.
    Renew,
    /// Messages that only other instances handle cannot reach those while this one is subscribed.
    HandOver {
        until: Instant,
    },
    Failed(Error),
}

/// A refusal at the start is a mistake to fix. A later one may pass: a login is cut short, the
/// broker is at its limit of connections, or a permission is being changed.
fn is_fatal(engine: &Engine, error: &Error) -> bool {
    match error.kind() {
        ErrorKind::Closed | ErrorKind::OrderMismatch | ErrorKind::Format => true,
        _ => !error.is_temporary() && !engine.status.has_been_ready(),
    }
}

/// Runs the consumer, until `stop` or an error that waiting cannot fix.
pub(super) async fn supervise(
    first: Session,
    Watchers { crashes, pause }: Watchers,
    stop: CancellationToken,
) -> Result<()> {
    let engine = first.engine.clone();
    let (alerts, letters) = mpsc::channel(1024);
    let mut alerting = JoinSet::new();
    let for_hooks = engine.clone();
    alerting.spawn(async move { settlement::alert(&for_hooks, letters).await });
    let ended = CancellationToken::new();
    let mut tracking = pin!(maybe_done(OptionFuture::from(crashes.map(|it| it.follow(&ended)))));
    let watching = async {
        tokio::join!(notices::show(&engine), &mut tracking, pause.follow());
        pending().await
    };
    let result = tokio::select! {
        biased;
        result = run_sessions(first, &stop, alerts) => result,
        never = watching => never,
    };
    ended.cancel();
    let _ = timeout(WIND_DOWN_STEP, async { tokio::join!(alerting.join_next(), tracking) }).await;
    engine.pauses.lock().end();
    engine.status.stopped();
    result
}

async fn run_sessions(
    first: Session,
    stop: &CancellationToken,
    alerts: mpsc::Sender<DeadLetter>,
) -> Result<()> {
    let engine = first.engine.clone();
    let mut backoff = Backoff::default();
    let mut opened = Some(Ok(first));
    loop {
        let started = Instant::now();
        let ending = match opened {
            Some(Ok(session)) => session.run(stop, alerts.clone()).await,
            Some(Err(error)) => Ending::Failed(error),
            None => Ending::Stop,
        };
        match ending {
            Ending::Stop => break Ok(()),
            Ending::Renew => {}
            Ending::HandOver { until } => {
                let absence = until - Instant::now() + RETURN_SPREAD.mul_f64(fastrand::f64());
                tracing::warn!(
                    group = engine.group,
                    ?absence,
                    "leaving the group for a moment, so that an instance with other handlers can take over",
                );
                engine.update(|state| state.absent_until(Instant::now() + absence));
                stop.run_until_cancelled(sleep(absence)).await;
            }
            Ending::Failed(error) => {
                engine.status.report(RECEIVING, Some(&error));
                engine.gaps.interruption.lock().get_or_insert_with(|| error.to_string());
                if is_fatal(&engine, &error) {
                    break Err(error.context(format_args!("group `{}` stopped", engine.group)));
                }
                if started.elapsed() > SETTLED {
                    backoff = Backoff::default();
                }
                stop.run_until_cancelled(backoff.wait()).await;
            }
        }
        engine.status.resubscribing();
        opened = stop.run_until_cancelled(Session::open(&engine)).await;
    }
}

impl Session {
    /// Opens a consumer's first session.
    pub async fn first(engine: &Arc<Engine>) -> Result<(Self, Watchers)> {
        Self::prepare(engine).await?;
        let mut crashes = CrashTracker::new(engine);
        // The first message may be the one that kills the process.
        let checking_in = OptionFuture::from(crashes.as_mut().map(CrashTracker::check_in));
        let (_, pause) = tokio::join!(checking_in, GroupPause::read(engine));
        match Self::subscribe(engine).await {
            Ok(session) => Ok((session, Watchers { crashes, pause })),
            Err(error) => {
                OptionFuture::from(crashes.map(CrashTracker::sign_off)).await;
                Err(error)
            }
        }
    }

    async fn open(engine: &Arc<Engine>) -> Result<Self> {
        Self::prepare(engine).await?;
        Self::subscribe(engine).await
    }

    async fn prepare(engine: &Engine) -> Result<()> {
        if engine.bus.shared.publisher.is_closed() {
            return Err(Error::new(ErrorKind::Closed, "the bus is closed"));
        }
        engine.provision().await?;
        type_records::announce_before_consuming(engine).await
    }

    async fn subscribe(engine: &Arc<Engine>) -> Result<Self> {
        let (bus, topics) = (&engine.bus, &engine.routes.topics);
        let (fail, failures) = mpsc::channel(1);
        let listener = Arc::downgrade(engine);
        let monitor = Monitor::new(move |signal| {
            // A subscription that has been replaced may still be winding down.
            let Some(engine) = listener.upgrade().filter(|_| !fail.is_closed()) else { return };
            match signal {
                Signal::Ready => {
                    if !engine.status.is_ready() {
                        engine.update(|state| state.touch(Instant::now()));
                    }
                    engine.status.report(RECEIVING, None);
                }
                Signal::Outage(error) => engine.status.report(RECEIVING, Some(&error)),
                Signal::Busy => engine.update(|state| state.touch(Instant::now())),
                // Only the first failure matters.
                Signal::Failed(error) => drop(fail.try_send(error)),
                Signal::MessagesLost { topic, count, cause } => {
                    let origin = &engine.origins[topic];
                    origin.metrics.lost(count);
                    engine.status.report_loss(origin.topic.name(), count, &cause);
                }
                _ => {
                    engine.update(|state| state.sweep(Instant::now()));
                    engine.interruption.notify_waiters();
                }
            }
        });
        if engine.settings.is_broadcast {
            let subscription = Arc::new(Broadcast::open(engine, monitor).await?);
            return Ok(Self { engine: engine.clone(), subscription, failures });
        }
        let mut request = Subscribe::new(
            engine.group.clone(),
            topics.clone(),
            engine.settings.prefetch(),
            monitor,
        );
        request.prefetch_bytes = engine.settings.prefetch_bytes;
        request.concurrency = engine.update(|state| state.appetite());
        request.shutdown_timeout = engine.settings.shutdown_timeout;
        let subscription = within(bus.timeout, bus.shared.adapter.subscribe(request)).await?.into();
        Ok(Self { engine: engine.clone(), subscription, failures })
    }

    async fn run(self, stop: &CancellationToken, alerts: mpsc::Sender<DeadLetter>) -> Ending {
        let Self { engine, subscription, mut failures } = self;
        engine.draining.store(false, Ordering::SeqCst);
        engine.cancelling.store(false, Ordering::SeqCst);
        let mut tasks = JoinSet::new();
        for _ in 0..engine.settings.concurrency {
            tasks.spawn(worker::work(engine.clone()));
        }
        let (shared, reporting) = (engine.clone(), subscription.clone());
        tasks.spawn(async move {
            tokio::join!(
                settlement::report(&shared, &*reporting, alerts),
                keep_time(&shared),
                decoder::decode(&shared),
                type_records::follow(&shared),
            );
        });
        let broken = async {
            tokio::select! {
                biased;
                Some(error) = failures.recv() => error,
                error = keep_leases(&engine, &*subscription) => error,
                error = spiller::spill(&engine, &*subscription) => error,
                Some(Err(cause)) = tasks.join_next() => {
                    Error::new(ErrorKind::Unavailable, format!("a consumer task died: {cause}"))
                }
            }
        };
        let mut broken = Box::pin(broken.fuse());

        let mut ending = tokio::select! {
            biased;
            () = stop.cancelled() => Ending::Stop,
            () = engine.until(Need::QuotaReached) => Ending::Stop,
            error = &mut broken => Ending::Failed(error),
            error = fetch(&engine, &*subscription) => Ending::Failed(error),
            () = hold_runs_out(&engine) => Ending::Renew,
            () = engine.until(Need::HandOver) => {
                let until = engine.update(|state| state.deferrals.away_until());
                Ending::HandOver { until: until.unwrap_or_else(Instant::now) }
            }
        };
        let will_return = matches!(ending, Ending::Renew | Ending::HandOver { .. });
        engine.drain();
        if let Ending::Failed(error) = &ending {
            engine.status.report(RECEIVING, Some(error));
        } else {
            let out_of_time = async {
                if will_return {
                    stop.cancelled().await;
                }
                sleep(engine.settings.shutdown_timeout).await;
            };
            tokio::select! {
                biased;
                () = engine.until(Need::NoneRunning) => {}
                () = out_of_time => {}
                error = &mut broken => if will_return { ending = Ending::Failed(error) },
            }
        }
        engine.cancel_handlers();
        let reported = async {
            let reporting = async {
                engine.until(Need::NoneRunning).await;
                engine.until(Need::AllReported).await;
            };
            // A renewal that is left halfway may hold a lock that the reports need.
            tokio::select! {
                biased;
                () = reporting => {}
                () = (&mut broken).then(|_| pending()) => {}
            }
        };
        if timeout(WIND_DOWN_STEP, reported).await.is_err() {
            tracing::warn!(
                group = engine.group,
                "some results did not reach the broker; those messages will come again"
            );
        }
        drop(broken);
        // Nothing may still use a message once the broker has it back. A handler that blocks its
        // thread cannot be cancelled, though, and must not hold up a stop.
        let out_of_patience = async {
            stop.cancelled().await;
            sleep(BLOCKED_HANDLER_WAIT).await;
        };
        let have_ended = tokio::select! {
            biased;
            () = tasks.shutdown() => true,
            () = out_of_patience => false,
        };
        let unfinished = engine.update(|state| state.to_give_back());
        let closing = async {
            subscription.release(&unfinished).await;
            subscription.close().await;
        };
        if timeout(WIND_DOWN_STEP, closing).await.is_err() {
            tracing::warn!(
                group = engine.group,
                "the broker did not confirm the end of the subscription"
            );
        }
        if have_ended {
            engine.update(|state| state.reset(Instant::now()));
        }
        ending
    }
}

async fn fetch(engine: &Engine, subscription: &dyn Subscription) -> Error {
    loop {
        engine.until(Need::Room).await;
        let Some(demand) = engine.update(|state| state.demand()) else { continue };
        let deliveries = match subscription.receive(demand).await {
            Ok(deliveries) => deliveries,
            Err(error) => return error,
        };
        // They are read together, or a dead letter could seem younger than the next of its key.
        let (wall, now) = (engine.wall_clock(), Instant::now());
        let route = |delivery: Delivery| {
            engine.origins[delivery.topic].metrics.consumed.increment(1);
            engine.route(delivery, now)
        };
        let arrivals: Vec<Arrival> = deliveries.into_iter().map(route).collect();
        if !arrivals.is_empty() {
            engine.update(|state| {
                state.set_clock(now, wall);
                state.touch(now);
                arrivals.into_iter().for_each(|arrival| state.admit(arrival));
            });
        }
        // Quick handlers then run while these are in the processor's cache.
        tokio::task::yield_now().await;
    }
}

/// Tells the state the time, whenever something is due.
async fn keep_time(engine: &Engine) {
    loop {
        match engine.update(|state| state.tick(Instant::now())) {
            Some(alarm) => {
                drop(tokio::time::timeout_at(alarm, engine.until(Need::EarlierAlarm)).await)
            }
            None => engine.until(Need::EarlierAlarm).await,
        }
    }
}

/// Renews leases, and ends when they have run out.
async fn keep_leases(engine: &Engine, subscription: &dyn Subscription) -> Error {
    let Some(lease) = engine.capabilities.lease else { return pending().await };
    let mut expires = Instant::now() + lease;
    let mut last_error = None;
    loop {
        let pause = if last_error.is_some() { lease / 32 } else { lease / 4 };
        sleep_until(expires.min(Instant::now() + pause)).await;
        let asked = Instant::now();
        if asked >= expires {
            let error = last_error
                .unwrap_or_else(|| Error::new(ErrorKind::Timeout, "the process was paused"));
            return error.context("the lease ran out");
        }
        let unfinished = engine.update(|state| state.unfinished());
        last_error = within(expires - asked, subscription.extend(&unfinished)).await.err();
        engine.status.report("renew its lease", last_error.as_ref());
        if last_error.is_none() {
            expires = asked + lease;
        }
    }
}

async fn hold_runs_out(engine: &Engine) {
    let Some(longest) = engine.settings.longest_hold(&engine.capabilities) else {
        return pending().await;
    };
    while engine.update(|state| state.oldest()).is_none_or(|oldest| oldest.elapsed() < longest) {
        sleep(longest / 32).await;
    }
}
