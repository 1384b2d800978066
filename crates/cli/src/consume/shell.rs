//! A shell whose processes end with their handler, and with this process.

use std::io;
use std::process::Stdio;

use tokio::process::{Child, Command};

/// It reads the command's id, and waits for the end of its input, which comes however this process
/// dies. It then kills the group that the command may have made, as `timeout` does, and its own.
#[cfg(unix)]
const WATCHDOG: &str =
    "trap '' HUP INT TERM; read id; read _; kill -s KILL -- -$id; kill -s KILL 0";

/// Dropping it kills everything that the command started, unless it has been [released](Self::release).
pub struct Shell {
    pub child: Child,
    #[cfg(unix)]
    watchdog: Child,
    #[cfg(unix)]
    id: Option<u32>,
}

impl Shell {
    #[cfg(unix)]
    pub async fn spawn(command: &mut Command) -> io::Result<Self> {
        // In a group of their own, Ctrl-C does not reach them, and the command can finish during a stop.
        let mut watchdog = Command::new("sh")
            .args(["-c", WATCHDOG])
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()?;
        let group = watchdog.id().ok_or(io::ErrorKind::NotFound)?;
        let child = command.process_group(group as i32).spawn()?;
        let id = child.id();
        if let Some((input, id)) = watchdog.stdin.as_mut().zip(id) {
            tokio::io::AsyncWriteExt::write_all(input, format!("{id}\n").as_bytes()).await?;
        }
        Ok(Self { child, watchdog, id })
    }

    #[cfg(not(unix))]
    pub async fn spawn(command: &mut Command) -> io::Result<Self> {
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
        let groups = self.watchdog.id().zip(self.id).into_iter().flat_map(<[u32; 2]>::from);
        for group in groups.filter_map(|id| Pid::from_raw(id as i32)) {
            let _ = kill_process_group(group, Signal::KILL);
        }
    }
}
