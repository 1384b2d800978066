//! The tasks that run handlers.

use std::any::Any;
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use ferrybus_core::FailureKind;
use ferrybus_core::adapter::LeaseState;
use futures_util::FutureExt;
use tokio::task::coop;
use tokio::time::Instant;
use tower::{Service, ServiceExt};
use tracing::{Instrument, Span};

use super::engine::Engine;
use super::routes::one_each;
use super::span::process_span;
use super::state::{Cause, Failure, Job, Need, Outcome};
use crate::handler::CURRENT;
use crate::middleware::{Messages, Next, Request, Response};
use crate::support::panic_text;
use crate::telemetry::record_failure;
use crate::{HandlerError, HandlerResult, Incoming};

/// A worker whose handlers take less than this works alone: others would only fight it for the state.
/// It calls for help as soon as a handler waits, or has taken longer.
const BRIEF: Duration = Duration::from_micros(10);

/// `None` if the call was interrupted.
type Called<T = Response> = Option<Result<T, HandlerError>>;

pub(super) async fn work(engine: Arc<Engine>) {
    let mut job = Job::default();
    let mut outcomes = Vec::new();
    let mut finished = Vec::new();
    loop {
        engine.until(Need::Job).await;
        let (mut wants_help, mut started) =
            (engine.wants_help.load(Ordering::Relaxed), Instant::now());
        let mut has_job = engine.update_and_wake(wants_help, |state| state.take(&mut job, started));
        while has_job {
            let span = process_span(engine.bus.capabilities().system, &job.messages);
            let called = match &engine.layered {
                None => call(&engine, &job, None, &span, wants_help).await,
                Some(service) => match make_ready(&engine, &job, service, wants_help).await {
                    Some(Ok(service)) => {
                        started = Instant::now();
                        call(&engine, &job, Some(service), &span, wants_help).await
                    }
                    other => other.and_then(Result::err).map(Err),
                },
            };
            let now = Instant::now();
            judge(&engine, &job, called, now - started, &span, &mut outcomes);
            drop(span);
            // These are the last references, so the messages are freed outside the state's lock.
            std::mem::swap(&mut finished, &mut job.messages);
            wants_help = now - started > BRIEF;
            engine.wants_help.store(wants_help, Ordering::Relaxed);
            has_job = engine.update_and_wake(wants_help, |state| {
                state.finish(&mut job, &mut outcomes, now);
                state.take(&mut job, now)
            });
            finished.clear();
            let will_yield = !coop::has_budget_remaining();
            coop::consume_budget().await;
            started = if will_yield { Instant::now() } else { now };
        }
    }
}

/// Waits for the middleware, for as long as that takes. No handler has begun, so nothing is worth
/// holding up a stop, a pause or a rebalance for.
async fn make_ready(engine: &Engine, job: &Job, service: &Next, has_help: bool) -> Called<Next> {
    let readying = AssertUnwindSafe(service.clone().ready_oneshot()).catch_unwind();
    let is_unwanted = || {
        let is_leaving = |incoming: &Incoming| incoming.received.lease.state() != LeaseState::Held;
        engine.draining.load(Ordering::SeqCst)
            || engine.paused.load(Ordering::SeqCst)
            || job.messages.iter().any(is_leaving)
    };
    let waiting = async {
        call_for_help(engine, has_help);
        interrupted(engine, is_unwanted).await;
    };
    tokio::select! {
        biased;
        ready = readying => (!is_unwanted()).then(|| match ready {
            Ok(ready) => ready.map_err(HandlerError::from),
            Err(panic) => Err(panicked(&*panic)),
        }),
        () = waiting => None,
    }
}

fn call_for_help(engine: &Engine, has_help: bool) {
    if !has_help {
        engine.update(|_| ());
    }
}

/// `service` is the middleware, which is ready.
async fn call(
    engine: &Engine,
    job: &Job,
    service: Option<Next>,
    span: &Span,
    has_help: bool,
) -> Called {
    let (current, messages) = match engine.routes.routes[job.route].batching {
        None => (Some(job.messages[0].clone()), Messages::One(job.messages[0].clone())),
        Some(_) => (None, Messages::Many(job.messages.clone())),
    };
    let request = Request { route: job.route, messages };
    let handling = async {
        match service {
            None => engine.routes.call(request).await,
            Some(mut service) => Ok(service.call(request).await?),
        }
    };
    let handling =
        CURRENT.scope(current, AssertUnwindSafe(handling).catch_unwind()).instrument(span.clone());
    let limit = engine.settings.handler_timeout;
    let waiting = async {
        call_for_help(engine, has_help);
        tokio::time::sleep(limit).await;
    };
    let is_cancelled = || {
        let is_lost = |incoming: &Incoming| incoming.received.lease.state() == LeaseState::Lost;
        engine.cancelling.load(Ordering::SeqCst) || job.messages.iter().any(is_lost)
    };
    // The handler is polled first, so one that never waits costs no timer and no listener.
    tokio::select! {
        biased;
        result = handling => Some(result.unwrap_or_else(|panic| Err(panicked(&*panic)))),
        () = waiting => {
            Some(Err(HandlerError::of_kind(FailureKind::Timeout, format!("the handler timed out after {limit:?}"))))
        }
        () = interrupted(engine, is_cancelled) => None,
    }
}

async fn interrupted(engine: &Engine, is_interrupted: impl Fn() -> bool) {
    loop {
        let notified = pin!(engine.interruption.notified());
        if is_interrupted() {
            return;
        }
        notified.await;
    }
}

fn panicked(panic: &(dyn Any + Send)) -> HandlerError {
    HandlerError::of_kind(
        FailureKind::Panic,
        format!("the handler panicked: {}", panic_text(panic)),
    )
}

/// Turns a call's result into an outcome for each message.
fn judge(
    engine: &Engine,
    job: &Job,
    called: Called,
    ran_for: Duration,
    span: &Span,
    outcomes: &mut Vec<Outcome>,
) {
    let Some(result) = called else {
        return outcomes.extend(job.messages.iter().map(|_| Outcome::Interrupted));
    };
    let failure = result.as_ref().err().map(HandlerError::kind);
    job.messages[0].received.origin.metrics.processed(ran_for, failure);
    let outcome = |(incoming, result): (&Incoming, HandlerResult)| {
        let Err(error) = result else { return Outcome::Done };
        let (kind, reason) = (error.kind(), error.to_string());
        let retry_in = error.next_delay(&engine.settings.retry, incoming.attempt);
        let cause = match error.may_be_an_outage() {
            _ if error.is_unavailable() => Cause::Dependency,
            true => Cause::Either,
            false => Cause::Message,
        };
        record_failure(span, kind.as_str());
        let (id, shown) = (incoming.message().id(), &reason[..reason.floor_char_boundary(500)]);
        match (cause, retry_in) {
            (Cause::Dependency | Cause::Either, _) if job.is_probe => {
                tracing::debug!(parent: span, id, reason = shown, "a probe failed");
            }
            (Cause::Dependency, _) => {
                incoming.received.origin.metrics.retries.increment(1);
                tracing::warn!(parent: span, id, reason = shown, "a dependency is unavailable; the message will be retried");
            }
            (_, Some(delay)) => {
                incoming.received.origin.metrics.retries.increment(1);
                let attempt = incoming.attempt;
                tracing::warn!(parent: span, id, attempt, reason = shown, ?delay, "attempt failed; it will be retried");
            }
            (_, None) => {}
        }
        Outcome::Failed(Failure { kind, cause, reason, ran_for, at: engine.wall_clock(), retry_in })
    };
    match result.map(|response| response.each).transpose() {
        None => outcomes.extend(job.messages.iter().map(|_| Outcome::Done)),
        Some(results) => outcomes
            .extend(job.messages.iter().zip(one_each(results, job.messages.len())).map(outcome)),
    }
}
