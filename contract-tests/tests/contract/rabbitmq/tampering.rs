//! A proxy that changes AMQP frames, to make what no well-behaved client or this server would.

use anyhow::{Context as _, Result};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

/// Changes a whole frame in place.
pub type Change = fn(&mut [u8]);

pub struct Tamperer {
    pub url: String,
    _accepting: JoinSet<()>,
}

pub fn find(frame: &[u8], text: &str) -> Option<usize> {
    frame.windows(text.len()).position(|window| window == text.as_bytes())
}

impl Tamperer {
    pub async fn start(url: &str, to_server: Change, to_client: Change) -> Result<Self> {
        let address = url.split(['@', '?']).nth(1).context("no address")?.to_owned();
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let (url, mut accepting) =
            (url.replace(&address, &listener.local_addr()?.to_string()), JoinSet::new());
        accepting.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                connections.spawn(relay(client, address.clone(), to_server, to_client));
            }
        });
        Ok(Self { url, _accepting: accepting })
    }
}

async fn relay(
    mut client: TcpStream,
    address: String,
    to_server: Change,
    to_client: Change,
) -> Result<()> {
    let (mut server, mut greeting) = (TcpStream::connect(address).await?, [0; 8]);
    client.set_nodelay(true).and(server.set_nodelay(true))?;
    client.read_exact(&mut greeting).await?;
    server.write_all(&greeting).await?;
    let (client, server) = (client.into_split(), server.into_split());
    tokio::try_join!(pass(client.0, server.1, to_server), pass(server.0, client.1, to_client))
        .map(drop)
}

async fn pass(mut from: OwnedReadHalf, mut to: OwnedWriteHalf, change: Change) -> Result<()> {
    loop {
        let mut frame = vec![0; 7];
        from.read_exact(&mut frame).await?;
        frame.resize(8 + u32::from_be_bytes(frame[3..].try_into()?) as usize, 0);
        from.read_exact(&mut frame[7..]).await?;
        change(&mut frame);
        to.write_all(&frame).await?;
    }
}
