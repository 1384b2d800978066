//! A TCP proxy that can cut its connections, or go silent without closing them.

use std::time::Duration;

use anyhow::Result;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::target::Detour;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Network {
    Open,
    Cut,
    Silent,
}

pub(crate) struct Proxy {
    network: watch::Sender<Network>,
    _accepting: JoinSet<()>,
}

impl Proxy {
    pub async fn start(detour: &Detour) -> Result<Self> {
        let (listener, upstream) = (TcpListener::bind(detour.listen).await?, detour.upstream);
        let (network, state) = watch::channel(Network::Open);
        let mut accepting = JoinSet::new();
        accepting.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                connections.spawn(relay(client, upstream, state.clone()));
            }
        });
        Ok(Self { network, _accepting: accepting })
    }

    pub fn set(&self, network: Network) {
        self.network.send_replace(network);
    }
}

async fn relay(
    mut client: TcpStream,
    upstream: std::net::SocketAddr,
    mut state: watch::Receiver<Network>,
) -> Result<()> {
    let mut server = TcpStream::connect(upstream).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let fault = tokio::select! {
        biased;
        fault = state.wait_for(|network| *network != Network::Open) => *fault?,
        _ = tokio::io::copy_bidirectional(&mut client, &mut server) => return Ok(()),
    };
    if fault == Network::Silent {
        // As behind a firewall that forgot it, the connection stays open and never works again.
        tokio::time::sleep(Duration::from_secs(600)).await;
    }
    Ok(())
}
