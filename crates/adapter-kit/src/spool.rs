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
    /// A write that was repeated leaves two handles with one id.
    handles: HashMap<Arc<str>, Vec<L>>,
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

    /// Stores one. Every `push` comes before any `next_page`.
    pub async fn push(&mut self, letter: &DeadLetter, handle: L) -> Result<()> {
        if let Some(handles) = self.handles.get_mut(letter.id()) {
            handles.push(handle);
            return Ok(());
        }
        let (json, id, start) = (letter.to_json(), Arc::<str>::from(letter.id()), self.length);
        self.file.write_all(json.as_bytes()).await.map_err(failed)?;
        self.length += json.len() as u64;
        self.handles.insert(id.clone(), vec![handle]);
        self.entries.push(Entry {
            id,
            failed_at: letter.failure().last_failed_at(),
            sequence: letter.failure().sequence(),
            place: start..self.length,
        });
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
    pub fn loans(&self, id: &str) -> Result<&[L]> {
        self.handles.get(id).map(Vec::as_slice).ok_or_else(|| errors::taken(id))
    }

    /// Forgets a dead letter, and returns its handles.
    pub fn remove(&mut self, id: &str) -> Vec<L> {
        self.handles.remove(id).unwrap_or_default()
    }
}

fn read_at(file: &mut File, place: Range<u64>) -> io::Result<Vec<u8>> {
    let mut json = vec![0; (place.end - place.start) as usize];
    file.seek(SeekFrom::Start(place.start))?;
    file.read_exact(&mut json).map(|()| json)
}
