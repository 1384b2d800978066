//! Standard output. A write counts only once the reader has taken it, since a pipe holds thousands
//! of short messages that a reader such as `head` never sees.

use std::io::{self, Write};
use std::sync::Arc;

use tokio::sync::{Mutex, watch};
use tokio::task::{JoinHandle, spawn_blocking};

/// The output has failed, for good.
#[derive(Clone, Copy)]
pub struct Broken;

/// Ends once the reader has taken some output. The writing goes on if this is dropped.
pub type Writing = JoinHandle<Result<(), Broken>>;

#[derive(Clone, Default)]
pub struct Output {
    turn: Arc<Mutex<()>>,
    failure: watch::Sender<Option<Arc<io::Error>>>,
}

impl Output {
    /// Writes `bytes`, once the reader has taken what comes `after`.
    pub fn write(&self, after: Option<Writing>, bytes: Vec<u8>) -> Writing {
        let this = self.clone();
        tokio::spawn(async move {
            if let Some(earlier) = after {
                earlier.await.unwrap_or(Err(Broken))?;
            }
            if bytes.is_empty() { Ok(()) } else { this.deliver(bytes).await }
        })
    }

    /// Waits until the reader has taken all that is being written.
    pub async fn caught_up(&self) -> Result<(), Broken> {
        let _turn = self.turn.lock().await;
        self.failure().map_or(Ok(()), |_| Err(Broken))
    }

    async fn deliver(&self, bytes: Vec<u8>) -> Result<(), Broken> {
        let turn = self.turn.clone().lock_owned().await;
        if self.failure().is_some() {
            return Err(Broken);
        }
        let this = self.clone();
        // A slow reader blocks the write, and leases must be renewed meanwhile.
        let writing = spawn_blocking(move || {
            let (_turn, mut output) = (turn, io::stdout().lock());
            let written = output.write_all(&bytes).and_then(|()| output.flush());
            written.and_then(|()| pipe::wait_until_read()).map_err(|error| {
                this.failure.send_replace(Some(error.into()));
                Broken
            })
        });
        writing.await.unwrap_or(Err(Broken))
    }

    pub fn failure(&self) -> Option<Arc<io::Error>> {
        self.failure.borrow().clone()
    }

    pub async fn failed(&self) {
        drop(self.failure.subscribe().wait_for(Option::is_some).await);
    }
}

#[cfg(unix)]
mod pipe {
    use std::io;
    use std::time::{Duration, Instant};

    use rustix::event::{PollFd, PollFlags, Timespec, poll};
    use rustix::fs::{FileType, fstat};

    const LONGEST_PAUSE: Duration = Duration::from_millis(20);

    fn unread() -> io::Result<u64> {
        match fstat(io::stdout())? {
            stat if FileType::from_raw_mode(stat.st_mode) != FileType::Fifo => Ok(0),
            // Only Linux answers `FIONREAD` for the writing end, and only the others give a size.
            _ if cfg!(target_os = "linux") => Ok(rustix::io::ioctl_fionread(io::stdout())?),
            stat => Ok(stat.st_size as u64),
        }
    }

    fn has_no_reader() -> io::Result<bool> {
        let output = io::stdout();
        let mut pipe = [PollFd::new(&output, PollFlags::OUT)];
        rustix::io::retry_on_intr(|| poll(&mut pipe, Some(&Timespec::default())))?;
        Ok(pipe[0].revents().intersects(PollFlags::ERR | PollFlags::HUP))
    }

    /// No event says that a pipe has become empty, so this looks, less often the longer it takes.
    pub fn wait_until_read() -> io::Result<()> {
        let began = Instant::now();
        while unread()? > 0 {
            // The reader may have taken the last of it just before it went.
            if has_no_reader()? && unread()? > 0 {
                return Err(io::ErrorKind::BrokenPipe.into());
            }
            std::thread::sleep(LONGEST_PAUSE.min(began.elapsed() / 4));
        }
        Ok(())
    }
}

#[cfg(not(unix))]
mod pipe {
    pub fn wait_until_read() -> std::io::Result<()> {
        Ok(())
    }
}
