//! A TCP proxy that puts faults between an adapter and its broker.
//!
//! It knows no protocol. To strike between two steps of an adapter, a case makes one of them large,
//! such as the copy of a large message. The proxy stops that step, and lets all small ones through.

use std::time::Duration;

use anyhow::Result;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::target::Detour;

/// A transfer is large if this much comes within `BURST`.
pub(crate) const LARGE: usize = 16 << 10;
const BURST: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Network {
    Open,
    Cut,
    Silent,
    /// It cuts a connection in the middle of a large transfer to the broker.
    CutsUploads,
    /// It holds the rest of such a transfer back, until the network changes.
    StallsUploads,
    /// It cuts a connection in the middle of a large transfer from the broker.
    CutsDownloads,
}

#[derive(Clone)]
pub(crate) struct Faults {
    network: watch::Sender<Network>,
    /// How many large transfers it has stopped.
    strikes: watch::Sender<usize>,
}

pub(crate) struct Proxy {
    faults: Faults,
    _accepting: JoinSet<()>,
}

impl Proxy {
    pub async fn start(detour: &Detour) -> Result<Self> {
        let (listener, upstream) = (TcpListener::bind(detour.listen).await?, detour.upstream);
        let faults =
            Faults { network: watch::Sender::new(Network::Open), strikes: watch::Sender::new(0) };
        let (mut accepting, shared) = (JoinSet::new(), faults.clone());
        accepting.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                connections.spawn(shared.clone().relay(client, upstream));
            }
        });
        Ok(Self { faults, _accepting: accepting })
    }

    pub fn set(&self, network: Network) {
        self.faults.network.send_replace(network);
    }

    /// Waits until it has stopped a large transfer.
    pub async fn struck(&self) {
        drop(self.faults.strikes.subscribe().wait_for(|strikes| *strikes > 0).await);
    }
}

impl Faults {
    async fn relay(self, mut client: TcpStream, upstream: std::net::SocketAddr) -> Result<()> {
        let mut server = TcpStream::connect(upstream).await?;
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
        let mut network = self.network.subscribe();
        let fault = tokio::select! {
            biased;
            fault = network.wait_for(|it| matches!(it, Network::Cut | Network::Silent)) => *fault?,
            ended = self.pump(from_client, to_server, &[Network::CutsUploads, Network::StallsUploads]) => return ended,
            ended = self.pump(from_server, to_client, &[Network::CutsDownloads]) => return ended,
        };
        if fault == Network::Silent {
            // As behind a firewall that forgot it, the connection stays open and never works again.
            sleep(Duration::from_secs(600)).await;
        }
        Ok(())
    }

    /// Copies one direction, in which `faults` strike.
    async fn pump(
        &self,
        mut from: ReadHalf<'_>,
        mut to: WriteHalf<'_>,
        faults: &[Network],
    ) -> Result<()> {
        let mut buffer = vec![0; 4 * LARGE];
        while let mut length @ 1.. = from.read(&mut buffer).await? {
            let (network, mut sent) = (*self.network.borrow(), 0);
            if faults.contains(&network) {
                sleep(BURST).await;
                length += from.try_read(&mut buffer[length..]).unwrap_or(0);
            }
            if faults.contains(&network) && length >= LARGE {
                // A small step that went just ahead of it gets through, and has time to take effect.
                sent = LARGE / 2;
                to.write_all(&buffer[..sent]).await?;
                sleep(5 * BURST).await;
                self.strikes.send_modify(|strikes| *strikes += 1);
                if network != Network::StallsUploads {
                    break;
                }
                self.network.subscribe().wait_for(|now| *now != network).await.map(drop)?;
            }
            to.write_all(&buffer[sent..length]).await?;
        }
        Ok(())
    }
}
