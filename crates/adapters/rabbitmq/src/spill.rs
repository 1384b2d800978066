//! Keeps deliveries in memory up to a limit, and past that in temporary files that have no name.
//!
//! RabbitMQ limits a prefetch by count alone, so nothing else bounds the bytes that it sends.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Once, Weak};

use bytes::Bytes;
use ferrybus_core::{Error, ErrorKind, Result};
use parking_lot::Mutex;

use crate::connection::{Content, Layout};

/// A file is freed only with its last message, so none may grow for ever.
const FILE_BYTES: u64 = 64 << 20;

pub(crate) struct Spill {
    limit: usize,
    in_memory: Arc<AtomicUsize>,
    newest: Mutex<Weak<Mutex<File>>>,
    warned: Once,
}

pub(crate) struct Kept {
    layout: Layout,
    place: Place,
}

enum Place {
    Memory { bytes: Bytes, total: Arc<AtomicUsize> },
    Disk { file: Arc<Mutex<File>>, start: u64, length: usize },
}

impl Spill {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self {
            limit,
            in_memory: Arc::default(),
            newest: Mutex::default(),
            warned: Once::new(),
        })
    }

    /// It may block for a write, which slows the connection down as it should.
    pub fn keep(&self, Content { bytes, layout }: Content) -> Kept {
        if self.in_memory.load(Ordering::Relaxed) >= self.limit {
            match self.write(&bytes) {
                Ok(place) => return Kept { layout, place },
                Err(error) => self.warned.call_once(|| {
                    tracing::warn!(%error, "cannot write a temporary file, so prefetched messages stay in memory");
                }),
            }
        }
        self.in_memory.fetch_add(bytes.len(), Ordering::Relaxed);
        Kept { layout, place: Place::Memory { bytes, total: self.in_memory.clone() } }
    }

    fn write(&self, bytes: &[u8]) -> io::Result<Place> {
        let mut newest = self.newest.lock();
        let file = match newest.upgrade() {
            Some(file) => file,
            None => Arc::new(Mutex::new(tempfile::tempfile()?)),
        };
        let start = {
            let mut file = file.lock();
            let start = file.seek(SeekFrom::End(0))?;
            file.write_all(bytes).map(|()| start)?
        };
        *newest = if start < FILE_BYTES { Arc::downgrade(&file) } else { Weak::new() };
        Ok(Place::Disk { file, start, length: bytes.len() })
    }
}

impl Kept {
    pub fn size(&self) -> usize {
        match &self.place {
            Place::Memory { bytes, .. } => bytes.len(),
            Place::Disk { length, .. } => *length,
        }
    }

    pub fn has_body(&self) -> bool {
        self.size() > self.layout.body_at
    }

    pub fn load(&self) -> Result<Content> {
        let bytes = match &self.place {
            Place::Memory { bytes, .. } => bytes.clone(),
            Place::Disk { file, start, length } => {
                let (mut file, mut bytes) = (file.lock(), vec![0; *length]);
                let read =
                    file.seek(SeekFrom::Start(*start)).and_then(|_| file.read_exact(&mut bytes));
                read.map(|()| bytes.into()).map_err(|cause| {
                    Error::new(
                        ErrorKind::Unavailable,
                        format!("cannot read a temporary file: {cause}"),
                    )
                    .with_source(cause)
                })?
            }
        };
        Ok(Content { bytes, layout: self.layout })
    }
}

impl Drop for Kept {
    fn drop(&mut self) {
        if let Place::Memory { bytes, total } = &self.place {
            total.fetch_sub(bytes.len(), Ordering::Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_past_the_limit_takes_no_memory_and_comes_back() {
        let spill = Spill::new(150);
        let content = |byte| Content { bytes: vec![byte; 100].into(), layout: Layout::default() };
        let kept = Vec::from_iter((0..5).map(|byte| spill.keep(content(byte))));
        assert_eq!(spill.in_memory.load(Ordering::Relaxed), 200);
        assert!(
            (0..).zip(&kept).all(|(byte, kept)| kept.load().unwrap().bytes == content(byte).bytes)
        );
        drop(kept);
        assert_eq!(spill.in_memory.load(Ordering::Relaxed), 0);
        assert!(spill.newest.lock().upgrade().is_none(), "the file is gone");
    }
}
