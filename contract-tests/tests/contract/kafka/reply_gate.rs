//! A proxy that passes every request on, and can keep back the replies to Produce requests.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Notify, RwLock, RwLockWriteGuard};
use tokio::task::JoinSet;

const PRODUCE: [u8; 2] = [0, 0];

#[derive(Default)]
struct Gate {
    open: RwLock<()>,
    holding: Notify,
}

pub struct ReplyGate {
    gate: Arc<Gate>,
    _accepting: JoinSet<()>,
}

impl ReplyGate {
    /// Both ports are on loopback.
    pub async fn forward(listen: u16, upstream: u16) -> Result<Self> {
        let listener = TcpListener::bind(("127.0.0.1", listen)).await?;
        let (gate, mut accepting) = (Arc::<Gate>::default(), JoinSet::new());
        let shared = gate.clone();
        accepting.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                connections.spawn(relay(client, upstream, shared.clone()));
            }
        });
        Ok(Self { gate, _accepting: accepting })
    }

    /// Replies wait until the guard is dropped.
    pub async fn close(&self) -> RwLockWriteGuard<'_, ()> {
        self.gate.open.write().await
    }

    pub async fn holds_a_reply(&self) {
        self.gate.holding.notified().await;
    }
}

/// The frame includes the four bytes of its length.
async fn read_frame(from: &mut (impl AsyncRead + Unpin)) -> Result<Vec<u8>> {
    let length = from.read_u32().await?;
    let mut frame = length.to_be_bytes().to_vec();
    frame.resize(4 + length as usize, 0);
    from.read_exact(&mut frame[4..]).await?;
    Ok(frame)
}

async fn relay(mut client: TcpStream, upstream: u16, gate: Arc<Gate>) -> Result<()> {
    let mut server = TcpStream::connect(("127.0.0.1", upstream)).await?;
    let ((mut requests, mut to_client), (mut replies, mut to_server)) =
        (client.split(), server.split());
    // A reply names its request by a correlation id.
    let produce_ids = Mutex::new(HashSet::new());
    let produce_ids = || produce_ids.lock().unwrap_or_else(PoisonError::into_inner);
    let asking = async {
        loop {
            let request = read_frame(&mut requests).await?;
            if request[4..6] == PRODUCE {
                produce_ids().insert(request[8..12].to_vec());
            }
            to_server.write_all(&request).await?;
        }
    };
    let replying = async {
        loop {
            let reply = read_frame(&mut replies).await?;
            if produce_ids().remove(&reply[4..8]) && gate.open.try_read().is_err() {
                gate.holding.notify_one();
                drop(gate.open.read().await);
            }
            to_client.write_all(&reply).await?;
        }
    };
    tokio::select! {
        ended = asking => ended,
        ended = replying => ended,
    }
}
