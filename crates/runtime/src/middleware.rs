//! The types that a `tower` layer around handlers sees. See [`Consumer::layer`](crate::Consumer::layer).
//!
//! A handler's failure is the service's error: [`HandlerError::from`](crate::HandlerError) reads
//! it, and [`into_boxed`](crate::HandlerError::into_boxed) makes one. Any other error is retried.
//!
//! A layer passes typed data to handlers as an extension of each message:
//!
//! ```
//! use ferrybus::middleware::Request;
//! use ferrybus::{Consumer, Context, HandlerResult, Message, Topic};
//! use tower::util::MapRequestLayer;
//!
//! struct Tenant(String);
//!
//! fn find_tenants(mut request: Request) -> Request {
//!     for incoming in request.messages_mut() {
//!         let name = incoming.message().headers().get_str("tenant").unwrap_or("public");
//!         incoming.insert_extension(Tenant(name.to_owned()));
//!     }
//!     request
//! }
//!
//! async fn handle(_: Message, cx: Context) -> HandlerResult {
//!     let Tenant(name) = cx.extension().ok_or("no tenant")?;
//!     println!("for {name}");
//!     Ok(())
//! }
//!
//! fn add(consumer: Consumer) -> Consumer {
//!     consumer.layer(MapRequestLayer::new(find_tenants)).on_raw(&Topic::unordered("jobs"), handle)
//! }
//! ```

use std::pin::Pin;
use std::task::{Context, Poll};

use ferrybus_core::BoxError;
use tower::Service;
use tower::util::BoxCloneSyncService;

use crate::{HandlerResult, Incoming};

/// The service that a layer wraps: the handlers, inside any layers that were added later.
#[derive(Clone, Debug)]
pub struct Next(BoxCloneSyncService<Request, Response, BoxError>);

impl Next {
    pub(crate) fn new<S>(service: S) -> Self
    where
        S: Service<Request, Response = Response, Error = BoxError> + Clone + Send + Sync + 'static,
        S::Future: Send + 'static,
    {
        Self(BoxCloneSyncService::new(service))
    }
}

impl Service<Request> for Next {
    type Response = Response;
    type Error = BoxError;
    type Future = Pin<Box<dyn Future<Output = Result<Response, BoxError>> + Send>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.0.poll_ready(cx)
    }

    fn call(&mut self, request: Request) -> Self::Future {
        self.0.call(request)
    }
}

/// One call to a handler.
#[derive(Clone, Debug)]
pub struct Request {
    pub(crate) route: usize,
    pub(crate) messages: Messages,
}

/// Most calls have one message, and need no allocation for it.
#[derive(Clone, Debug)]
pub(crate) enum Messages {
    One(Incoming),
    Many(Vec<Incoming>),
}

impl Request {
    /// The messages of this call: one, unless it is to a batch handler.
    pub fn messages(&self) -> &[Incoming] {
        match &self.messages {
            Messages::One(message) => std::slice::from_ref(message),
            Messages::Many(messages) => messages,
        }
    }

    /// The messages of this call, to [attach values](Incoming::insert_extension) to.
    pub fn messages_mut(&mut self) -> &mut [Incoming] {
        match &mut self.messages {
            Messages::One(message) => std::slice::from_mut(message),
            Messages::Many(messages) => messages,
        }
    }
}

/// The result of a call that did not fail as a whole. The default says that every message succeeded.
#[derive(Clone, Debug, Default)]
pub struct Response {
    pub(crate) each: Option<Vec<HandlerResult>>,
}

impl Response {
    /// A batch handler's result for each message.
    pub fn batch_results(&self) -> Option<&[HandlerResult]> {
        self.each.as_deref()
    }
}
