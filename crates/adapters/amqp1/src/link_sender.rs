//! Sending to one address.

use std::sync::Arc;

use fe2o3_amqp::Sender;
use fe2o3_amqp::link::SendError;
use ferrybus_adapter_kit::{Envelope, QueueSender};
use ferrybus_core::Result;
use ferrybus_core::adapter::async_trait;
use tokio::sync::Mutex;

use crate::connection::{Attached, Peer};
use crate::errors::{Cause, in_time};
use crate::transport::{outcome, write};
use crate::wire;

pub(crate) struct LinkSender {
    pub peer: Arc<Peer>,
    pub address: String,
    pub is_ordered: bool,
    /// It is out of here while transfers are written. So one that fails or is dropped halfway
    /// through a message is never used again.
    link: Mutex<Option<Attached<Sender>>>,
}

impl LinkSender {
    pub fn new(peer: Arc<Peer>, address: String, is_ordered: bool) -> Self {
        Self { peer, address, is_ordered, link: Mutex::default() }
    }

    /// Adds each result as it comes.
    async fn send(&self, envelopes: &[Envelope], results: &mut Vec<Result<()>>) -> Result<()> {
        let mut answers = Vec::with_capacity(envelopes.len());
        {
            let mut slot = self.link.lock().await;
            let mut sender = match slot.take().filter(|sender| !sender.session.is_ended()) {
                Some(sender) => sender,
                None => self.peer.sender(&self.address).await?,
            };
            for envelope in envelopes {
                let message = wire::encode(envelope, self.is_ordered, self.peer.is_service_bus());
                answers.push(
                    match in_time(async { Ok(write(&mut sender.link, message).await) }).await? {
                        Err(cause @ SendError::MessageSizeExceeded(_)) => Err(cause.into_error()),
                        written => Ok(written.map_err(Cause::into_error)?),
                    },
                );
            }
            *slot = Some(sender);
        }
        for answer in answers {
            results.push(match answer {
                Ok(answer) => outcome(in_time(async { Ok(answer.await) }).await?),
                Err(error) => Err(error),
            });
        }
        Ok(())
    }
}

#[async_trait]
impl QueueSender for LinkSender {
    async fn put(&self, envelopes: &[Envelope]) -> Vec<Result<()>> {
        let mut results = Vec::with_capacity(envelopes.len());
        if let Err(error) = self.send(envelopes, &mut results).await {
            results.resize(envelopes.len(), Err(error));
        }
        results
    }
}
