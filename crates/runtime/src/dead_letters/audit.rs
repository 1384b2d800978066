//! The record of who changed which dead letters.

use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use ferrybus_core::adapter::async_trait;
use ferrybus_core::{DeadLetter, Error, ErrorKind, Message, Result, escape_controls};
use serde_json::json;
use serde_json::value::RawValue;

use super::DeadLetters;

const FORMAT: u32 = 1;

/// Keeps audit records.
#[async_trait]
pub trait Audit: Send + Sync {
    /// Stores one durably. If that fails before a change, the change is not made.
    async fn record(&self, record: &AuditRecord) -> Result<()>;
}

/// What was begun or done to one batch of dead letters.
#[derive(Clone, Debug)]
pub struct AuditRecord(String);

impl AuditRecord {
    /// One line of JSON. `docs/formats.md` has the fields.
    pub fn as_json(&self) -> &str {
        &self.0
    }
}

/// Appends audit records to a file, which several processes may share.
#[derive(Clone, Debug)]
pub struct AuditFile(Arc<Path>);

impl AuditFile {
    /// The file is made when there is a first record, for its owner alone: an edit's record has the payload.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self(path.into().into())
    }

    fn append(&self, line: &str) -> io::Result<()> {
        let mut options = OpenOptions::new();
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
        let mut file: File = options.create(true).append(true).open(&self.0)?;
        file.write_all(line.as_bytes())?;
        // A pipe or a terminal cannot be synced.
        if file.metadata()?.is_file() { file.sync_data() } else { Ok(()) }
    }
}

#[async_trait]
impl Audit for AuditFile {
    async fn record(&self, record: &AuditRecord) -> Result<()> {
        let (file, line) = (self.clone(), format!("{}\n", record.0));
        let written = tokio::task::spawn_blocking(move || file.append(&line)).await;
        written.unwrap_or_else(|cause| Err(cause.into())).map_err(|cause| {
            Error::new(
                ErrorKind::Other,
                format!("cannot write the audit file {:?}: {cause}", self.0),
            )
        })
    }
}

#[derive(serde::Serialize)]
struct Line<'a> {
    format: u32,
    at: String,
    operator: &'a str,
    action: &'a str,
    stage: &'a str,
    queue: String,
    archived: bool,
    dead_letters: Vec<serde_json::Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    new_message_id: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    original: Option<Box<RawValue>>,
}

impl DeadLetters {
    /// Makes a change between its two records, and adds those that it succeeded on to `done`.
    pub(super) async fn audited(
        &self,
        action: &str,
        batch: &[DeadLetter],
        edit: Option<&Message>,
        done: &mut usize,
        change: impl Future<Output = Vec<Result<()>>>,
    ) -> Result<()> {
        let line = |stage, letters: Vec<&DeadLetter>| Line {
            format: FORMAT,
            at: humantime::format_rfc3339_millis(SystemTime::now()).to_string(),
            operator: &self.operator,
            action,
            stage,
            queue: self.to_string(),
            archived: self.archive.is_some(),
            dead_letters: letters
                .iter()
                .map(|one| json!({"id": one.id(), "message_id": one.message().id()}))
                .collect(),
            error: None,
            new_message_id: edit.and_then(Message::id),
            original: None,
        };
        let original = edit.and_then(|_| RawValue::from_string(batch[0].to_json()).ok());
        self.record(Line { original, ..line("begun", batch.iter().collect()) }).await?;
        let results = change.await;
        let changed = batch.iter().zip(&results).filter(|(_, result)| result.is_ok());
        let ended = line("done", changed.map(|(letter, _)| letter).collect());
        let (count, error) = (ended.dead_letters.len(), results.into_iter().find_map(Result::err));
        *done += count;
        tracing::info!(
            action,
            count,
            queue = ended.queue,
            operator = self.operator,
            "dead letters were changed"
        );
        let recorded =
            self.record(Line { error: error.as_ref().map(Error::to_string), ..ended }).await;
        error.map_or(recorded, Err)
    }

    async fn record(&self, line: Line<'_>) -> Result<()> {
        let Some(audit) = &self.audit else { return Ok(()) };
        let json = serde_json::to_string(&line).expect("it holds only numbers and strings");
        audit.record(&AuditRecord(escape_controls(json))).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_is_still_written_in_format_1() {
        let stored = include_str!("../../fixtures/audit-1.jsonl").lines().next().unwrap();
        let fields: serde_json::Value = serde_json::from_str(stored).unwrap();
        let line = Line {
            format: FORMAT,
            at: fields["at"].as_str().unwrap().to_owned(),
            operator: "ops",
            action: "discard",
            stage: "begun",
            queue: "jobs/workers".to_owned(),
            archived: false,
            dead_letters: fields["dead_letters"].as_array().unwrap().clone(),
            error: None,
            new_message_id: None,
            original: None,
        };
        assert_eq!(serde_json::to_string(&line).unwrap(), stored);
    }
}
