//! The responder's side of a request.

use std::time::Duration;

use ferrybus_core::envelope::{DEADLINE, set_in_order};
use ferrybus_core::{DeadLetter, Message, Result, Topic};
use tokio::time::Instant;

use super::contract::Request;
use super::wire;
use crate::outgoing::Outgoing;
use crate::publish::check_message;
use crate::support::{Backoff, within};
use crate::telemetry::{in_current_trace, stamp};
use crate::{Bus, Context, HandlerError, HandlerResult, codecs};

/// How long the caller goes on waiting, up to the bus's timeout. `None` if it has given up.
fn time_left(bus: &Bus, request: &Message) -> Option<Duration> {
    let Some(deadline) = request.deadline() else { return Some(bus.timeout) };
    deadline.duration_since(bus.shared.adapter.now()).ok().map(|left| left.min(bus.timeout))
}

fn address<'a>(bus: &Bus, request: &'a Message) -> Option<&'a str> {
    request.headers().get_str(wire::headers(&*bus.shared.adapter).address)
}

fn check_address(bus: &Bus, address: &str) -> Result<()> {
    match bus.shared.adapter.direct_replies() {
        Some(direct) => direct.check_address(address),
        None => wire::topic_at(address).map(drop),
    }
}

pub(crate) async fn respond<Q, S, Fut, R>(
    handler: impl FnOnce(Q, Context<S>) -> Fut,
    request: Q,
    cx: Context<S>,
) -> HandlerResult
where
    Q: Request,
    Fut: Future<Output = Result<Result<Q::Reply, Q::Error>, R>>,
    R: Into<HandlerError>,
{
    let (bus, message, began) = (cx.bus(), cx.message(), Instant::now());
    let Some(address) = address(bus, message) else {
        let text =
            "the request has no address for its reply; send it with `request`, not `publish`";
        return Err(HandlerError::permanent(text));
    };
    check_address(bus, address).map_err(HandlerError::permanent)?;
    if message.deadline().is_none() && message.headers().get(DEADLINE).is_some() {
        return Err(HandlerError::permanent("the request's deadline is no time in RFC 3339"));
    } else if time_left(bus, message).is_none() {
        cx.incoming().received.origin.metrics.expired();
        tracing::warn!(id = message.id(), "a request is past its deadline, and is dropped");
        return Ok(());
    }
    let reply = match handler(request, cx.clone()).await.map_err(R::into)? {
        Ok(reply) => wire::reply(wire::REPLY, &reply),
        Err(error) => wire::reply(wire::REFUSAL, &error),
    };
    // It ends before the handler's timeout, at which the request would be handled again.
    let limit = cx.handler_timeout().saturating_sub(began.elapsed()) / 10 * 9;
    match within(limit, async { send(bus, cx.topic(), message, reply?).await }).await {
        Ok(()) => Ok(()),
        // Another attempt would repeat the handler's effects for a caller that has given up.
        Err(error) if error.is_temporary() => {
            tracing::warn!(id = message.id(), %error, "a request was handled, and its reply was lost");
            Ok(())
        }
        Err(error) => Err(HandlerError::permanent(
            error.context("it was handled, but the reply cannot be sent"),
        )),
    }
}

/// Spares the caller of a dead-lettered request the wait for its timeout.
pub(crate) async fn report_failure(bus: &Bus, topic: &Topic, letter: &DeadLetter) {
    let reporting = async {
        let reply = wire::reply(wire::FAILURE, &letter.failure().kind().as_str())?;
        send(bus, topic, letter.message(), reply).await
    };
    if let Err(error) = reporting.await {
        tracing::warn!(id = letter.message_id(), %error, "cannot tell a caller that its request failed");
    }
}

/// A reply passes the bus's hooks and codecs as a message of its request's topic.
async fn send(bus: &Bus, topic: &Topic, request: &Message, reply: Message) -> Result<()> {
    let Some((address, limit)) = address(bus, request).zip(time_left(bus, request)) else {
        return Ok(());
    };
    check_address(bus, address)?;
    let (adapter, mut reply) = (&*bus.shared.adapter, in_current_trace(reply).caused_by(request));
    Outgoing::pass_through(&bus.hooks, topic, &mut reply, Some(request));
    stamp(Some(bus.capabilities().system), topic, &mut reply, &bus.source);
    if !bus.codecs.is_empty() {
        reply =
            codecs::encode(&bus.codecs, &codecs::at_broker(adapter, topic), reply, limit).await?;
    }
    let correlation = wire::headers(adapter).correlation;
    // Spring and others answer a request that has no correlation id with its message id.
    if let Some(id) = request.headers().get(correlation).or(request.id().map(str::as_bytes)) {
        set_in_order(reply.headers_mut(), correlation, id);
    }
    let Some(direct) = adapter.direct_replies() else {
        let publisher = &bus.shared.publisher;
        return within(
            limit,
            publisher.enqueue(&wire::topic_at(address)?, reply, None, bus.timeout),
        )
        .await;
    };
    check_message(&reply, bus.capabilities())?;
    let sending = async {
        let mut backoff = Backoff::default();
        loop {
            match direct.send(address, &reply).await {
                Err(error) if error.is_temporary() => backoff.wait().await,
                result => return result,
            }
        }
    };
    within(limit, sending).await
}
