//! Temporary files for messages that are unacknowledged, and will not run for a while. They have no
//! name, so they go with the process, and the broker still has every message in them.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::sync::{Arc, Weak};

use bytes::Bytes;
use ferrybus_core::{Headers, Message};
use parking_lot::Mutex;

use crate::handler::Received;

/// A file is freed only with its last message, so none may grow for ever.
const FILE_BYTES: u64 = 64 << 20;
/// One message that stays keeps a whole file, so a limit on the messages does not bound the disk.
const MOST_FILES: usize = 32;

/// A message on its way to the file.
pub(super) struct Spilled {
    pub received: Arc<Received>,
    pub is_redelivered: bool,
}

/// A message on its way back.
pub(super) struct Restored {
    pub message: Message,
    pub position: Option<u64>,
    pub is_redelivered: bool,
}

/// Where some messages are. It keeps their file.
#[derive(Clone)]
pub(super) struct Extent {
    file: Arc<Mutex<File>>,
    start: u64,
    length: usize,
}

#[derive(Default)]
pub(super) struct SpillFiles {
    newest: Weak<Mutex<File>>,
    all: Vec<Weak<Mutex<File>>>,
}

impl SpillFiles {
    pub fn write(&mut self, messages: &[Spilled]) -> io::Result<Extent> {
        // A list of headers is a ready-made list of optional byte strings.
        let mut fields = Headers::new();
        for Spilled { received, is_redelivered } in messages {
            let (message, position) = (&received.original, received.position.map(u64::to_be_bytes));
            fields.append("", message.key().map(|key| &key[..]));
            fields.append("", Some(message.headers().as_packed()));
            fields.append("", message.payload().map(|payload| &payload[..]));
            fields.append("", position.as_ref().map(|bytes| &bytes[..]));
            fields.append("", is_redelivered.then_some(&[]));
        }
        let file = match self.newest.upgrade() {
            Some(file) => file,
            None => self.add_file()?,
        };
        let start = {
            let mut file = file.lock();
            let start = file.seek(SeekFrom::End(0))?;
            file.write_all(fields.as_packed()).map(|()| start)?
        };
        self.newest = if start < FILE_BYTES { Arc::downgrade(&file) } else { Weak::new() };
        Ok(Extent { file, start, length: fields.as_packed().len() })
    }

    fn add_file(&mut self) -> io::Result<Arc<Mutex<File>>> {
        self.all.retain(|file| file.strong_count() > 0);
        if self.all.len() >= MOST_FILES {
            return Err(io::Error::other(format!("{MOST_FILES} of them are full already")));
        }
        let file = Arc::new(Mutex::new(tempfile::tempfile()?));
        self.all.push(Arc::downgrade(&file));
        Ok(file)
    }
}

impl Extent {
    pub fn read(&self) -> io::Result<Vec<Restored>> {
        let (mut file, mut bytes) = (self.file.lock(), vec![0; self.length]);
        file.seek(SeekFrom::Start(self.start))?;
        file.read_exact(&mut bytes)?;
        let fields = Headers::from_packed(bytes).map_err(io::Error::other)?;
        let fields = Vec::from_iter(fields.iter().map(|(_, field)| field));
        let restore = |[key, headers, payload, position, redelivered]: &[Option<&[u8]>; 5]| {
            let headers = Headers::from_packed(headers.unwrap_or_default().to_vec());
            let [key, payload] = [key, payload].map(|field| field.map(Bytes::copy_from_slice));
            Ok(Restored {
                message: Message::from_parts(key, headers.map_err(io::Error::other)?, payload),
                position: position.and_then(|bytes| bytes.try_into().ok()).map(u64::from_be_bytes),
                is_redelivered: redelivered.is_some(),
            })
        };
        fields.as_chunks().0.iter().map(restore).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_so_many_files_are_kept_at_once() {
        let mut files = SpillFiles::default();
        let mut kept = Vec::from_iter((0..MOST_FILES).map(|_| files.add_file().unwrap()));
        assert!(files.write(&[]).is_err());
        kept.pop();
        assert!(files.write(&[]).is_ok());
    }
}
