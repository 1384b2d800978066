//! Notes of suspects that are running alone.
//!
//! A note is a small message that names the suspect. It is deleted when the trial ends, so each
//! older one stands for a process that died. A note that is missed only costs one more crash.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use ferrybus_core::adapter::{fingerprint, unix_millis};
use ferrybus_core::{Message, Result};

use crate::Queue;

/// A fetch may show only some of a queue.
const LOOKS: usize = 3;

#[derive(Clone)]
pub(crate) struct Trial {
    queue: Arc<dyn Queue>,
    suspect: String,
    note: String,
}

impl Trial {
    pub fn new(queue: Arc<dyn Queue>, message: &Message) -> Self {
        let suspect = format!("{:016x}", fingerprint(message));
        Self { queue, note: format!("{suspect} {}", unix_millis(SystemTime::now())), suspect }
    }

    pub async fn begin(&self) -> Result<u32> {
        let note = Message::new(self.note.clone()).into();
        self.queue.put(&[note]).await.into_iter().collect::<Result<()>>()?;
        let notes = self.find().await?;
        Ok(notes.keys().filter(|note| **note != self.note.as_bytes()).count() as u32)
    }

    pub async fn end(&self) -> Result<()> {
        let handles = Vec::from_iter(self.find().await?.into_values());
        self.queue.delete(&handles).await.into_iter().collect()
    }

    /// The suspect's notes and their handles. They stay visible, as the process may die at any time.
    async fn find(&self) -> Result<HashMap<Vec<u8>, String>> {
        let mut notes = HashMap::new();
        for _ in 0..LOOKS {
            let most = self.queue.fetch_limit();
            for found in self.queue.fetch(most, Duration::ZERO, Duration::from_secs(1)).await? {
                let note = found.parcel.message.body();
                if note.starts_with(self.suspect.as_bytes()) {
                    notes.insert(note.to_vec(), found.handle);
                }
            }
            if notes.contains_key(self.note.as_bytes()) {
                break;
            }
        }
        Ok(notes)
    }
}
