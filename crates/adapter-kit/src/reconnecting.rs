//! A client that is replaced when its connection ends.

use std::time::Duration;

use ferrybus_core::{Error, ErrorKind, Result};
use tokio::sync::Mutex;
use tokio_util::sync::CancellationToken;

/// Tells a [`Reconnecting`] that the client which it was made with has lost its connection.
#[derive(Clone)]
pub struct Disconnect(CancellationToken);

impl Disconnect {
    /// Fails the client's calls at once, and has the next call connect again.
    pub fn notify(&self) {
        self.0.cancel();
    }

    /// Waits until the connection has been lost. Cancel-safe.
    pub async fn notified(&self) {
        self.0.cancelled().await;
    }
}

/// Holds one client at a time. So a call fails as soon as its connection is lost, and each new
/// connection can read certificates and credentials again. Limit the client's own reconnecting, or
/// it may send what it had queued long after the call has failed.
pub struct Reconnecting<C> {
    current: Mutex<Option<(C, CancellationToken)>>,
    timeout: Duration,
}

impl<C: Clone> Reconnecting<C> {
    /// Each call may take this long, connecting included.
    pub fn new(timeout: Duration) -> Self {
        Self { current: Mutex::default(), timeout }
    }

    async fn client<F>(
        &self,
        connect: impl FnOnce(Disconnect) -> F,
    ) -> Result<(C, CancellationToken)>
    where
        F: Future<Output = Result<C>>,
    {
        let mut current = self.current.lock().await;
        let live = match current.take().filter(|(_, lost)| !lost.is_cancelled()) {
            Some(live) => live,
            None => {
                let lost = CancellationToken::new();
                (connect(Disconnect(lost.clone())).await?, lost)
            }
        };
        Ok(current.insert(live).clone())
    }

    /// Runs `connect` if there is no live client, and then `work`. It fails with a temporary error if
    /// the connection is lost or the time is up. It is cancel-safe if both are.
    pub async fn call<T, F, G>(
        &self,
        connect: impl FnOnce(Disconnect) -> F,
        work: impl FnOnce(C) -> G,
    ) -> Result<T>
    where
        F: Future<Output = Result<C>>,
        G: Future<Output = Result<T>>,
    {
        let working = async {
            let (client, lost) = self.client(connect).await?;
            let outcome = lost.run_until_cancelled(work(client)).await;
            outcome.unwrap_or_else(|| {
                Err(Error::new(ErrorKind::Unavailable, "the connection was lost"))
            })
        };
        tokio::time::timeout(self.timeout, working).await.unwrap_or_else(|_| {
            let text = format!("the broker did not answer within {:?}", self.timeout);
            Err(Error::new(ErrorKind::Timeout, text))
        })
    }

    /// The live client, for work that outlasts a call, and what tells of its end. The caller sets
    /// the deadline.
    pub async fn hold<F>(&self, connect: impl FnOnce(Disconnect) -> F) -> Result<(C, Disconnect)>
    where
        F: Future<Output = Result<C>>,
    {
        self.client(connect).await.map(|(client, lost)| (client, Disconnect(lost)))
    }

    /// Drops the client.
    pub async fn close(&self) {
        self.current.lock().await.take();
    }
}
