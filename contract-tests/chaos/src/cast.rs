//! Starting and ending the processes of a run.

use std::fs::File;
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use rustix::process::{Pid, Signal, kill_process};

use crate::releases::Release;
use crate::roles::Part;

/// The variable that holds a process's part, as JSON.
pub const PART: &str = "FERRYBUS_CHAOS_PART";
const LONGEST_STOP: Duration = Duration::from_secs(120);

/// Dropping it kills it.
pub struct Actor {
    child: Child,
    part: Part,
}

impl Actor {
    pub fn start(part: Part) -> Result<Self> {
        let log =
            File::options().append(true).create(true).open(part.journal.with_extension("log"))?;
        let mut command = Command::new(std::env::current_exe()?);
        command.env(PART, serde_json::to_string(&part)?).stdin(Stdio::piped()).stderr(log);
        Ok(Self { child: command.spawn()?, part })
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill_process(Pid::from_child(&self.child), signal)?)
    }

    pub fn replace(&mut self) -> Result<()> {
        Self::start(self.part.clone()).map(|new| *self = new)
    }

    pub fn upgrade(&mut self) -> Result<()> {
        self.part.release = Some(Release::New);
        self.stop().and_then(|()| self.replace())
    }

    /// Nothing but a fault may end a process.
    pub fn check(&mut self) -> Result<()> {
        ensure!(self.child.try_wait()?.is_none(), "a process ended by itself");
        Ok(())
    }

    /// Asks for a clean stop, and waits for it.
    pub fn stop(&mut self) -> Result<()> {
        let (began, _) = (Instant::now(), self.child.stdin.take().map(drop));
        while began.elapsed() < LONGEST_STOP {
            match self.child.try_wait()? {
                Some(status) if status.success() => return Ok(()),
                Some(status) => bail!("a process ended with {status}"),
                None => sleep(Duration::from_millis(20)),
            }
        }
        bail!("a process did not stop within {LONGEST_STOP:?}")
    }
}

impl Drop for Actor {
    fn drop(&mut self) {
        drop(self.child.kill().and_then(|()| self.child.wait()));
    }
}
