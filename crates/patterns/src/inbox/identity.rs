//! What makes two deliveries the same message.

use ferrybus_core::adapter::{envelope, fingerprint, stable_hash};
use ferrybus_core::{Headers, Message};
use ferrybus_database::{Database, Statement};
use ferrybus_runtime::{Context, HandlerError, HandlerResult};
use sha2::{Digest, Sha256};

pub(super) type Identify = dyn Fn(&Message) -> Option<String> + Send + Sync;

pub(super) struct Identity {
    pub hash: [u8; 32],
    /// A hash of the payload, for an id that its sender never promised to be unique.
    pub digest: Option<i64>,
}

impl Identity {
    pub fn of<S>(cx: &Context<S>, identify: Option<&Identify>) -> Result<Self, HandlerError> {
        let (message, source) = (cx.message(), cx.message().source().unwrap_or_default());
        let new = |kind: &str, id: &str, digest| {
            let parts =
                Headers::from_iter([(cx.topic().name(), Some(kind.as_bytes())), (id, None)]);
            Ok(Self { hash: Sha256::digest(parts.as_packed()).into(), digest })
        };
        let id = message.id().filter(|id| !id.is_empty());
        if let Some(id) = id.filter(|_| envelope::is_stamped(message)) {
            new(source, id, None)
        } else if let Some(id) = identify.and_then(|identify| identify(message)) {
            new("\0custom", &id, None)
        } else if let Some(id) = id {
            new(source, id, Some(stable_hash(message.body()) as i64))
        } else if let Some(position) = cx.position() {
            // A topic that is made anew repeats its positions, so the content counts too.
            new("\0position", &format!("{position}-{}", fingerprint(message)), None)
        } else {
            Err(HandlerError::permanent(
                "the message has no id, so a duplicate cannot be told; give it one, or use `identify_by` on the inbox or the orchestrator",
            ))
        }
    }

    /// Refuses to take a message for a duplicate if it only shares its id with another.
    pub async fn check_duplicate<DB: Database>(
        &self,
        connection: &mut DB::Connection,
        group: &str,
    ) -> HandlerResult {
        let Some(digest) = self.digest else { return Ok(()) };
        let sql =
            "SELECT 1 FROM ferrybus_inbox WHERE group_name = $1 AND identity = $2 AND digest <> $3";
        let other = Statement::new(sql).text(group).bytes(&self.hash[..]).number(digest);
        if other.on::<DB>(connection).await?.is_empty() {
            return Ok(());
        }
        Err(HandlerError::permanent(
            "a message with the same id and another payload has been handled; if ids repeat, use `Inbox::identify_by`",
        ))
    }
}
