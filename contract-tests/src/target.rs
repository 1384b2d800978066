use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use ferrybus::adapter::Adapter;
use futures_util::future::BoxFuture;

use crate::cases::{Case, Company};
use crate::intercept::Defaults;
use crate::{Fixture, Unsupported};

type Open = dyn Fn(String) -> BoxFuture<'static, ferrybus::Result<Arc<dyn Adapter>>> + Send + Sync;
pub(crate) type Action = Arc<dyn Fn() -> anyhow::Result<()> + Send + Sync>;

/// Where the suite's own proxy goes, to cut or silence the network.
#[derive(Clone)]
pub(crate) struct Detour {
    pub listen: SocketAddr,
    pub upstream: SocketAddr,
    pub url: String,
}

/// An adapter, and a broker to try it on.
#[derive(Clone)]
#[must_use]
pub struct Target {
    pub(crate) name: String,
    pub(crate) url: String,
    pub(crate) open: Arc<Open>,
    pub(crate) server: String,
    pub(crate) launcher: String,
    pub(crate) hasty_options: String,
    pub(crate) patience: Duration,
    pub(crate) backlog: usize,
    pub(crate) tells_age: bool,
    pub(crate) tells_instances: bool,
    pub(crate) restart: Option<(Action, Action)>,
    pub(crate) detour: Option<Detour>,
    pub(crate) archive: Option<String>,
    pub(crate) limits: Vec<(String, String)>,
    pub(crate) own_cases: Vec<Case>,
    is_embedded: bool,
    pub(crate) cases_at_once: usize,
    /// Each case has its own.
    pub(crate) defaults: Defaults,
}

impl Target {
    /// `open` makes the adapter from a URL. The suite adds `namespace` and `provision` options to `url`.
    pub fn new<A, F>(
        name: &str,
        url: &str,
        open: impl Fn(String) -> F + Send + Sync + 'static,
    ) -> Self
    where
        A: Adapter,
        F: Future<Output = ferrybus::Result<A>> + Send + 'static,
    {
        let open = move |url| -> BoxFuture<'static, _> {
            let opening = open(url);
            Box::pin(async move { Ok(Arc::new(opening.await?) as Arc<dyn Adapter>) })
        };
        Self {
            name: name.to_owned(),
            url: url.to_owned(),
            open: Arc::new(open),
            server: name.to_owned(),
            launcher: "none".to_owned(),
            hasty_options: String::new(),
            patience: Duration::from_secs(60),
            backlog: 200,
            tells_age: false,
            tells_instances: false,
            restart: None,
            detour: None,
            archive: None,
            limits: Vec::new(),
            own_cases: Vec::new(),
            is_embedded: false,
            cases_at_once: usize::MAX,
            defaults: Defaults::default(),
        }
    }

    /// Says, for the report, which server or emulator this is, and what started it.
    pub fn server(mut self, server: &str, launcher: &str) -> Self {
        (self.server, self.launcher) = (server.to_owned(), launcher.to_owned());
        self
    }

    /// URL options that make leases and ceilings last 7 s or less, for the cases that outlast them.
    pub fn hasty_options(mut self, options: &str) -> Self {
        options.clone_into(&mut self.hasty_options);
        self
    }

    /// How long a case waits for each thing that it expects. The default is 60 s.
    pub fn patience(mut self, patience: Duration) -> Self {
        self.patience = patience;
        self
    }

    /// How many messages wait behind a blocked key, in the case for that. The default is 200.
    pub fn backlog(mut self, messages: usize) -> Self {
        self.backlog = messages;
        self
    }

    /// Whether a group's status must have the age of its oldest message. By default it may lack it.
    pub fn tells_age(mut self, tells: bool) -> Self {
        self.tells_age = tells;
        self
    }

    /// Whether a group's status must have its number of instances. By default it may lack it.
    pub fn tells_instances(mut self, tells: bool) -> Self {
        self.tells_instances = tells;
        self
    }

    /// How to kill the broker, and how to start it again with its data.
    pub fn restart(
        mut self,
        kill: impl Fn() -> anyhow::Result<()> + Send + Sync + 'static,
        start: impl Fn() -> anyhow::Result<()> + Send + Sync + 'static,
    ) -> Self {
        self.restart = Some((Arc::new(kill), Arc::new(start)));
        self
    }

    /// Lets the suite run a TCP proxy from `listen` to `upstream`. `url` must lead through it.
    pub fn proxy(mut self, listen: SocketAddr, upstream: SocketAddr, url: &str) -> Self {
        self.detour = Some(Detour { listen, upstream, url: url.to_owned() });
        self
    }

    /// Says that the broker has no server and no network, so the cases about those do not apply.
    pub fn embedded(mut self) -> Self {
        self.is_embedded = true;
        self
    }

    pub(crate) fn has_server(&self) -> Result<(), Unsupported> {
        let reason = Unsupported("the broker is embedded, with no server and no network");
        if self.is_embedded { Err(reason) } else { Ok(()) }
    }

    /// The most cases that run at once, for a broker that allows few connections. A case opens up to four.
    pub fn cases_at_once(mut self, cases: usize) -> Self {
        self.cases_at_once = cases.max(1);
        self
    }

    /// A `sqlite://` or `postgres://` URL that dead letters can be moved to. It needs that feature of `ferrybus`.
    pub fn archive(mut self, url: &str) -> Self {
        self.archive = Some(url.to_owned());
        self
    }

    /// Marks a case as unsupported, because of a limit of the broker or its emulator.
    pub fn unsupported(mut self, case: &str, reason: &str) -> Self {
        self.limits.push((case.to_owned(), reason.to_owned()));
        self
    }

    /// Adds a case for this broker alone. It stays out of the report.
    pub fn case<F>(mut self, name: &'static str, run: fn(Fixture) -> F) -> Self
    where
        F: Future<Output = anyhow::Result<()>> + 'static,
    {
        self.own_cases.push(Case::new("native", name, run));
        self
    }

    /// As [`case`](Self::case), for one that needs the broker to itself.
    pub fn exclusive_case<F>(mut self, name: &'static str, run: fn(Fixture) -> F) -> Self
    where
        F: Future<Output = anyhow::Result<()>> + 'static,
    {
        let company = Company::OtherBrokers;
        self.own_cases.push(Case { company, ..Case::new("native", name, run) });
        self
    }
}
