//! The handler of `consume`. A message is done only once the reader has taken its output.

use std::io::{self, IsTerminal};
use std::time::Duration;

use ferrybus::{Context, HandlerError, HandlerResult, Message};
use parking_lot::Mutex;
use tokio::sync::{RwLock, watch};
use tokio::time::timeout;

use super::exec::Exec;
use super::output::{Broken, Output, Writing};
use crate::terminal::printable;

pub struct Worker {
    exec: Option<Exec>,
    pub output: Output,
    /// How long a call may wait for the reader, where the broker limits how long a message is held.
    longest_call: Duration,
    /// Messages that were handled, but went back to the broker before the reader took their output.
    /// They are not handled again when they return.
    unread: Mutex<Vec<(Message, Writing)>>,
    /// Each call has a share, for as long as it may still succeed.
    busy: RwLock<()>,
    is_stopping: watch::Receiver<bool>,
}

/// A handled message. If its call is dropped, it joins the unread ones.
struct Handled<'a>(&'a Worker, Option<(Message, Writing)>);

impl Drop for Handled<'_> {
    fn drop(&mut self) {
        self.0.unread.lock().extend(self.1.take());
    }
}

fn line(message: &Message) -> Vec<u8> {
    match io::stdout().is_terminal() {
        true => format!("{}\n", printable(message.body())).into(),
        false => [message.body(), b"\n"].concat(),
    }
}

impl Worker {
    pub fn new(
        exec: Option<Exec>,
        longest_call: Duration,
        is_stopping: watch::Receiver<bool>,
    ) -> Self {
        let (output, unread, busy) = Default::default();
        Self { exec, output, longest_call, unread, busy, is_stopping }
    }

    /// Waits until no call that may still succeed is running.
    pub async fn idle(&self) {
        drop(self.busy.write().await);
    }

    async fn work(&self, message: Message, cx: Context) -> Result<HandlerResult, Broken> {
        // No command starts while the reader has paused, or it might be cut off and run again.
        self.output.caught_up().await?;
        let earlier = self.unread.lock().extract_if(.., |it| it.0 == message).next();
        let (result, writing) = match (earlier, &self.exec) {
            (Some((_, writing)), _) => (Ok(()), writing),
            (None, Some(exec)) => exec.handle(&message, &cx, &self.output).await?,
            (None, None) => (Ok(()), self.output.write(None, line(&message))),
        };
        if result.is_err() {
            return writing.await.unwrap_or(Err(Broken)).map(|()| result);
        }
        let mut handled = Handled(self, None);
        let written = (&mut handled.1.insert((message, writing)).1).await;
        handled.1 = None;
        written.unwrap_or(Err(Broken)).map(Ok)
    }

    pub async fn handle(&self, message: Message, cx: Context) -> HandlerResult {
        let busy = self.busy.read().await;
        match timeout(self.longest_call, self.work(message, cx)).await {
            Ok(Ok(result)) => return result,
            Ok(Err(Broken)) => {
                // A stop for this failure cancels the call, so the message goes straight back.
                drop(busy);
                drop(self.is_stopping.clone().wait_for(|it| *it).await);
            }
            Err(_) => {}
        }
        Err(HandlerError::unavailable("nothing is reading the output"))
    }
}
