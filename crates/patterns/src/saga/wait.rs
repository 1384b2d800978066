use std::fmt;
use std::marker::PhantomData;
use std::time::{Duration, SystemTime};

use ferrybus_core::{BoxError, Codec, IntegrationEvent};
use ferrybus_runtime::{Consumer, Context};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::saga::plan::{
    Awaited, Deadline, Due, EventSink, OnTimeout, Waiting, absorb, ask, change_data,
};

/// A step that waits for an event `E`, or only for a time. Add it with
/// [`wait`](crate::saga::SagaBuilder::wait).
///
/// Its functions may be called more than once, and must have no effects of their own.
///
/// ```
/// # use ferrybus::{IntegrationEvent, Topic};
/// # const PAYMENTS: Topic = Topic::unordered("payments");
/// # #[derive(serde::Serialize, serde::Deserialize, IntegrationEvent)]
/// # #[event(name = "invoice.paid", topic = PAYMENTS)]
/// # struct Paid { invoice: u64 }
/// use ferrybus::saga::{Saga, Wait};
///
/// let payment = Wait::for_event("payment", |invoice: &u64| *invoice, |paid: &Paid| paid.invoice);
/// let three_days = std::time::Duration::from_secs(3 * 86_400);
/// let saga = Saga::builder("invoice", 1).wait(payment.timeout(three_days)).build()?;
/// # Ok::<_, ferrybus::Error>(())
/// ```
#[must_use]
pub struct Wait<D, E = ()> {
    pub(crate) name: &'static str,
    pub(crate) waiting: Waiting,
    types: PhantomData<fn(D, E)>,
}

impl<D: Serialize + DeserializeOwned> Wait<D> {
    /// Waits until a time that each instance computes when it gets here.
    pub fn until(
        name: &'static str,
        time: impl Fn(&D) -> SystemTime + Send + Sync + 'static,
    ) -> Self {
        Self::pause(name, ask(move |data| Due::At(time(data))))
    }

    /// Waits for a length of time that each instance computes when it gets here.
    pub fn for_duration(
        name: &'static str,
        length: impl Fn(&D) -> Duration + Send + Sync + 'static,
    ) -> Self {
        Self::pause(name, ask(move |data| Due::In(length(data))))
    }

    fn pause(name: &'static str, deadline: Deadline) -> Self {
        let (deadlines, ending) = (vec![deadline], OnTimeout::Continue);
        let waiting = Waiting { deadlines, ending, ..Waiting::default() };
        Self { name, waiting, types: PhantomData }
    }
}

fn decode<E: IntegrationEvent>(payload: &[u8]) -> Result<E, BoxError> {
    E::Codec::decode(&payload.to_vec().into())
        .map_err(|cause| format!("cannot read the event: {cause}").into())
}

fn subscribe<E: IntegrationEvent>(consumer: Consumer<EventSink>) -> Consumer<EventSink> {
    consumer.on(|_: E, cx: Context<EventSink>| (cx.state().0)((E::NAME, E::VERSION), cx.clone()))
}

impl<D: Serialize + DeserializeOwned, E: IntegrationEvent> Wait<D, E> {
    /// Waits for an event whose key is the instance's. It needs a [`timeout`](Self::timeout) or a
    /// [`deadline`](Self::deadline), at which the saga aborts.
    ///
    /// An event that comes early is kept. Each event ends one wait of one instance. A key has 1 to
    /// 512 bytes as text, and all of a saga's waits for `E` must find the same key in it.
    pub fn for_event<K: ToString>(
        name: &'static str,
        key_of_data: impl Fn(&D) -> K + Send + Sync + 'static,
        key_of_event: impl Fn(&E) -> K + Send + Sync + 'static,
    ) -> Self {
        let awaited = Awaited {
            name: E::NAME,
            version: E::VERSION,
            topic: E::TOPIC,
            key_of_data: ask(move |data| key_of_data(data).to_string()),
            key_of_event: Box::new(move |payload| Ok(key_of_event(&decode(payload)?).to_string())),
            on_event: None,
            subscribe: subscribe::<E>,
        };
        let waiting = Waiting { event: Some(awaited), ..Waiting::default() };
        Self { name, waiting, types: PhantomData }
    }

    /// Keeps something of the event for later steps.
    pub fn on_event(mut self, change: impl Fn(&mut D, E) + Send + Sync + 'static) -> Self {
        if let Some(awaited) = &mut self.waiting.event {
            awaited.on_event = Some(absorb(decode, change));
        }
        self
    }

    /// Ends the wait after this long.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.waiting.deadlines.push(Box::new(move |_| Ok(Due::In(timeout))));
        self
    }

    /// Ends the wait at a time that each instance computes when it gets here.
    pub fn deadline(mut self, time: impl Fn(&D) -> SystemTime + Send + Sync + 'static) -> Self {
        self.waiting.deadlines.push(ask(move |data| Due::At(time(data))));
        self
    }

    /// Changes the data if the event does not come in time, and the saga aborts or continues.
    pub fn on_timeout(mut self, change: impl Fn(&mut D) + Send + Sync + 'static) -> Self {
        self.waiting.on_timeout = Some(change_data(change));
        self
    }

    /// Goes on to the next step if the event does not come in time.
    pub fn or_continue(mut self) -> Self {
        self.waiting.ending = OnTimeout::Continue;
        self
    }

    /// Parks the saga for an operator if the event does not come in time. A late event still moves it on.
    pub fn or_park(mut self) -> Self {
        self.waiting.ending = OnTimeout::Park;
        self
    }
}

impl<D, E> fmt::Debug for Wait<D, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Wait").field(&self.name).finish()
    }
}
