//! A shell command as a handler.

use std::ffi::OsString;
use std::process::Stdio;
use std::time::Duration;

use ferrybus::{Context, HandlerError, HandlerResult, Message};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, Command};

/// `EX_DATAERR` in sysexits.h.
const PERMANENT_FAILURE: i32 = 65;
const REASON_BYTES: usize = 2000;
/// Something that the command left running may keep its standard error open for ever.
const LAST_WORDS: Duration = Duration::from_millis(200);

/// A handler that is cancelled takes everything that its shell started with it.
struct Shell(Child);

#[cfg(unix)]
impl Drop for Shell {
    fn drop(&mut self) {
        use rustix::process::{Pid, Signal, kill_process_group};
        // There is no id once the shell has been waited for.
        if let Some(group) = self.0.id().and_then(|id| Pid::from_raw(id as i32)) {
            let _ = kill_process_group(group, Signal::KILL);
        }
    }
}

/// The environment cannot hold a NUL, so that becomes U+FFFD.
fn environment_value(bytes: &[u8]) -> OsString {
    let bytes = Vec::from_iter(bytes.split(|byte| *byte == 0)).join("\u{fffd}".as_bytes());
    #[cfg(unix)]
    return std::os::unix::ffi::OsStringExt::from_vec(bytes);
    #[cfg(not(unix))]
    return String::from_utf8_lossy(&bytes).into_owned().into();
}

pub async fn handle(message: Message, cx: Context<String>) -> HandlerResult {
    let mut command = Command::new("sh");
    command
        .args(["-c", cx.state()])
        .env("FERRYBUS_ID", environment_value(cx.message().id().unwrap_or_default().as_bytes()))
        .env("FERRYBUS_KEY", environment_value(message.key().map_or(&[], |key| key)))
        .env("FERRYBUS_ATTEMPT", cx.attempt().to_string())
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .kill_on_drop(true);
    // In a group of its own, Ctrl-C does not reach it, and it can finish during a clean stop.
    #[cfg(unix)]
    command.process_group(0);
    let mut shell = Shell(command.spawn()?);
    let (mut input, mut errors) =
        shell.0.stdin.take().zip(shell.0.stderr.take()).ok_or("the shell has no pipes")?;

    let mut tail = Vec::new();
    let status = {
        let feed = async move {
            // A command need not read its input.
            drop(input.write_all(message.body()).await);
        };
        let listen = async {
            while errors.read_buf(&mut tail).await.is_ok_and(|count| count > 0) {
                tail.drain(..tail.len().saturating_sub(REASON_BYTES));
                tail.reserve(16 << 10);
            }
        };
        let mut pipes = std::pin::pin!(async { tokio::join!(feed, listen) });
        tokio::select! {
            _ = &mut pipes => shell.0.wait().await?,
            status = shell.0.wait() => {
                drop(tokio::time::timeout(LAST_WORDS, pipes).await);
                status?
            }
        }
    };
    let said = String::from_utf8_lossy(tail.trim_ascii());
    let reason = if said.is_empty() {
        format!("the command failed with {status}")
    } else {
        said.to_string()
    };
    match status.code() {
        Some(0) => {
            said.lines()
                .for_each(|line| eprintln!("{}", crate::terminal::printable(line.as_bytes())));
            Ok(())
        }
        Some(PERMANENT_FAILURE) => Err(HandlerError::permanent(reason)),
        _ => Err(reason.into()),
    }
}
