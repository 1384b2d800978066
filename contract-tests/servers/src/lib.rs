//! Starts the test brokers of this repository, for the suite and the benchmarks.
//!
//! A URL in `FERRYBUS_NAME_URL` comes first, then a Docker engine, then `scripts/brokers`.
//! `FERRYBUS_LAUNCHER` set to `docker` or `native` chooses between the last two, and
//! `FERRYBUS_NAME_LAUNCHER` does so for one broker.

#[cfg(feature = "containers")]
mod container;
#[cfg(feature = "containers")]
mod engine;
#[cfg(feature = "containers")]
mod interrupt;
mod native;

use std::net::{SocketAddr, TcpListener};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU16, Ordering};

use anyhow::{Context as _, Result};

/// A server that this process may kill. Dropping it stops what this process started.
trait Control: Send + Sync {
    fn kill(&self) -> Result<()>;
    fn restart(&self) -> Result<()>;
}

/// A running broker.
pub struct TestBroker {
    /// Its name in `scripts/brokers`.
    pub name: String,
    /// Its URL.
    pub url: String,
    /// The server and its version.
    pub server: String,
    /// `url`, `testcontainers` or `native`.
    pub launcher: &'static str,
    /// Where a proxy must listen and connect, if the server tells clients which address to use.
    detour: Option<[u16; 2]>,
    control: Option<Box<dyn Control>>,
}

#[cfg(feature = "containers")]
fn setting(name: &str) -> Option<String> {
    std::env::var(format!("FERRYBUS_{}", name.to_uppercase()))
        .ok()
        .filter(|value| !value.is_empty())
}

fn loopback(port: u16) -> SocketAddr {
    ([127, 0, 0, 1], port).into()
}

/// They are below the range of outgoing connections, which could take one before it is used.
fn free_ports<const N: usize>() -> Result<[u16; N]> {
    static NEXT: LazyLock<AtomicU16> = LazyLock::new(|| fastrand::u16(26_000..31_000).into());
    let candidates = (0..1000).map(|_| NEXT.fetch_add(1, Ordering::Relaxed));
    let free = candidates.filter(|port| TcpListener::bind(loopback(*port)).is_ok());
    Vec::from_iter(free.take(N)).try_into().ok().context("no port is free")
}

#[cfg(feature = "containers")]
fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work)
}

/// Looks for a container engine, unless `FERRYBUS_LAUNCHER` is `native`, and reports it on stderr.
///
/// `testcontainers` takes an engine's address only from `DOCKER_HOST`. So if the engine is on
/// another socket than the default, this **restarts the program** with that variable set.
/// [`TestBroker::start`] does the same, so call this first if the program has work before that
/// which it must not repeat. Call it outside a tokio runtime.
#[cfg(feature = "containers")]
pub fn find_engine() {
    if setting("launcher").as_deref() != Some("native") {
        let _ = engine::require();
    }
}

impl TestBroker {
    /// Starts it if need be. Call this outside a tokio runtime, and see [`find_engine`].
    #[cfg(feature = "containers")]
    pub fn start(name: &str) -> Result<Self> {
        if let Some(url) = setting(&format!("{name}_url")) {
            eprintln!("{name}: using the server in FERRYBUS_{}_URL", name.to_uppercase());
            return Ok(Self::running(name, &url));
        }
        // A restart of the program must come before any server has been started.
        find_engine();
        match setting(&format!("{name}_launcher")).or_else(|| setting("launcher")).as_deref() {
            // Microsoft's emulator exists only as an image.
            _ if name == "servicebus" => container::start(name),
            // Its makers publish no image.
            _ if name == "pgbouncer" => native::start(name),
            Some("docker") => container::start(name),
            None if engine::require().is_ok() => container::start(name).or_else(|error| {
                eprintln!("{name} runs natively, because its container did not start: {error:#}");
                native::start(name)
            }),
            None | Some("native") => native::start(name),
            Some(other) => {
                anyhow::bail!("FERRYBUS_LAUNCHER must be `docker` or `native`, not {other:?}")
            }
        }
    }

    /// A server that someone else runs.
    pub fn running(name: &str, url: &str) -> Self {
        let (name, url, server) = (name.to_owned(), url.to_owned(), "your own".to_owned());
        Self { name, url, server, launcher: "url", detour: None, control: None }
    }

    /// Starts any server of `scripts/brokers`, and never another.
    pub fn native(name: &str) -> Result<Self> {
        native::start(name)
    }

    /// Whether it is a disposable one, with the users and settings that this repository gives it.
    pub fn is_ours(&self) -> bool {
        self.control.is_some()
    }

    /// Where a proxy must listen, where it must connect, and a URL that leads through it.
    pub fn proxy(&self) -> Result<(SocketAddr, SocketAddr, String)> {
        let after_host = self.url.split_once("127.0.0.1:").unwrap_or_default().1;
        let direct: u16 = after_host.split(['/', ';', '?']).next().unwrap_or_default().parse()?;
        let [listen, upstream] =
            self.detour.unwrap_or([free_ports::<1>()?[0], direct]).map(loopback);
        Ok((listen, upstream, self.url.replace(&loopback(direct).to_string(), &listen.to_string())))
    }

    /// Kills the server, and keeps its data.
    pub fn kill(&self) -> Result<()> {
        self.control.iter().try_for_each(|control| control.kill())
    }

    /// Starts it again after a kill.
    pub fn restart(&self) -> Result<()> {
        self.control.iter().try_for_each(|control| control.restart())
    }
}
