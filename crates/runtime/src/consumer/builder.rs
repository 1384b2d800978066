use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use ferrybus_core::{
    BoxError, Codec, DeadLetter, IntegrationEvent, Message, Result, RetryPolicy, Topic,
};
use tower::{Layer, Service, ServiceExt};

use super::engine::Engine;
use super::plan::Plan;
use super::routes::{Accepts, Route, decode_event, decode_raw};
use super::settings::{Batching, Rate};
use super::{Gap, RunningConsumer, Unhandled};
use crate::middleware::{Next, Request, Response};
use crate::request::{self, report_failure, respond};
use crate::service::{Component, Part, Stage};
use crate::{Batch, Bus, Context, Handler, HandlerError, HandlerResult};

/// One instance of a group, still to be started. `S` is the state that its handlers share.
///
/// ```no_run
/// use ferrybus::{Context, HandlerResult, Message, RetryPolicy, Topic};
///
/// const MAIL: Topic = Topic::unordered("mail");
///
/// async fn send(mail: Message, cx: Context<String>) -> HandlerResult {
///     println!("{} bytes through {}", mail.body().len(), cx.state());
///     Ok(())
/// }
///
/// # #[tokio::main]
/// # async fn main() -> ferrybus::Result<()> {
/// let bus = ferrybus::connect("sqlite://ferrybus.db").await?;
/// bus.consumer("mailer")
///     .state("smtp.internal".to_owned())
///     .on_raw(&MAIL, send)
///     .retry(RetryPolicy::new().attempts(10))
///     .run_until(ferrybus::shutdown_signal())
///     .await
/// # }
/// ```
#[must_use = "a consumer does nothing until `run_until` or `start`"]
pub struct Consumer<S = ()> {
    state: Arc<S>,
    plan: Plan,
}

impl Bus {
    /// Starts to describe one instance of a group.
    pub fn consumer(&self, group: &str) -> Consumer {
        Consumer::new(self.clone(), group)
    }
}

impl Consumer {
    pub(crate) fn new(bus: Bus, group: &str) -> Self {
        let (routes, settings, layers, hooks, gap_hooks) = Default::default();
        Self {
            state: Arc::new(()),
            plan: Plan {
                bus,
                group: group.to_owned(),
                routes,
                settings,
                layers,
                hooks,
                gap_hooks,
                valid: Ok(()),
            },
        }
    }
}

impl<S: Send + Sync + 'static> Consumer<S> {
    /// Sets the state that the handlers added after this call get from [`Context::state`].
    pub fn state<T: Send + Sync + 'static>(self, state: T) -> Consumer<T> {
        Consumer { state: Arc::new(state), plan: self.plan }
    }

    /// Adds a handler for one version of one event, and subscribes to the event's topic.
    ///
    /// The handler's future is dropped if it times out, if the instance loses the message to
    /// another, or if a shutdown runs out of time. A message can come more than once.
    ///
    /// [`Handler`] lists the forms that it can have:
    ///
    /// ```
    /// # use std::sync::Arc;
    /// # use ferrybus::{Consumer, Context, IntegrationEvent, Topic};
    /// # const ORDERS: Topic = Topic::unordered("orders");
    /// # #[derive(serde::Serialize, serde::Deserialize, IntegrationEvent)]
    /// # #[event(name = "placed", topic = ORDERS)]
    /// # struct Placed;
    /// # #[derive(serde::Serialize, serde::Deserialize, IntegrationEvent)]
    /// # #[event(name = "paid", topic = ORDERS)]
    /// # struct Paid;
    /// # struct Pool;
    /// # impl Pool { async fn save(&self) -> std::io::Result<()> { Ok(()) } }
    /// async fn reserve(order: Placed, cx: Context) -> anyhow::Result<()> {
    ///     Ok(())
    /// }
    ///
    /// fn add(consumer: Consumer, pool: Arc<Pool>) -> Consumer {
    ///     consumer.on(reserve).on(async move |order: Paid, _cx| {
    ///         pool.save().await?;
    ///         Ok(())
    ///     })
    /// }
    /// ```
    pub fn on<E, Fut, R>(
        self,
        handler: impl FnOnce(E, Context<S>) -> Fut + Handler<(E, Context<S>), R>,
    ) -> Self
    where
        E: IntegrationEvent,
        Fut: Future<Output = Result<(), R>> + Send + 'static,
        R: Into<HandlerError>,
    {
        self.on_topic(E::TOPIC, handler)
    }

    /// As [`on`](Self::on), for another topic than the event's own, such as a tenant's.
    pub fn on_topic<E, Fut, R>(
        self,
        topic: &Topic,
        handler: impl FnOnce(E, Context<S>) -> Fut + Handler<(E, Context<S>), R>,
    ) -> Self
    where
        E: IntegrationEvent,
        Fut: Future<Output = Result<(), R>> + Send + 'static,
        R: Into<HandlerError>,
    {
        let route = Route::single(self.state.clone(), decode_event, handler);
        self.typed_route::<E>(topic, route)
    }

    /// Adds a handler that answers a [request](Bus::request). It returns an [`Answer`](crate::Answer).
    ///
    /// It is not started after the request's [deadline](Message::deadline), and is not cancelled at
    /// it. Like any handler, it can run more than once. If the request is dead-lettered, its caller is told.
    pub fn on_request<Q, Fut, R>(
        self,
        handler: impl FnOnce(Q, Context<S>) -> Fut + Handler<(Q, Context<S>), R>,
    ) -> Self
    where
        Q: request::Request,
        Fut: Future<Output = Result<Result<Q::Reply, Q::Error>, R>> + Send + 'static,
        R: Into<HandlerError> + 'static,
    {
        self.on_topic_request(Q::TOPIC, handler)
    }

    /// As [`on_request`](Self::on_request), for another topic than the request's own.
    pub fn on_topic_request<Q, Fut, R>(
        self,
        topic: &Topic,
        handler: impl FnOnce(Q, Context<S>) -> Fut + Handler<(Q, Context<S>), R>,
    ) -> Self
    where
        Q: request::Request,
        Fut: Future<Output = Result<Result<Q::Reply, Q::Error>, R>> + Send + 'static,
        R: Into<HandlerError> + 'static,
    {
        let responder = move |request, cx| respond(handler, request, cx);
        let route = Route::single(self.state.clone(), decode_event, responder);
        let (bus, own) = (self.plan.bus.clone(), topic.clone());
        self.typed_route::<Q>(topic, route).on_dead_letter(async move |letter: DeadLetter| {
            if letter.failure().topic() == own.name() && letter.event_type() == Some(Q::NAME) {
                report_failure(&bus, &own, &letter).await;
            }
        })
    }

    /// Adds a handler for every message of a topic that no typed handler takes.
    pub fn on_raw<Fut, R>(
        self,
        topic: &Topic,
        handler: impl FnOnce(Message, Context<S>) -> Fut + Handler<(Message, Context<S>), R>,
    ) -> Self
    where
        Fut: Future<Output = Result<(), R>> + Send + 'static,
        R: Into<HandlerError>,
    {
        let route = Route::single(self.state.clone(), decode_raw, handler);
        self.route(topic, None, None, route)
    }

    /// Adds a handler that is called once `size` events are ready, or the first has waited for
    /// `wait`. Each event is retried or dead-lettered by its own result.
    pub fn on_batch<E, Fut, R>(
        self,
        size: usize,
        wait: Duration,
        handler: impl FnOnce(Batch<E, S>) -> Fut + Handler<(Batch<E, S>,), R>,
    ) -> Self
    where
        E: IntegrationEvent,
        Fut: Future<Output = Result<Vec<HandlerResult>, R>> + Send + 'static,
        R: Into<HandlerError>,
    {
        self.on_topic_batch(E::TOPIC, size, wait, handler)
    }

    /// As [`on_batch`](Self::on_batch), for another topic than the event's own.
    pub fn on_topic_batch<E, Fut, R>(
        self,
        topic: &Topic,
        size: usize,
        wait: Duration,
        handler: impl FnOnce(Batch<E, S>) -> Fut + Handler<(Batch<E, S>,), R>,
    ) -> Self
    where
        E: IntegrationEvent,
        Fut: Future<Output = Result<Vec<HandlerResult>, R>> + Send + 'static,
        R: Into<HandlerError>,
    {
        let route =
            Route::batch(self.state.clone(), decode_event, Batching { size, wait }, handler);
        self.typed_route::<E>(topic, route)
    }

    /// As [`on_batch`](Self::on_batch), for the messages that [`on_raw`](Self::on_raw) would take.
    pub fn on_raw_batch<Fut, R>(
        self,
        topic: &Topic,
        size: usize,
        wait: Duration,
        handler: impl FnOnce(Batch<Message, S>) -> Fut + Handler<(Batch<Message, S>,), R>,
    ) -> Self
    where
        Fut: Future<Output = Result<Vec<HandlerResult>, R>> + Send + 'static,
        R: Into<HandlerError>,
    {
        let route = Route::batch(self.state.clone(), decode_raw, Batching { size, wait }, handler);
        self.route(topic, None, None, route)
    }

    fn typed_route<E: IntegrationEvent>(self, topic: &Topic, route: Route) -> Self {
        self.route(topic, Some((E::NAME, E::VERSION)), Some(E::Codec::CONTENT_TYPE), route)
    }

    fn route(
        mut self,
        topic: &Topic,
        accepts: Accepts,
        content_type: Option<&'static str>,
        route: Route,
    ) -> Self {
        let plan = &mut self.plan;
        plan.settings.largest_batch =
            plan.settings.largest_batch.max(route.batching.map_or(1, |batch| batch.size));
        plan.valid = plan.valid.clone().and(plan.routes.add(topic, accepts, content_type, route));
        self
    }

    /// Calls `hook` for each dead letter once it is stored, as for an alert. Calls run one at a
    /// time, for up to 10 s each. A failure changes nothing. A crash can skip a call, and so can
    /// falling more than 1,024 behind.
    pub fn on_dead_letter<F, Fut>(mut self, hook: F) -> Self
    where
        F: FnOnce(DeadLetter) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = ()> + Send + 'static,
    {
        self.plan.hooks.push(Box::new(move |letter| Box::pin(hook.clone()(letter))));
        self
    }

    /// Makes this instance get **every** message of its topics from its start on, beside each group
    /// and each other broadcast consumer. It joins no group, so its name serves only logs and metrics.
    ///
    /// It can miss messages: while it reconnects, once it is [`prefetch_bytes`](Self::prefetch_bytes)
    /// behind, and when a message fails for good, since it has no dead letters.
    /// [`on_gap`](Self::on_gap) tells of each of those.
    ///
    /// ```
    /// use ferrybus::{Context, Message, Topic};
    ///
    /// const CHANGES: Topic = Topic::unordered("price-changes").allow_no_group();
    ///
    /// # #[tokio::main]
    /// # async fn main() -> ferrybus::Result<()> {
    /// # let bus = ferrybus::connect("memory://").await?;
    /// let _cache = (bus.consumer("price-cache").broadcast())
    ///     .on_raw(&CHANGES, async |change: Message, _: Context| Ok(println!("forget {change:?}")))
    ///     .on_gap(async |gap| Ok(println!("forget everything: {gap}")))
    ///     .start()
    ///     .await?;
    /// # Ok(())
    /// # }
    /// ```
    pub fn broadcast(mut self) -> Self {
        self.plan.settings.is_broadcast = true;
        self
    }

    /// Calls `hook` when a [broadcast](Self::broadcast) consumer may have missed messages, once it
    /// is listening again and has finished the messages from before. No more are handled until it has
    /// succeeded, and a failure is tried again. Gaps of one topic that come together share a call.
    pub fn on_gap<F, Fut>(mut self, hook: F) -> Self
    where
        F: FnOnce(Gap) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = HandlerResult> + Send + 'static,
    {
        self.plan.gap_hooks.push(Box::new(move |gap| Box::pin(hook.clone()(gap))));
        self
    }

    /// Wraps every handler in a `tower` layer. The first layer added is the outermost.
    pub fn layer<L>(mut self, layer: L) -> Self
    where
        L: Layer<Next> + Send + Sync + 'static,
        L::Service: Service<Request, Response = Response> + Clone + Send + Sync + 'static,
        <L::Service as Service<Request>>::Error: Into<BoxError>,
        <L::Service as Service<Request>>::Future: Send + 'static,
    {
        self.plan
            .layers
            .push(Box::new(move |next| Next::new(layer.layer(next).map_err(Into::into))));
        self
    }

    /// Sets what happens to events of a type that no instance of the group handles. The default is
    /// to skip them. It is to dead-letter them where the group's records cannot be used, or if the type
    /// comes from a topic's format or from a schema.
    ///
    /// With `Skip`, a raw handler also does not make other instances leave every type to this one.
    pub fn unhandled(mut self, policy: Unhandled) -> Self {
        self.plan.settings.unhandled = Some(policy);
        self
    }

    /// Sets how long an event that only other instances handle waits for one of them, before it is
    /// dead-lettered. The default is 15 min, and the most is a day.
    pub fn unhandled_timeout(mut self, timeout: Duration) -> Self {
        self.plan.settings.unhandled_timeout = timeout.min(Duration::from_secs(24 * 3600));
        self
    }

    /// Sets how many handlers run at once. The default is 16.
    pub fn concurrency(mut self, handlers: usize) -> Self {
        self.plan.settings.concurrency = handlers;
        self
    }

    /// Sets how many unfinished messages the instance may hold in memory. The default is 1,024, or
    /// twice the concurrency or the largest batch if that is more.
    pub fn prefetch(mut self, messages: usize) -> Self {
        self.plan.settings.prefetch = Some(messages);
        self
    }

    /// Sets how many bytes of unfinished messages stop the fetching. The default is 32 MiB.
    pub fn prefetch_bytes(mut self, bytes: usize) -> Self {
        self.plan.settings.prefetch_bytes = bytes;
        self
    }

    /// Sets how failures are retried.
    pub fn retry(mut self, policy: RetryPolicy) -> Self {
        self.plan.settings.retry = policy;
        self
    }

    /// Turns the circuit breaker off, or on again. With it, a consumer whose messages all fail with
    /// transient errors or timeouts pauses until one succeeds, and those failures use no attempt.
    /// Without it, each follows the retry policy, so an outage can dead-letter them all.
    pub fn circuit_breaker(mut self, is_on: bool) -> Self {
        self.plan.settings.has_breaker = is_on;
        self
    }

    /// Sets how long the [circuit breaker](Self::circuit_breaker) may pause the consumer. After
    /// that, failures follow the retry policy until a message succeeds. The default is an hour, and
    /// the most is a year.
    pub fn max_pause(mut self, longest: Duration) -> Self {
        self.plan.settings.max_pause = longest.min(RetryPolicy::LONGEST_DELAY);
        self
    }

    /// Starts handlers for at most so many messages in this time, evenly spaced. Retries count, and
    /// so does each message of a batch, which starts whole and makes the next call wait that much longer.
    /// The limit is this instance's own, and not the group's.
    pub fn rate_limit(mut self, messages: u32, per: Duration) -> Self {
        self.plan.settings.rate = Some(Rate { messages, per });
        self
    }

    /// Sets how long one call may take before it is cancelled and counts as a failed attempt. The
    /// default is 5 min. A wait for a pause, the rate limit or a layer's `poll_ready` is no part of it.
    pub fn handler_timeout(mut self, timeout: Duration) -> Self {
        self.plan.settings.handler_timeout = timeout;
        self
    }

    /// Sets how long a stop or a rebalance waits for running handlers. The default is 20 s.
    pub fn shutdown_timeout(mut self, timeout: Duration) -> Self {
        self.plan.settings.shutdown_timeout = timeout;
        self
    }

    /// Stops by itself once this many messages have been handled or dead-lettered.
    pub fn max_messages(mut self, count: usize) -> Self {
        self.plan.settings.max_messages = Some(count);
        self
    }

    /// Consumes until `shutdown` completes, and then stops cleanly.
    ///
    /// Dropping the future starts a clean stop in the background.
    ///
    /// # Errors
    /// Those of [`start`](Self::start) and [`RunningConsumer::stop`]. Once the consumer has been
    /// ready, it rides out outages and refusals, which health reports.
    pub async fn run_until(self, shutdown: impl Future) -> Result<()> {
        self.start().await?.run_until(shutdown).await
    }

    /// Provisions the group, subscribes, and consumes in the background. Whatever is published
    /// after this returns reaches the group. An instance that brings a new event type to its group
    /// first waits 3 s, so that the others learn to leave that type to it.
    ///
    /// # Errors
    /// - `Config`: it has no handler, two for one event, or a bad name or setting.
    /// - `OrderMismatch`: a topic exists with the other ordering.
    /// - `NotFound`: the topic or group is missing, and the URL says `provision=false`.
    /// - `Denied`, `Unavailable` or `Timeout`: the broker refuses it, or cannot be reached.
    pub async fn start(self) -> Result<RunningConsumer> {
        let doing = format!("cannot start group `{}`", self.plan.group.escape_debug());
        let starting = async {
            self.plan.check()?;
            RunningConsumer::start(Engine::new(self.plan)).await
        };
        starting.await.map_err(|error| error.context(doing))
    }
}

impl<S: Send + Sync + 'static> Component for Consumer<S> {
    fn into_part(self, _: &Bus) -> Part {
        Part::new(Stage::Handlers, format!("group `{}`", self.plan.group), |stop| async {
            Ok(self.start().await?.run_until(stop))
        })
    }
}

impl<S> fmt::Debug for Consumer<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Plan { group, routes, settings, .. } = &self.plan;
        f.debug_struct("Consumer")
            .field("group", group)
            .field("topics", &routes.topics)
            .field("settings", settings)
            .finish()
    }
}
