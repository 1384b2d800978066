//! Notes of suspects that are running alone.
//!
//! A note is a small message in the group's `trials` queue. It is acknowledged when the trial ends,
//! so each note that is found there stands for a process that died.

use std::sync::Mutex;

use ferrybus_core::adapter::fingerprint;
use ferrybus_core::{Message, Result};
use ferrybus_support::lock;
use lapin::options::{BasicAckOptions, BasicGetOptions, BasicNackOptions};

use crate::connection::{Channel, failed};
use crate::link::{Link, Publication};
use crate::properties::Properties;

/// There is normally one note or none, and each costs a round trip.
const MOST_NOTES: usize = 256;

pub(crate) struct Trials {
    channel: Channel,
    /// The delivery tags of the running suspect's notes.
    held: Mutex<Vec<u64>>,
}

impl Trials {
    pub fn new(channel: Channel) -> Self {
        Self { channel, held: Mutex::default() }
    }

    pub async fn begin(&self, link: &Link, queue: &str, message: &Message) -> Result<u32> {
        let note = format!("{:016x}", fingerprint(message));
        let publication =
            Publication::to_queue(queue, note.as_bytes(), Ok(Properties::persistent().encode()));
        link.enqueue_promptly(vec![publication]).await.into_iter().collect::<Result<()>>()?;
        let (mut count, mut others) = (0_u32, Vec::new());
        for _ in 0..MOST_NOTES {
            let Some(found) = self
                .channel
                .basic_get(queue.into(), BasicGetOptions::default())
                .await
                .map_err(failed)?
            else {
                break;
            };
            if found.data == note.as_bytes() {
                lock(&self.held).push(found.delivery_tag);
                count += 1;
            } else {
                others.push(found.delivery_tag);
            }
        }
        for tag in others {
            self.channel
                .basic_nack(tag, BasicNackOptions { multiple: false, requeue: true })
                .await
                .map_err(failed)?;
        }
        Ok(count.saturating_sub(1))
    }

    pub async fn end(&self) -> Result<()> {
        let held = std::mem::take(&mut *lock(&self.held));
        for tag in held {
            self.channel.basic_ack(tag, BasicAckOptions::default()).await.map_err(failed)?;
        }
        Ok(())
    }
}
