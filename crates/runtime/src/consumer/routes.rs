//! Which handler gets a message, and how it is called.

use std::future::ready;
use std::sync::Arc;

use bytes::Bytes;
use ferrybus_core::adapter::errors;
use ferrybus_core::{
    Codec, Error, ErrorKind, FailureKind, IntegrationEvent, Message, Result, Topic, envelope,
};
use futures_util::future::BoxFuture;

use super::ready::Batching;
use crate::middleware::{Messages, Request, Response};
use crate::{Batch, BatchResult, Context, HandlerError, HandlerResult, Incoming};

/// What a group does with an event whose type it has no handler for.
///
/// Under either policy, a message with no type, or an unknown version of a handled type, is
/// dead-lettered: it may well have been meant for this group.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Unhandled {
    /// Acknowledge it, and count it in `ferrybus.skipped`. A topic can then gain new events freely.
    #[default]
    Skip,
    /// Dead-letter it.
    DeadLetter,
}

pub(super) type Call = BoxFuture<'static, Result<Response, HandlerError>>;
type Decode<E> = fn(&Incoming) -> Result<E, HandlerError>;

pub(super) struct Route {
    pub batching: Option<Batching>,
    call: Box<dyn Fn(Request) -> Call + Send + Sync>,
}

impl Route {
    pub fn single<E: 'static, S, F, Fut>(state: Arc<S>, decode: Decode<E>, handler: F) -> Self
    where
        S: Send + Sync + 'static,
        F: Fn(E, Context<S>) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = HandlerResult> + Send + 'static,
    {
        let call = move |request: Request| -> Call {
            let incoming = match request.messages {
                Messages::One(incoming) => incoming,
                Messages::Many(_) => unreachable!("only a batch handler is given several messages"),
            };
            match decode(&incoming) {
                Ok(event) => {
                    let handling = handler(event, Context::new(state.clone(), incoming));
                    Box::pin(futures_util::TryFutureExt::map_ok(handling, |()| Response::default()))
                }
                Err(error) => Box::pin(ready(Err(error))),
            }
        };
        Self { batching: None, call: Box::new(call) }
    }

    pub fn batch<E: 'static, S, F, Fut>(
        state: Arc<S>,
        decode: Decode<E>,
        batching: Batching,
        handler: F,
    ) -> Self
    where
        S: Send + Sync + 'static,
        F: Fn(Batch<E, S>) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = BatchResult> + Send + 'static,
    {
        let call = move |request: Request| -> Call {
            let mut items = Vec::with_capacity(request.messages().len());
            let admit = |incoming: &Incoming| {
                decode(incoming)
                    .map(|event| items.push((event, Context::new(state.clone(), incoming.clone()))))
            };
            let mut results: Vec<HandlerResult> = request.messages().iter().map(admit).collect();
            let count = items.len();
            let handling = (count > 0).then(|| handler(Batch { state: state.clone(), items }));
            Box::pin(async move {
                if let Some(handling) = handling {
                    let handled = one_each(handling.await, count);
                    for (decoded, result) in
                        results.iter_mut().filter(|result| result.is_ok()).zip(handled)
                    {
                        *decoded = result;
                    }
                }
                Ok(Response { each: Some(results) })
            })
        };
        Self { batching: Some(batching), call: Box::new(call) }
    }
}

/// Spreads a batch's result over its `count` messages.
pub(super) fn one_each(result: BatchResult, count: usize) -> Vec<HandlerResult> {
    let error = match result {
        Ok(results) if results.len() == count => return results,
        Ok(results) => {
            format!("the batch handler gave {} results for {count} messages", results.len()).into()
        }
        Err(error) => error,
    };
    vec![Err(error); count]
}

pub(super) fn decode_event<E: IntegrationEvent>(incoming: &Incoming) -> Result<E, HandlerError> {
    E::Codec::decode(incoming.message().payload().unwrap_or(&Bytes::new())).map_err(|cause| {
        HandlerError::of_kind(
            FailureKind::Undecodable,
            format!("cannot decode `{}`: {cause}", E::NAME),
        )
    })
}

pub(super) fn decode_raw(incoming: &Incoming) -> Result<Message, HandlerError> {
    Ok(incoming.received.original.clone())
}

/// Where a message goes.
pub(super) enum Destination {
    Route(usize),
    Skip,
    Reject(HandlerError),
}

/// The event type and version that a handler takes. `None` takes whatever no other handler does.
pub(super) type Accepts = Option<(&'static str, u32)>;

#[derive(Default)]
pub(super) struct Routes {
    pub topics: Vec<Topic>,
    /// For each topic, its routes, sorted by what they accept.
    tables: Vec<Vec<(Accepts, usize)>>,
    pub routes: Vec<Route>,
    pub unhandled: Unhandled,
}

impl Routes {
    pub fn add(&mut self, topic: &Topic, accepts: Accepts, route: Route) -> Result<()> {
        let index =
            self.topics.iter().position(|known| known.name() == topic.name()).unwrap_or_else(
                || {
                    self.topics.push(topic.clone());
                    self.tables.push(Vec::new());
                    self.topics.len() - 1
                },
            );
        if self.topics[index].is_ordered() != topic.is_ordered() {
            return Err(errors::order_mismatch(topic));
        }
        let Err(place) = self.tables[index].binary_search_by_key(&accepts, |entry| entry.0) else {
            let what = accepts.map_or("raw messages".to_owned(), |(name, version)| {
                format!("`{name}` version {version}")
            });
            return Err(Error::new(
                ErrorKind::Config,
                format!("there are two handlers for {what} on topic `{topic}`"),
            ));
        };
        self.tables[index].insert(place, (accepts, self.routes.len()));
        self.routes.push(route);
        Ok(())
    }

    pub fn call(&self, request: Request) -> Call {
        (self.routes[request.route].call)(request)
    }

    /// Finds the handler, and gives the binary-mode form of a structured CloudEvent.
    pub fn find(&self, topic: usize, message: &Message) -> (Destination, Option<Box<Message>>) {
        let table = &self.tables[topic];
        let (found, unwrapped) = match envelope::unwrap_structured(message) {
            Ok(unwrapped) => (
                self.find_typed(table, unwrapped.as_ref().unwrap_or(message)),
                unwrapped.map(Box::new),
            ),
            Err(error) => {
                (Destination::Reject(HandlerError::of_kind(FailureKind::Undecodable, error)), None)
            }
        };
        match (found, table.first()) {
            (Destination::Skip | Destination::Reject(_), Some((None, raw))) => {
                (Destination::Route(*raw), unwrapped)
            }
            (found, _) => (found, unwrapped),
        }
    }

    fn find_typed(&self, table: &[(Accepts, usize)], message: &Message) -> Destination {
        if let [(None, raw)] = table {
            return Destination::Route(*raw);
        }
        let reject =
            |kind, reason: String| Destination::Reject(HandlerError::of_kind(kind, reason));
        let Some(name) = message.event_type() else {
            return reject(FailureKind::Undecodable, "the message has no event type".to_owned());
        };
        // A message with no version is taken to be of the lowest one that is handled.
        let version = message.headers().get_str(envelope::VERSION);
        let mut is_handled_type = false;
        for (accepts, route) in table {
            if let Some((_, handled)) = accepts.filter(|accepts| accepts.0 == name) {
                if version.is_none_or(|version| version.parse() == Ok(handled)) {
                    return Destination::Route(*route);
                }
                is_handled_type = true;
            }
        }
        match (version, self.unhandled) {
            (Some(version), _) if is_handled_type => reject(
                FailureKind::Unhandled,
                format!("no handler for version {version} of `{name}`"),
            ),
            (_, Unhandled::Skip) => Destination::Skip,
            (_, Unhandled::DeadLetter) => {
                reject(FailureKind::Unhandled, format!("no handler for `{name}`"))
            }
        }
    }
}
