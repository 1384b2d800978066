//! Running consumers, relays, orchestrators and projections together.

use std::fmt;
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};

use ferrybus_core::{BoxError, Error, ErrorKind, Result};
use futures_util::future::{BoxFuture, join_all};
use futures_util::{FutureExt, TryFutureExt};
use tokio::task::{JoinHandle, JoinSet};
use tokio_util::sync::{CancellationToken, DropGuard, WaitForCancellationFutureOwned};

use crate::support::panic_text;
use crate::{Bus, shutdown_signal};

/// Parts start in this order, so that each group exists before anything publishes to it.
const STARTING: [Stage; 3] = [Stage::Handlers, Stage::Followers, Stage::Tasks];
/// They stop in this order, so that each stage finishes the work of those before it.
const STOPPING: [Stage; 3] = [Stage::Tasks, Stage::Handlers, Stage::Followers];

#[derive(Clone, Copy, PartialEq)]
#[doc(hidden)]
pub enum Stage {
    /// The application's own tasks, which bring new work.
    Tasks,
    /// Consumers, schedulers and orchestrators.
    Handlers,
    /// Relays and projections, which follow what the others commit.
    Followers,
}

type Running = BoxFuture<'static, Result<()>>;

#[doc(hidden)]
pub struct Part {
    stage: Stage,
    name: String,
    start: Box<dyn FnOnce(Stop) -> BoxFuture<'static, Result<Running>> + Send>,
}

impl Part {
    /// `start` returns, once the part is at work, the future that runs it until it is stopped.
    pub fn new<S, R>(
        stage: Stage,
        name: String,
        start: impl FnOnce(Stop) -> S + Send + 'static,
    ) -> Self
    where
        S: Future<Output = Result<R>> + Send + 'static,
        R: Future<Output = Result<()>> + Send + 'static,
    {
        Self { stage, name, start: Box::new(|stop| start(stop).map_ok(R::boxed).boxed()) }
    }
}

/// Something that a [`Service`] runs: a [`Consumer`](crate::Consumer), an outbox's `Relay`, a
/// `Scheduler`, a saga's `Orchestrator`, or a projection's `ReadModel`.
#[diagnostic::on_unimplemented(
    message = "a service cannot run `{Self}`",
    note = "`with` takes a consumer that has not been started, `outbox.relay(&bus)`, a scheduler, an orchestrator, or a read model",
    note = "for anything else, such as an HTTP server, use `task`"
)]
pub trait Component {
    #[doc(hidden)]
    fn into_part(self, bus: &Bus) -> Part;
}

/// Ends when a [task](Service::task) is to stop.
#[derive(Debug)]
pub struct Stop(Pin<Box<WaitForCancellationFutureOwned>>);

impl Future for Stop {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        self.0.as_mut().poll(cx)
    }
}

/// Everything that one process runs, with one start and one orderly stop.
///
/// ```no_run
/// use ferrybus::{Context, HandlerResult, Message, Topic};
///
/// async fn handle(message: Message, _: Context) -> HandlerResult {
///     Ok(())
/// }
///
/// #[tokio::main]
/// async fn main() -> ferrybus::Result<()> {
///     let bus = ferrybus::connect("sqlite://ferrybus.db").await?;
///     bus.service()
///         .with(bus.consumer("mailer").on_raw(&Topic::unordered("mail"), handle))
///         .with(bus.consumer("printer").on_raw(&Topic::unordered("labels"), handle))
///         .run()
///         .await
/// }
/// ```
///
/// Consumers and orchestrators start first, then relays and projections, and then your own tasks.
/// A stop ends your tasks first, then consumers and orchestrators, and last relays and projections.
/// If any part ends or fails by itself, the others stop in that order.
#[must_use = "a service does nothing until `run`, `run_until` or `start`"]
pub struct Service {
    bus: Bus,
    parts: Vec<Part>,
}

impl Bus {
    /// Starts to describe what this process runs.
    pub fn service(&self) -> Service {
        Service { bus: self.clone(), parts: Vec::new() }
    }
}

impl Service {
    /// Adds a consumer, a relay, an orchestrator or a read model.
    pub fn with(mut self, component: impl Component) -> Self {
        self.parts.push(component.into_part(&self.bus));
        self
    }

    /// Adds a task of your own, such as an HTTP server. It must return once its [`Stop`] has ended,
    /// since the rest of the service waits for that.
    pub fn task<F>(mut self, name: &str, run: impl FnOnce(Stop) -> F + Send + 'static) -> Self
    where
        F: Future<Output = Result<(), BoxError>> + Send + 'static,
    {
        let failed = |cause: BoxError| {
            let kind = cause.downcast_ref().map_or(ErrorKind::Other, Error::kind);
            Error::new(kind, Error::describe(&*cause)).with_source(cause)
        };
        let start = move |stop| async move { Ok(async move { run(stop).await.map_err(failed) }) };
        self.parts.push(Part::new(Stage::Tasks, format!("task `{name}`"), start));
        self
    }

    /// Runs until the process gets [SIGTERM or Ctrl-C](shutdown_signal), and then stops in order.
    ///
    /// # Errors
    /// The first failure of any part, to start, run or stop. The other parts have stopped by then.
    pub async fn run(self) -> Result<()> {
        self.run_until(shutdown_signal()).await
    }

    /// As [`run`](Self::run), until `shutdown` ends. That is first polled once every part has started.
    pub async fn run_until(self, shutdown: impl Future) -> Result<()> {
        let running = self.start().await?;
        tokio::select! {
            biased;
            _ = shutdown => {}
            () = running.stopped() => {}
        }
        running.stop().await
    }

    /// Starts every part, and runs them in the background. Whatever is published after this returns
    /// reaches their groups.
    ///
    /// # Errors
    /// The first part that cannot start. Those that had started have stopped by then.
    pub async fn start(self) -> Result<RunningService> {
        let (mut parts, mut supervisor) = (self.parts, Supervisor::default());
        let stop = supervisor.stopping.clone().drop_guard();
        for stage in STARTING {
            supervisor
                .start(stage, parts.extract_if(.., |part| part.stage == stage).collect())
                .await;
            if let Some(error) = supervisor.failure.get().cloned() {
                return supervisor.wind_down().await.and(Err(error));
            }
        }
        let stopping = supervisor.stopping.clone();
        Ok(RunningService { stopping, stop, task: tokio::spawn(supervisor.wind_down()) })
    }
}

#[derive(Default)]
struct Supervisor {
    stages: [(CancellationToken, JoinSet<()>); 3],
    stopping: CancellationToken,
    failure: Arc<OnceLock<Error>>,
}

impl Supervisor {
    async fn start(&mut self, stage: Stage, parts: Vec<Part>) {
        let (token, tasks) = &mut self.stages[stage as usize];
        let start = |Part { name, start, .. }| {
            start(Stop(Box::pin(token.clone().cancelled_owned()))).map_ok(|running| (name, running))
        };
        for started in join_all(Vec::from_iter(parts.into_iter().map(start))).await {
            let (failure, on_end) = (self.failure.clone(), self.stopping.clone().drop_guard());
            match started {
                Ok((name, running)) => drop(tasks.spawn(watch(name, running, failure, on_end))),
                Err(error) => drop(failure.set(error)),
            }
        }
    }

    async fn wind_down(mut self) -> Result<()> {
        self.stopping.cancelled().await;
        for stage in STOPPING {
            let (token, tasks) = &mut self.stages[stage as usize];
            token.cancel();
            while tasks.join_next().await.is_some() {}
        }
        self.failure.get().cloned().map_or(Ok(()), Err)
    }
}

async fn watch(name: String, running: Running, failure: Arc<OnceLock<Error>>, _on_end: DropGuard) {
    let result = std::panic::AssertUnwindSafe(running).catch_unwind().await.unwrap_or_else(|it| {
        Err(Error::new(ErrorKind::Other, format!("it panicked: {}", panic_text(&*it))))
    });
    if let Err(error) = result.map_err(|error| error.context(format_args!("{name} failed"))) {
        tracing::error!(%error, "the service is stopping");
        drop(failure.set(error));
    }
}

/// A service at work. Dropping it starts an orderly stop in the background.
#[must_use = "the service stops when this is dropped"]
#[derive(Debug)]
pub struct RunningService {
    stopping: CancellationToken,
    stop: DropGuard,
    task: JoinHandle<Result<()>>,
}

impl RunningService {
    /// Waits until a part has ended or failed by itself. [`stop`](Self::stop) then returns the
    /// result. Cancel-safe.
    pub async fn stopped(&self) {
        self.stopping.cancelled().await;
    }

    /// Stops the parts in order. If this future is dropped, the stop goes on.
    ///
    /// # Errors
    /// The first failure of any part, before or during the stop.
    pub async fn stop(self) -> Result<()> {
        drop(self.stop);
        let died = |cause| Error::new(ErrorKind::Other, format!("the service died: {cause}"));
        self.task.await.map_err(died)?
    }
}

impl fmt::Debug for Service {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.parts.iter().map(|part| &part.name)).finish()
    }
}
