use async_trait::async_trait;

use crate::{Message, Result};

/// A temporary subscription, or a bus's channel for replies. Nothing is acknowledged, and the
/// runtime reads it without pause, so it needs no flow control.
#[async_trait]
pub trait Listener: Send {
    /// Waits for messages, which come in the order of each key. It may return none.
    ///
    /// It must fail if it may have missed one. The runtime then closes it, opens another, and tells
    /// the application of the gap. The future is dropped only before `close`.
    async fn receive(&mut self) -> Result<Vec<Message>>;

    /// Deletes what it created. If this future or the listener is dropped, or after a crash, that
    /// must go by itself in the end.
    async fn close(&mut self) {}
}

/// The headers by which a reply finds its request.
#[derive(Clone, Copy, Debug)]
pub struct ReplyHeaders {
    /// On a request: where its reply goes.
    pub address: &'static str,
    /// On a request, and repeated on its reply.
    pub correlation: &'static str,
}

impl Default for ReplyHeaders {
    fn default() -> Self {
        Self { address: "ce_replyto", correlation: "ce_requestid" }
    }
}

/// A broker's way to send a reply to one connection, and to no other. Any of its futures may be dropped.
#[async_trait]
pub trait DirectReplies: Send + Sync {
    /// Others than the default, if the broker's own clients have a convention.
    fn headers(&self) -> ReplyHeaders {
        ReplyHeaders::default()
    }

    /// Opens a channel, and returns its address once a reply that is sent there would arrive.
    async fn open(&self) -> Result<(String, Box<dyn Listener>)>;

    /// Refuses an address through which a requester could misuse the responder's rights. It is the
    /// requester's text, and is checked before the request is handled.
    fn check_address(&self, address: &str) -> Result<()>;

    /// Sends a reply to a checked address. One that has gone is no error.
    async fn send(&self, address: &str, reply: &Message) -> Result<()>;
}
