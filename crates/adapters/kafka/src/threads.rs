//! Keeps librdkafka's blocking calls off async threads.

use std::ops::Deref;
use std::sync::Arc;

use ferrybus_core::{Error, ErrorKind, Result};

pub(crate) async fn blocking<T: Send + 'static>(
    call: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(call)
        .await
        .map_err(|cause| Error::new(ErrorKind::Other, cause.to_string()).with_source(cause))?
}

/// Drops a client on a thread of its own, since that can block for seconds.
pub(crate) struct Detached<T: Send + 'static>(Option<T>);

impl<T: Send> Detached<T> {
    pub fn new(client: T) -> Arc<Self> {
        Arc::new(Self(Some(client)))
    }
}

impl<T: Send> Deref for Detached<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("it is taken only in drop")
    }
}

impl<T: Send> Drop for Detached<T> {
    fn drop(&mut self) {
        let client = self.0.take();
        // With no thread to be had, the client is dropped here.
        let _ =
            std::thread::Builder::new().name("ferrybus-close".into()).spawn(move || drop(client));
    }
}
