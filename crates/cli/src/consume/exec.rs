//! A shell command as a handler.

use std::ffi::OsString;
use std::io;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use ferrybus::{Context, HandlerError, HandlerResult, Message};
use futures_util::future::OptionFuture;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::Command;
use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use super::output::{Broken, Output, Writing};
use super::shell::Shell;
use crate::stderr::say;
use crate::terminal::printable;

/// `EX_DATAERR` in sysexits.h.
const PERMANENT_FAILURE: i32 = 65;
/// What `sh` exits with if a program is not executable, or is missing.
const CANNOT_RUN: [i32; 2] = [126, 127];
const REASON_BYTES: usize = 2000;
const CHUNK_BYTES: usize = 64 << 10;
/// Something that the command left running may keep its pipes open for ever.
const LAST_WORDS: Duration = Duration::from_millis(200);

pub struct Exec {
    pub script: String,
    pub timeout: Duration,
    pub is_stopping: watch::Receiver<bool>,
}

/// The environment cannot hold a NUL, so that becomes U+FFFD.
fn environment_value(bytes: &[u8]) -> OsString {
    let bytes = Vec::from_iter(bytes.split(|byte| *byte == 0)).join("\u{fffd}".as_bytes());
    #[cfg(unix)]
    return std::os::unix::ffi::OsStringExt::from_vec(bytes);
    #[cfg(not(unix))]
    return String::from_utf8_lossy(&bytes).into_owned().into();
}

/// What became of one run of the command.
#[derive(Default)]
struct Run {
    /// `None` if it ran out of time.
    status: Option<ExitStatus>,
    last_errors: Vec<u8>,
    /// The last of its standard output, which the reader may not have taken yet. `None` if some was lost.
    writing: Option<Writing>,
}

impl Exec {
    fn command(&self, message: &Message, cx: &Context) -> Command {
        let mut command = Command::new("sh");
        command
            .args(["-c", &self.script])
            .env("FERRYBUS_ID", environment_value(cx.message().id().unwrap_or_default().as_bytes()))
            .env("FERRYBUS_KEY", environment_value(message.key().map_or(&[], |key| key)))
            .env("FERRYBUS_ATTEMPT", cx.attempt().to_string())
            .stdin(Stdio::piped())
            // Through us, trouble with the output cannot make the command fail.
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        command
    }

    async fn run(&self, command: &mut Command, payload: &[u8], output: &Output) -> io::Result<Run> {
        let mut shell = Shell::spawn(command).await?;
        let child = &mut shell.child;
        let pipes = child.stdin.take().zip(child.stdout.take()).zip(child.stderr.take());
        let ((mut input, mut results), mut errors) = pipes.ok_or(io::ErrorKind::BrokenPipe)?;
        // A command need not read its input.
        let mut feeding = std::pin::pin!(async move { drop(input.write_all(payload).await) });
        let (mut is_feeding, mut has_results, mut has_errors) = (true, true, true);
        let (mut run, mut time_left, mut chunk) = (Run::default(), self.timeout, Vec::new());
        let (mut writing, mut has_lost_output) = (None, false);
        while run.status.is_none() || has_results || has_errors {
            chunk.reserve(CHUNK_BYTES);
            run.last_errors.reserve(CHUNK_BYTES);
            let began = Instant::now();
            let is_open = |read: io::Result<usize>| read.is_ok_and(|count| count > 0);
            let (mut has_just_ended, is_full) = (false, chunk.len() >= CHUNK_BYTES);
            tokio::select! {
                () = &mut feeding, if is_feeding => is_feeding = false,
                read = results.read_buf(&mut chunk), if has_results && !is_full => has_results = is_open(read),
                read = errors.read_buf(&mut run.last_errors), if has_errors => has_errors = is_open(read),
                status = child.wait(), if run.status.is_none() => {
                    (run.status, has_just_ended) = (Some(status?), true);
                }
                // A command whose output has nowhere to go still runs to its end.
                Some(written) = OptionFuture::from(writing.as_mut()) => {
                    (writing, has_lost_output) = (None, !matches!(written, Ok(Ok(()))) || has_lost_output);
                }
                // The clock stands still while the reader holds the command up.
                () = tokio::time::sleep(time_left), if !is_full => break,
            }
            if has_just_ended {
                time_left = LAST_WORDS;
            } else if !is_full {
                time_left = time_left.saturating_sub(began.elapsed());
            }
            run.last_errors.drain(..run.last_errors.len().saturating_sub(REASON_BYTES));
            if !chunk.is_empty() && writing.is_none() {
                writing = Some(output.write(None, std::mem::take(&mut chunk)));
            }
        }
        run.writing = (!has_lost_output).then(|| output.write(writing, chunk));
        if run.status.is_some_and(|status| status.success()) {
            shell.release().await;
        }
        Ok(run)
    }

    /// A supervisor such as systemd signals the command too, and perhaps a moment before us.
    async fn was_stopped_with_us(&self, status: ExitStatus) -> bool {
        let mut is_stopping = self.is_stopping.clone();
        status.code().is_none_or(|code| code > 128)
            && timeout(LAST_WORDS, is_stopping.wait_for(|it| *it)).await.is_ok()
    }

    /// Returns the command's result, which counts only once the reader has taken its output.
    pub async fn handle(
        &self,
        message: &Message,
        cx: &Context,
        output: &Output,
    ) -> Result<(HandlerResult, Writing), Broken> {
        let error = match self.run(&mut self.command(message, cx), message.body(), output).await {
            Ok(Run { status, last_errors, writing }) => {
                let writing = writing.ok_or(Broken)?;
                return Ok((self.judge(status, &last_errors).await, writing));
            }
            Err(cause) if cause.kind() == io::ErrorKind::ArgumentListTooLong => {
                HandlerError::permanent("its key or id is too long for a variable")
            }
            // The host is out of processes, files or memory.
            Err(cause) => HandlerError::unavailable(format!("cannot run `sh`: {cause}")),
        };
        Ok((Err(error), output.write(None, Vec::new())))
    }

    async fn judge(&self, status: Option<ExitStatus>, last_errors: &[u8]) -> HandlerResult {
        let Some(status) = status else {
            let text = format!("the handler timed out after {:?}", self.timeout);
            return Err(HandlerError::timeout(text));
        };
        let said = String::from_utf8_lossy(last_errors.trim_ascii());
        let reason = match &*said {
            "" => format!("the command failed with {status}"),
            said => said.to_owned(),
        };
        match status.code() {
            Some(0) => {
                said.lines().for_each(|line| say!("{}", printable(line.as_bytes())));
                Ok(())
            }
            Some(PERMANENT_FAILURE) => Err(HandlerError::permanent(reason)),
            Some(code) if CANNOT_RUN.contains(&code) => Err(HandlerError::unavailable(reason)),
            _ if self.was_stopped_with_us(status).await => Err(HandlerError::unavailable(reason)),
            _ => Err(reason.into()),
        }
    }
}
