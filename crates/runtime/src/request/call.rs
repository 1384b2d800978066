//! The caller's side of a request.

use std::error::Error as _;
use std::fmt;
use std::future::pending;
use std::marker::PhantomData;
use std::time::Duration;

use ferrybus_core::envelope::{DEADLINE, ID, set_in_order};
use ferrybus_core::{Error, ErrorKind, Message, Result, Topic};
use futures_util::future::BoxFuture;
use serde::de::DeserializeOwned;

use super::contract::{Request, RequestError};
use super::wire;
use crate::handler::{self, Incoming};
use crate::publish::MayBeStored;
use crate::telemetry::in_current_trace;
use crate::{Bus, Context, codecs};

const LONGEST_TIMEOUT: Duration = Duration::from_secs(24 * 3600);

/// A request that is sent when it is awaited. If its future is dropped, it may still be handled
/// until its deadline.
#[must_use = "a request is sent only when it is awaited"]
pub struct Call<R> {
    bus: Bus,
    topic: Topic,
    message: Result<Message>,
    cause: Option<Incoming>,
    request: PhantomData<fn() -> R>,
}

impl Bus {
    /// Sends a request, and waits for its reply for the bus's [timeout](Self::with_timeout).
    ///
    /// ```
    /// use ferrybus::{Answer, Context, IntegrationEvent, Request, RequestError, Topic};
    ///
    /// const PRICES: Topic = Topic::unordered("prices");
    ///
    /// #[derive(serde::Serialize, serde::Deserialize, IntegrationEvent)]
    /// #[event(name = "price.quote", topic = PRICES)]
    /// struct Quote(String);
    ///
    /// impl Request for Quote {
    ///     type Reply = u32;
    ///     type Error = String;
    /// }
    ///
    /// async fn quote(Quote(sku): Quote, _: Context) -> Answer<Quote> {
    ///     Ok(if sku == "teapot" { Ok(1495) } else { Err("no such article".into()) })
    /// }
    ///
    /// # #[tokio::main]
    /// # async fn main() -> Result<(), ferrybus::BoxError> {
    /// let bus = ferrybus::connect("memory://").await?;
    /// let _pricing = bus.consumer("pricing").on_request(quote).start().await?;
    /// assert_eq!(bus.request(&Quote("teapot".into())).await?, 1495);
    /// assert!(matches!(bus.request(&Quote("moon".into())).await, Err(RequestError::Refused(_))));
    /// # Ok(())
    /// # }
    /// ```
    pub fn request<R: Request>(&self, request: &R) -> Call<R> {
        Call::new(self, request, handler::current())
    }
}

impl<S> Context<S> {
    /// Sends a request as [`Bus::request`] does, marked as caused by this message.
    pub fn request<R: Request>(&self, request: &R) -> Call<R> {
        Call::new(self.bus(), request, Some(self.incoming().clone()))
    }
}

impl<R: Request> Call<R> {
    fn new(bus: &Bus, request: &R, cause: Option<Incoming>) -> Self {
        let message = Message::from_event(request).map(in_current_trace);
        Self { bus: bus.clone(), topic: R::TOPIC.clone(), message, cause, request: PhantomData }
    }

    /// Sets how long to wait for the reply, up to a day. The request's deadline is that far ahead.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.bus.timeout = timeout.min(LONGEST_TIMEOUT);
        self
    }

    /// Sends it to another topic than its own, such as a tenant's.
    pub fn topic(mut self, topic: &Topic) -> Self {
        self.topic = topic.clone();
        self
    }

    /// Returns the reply as the broker had it, or `None` if none came in time.
    async fn exchange(&self, is_sent: &mut bool) -> Result<Option<Message>> {
        let Self { bus, topic, cause, .. } = self;
        let (mut message, id) = (self.message.clone()?, uuid::Uuid::now_v7().to_string());
        let deadline = humantime::format_rfc3339_millis(bus.shared.adapter.now() + bus.timeout);
        let (deadline, names) = (deadline.to_string(), wire::headers(&*bus.shared.adapter));
        let exchanging = async {
            let mut waiter = bus.replies.wait_for(&id);
            let address = waiter.address().await?;
            let cause = cause.as_ref().map(Incoming::message);
            if let Some(cause) = cause {
                message = message.caused_by(cause);
            }
            for (name, value) in [
                (ID, &*id),
                (DEADLINE, &deadline),
                (names.address, &address),
                (names.correlation, &id),
            ] {
                set_in_order(message.headers_mut(), name, value.as_bytes());
            }
            let publishing = bus.enqueue(topic, message, cause).unless_refused()?;
            *is_sent = true;
            let refusal = async {
                match publishing.await {
                    Err(error) if error.kind() != ErrorKind::Timeout => {
                        *is_sent = !is_refusal(&error);
                        error
                    }
                    // The broker has it, or may have.
                    _ => pending().await,
                }
            };
            tokio::select! {
                biased;
                reply = waiter.reply() => reply,
                error = refusal => Err(error),
            }
        };
        tokio::time::timeout(bus.timeout, exchanging).await.ok().transpose()
    }

    fn explain_silence(&self, is_sent: bool) -> Error {
        let (topic, limit) = (&self.topic, self.bus.timeout);
        let text = match (is_sent, self.bus.replies.problem()) {
            (false, Some(problem)) => format!("it was not sent within {limit:?}: {problem}"),
            (false, None) => {
                format!(
                    "it was not sent within {limit:?}: the channel for replies is still opening"
                )
            }
            (true, _) => format!(
                "no reply came within {limit:?}, so the outcome is unknown; check that a consumer \
                 with `on_request` for it is running on topic `{topic}`, and keeps up"
            ),
        };
        Error::new(ErrorKind::Timeout, text)
    }

    async fn read(&self, reply: Message) -> Result<Result<R::Reply, R::Error>> {
        let codecs = self.bus.codecs.iter().filter(|it| it.applies_to(Some("application/json")));
        let topic = codecs::at_broker(&*self.bus.shared.adapter, &self.topic);
        let codecs = Vec::from_iter(codecs.cloned());
        let reply = codecs::decode(&codecs, &topic, reply, self.bus.timeout).await?;
        match reply.event_type() {
            Some(wire::REFUSAL) => from_json("error", &reply).map(Err),
            Some(wire::FAILURE) => {
                let kind: String = from_json("failure", &reply)?;
                let text =
                    format!("it is among the responder's dead letters ({})", kind.escape_debug());
                Err(Error::new(ErrorKind::Other, text))
            }
            // A plain client's reply has no type of ours.
            _ => from_json("reply", &reply).map(Ok),
        }
    }
}

/// Whether no queue can have the message. Any other refusal by a broker may be that of one queue
/// among several, or of another message in the same batch.
fn is_refusal(error: &Error) -> bool {
    error.kind() == ErrorKind::NoGroup && !error.source().is_some_and(|it| it.is::<MayBeStored>())
}

/// A plain client may send nothing where there is nothing to say.
fn from_json<T: DeserializeOwned>(what: &str, reply: &Message) -> Result<T> {
    let json = if reply.body().is_empty() { b"null" } else { reply.body() };
    serde_json::from_slice(json).map_err(|cause| {
        Error::new(
            ErrorKind::Format,
            format!("it was answered, but the {what} cannot be read: {cause}"),
        )
    })
}

impl<R: Request> IntoFuture for Call<R> {
    type Output = Result<R::Reply, RequestError<R::Error>>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            let explain =
                |error: Error| error.context(format_args!("request `{}` failed", R::NAME));
            let mut is_sent = false;
            let answer = match self.exchange(&mut is_sent).await {
                Ok(Some(reply)) => self.read(reply).await,
                Ok(None) if !is_sent => {
                    return Err(RequestError::NotSent(explain(self.explain_silence(is_sent))));
                }
                Err(error) if !is_sent => return Err(RequestError::NotSent(explain(error))),
                Ok(None) => {
                    return Err(RequestError::Timeout(explain(self.explain_silence(is_sent))));
                }
                Err(error) => Err(error),
            };
            answer
                .map_err(|error| RequestError::Failed(explain(error)))?
                .map_err(RequestError::Refused)
        })
    }
}

impl<R> fmt::Debug for Call<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Call").field("topic", &self.topic.name()).finish_non_exhaustive()
    }
}
