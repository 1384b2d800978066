use std::sync::Arc;

use super::{Context, HandlerError, HandlerResult};

/// What a batch handler returns: a result for each event, in the batch's order. An error for
/// the whole batch counts as that error for each.
pub type BatchResult = Result<Vec<HandlerResult>, HandlerError>;

/// The events of one call to a batch handler. It is never empty. On an ordered topic, it holds at
/// most one event of each key.
#[derive(Debug)]
pub struct Batch<E, S = ()> {
    pub(crate) state: Arc<S>,
    pub(crate) items: Vec<(E, Context<S>)>,
}

impl<E, S> Batch<E, S> {
    /// What was given to [`Consumer::state`](crate::Consumer::state).
    pub fn state(&self) -> &S {
        &self.state
    }

    /// The events.
    pub fn events(&self) -> impl ExactSizeIterator<Item = &E> {
        self.items.iter().map(|(event, _)| event)
    }

    /// The events, each with its context.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&E, &Context<S>)> {
        self.items.iter().map(|(event, cx)| (event, cx))
    }

    /// The result that says that every event succeeded.
    pub fn all_ok(&self) -> BatchResult {
        Ok(vec![Ok(()); self.items.len()])
    }
}

impl<E, S> IntoIterator for Batch<E, S> {
    type Item = (E, Context<S>);
    type IntoIter = std::vec::IntoIter<Self::Item>;

    fn into_iter(self) -> Self::IntoIter {
        self.items.into_iter()
    }
}
