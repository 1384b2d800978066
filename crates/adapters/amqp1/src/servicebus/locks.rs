//! Requests about the locks on one entity's messages and sessions.

use std::sync::Arc;

use fe2o3_amqp::types::primitives::{Array, Value};
use ferrybus_core::{ErrorKind, Result};

use super::status::check;
use crate::connection::Peer;
use crate::link_receiver::LinkReceiver;
use crate::rpc::Rpc;

const TOKENS_A_REQUEST: usize = 1000;

pub(crate) struct Locks {
    peer: Arc<Peer>,
    node: String,
    rpc: Rpc,
}

/// A delivery tag is the lock token, in the byte order of a .NET Guid.
fn tokens(tags: &[Vec<u8>]) -> (&'static str, Value) {
    let token =
        |tag: &Vec<u8>| Some(Value::Uuid(uuid::Uuid::from_slice_le(tag).ok()?.into_bytes().into()));
    ("lock-tokens", Value::Array(Array::from_iter(tags.iter().filter_map(token))))
}

impl Locks {
    pub fn new(peer: Arc<Peer>, address: &str) -> Self {
        let node = format!("{address}/$management");
        Self { peer, rpc: Rpc::new(&node, 8), node }
    }

    async fn call(
        &self,
        operation: &str,
        link: &LinkReceiver,
        fields: Vec<(&str, Value)>,
    ) -> Result<()> {
        let properties = [("operation", operation), ("associated-link-name", &link.name)];
        let body =
            Value::Map(fields.into_iter().map(|(name, value)| (name.into(), value)).collect());
        let connection = self.peer.connection_to(&self.node).await?;
        check(&self.rpc.call(&connection.transport, &properties, body).await?)
    }

    pub async fn renew_messages(&self, link: &LinkReceiver, messages: &[u64]) -> Result<()> {
        for chunk in messages.chunks(TOKENS_A_REQUEST) {
            while let tags @ [_, ..] = &link.tags(chunk)[..] {
                match self.call("com.microsoft:renew-lock", link, vec![tokens(tags)]).await {
                    // One message that has just been accepted fails the whole request.
                    Err(error)
                        if error.kind() == ErrorKind::Conflict
                            && link.tags(chunk).len() < tags.len() => {}
                    Err(error) => return Err(error),
                    Ok(()) => break,
                }
            }
        }
        Ok(())
    }

    /// The client does not tell whether a settlement on the link succeeded. This request does.
    pub async fn complete(&self, link: &LinkReceiver, messages: &[u64]) -> Result<()> {
        for tags in link.tags(messages).chunks(TOKENS_A_REQUEST) {
            let fields = vec![("disposition-status", "completed".into()), tokens(tags)];
            self.call("com.microsoft:update-disposition", link, fields).await?;
        }
        Ok(())
    }

    pub async fn renew_session(&self, link: &LinkReceiver, session: &str) -> Result<()> {
        self.call("com.microsoft:renew-session-lock", link, vec![("session-id", session.into())])
            .await
    }
}
