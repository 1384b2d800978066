//! `ferrybus console`: web pages for dead letters and sagas.

mod guard;
mod job;
mod routes;
mod sagas;
mod search;
mod snapshot;

use std::io::{self, Write};
use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, Result};
use clap::Args;
use ferrybus::saga::{self, Sagas};
use ferrybus::sqlx::Any;
use tokio::net::TcpListener;
use tokio::sync::{Mutex, watch};

use self::guard::Guard;
use self::job::Job;
use self::snapshot::Snapshot;
use crate::database::DatabaseUrl;
use crate::desk::{self, Desk, Intent, Scope};
use crate::terminal::termination;

#[derive(Args)]
pub struct Options {
    /// Where to listen; any address but loopback needs a token
    #[arg(long, value_name = "IP:PORT", default_value = "127.0.0.1:7878")]
    listen: SocketAddr,
    /// A secret of 16 characters or more, which each visitor must give
    #[arg(long, env = "FERRYBUS_CONSOLE_TOKEN", hide_env_values = true)]
    token: Option<String>,
    /// A name that browsers reach it by, as behind a proxy; needs a token, and may be repeated
    #[arg(long = "allow-host", value_name = "NAME")]
    hosts: Vec<String>,
    /// Refuse every change
    #[arg(long)]
    read_only: bool,
    #[command(flatten)]
    database: DatabaseUrl,
    #[command(flatten)]
    scope: Scope,
    #[command(flatten)]
    desk: desk::Options,
}

struct Console {
    desk: Desk,
    sagas: Option<Sagas<Any>>,
    scope: Scope,
    read_only: bool,
    /// Most brokers show dead letters only by lending them all, so the page searches a copy.
    snapshot: watch::Sender<Arc<Snapshot>>,
    /// Held while the broker's dead letters are in use, since two scans would get in each other's way.
    turn: Arc<Mutex<()>>,
    /// The latest bulk action.
    job: watch::Sender<Option<Job>>,
}

pub async fn run(broker: Option<&str>, options: Options) -> Result<()> {
    let Options { listen, token, hosts, read_only, database, scope, desk } = options;
    let guard = Guard::new(listen.ip(), hosts, token)?;
    let listener =
        TcpListener::bind(listen).await.with_context(|| format!("cannot listen on {listen}"))?;
    let desk =
        Desk::open(broker, desk, if read_only { Intent::Other } else { Intent::Replay }).await?;
    // The variable may name a database that has only an outbox.
    let sagas = match if database.is_given() { Some(database.existing().await?) } else { None } {
        Some(pool) if saga::SCHEMA.is_current(&pool).await? => Some(Sagas::open(pool).await?),
        _ => None,
    };
    let (snapshot, turn, job) = Default::default();
    let (console, terminated) =
        (Arc::new(Console { desk, sagas, scope, read_only, snapshot, turn, job }), termination()?);
    writeln!(io::stdout(), "http://{}/", listener.local_addr()?)?;
    tokio::select! {
        served = axum::serve(listener, routes::all(console.clone(), guard)).into_future() => served?,
        () = terminated => {}
    }
    console.stop_job();
    tokio::select! {
        _idle = console.turn.lock() => console.desk.close().await,
        () = termination()? => {}
    }
    Ok(())
}
