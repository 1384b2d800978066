//! Dead letters that a scan holds, in a temporary file that has no name. So its memory does not
//! follow their size.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::sync::Arc;
use std::time::SystemTime;

use ferrybus_core::adapter::errors;
use ferrybus_core::{DeadLetter, Error, ErrorKind, Result};
use tokio::io::{AsyncWriteExt, BufWriter};

/// The dead letters of a scan, kept on disk and read back oldest first, since a queue may return them
/// in any order. `L` is whatever removes one from the broker.
pub struct Spool<L> {
    file: BufWriter<tokio::fs::File>,
    length: u64,
    entries: Vec<Entry>,
    /// How many entries have been read.
    read: usize,
    /// A write that was repeated leaves two handles with one id. The number is the entry's place until they are sorted.
    handles: HashMap<Arc<str>, (usize, Vec<L>)>,
}

struct Entry {
    id: Arc<str>,
    failed_at: SystemTime,
    sequence: Option<u64>,
    place: Range<u64>,
}

impl Entry {
    /// A sequence number or a time-ordered id tells more finely than the time. Others stay as they came.
    fn rank(&self) -> (SystemTime, Option<u64>, Option<u128>, u64) {
        let is_ours = |id: &uuid::Uuid| id.get_version_num() == 7;
        let id = uuid::Uuid::try_parse(&self.id).ok().filter(is_ours);
        (self.failed_at, self.sequence, id.map(|id| id.as_u128()), self.place.start)
    }
}

fn failed(cause: impl std::error::Error + Send + Sync + 'static) -> Error {
    Error::new(ErrorKind::Other, format!("cannot keep dead letters in a temporary file: {cause}"))
        .with_source(cause)
}

impl<L> Spool<L> {
    /// An empty one.
    pub fn new() -> Result<Self> {
        let file = BufWriter::with_capacity(1 << 20, tempfile::tempfile().map_err(failed)?.into());
        Ok(Self { file, length: 0, entries: Vec::new(), read: 0, handles: HashMap::new() })
    }

    /// Stores one. Of several with one id, the oldest is shown. Every `push` comes before any `next_page`.
    pub async fn push(&mut self, letter: &DeadLetter, handle: L) -> Result<()> {
        let (json, failure, start) = (letter.to_json(), letter.failure(), self.length);
        self.file.write_all(json.as_bytes()).await.map_err(failed)?;
        self.length += json.len() as u64;
        let (failed_at, sequence) = (failure.last_failed_at(), failure.sequence());
        let entry =
            Entry { id: letter.id().into(), failed_at, sequence, place: start..self.length };
        if let Some((index, handles)) = self.handles.get_mut(letter.id()) {
            handles.push(handle);
            if entry.rank() < self.entries[*index].rank() {
                self.entries[*index] = entry;
            }
            return Ok(());
        }
        self.handles.insert(entry.id.clone(), (self.entries.len(), vec![handle]));
        self.entries.push(entry);
        Ok(())
    }

    /// Reads up to `max` more of those that have not been removed.
    pub async fn next_page(&mut self, max: usize) -> Result<Vec<DeadLetter>> {
        if self.read == 0 {
            self.file.flush().await.map_err(failed)?;
            self.entries.sort_by_cached_key(Entry::rank);
        }
        let unread = self.entries[self.read..].iter().inspect(|_| self.read += 1);
        let left = unread.filter(|entry| self.handles.contains_key(&entry.id));
        let places = Vec::from_iter(left.take(max).map(|entry| entry.place.clone()));
        let mut file = self.file.get_ref().try_clone().await.map_err(failed)?.into_std().await;
        let reading = move || {
            let restore =
                |place| DeadLetter::from_json(&read_at(&mut file, place).map_err(failed)?);
            places.into_iter().map(restore).collect()
        };
        tokio::task::spawn_blocking(reading).await.map_err(failed)?
    }

    /// Starts again from the oldest.
    pub fn rewind(&mut self) {
        self.read = 0;
    }

    /// The handles of a dead letter that has not been removed.
    pub fn handles(&self, id: &str) -> Result<&[L]> {
        self.handles.get(id).map(|it| &it.1[..]).ok_or_else(|| errors::taken(id))
    }

    /// Forgets a dead letter, and returns its handles.
    pub fn remove(&mut self, id: &str) -> Vec<L> {
        self.handles.remove(id).unwrap_or_default().1
    }
}

fn read_at(file: &mut File, place: Range<u64>) -> io::Result<Vec<u8>> {
    let mut json = vec![0; (place.end - place.start) as usize];
    file.seek(SeekFrom::Start(place.start))?;
    file.read_exact(&mut json).map(|()| json)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use ferrybus_core::{FailureKind, FailureRecord, Message};

    use super::*;

    #[tokio::test]
    async fn a_key_that_was_buried_twice_keeps_its_order_whichever_copies_come_first() {
        let bury = |position: u64| {
            let mut failure = FailureRecord::new("t", "g");
            failure.push(FailureKind::Permanent, "refused", Duration::ZERO);
            DeadLetter::of_delivery(Message::new(position.to_string()), failure, Some(position))
        };
        let (copies, mut spool) = ([0, 1, 0, 1].map(bury), Spool::new().unwrap());
        for place in [2, 1, 0, 3] {
            spool.push(&copies[place], place).await.unwrap();
        }
        assert_eq!(spool.next_page(9).await.unwrap(), copies[..2]);
        assert_eq!(spool.remove(copies[0].id()), [2, 0]);
    }
}
