//! `ferrybus console`: web pages for dead letters, groups and sagas.

mod answer;
mod groups;
mod guard;
mod job;
mod routes;
mod sagas;
mod search;
mod snapshot;
mod state;

use std::io::{self, Write};
use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, Result};
use clap::Args;
use ferrybus::saga::{self, Sagas};
use ferrybus::shutdown_signal;
use tokio::net::TcpListener;

use self::guard::Guard;
use self::state::Console;
use crate::database::DatabaseUrl;
use crate::session::{self, Intent, OperatorSession, Scope};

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
    session: session::Options,
}

pub async fn run(broker: Option<&str>, options: Options) -> Result<()> {
    let Options { listen, token, hosts, read_only, database, scope, session } = options;
    let guard = Guard::new(listen.ip(), hosts, token)?;
    let listener =
        TcpListener::bind(listen).await.with_context(|| format!("cannot listen on {listen}"))?;
    let session = OperatorSession::open(
        broker,
        session,
        if read_only { Intent::Other } else { Intent::Replay },
    )
    .await?;
    // The variable may name a database that has only an outbox.
    let sagas = match if database.is_given() { Some(database.existing().await?) } else { None } {
        Some(pool) if saga::SCHEMA.is_current(&pool).await? => Some(Sagas::open(pool).await?),
        _ => None,
    };
    let (snapshot, turn, job) = Default::default();
    let (console, terminated) = (
        Arc::new(Console { session, sagas, scope, read_only, snapshot, turn, job }),
        shutdown_signal(),
    );
    crate::stderr::never_block();
    writeln!(io::stdout(), "http://{}/", listener.local_addr()?)?;
    tokio::select! {
        served = axum::serve(listener, routes::all(console.clone(), guard)).into_future() => served?,
        () = terminated => {}
    }
    console.stop_job();
    tokio::select! {
        _idle = console.turn.lock() => console.session.close().await,
        () = shutdown_signal() => {}
    }
    Ok(())
}
