//! A proxy that always passes requests on, and can keep the replies back.

use std::sync::Arc;

use anyhow::Result;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{RwLock, RwLockWriteGuard};
use tokio::task::JoinSet;

#[derive(Default)]
pub struct ReplyGate {
    gate: Arc<RwLock<()>>,
    accepting: JoinSet<()>,
}

impl ReplyGate {
    /// Both ports are on loopback.
    pub async fn forward(&mut self, listen: u16, upstream: u16) -> Result<()> {
        let (listener, gate) = (TcpListener::bind(("127.0.0.1", listen)).await?, self.gate.clone());
        self.accepting.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                connections.spawn(relay(client, upstream, gate.clone()));
            }
        });
        Ok(())
    }

    /// Replies wait until the guard is dropped.
    pub async fn close(&self) -> RwLockWriteGuard<'_, ()> {
        self.gate.write().await
    }
}

async fn relay(mut client: TcpStream, upstream: u16, gate: Arc<RwLock<()>>) -> Result<()> {
    let mut server = TcpStream::connect(("127.0.0.1", upstream)).await?;
    let ((mut requests, mut to_client), (mut replies, mut to_server)) =
        (client.split(), server.split());
    let replying = async {
        let mut bytes = Vec::new();
        while replies.read_buf(&mut bytes).await? > 0 {
            drop(gate.read().await);
            to_client.write_all(&std::mem::take(&mut bytes)).await?;
        }
        Ok(())
    };
    tokio::select! {
        copied = tokio::io::copy(&mut requests, &mut to_server) => Ok(copied.map(drop)?),
        replied = replying => replied,
    }
}
