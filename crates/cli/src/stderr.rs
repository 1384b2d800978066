//! Standard error, whose trouble must never become a message's.

use std::io::{self, Write};
use std::sync::OnceLock;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::time::Duration;

/// So many lines may wait for a reader that has paused. Further ones are dropped.
const MOST_WAITING: usize = 4096;

/// A reader that has paused must not keep the process from ending.
const LONGEST_FLUSH: Duration = Duration::from_secs(5);

enum Entry {
    Text(Vec<u8>),
    /// It is dropped once all before it has been written.
    Flush(#[expect(dead_code)] SyncSender<()>),
}

static BACKGROUND: OnceLock<SyncSender<Entry>> = OnceLock::new();

/// As `eprintln!`, which would panic on a standard error that is closed.
macro_rules! say {
    ($($text:tt)*) => {
        $crate::stderr::write(format!("{}\n", format_args!($($text)*)).as_bytes())
    };
}
pub(crate) use say;

pub fn write(text: &[u8]) {
    match BACKGROUND.get() {
        Some(background) => drop(background.try_send(Entry::Text(text.to_vec()))),
        None => drop(io::stderr().write_all(text)),
    }
}

/// From now on a thread does the writing, so that a paused reader cannot hold up a lease's renewal.
pub fn never_block() {
    BACKGROUND.get_or_init(|| {
        let (sender, entries) = sync_channel(MOST_WAITING);
        std::thread::spawn(|| {
            for entry in entries {
                if let Entry::Text(text) = entry {
                    drop(io::stderr().write_all(&text));
                }
            }
        });
        sender
    });
}

/// Waits until what is queued has been written.
pub fn flush() {
    let Some(background) = BACKGROUND.get() else { return };
    let (marker, written) = sync_channel(0);
    // The queue may be full.
    std::thread::spawn(|| background.send(Entry::Flush(marker)).is_ok());
    let _ = written.recv_timeout(LONGEST_FLUSH);
}

/// The logger's way to [`write()`].
pub struct Log;

impl Write for Log {
    fn write(&mut self, text: &[u8]) -> io::Result<usize> {
        write(text);
        Ok(text.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
