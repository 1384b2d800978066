use async_trait::async_trait;

use crate::{DeadLetter, Message, Result};

/// What becomes of one dead letter.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Resolution {
    /// The dead letter's id.
    pub id: String,
    /// What to deliver to the failed group, with fresh attempts. `None` discards the dead letter.
    pub replay: Option<Message>,
}

impl Resolution {
    /// Replays this message in the dead letter's place.
    pub fn replay(id: &str, message: Message) -> Self {
        Self { id: id.to_owned(), replay: Some(message) }
    }

    /// Discards the dead letter.
    pub fn discard(id: &str) -> Self {
        Self { id: id.to_owned(), replay: None }
    }
}

/// One pass over the dead letters that a group had when the scan began, oldest first.
///
/// Reading changes nothing. A scan whose future was dropped is not used again.
#[async_trait]
pub trait DeadLetterScan: Send {
    /// Reads up to `max` more. An empty page is the end.
    async fn next_page(&mut self, max: usize) -> Result<Vec<DeadLetter>>;

    /// Claims dead letters from the latest page, replays them in order, and removes each once its
    /// replay is stored. One that someone else took fails with [`super::errors::taken`].
    async fn resolve(&mut self, batch: &[Resolution]) -> Vec<Result<()>>;

    /// Ends the scan, so that the next one sees all that is left.
    async fn close(&mut self) {}
}
