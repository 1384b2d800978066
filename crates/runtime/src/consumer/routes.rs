//! Which handler gets a message, and how it is called.

use std::fmt;
use std::future::ready;
use std::sync::Arc;

use bytes::Bytes;
use ferrybus_core::adapter::{errors, stable_hash};
use ferrybus_core::{
    Codec, Error, ErrorKind, FailureKind, IntegrationEvent, Message, Result, Topic, envelope,
};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use super::settings::Batching;
use crate::handled_types::{ANY_TYPE, TypeKey};
use crate::middleware::{Messages, Request, Response};
use crate::{Batch, BatchResult, Context, HandlerError, HandlerResult, Incoming};

pub(super) type Call = BoxFuture<'static, Result<Response, HandlerError>>;
type Decode<E> = fn(&Incoming) -> Result<E, HandlerError>;

pub(super) struct Route {
    pub batching: Option<Batching>,
    call: Box<dyn Fn(Request) -> Call + Send + Sync>,
}

impl Route {
    pub fn single<E: 'static, S, Fut, R>(
        state: Arc<S>,
        decode: Decode<E>,
        handler: impl FnOnce(E, Context<S>) -> Fut + Clone + Send + Sync + 'static,
    ) -> Self
    where
        S: Send + Sync + 'static,
        Fut: Future<Output = Result<(), R>> + Send + 'static,
        R: Into<HandlerError>,
    {
        let call = move |request: Request| -> Call {
            let incoming = match request.messages {
                Messages::One(incoming) => incoming,
                Messages::Many(_) => unreachable!("only a batch handler is given several messages"),
            };
            match decode(&incoming) {
                Ok(event) => {
                    let handling = handler.clone()(event, Context::new(state.clone(), incoming));
                    Box::pin(handling.map(|it| it.map(|()| Response::default()).map_err(R::into)))
                }
                Err(error) => Box::pin(ready(Err(error))),
            }
        };
        Self { batching: None, call: Box::new(call) }
    }

    pub fn batch<E: 'static, S, Fut, R>(
        state: Arc<S>,
        decode: Decode<E>,
        batching: Batching,
        handler: impl FnOnce(Batch<E, S>) -> Fut + Clone + Send + Sync + 'static,
    ) -> Self
    where
        S: Send + Sync + 'static,
        Fut: Future<Output = Result<Vec<HandlerResult>, R>> + Send + 'static,
        R: Into<HandlerError>,
    {
        let call = move |request: Request| -> Call {
            let mut items = Vec::with_capacity(request.messages().len());
            let admit = |incoming: &Incoming| {
                decode(incoming)
                    .map(|event| items.push((event, Context::new(state.clone(), incoming.clone()))))
            };
            let mut results: Vec<HandlerResult> = request.messages().iter().map(admit).collect();
            let count = items.len();
            let handling =
                (count > 0).then(|| handler.clone()(Batch { state: state.clone(), items }));
            Box::pin(async move {
                if let Some(handling) = handling {
                    let handled = one_each(handling.await.map_err(R::into), count);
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
    Unrouted(Box<Unrouted>),
}

/// A message that no handler of this instance takes.
pub(super) struct Unrouted {
    /// The hash of its type, if it has one.
    pub name: Option<u64>,
    why: Why,
}

enum Why {
    NoType,
    Unreadable(Error),
    UnknownType(String),
    UnknownVersion { name: String, version: String },
}

impl Unrouted {
    fn to(name: Option<&str>, why: Why) -> Destination {
        let name = name.map(|name| stable_hash(name.as_bytes()));
        Destination::Unrouted(Box::new(Self { name, why }))
    }

    /// Whether it should be left to an instance that handles its type in this version. If this one
    /// does not know the type at all, that other instance is the judge of its version.
    pub fn could_go_to(&self, handled: u32) -> bool {
        match &self.why {
            Why::UnknownVersion { version, .. } => version.parse() == Ok(handled),
            _ => true,
        }
    }

    pub fn may_be_skipped(&self) -> bool {
        matches!(self.why, Why::UnknownType(_))
    }

    pub fn kind(&self) -> FailureKind {
        match self.why {
            Why::NoType | Why::Unreadable(_) => FailureKind::Undecodable,
            Why::UnknownType(_) | Why::UnknownVersion { .. } => FailureKind::Unhandled,
        }
    }
}

impl fmt::Display for Unrouted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.why {
            Why::NoType => f.write_str("the message has no event type"),
            Why::Unreadable(error) => error.fmt(f),
            Why::UnknownType(name) => write!(f, "no handler for `{name}`"),
            Why::UnknownVersion { name, version } => {
                write!(f, "no handler for version {version} of `{name}`")
            }
        }
    }
}

/// The event type and version that a handler takes. `None` takes whatever no other handler does.
pub(super) type Accepts = Option<(&'static str, u32)>;

#[derive(Default)]
pub(super) struct Routes {
    pub topics: Vec<Topic>,
    /// For each topic, its routes, sorted by what they accept.
    tables: Vec<Vec<(Accepts, usize)>>,
    pub routes: Vec<Route>,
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

    /// What a topic's handlers take. A raw handler takes any type.
    pub fn handled_types(&self, topic: usize, with_raw: bool) -> Vec<TypeKey> {
        let accepted = self.tables[topic].iter().map(|(accepts, _)| *accepts);
        let types = accepted.filter_map(|accepts| accepts.or(with_raw.then_some((ANY_TYPE, 0))));
        types.map(|(name, version)| TypeKey::new(name, version)).collect()
    }

    pub fn call(&self, request: Request) -> Call {
        (self.routes[request.route].call)(request)
    }

    /// Finds the handler, and returns the binary-mode form of a structured CloudEvent.
    pub fn find(&self, topic: usize, message: &Message) -> (Destination, Option<Box<Message>>) {
        let table = &self.tables[topic];
        let (found, unwrapped) = match envelope::unwrap_structured(message) {
            Ok(unwrapped) => (
                self.find_typed(table, unwrapped.as_ref().unwrap_or(message)),
                unwrapped.map(Box::new),
            ),
            Err(error) => (Unrouted::to(None, Why::Unreadable(error)), None),
        };
        match (found, table.first()) {
            (Destination::Unrouted(_), Some((None, raw))) => (Destination::Route(*raw), unwrapped),
            (found, _) => (found, unwrapped),
        }
    }

    fn find_typed(&self, table: &[(Accepts, usize)], message: &Message) -> Destination {
        if let [(None, raw)] = table {
            return Destination::Route(*raw);
        }
        let Some(name) = message.event_type() else {
            return Unrouted::to(None, Why::NoType);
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
        let why = match version.filter(|_| is_handled_type) {
            Some(version) => Why::UnknownVersion { name: name.into(), version: version.into() },
            None => Why::UnknownType(name.into()),
        };
        Unrouted::to(Some(name), why)
    }
}
