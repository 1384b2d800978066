//! A queue that lends its messages for a time.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use ferrybus_core::adapter::{async_trait, stable_hash};
use ferrybus_core::{DeadLetter, Message, Result};
use futures_util::future::BoxFuture;
use futures_util::{StreamExt, stream};

const PARALLEL_REQUESTS: usize = 32;

/// A message, and what ferrybus stores beside it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Envelope {
    /// The message.
    pub message: Message,
    /// The failure record of a retry or a dead letter, in JSON.
    pub failure: Option<String>,
    /// When a retry may be delivered, in milliseconds since 1970.
    pub wait_until: Option<u64>,
    /// A dead letter's id.
    pub dead_letter: Option<String>,
    /// The one group that a replay is for.
    pub target: Option<String>,
    /// How long after it is stored the broker may drop it. It is not read back.
    pub life: Option<Duration>,
}

impl From<Message> for Envelope {
    fn from(message: Message) -> Self {
        Self { message, ..Self::default() }
    }
}

impl From<&DeadLetter> for Envelope {
    fn from(letter: &DeadLetter) -> Self {
        let (failure, dead_letter) =
            (Some(letter.failure().to_json()), Some(letter.id().to_owned()));
        Self { failure, dead_letter, ..letter.message().clone().into() }
    }
}

/// An envelope on loan.
#[derive(Debug)]
pub struct ReceivedMessage {
    /// The envelope.
    pub envelope: Envelope,
    /// Names this loan.
    pub handle: String,
    /// The broker's own id, which is the same in every loan. It is empty if there is none.
    pub id: String,
    /// When the broker stored it.
    pub stored_at: SystemTime,
    /// How often it was lent before, where the broker counts that.
    pub redeliveries: u32,
    /// The queue that the broker moved it from, as a dead letter.
    pub origin: Option<String>,
    /// The types of the attributes that are not plain text.
    pub types: BTreeMap<String, String>,
}

/// Where envelopes can be sent. Every call ends by itself, even on a silent network. A batch may have
/// any length.
#[async_trait]
pub trait QueueSender: Send + Sync + 'static {
    /// Stores envelopes durably, in any order. It may hide one until some time before `wait_until`.
    async fn put(&self, envelopes: &[Envelope]) -> Vec<Result<()>>;
}

/// Where they can also be borrowed.
#[async_trait]
pub trait Queue: QueueSender {
    /// How many fetches may overlap. It is 1 if a key's messages can come in different fetches.
    fn most_fetches(&self) -> usize {
        32
    }

    /// The most messages that one `fetch` can give.
    fn fetch_limit(&self) -> usize;

    /// How long an idle consumer's fetch waits, if it must be so long that a stop has to abandon it.
    fn long_poll(&self) -> Option<Duration> {
        None
    }

    /// How many fetches in a row must find nothing before the queue counts as empty.
    fn misses_when_empty(&self) -> u32 {
        1
    }

    /// How long it keeps a message.
    async fn retention(&self) -> Result<Option<Duration>>;

    /// Why it may hold more than the `seen` that a scan has borrowed.
    async fn unseen(&self, seen: usize) -> Option<String>;

    /// Borrows up to `max` messages for `lease`. If there are none, it waits for about `wait`.
    /// A `Conflict` says that every loan has ended.
    async fn fetch(
        &self,
        max: usize,
        lease: Duration,
        wait: Duration,
    ) -> Result<Vec<ReceivedMessage>>;

    /// Makes loans end this long from now. One that has already ended gives a `Conflict`.
    async fn set_visibility(&self, handles: &[String], lease: Duration) -> Vec<Result<()>>;

    /// Deletes borrowed messages. A loan that has already ended gives a `Conflict`.
    async fn delete(&self, handles: &[String]) -> Vec<Result<()>>;

    /// Gives back what it has fetched ahead. It is called when a consumer or a scan has ended.
    async fn close(&self) {}
}

/// Makes a request for each chunk, many at a time. Gives a result for each entry, in order.
pub async fn in_chunks<'a, T: Sync + 'a>(
    chunks: impl Iterator<Item = &'a [T]>,
    request: impl Fn(&'a [T]) -> BoxFuture<'a, Result<Vec<Result<()>>>>,
) -> Vec<Result<()>> {
    let mut requests: Vec<BoxFuture<'a, Vec<Result<()>>>> = Vec::new();
    for chunk in chunks {
        let asking = request(chunk);
        requests.push(Box::pin(async move {
            asking.await.unwrap_or_else(|error| vec![Err(error); chunk.len()])
        }));
    }
    stream::iter(requests).buffered(PARALLEL_REQUESTS).concat().await
}

/// The broker's ordering key for a message: its own key if that is 1 to 128 visible ASCII
/// characters, and else a hash of it.
pub fn native_key(message: &Message) -> Cow<'_, str> {
    let key = message.key().map_or(&[][..], |key| key);
    if (1..=128).contains(&key.len()) && key.iter().all(u8::is_ascii_graphic) {
        String::from_utf8_lossy(key)
    } else {
        format!("{:016x}", stable_hash(key)).into()
    }
}
