use std::any::{Any, TypeId};
use std::collections::HashMap;
use std::fmt;

use ferrybus_core::DomainEvent;
use futures_util::future::BoxFuture;

use crate::HandlerResult;

/// An `async fn(&Event, &mut C) -> HandlerResult`. It is implemented for every such function.
pub trait DomainHandler<'a, E: 'a, C: 'a>:
    Fn(&'a E, &'a mut C) -> Self::Future + Send + Sync + 'static
{
    /// The function's future, which may borrow both arguments.
    type Future: Future<Output = HandlerResult> + Send + 'a;
}

impl<'a, E: 'a, C: 'a, F, Fut> DomainHandler<'a, E, C> for F
where
    F: Fn(&'a E, &'a mut C) -> Fut + Send + Sync + 'static,
    Fut: Future<Output = HandlerResult> + Send + 'a,
{
    type Future = Fut;
}

type Boxed<E, C> =
    Box<dyn for<'a> Fn(&'a E, &'a mut C) -> BoxFuture<'a, HandlerResult> + Send + Sync>;

/// Runs the handlers of domain events in the caller's own task. `C` is what they share with the
/// caller, such as the connection of an open transaction.
pub struct Dispatcher<C = ()> {
    /// Each entry is a `Boxed<E, C>` for the event type that it is filed under.
    handlers: HashMap<TypeId, Vec<Box<dyn Any + Send + Sync>>>,
    shared: std::marker::PhantomData<fn(&mut C)>,
}

impl<C: 'static> Dispatcher<C> {
    /// A dispatcher with no handlers.
    pub fn new() -> Self {
        Self { handlers: HashMap::new(), shared: std::marker::PhantomData }
    }

    /// Adds a handler. An event type may have several.
    #[must_use]
    pub fn on<E: DomainEvent>(mut self, handler: impl for<'a> DomainHandler<'a, E, C>) -> Self {
        let boxed: Boxed<E, C> = Box::new(move |event, shared| Box::pin(handler(event, shared)));
        self.handlers.entry(TypeId::of::<E>()).or_default().push(Box::new(boxed));
        self
    }

    /// Runs the event's handlers in the order in which they were added, and stops at the first
    /// error. Nothing is retried. Dropping the future cancels the handler that is running.
    pub async fn dispatch<E: DomainEvent>(&self, event: &E, shared: &mut C) -> HandlerResult {
        for handler in self.handlers.get(&TypeId::of::<E>()).map_or(&[][..], Vec::as_slice) {
            if let Some(handler) = handler.downcast_ref::<Boxed<E, C>>() {
                handler(event, shared).await?;
            }
        }
        Ok(())
    }
}

impl<C: 'static> Default for Dispatcher<C> {
    fn default() -> Self {
        Self::new()
    }
}

impl<C> fmt::Debug for Dispatcher<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Dispatcher").field("event_types", &self.handlers.len()).finish()
    }
}
