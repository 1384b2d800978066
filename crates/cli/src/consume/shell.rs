//! A shell whose processes end with their handler, and with this process.

use std::io;
use std::process::Stdio;

use tokio::process::{Child, Command};

/// It waits for the end of its input, which comes however this process dies, and then kills its group.
#[cfg(unix)]
const WATCHDOG: &str = "trap '' HUP INT TERM; read _; kill -s KILL 0";

/// Dropping it kills everything that the command started, unless it has been [released](Self::release).
pub struct Shell {
    pub child: Child,
    #[cfg(unix)]
    watchdog: Child,
}

impl Shell {
    #[cfg(unix)]
    pub fn spawn(command: &mut Command) -> io::Result<Self> {
        // In a group of their own, Ctrl-C does not reach them, and the command can finish during a stop.
        let watchdog = Command::new("sh")
            .args(["-c", WATCHDOG])
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()?;
        let group = watchdog.id().ok_or(io::ErrorKind::NotFound)?;
        Ok(Self { child: command.process_group(group as i32).spawn()?, watchdog })
    }

    #[cfg(not(unix))]
    pub fn spawn(command: &mut Command) -> io::Result<Self> {
        Ok(Self { child: command.kill_on_drop(true).spawn()? })
    }

    /// Lets what the command has left in the background live on.
    pub async fn release(mut self) {
        #[cfg(unix)]
        drop(self.watchdog.kill().await);
    }
}

/// The watchdog would do this too, but perhaps only after the next attempt has begun.
#[cfg(unix)]
impl Drop for Shell {
    fn drop(&mut self) {
        use rustix::process::{Pid, Signal, kill_process_group};
        // There is no id once the watchdog has been waited for.
        if let Some(group) = self.watchdog.id().and_then(|id| Pid::from_raw(id as i32)) {
            let _ = kill_process_group(group, Signal::KILL);
        }
    }
}
